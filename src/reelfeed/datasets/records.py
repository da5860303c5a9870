"""What every format gives: a table with one record for each media item or unusable file."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from reelfeed.datasets.files import Folder
from reelfeed.tables import constant, map_chunks, unless_equal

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
        ("group", pa.int32()),  # index into `Contents.groups`
        ("reason", pa.string()),  # null if usable, else the cause and the remedy
    ]
)
# A further column, for a record that is no sample but a source for editing. `target` is a record's path.
SOURCE_OF = pa.field("source_of", pa.struct({"target": pa.string(), "is_reference": pa.bool_()}))
IS_PRIOR = "is_regularization"  # a further column, true for images that get no trigger word
# A further column, with the rows of an edits table that have times. A blank cell is null.
CLIP_EDITS = pa.field(
    "clip_edits",
    pa.list_(
        pa.struct(
            {"start": pa.float64(), "end": pa.float64(), "captions": pa.list_(pa.string())}
            | {"keep": pa.bool_(), "line": pa.int64()}
        )
    ),
)
MAX_REPEATS = 2**31 - 1  # More than an epoch may hold, so `plan` refuses it.
_DEFAULTS = {"repeats": 1, "group": 0}


@dataclasses.dataclass(frozen=True, kw_only=True)
class EncodedMedia:
    """Media that a VAE has encoded already. Nothing probes or cuts them, and `encode` only copies them."""

    SCHEMA: ClassVar[pa.Schema] = pa.schema(
        {
            "location": pa.string(),
            "kind": pa.string(),
            "size_bytes": pa.int64(),
            "content_hash": pa.binary(16),
        }
        | dict.fromkeys(("latent_frames", "latent_height", "latent_width"), pa.int32())
    )

    items: pa.Table
    """A row of `SCHEMA` for each media item."""
    space_ratio: int
    """Pixels per latent cell, along each side."""
    time_ratio: int
    """Frames per latent frame, after the first."""
    fps: int
    """The rate at which videos were encoded."""
    read: Callable[[str, Sequence[str], Sequence[bytes]], Iterator[tuple[int, Any]]]
    """Takes "latents" or "features", locations, and their content hashes. Yields each location's place in
    the list, in any order, with a tensor or else the reason why it has none. Latents are the VAE's mean and
    log-variance (1, 2C, T, H, W), and features a ViT's output (t, h / 2, w / 2, D)."""


@dataclasses.dataclass(frozen=True)
class Contents:
    """What a format found in a dataset. Most formats give only `records`."""

    records: pa.Table
    label_names: Sequence[str] = ()
    """The name of each label, where labels came from names and not from numbers."""
    groups: tuple[dict[str, Any], ...] = ({},)
    """Options of `plan`, and `batch_size`, that the dataset itself gives. A record's `group` chooses."""
    control_folders: Mapping[int, str] = dataclasses.field(default_factory=dict)
    """What the dataset itself gives for the option `control`, by group."""
    encoded: EncodedMedia | None = None
    """For a dataset that holds latents in place of images and videos."""
    searched: Sequence[Folder] = ()
    """Further folders, beside the dataset's own, whose unused files are to be listed."""
    unused_media_reason: str = (
        "Not part of this dataset's format. To read every file, pass `layout='folder'`."
    )
    """Why an image or video that has no record is left out."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Listing(Contents):
    """Everything that a dataset holds, before any media file is opened."""

    layout: str
    root: str
    warnings: tuple[str, ...] = ()


def make_records(path: Sequence[str] | pa.Array, **columns: Any) -> pa.Table:
    """Records from columns. A column is a list, an Arrow array, or one value for all rows.

    A format leaves `captions` null where there are none, and `has_caption` null unless it made the
    captions from a name. `finish_captions` fills in both. Columns beyond RECORD_SCHEMA are carried along.
    """
    given = {**_DEFAULTS, **columns, "path": path}
    if isinstance(captions := given.get("captions"), list):  # Arrow would take a text for a list of letters.
        given["captions"] = [[each] if isinstance(each, str) else each for each in captions]
    kinds = dict.fromkeys([*RECORD_SCHEMA.names, *given]) | {each.name: each.type for each in RECORD_SCHEMA}
    return pa.table({name: _column(given.get(name), kind, len(path)) for name, kind in kinds.items()})


def with_columns(records: pa.Table, **columns: Any) -> pa.Table:
    return make_records(**{**{name: records[name] for name in records.column_names}, **columns})


def join_records(parts: Iterable[pa.Table]) -> pa.Table:
    return pa.concat_tables([RECORD_SCHEMA.empty_table(), *parts], promote_options="default")


def skip_where(records: pa.Table, condition: pa.Array, reason: str | pa.Array) -> pa.Table:
    """Gives `reason` to the rows where `condition` is true, unless they have one already."""
    reasons = add_reasons(records["reason"], condition, reason)
    return records.set_column(records.schema.get_field_index("reason"), "reason", reasons)


def add_reasons(reasons: pa.Array, condition: pa.Array, reason: str | pa.Array) -> pa.ChunkedArray:
    def choose(own: pa.Array, applies: pa.Array, new: pa.Array) -> pa.Array:
        return pc.coalesce(own, pc.if_else(applies.fill_null(False), new, pa.scalar(None, pa.string())))

    return map_chunks(choose, reasons, condition, _column(reason, pa.string(), len(reasons)))


def _column(values: Any, kind: pa.DataType | None, num_rows: int) -> pa.Array:
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values if kind is None else values.cast(kind)
    if isinstance(values, list):
        return pa.array(values, kind)
    return constant(pa.scalar(values, kind), num_rows)


def as_lists(texts: pa.Array) -> pa.Array:
    """Each text as a list of one; null stays null."""
    if isinstance(texts, pa.ChunkedArray):
        return pa.chunked_array(map(as_lists, texts.chunks), pa.list_(pa.string()))
    return pa.ListArray.from_arrays(np.arange(len(texts) + 1, dtype=np.int32), texts, mask=texts.is_null())


def map_captions(captions: pa.Array, change: Callable[[pa.Array], pa.Array]) -> pa.Array:
    """Applies a function of a string array to every variant."""
    if isinstance(captions, pa.ChunkedArray):
        return pa.chunked_array([map_captions(chunk, change) for chunk in captions.chunks], captions.type)
    offsets = pc.subtract(captions.offsets, captions.offsets[0])
    texts = captions.values[captions.offsets[0].as_py() : captions.offsets[-1].as_py()]
    return pa.ListArray.from_arrays(offsets, unless_equal(change(texts), texts), mask=captions.is_null())


def with_prefix(captions: pa.Array, prefix: str) -> pa.Array:
    return map_captions(
        captions, lambda texts: pc.utf8_trim_whitespace(pc.binary_join_element_wise(prefix, texts, ""))
    )
