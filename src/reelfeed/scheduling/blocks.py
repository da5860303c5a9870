"""Counting and sorting a block at a time.

NumPy does both through indices of 8 bytes an item, and an epoch may have 100 million visits.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.integer[Any]]

BLOCK = 1 << 16  # Small enough to stay in the CPU's cache.


def blocks(count: int) -> Iterator[slice]:
    return (slice(start, min(start + BLOCK, count)) for start in range(0, count, BLOCK))


def look_up(table: Integers, indices: Integers) -> Integers:
    """`table[indices]`."""
    found = np.empty(len(indices), table.dtype)
    for block in blocks(len(indices)):
        found[block] = table.take(indices[block])
    return found


def count_values(values: Integers, num_values: int) -> NDArray[np.int64]:
    """`np.bincount`, with `num_values` counts."""
    counts = np.zeros(num_values, np.int64)
    for block in blocks(len(values)):
        counts += np.bincount(values[block], minlength=num_values)
    return counts


def group_by(items: Iterable[Integers], key: Callable[[Integers], Integers], counts: Integers) -> Integers:
    """The items, which come in blocks, in a stable order by key. `counts` says how many have each key."""
    grouped, cursors = None, np.cumsum(counts) - counts
    for block in items:
        grouped = np.empty(counts.sum(), block.dtype) if grouped is None else grouped
        keys = key(block)
        found = np.bincount(keys, minlength=len(counts))
        grouped[join_ranges(cursors, found)] = block.take(np.argsort(keys, kind="stable"))
        cursors += found
    assert grouped is not None
    return grouped


def order_by(key_blocks: Iterable[NDArray[np.uint64]], num_rows: int, count: int) -> NDArray[np.int32]:
    """The argsort of each row, end to end, of keys that come in blocks of columns. It ignores their low bits.

    With the index in those bits, a plain sort does the job, several times as fast and in place.
    """
    low_bits = np.uint64((1 << count.bit_length()) - 1)
    keys, start = np.empty((num_rows, count), np.uint64), 0
    for block in key_blocks:
        stop = start + block.shape[-1]
        np.bitwise_or(block & ~low_bits, np.arange(start, stop, dtype=np.uint64), out=keys[:, start:stop])
        start = stop
    keys.sort()
    size = keys.size
    for part in blocks(size):  # The result moves into the front half, and the rest is given back.
        keys.reshape(-1).view(np.int32)[part] = keys.reshape(-1)[part] & low_bits
    keys.resize(-(-size // 2), refcheck=False)
    return keys.view(np.int32)[:size]


def join_ranges(starts: Integers, sizes: Integers) -> Integers:
    """`range(start, start + size)` for each pair, end to end, in the type of `starts`."""
    numbers = np.repeat(starts - np.cumsum(sizes, dtype=starts.dtype) + sizes, sizes)
    numbers += np.arange(len(numbers), dtype=numbers.dtype)
    return numbers
