"""Manifests: immutable lists of samples, each pointing at its entries."""

import collections
import contextlib
import datetime
import json
import re
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import ArrayLike, NDArray

from reelfeed import storage
from reelfeed.cache import tensorfile
from reelfeed.cache.folder import FORMAT_VERSION, CacheFolder
from reelfeed.cache.index import Index, checksum_rows
from reelfeed.cache.keys import Keys, distinct_keys
from reelfeed.cache.tensorfile import Stored
from reelfeed.catalog.filtering import user_columns
from reelfeed.errors import DamagedError, ReelfeedError
from reelfeed.families import ModelSpec
from reelfeed.planning.arrays import Taken
from reelfeed.planning.keys import KEY_COLUMNS, keys_of
from reelfeed.planning.views import Ids, items_of
from reelfeed.storage.mapping import Content, map_file
from reelfeed.tables import in_chunks, parquet_bytes

ROWS_PER_GROUP = 16384
# A manifest has the lowest version that can hold it, so that earlier releases open all that they can.
_OWN_DATA_VERSION = 3  # with no spec, or with columns
NEWEST_VERSION = 4  # with sound
CHECKSUMS = "checksums.safetensors"
# An array that earlier releases neither wrote nor read. For its dot, they leave it out when they join parts.
SAMPLE_KEYS = "sample.keys"
# A manifest is files of one name with these suffixes. The JSON comes last, and makes it exist.
SUFFIXES = ("safetensors", "parquet", CHECKSUMS, "json")
# Marks one that is being written or removed. Without it, files that lack their JSON are damage.
_UNFINISHED = "unfinished"
MANIFEST_NAME = re.compile(r"\d{6,}-[0-9a-f]{16}")
# Tensors that lie on the latents' grid in any cache. `extras["on_grid"]` and the spec name the others.
ALWAYS_ON_GRID = frozenset({"latents", "loss_mask"})
SHARED_SLOTS = ("tokenizer",)  # One entry serves all samples.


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

    def take(self, sample_ids: Ids) -> "Slot":
        """For a view of these samples."""
        places, offsets = (sample_ids, None) if self.offsets is None else items_of(self.offsets, sample_ids)
        return Slot(cast(NDArray[np.int32], Taken(self.entries, places)), offsets)

    def of(self, sample_id: int) -> NDArray[np.int32]:
        return self.entries[self.start(sample_id) : self.start(sample_id + 1)]


@dataclass(frozen=True, kw_only=True)
class Contents:
    """What a manifest says, with entries named by key."""

    spec: ModelSpec | None
    """None for the outputs of a user's encoder."""
    buckets: NDArray[np.int64]
    """(K, 3) of frames, height and width."""
    columns: Mapping[str, NDArray[Any]]
    """`bucket_ids`, `repeats`, `held_out`, and any other numbers that the loader needs."""
    slots: Mapping[str, tuple[Keys, NDArray[np.int64] | None]]
    """The keys of all samples one after another, and `Slot.offsets`."""
    empty_text: Keys | None
    """(1, 16): the empty caption, for dropout."""
    descriptions: pa.Table | memoryview
    """A row for each sample, for people to read: `path`, `start_seconds`, `end_seconds`, `captions`. The
    user's columns follow, named as in the catalog. It may come as Parquet already."""
    provenance: Mapping[str, Any] = field(default_factory=dict)
    """How it was made. Batches do not depend on it."""
    extras: Mapping[str, Any] = field(default_factory=dict)
    """What a special kind of sample adds, as JSON."""

    def all_keys(self) -> Keys:
        key_lists = [keys for keys, _ in self.slots.values()]
        return np.concatenate(key_lists if self.empty_text is None else [*key_lists, self.empty_text])


class Draft:
    """A manifest that has no name yet."""

    def __init__(self, contents: Contents, find: Callable[[Keys], pa.Table]) -> None:
        """`find` gives each key's row of the index."""
        arrays, header = _list_samples(contents)
        rows = find(arrays["entry_key"])
        if rows["offset"].null_count:
            raise ReelfeedError("Shards vanished from the cache during encoding. Run it again.")
        located, lists = locate(rows)
        # Wide items come first, which keeps every array aligned.
        keys = {SAMPLE_KEYS: _sample_keys(contents.descriptions)}  # No fingerprint depends on them.
        ordered = sorted((arrays | located | keys).items(), key=lambda item: -item[1].itemsize)
        stored = {name: Stored.of_array(array) for name, array in ordered}
        files: dict[str, list[bytes | memoryview]] = {
            "safetensors": tensorfile.serialize(stored, {"version": str(FORMAT_VERSION)}),
            "parquet": [_as_parquet(contents.descriptions)],
        }
        header |= lists | {
            "checksums": {suffix: storage.checksum(chunks) for suffix, chunks in files.items()}
        }
        self.digest = _digest(header)
        header["created"] = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
        files["json"] = [json.dumps(header).encode()]
        self._header, self._files, self._checksums = header, files, checksum_rows(rows)

    def store(self, folder: CacheFolder, name: str) -> None:
        files = self._files | {CHECKSUMS: serialize_checksums(name, self._checksums)}
        with _unfinished(folder, name):
            for suffix in SUFFIXES:
                storage.write_bytes(manifest_path(folder, name, suffix), files[suffix])

    def publish(self, folder: CacheFolder) -> str:
        """Stores it, unless the newest is the very same, and returns its name. Mends its equals."""
        names = manifest_names(folder)
        if names and _is_version_1_of(folder, names[-1], self._header):
            return names[-1]
        due = [name for name in names if name.endswith(self.digest) and damaged_files(folder, name)]
        if not (names and names[-1].endswith(self.digest)):
            names.append(f"{number_of(names[-1]) + 1 if names else 1:06d}-{self.digest}")
            due.append(names[-1])
        for name in due:
            self.store(folder, name)
        return names[-1]


