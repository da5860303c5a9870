"""The table that every layout gives: one row per media item or unusable file."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

MESSAGE_TYPE = pa.struct(
    {"text": pa.string(), "location": pa.string(), "is_target": pa.bool_(), "is_paired": pa.bool_()}
)
CONVERSATION_TYPE = pa.struct({"task": pa.string(), "messages": pa.list_(MESSAGE_TYPE)})
RECORD_SCHEMA = pa.schema(
    [
        ("path", pa.string()),  # for users: relative to the dataset, with forward slashes
        ("location", pa.string()),  # for `storage`
        ("captions", pa.list_(pa.string())),  # variants; never empty in a usable row
        ("has_caption", pa.bool_()),  # false: made from the name of the file or its folder
        ("label", pa.int64()),  # or null
        ("repeats", pa.int32()),
        ("start_seconds", pa.float64()),  # or null
        ("end_seconds", pa.float64()),  # or null
        ("mask_location", pa.string()),  # or null
        ("group", pa.int32()),  # index into `Listing.groups`
        ("conversation", CONVERSATION_TYPE),  # while a sample of several media is being read; else null
        ("reason", pa.string()),  # null if usable, else the cause and the remedy
    ]
)
_DEFAULTS = {"repeats": 1, "group": 0}


@dataclasses.dataclass(frozen=True)
class Listing:
    """What a dataset holds, before any media file is opened.

    `groups` holds the plan options that the layout itself gives; there is always at least one.
    `label_names[i]` names label i, where labels came from names and not from numbers.
    `probes` holds what a layout knows of media that no probe can open.
    """

    layout: str
    root: str
    records: pa.Table
    groups: tuple[dict[str, Any], ...] = ({},)
    warnings: tuple[str, ...] = ()
    conversations: pa.Table | None = None
    label_names: tuple[str, ...] = ()
    probes: pa.Table | None = None


def make_records(path: Sequence[str] | pa.Array, **columns: Any) -> pa.Table:
    """Records from columns. A column is a list, an Arrow array, or one value for all rows.

    A reader leaves `captions` null where there are none, and `has_caption` null unless it made the
    captions from a name. `read_layout` fills in both.
    """
    given = {**_DEFAULTS, **columns, "path": path}
    arrays = [_column(given.get(field.name), field.type, len(path)) for field in RECORD_SCHEMA]
    return pa.Table.from_arrays(arrays, schema=RECORD_SCHEMA)


def with_columns(records: pa.Table, **columns: Any) -> pa.Table:
    return make_records(**{**{name: records[name] for name in records.column_names}, **columns})


def join_records(parts: Iterable[pa.Table]) -> pa.Table:
    return pa.concat_tables([RECORD_SCHEMA.empty_table(), *parts])


def skip_where(records: pa.Table, condition: pa.Array, reason: str | pa.Array) -> pa.Table:
    """Gives `reason` to the rows where `condition` is true, unless they have one already."""
    reasons = pc.if_else(pc.fill_null(condition, False), reason, pa.scalar(None, pa.string()))
    return with_columns(records, reason=pc.coalesce(records["reason"], reasons))


def _column(values: Any, kind: pa.DataType, num_rows: int) -> pa.Array:
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values.cast(kind)
    if isinstance(values, list):
        return pa.array(values, kind)
    return pa.repeat(pa.scalar(values, kind), num_rows)
