"""Which shard holds each key. Shards describe themselves; the Parquet index saves opening them all."""

import functools
import itertools
import json
import re
import secrets
from collections.abc import Iterable

import pyarrow as pa
import pyarrow.compute as pc

from reelfeed import storage
from reelfeed.cache import tensorfile
from reelfeed.cache.folder import FORMAT_VERSION, CacheFolder
from reelfeed.cache.keys import KEY_TYPE, Keys, keys_to_arrow
from reelfeed.cache.tensorfile import Field
from reelfeed.errors import require_known_version
from reelfeed.tables import concat, parquet_bytes, read_parquet
from reelfeed.workers import map_ahead

_NAME = pa.dictionary(pa.int32(), pa.string())
SCHEMA = pa.schema(
    {"key": KEY_TYPE, "shard": _NAME, "offset": pa.int64(), "layout": _NAME, "shard_bytes": pa.int64()},
    metadata={"version": str(FORMAT_VERSION)},
)
_PART_NAME = re.compile(r"[0-9a-f]{16}")
_READ_THREADS = 16


class Index:
    """The entries of all sound shards, as they were when it was read."""

    def __init__(self, folder: CacheFolder) -> None:
        self.folder = folder
        self.parts = list(filter(_PART_NAME.fullmatch, folder.names("index", suffix=".parquet")))
        self.damaged: dict[str, str] = {}
        """Shards found missing, cut short or unreadable, with the reason."""

        indexed = concat(SCHEMA, map_ahead(self._read_part, self.parts, _READ_THREADS, _READ_THREADS))
        # Listed after the parts were read, or a shard written in between would count as missing.
        sizes, marked = folder.shard_sizes(), folder.damaged_shards()
        unindexed = sorted(sizes.keys() - _shard_sizes(indexed).keys() - marked)
        self._unsaved = concat(SCHEMA, map_ahead(self._read_shard, unindexed, _READ_THREADS, _READ_THREADS))
        table = concat(SCHEMA, [indexed, self._unsaved])
        for shard, num_bytes in _shard_sizes(table).items():
            if shard not in marked and sizes.get(shard) != num_bytes:
                self.damaged[shard] = (
                    f"It has {sizes[shard]} of {num_bytes} bytes." if shard in sizes else "It is missing."
                )
        self.table = _without(table, marked | self.damaged.keys())

    def find(self, keys: Keys) -> pa.Table:
        """The row of each key, all null where the key is absent."""
        return self.table.take(pc.index_in(keys_to_arrow(keys), value_set=self.table["key"]))

    def save(self) -> None:
        """Adds the shards that no part covers, and marks the damaged ones."""
        for shard, reason in self.damaged.items():
            self.folder.mark_damaged(shard, reason)
        if len(self._unsaved):
            write_part(self.folder, self._unsaved)

    def rewrite(self, removed_shards: Iterable[str]) -> None:
        """Replaces all parts by one. No writer may be running."""
        write_part(self.folder, _without(self.table, set(removed_shards)))
        for part in self.parts:
            storage.remove(self.folder.path("index", f"{part}.parquet"))

    def _read_part(self, part: str) -> pa.Table:
        location = self.folder.path("index", f"{part}.parquet")
        try:
            table = read_parquet(location)
        except (pa.ArrowException, OSError):
            return SCHEMA.empty_table()  # Its shards are read instead.
        require_known_version(location, int(table.schema.metadata[b"version"]), FORMAT_VERSION)
        return table

    def _read_shard(self, shard: str) -> pa.Table:
        try:
            return index_shard(shard, tensorfile.read_header(self.folder.shard_path(shard)))
        except ValueError:
            self.damaged[shard] = "Its header is damaged."
            return SCHEMA.empty_table()


def index_shard(shard: str, header: bytes) -> pa.Table:
    """The index rows of a shard, whose tensors are named `<key>/<field>`."""
    fields, metadata = tensorfile.parse_header(header)
    require_known_version(f"Shard {shard}", int(metadata["version"]), FORMAT_VERSION)
    rows = []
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


def write_part(folder: CacheFolder, table: pa.Table) -> None:
    storage.write_bytes(folder.path("index", f"{secrets.token_hex(8)}.parquet"), [parquet_bytes(table)])


def _shard_sizes(table: pa.Table) -> dict[str, int]:
    sizes = table.group_by("shard").aggregate([("shard_bytes", "max")]).to_pydict()
    return dict(zip(sizes["shard"], sizes["shard_bytes_max"], strict=True))


def _without(table: pa.Table, shards: set[str]) -> pa.Table:
    return (
        table.filter(pc.invert(pc.is_in(table["shard"], pa.array(shards, pa.string())))) if shards else table
    )