def write_manifest(index: Index, contents: Contents) -> str:
    return Draft(contents, index.find).publish(index.folder)


def find_manifest(
    folder: CacheFolder, fingerprint: str, fits: Callable[[Mapping[str, Any]], bool] = bool
) -> str | None:
    """The newest sound manifest that has these samples, and whose JSON `fits`."""
    for name in reversed(manifest_names(folder)):
        with contextlib.suppress(DamagedError):
            header = read_manifest(folder, name)
            if header["fingerprint"] == fingerprint and fits(header) and not damaged_files(folder, name):
                return name
    return None


def find_equal(folder: CacheFolder, contents: Contents) -> str | None:
    """As `find_manifest`. No fingerprint covers the user's columns, so those are compared too."""
    own = _list_samples(contents)[1]
    values = "columns" in own and storage.checksum([_as_parquet(contents.descriptions)])
    return find_manifest(
        folder,
        own["fingerprint"],
        lambda other: ("columns" in other and other["checksums"]["parquet"]) == values,
    )


def remove_manifests_except(folder: CacheFolder, kept: Container[str]) -> None:
    for name in _suffixes_by_name(folder):
        if name not in kept:
            remove_manifest(folder, name)


def remove_manifest(folder: CacheFolder, name: str) -> None:
    with _unfinished(folder, name):
        for suffix in reversed(SUFFIXES):
            storage.remove(manifest_path(folder, name, suffix))


def manifest_names(folder: CacheFolder, evidence: Iterable[str] = (CHECKSUMS,)) -> list[str]:
    """Oldest first. One that has lost its JSON counts if it still has a file with a suffix in `evidence`.

    Version 1 did not mark what was unfinished, so its other files prove nothing.
    """
    names = [
        name
        for name, suffixes in _suffixes_by_name(folder).items()
        if "json" in suffixes or (suffixes.intersection(evidence) and _UNFINISHED not in suffixes)
    ]
    return sorted(names, key=number_of)


def manifest_path(folder: CacheFolder, name: str, suffix: str) -> str:
    return folder.path("manifests", f"{name}.{suffix}")


def read_manifest(folder: CacheFolder, name: str) -> dict[str, Any]:
    """The JSON, checked against the digest in the name."""
    header = folder.read_json("manifests", f"{name}.json", newest=NEWEST_VERSION)
    if not name.endswith(_digest(header)):
        raise folder.damaged(manifest_path(folder, name, "json"))
    return {"created": None} | header


def serialize_checksums(name: str, checksums: NDArray[np.uint32]) -> list[bytes | memoryview]:
    """The file that has a checksum for each tensor of a manifest's entries.

    It vouches for itself, so that `verify` can add it to a manifest of version 1.
    """
    metadata = {"version": str(FORMAT_VERSION), "checksum": _digest_checksums(name, checksums)}
    return tensorfile.serialize({"entry_checksums": Stored.of_array(checksums)}, metadata)


def read_checksums(folder: CacheFolder, name: str, header: Mapping[str, Any]) -> NDArray[np.uint32] | None:
    """(entries, most tensors in one), or None for a manifest of version 1 that has none."""
    if header["version"] == 1 and not storage.exists(manifest_path(folder, name, CHECKSUMS)):
        return None

    def is_sound(content: Content) -> bool:
        arrays, metadata = tensorfile.view_arrays(content)
        return metadata["checksum"] == _digest_checksums(name, arrays["entry_checksums"])

    return tensorfile.view_arrays(_map(folder, name, CHECKSUMS, is_sound))[0]["entry_checksums"]


def read_arrays(folder: CacheFolder, name: str, expected: str | None) -> dict[str, NDArray[Any]]:
    """The file is checked against the checksum `expected`, if that is given."""

    def is_sound(content: Content) -> bool:
        return bool(tensorfile.view_arrays(content)) and _matches(content, expected)

    return tensorfile.view_arrays(_map(folder, name, "safetensors", is_sound))[0]


