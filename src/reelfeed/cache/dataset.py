"""A manifest, opened for reading."""

import os
from typing import Any

import numpy as np
import pyarrow.parquet as pq
from numpy.typing import ArrayLike, NDArray

from reelfeed import storage
from reelfeed.cache import tensorfile
from reelfeed.cache.folder import CacheFolder, DamagedFileError
from reelfeed.cache.index import Index, parse_layout
from reelfeed.cache.manifest import ROWS_PER_GROUP, Slot, locate, manifest_names, manifest_path, read_manifest
from reelfeed.cache.reading import DiskShards, LocalCopy, StoreShards
from reelfeed.cache.tensorfile import Field
from reelfeed.errors import ReelfeedError, SettingsError
from reelfeed.families import ModelSpec
from reelfeed.planning import BaseDataset

EDITING_KEY = "context"  # the entry of a manifest's extras that describes editing samples
_REPAIR = "Run `reelfeed cache verify` and then `reelfeed encode`, which redoes only what is damaged."


class Cache(BaseDataset):
    """Encoded samples, ready for a `Loader`. `encode` returns one, and `Cache(folder)` opens it again.

    A cache folder holds tensors, and a manifest for each `encode` that finished there: a list of samples that
    never changes. A `Cache` is one manifest. `len(cache)` counts its samples, which are numbered from 0.
    Opening reads no tensors, and takes the same time for any number of samples.

    Args:
        location: The cache's folder or URL.
        name: The manifest to open, as `reelfeed cache info` lists them. The default is the newest.
        local_copy: For a cache at a URL, a folder that keeps what is read, so that later epochs need not
            fetch it again.
        local_copy_bytes: The most that `local_copy` may hold.
    """

    location: str
    """The cache's absolute path or URL."""
    name: str
    """The manifest that is open. Pass it to `Cache` to get the very same samples later."""
    spec: ModelSpec
    """The geometry of the model that the samples were encoded for."""
    failed: list[dict[str, str]]
    """The `path` and `reason` of each file that could not be encoded, and is left out."""

    def __init__(
        self,
        location: str | os.PathLike[str],
        name: str | None = None,
        *,
        local_copy: str | os.PathLike[str] | None = None,
        local_copy_bytes: int = 50_000_000_000,
    ) -> None:
        self._folder = CacheFolder.open(location)
        self.location = self._folder.root
        self.name = _choose_manifest(self._folder, name)
        self.is_remote = storage.is_remote(self.location)
        header = read_manifest(self._folder, self.name)
        self.arrays = self._map_arrays()

        self.spec = ModelSpec.from_dict(header["spec"])
        self.buckets = np.array(header["buckets"], np.int64).reshape(-1, 3)
        self.bucket_ids = self.arrays["bucket_ids"]
        self.repeats = self.arrays["repeats"]
        self.held_out = self.arrays["held_out"]
        self.valid_frames = self.arrays.get("valid_frames")
        self.empty_text: int | None = header["empty_text"]
        self.provenance: dict[str, Any] = header["provenance"]
        self.failed = self.provenance.get("failed", [])
        self.extras: dict[str, Any] = header["extras"]
        self.slots = {
            slot: Slot(self.arrays[f"{slot}.entries"], self.arrays.get(f"{slot}.offsets"))
            for slot in header["slots"]
        }
        self._fingerprint: str = header["fingerprint"]
        self.shards: list[str] = header["shards"]
        self._layouts: list[str] = header["layouts"]
        self._entry_shard = self.arrays["entry_shard"]
        self._entry_offset = self.arrays["entry_offset"]
        self._entry_layout = self.arrays["entry_layout"]
        self._unreadable = self._folder.damaged_shards().intersection(self.shards)
        if self._unreadable:
            self._follow_repairs()

        self._reader: DiskShards | StoreShards = DiskShards(self._folder)
        if self.is_remote:
            copy = None
            if local_copy is not None:
                copy = LocalCopy(
                    storage.absolute(local_copy), local_copy_bytes, self.location, set(self.shards)
                )
            self._reader = StoreShards(self._folder, copy)

    @property
    def is_editing(self) -> bool:
        """Whether samples have source media beside their targets."""
        return EDITING_KEY in self.extras

    def __repr__(self) -> str:
        return f"Cache({self.location!r}, name={self.name!r})"

    @property
    def fingerprint(self) -> str:
        """A digest of the samples and their tensors. Moving or repairing the cache does not change it."""
        return self._fingerprint

    def describe(self, sample_ids: ArrayLike) -> list[dict[str, Any]]:
        """Says where samples come from.

        Args:
            sample_ids: Numbers of samples, such as a batch's `sample_id` without the fillers' -1.

        Returns:
            For each sample, the dict that `Plan.describe` gave when it was encoded.
        """
        groups, rows = np.divmod(self.checked_ids(sample_ids), ROWS_PER_GROUP)
        location = manifest_path(self._folder, self.name, "parquet")
        try:
            with storage.open_file(location) as file:
                parquet = pq.ParquetFile(file, page_checksum_verification=True)
                tables = {group: parquet.read_row_group(group) for group in set(groups.tolist())}
        except (OSError, ValueError) as error:
            raise DamagedFileError(location) from error
        return [tables[group].slice(row, 1).to_pylist()[0] for group, row in zip(groups, rows, strict=True)]

    def fields(self, entry: int) -> tuple[Field, ...]:
        """The name, type and shape of each tensor of an entry."""
        return parse_layout(self._layouts[self._entry_layout[entry]])

    def distinct_fields(self) -> set[Field]:
        """Of all entries, without reading any."""
        return {field for layout in self._layouts for field in parse_layout(layout)}

    def read_into(self, entry: int, field: Field, buffer: Any) -> None:
        """Fills a contiguous, writable buffer of `field.num_bytes`. Thread-safe."""
        if field.num_bytes == 0:
            return
        shard = self.shards[self._entry_shard[entry]]
        offset = int(self._entry_offset[entry]) + field.offset
        try:
            if shard in self._unreadable:
                raise ReelfeedError(f"Shard {self._folder.shard_path(shard)} is damaged. {_REPAIR}")
            if self._reader.read_into(shard, offset, memoryview(buffer).cast("B")) != field.num_bytes:
                raise ReelfeedError(f"Shard {self._folder.shard_path(shard)} is cut short. {_REPAIR}")
        except OSError as error:
            raise ReelfeedError(
                f"Shard {self._folder.shard_path(shard)} cannot be read ({error.strerror}). {_REPAIR}"
            ) from error

    def unrepaired_shards(self) -> list[str]:
        """The damaged shards that hold the only copy of an entry."""
        needed: list[int] = np.unique(self._entry_shard).tolist() if self._unreadable else []
        return [self.shards[number] for number in needed if self.shards[number] in self._unreadable]

    def _map_arrays(self) -> dict[str, NDArray[Any]]:
        """Maps the file, so that opening takes the same time for any number of samples."""
        location = path = manifest_path(self._folder, self.name, "safetensors")
        try:
            if self.is_remote:  # The name holds a digest of the content, so a copy never goes stale.
                path = str(storage.user_cache_dir() / "manifests" / f"{self.name}.safetensors")
                if not os.path.exists(path):
                    storage.write_bytes(path, [storage.read_bytes(location)])
            fields, _ = tensorfile.parse_header(tensorfile.read_header(path))
            mapped = np.memmap(path, np.uint8, "r")
            return {
                field.name: np.ndarray(field.shape, field.dtype, mapped, field.offset) for field in fields
            }
        except (FileNotFoundError, ValueError, TypeError) as error:
            raise DamagedFileError(location) from error

    def _follow_repairs(self) -> None:
        """Points the entries of damaged shards at the copies that a later run encoded."""
        damaged = [number for number, shard in enumerate(self.shards) if shard in self._unreadable]
        entries = np.flatnonzero(np.isin(self._entry_shard, damaged))
        rows = Index(self._folder).find(self.arrays["entry_key"][entries])
        entries = entries[rows["offset"].is_valid().to_numpy()]
        located, lists = locate(rows.drop_null())
        self._entry_shard, self._entry_offset = self._entry_shard.copy(), self._entry_offset.copy()
        self._entry_shard[entries] = located["entry_shard"] + len(self.shards)
        self._entry_offset[entries] = located["entry_offset"]
        self.shards = self.shards + lists["shards"]


def _choose_manifest(folder: CacheFolder, name: str | None) -> str:
    names = manifest_names(folder)
    if not names:
        raise ReelfeedError(
            f"No run has finished encoding into {folder.root}. "
            "Run `reelfeed encode` again: it keeps what is there."
        )
    if name is not None and name not in names:
        raise SettingsError(
            f"{folder.root} has no manifest {name!r}. Its newest are: {', '.join(names[-5:])}."
        )
    return name or names[-1]
