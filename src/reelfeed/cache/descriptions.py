"""A manifest's paths and captions, for samples in any order.

Parquet unpacks thousands of rows to give one. So each row group is unpacked once: the first few into memory,
and the others into the user's cache folder, from where all ranks of a machine map them.
"""

import functools
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from reelfeed import storage, tables
from reelfeed.cache import manifest
from reelfeed.cache.folder import CacheFolder

_MOST_BYTES_FETCHED = 16 << 20
_GROUPS_IN_MEMORY = 4


class Descriptions:
    def __init__(self, folder: CacheFolder, name: str, checksum: str | None) -> None:
        """The file is checked against `checksum`, if that is given."""
        self._folder, self._checksum = folder, checksum
        self._location = manifest.manifest_path(folder, name, "parquet")
        self._groups: dict[int, pa.RecordBatch] = {}

    def rows(self, sample_ids: NDArray[np.int64]) -> list[dict[str, Any]]:
        places = [divmod(sample_id, manifest.ROWS_PER_GROUP) for sample_id in sample_ids.tolist()]
        groups = {number: self._group(number) for number in dict(places)}
        rows = [groups[number].slice(row, 1) for number, row in places]
        described: list[dict[str, Any]] = pa.concat_batches(rows).to_pylist() if rows else []
        return described

    def _group(self, number: int) -> pa.RecordBatch:
        if (group := self._groups.get(number)) is not None:
            return group
        if len(self._groups) < _GROUPS_IN_MEMORY:
            return self._groups.setdefault(number, self._unpack(number))
        # A manifest's name covers its content. What was unpacked unchecked is kept apart.
        memo = storage.DiskMemo(
            f"descriptions/{storage.checksum([f'{self._location} {self._checksum}'.encode()])}"
        )
        if (content := memo.map(str(number))) is None:
            group = self._unpack(number)
            memo.write(str(number), memoryview(tables.ipc_bytes(pa.table(group))))
            if (content := memo.map(str(number))) is None:
                return group
        return self._groups.setdefault(number, pa.ipc.open_stream(content).read_next_batch())

    def _unpack(self, number: int) -> pa.RecordBatch:
        try:
            if not self._is_sound:
                raise self._folder.damaged(self._location)
            with storage.open_file(self._location) as file:
                parquet = pq.ParquetFile(file, page_checksum_verification=True)
                return pa.concat_batches(parquet.read_row_group(number, use_threads=False).to_batches())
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
