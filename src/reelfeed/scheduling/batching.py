"""Cutting an epoch into batches. Only buckets are placed here; samples get their slots last."""

import bisect
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from reelfeed.scheduling.blocks import Integers, count_values, join_ranges
from reelfeed.scheduling.hashing import count_seeds, uniform
from reelfeed.scheduling.settings import ScheduleSettings
from reelfeed.scheduling.workload import Mixture

# What one pack holds, as (bucket id, samples) pairs.
_Pattern = tuple[tuple[int, int], ...]


@dataclass(frozen=True, eq=False)
class Batches:
    """Batches as rows of slots, each slot reserved for a sample of one bucket."""

    sizes: NDArray[np.int32]  # (M,)
    slots: Integers  # (sum of sizes,) bucket ids, batch after batch

    def __len__(self) -> int:
        return len(self.sizes)

    @cached_property
    def bounds(self) -> NDArray[np.int32]:
        """(M + 1,) where each batch's slots start and end."""
        return np.insert(np.cumsum(self.sizes, dtype=np.int32), 0, 0)

    def reduce(self, operation: np.ufunc, per_slot: NDArray[Any]) -> NDArray[Any]:
        """(M,) the sum, the minimum or the like over each batch's slots."""
        return operation.reduceat(per_slot, self.bounds[:-1])

    def take(self, rows: Integers) -> "Batches":
        sizes = self.sizes[rows]
        return Batches(sizes, self.slots[join_ranges(self.bounds[rows], sizes)])


def cut_batches(
    queue: Integers, mixture: Mixture, settings: ScheduleSettings, seed: NDArray[np.int64]
) -> tuple[Batches, Integers]:
    """Batches for the visits whose bucket ids are `queue`. Only `drop_last` leaves any without a slot.

    Most batches are alike, so this gives a table of the kinds of batch, and (M,) each batch's row in it.
    """
    if settings.pack and settings.batch_size:
        counts, capacities = np.array([len(queue)]), np.array([settings.batch_size])
        each = np.repeat(*_even_sizes(counts, capacities, settings.drop_last)).astype(np.int32)
        return Batches(each, queue[: each.sum()]), np.arange(len(each), dtype=np.int32)

    counts = count_values(queue, len(mixture.tokens))
    if settings.pack and settings.batch_tokens:
        packs = _pack(counts, mixture.tokens, settings.batch_tokens, seed if settings.shuffle else None)
    else:
        only_full = settings.drop_last and settings.batch_size is not None
        sizes, copies = _even_sizes(counts, find_capacities(mixture, settings), only_full)
        packs = [(((row // 2, sizes[row]),), copies[row]) for row in np.flatnonzero(copies).tolist()]
    rows = [np.repeat(*np.transpose(pattern)).astype(queue.dtype) for pattern, _ in packs]
    kinds = np.arange(len(packs), dtype=np.min_scalar_type(len(packs)))
    table = Batches(np.array(list(map(len, rows)), np.int32), np.concatenate(rows))
    return table, np.repeat(kinds, [copies for _, copies in packs])


def find_capacities(mixture: Mixture, settings: ScheduleSettings) -> NDArray[np.int64]:
    """(K,) the most samples in a batch of each bucket."""
    own = mixture.batch_sizes
    if settings.batch_tokens:
        return np.where(own > 0, own, np.maximum(1, settings.batch_tokens // mixture.tokens))
    sizes: NDArray[np.int64] = np.where(own > 0, own, settings.batch_size or 1)
    if settings.base_resolution:
        base_area = settings.base_resolution[0] * settings.base_resolution[-1]
        sizes = np.maximum(1, sizes * base_area // (mixture.shapes[:, 1] * mixture.shapes[:, 2]))
    return sizes


def _even_sizes(
    counts: NDArray[np.int64], capacities: NDArray[np.int64], only_full: bool
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The fewest batches for each bucket: (2K,) its two sizes, which differ by 1, and how many have each."""
    if only_full:
        # A bucket smaller than one batch stays: dropped, it would be dropped in every epoch.
        counts = np.where(counts < capacities, counts, counts - counts % capacities)
    num_batches = -(-counts // capacities)
    small, num_large = np.divmod(counts, np.maximum(num_batches, 1))
    copies = np.column_stack([num_large, num_batches - num_large]).reshape(-1)
    return np.column_stack([small + 1, small]).reshape(-1), copies


def _pack(
    counts: NDArray[np.int64], tokens: NDArray[np.int64], budget: int, seed: NDArray[np.int64] | None
) -> list[tuple[_Pattern, int]]:
    """Best fit, largest first."""
    tightest = _best_fit(np.argsort(-tokens, kind="stable"), counts, tokens, budget)
    if seed is None:
        return tightest
    # Where shapes are rare, fixed patterns would fix the batch mates too. A rough order varies them,
    # and is taken when it leaves the epoch's length as it is.
    rough_tokens = tokens * (0.5 + uniform(count_seeds(seed, np.arange(len(tokens))), "packing"))
    varied = _best_fit(np.argsort(-rough_tokens, kind="stable"), counts, tokens, budget)
    is_as_tight = sum(copies for _, copies in varied) == sum(copies for _, copies in tightest)
    return varied if is_as_tight else tightest


def _best_fit(
    order: Integers, counts: NDArray[np.int64], tokens: NDArray[np.int64], budget: int
) -> list[tuple[_Pattern, int]]:
    """Patterns and their copies. Equal packs are filled together, so the number of samples costs nothing."""
    packs: list[tuple[int, _Pattern, int]] = [(budget, (), int(counts.sum()))]  # room, pattern, copies
    for bucket_id in order.tolist():
        size, waiting = int(tokens[bucket_id]), int(counts[bucket_id])
        while waiting:
            room, pattern, copies = packs.pop(bisect.bisect_left(packs, (size,)))
            each = min(room // size, waiting)
            filled = min(copies, waiting // each)
            bisect.insort(packs, (room - each * size, (*pattern, (bucket_id, each)), filled))
            if filled < copies:
                bisect.insort(packs, (room, pattern, copies - filled))
            waiting -= each * filled
    return [(pattern, copies) for _, pattern, copies in packs if pattern]
