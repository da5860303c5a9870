"""The schedule: which visits each batch of each step holds. The number of ranks plays no part in it."""

import numpy as np
from numpy.typing import NDArray

from reelfeed.errors import SettingsError
from reelfeed.scheduling.balance import arrange, interleave
from reelfeed.scheduling.batching import Batches, cut_batches
from reelfeed.scheduling.hashing import count_seeds, derive_seeds, permutation, uniform
from reelfeed.scheduling.settings import ScheduleSettings
from reelfeed.scheduling.stream import EpochVisits, Visits
from reelfeed.scheduling.workload import Integers, Mixture

# Raised whenever the same data and settings would give another order, other seeds or other weights.
SCHEDULE_VERSION = 1


class Schedule:
    """Every epoch of a mixture. `world_size` only fills in the defaults of `settings`."""

    def __init__(self, mixture: Mixture, settings: ScheduleSettings, world_size: int) -> None:
        self.mixture = mixture
        self.settings = settings.for_world(world_size)
        self.batches_per_step = settings.batches_per_step or world_size
        self._latest: Epoch | None = None
        self._num_steps: dict[int, int] = {}
        if settings.batch_tokens is not None:
            _require_fit(mixture, settings.batch_tokens)

    def epoch(self, number: int) -> "Epoch":
        if self._latest is None or self._latest.number != number:
            self._latest = None  # Frees its memory first.
            self._latest = Epoch(self.mixture, self.settings, number)
            self._num_steps[number] = self._latest.num_steps
        return self._latest

    def count_steps(self, epochs: range) -> int:
        if epochs and self.mixture.is_same_every_epoch:
            return len(epochs) * (self._latest or self.epoch(epochs[0])).num_steps
        return sum(self._num_steps.get(number) or self.epoch(number).num_steps for number in epochs)


