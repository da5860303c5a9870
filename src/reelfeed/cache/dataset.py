"""A manifest, opened for reading."""

import copy
import functools
import logging
import os
from collections.abc import Iterable, Sequence
from typing import Any, Self, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike, NDArray

from reelfeed import storage
from reelfeed.cache import manifest
from reelfeed.cache.descriptions import Descriptions
from reelfeed.cache.folder import CacheFolder
from reelfeed.cache.index import Index, checksum_rows, parse_layout
from reelfeed.cache.joining import locate_manifest
from reelfeed.cache.reading import DiskShards, LocalCopy, StoreShards
from reelfeed.cache.tensorfile import Field, tensor_checksum
from reelfeed.catalog.filtering import COLUMN, user_columns
from reelfeed.errors import ReelfeedError
from reelfeed.families import ModelSpec
from reelfeed.planning import BaseDataset
from reelfeed.planning.arrays import Computed, Taken
from reelfeed.planning.views import OF_BUCKET, Ids, Selectable, duration_of, items_of
from reelfeed.scheduling import Storage
from reelfeed.scheduling.blocks import blocks, count_values, order_by
from reelfeed.settings import warn_of_no_effect
from reelfeed.workers.groups import first_to_say

EDITING_KEY = "context"  # the entry of a manifest's extras that describes editing samples
# Version 1 has only a checksum for each whole shard. Up to so many, every rank can afford to read them all.
_MOST_SHARDS_CHECKED_WHOLE = 64
# What a filter may name, and the descriptions from which each comes.
_DESCRIBED = {"path": ["path"], "caption": ["captions"], "width": ["width"], "height": ["height"]}
_DESCRIBED |= {"kind": ["start_seconds"], "duration": ["start_seconds", "end_seconds"]}

_log = logging.getLogger(__name__)


