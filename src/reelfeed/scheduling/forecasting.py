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
    idle_share: float  # of the ranks' time, spent waiting for the dearest batch that runs beside theirs
    fill: float | None  # tokens over the budget of all batches, fillers included; None without batch_tokens
    num_dropped: int
    shapes: NDArray[np.int64]  # (K, 3): a workload's own buckets, or the merged ones of a mixture
    buckets: Shares
    datasets: Shares


def forecast(data: Workload | Mixture, settings: ScheduleSettings, world_size: int = 1) -> Forecast:
    mixture = data if isinstance(data, Mixture) else Mixture([data])
    epoch = Schedule(mixture, settings, world_size).epoch(0)
    batches, num_slots = epoch.batches, epoch.num_steps * epoch.batches_per_step

    costs = np.zeros(num_slots)
    costs[: len(batches)] = batches.reduce(np.add, mixture.cost[batches.seats])
    rounds = np.arange(0, epoch.batches_per_step, world_size)
    dearest = np.maximum.reduceat(costs.reshape(epoch.num_steps, -1), rounds, axis=1)

    step_sizes = np.add.reduceat(batches.sizes, np.arange(0, len(batches), epoch.batches_per_step))
    weights = epoch.weights(0, epoch.num_visits, np.repeat(step_sizes, step_sizes))
    shapes, bucket_ids = mixture.shapes, batches.seats
    if isinstance(data, Workload):
        own_ids = np.empty(len(mixture.shapes), np.int64)
        own_ids[mixture.merged_ids[0]] = np.arange(len(data.shapes))
        shapes, bucket_ids = data.shapes.astype(np.int64), own_ids[bucket_ids]
    return Forecast(
        steps_per_epoch=epoch.num_steps,
        idle_share=max(0.0, float(1 - costs.sum() / (world_size * dearest.sum()))),
        fill=epoch.num_tokens / (num_slots * settings.batch_tokens) if settings.batch_tokens else None,
        num_dropped=epoch.num_dropped,
        shapes=shapes,
        buckets=_shares(bucket_ids, len(shapes), weights),
        datasets=_shares(epoch.dataset_ids(), len(mixture.workloads), weights),
    )


def _shares(ids: Integers, count: int, weights: NDArray[np.float64]) -> Shares:
    return Shares(np.bincount(ids, None, count) / len(ids), np.bincount(ids, weights, count) / weights.sum())
