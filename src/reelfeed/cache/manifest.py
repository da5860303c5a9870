"""Manifests: immutable lists of samples, each pointing at its entries."""

import datetime
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike, NDArray

from reelfeed import storage
from reelfeed.cache import tensorfile
from reelfeed.cache.folder import FORMAT_VERSION, CacheFolder, DamagedFileError, checksum, file_checksum
from reelfeed.cache.index import Index
from reelfeed.cache.keys import Keys, distinct_keys
from reelfeed.cache.tensorfile import Stored
from reelfeed.errors import ReelfeedError
from reelfeed.families import ModelSpec
from reelfeed.tables import parquet_bytes

ROWS_PER_GROUP = 16384
# A manifest is three files of one name. The JSON comes last, and makes it exist.
SUFFIXES = ("safetensors", "parquet", "json")
MANIFEST_NAME = re.compile(r"\d{6,}-[0-9a-f]{16}")
# Tensors that lie on the latents' grid in any cache. `extras["on_grid"]` and the spec name the others.
ALWAYS_ON_GRID = frozenset({"latents", "loss_mask"})


@dataclass(frozen=True)
class Slot:
    """Each sample's entries of one kind, such as its latents or its captions."""

    entries: NDArray[np.int32]
    offsets: NDArray[np.int64] | None = None
    """(N + 1,): where each sample's entries begin. None if every sample has exactly one."""

    def start(self, sample_ids: ArrayLike) -> NDArray[np.int64]:
        ids = np.asarray(sample_ids, np.int64)
        return ids if self.offsets is None else self.offsets[ids]

    def count(self, sample_ids: ArrayLike) -> NDArray[np.int64]:
        return self.start(np.add(sample_ids, 1)) - self.start(sample_ids)

    def of(self, sample_id: int) -> NDArray[np.int32]:
        return self.entries[self.start(sample_id) : self.start(sample_id + 1)]


@dataclass(frozen=True, kw_only=True)
class Contents:
    """What a manifest says, with entries named by key."""

    spec: ModelSpec
    buckets: NDArray[np.int64]
    """(K, 3) of frames, height and width."""
    columns: Mapping[str, NDArray[Any]]
    """`bucket_ids`, `repeats`, `held_out`, and any other numbers that the loader needs."""
    slots: Mapping[str, tuple[Keys, NDArray[np.int64] | None]]
    """The keys of all samples one after another, and `Slot.offsets`."""
    empty_text: Keys | None
    """(1, 16): the empty caption, for dropout."""
    descriptions: pa.Table
    """A row for each sample, for people to read: `path`, `start_seconds`, `end_seconds`, `captions`."""
    provenance: Mapping[str, Any] = field(default_factory=dict)
    """How it was made. Batches do not depend on it."""
    extras: Mapping[str, Any] = field(default_factory=dict)
    """What a special kind of sample adds, as JSON."""


def write_manifest(index: Index, contents: Contents) -> str:
    """Writes a manifest, unless the newest is the very same, and returns its name."""
    folder = index.folder
    arrays, header = _resolve(index, contents)
    stored = {  # Wide items first, which keeps every array aligned.
        name: Stored(
            array.dtype.name, array.shape, np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
        )
        for name, array in sorted(arrays.items(), key=lambda item: -item[1].itemsize)
    }
    files: dict[str, list[bytes | memoryview]] = {
        "safetensors": tensorfile.serialize(stored, {"version": str(FORMAT_VERSION)}),
        "parquet": [parquet_bytes(contents.descriptions, ROWS_PER_GROUP)],
    }
    header["checksums"] = {suffix: checksum(chunks) for suffix, chunks in files.items()}
    digest = checksum([json.dumps(header).encode()])

    names = manifest_names(folder)
    if names and names[-1].endswith(digest) and not damaged_files(folder, names[-1]):
        return names[-1]
    name = f"{_number(names[-1]) + 1 if names else 1:06d}-{digest}"
    header["created"] = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
    files["json"] = [json.dumps(header).encode()]
    for suffix in SUFFIXES:
        storage.write_bytes(manifest_path(folder, name, suffix), files[suffix])
    return name


def manifest_names(folder: CacheFolder) -> list[str]:
    """Oldest first."""
    return sorted(filter(MANIFEST_NAME.fullmatch, folder.names("manifests", suffix=".json")), key=_number)


def manifest_path(folder: CacheFolder, name: str, suffix: str) -> str:
    return folder.path("manifests", f"{name}.{suffix}")


def read_manifest(folder: CacheFolder, name: str) -> dict[str, Any]:
    return folder.read_json("manifests", f"{name}.json")


def damaged_files(folder: CacheFolder, name: str) -> list[str]:
    """The files of a manifest that do not match their checksums."""
    try:
        checksums = read_manifest(folder, name)["checksums"]
    except DamagedFileError:
        return [f"{name}.json"]
    return [
        f"{name}.{suffix}"
        for suffix, expected in checksums.items()
        if file_checksum(manifest_path(folder, name, suffix)) != expected
    ]


def locate(rows: pa.Table) -> tuple[dict[str, NDArray[Any]], dict[str, list[str]]]:
    """Index rows as arrays, and the lists of shards and layouts that the arrays point into."""
    arrays, lists = {"entry_offset": rows["offset"].to_numpy()}, {}
    for column in ("shard", "layout"):
        values = rows[column].combine_chunks()
        used = pc.dictionary_encode(values.indices)
        arrays[f"entry_{column}"] = used.indices.to_numpy()
        lists[f"{column}s"] = values.dictionary.take(used.dictionary).to_pylist()
    return arrays, lists


def _resolve(index: Index, contents: Contents) -> tuple[dict[str, NDArray[Any]], dict[str, Any]]:
    key_lists = [keys for keys, _ in contents.slots.values()]
    all_keys = np.concatenate(key_lists if contents.empty_text is None else [*key_lists, contents.empty_text])
    firsts, entries = distinct_keys(all_keys)
    arrays: dict[str, NDArray[Any]] = {**contents.columns, "entry_key": all_keys[firsts]}
    begin = 0
    for name, (keys, offsets) in contents.slots.items():
        arrays[f"{name}.entries"] = entries[begin : begin + len(keys)]
        if offsets is not None and not np.array_equal(offsets, np.arange(len(offsets))):
            arrays[f"{name}.offsets"] = offsets.astype(np.int64)
        begin += len(keys)

    # Covers what batches depend on, but not where it lies: a loader's state outlives a repair or a move.
    shared = json.dumps([contents.buckets.tolist(), contents.extras], sort_keys=True).encode()
    fingerprint = checksum([shared, *(np.ascontiguousarray(arrays[name]).data for name in sorted(arrays))])

    rows = index.find(arrays["entry_key"])
    if rows["offset"].null_count:
        raise ReelfeedError(f"Shards vanished from {index.folder.root} during encoding. Run it again.")
    located, lists = locate(rows)
    return arrays | located, {
        "version": FORMAT_VERSION,
        "fingerprint": fingerprint,
        "num_samples": len(contents.descriptions),
        "spec": contents.spec.to_dict(),
        "buckets": contents.buckets.tolist(),
        "slots": list(contents.slots),
        "empty_text": None if contents.empty_text is None else int(entries[-1]),
        "provenance": contents.provenance,
        "extras": contents.extras,
        **lists,
    }


def _number(name: str) -> int:
    return int(name.partition("-")[0])
