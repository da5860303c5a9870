"""The last steps for captions of any layout: a fallback, the prefix, and one spelling."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from reelfeed.datasets.names import MEDIA_ENDING
from reelfeed.datasets.records import with_columns


def finish_captions(records: pa.Table, prefix: str) -> pa.Table:
    # Batch by batch: all captions together may be more than one Arrow array holds.
    batches = [_finish(pa.Table.from_batches([batch]), prefix) for batch in records.to_batches()]
    return pa.concat_tables(batches) if batches else records


def captions_from_names(paths: pa.Array) -> pa.Array:
    """`clips/red_car.mp4` gives `red car`."""
    stems = pc.replace_substring_regex(
        pc.replace_substring_regex(paths, "(?s)^.*/", ""), MEDIA_ENDING + "$", ""
    )
    return pc.utf8_trim_whitespace(pc.replace_substring(stems, "_", " "))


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
    return pa.ListArray.from_arrays(offsets, change(texts), mask=captions.is_null())


def with_prefix(captions: pa.Array, prefix: str) -> pa.Array:
    return map_captions(
        captions, lambda texts: pc.utf8_trim_whitespace(pc.binary_join_element_wise(prefix, texts, ""))
    )


def _finish(records: pa.Table, prefix: str) -> pa.Table:
    captions = records["captions"]
    has_caption = pc.coalesce(records["has_caption"], captions.is_valid())
    if captions.null_count:
        captions = pc.coalesce(captions, as_lists(captions_from_names(records["path"])))
    if prefix.strip():
        captions = with_prefix(captions, prefix.rstrip() + " ")
    captions = map_captions(captions, _tidy)
    if records["reason"].null_count < len(records):
        captions = pc.if_else(records["reason"].is_null(), captions, pa.scalar([], captions.type))
    return with_columns(records, captions=captions, has_caption=has_caption)


def _tidy(texts: pa.Array) -> pa.Array:
    """Removes what an editor adds unseen, so that captions which look the same are the same."""
    is_odd = pc.match_substring_regex(texts, "[^ -~]")
    odd = pc.replace_substring(pc.utf8_normalize(texts.filter(is_odd), "NFC"), "\u00a0", " ")
    odd = pc.replace_substring_regex(odd, r"(?m)[ \t\r\x00]+$|\x{feff}", "")
    return pc.replace_with_mask(texts, is_odd, odd)
