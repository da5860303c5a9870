"""The content of files that a table vouched for. The scan knew only their paths, which no key may rest on."""

import contextlib
import dataclasses
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from reelfeed import storage
from reelfeed.cache.keys import make_keys
from reelfeed.catalog import Catalog
from reelfeed.media.claims import CLAIM
from reelfeed.planning import Plan
from reelfeed.progress import progress_bar
from reelfeed.tables import byte_rows, concat, parquet_bytes, parse_parquet
from reelfeed.workers import Ranks, map_ahead

CLAIM_COLUMN = "table_claim"

_SCHEMA = pa.schema({"stamp": pa.string(), "size_bytes": pa.int64(), "content_hash": pa.binary(16)})
_FILES_PER_MEMO = 1024
_READ_THREADS = 8


def identify_files(plan: Plan, ranks: Ranks, is_part: bool) -> Catalog:
    """The catalog with the versions and hashes of the plan's files. Claims move to a column of their own."""
    table = plan.catalog.table
    is_due = np.zeros(len(table), bool)
    is_due[plan.media_items()[0].clips.row] = True
    is_due &= pc.starts_with(table["stamp"], CLAIM).fill_null(False).to_numpy()
    own = np.array_split(np.flatnonzero(is_due), ranks.world_size)[ranks.rank]
    locations = table["location"].take(own).to_pylist()
    if is_part and any(map(storage.is_remote, locations)):  # A listing would grow with the whole dataset.
        versions = list(map_ahead(_version, locations, _READ_THREADS, _FILES_PER_MEMO))
    else:
        versions = storage.file_versions(locations)
    found = _identify(locations, versions)
    found = concat(_SCHEMA, map(parse_parquet, ranks.gather(bytes(parquet_bytes(found)))))
    found = found.take(pa.array(np.cumsum(is_due) - 1, mask=~is_due))
    columns = dict(zip(table.column_names, table.columns, strict=True))
    columns[CLAIM_COLUMN] = pc.if_else(is_due, table["stamp"], None)
    columns |= {name: pc.coalesce(found[name].cast(table[name].type), table[name]) for name in _SCHEMA.names}
    return dataclasses.replace(plan.catalog, table=pa.table(columns))


def file_identities(files: pa.Table, column: str) -> NDArray[np.uint8]:
    """(files, 16). A claim is part of it, so that no row passes unchecked because another was right."""
    hashes = byte_rows(files[column])
    if column != "content_hash" or CLAIM_COLUMN not in files.column_names:
        return hashes
    claims = files[CLAIM_COLUMN]
    distinct = pc.unique(claims)
    salts = make_keys({}, ((claim or "").encode() for claim in distinct.to_pylist()))
    salts = salts * distinct.is_valid().to_numpy(zero_copy_only=False)[:, None]
    return np.asarray(hashes ^ salts[pc.index_in(claims, distinct).to_numpy()])


def _version(location: str) -> str | None:
    with contextlib.suppress(OSError, ValueError):
        return storage.file_version(location)
    return None


def _identify(locations: Sequence[str], versions: Sequence[str | None]) -> pa.Table:
    """A file that cannot be read gets a version that none has, and fails with its reason when decoded."""

    def identify(place: int) -> dict[str, object]:
        with contextlib.suppress(OSError):
            if version := versions[place]:
                content_hash = storage.content_hash(locations[place], version)
                return {
                    "stamp": version,
                    "size_bytes": storage.version_size(version),
                    "content_hash": content_hash,
                }
        return {"stamp": "0:"}

    def remembered(start: int) -> pa.Table:
        places = range(start, min(start + _FILES_PER_MEMO, len(locations)))

        def build() -> bytes:
            rows = list(map_ahead(identify, places, _READ_THREADS, _FILES_PER_MEMO))
            return bytes(parquet_bytes(pa.Table.from_pylist(rows, _SCHEMA)))

        def is_whole(data: bytes) -> bool:  # A failure to read may pass.
            return bool(parse_parquet(data)["content_hash"].null_count == key[1].count(None))

        key = (locations[start : places.stop], versions[start : places.stop])
        data = storage.disk_cached("content-hashes", key, build, is_whole)
        advance(len(places))
        return parse_parquet(data)

    with progress_bar("Hashing files", len(locations)) as advance:
        return concat(_SCHEMA, map(remembered, range(0, len(locations), _FILES_PER_MEMO)))
