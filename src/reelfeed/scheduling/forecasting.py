"""What a schedule will be like, worked out before any data is read."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from reelfeed.scheduling.blocks import Integers
from reelfeed.scheduling.schedule import Schedule
from reelfeed.scheduling.settings import ScheduleSettings
from reelfeed.scheduling.workload import Mixture, Workload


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
    distinct: dict[tuple[int, ...], int] = {}
    shapes = workload.shapes[:, :3].tolist()
    shape_ids = np.array([distinct.setdefault(tuple(row), len(distinct)) for row in shapes])
    num_datasets = 1 if dataset_ids is None else int(dataset_ids.max()) + 1
    by_shape, by_dataset = np.zeros((2, len(distinct))), np.zeros((2, num_datasets))  # samples and weight
    busy = taken = 0.0
    for batches, visits in epoch.cells():
        step_starts = np.arange(0, len(batches), epoch.batches_per_step)
        costs = np.zeros((len(step_starts), epoch.batches_per_step))
        costs.flat[: len(batches)] = batches.reduce(np.add, mixture.cost[batches.slots])
        rounds = np.arange(0, epoch.batches_per_step, world_size)
        busy += costs.sum()
        taken += world_size * np.maximum.reduceat(costs, rounds, axis=1).sum()

        step_sizes = np.add.reduceat(batches.sizes, step_starts)
        weights, ids = epoch.weights(batches.slots, np.repeat(step_sizes, step_sizes)), visits.sample_ids
        for sums, owners in (
            (by_shape, shape_ids[workload.bucket_ids[ids]]),
            (by_dataset, 0 * ids if dataset_ids is None else dataset_ids[ids]),
        ):
            sums += [np.bincount(owners, each, sums.shape[1]) for each in (None, weights)]
    budget = epoch.num_steps * epoch.batches_per_step * (settings.batch_tokens or 0)
    return Forecast(
        steps_per_epoch=epoch.num_steps,
        idle_share=max(0.0, float(1 - busy / taken)),
        fill=epoch.num_tokens / budget if budget else None,
        num_dropped=epoch.num_dropped,
        buckets=Shares(*(by_shape / by_shape.sum(axis=1, keepdims=True))),
        datasets=Shares(*(by_dataset / by_dataset.sum(axis=1, keepdims=True))),
    )
