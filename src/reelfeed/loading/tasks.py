"""One rank's part of the schedule."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from reelfeed import workers
from reelfeed.errors import SettingsError
from reelfeed.loading.state import Position
from reelfeed.scheduling import Epoch, Schedule, Visits


class Replica(NamedTuple):
    """A rank, or a group of ranks that share their batches, among all that get different ones."""

    number: int
    total: int

    def batches_in_step(self, batches_per_step: int) -> int:
        return -(-batches_per_step // self.total)


class Step(NamedTuple):
    epoch: Epoch
    position: Position
    next_position: Position


@dataclass(frozen=True, eq=False)
class BatchTask:
    """One batch of one rank."""

    step: Step
    visits: Visits
    weights: NDArray[np.float64] | None  # None for a filler
    is_last_in_step: bool


def choose_rank(rank: int | None, world_size: int | None) -> tuple[int, int]:
    found = workers.find_rank()
    rank, world_size = found[0] if rank is None else rank, world_size or found[1]
    if rank >= world_size:
        raise SettingsError(f"rank={rank} needs a world_size above it, not {world_size}. Ranks count from 0.")
    return rank, world_size


def remaining_steps(schedule: Schedule, position: Position, epochs: int | None) -> Iterator[Step]:
    """The steps from `position` to the end of its pass of `epochs` epochs."""
    while True:
        epoch = schedule.epoch(position.epoch)
        for _ in range(position.step_in_epoch + 1, epoch.num_steps):
            following = position._replace(step=position.step + 1, step_in_epoch=position.step_in_epoch + 1)
            yield Step(epoch, position, following)
            position = following
        ends_pass = position.epoch_in_pass + 1 == epochs
        following = Position(
            position.step + 1, epoch.number + 1, 0, 0 if ends_pass else position.epoch_in_pass + 1
        )
        yield Step(epoch, position, following)
        if ends_pass:
            return
        position = following


def deal(step: Step, replica: Replica) -> Iterator[BatchTask]:
    """A replica's batches of a step. They are dealt in turn, so those of one group run side by side."""
    epoch = step.epoch
    bounds = epoch.step_bounds(step.position.step_in_epoch).tolist()
    num_turns = replica.batches_in_step(epoch.batches_per_step)
    for turn in range(num_turns):
        index, is_last = turn * replica.total + replica.number, turn == num_turns - 1
        if index + 1 < len(bounds):
            start, stop = bounds[index : index + 2]
            # Gradients are averaged over replicas, which divides by their number.
            weights = epoch.weights(start, stop, bounds[-1] - bounds[0]) * replica.total
            yield BatchTask(step, epoch.visits(start, stop), weights, is_last)
        else:
            seat = epoch.cheapest_seat(bounds[0], bounds[-1])
            yield BatchTask(step, epoch.visits(seat, seat + 1), None, is_last)
