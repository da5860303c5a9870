"""Which shard holds each key. Shards describe themselves; the Parquet index saves opening them all."""

import contextlib
import functools
import itertools
import json
import re
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from numpy.typing import NDArray

from reelfeed import storage
from reelfeed.cache import tensorfile
from reelfeed.cache.folder import FORMAT_VERSION, MISSING, CacheFolder
from reelfeed.cache.keys import KEY_TYPE, Keys, keys_to_arrow
from reelfeed.cache.tensorfile import Field, Stored
from reelfeed.errors import require_known_version
from reelfeed.tables import byte_rows, concat, parquet_bytes, parse_parquet
from reelfeed.workers import map_ahead

_NAME = pa.dictionary(pa.int32(), pa.string())
SCHEMA = pa.schema(
    {"key": KEY_TYPE, "shard": _NAME, "offset": pa.int64(), "layout": _NAME, "shard_bytes": pa.int64()}
    | {"checksums": pa.list_(pa.uint32())},  # One for each tensor. Version 1 has none.
    metadata={"version": str(FORMAT_VERSION)},
)
_VERSION_1 = SCHEMA.remove(SCHEMA.get_field_index("checksums"))
_FILE_NAME = re.compile(r"([0-9a-f]{12}-)?[0-9a-f]{16}")
_READ_THREADS = 16


class Index:
    """The entries of all sound shards, as they were when it was read."""

    def __init__(self, folder: CacheFolder, wanted: Keys | None = None) -> None:
        """With `wanted`, it need not hold other keys, which saves memory."""
        self.folder = folder
        self._wanted = None if wanted is None else np.sort(_leading_bits(wanted))
        files = filter(_FILE_NAME.fullmatch, folder.names("index", suffix=".parquet"))
        self.files = [name for name in files if not folder.is_of_other_part(name)]
        self.damaged: dict[str, str] = {}
        """Shards found missing, cut short or unreadable, with the reason."""

        indexed = concat(SCHEMA, map_ahead(self._read_wanted, self.files, _READ_THREADS, _READ_THREADS))
        if indexed["checksums"].null_count:  # `verify` adds the rows of a shard again, with checksums.
            is_known = indexed["checksums"].is_valid()
            known = indexed.filter(is_known)
            indexed = concat(SCHEMA, [known, _without(indexed.filter(pc.invert(is_known)), shards_of(known))])
        # Listed after the files were read, or a shard written in between would count as missing.
        sizes, marked = folder.shard_sizes(), folder.damaged_shards()
        unindexed = sorted(sizes.keys() - _shard_sizes(indexed).keys() - marked)
        self._unsaved = concat(SCHEMA, map_ahead(self._read_shard, unindexed, _READ_THREADS, _READ_THREADS))
        table = concat(SCHEMA, [indexed, self._unsaved])
        for shard, num_bytes in _shard_sizes(table).items():
            if shard not in marked and sizes.get(shard) != num_bytes and not folder.is_of_other_part(shard):
                self.damaged[shard] = (
                    f"It has {sizes[shard]} of {num_bytes} bytes." if shard in sizes else MISSING
                )
        self.table = _without(table, marked | self.damaged.keys() | shards_of(table) - sizes.keys())

    def find(self, keys: Keys) -> pa.Table:
        return find_rows(self.table, keys)

    def save(self) -> None:
        """Adds the shards that no file covers, and marks the damaged ones."""
        for shard, reason in self.damaged.items():
            self.folder.mark_damaged(shard, reason)
        if len(self._unsaved):
            write_part(self.folder, self._unsaved)

    def rewrite(self, removed_shards: Iterable[str]) -> None:
        """Replaces all files by one. No writer may be running."""
        new = write_part(self.folder, _without(self.table, set(removed_shards)))
        for name in set(self.files) - {new}:
            storage.remove(self.folder.path("index", f"{name}.parquet"))

    def _read_wanted(self, name: str) -> pa.Table:
        table = self._read_file(name)
        if self._wanted is None or not len(table):
            return table
        bits = _leading_bits(byte_rows(table["key"]))
        is_wanted = self._wanted.searchsorted(bits) != self._wanted.searchsorted(bits, side="right")
        # One row of every shard stays, which shows that the shard is indexed.
        is_wanted[np.unique(table["shard"].combine_chunks().indices, return_index=True)[1]] = True
        return table.filter(is_wanted)

    def _read_file(self, name: str) -> pa.Table:
        """Empty if it is damaged, so that its shards are read instead."""
        location = self.folder.path("index", f"{name}.parquet")
        with contextlib.suppress(pa.ArrowException, OSError, ValueError):
            table = parse_parquet(content := storage.read_bytes(location))
            if name.endswith(storage.checksum([content])):
                require_known_version(location, int(table.schema.metadata[b"version"]), FORMAT_VERSION)
                return table.cast(SCHEMA)
            if table.schema.equals(_VERSION_1) and not any(each.null_count for each in table.columns):
                return table.append_column("checksums", pa.nulls(len(table), SCHEMA.field("checksums").type))
        return SCHEMA.empty_table()

    def _read_shard(self, shard: str) -> pa.Table:
        try:
            with contextlib.suppress(ValueError, KeyError):
                return index_shard(shard, tensorfile.read_header(self.folder.shard_path(shard)))
            return check_shard(self.folder, shard)  # It is of version 1, or its header is damaged.
        except (ValueError, FileNotFoundError) as error:
            self.damaged[shard] = str(error) if isinstance(error, ValueError) else MISSING
            return SCHEMA.empty_table()


