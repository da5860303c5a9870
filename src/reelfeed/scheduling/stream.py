"""Which visits an epoch holds.

Each dataset is an endless stream: one shuffled cycle through it after another. An epoch takes the next
stretch of every stream, and a visit's seed follows from its place in its stream.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from reelfeed.scheduling.hashing import count_seeds, derive_seeds, order_by, random_bits
from reelfeed.scheduling.settings import ScheduleSettings
from reelfeed.scheduling.workload import Integers, Mixture, Workload

_END_OF_CYCLE = np.uint64(2**64 - 1)
_BLOCK = 1 << 16  # Bounds the memory of intermediate results.


@dataclass(frozen=True, eq=False)
class Visits:
    """Some visits to samples, such as those of one batch. Each array is int64 (B,)."""

    dataset_ids: NDArray[np.int64]
    sample_ids: NDArray[np.int64]
    seeds: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.seeds)

    def __getitem__(self, rows: slice | Integers) -> "Visits":
        return Visits(self.dataset_ids[rows], self.sample_ids[rows], self.seeds[rows])


class EpochVisits:
    """The visits of one epoch, numbered dataset after dataset."""

    def __init__(self, mixture: Mixture, settings: ScheduleSettings, epoch: int) -> None:
        self._counts = np.array(mixture.visits_per_epoch)
        self._ends = np.cumsum(self._counts)
        dataset_seeds = count_seeds(derive_seeds(settings.seed, "dataset"), np.arange(len(self._counts)))
        self._visit_seeds = derive_seeds(dataset_seeds, "visit")
        self._number_to_place = epoch * self._counts - (self._ends - self._counts)

        self._sample_ids = np.empty(self._ends[-1], np.int32)
        self.bucket_ids = np.empty(self._ends[-1], mixture.merged_ids[0].dtype)
        for index in np.flatnonzero(self._counts).tolist():
            workload, merged_ids = mixture.workloads[index], mixture.merged_ids[index]
            count, end = mixture.visits_per_epoch[index], int(self._ends[index])
            part = slice(end - count, end)
            order_seed = derive_seeds(dataset_seeds[index], "order") if settings.shuffle else None
            self._sample_ids[part] = _stretch(workload, order_seed, epoch * count, count)
            if workload.visit_buckets is None:
                self.bucket_ids[part] = merged_ids[workload.bucket_ids][self._sample_ids[part]]
            else:
                visits = self.take(np.arange(part.start, part.stop))
                self.bucket_ids[part] = merged_ids[workload.visit_buckets(visits.sample_ids, visits.seeds)]

    def take(self, numbers: Integers) -> Visits:
        dataset_ids = self._ends.searchsorted(numbers, side="right")
        seeds = count_seeds(self._visit_seeds[dataset_ids], numbers + self._number_to_place[dataset_ids])
        return Visits(dataset_ids, self._sample_ids[numbers].astype(np.int64), seeds)

    def queue(self) -> NDArray[np.int32]:
        """The visits' numbers in the order in which they are due: each dataset evenly among the others."""
        if np.count_nonzero(self._counts) == 1:
            return np.arange(len(self.bucket_ids), dtype=np.int32)
        times = np.concatenate([np.arange(0.5, count) / count for count in self._counts if count])
        return np.argsort(times, kind="stable").astype(np.int32)


def _stretch(workload: Workload, seed: NDArray[np.int64] | None, start: int, count: int) -> Integers:
    """Sample ids at `count` places of a dataset's stream, from `start` on. Without a seed, in their order."""
    length, repeats = workload.cycle_length, workload.repeats
    cycles = np.arange(start // length, (start + count - 1) // length + 1)
    if repeats is not None and (repeats == 1).all():
        repeats = None
    ids = np.arange(len(workload.bucket_ids), dtype=np.int32)
    ids = ids if repeats is None else np.repeat(ids, repeats)

    if seed is None:
        times = np.tile(ids.astype(np.uint64) * (_END_OF_CYCLE // np.uint64(ids[-1] + 1)), (len(cycles), 1))
    else:
        times = random_bits(count_seeds(seed, cycles)[:, None], np.arange(length, dtype=np.int32))
    if repeats is not None and repeats.max() > 1:
        _space_repeats(times, ids, repeats)
    order = order_by(times).reshape(-1)[start % length :][:count]
    return order if repeats is None else ids[order]


def _space_repeats(times: NDArray[np.uint64], ids: Integers, repeats: Integers) -> None:
    """Moves visit k of r into part k of r of the cycle, so that repeats of a sample keep their distance."""
    firsts = np.cumsum(repeats, dtype=np.int32) - repeats
    for start in range(0, len(ids), _BLOCK):
        block, block_ids = times[:, start : start + _BLOCK], ids[start : start + _BLOCK]
        parts = repeats[block_ids].astype(np.uint64)
        part = (np.arange(start, start + len(block_ids)) - firsts[block_ids]).astype(np.uint64)
        block //= parts
        block += part * (_END_OF_CYCLE // parts)