def damaged_files(folder: CacheFolder, name: str) -> list[str]:
    """The files of a manifest that do not match their checksums."""
    try:
        header = read_manifest(folder, name)
    except DamagedError:
        return [f"{name}.json"]
    damaged = [
        f"{name}.{suffix}"
        for suffix, expected in header["checksums"].items()
        if storage.file_checksum(manifest_path(folder, name, suffix)) != expected
    ]
    try:
        read_checksums(folder, name, header)
    except DamagedError:
        damaged.append(f"{name}.{CHECKSUMS}")
    return damaged


def locate(rows: pa.Table) -> tuple[dict[str, NDArray[Any]], dict[str, list[str]]]:
    """Index rows as arrays, and the lists of shards and layouts that the arrays point into."""
    arrays, lists = {"entry_offset": rows["offset"].to_numpy()}, {}
    for column in ("shard", "layout"):
        values = rows[column].combine_chunks()
        used = pc.dictionary_encode(values.indices)
        arrays[f"entry_{column}"] = used.indices.to_numpy()
        lists[f"{column}s"] = values.dictionary.take(used.dictionary).to_pylist()
    return arrays, lists


def _list_samples(contents: Contents) -> tuple[dict[str, NDArray[Any]], dict[str, Any]]:
    all_keys = contents.all_keys()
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
    fingerprint = storage.checksum(
        [shared, *(np.ascontiguousarray(arrays[name]).data for name in sorted(arrays))]
    )

    text = contents.descriptions
    schema = pq.read_schema(pa.BufferReader(text)) if isinstance(text, memoryview) else text.schema
    columns = user_columns(schema.names)
    version = FORMAT_VERSION if contents.spec and not columns else _OWN_DATA_VERSION
    return arrays, {
        "version": NEWEST_VERSION if contents.spec and contents.spec.audio else version,
        **({"columns": columns} if columns else {}),
        "fingerprint": fingerprint,
        "num_samples": len(contents.columns["bucket_ids"]),
        "spec": contents.spec and contents.spec.to_dict(),
        "buckets": contents.buckets.tolist(),
        "slots": list(contents.slots),
        "empty_text": None if contents.empty_text is None else int(entries[-1]),
        "provenance": contents.provenance,
        "extras": contents.extras,
    }


def _as_parquet(descriptions: pa.Table | memoryview) -> memoryview:
    return (
        descriptions if isinstance(descriptions, memoryview) else parquet_bytes(descriptions, ROWS_PER_GROUP)
    )


def _sample_keys(descriptions: pa.Table | memoryview) -> NDArray[np.int64]:
    if isinstance(descriptions, memoryview):
        file = pq.ParquetFile(pa.BufferReader(descriptions))
        pieces = file.iter_batches(columns=[name for name in KEY_COLUMNS if name in file.schema_arrow.names])
    else:
        pieces = in_chunks(descriptions)
    return np.concatenate([np.empty(0, np.int64), *map(keys_of, pieces)])


def _map(folder: CacheFolder, name: str, suffix: str, is_sound: Callable[[Content], bool]) -> Content:
    location = manifest_path(folder, name, suffix)
    if (content := map_file(location, "manifests", is_sound)) is None:
        raise folder.damaged(location)
    return content


def _matches(content: Content, expected: str | None) -> bool:
    if expected and isinstance(content, np.memmap):  # Hashing the map would hold all its pages in memory.
        return storage.file_checksum(str(content.filename)) == expected
    return not expected or storage.checksum([content.data]) == expected


def _is_version_1_of(folder: CacheFolder, name: str, header: Mapping[str, Any]) -> bool:
    """Whether an earlier release wrote this very manifest, which a training run may remember by its name."""

    def essence(header: Mapping[str, Any]) -> str:
        spec = header["spec"]
        own = [header["fingerprint"], header["shards"], spec and ModelSpec.from_dict(spec).to_dict()]
        return json.dumps([*own, header["checksums"]["parquet"], header["provenance"].get("failed")])

    with contextlib.suppress(DamagedError):
        old = read_manifest(folder, name)
        return old["version"] == 1 and essence(old) == essence(header) and not damaged_files(folder, name)
    return False


def _digest(header: Mapping[str, Any]) -> str:
    return storage.checksum([json.dumps({key: header[key] for key in header if key != "created"}).encode()])


def _digest_checksums(name: str, checksums: NDArray[np.uint32]) -> str:
    return storage.checksum([f"{name} {checksums.dtype} {checksums.shape}".encode(), checksums.data])


def _suffixes_by_name(folder: CacheFolder) -> dict[str, set[str]]:
    found = collections.defaultdict(set)
    for file in folder.names("manifests"):
        name, _, suffix = file.partition(".")
        if MANIFEST_NAME.fullmatch(name):
            found[name].add(suffix)
    return found


@contextlib.contextmanager
def _unfinished(folder: CacheFolder, name: str) -> Iterator[None]:
    storage.write_bytes(manifest_path(folder, name, _UNFINISHED), [])
    yield
    storage.remove(manifest_path(folder, name, _UNFINISHED))


def number_of(name: str) -> int:
    return int(name.partition("-")[0])