def find_rows(table: pa.Table, keys: Keys) -> pa.Table:
    """The first row of each key, all null where the key is absent."""
    return table.take(pc.index_in(keys_to_arrow(keys), value_set=table["key"]))


def _leading_bits(keys: Keys) -> NDArray[np.uint64]:
    return np.ascontiguousarray(keys[:, :8]).view(np.uint64)[:, 0]


def describe_tensors(tensors: Mapping[str, Stored]) -> dict[str, str]:
    """What a shard's metadata says of its tensors, so that the index can be rebuilt from headers alone."""
    checksums = "".join(f"{tensorfile.tensor_checksum(each.data):08x}" for each in tensors.values())
    layouts = [(name, each.dtype, each.shape) for name, each in tensors.items()]
    metadata = {"version": str(FORMAT_VERSION), "checksums": checksums}
    return metadata | {"header_checksum": _header_checksum(layouts, metadata)}


def index_shard(shard: str, header: bytes) -> pa.Table:
    """The index rows of a shard, from its header. Raises ValueError or KeyError if it cannot be trusted."""
    fields, metadata = tensorfile.parse_header(header)
    if metadata["header_checksum"] != _header_checksum([field[:3] for field in fields], metadata):
        raise ValueError("its header is damaged")
    return _rows(shard, fields, metadata, np.frombuffer(bytes.fromhex(metadata["checksums"]), ">u4").tolist())


def check_shard(folder: CacheFolder, shard: str) -> pa.Table:
    """The index rows of a shard, from all its bytes. Raises ValueError, with the reason, if it is damaged."""
    location = folder.shard_path(shard)
    try:
        fields, metadata = tensorfile.parse_header(header := tensorfile.read_header(location))
    except ValueError:
        raise ValueError("Its header is damaged.") from None
    expected_bytes = len(header) + sum(field.num_bytes for field in fields)
    if (num_bytes := storage.size_bytes(location)) != expected_bytes:
        raise ValueError(f"It has {num_bytes} of {expected_bytes} bytes.")
    checksums, whole = [], xxhash.xxh3_64(header)
    with storage.open_file(location) as file:
        file.seek(len(header))
        for field in fields:
            whole.update(data := file.read(field.num_bytes))
            checksums.append(tensorfile.tensor_checksum(data))
    if not shard.endswith(whole.hexdigest()):
        raise ValueError("Its checksum differs.")
    return _rows(shard, fields, metadata, checksums)


def checksum_rows(rows: pa.Table) -> NDArray[np.uint32]:
    """(rows, most tensors in one), with zeros where there is no tensor or its checksum is not known."""
    counts = pc.list_value_length(rows["checksums"]).fill_null(0).to_numpy()
    array = np.zeros((len(rows), counts.max(initial=1)), np.uint32)
    array[np.arange(array.shape[1]) < counts[:, None]] = pc.list_flatten(rows["checksums"]).to_numpy()
    return array


def _header_checksum(layouts: Sequence[object], metadata: Mapping[str, str]) -> str:
    return storage.checksum([json.dumps([layouts, metadata["version"], metadata["checksums"]]).encode()])


def _rows(shard: str, fields: Sequence[Field], metadata: Mapping[str, str], checksums: list[int]) -> pa.Table:
    """A shard's tensors are named `<key>/<field>`."""
    require_known_version(f"Shard {shard}", int(metadata["version"]), FORMAT_VERSION)
    rows, remaining = [], iter(checksums)
    for key, group in itertools.groupby(fields, lambda field: field.name.partition("/")[0]):
        entry = list(group)
        layout = [[field.name.partition("/")[2], field.dtype, field.shape] for field in entry]
        rows.append(
            {
                "key": bytes.fromhex(key),
                "shard": shard,
                "offset": entry[0].offset,
                "layout": json.dumps(layout, separators=(",", ":")),
                "shard_bytes": fields[-1].offset + fields[-1].num_bytes,
                "checksums": list(itertools.islice(remaining, len(entry))),
            }
        )
    return pa.Table.from_pylist(rows, SCHEMA)


@functools.cache
def parse_layout(layout: str) -> tuple[Field, ...]:
    """An entry's fields, from their JSON list of name, dtype and shape."""
    fields: list[Field] = []
    for name, dtype, shape in json.loads(layout):
        fields.append(Field.at(sum(field.num_bytes for field in fields), name, dtype, shape))
    return tuple(fields)


def write_part(folder: CacheFolder, table: pa.Table) -> str:
    """Returns the file's name, which ends in its checksum."""
    name = f"{folder.writer}-".lstrip("-") + storage.checksum([content := parquet_bytes(table)])
    storage.write_bytes(folder.path("index", f"{name}.parquet"), [content])
    return name


def shards_of(table: pa.Table) -> set[str]:
    return set(_shard_sizes(table))


def _shard_sizes(table: pa.Table) -> dict[str, int]:
    sizes = table.group_by("shard").aggregate([("shard_bytes", "max")]).to_pydict()
    return dict(zip(sizes["shard"], sizes["shard_bytes_max"], strict=True))


def _without(table: pa.Table, shards: set[str]) -> pa.Table:
    return (
        table.filter(pc.invert(pc.is_in(table["shard"], pa.array(shards, pa.string())))) if shards else table
    )