class Epoch:
    """One epoch, as a row of batches in the order in which they run. Each step takes the next few."""

    def __init__(self, mixture: Mixture, settings: ScheduleSettings, number: int) -> None:
        assert settings.batches_per_step is not None
        self.number, self.batches_per_step = number, settings.batches_per_step
        self._mixture, self._loss_mean = mixture, settings.loss_mean
        self._visits = EpochVisits(mixture, settings, number)

        queue = self._visits.queue()
        queued_buckets = self._visits.bucket_ids[queue]
        seed = count_seeds(derive_seeds(settings.seed, "epoch"), number)
        batches = cut_batches(queued_buckets, mixture, settings, seed)
        batches = batches.take(_order_batches(batches, queued_buckets, mixture, settings, seed))
        self.batches = batches
        self._placed = queue[_fill_slots(self.batches.slots, queued_buckets)]

        self.num_steps = -(-len(self.batches) // self.batches_per_step)
        self.num_visits = len(self.batches.slots)
        self.num_dropped = len(queue) - self.num_visits
        self.num_tokens = int(np.bincount(self.batches.slots, minlength=len(mixture.tokens)) @ mixture.tokens)

    def step_bounds(self, step: int) -> Integers:
        """The slots at which a step's batches start and end. The last step may have fewer batches."""
        first = step * self.batches_per_step
        return self.batches.bounds[first : first + self.batches_per_step + 1]

    def visits(self, start: int, stop: int) -> Visits:
        """The visits in a range of slots."""
        return self._visits.take(self._placed[start:stop])

    def sample_ids(self, step: int) -> list[NDArray[np.int64]]:
        """Those of each batch of a step."""
        bounds = self.step_bounds(step)
        return np.split(self.visits(bounds[0], bounds[-1]).sample_ids, bounds[1:-1] - bounds[0])

    def dropped(self) -> Visits:
        return self._visits.take(self._placed[self.num_visits :])

    def weights(self, start: int, stop: int, step_sizes: int | Integers) -> NDArray[np.float64]:
        """Loss weights of a range of slots, in steps of so many samples. A step's sum is 1 on average."""
        if self._loss_mean == "token":
            return self._mixture.tokens[self.batches.slots[start:stop]].astype(np.float64) * (
                self.num_steps / self.num_tokens
            )
        if self._loss_mean == "sample":
            return np.full(stop - start, self.num_steps / self.num_visits)
        return np.ones(stop - start) / step_sizes

    def cheapest_slot(self, start: int, stop: int) -> int:
        return start + int(self._mixture.cost[self.batches.slots[start:stop]].argmin())


def _order_batches(
    batches: Batches, queue: Integers, mixture: Mixture, settings: ScheduleSettings, seed: NDArray[np.int64]
) -> Integers:
    """The batches that run, in their order."""
    assert settings.batches_per_step is not None and settings.balance_ranks is not None
    if settings.shuffle:
        kept = permutation(derive_seeds(seed, "ties"), len(batches)).astype(np.int32)
        frames = np.unique(mixture.shapes[:, 0], return_inverse=True)[1].astype(queue.dtype)
        fewest_frames = batches.reduce(np.minimum, frames[batches.slots])

        def order_groups(groups: Integers) -> Integers:
            return interleave(fewest_frames[groups].min(axis=1), count_seeds(seed, groups.shape[1]))

    else:
        due = batches.reduce(np.minimum, _fill_slots(batches.slots, queue)[: len(batches.slots)])
        kept = np.argsort(due).astype(np.int32)

        def order_groups(groups: Integers) -> Integers:
            return np.argsort(due[groups].min(axis=1))

    if settings.drop_last:
        kept = kept[: len(kept) - len(kept) % settings.batches_per_step]
        if not len(kept):
            raise SettingsError(
                f"`drop_last` leaves nothing: {len(queue)} samples make {len(batches)} batches, and a step "
                f"takes {settings.batches_per_step}. Turn it off, or make batches or steps smaller."
            )
    by_cost = kept[np.argsort(_cost_ranks(batches, mixture)[kept], kind="stable")]
    phase = float(uniform(seed, "phase")) if settings.shuffle else 0.99
    return arrange(by_cost, settings.batches_per_step, settings.balance_ranks, order_groups, phase)


def _cost_ranks(batches: Batches, mixture: Mixture) -> Integers:
    """0 for the costliest batches, 1 for the next, and so on: small numbers, which sort in linear time."""
    # Sums of whole numbers are the same on every machine, so all ranks sort alike.
    whole_cost = np.rint(mixture.cost * (2**31 / (mixture.cost.max() or 1))).astype(np.int64)
    costs = batches.reduce(np.add, whole_cost[batches.slots])
    run_starts = np.flatnonzero(np.r_[True, costs[1:] != costs[:-1]])
    distinct, ranks = np.unique(-costs[run_starts], return_inverse=True)
    return np.repeat(ranks.astype(np.min_scalar_type(len(distinct))), np.diff(run_starts, append=len(costs)))


def _fill_slots(slots: Integers, queue: Integers) -> NDArray[np.int32]:
    """For each slot, the place in the queue of the next visit to its bucket; then those that are dropped."""
    if len(slots) < len(queue):
        queued = np.bincount(queue)
        dropped = np.repeat(np.arange(len(queued)), queued - np.bincount(slots, minlength=len(queued)))
        slots = np.concatenate([slots, dropped.astype(slots.dtype)])
    by_bucket = np.argsort(queue, kind="stable").astype(np.int32)
    places = np.empty(len(queue), np.int32)
    places[np.argsort(slots, kind="stable")] = by_bucket
    return places


def _require_fit(mixture: Mixture, batch_tokens: int) -> None:
    if mixture.tokens.max() <= batch_tokens:
        return
    counts = mixture.count_samples() * (mixture.tokens > batch_tokens)
    if counts.any():
        largest = np.where(counts, mixture.tokens, 0).argmax()
        frames, height, width = mixture.shapes[largest, :3]
        raise SettingsError(
            f"`batch_tokens={batch_tokens}` is too small for {counts.sum()} of the samples. The largest, "
            f"{frames} frames of {width}x{height}, has {mixture.tokens[largest]} tokens. Raise it "
            f"to {mixture.tokens[largest]}, or plan fewer frames or a lower resolution."
        )
