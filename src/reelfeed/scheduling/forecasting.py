"""What a schedule will be like, worked out before any data is read."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from reelfeed.scheduling.schedule import Schedule
from reelfeed.scheduling.settings import ScheduleSettings
from reelfeed.scheduling.workload import Integers, Mixture, Workload


@dataclass(frozen=True, eq=False)
class Shares:
    """For each bucket or dataset, its part of the epoch's samples and of its loss weight. Each sums to 1."""

    samples: NDArray[np.float64]
    loss_weight: NDArray[np.float64]


@dataclass(frozen=True, eq=False)
class Forecast:
    """The first epoch."""

    steps_per_epoch: int
    idle_share: float  # of the ranks' time, spent waiting for the costliest batch that runs beside theirs
    fill: float | None  # tokens over the budget of all batches, fillers included; None without batch_tokens
    num_dropped: int
    buckets: Shares  # by the workload's shapes, each distinct one where it first appears
    datasets: Shares


def forecast(
    workload: Workload, settings: ScheduleSettings, world_size: int = 1, dataset_ids: Integers | None = None
) -> Forecast:
    """`dataset_ids`, (N,), says which dataset each sample counts towards. Without it there is one."""
    mixture = Mixture([workload])
    epoch = Schedule(mixture, settings, world_size).epoch(0)
    batches, num_slots = epoch.batches, epoch.num_steps * epoch.batches_per_step

    costs = np.zeros(num_slots)
    costs[: len(batches)] = batches.reduce(np.add, mixture.cost[batches.slots])
    rounds = np.arange(0, epoch.batches_per_step, world_size)
    costliest = np.maximum.reduceat(costs.reshape(epoch.num_steps, -1), rounds, axis=1)

    step_sizes = np.add.reduceat(batches.sizes, np.arange(0, len(batches), epoch.batches_per_step))
    weights = epoch.weights(0, epoch.num_visits, np.repeat(step_sizes, step_sizes))
    sample_ids = epoch.visits(0, epoch.num_visits).sample_ids
    distinct: dict[tuple[int, ...], int] = {}
    shape_ids = np.array([distinct.setdefault(tuple(row), len(distinct)) for row in workload.shapes.tolist()])
    if dataset_ids is None:
        dataset_ids = np.zeros(len(workload.bucket_ids), np.int8)
    return Forecast(
        steps_per_epoch=epoch.num_steps,
        idle_share=max(0.0, float(1 - costs.sum() / (world_size * costliest.sum()))),
        fill=epoch.num_tokens / (num_slots * settings.batch_tokens) if settings.batch_tokens else None,
        num_dropped=epoch.num_dropped,
        buckets=_shares(shape_ids[workload.bucket_ids[sample_ids]], len(distinct), weights),
        datasets=_shares(dataset_ids[sample_ids], int(dataset_ids.max()) + 1, weights),
    )


def _shares(ids: Integers, count: int, weights: NDArray[np.float64]) -> Shares:
    return Shares(np.bincount(ids, None, count) / len(ids), np.bincount(ids, weights, count) / weights.sum())