class Cache(Selectable):
    """Encoded samples, ready for a `Loader`. `encode` returns one, and `Cache(folder)` opens it again.

    A cache folder holds tensors, and a manifest for each `encode` that finished there: a list of samples that
    never changes. A `Cache` is one manifest. `len(cache)` counts its samples, which are numbered from 0.
    Opening checks the manifest and reads no tensors. Each tensor is checked when it is read.

    Args:
        location: The cache's folder or URL.
        name: The manifest to open, as `reelfeed cache info` lists them. The default is the newest.
        partial: While the parts of an `encode` are not all finished, open those that are. Several ranks
            should open it on one of them, and by its `name` on the others.
        local_copy: For a cache at a URL, a folder that keeps what is read, so that later epochs need not
            fetch it again.
        local_copy_bytes: The most that `local_copy` may hold, of all caches together.
        checksums: Check what is read. Without this, reading is a little faster and damage can go unnoticed.
    """

    location: str
    """The cache's absolute path or URL."""
    name: str
    """The manifest that is open. Pass it to `Cache` to get the very same samples later."""
    spec: ModelSpec | None
    """The geometry of the model that the samples were encoded for. None with your own `encoder`."""
    failed: list[dict[str, str]]
    """The `path` and `reason` of each file that could not be encoded, and is left out."""

    def __init__(
        self,
        location: str | os.PathLike[str],
        name: str | None = None,
        *,
        partial: bool = False,
        local_copy: str | os.PathLike[str] | None = None,
        local_copy_bytes: int = 50_000_000_000,
        checksums: bool = True,
    ) -> None:
        self._folder = CacheFolder.open(location)
        self.location = self._folder.root
        self.name, self._home, self._manifest = locate_manifest(self._folder, name, partial)
        self.depends_on_moment = partial and name is None
        self.is_partial = self._home != self._folder
        self.is_remote = storage.is_remote(self.location)
        header = manifest.read_manifest(self._home, self._manifest)
        file_checksums: dict[str, str] = header["checksums"] if checksums else {}
        self._descriptions = Descriptions(self._home, self._manifest, file_checksums.get("parquet"))
        self.arrays = manifest.read_arrays(self._home, self._manifest, file_checksums.get("safetensors"))
        self._checksums = manifest.read_checksums(self._home, self._manifest, header) if checksums else None

        self.spec = header["spec"] and ModelSpec.from_dict(header["spec"])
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
            slot: manifest.Slot(self.arrays[f"{slot}.entries"], self.arrays.get(f"{slot}.offsets"))
            for slot in header["slots"]
        }
        self._fingerprint: str = header["fingerprint"]
        self._has_columns = "columns" in header
        self.shards: list[str] = header["shards"]
        self._layouts: list[str] = header["layouts"]
        self._entry_shard = self.arrays["entry_shard"]
        self._entry_offset = self.arrays["entry_offset"]
        self._entry_layout = self.arrays["entry_layout"]
        self._unreadable = self._folder.damaged_shards().intersection(self.shards)
        if self._unreadable:
            self._follow_repairs()

        self._unchecked_shards: set[str] = set()
        if checksums and (self._checksums is None or not self._checksums[:, 0].all()):
            if not self.is_remote and len(self.shards) <= _MOST_SHARDS_CHECKED_WHOLE:
                self._unchecked_shards = set(self.shards)
            else:
                _log.warning(
                    "Warning: %s comes from an earlier release, so damage to its tensors would go unnoticed. "
                    "Run `reelfeed cache verify` on it once, which adds their checksums.",
                    self.location,
                )

        self._reader: DiskShards | StoreShards = DiskShards(self._folder, self._checksums is not None)
        if self.is_remote:
            local = None
            if local_copy is not None:
                local = LocalCopy(
                    storage.absolute(local_copy), local_copy_bytes, self.location, set(self.shards)
                )
            self._reader = StoreShards(self._folder, local)
        elif local_copy is not None:
            warn_of_no_effect(["local_copy"], f"on {self.location}, which is no URL")

    @property
    def is_editing(self) -> bool:
        """Whether samples have source media beside their targets."""
        return EDITING_KEY in self.extras

    def __repr__(self) -> str:
        whole = f"Cache({self.location!r}, name={self.name!r})"
        return whole if self.parent is None else f"<{len(self)} samples of {whole}>"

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
        return self._descriptions.rows(self._in_manifest(self.checked_ids(sample_ids)))

    @property
    def sample_keys(self) -> NDArray[np.int64]:
        """(N,): a number that a clip has in every plan and cache. Indexing it costs only those samples."""
        if self.parent is not None and self.parent_ids is not None:
            return cast(NDArray[np.int64], Taken(self.parent.sample_keys, self.parent_ids))
        if manifest.SAMPLE_KEYS in self.arrays:
            return self.arrays[manifest.SAMPLE_KEYS]
        return cast(NDArray[np.int64], Computed(len(self), self._descriptions.keys))

    @functools.cached_property
    def column_types(self) -> dict[str, pa.DataType]:
        if not self._has_columns:  # Loading then needs no descriptions.
            return {}
        schema = self._descriptions.schema
        return {name: schema.field(COLUMN + name).type for name in user_columns(schema.names)}

    def read_columns(self, sample_ids: NDArray[np.int64]) -> pa.Table:
        return self._descriptions.columns(self._in_manifest(sample_ids))

    def scanned_with(self) -> tuple[str | None, Sequence[str]]:
        return self.provenance.get("where"), self.provenance.get("exclude", ())

    def narrowed(self, where: str | None, patterns: Sequence[str]) -> Self:
        if where and not self.provenance.keys() & {"where", "imported_from"}:
            # An earlier release wrote it. This may be the scan's filter, which `train` then passed over.
            warn_of_no_effect(
                ["where"], f"on {self.location} until you run its `encode` again, which is quick"
            )
            where = None
        return super().narrowed(where, patterns)

    def filter_names(self) -> list[str]:
        stored = set(self._descriptions.schema.names)
        described = [name for name, needed in _DESCRIBED.items() if stored.issuperset(needed)]
        if "imported_from" in self.provenance:  # Its clips have no times.
            described = [name for name in described if name not in ("kind", "duration")]
        return [*OF_BUCKET, *described, *self.column_types]

    def facts(self, sample_ids: NDArray[np.int64], names: Sequence[str]) -> dict[str, pa.Array]:
        needed = {name: [COLUMN + name] if name in self.column_types else _DESCRIBED[name] for name in names}
        stored = list({each for some in needed.values() for each in some})
        table = self._descriptions.pass_over(self._in_manifest(sample_ids), stored)
        found = {name: table[some[0]] for name, some in needed.items()}
        if needed.get("kind") == _DESCRIBED["kind"]:
            found["kind"] = pc.if_else(found["kind"].is_null(), "image", "video")
        if needed.get("duration") == _DESCRIBED["duration"]:
            found["duration"] = duration_of(table)
        return found

    def take(self, sample_ids: Ids, cause: str) -> Self:
        view = copy.copy(self)
        vars(view).update(self.shared_by_views(sample_ids))
        view._fingerprint = view.view_fingerprint()
        view.slots = {
            name: slot if name in manifest.SHARED_SLOTS else slot.take(sample_ids)
            for name, slot in self.slots.items()
        }
        view.arrays = {name: array for name, array in self.arrays.items() if name.startswith("entry_")}
        offsets = self.slots["latents"].offsets if self.is_editing else None
        media = sample_ids if offsets is None else items_of(offsets, sample_ids)[0]
        for name in self.arrays.keys() - view.arrays.keys() - {"bucket_ids", "repeats", "held_out"}:
            if "." not in name:
                view.arrays[name] = self.arrays[name][media if name.startswith("segment_") else sample_ids]
        view.valid_frames = view.arrays.get("valid_frames")
        return view

    def _in_manifest(self, sample_ids: NDArray[np.int64]) -> NDArray[np.int64]:
        return sample_ids if self.parent_ids is None else self.parent_ids[sample_ids].astype(np.int64)

    def fields(self, entry: int) -> tuple[Field, ...]:
        """The name, type and shape of each tensor of an entry."""
        return parse_layout(self._layouts[self._entry_layout[entry]])

    def distinct_fields(self) -> set[Field]:
        """Of all entries, without reading any."""
        return {field for layout in self._layouts for field in parse_layout(layout)}

    def read_into(
        self, entry: int, field: Field, buffer: Any, fetched: storage.Fetched | None = None
    ) -> None:
        """Fills a contiguous, writable buffer of `field.num_bytes`. Thread-safe."""
        if field.num_bytes == 0:
            return
        shard = self.shards[self._entry_shard[entry]]
        offset = int(self._entry_offset[entry]) + field.offset
        expected = 0 if self._checksums is None else self._checksums.item(entry, self._place(entry, field))

        def is_sound(data: memoryview, checksum: int = 0) -> bool:
            if expected:
                return (checksum or tensor_checksum(data)) == expected
            if shard in self._unchecked_shards:
                if storage.file_checksum(self._folder.shard_path(shard)) != shard.partition("-")[2]:
                    return False
                self._unchecked_shards.discard(shard)
            return True

        try:
            if shard in self._unreadable:
                cause = "is marked as damaged"
            elif self._reader.read_into(shard, offset, memoryview(buffer).cast("B"), is_sound, fetched):
                return
            else:
                cause = "is damaged or cut short"
        except OSError as error:
            cause = f"cannot be read ({error.strerror or 'it is missing'})"
        raise self._folder.damaged(self._folder.shard_path(shard), cause)

    def find_extents(self, entry: int) -> list[storage.Extent]:
        """The bytes that reading an entry would fetch from a store."""
        shard, start = self.shards[self._entry_shard[entry]], int(self._entry_offset[entry])
        if not isinstance(self._reader, StoreShards) or shard in self._unreadable:
            return []
        return [
            storage.Extent(self._folder.shard_path(shard), start + field.offset, field.num_bytes)
            for field in self.fields(entry)
            if field.num_bytes and self._reader.lacks(shard, start + field.offset)
        ]

    def describe_storage(self) -> Storage:
        """Samples lie where their first latents did when the manifest was written, whatever was repaired."""
        slot, shards, offsets = self.slots["latents"], self.arrays["entry_shard"], self.arrays["entry_offset"]
        offset_bits = int(offsets.max()).bit_length()
        spare_bits = 64 - int(shards.max()).bit_length() - offset_bits
        entries = (slot.entries[slot.start(np.arange(part.start, part.stop))] for part in blocks(len(self)))
        places = ((shards[some].astype(np.int64) << offset_bits) + offsets[some] for some in entries)
        order = order_by((each.view(np.uint64) << np.uint64(spare_bits) for each in places), 1, len(self))
        layout_bytes = [sum(field.num_bytes for field in parse_layout(layout)) for layout in self._layouts]
        total_bytes = count_values(self._entry_layout, len(layout_bytes)) @ layout_bytes
        return Storage(float(total_bytes / len(self if self.parent is None else self.parent)), order)

    def shards_in_use(self, shards: Iterable[str]) -> list[str]:
        """Those of `shards` from which an entry is read."""
        numbers = np.flatnonzero(np.isin(self.shards, list(shards)))
        return [self.shards[number] for number in numbers[np.isin(numbers, self._entry_shard)]]

    @property
    def needs_repair(self) -> bool:
        """Whether a shard that is marked as damaged holds the only copy of an entry."""
        return bool(self._unreadable and self.shards_in_use(self._unreadable))

    def _place(self, entry: int, field: Field) -> int:
        """Of a tensor's checksum. A row is too short only if none of its checksums is known."""
        assert self._checksums is not None
        return min(self.fields(entry).index(field), self._checksums.shape[1] - 1)

    def _follow_repairs(self) -> None:
        """Points the entries of damaged shards at the copies that a later run encoded."""
        damaged = [number for number, shard in enumerate(self.shards) if shard in self._unreadable]
        entries = np.flatnonzero(np.isin(self._entry_shard, damaged))
        rows = Index(self._folder).find(self.arrays["entry_key"][entries])
        entries = entries[rows["offset"].is_valid().to_numpy()]
        rows = rows.filter(rows["offset"].is_valid())
        located, lists = manifest.locate(rows)
        if self._checksums is not None:  # The same clip need not encode to the same bits twice.
            new = checksum_rows(rows)
            width = max(new.shape[1], self._checksums.shape[1])
            self._checksums = np.pad(self._checksums, [(0, 0), (0, width - self._checksums.shape[1])])
            self._checksums[entries] = np.pad(new, [(0, 0), (0, width - new.shape[1])])
        self._entry_shard, self._entry_offset = self._entry_shard.copy(), self._entry_offset.copy()
        self._entry_shard[entries] = located["entry_shard"] + len(self.shards)
        self._entry_offset[entries] = located["entry_offset"]
        self.shards = self.shards + lists["shards"]


def find_twin(location: str, fingerprint: str) -> str | None:
    """The name of a sound manifest with these samples, if the cache has one."""
    return manifest.find_manifest(CacheFolder(storage.absolute(location)), fingerprint)


def require_same_parts(datasets: Iterable[BaseDataset]) -> None:
    """For a loader of several ranks, which may have opened a cache before and after a part finished."""
    remedy = "Open it with `partial=True` on one rank, and with that cache's `name` on all of them."
    for cache in datasets:
        if isinstance(cache, Cache) and cache.depends_on_moment:
            first = first_to_say("partial cache", cache.fingerprint)
            if first is None and cache.is_partial:
                _log.warning(
                    "Warning: %s is still growing, and with no process group nothing shows that every rank "
                    "has the same samples. %s",
                    cache.location,
                    remedy,
                )
            elif first not in (None, cache.fingerprint):
                raise ReelfeedError(
                    f"Another rank found other parts of {cache.location} finished than this one. {remedy}"
                )
