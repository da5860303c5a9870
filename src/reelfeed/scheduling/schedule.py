"""The schedule: which visits each batch of each step holds. The number of ranks plays no part in it."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from reelfeed.errors import SettingsError
from reelfeed.scheduling.balance import arrange, interleave
from reelfeed.scheduling.batching import Batches, cut_batches, find_capacities
from reelfeed.scheduling.blocks import Integers, blocks, count_values, group_by, look_up
from reelfeed.scheduling.changes import ChangedStream, Seen, Start
from reelfeed.scheduling.hashing import count_seeds, derive_seeds, permutation, uniform
from reelfeed.scheduling.seating import Seating
from reelfeed.scheduling.settings import ScheduleSettings
from reelfeed.scheduling.stream import EpochVisits, Stream, Visits
from reelfeed.scheduling.workload import Mixture, Runs, Workload

# Raised whenever the same data and settings would give another order, other seeds or other weights.
SCHEDULE_VERSION = 1

_WINDOW_SLOTS = 1 << 17
# With runs, in buffers' worth of samples: how far a sample is put off at most, and the size of a cell.
# A larger cell has fewer strays, but its buckets drift further apart than the buffer can hold.
_MIXING_BUFFERS, _CELL_BUFFERS = 0.4, 2
_LEAST_CELL_SLOTS, _MOST_CELL_SLOTS = 1 << 10, 1 << 17
_SPARES = 16
_MOST_DRAWS = 1 << 16  # of seeds at once


class Schedule:
    """Every epoch of a mixture. `world_size` only fills in the defaults of `settings`.

    `runs` changes which samples fill the batches, and nothing else, so a forecast can do without it.
    With `start`, it takes over from other schedules, in which the datasets' samples have been `seen`.
    """

    def __init__(
        self,
        mixture: Mixture,
        settings: ScheduleSettings,
        world_size: int,
        runs: Runs | None = None,
        start: Start | None = None,
        seen: Sequence[Seen] = (),
    ) -> None:
        self.mixture, self.runs, self.start = mixture, runs, start
        self.settings = settings.for_world(world_size)
        self.batches_per_step = settings.batches_per_step or world_size
        self.streams = [
            open_stream(workload, index, self.settings, runs, start, seen[index] if seen else None)
            for index, workload in enumerate(mixture.workloads)
        ]
        self._latest: Epoch | None = None
        self._num_steps: dict[int, int] = {}
        if settings.pack and mixture.batch_sizes.any():
            raise SettingsError(
                "A pack joins samples of all datasets, so none can have a batch size of its own. Give one "
                "`batch_size` or `batch_tokens` for all."
            )
        if settings.batch_tokens is not None:
            _require_fit(mixture, settings.batch_tokens)

    def epoch(self, number: int) -> "Epoch":
        if self._latest is None or self._latest.number != number:
            self._latest = None  # Frees its memory first.
            self._latest = Epoch(self, number)
            self._num_steps[number] = self._latest.num_steps
        return self._latest

    def count_steps(self, epochs: range) -> int:
        """The epoch of `start` counts with the steps that came before it."""
        start, latest = self.start, self._latest
        if start and start.epoch in epochs:
            own = self._num_steps.get(start.epoch) or self.epoch(start.epoch).num_steps
            return start.step_in_epoch + own + self.count_steps(epochs[1:])
        if epochs and self._are_epochs_alike():
            is_usual = latest and not (start and latest.number == start.epoch)
            return len(epochs) * (latest if latest and is_usual else self.epoch(epochs[0])).num_steps
        return sum(self._num_steps.get(number) or self.epoch(number).num_steps for number in epochs)

    def first_step(self, epoch: int) -> int:
        """How many steps of an epoch other schedules have made."""
        return self.start.step_in_epoch if self.start and self.start.epoch == epoch else 0

    def _are_epochs_alike(self) -> bool:
        """Apart from that of `start`."""
        mixture, start = self.mixture, self.start
        if start is None:
            return mixture.is_same_every_epoch
        rows = zip(mixture.workloads, mixture.visits_per_epoch, start.visits, start.leads, strict=True)
        return mixture.is_same_every_epoch and all(
            not usual or (first >= lead and (first - lead) % workload.cycle_length == 0)
            for workload, usual, first, lead in rows
        )


def open_stream(
    workload: Workload,
    index: int,
    settings: ScheduleSettings,
    runs: Runs | None,
    start: Start | None,
    seen: Seen,
) -> Stream:
    if start is None:
        return Stream(workload, index, settings, runs, settings.seed)
    return ChangedStream(workload, index, settings, runs, start, seen)


class Epoch:
    """One epoch, as a row of numbered batches in the order in which they run. Each step takes the next few.

    The steps are divided into windows. With runs, a step's batches are dealt in turn to `balance_ranks`
    lanes, as they are to that many ranks, and each lane has a cell in each window. Otherwise a window is one
    cell.
    """

    def __init__(self, schedule: Schedule, number: int) -> None:
        mixture, settings, runs = schedule.mixture, schedule.settings, schedule.runs
        self.number, self.batches_per_step = number, schedule.batches_per_step
        self._mixture, self._loss_mean, self._is_packed = mixture, settings.loss_mean, settings.pack
        self._capacities = find_capacities(mixture, settings)
        self._seed = seed = count_seeds(derive_seeds(settings.seed, "epoch"), number)
        usual = mixture.visits_per_epoch
        start = schedule.start or Start(0, 0, 0, usual, ())
        places, due = start.find_places(number, usual), start.visits if number == start.epoch else usual
        self._visits = visits = EpochVisits(mixture, schedule.streams, places, due)

        queue = np.concatenate(list(map(visits.find_buckets().take, visits.queue())))
        self.table, self.kinds = _order_batches(queue, mixture, settings, seed)  # as `cut_batches` gives them
        self.num_steps = -(-len(self.kinds) // self.batches_per_step)
        num_buckets = len(mixture.tokens)
        counts = self._count_slots(np.arange(len(self.table)), count_values(self.kinds, len(self.table)))
        self.num_visits, self.num_tokens = int(counts.sum()), int(counts @ mixture.tokens)
        self.num_dropped = len(queue) - self.num_visits

        self._num_lanes, self._mixing, window_slots = 1, 0.0, float(_WINDOW_SLOTS)
        if runs:
            in_buffer = runs.count_in_buffer(mixture.visits_per_epoch)
            self._num_lanes, self._mixing = settings.balance_ranks or 1, _MIXING_BUFFERS * in_buffer
            cell_slots = np.clip(_CELL_BUFFERS * in_buffer, _LEAST_CELL_SLOTS, _MOST_CELL_SLOTS)
            window_slots = self._num_lanes * float(cell_slots)
        self.steps_per_window = -(-self.num_steps // max(1, round(self.num_visits / window_slots)))

        # One more cell holds what is dropped.
        self._num_cells = -(-self.num_steps // self.steps_per_window) * self._num_lanes
        cells = map(self._kinds_in, range(self._num_cells))
        wanted = [
            self._count_slots(*np.unique(kinds.astype(np.int32), return_counts=True)) for kinds in cells
        ]
        self._left_over = count_values(queue, num_buckets) - counts
        buckets = queue.take if len(schedule.streams) == 1 else visits.find_buckets().take
        by_bucket = group_by(visits.queue(), buckets, counts + self._left_over)
        self._seating = Seating(by_bucket, np.stack([*wanted, self._left_over]), queue if runs else None)
        self._window, self._cells = -1, dict[int, tuple[Batches, Visits]]()

    def batches_of(self, step: int) -> range:
        """The last step may have fewer."""
        return range(len(self.kinds))[step * self.batches_per_step :][: self.batches_per_step]

    def count_visits(self, step: int) -> int:
        batches = self.batches_of(step)
        return int(self.table.sizes[self.kinds[batches.start : batches.stop]].sum())

    def batch(self, number: int) -> tuple[Integers, Visits]:
        """The buckets of a batch's slots, and the visits in them."""
        step, place = divmod(number, self.batches_per_step)
        (window, step), (turn, lane) = divmod(step, self.steps_per_window), divmod(place, self._num_lanes)
        row = step * len(range(lane, self.batches_per_step, self._num_lanes)) + turn
        if window != self._window:
            self._window, self._cells = window, {}
        if lane not in self._cells:
            self._cells[lane] = self._fill(window * self._num_lanes + lane)
        batches, visits = self._cells[lane]
        start, stop = batches.bounds[row : row + 2]
        return batches.slots[start:stop], visits[np.arange(start, stop)]

    def cells(self) -> Iterator[tuple[Batches, Visits]]:
        """The whole epoch, a part at a time. Without runs, these are whole steps in their order."""
        return map(self._fill, range(self._num_cells))

    def visits_before(self, step: int) -> Iterator[Visits]:
        """Those of all earlier steps, a cell at a time."""
        for cell in range(-(-step // self.steps_per_window) * self._num_lanes):
            window, lane = divmod(cell, self._num_lanes)
            batches, visits = self._fill(cell)
            rows = (step - window * self.steps_per_window) * len(
                range(lane, self.batches_per_step, self._num_lanes)
            )
            yield visits[: batches.bounds[min(rows, len(batches))]]

    def sample_ids(self, step: int) -> list[NDArray[np.int64]]:
        """Those of each batch of a step."""
        return [self.batch(number)[1].sample_ids for number in self.batches_of(step)]

    def dropped(self) -> Visits:
        slots = np.arange(len(self._left_over)).repeat(self._left_over)
        return self._visits.take(self._seating.fill(self._num_cells, slots, 0, self._seed))

    def weights(self, slots: Integers, step_sizes: int | Integers) -> NDArray[np.float64]:
        """Loss weights of slots of these buckets, in steps of so many samples. A step's sum averages 1."""
        if self._loss_mean == "token":
            return self._mixture.tokens[slots].astype(np.float64) * (self.num_steps / self.num_tokens)
        if self._loss_mean == "sample":
            return np.full(len(slots), self.num_steps / self.num_visits)
        return np.ones(len(slots)) / step_sizes

    def cheapest_visit(self, step: int) -> Visits:
        numbers = self.batches_of(step)
        batches = self.table.take(self.kinds[numbers.start : numbers.stop])
        slot = self._mixture.cost[batches.slots].argmin()
        row = int(batches.bounds.searchsorted(slot, side="right")) - 1
        return self.batch(numbers[row])[1][np.array([slot - batches.bounds[row]])]

    def top_up(self, step: int, place: int) -> tuple[Visits, int, Visits]:
        """A step's batch, filled to `batch_size` with repeats; how many rows are its own; and spare repeats.

        A `place` beyond the step's batches gets only repeats, of the step's cheapest bucket.
        """
        numbers = self.batches_of(step)
        if place < len(numbers):
            slots, own = self.batch(numbers[place])
        else:
            slots = self.table.take(self.kinds[numbers.start : numbers.stop]).slots
            own = self._visits.take(np.empty(0, np.int64))
        bucket = int(slots[self._mixture.cost[slots].argmin()])
        pool, size = self._seating.visits_of(None if self._is_packed else bucket), self._capacities[bucket]
        seed = count_seeds(count_seeds(derive_seeds(self._seed, "repeat"), step), place)
        stride = max(1, len(pool) // (size + _SPARES))  # Neighbours would share a file, and fail together.
        others = self._visits.take(pool[(seed % len(pool) + stride * np.arange(size + _SPARES)) % len(pool)])
        # A batch holds a sample twice only if the bucket has too few others.
        names = [(each.dataset_ids << 32) + each.sample_ids for each in (own, others)]
        is_known = np.ones(len(own) + len(others), bool)
        is_known[np.unique(np.concatenate(names), return_index=True)[1]] = False
        others = others[np.argsort(is_known[len(own) :], kind="stable")]
        others = Visits(others.dataset_ids, others.sample_ids, count_seeds(seed, np.arange(len(others))))
        others = others if self._is_packed else self._within(bucket, others)
        return Visits.join([own, others[: size - len(own)]]), len(own), others[size - len(own) :]

    def _within(self, bucket: int, visits: Visits) -> Visits:
        """Where a seed decides a visit's bucket, it is drawn anew until that is this one."""
        seeds = visits.seeds.copy()
        for row, dataset_id in enumerate(visits.dataset_ids):
            draw, tried = self._mixture.workloads[dataset_id].visit_buckets, seeds[row : row + 1]
            while draw:  # It ends, since the sample has had a visit in this bucket.
                drawn = draw(visits.sample_ids[row].repeat(len(tried)), tried)
                if len(fitting := tried[self._mixture.merged_ids[dataset_id][drawn] == bucket]):
                    seeds[row] = fitting[0]
                    break
                tried = count_seeds(tried[0], np.arange(min(16 * len(tried), _MOST_DRAWS)))
        return Visits(visits.dataset_ids, visits.sample_ids, seeds)

    def _kinds_in(self, cell: int) -> Integers:
        window, lane = divmod(cell, self._num_lanes)
        size = self.steps_per_window * self.batches_per_step
        kinds, lanes = self.kinds[window * size :][:size], slice(lane, None, self._num_lanes)
        in_whole_steps = len(kinds) - len(kinds) % self.batches_per_step
        steps = kinds[:in_whole_steps].reshape(-1, self.batches_per_step)
        return np.append(steps[:, lanes], kinds[in_whole_steps:][lanes])

    def _count_slots(self, kinds: Integers, copies: Integers) -> NDArray[np.int64]:
        """(K,) in so many copies of these kinds of batch."""
        batches, num_buckets = self.table.take(kinds), len(self._mixture.tokens)
        return np.bincount(batches.slots, copies.repeat(batches.sizes), num_buckets).astype(np.int64)

    def _fill(self, cell: int) -> tuple[Batches, Visits]:
        batches = self.table.take(self._kinds_in(cell))
        seed = count_seeds(derive_seeds(self._seed, "cell"), cell)
        return batches, self._visits.take(self._seating.fill(cell, batches.slots, self._mixing, seed))


def _order_batches(
    queue: Integers, mixture: Mixture, settings: ScheduleSettings, seed: NDArray[np.int64]
) -> tuple[Batches, Integers]:
    """The table of kinds, and the kind of each batch that runs, in their order."""
    assert settings.batches_per_step is not None and settings.balance_ranks is not None
    batches, kinds = cut_batches(queue, mixture, settings, seed)
    if settings.shuffle:
        kept = look_up(kinds, permutation(derive_seeds(seed, "ties"), len(kinds)))
        frames = np.unique(mixture.shapes[:, 0], return_inverse=True)[1].astype(queue.dtype)
        fewest_frames = batches.reduce(np.minimum, frames[batches.slots])

        def order_groups(groups: Integers) -> Integers:
            return interleave(fewest_frames[groups].min(axis=1), count_seeds(seed, groups.shape[1]))

    else:  # Batches go by their first visits, so no two are alike.
        batches = batches.take(kinds)
        due = batches.reduce(np.minimum, _find_due(batches.slots, queue))
        kept = np.argsort(due).astype(np.int32)

        def order_groups(groups: Integers) -> Integers:
            return np.argsort(due[groups].min(axis=1))

    if settings.drop_last:
        kept = kept[: len(kept) - len(kept) % settings.batches_per_step]
        if not len(kept):
            raise SettingsError(
                f"`drop_last` leaves nothing: {len(queue)} samples make {len(kinds)} batches, and a step "
                f"takes {settings.batches_per_step}. Turn it off, or make batches or steps smaller."
            )
    ranks = _cost_ranks(batches, mixture)
    counts = count_values(look_up(ranks, kept), int(ranks.max()) + 1)
    by_cost = group_by((kept[block] for block in blocks(len(kept))), ranks.take, counts)
    phase = float(uniform(seed, "phase")) if settings.shuffle else 0.99
    return batches, arrange(by_cost, settings.batches_per_step, settings.balance_ranks, order_groups, phase)


def _cost_ranks(batches: Batches, mixture: Mixture) -> Integers:
    """0 for the costliest batches, 1 for the next, and so on: small numbers, which sort in linear time."""
    # Sums of whole numbers are the same on every machine, so all ranks sort alike.
    whole_cost = np.rint(mixture.cost * (2**31 / (mixture.cost.max() or 1))).astype(np.int64)
    costs = batches.reduce(np.add, whole_cost[batches.slots])
    run_starts = np.flatnonzero(np.r_[True, costs[1:] != costs[:-1]])
    distinct, ranks = np.unique(-costs[run_starts], return_inverse=True)
    return np.repeat(ranks.astype(np.min_scalar_type(len(distinct))), np.diff(run_starts, append=len(costs)))


def _find_due(slots: Integers, queue: Integers) -> Integers:
    """For each slot, the place in the queue of the next visit to its bucket."""
    queued = np.bincount(queue)
    wanted = np.bincount(slots, minlength=len(queued))
    seating = Seating(np.argsort(queue, kind="stable").astype(np.int32), np.stack([wanted, queued - wanted]))
    return seating.fill(0, slots, 0, np.zeros((), np.int64))


def _require_fit(mixture: Mixture, batch_tokens: int) -> None:
    if mixture.tokens.max() <= batch_tokens:
        return
    counts = mixture.count_samples() * (mixture.tokens > batch_tokens) * (mixture.batch_sizes == 0)
    if counts.any():
        largest = np.where(counts, mixture.tokens, 0).argmax()
        frames, height, width = mixture.shapes[largest, :3]
        raise SettingsError(
            f"`batch_tokens={batch_tokens}` is too small for {counts.sum()} of the samples. The largest, "
            f"{frames} frames of {width}x{height}, has {mixture.tokens[largest]} tokens. Raise it "
            f"to {mixture.tokens[largest]}, or plan fewer frames or a lower resolution."
        )
