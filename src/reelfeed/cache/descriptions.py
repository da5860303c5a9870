"""A manifest's paths, captions and columns, for samples in any order.

Parquet unpacks thousands of rows to give one. So each row group is unpacked once: the first few into memory,
and the others into the user's cache folder, from where all ranks of a machine map them.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from reelfeed import storage, tables
from reelfeed.cache import manifest
from reelfeed.cache.folder import CacheFolder
from reelfeed.catalog.filtering import COLUMN
from reelfeed.planning.keys import KEY_COLUMNS, keys_of

_MOST_BYTES_FETCHED = 16 << 20
_GROUPS_IN_MEMORY = 4


class Descriptions:
    def __init__(self, folder: CacheFolder, name: str, checksum: str | None) -> None:
        """The file is checked against `checksum`, if that is given."""
        self._folder, self._checksum = folder, checksum
        self._location = manifest.manifest_path(folder, name, "parquet")
        self._groups: dict[str, dict[int, pa.RecordBatch]] = {"": {}, "-columns": {}, "-keys": {}}

    @functools.cached_property
    def schema(self) -> pa.Schema:
        return self._metadata.schema.to_arrow_schema()

    def rows(self, sample_ids: NDArray[np.int64]) -> list[dict[str, Any]]:
        def unpack(number: int) -> pa.RecordBatch:
            return self._unpack(number, [name for name in self.schema.names if not name.startswith(COLUMN)])

        described: list[dict[str, Any]] = (
            _take(sample_ids, functools.partial(self._group, "", unpack)).to_pylist()
            if len(sample_ids)
            else []
        )
        return described

    def columns(self, sample_ids: NDArray[np.int64]) -> pa.Table:
        """The user's."""

        def unpack(number: int) -> pa.RecordBatch:
            return self._unpack(number, [name for name in self.schema.names if name.startswith(COLUMN)])

        return pa.table(_take(sample_ids, functools.partial(self._group, "-columns", unpack)))

    def keys(self, sample_ids: NDArray[np.int64]) -> NDArray[np.int64]:
        """For a manifest of an earlier release, which stores none."""

        def unpack(number: int) -> pa.RecordBatch:
            described = self._unpack(number, [name for name in KEY_COLUMNS if name in self.schema.names])
            return pa.record_batch({"key": keys_of(described)})

        return np.asarray(_take(sample_ids, functools.partial(self._group, "-keys", unpack))[0])

    def pass_over(self, sample_ids: NDArray[np.int64], names: Sequence[str]) -> pa.Table:
        """For one walk through many samples. Nothing that is unpacked for it is kept."""
        return pa.table(_take(sample_ids, lambda number: self._unpack(number, names)))

    def _group(self, part: str, unpack: Callable[[int], pa.RecordBatch], number: int) -> pa.RecordBatch:
        groups = self._groups[part]
        if (group := groups.get(number)) is not None:
            return group
        if len(groups) < _GROUPS_IN_MEMORY:
            return groups.setdefault(number, unpack(number))
        # A manifest's name covers its content. What was unpacked unchecked is kept apart.
        memo = storage.DiskMemo(
            f"descriptions/{storage.checksum([f'{self._location} {self._checksum}'.encode()])}"
        )
        if (content := memo.map(f"{number}{part}")) is None:
            group = unpack(number)
            memo.write(f"{number}{part}", memoryview(tables.ipc_bytes(pa.table(group))))
            if (content := memo.map(f"{number}{part}")) is None:
                return group
        return groups.setdefault(number, pa.ipc.open_stream(content).read_next_batch())

    def _unpack(self, number: int, names: Sequence[str]) -> pa.RecordBatch:
        metadata = self._metadata
        with self._opening() as file:
            parquet = pq.ParquetFile(file, metadata=metadata, page_checksum_verification=True)
            group = parquet.read_row_group(number, names, use_threads=False)
            return pa.concat_batches(group.select(names).to_batches())

    @functools.cached_property
    def _metadata(self) -> pq.FileMetaData:
        """With thousands of groups, it takes longer to parse than one of them."""
        with self._opening() as file:
            return pq.ParquetFile(file).metadata

    @contextlib.contextmanager
    def _opening(self) -> Iterator[Any]:
        try:
            if not self._is_sound:
                raise self._folder.damaged(self._location)
            with storage.open_file(self._location) as file:
                yield file
        except (OSError, ValueError) as error:
            raise self._folder.damaged(self._location) from error

    @functools.cached_property
    def _is_sound(self) -> bool:
        """A large file in a store is not fetched whole. It has only Parquet's checksums of its pages."""
        if not self._checksum or (
            storage.is_remote(self._location) and storage.size_bytes(self._location) > _MOST_BYTES_FETCHED
        ):
            return True
        return storage.file_checksum(self._location) == self._checksum


def _take(sample_ids: NDArray[np.int64], group: Callable[[int], pa.RecordBatch]) -> pa.RecordBatch:
    """A run of ids in one group costs one call, so this suits both a batch's few and a walk's many."""
    numbers, places = np.divmod(sample_ids, manifest.ROWS_PER_GROUP)
    edges, rows = [0, *(np.flatnonzero(np.diff(numbers)) + 1).tolist(), len(numbers)], places.tolist()
    groups = {number: group(number) for number in set(numbers[edges[:-1]].tolist())}
    return pa.concat_batches(
        [
            groups[number].slice(rows[start], 1)
            if stop == start + 1
            else groups[number].take(places[start:stop])
            for number, start, stop in zip(numbers[edges[:-1]].tolist(), edges, edges[1:], strict=False)
        ]
    )
