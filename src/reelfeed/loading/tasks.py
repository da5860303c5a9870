"""One rank's part of the schedule, and the account of what it delivered, dropped or lost."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from reelfeed import workers
from reelfeed.errors import MediaError, ReelfeedError, SettingsError
from reelfeed.loading.state import Position
from reelfeed.loading.stats import Stats
from reelfeed.scheduling import Epoch, Schedule, Visits

_logger = logging.getLogger("reelfeed")

Item = TypeVar("Item")

_FAILURES_FORGIVEN = 10
_FAILURE_SHARE = 0.01
_FAILURES_NAMED = 3


class Replica(NamedTuple):
    """A rank, or a group of ranks that share their batches, among all that get different ones."""

    number: int
    total: int

    def batches_in_step(self, batches_per_step: int) -> int:
        return -(-batches_per_step // self.total)


class Step(NamedTuple):
    """It does not refer to its `Epoch`, whose memory must be free before the next is laid out."""

    position: Position
    next_position: Position
    ends_window: bool
    visits_in_epoch: int
    dropped_in_epoch: int
    number: int  # in its `Epoch`, which after a change holds only the rest of the epoch


@dataclass(frozen=True, eq=False)
class BatchTask:
    """One batch of one rank."""

    step: Step
    visits: Visits
    weights: NDArray[np.float64] | None  # None for a filler
    is_last_in_step: bool
    num_own: int  # The visits after so many are borrowed from other batches, which report their failures.
    spares: Visits | None = None  # With `full_batches`, what takes the place of a visit that fails.

    @property
    def ends_epoch(self) -> bool:
        return self.is_last_in_step and self.step.next_position.epoch != self.step.position.epoch


def choose_rank(rank: int | None, world_size: int | None) -> tuple[int, int]:
    found = workers.find_rank()
    rank, world_size = found[0] if rank is None else rank, world_size or found[1]
    if rank >= world_size:
        raise SettingsError(
            f"`rank={rank}` needs a `world_size` above it, not {world_size}. Ranks count from 0."
        )
    return rank, world_size


def remaining_steps(
    schedule: Schedule,
    position: Position,
    epochs: int | None,
    expand: Callable[[Epoch, Step], Iterable[Item]],
) -> Iterator[Item]:
    """What `expand` gives for each step from `position` to the end of its pass of `epochs` epochs."""
    while True:
        epoch, ends_pass = schedule.epoch(position.epoch), position.epoch_in_pass + 1 == epochs
        for done in range(
            position.step_in_epoch - schedule.first_step(epoch.number) + 1, epoch.num_steps + 1
        ):
            following = position._replace(step=position.step + 1, step_in_epoch=position.step_in_epoch + 1)
            if ends_epoch := done == epoch.num_steps:
                in_pass = 0 if ends_pass else position.epoch_in_pass + 1
                following = Position(position.step + 1, epoch.number + 1, 0, in_pass)
            ends_window = ends_epoch or done % epoch.steps_per_window == 0
            yield from expand(
                epoch, Step(position, following, ends_window, epoch.num_visits, epoch.num_dropped, done - 1)
            )
            position = following
        if ends_pass:
            return
        del epoch


def assign_batches(
    epoch: Epoch, step: Step, replica: Replica, full_batches: bool = False
) -> Iterator[BatchTask]:
    """A replica's batches of a step. They are assigned in turn, so those of one group run side by side."""
    number = step.number
    own, step_size = epoch.batches_of(number)[replica.number :: replica.total], epoch.count_visits(number)
    num_turns = replica.batches_in_step(epoch.batches_per_step)
    for turn in range(num_turns):
        is_last = turn == num_turns - 1
        if full_batches:
            visits, num_own, spares = epoch.top_up(number, replica.number + turn * replica.total)
            plain_mean = np.full(len(visits), 1 / (len(visits) * num_turns))
            yield BatchTask(step, visits, plain_mean, is_last, num_own, spares)
        elif turn < len(own):
            slots, visits = epoch.batch(own[turn])
            # Gradients are averaged over replicas, which divides by their number.
            yield BatchTask(
                step, visits, epoch.weights(slots, step_size) * replica.total, is_last, len(visits)
            )
        else:
            yield BatchTask(step, epoch.cheapest_visit(number), None, is_last, 0)


class FailureBudget:
    """Counts by epoch, for one rank."""

    def __init__(self, stats: Stats, replica: Replica, max_failures: int | None) -> None:
        self._stats, self._replica, self._max_failures = stats, replica, max_failures
        self._epoch: int | None = None
        self._step = self._num_read = 0
        self._failures: list[MediaError] = []

    def record(self, task: BatchTask, failures: Sequence[MediaError]) -> None:
        position, _, _, num_visits, num_dropped, _ = task.step
        if position.epoch != self._epoch or position.step < self._step:
            self._epoch, self._num_read, self._failures = position.epoch, 0, []
            self._stats.add(dropped=num_dropped)
            if num_dropped and self._replica.number == 0:
                message = "`drop_last` leaves %d of %d samples out of epoch %d; loader.dropped() lists them."
                _logger.warning(message, num_dropped, num_visits + num_dropped, position.epoch)

        self._step = position.step
        self._num_read += task.num_own
        num_samples, stand_in = task.num_own - len(failures), "A filler"
        self._stats.add(batches=1, samples=num_samples, fillers=task.weights is None, failures=len(failures))
        if task.spares is not None:
            self._stats.add(repeats=len(task.visits) - num_samples)
            stand_in = "A repeat"
        for failure in failures:
            _logger.warning("%s stands in for a sample of step %d: %s", stand_in, position.step, failure)
        self._failures += failures
        if failures and len(self._failures) > (budget := self._budget(num_visits)):
            latest = "; ".join(map(str, self._failures[-_FAILURES_NAMED:]))
            raise ReelfeedError(
                f"{len(self._failures)} of the {self._num_read} samples that this rank read in epoch "
                f"{position.epoch} failed to load, and the budget is {budget}. The latest: {latest}. "
                "Find the damaged files with `reelfeed scan --verify`, or raise `max_failures`."
            )

    def _budget(self, samples_in_epoch: int) -> int:
        if self._max_failures is not None:
            return self._max_failures
        # In a small set, ten failures could be all of it.
        forgiven = min(_FAILURES_FORGIVEN, max(1, samples_in_epoch // (2 * self._replica.total)))
        return forgiven + int(_FAILURE_SHARE * self._num_read)
