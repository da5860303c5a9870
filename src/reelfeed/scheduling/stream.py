"""Which visits an epoch holds.

Each dataset is an endless stream: one shuffled cycle through it after another. An epoch takes the next
stretch of every stream, and a visit's seed follows from its place in its stream.
"""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from reelfeed.scheduling.blocks import BLOCK, Integers, blocks, join_ranges, order_by
from reelfeed.scheduling.hashing import count_seeds, derive_seeds, random_bits
from reelfeed.scheduling.settings import ScheduleSettings
from reelfeed.scheduling.workload import Mixture, Runs, Workload

_END_OF_CYCLE = np.uint64(2**64 - 1)
_RUNS_PER_BUFFER, _LONGEST_RUN_BYTES = 32, 64 << 20
# A small dataset is cut into shorter runs, so that each rank still draws from several.
_LEAST_RUNS_PER_LANE, _SHORTEST_CUT = 4, 32

# What every batch says of its visits, whatever its data.
VISIT_KEYS = frozenset(
    {"sample_id", "sample_key", "dataset_id", "seed", "weight", "step", "epoch", "is_last_in_step"}
)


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

    @staticmethod
    def join(parts: Sequence["Visits"]) -> "Visits":
        return Visits(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))


class Stream:
    """One dataset's stream. With `runs`, a cycle shuffles whole runs, and keeps the order within each."""

    def __init__(
        self, workload: Workload, index: int, settings: ScheduleSettings, runs: Runs | None, seed: ArrayLike
    ) -> None:
        self._workload = workload
        seed = count_seeds(derive_seeds(seed, "dataset"), index)
        self.visit_seed = derive_seeds(seed, "visit")
        self._order_seed = derive_seeds(seed, "order") if settings.shuffle else None
        repeats = workload.repeats
        self._has_repeats = repeats is not None and repeats.max(initial=0) > 1
        self._repeats = (
            repeats if self._has_repeats or workload.cycle_length < len(workload.bucket_ids) else None
        )
        self._run_length, self._stored_order = 0, None
        if runs:
            share = min(1 / _RUNS_PER_BUFFER, _LONGEST_RUN_BYTES / runs.buffer_bytes)
            usual = int(share * runs.count_in_buffer(np.arange(len(runs.storages)) == index))
            longest = len(workload.bucket_ids) // (_LEAST_RUNS_PER_LANE * (settings.balance_ranks or 1))
            self._run_length = max(1, min(usual, max(longest, _SHORTEST_CUT)))
            self._stored_order = runs.storages[index].order
        self._kept: dict[range, NDArray[np.int32]] = {}

    def stretch(self, start: int, count: int) -> Iterator[NDArray[np.int32]]:
        """The sample ids at `count` places from `start` on, in parts."""
        length = self._workload.cycle_length
        end, at_once = (start + count - 1) // length + 1, max(1, BLOCK // length)
        for first in range(start // length, end, at_once):
            cycles = range(first, min(first + at_once, end))
            ids = self._kept.get(cycles)
            if ids is None:
                self._kept = {}
                ids = self._order(cycles)
            if 2 * count <= length:  # The next epoch goes on in this cycle.
                self._kept = {cycles: ids}
            part = ids[max(0, start - first * length) : start + count - first * length]
            part = part if len(part) == len(ids) else part.copy()
            del ids
            yield part

    def _order(self, cycles: range) -> NDArray[np.int32]:
        """The sample ids of some cycles, end to end."""
        length = self._workload.cycle_length
        order = order_by(self._times(np.array(cycles)[:, None]), len(cycles), length)
        if self._repeats is not None or self._stored_order is not None:
            ids = np.empty(length, np.int32)
            for places, _, some, _ in self._visits():
                ids[places] = some
            for block in blocks(len(order)):
                order[block] = ids.take(order[block])
        return order

    def _visits(self) -> Iterator[tuple[slice, Integers, Integers, Integers | None]]:
        """A cycle before it is shuffled, in blocks.

        Each visit has its place in the cycle, its sample's place in storage and id, and which repeat it is.
        """
        start, order, all_repeats = 0, self._stored_order, self._repeats
        for block in blocks(len(self._workload.bucket_ids)):
            stored, turns = np.arange(block.start, block.stop), None
            if all_repeats is not None:
                repeats = all_repeats[block if order is None else order[block]]
                if self._has_repeats:
                    stored, turns = stored.repeat(repeats), join_ranges(0 * stored, repeats)
                else:
                    stored = stored[repeats > 0]
            yield slice(start, start + len(stored)), stored, stored if order is None else order[stored], turns
            start += len(stored)

    def _times(self, cycles: Integers) -> Iterator[NDArray[np.uint64]]:
        """For cycles (C, 1), when each visit of each block is due: (C, visits)."""
        repeats, num_samples = self._repeats, len(self._workload.bucket_ids)
        if self._order_seed is None:
            last = num_samples - 1 - (0 if repeats is None else int((repeats[::-1] > 0).argmax()))
        else:
            seeds = count_seeds(self._order_seed, cycles)
            cuts = derive_seeds(seeds, "cut") % max(
                1, self._run_length
            )  # Runs begin elsewhere in each cycle.
        for places, stored, ids, turns in self._visits():
            if self._order_seed is None:
                times = ids.astype(np.uint64) * (_END_OF_CYCLE // np.uint64(last + 1))
            elif self._run_length:
                runs = (stored + cuts) // self._run_length
                times = random_bits(seeds, runs if turns is None else runs + (turns << 32))
            else:
                times = random_bits(seeds, np.arange(places.start, places.stop))
            if turns is not None and repeats is not None:
                # Visit k of r moves into part k of r of the cycle, so that repeats keep their distance.
                parts = repeats[ids].astype(np.uint64)
                times = times // parts + turns.astype(np.uint64) * (_END_OF_CYCLE // parts)
            yield times


class EpochVisits:
    """The visits of one epoch, numbered dataset after dataset."""

    def __init__(
        self, mixture: Mixture, streams: Sequence[Stream], places: Sequence[int], counts: Sequence[int]
    ) -> None:
        """It takes `counts` visits from each stream, from `places` on."""
        self._mixture = mixture
        self._counts = np.array(counts)
        self._ends = np.cumsum(self._counts)
        self._visit_seeds = np.array([stream.visit_seed for stream in streams])
        self._number_to_place = np.array(places) - (self._ends - self._counts)
        parts = [
            part
            for stream, place, count in zip(streams, places, counts, strict=True)
            if count
            for part in stream.stretch(place, count)
        ]
        self._sample_ids = parts[0] if len(parts) == 1 else np.concatenate(parts)

    def take(self, numbers: Integers) -> Visits:
        dataset_ids = self._ends.searchsorted(numbers, side="right")
        seeds = count_seeds(self._visit_seeds[dataset_ids], numbers + self._number_to_place[dataset_ids])
        return Visits(dataset_ids, self._sample_ids[numbers].astype(np.int64), seeds)

    def find_buckets(self) -> Integers:
        """Each visit's bucket in the mixture."""
        mixture = self._mixture
        found = np.empty(self._ends[-1], mixture.merged_ids[0].dtype)
        for workload, merged_ids, count, end in zip(
            mixture.workloads, mixture.merged_ids, self._counts, self._ends, strict=True
        ):
            own, sample_ids = found[end - count : end], self._sample_ids[end - count : end]
            for block in blocks(count):
                if workload.visit_buckets is None:
                    own[block] = merged_ids.take(workload.bucket_ids.take(sample_ids[block]))
                else:
                    visits = self.take(np.arange(block.start, block.stop) + end - count)
                    own[block] = merged_ids[workload.visit_buckets(visits.sample_ids, visits.seeds)]
        return found

    def queue(self) -> Iterator[Integers]:
        """The visits' numbers, in blocks, as they are due: each dataset evenly among the others."""
        used = np.flatnonzero(self._counts)
        counts, starts = self._counts[used], (self._ends - self._counts)[used].astype(np.int32)
        num_blocks = -(-int(self._ends[-1]) // BLOCK)
        cuts = (
            np.array([_count_due(count, block / num_blocks) for count in counts.tolist()], np.int32)
            for block in range(num_blocks + 1)
        )
        for first, last in itertools.pairwise(cuts):
            if len(counts) == 1:
                yield np.arange(first[0], last[0], dtype=np.int32)
                continue
            places = join_ranges(first, last - first)
            times = (places + 0.5) / counts.repeat(last - first)
            yield (places + starts.repeat(last - first))[np.argsort(times, kind="stable")]


def _count_due(count: int, time: float) -> int:
    """How many of `count` visits, spread evenly from 0 to 1, are due before a time."""
    return bisect.bisect_left(range(count), time, key=lambda visit: (visit + 0.5) / count)
