"""Going on after a change of data or settings, from how often each sample has been seen.

A changed stream opens with a lead: the cycles that had begun, without the visits that have been made. Whole
cycles follow, as in any stream.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from reelfeed.scheduling.blocks import Integers
from reelfeed.scheduling.hashing import count_seeds, derive_seeds
from reelfeed.scheduling.settings import ScheduleSettings
from reelfeed.scheduling.stream import Stream
from reelfeed.scheduling.workload import Mixture, Runs, Workload

Seen = NDArray[np.int32] | None
"""(N,) visits to each sample since the last cycle that is complete. None is no visit at all."""


class Start(NamedTuple):
    """Where a schedule takes over. Each sequence has a number for each dataset."""

    step: int
    epoch: int
    step_in_epoch: int
    visits: Sequence[int]  # in the rest of that epoch
    leads: Sequence[int]  # visits before the stream's first whole cycle

    def find_places(self, epoch: int, visits_per_epoch: Sequence[int]) -> list[int]:
        """Where in each stream an epoch begins."""
        return [
            0 if epoch == self.epoch else first + (epoch - self.epoch - 1) * usual
            for first, usual in zip(self.visits, visits_per_epoch, strict=True)
        ]


class ChangedStream(Stream):
    """Without `seen`, only what follows the lead can be asked for."""

    def __init__(
        self,
        workload: Workload,
        index: int,
        settings: ScheduleSettings,
        runs: Runs | None,
        start: Start,
        seen: Seen,
    ) -> None:
        # Places count from 0 again, so with the old seed, visits would get the seeds of earlier ones.
        self._seed = count_seeds(derive_seeds(settings.seed, "change"), start.step)
        self._others, self._lead, self._seen = (index, settings, runs), start.leads[index], seen
        super().__init__(workload, *self._others, self._seed)
        cycles = range(_count_begun(workload, seen))
        self._ends = np.cumsum([0, *(self._left_of(cycle).cycle_length for cycle in cycles)]).tolist()
        self._latest: dict[int, Stream] = {}

    def stretch(self, start: int, count: int) -> Iterator[NDArray[np.int32]]:
        assert start >= self._lead or self._ends[-1] == self._lead
        for cycle, (first, end) in enumerate(zip(self._ends, self._ends[1:], strict=False)):
            if (own := min(start + count, end) - max(start, first)) > 0:
                if cycle not in self._latest:
                    seed = count_seeds(derive_seeds(self._seed, "lead"), cycle)
                    self._latest = {cycle: Stream(self._left_of(cycle), *self._others, seed)}
                yield from self._latest[cycle].stretch(max(0, start - first), own)
        if (own := min(count, start + count - self._lead)) > 0:
            self._latest = {}
            yield from super().stretch(max(0, start - self._lead), own)

    def _left_of(self, cycle: int) -> Workload:
        assert self._seen is not None
        repeats = repeats_of(self._workload)
        left = np.clip((cycle + 1) * repeats - self._seen, 0, repeats)
        return dataclasses.replace(self._workload, repeats=left.astype(np.min_scalar_type(left.max())))


def share_out_rest(
    mixture: Mixture, seen: Sequence[Seen], cycles_done: Sequence[int] | None, visits_done: int
) -> tuple[list[int], list[int]]:
    """The `visits` and `leads` of a `Start`, in an epoch of which some has been done.

    With `cycles_done`, epochs hold whole cycles, and this one ends with them. Otherwise it keeps its length.
    """
    begun = [_count_begun(*each) for each in zip(mixture.workloads, seen, strict=True)]
    leads = [
        0 if own is None else int(np.maximum(0, cycles * repeats_of(workload) - own).sum(dtype=np.int64))
        for workload, own, cycles in zip(mixture.workloads, seen, begun, strict=True)
    ]
    usual, total = mixture.visits_per_epoch, sum(mixture.visits_per_epoch)
    if cycles_done is None:
        return np.diff(np.cumsum([0, *usual]) * max(0, total - visits_done) // total).tolist(), leads
    rows = zip(mixture.workloads, usual, leads, cycles_done, begun, strict=True)
    return [
        due and lead + max(0, due - (done + cycles) * workload.cycle_length)
        for workload, due, lead, done, cycles in rows
    ], leads


def repeats_of(workload: Workload) -> NDArray[np.int32]:
    """(N,) visits in one cycle."""
    if workload.repeats is None:
        return np.ones(len(workload.bucket_ids), np.int32)
    return workload.repeats.astype(np.int32)


def close_cycles(seen: NDArray[np.int32], repeats: NDArray[np.int32], used: Integers | slice) -> int:
    """Takes the cycles that all `used` samples have completed out of `seen`, and returns their number."""
    due = repeats[used]
    count = int((seen[used][due > 0] // due[due > 0]).min()) if due.any() else 0
    np.maximum(0, seen - count * repeats, out=seen)
    return count


def _count_begun(workload: Workload, seen: Seen) -> int:
    """Cycles. At least one, even if all that has been seen of it is now excluded."""
    if seen is None:
        return 0
    repeats = repeats_of(workload)
    return int((-(-seen // np.maximum(1, repeats))).max(initial=1, where=repeats > 0))
