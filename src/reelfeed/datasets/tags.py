"""Variants of a caption whose tags, the parts between its commas, are shuffled or partly dropped."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from numpy.typing import NDArray

from reelfeed.datasets.settings import ScanSettings
from reelfeed.scheduling import count_seeds, uniform

TAG_OPTIONS = ("shuffle_tags", "tag_dropout", "keep_tags")
"""A format may also give each for every record, as a column of that name. The user's option wins."""


def varies_tags(records: pa.Table, settings: ScanSettings) -> bool:
    return bool(settings.shuffle_tags or settings.tag_dropout) or "shuffle_tags" in records.column_names


def with_tag_variants(
    captions: pa.Array, records: pa.Table, settings: ScanSettings, must_stay: Callable[[pa.Array], pa.Array]
) -> pa.Array:
    """Each caption as written, and then its variants, which depend on its text and these options alone.

    `must_stay` says which tags keep their place, besides the first `keep_tags`.
    """
    options = [_of_each_record(records, settings, name) for name in TAG_OPTIONS]
    is_varied = options[0].astype(bool) | (options[1] > 0)
    if not is_varied.any():
        return captions
    lengths = pc.list_value_length(captions).to_numpy()
    owners = np.arange(len(captions)).repeat(lengths)
    copies = np.where(is_varied, settings.tag_variants, 1)
    originals = pc.list_flatten(captions)
    sources, turns = _expand(copies[owners])
    texts = originals.take(sources)
    hashes = np.fromiter(map(xxhash.xxh3_64_intdigest, originals.cast(pa.binary()).to_pylist()), np.uint64)
    is_new = turns > 0
    # Cache keys rest on these numbers, so they come from no generator that NumPy might change.
    seeds = count_seeds(hashes.view(np.int64)[sources[is_new]], turns[is_new])
    rows = owners[sources[is_new]]
    varied = _vary(texts.filter(is_new), seeds, must_stay, *(values[rows] for values in options))
    offsets = np.append(0, np.cumsum(lengths * copies)).astype(np.int32)
    return pa.ListArray.from_arrays(offsets, pc.replace_with_mask(texts, pa.array(is_new), varied))


def _vary(
    texts: pa.Array,
    seeds: NDArray[np.int64],
    must_stay: Callable[[pa.Array], pa.Array],
    is_shuffled: NDArray[Any],
    dropout: NDArray[Any],
    num_kept: NDArray[Any],
) -> pa.Array:
    parts = pc.split_pattern(texts, ",")
    tags = pc.utf8_trim_whitespace(pc.list_flatten(parts))
    is_filled = pc.not_equal(tags, "")
    counts = np.bincount(pc.list_parent_indices(parts).filter(is_filled).to_numpy(), minlength=len(texts))
    tags, (owners, places) = tags.filter(is_filled), _expand(counts)
    is_free = (places >= num_kept[owners]) & ~must_stay(tags).to_numpy(zero_copy_only=False)
    draws = count_seeds(seeds[owners], places)
    is_dropped = is_free & (uniform(draws, "dropout") < dropout[owners])

    order, moving = np.arange(len(tags)), np.flatnonzero(is_free & is_shuffled[owners].astype(bool))
    order[moving] = moving[np.lexsort((draws[moving], owners[moving]))]
    order = order[~is_dropped[order]]
    offsets = np.append(0, np.cumsum(np.bincount(owners[order], minlength=len(texts)))).astype(np.int32)
    return pc.binary_join(pa.ListArray.from_arrays(offsets, tags.take(order)), ", ")


def _of_each_record(records: pa.Table, settings: ScanSettings, name: str) -> NDArray[Any]:
    if name in settings.given or name not in records.column_names:
        return np.full(len(records), getattr(settings, name))
    return np.asarray(records[name].fill_null(getattr(settings, name)).to_numpy())


def _expand(counts: NDArray[Any]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Each row's number as often as its count, and which of those times it is."""
    rows = np.arange(len(counts)).repeat(counts)
    return rows, np.arange(len(rows)) - (np.cumsum(counts) - counts)[rows]
