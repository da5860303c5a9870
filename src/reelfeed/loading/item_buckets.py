"""Putting items in buckets. A schedule's time and memory grow with its buckets, so near values share one.

Values are rounded to a number of significant bits. That grid is the same for every dataset, so the datasets
of a mix share buckets, and an item keeps its bucket when others are added.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from reelfeed.scheduling.blocks import blocks

_MOST_BUCKETS = 20_000
_ITEMS_TRIED = 1 << 19
_FEW_VALUES = 16  # So few are never rounded.


class Precision(NamedTuple):
    """Significant bits. With 4, eight steps lead from a value to its double."""

    length: int
    cost: int


# Where a batch holds one bucket, fine buckets would leave batches half empty.
COARSE = Precision(4, 4)
_FINE = [Precision(*bits) for bits in ((16, 6), (13, 5), (11, 5), (10, 4), (9, 4), (8, 4), (7, 3), (5, 3))]


def choose_precision(lengths: NDArray[np.int32], cost: NDArray[np.float32] | None) -> Precision:
    """The finest that gives few enough buckets."""
    tried = slice(None, None, 1 + len(lengths) // _ITEMS_TRIED)
    for bits in _FINE:
        columns: list[NDArray[Any]] = [round_lengths(lengths[tried], bits.length)]
        columns += [] if cost is None else [round_cost(cost[tried], bits.cost)]
        if number_rows(columns)[1].max() < _MOST_BUCKETS:
            break
    return bits


def round_lengths(lengths: NDArray[np.int32], bits: int) -> NDArray[np.int32]:
    """Upwards, so that a budget still holds."""
    if lengths.max() <= 1 << bits or _has_few_values(lengths):
        return lengths
    rounded = np.empty_like(lengths)
    for block in blocks(len(lengths)):
        below = lengths[block] - 1
        low_bits = (1 << np.maximum(np.frexp(below)[1] - bits, 0)) - 1
        rounded[block] = np.minimum(below | low_bits, 2**31 - 2) + 1
    return rounded


def round_cost(cost: NDArray[np.float32], bits: int) -> NDArray[np.float32]:
    """To the nearest."""
    if _has_few_values(cost):
        return cost
    step = 1 << (24 - bits)  # A float32 has 24 significant bits, and they are the lowest of its word.
    words = cost.view(np.int32) + step // 2
    words &= -step
    return words.view(np.float32)


def number_rows(columns: Iterable[NDArray[Any]]) -> tuple[list[NDArray[Any]], NDArray[np.int32]]:
    """The distinct rows of some columns, as columns, and each row's number among them.

    This is `np.unique` by hashing, which is many times faster on millions of rows.
    """
    distinct: list[NDArray[Any]] = []
    for column in columns:
        values, found = _encode(column)
        if not distinct:
            distinct, ids = [values], found
            continue
        pairs, ids = _encode(ids * np.int64(len(values)) + found)
        distinct = [*(each[pairs // len(values)] for each in distinct), values[pairs % len(values)]]
    return distinct, ids


def _encode(values: NDArray[Any]) -> tuple[NDArray[Any], NDArray[np.int32]]:
    encoded = pa.array(np.ascontiguousarray(values)).dictionary_encode()
    return encoded.dictionary.to_numpy(), encoded.indices.to_numpy()


def _has_few_values(values: NDArray[Any]) -> bool:
    return all(len(pa.array(some).unique()) <= _FEW_VALUES for some in (values[:1000], values))
