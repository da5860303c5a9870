"""The loader."""

import dataclasses
import functools
import inspect
import logging
import math
import time
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Unpack

import numpy as np
import torch
from numpy.typing import NDArray

from reelfeed import storage
from reelfeed.api.readers import READING_SETTINGS, open_reader
from reelfeed.cache.dataset import require_same_parts
from reelfeed.compat.nemo.keys import NemoCollate
from reelfeed.errors import SettingsError
from reelfeed.loading import state as states
from reelfeed.loading.buffers import BufferPool
from reelfeed.loading.columns import Columns
from reelfeed.loading.history import History
from reelfeed.loading.mixing import Mix, describe_rows
from reelfeed.loading.pixels.reader import Transform
from reelfeed.loading.prefetcher import Prefetcher
from reelfeed.loading.reader import Batch, Reader, Split
from reelfeed.loading.settings import LatentSettings, LoaderSettings
from reelfeed.loading.shuffle_buffer import warn_of_short_reads
from reelfeed.loading.state import Position
from reelfeed.loading.stats import Stats
from reelfeed.loading.tasks import (
    BatchTask,
    FailureBudget,
    Replica,
    assign_batches,
    choose_rank,
    remaining_steps,
)
from reelfeed.loading.transfer import Transfer, parse_device
from reelfeed.planning import BaseDataset, Plan
from reelfeed.scheduling import Runs, Schedule, ScheduleSettings
from reelfeed.settings import Settings, refuse_unknown, setting, takes_options, warn_of_unused

if TYPE_CHECKING:
    from reelfeed._options import LoaderOptions

_logger = logging.getLogger("reelfeed")

_MIN_BATCHES_AHEAD = 2


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Arguments(Settings):
    """Checks the arguments that a trainer sets itself, and that are therefore no flags."""

    rank: int | None = setting(None, "This process.", minimum=0)
    world_size: int | None = setting(None, "All processes.", minimum=1, maximum=2**20)
    sequence_parallel: int = setting(1, "Neighbouring ranks that get the same batches.", minimum=1)
    epochs: int | None = setting(1, "Epochs in one pass.", minimum=1)
    split: Split = setting("train", "Which samples to load.")
    pin_memory: bool = setting(False, "Pin batches that stay on the CPU.")
    full_batches: bool = setting(False, "Fill every batch with repeats.")


class _Pass(Iterator[Any]):
    """A generator that has raised says that it has ended. A loop would take that for the epoch's end."""

    def __init__(self, items: Generator[Any, None, None]) -> None:
        self._items = items
        self._error: BaseException | None = None

    def __next__(self) -> Any:
        if self._error is not None:
            raise self._error
        try:
            return next(self._items)
        except StopIteration:
            raise
        except BaseException as error:
            self._error = error
            raise

    def close(self) -> None:
        self._items.close()


class Loader:
    """Balanced, resumable batches from a `Cache`, a `Plan`, a `Dataset`, synthetic data or a `mix`.

    Iterate over it for this rank's batches; it needs no sampler and no `DataLoader`. A rank is one process of
    a distributed job. The order is a pure function of the data, the settings and the epoch, so a saved state
    resumes on any number of ranks.

    A batch is a dict. From a cache it has `latents` (B, C, T, H, W) and `text_embeds`, or with `pack`,
    `tokens` and `cu_seqlens`; from a plan it has `pixels` (B, T, 3, H, W) and `caption`. Each row also has a
    `sample_id`, a `seed` to draw its noise from, and a `weight`. A step's loss is
    `(per_sample_loss * batch["weight"]).sum()`, accumulated over a rank's batches of the step and averaged
    over ranks. A filler is a row of weight 0 and id -1, which stands in where a rank would have nothing.
    """

    _open_reader = staticmethod(open_reader)  # A drop-in loader brings its own.

    @takes_options(ScheduleSettings, *READING_SETTINGS)
    def __init__(
        self,
        data: BaseDataset | Mix,
        batch_size: int | None = None,
        *,
        batch_tokens: int | None = None,
        pack: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
        device: str | int | torch.device | None = None,
        batches_per_step: int | None = None,
        balance_ranks: int | None = None,
        loss_mean: Literal["step", "sample", "token"] = "step",
        epochs: int | None = 1,
        seed: int = 0,
        shuffle: bool | Literal["shards"] = True,
        drop_last: bool = False,
        full_batches: bool = False,
        split: Split = "train",
        sequence_parallel: int = 1,
        collate: Callable[[Batch], Any] | Literal["nemo"] | None = None,
        pin_memory: bool = False,
        shared_transform: Transform | None = None,
        transform: Transform | None = None,
        **options: "Unpack[LoaderOptions]",
    ) -> None:
        """Builds the loader. It starts no thread or process until you iterate over it.

        An option that the data cannot use, such as `flip` for a cache, is refused.

        Args:
            data: A `Cache`, a `Plan`, a `Dataset`, synthetic data, or a `mix` of several.
            rank: This process's number, from 0. The default comes from `torch.distributed` or, before there
                is a process group, from torchrun's RANK or from Slurm's `srun`.
            world_size: The number of ranks. The default comes from the same place.
            device: Where batches arrive. Copies to a GPU run ahead of your loop. The default is the CPU.
            epochs: How many epochs one pass, that is one `for` loop, runs through. None never ends.
            full_batches: For a loop that ignores `weight`. Every batch then has `batch_size` real samples:
                where a batch would be short or hold a filler, others of its shape are repeated. `stats()`
                counts them as `repeats`.
            split: "train" loads the samples to train on. "holdout" loads each held-out sample once, whatever
                its repeats or a mix's weights.
            sequence_parallel: This many neighbouring ranks get the same batches, and count as one rank in
                the defaults of `batches_per_step` and `balance_ranks`.
            collate: A function from a batch to what your loop gets, which runs ahead on a thread, or
                for items in the processes of `num_workers`. "nemo" gives batches the keys
                of NeMo Automodel's loaders.
            pin_memory: Pin batches that stay on the CPU, for a trainer that copies them itself.
            shared_transform: For a plan: a function of a sample's frames, uint8 (K * T, 3, H, W), and a
                `torch.Generator`. It runs before they are split into the sample's K clips.
            transform: For a plan: a function of each clip (T, 3, H, W) and a `torch.Generator`. Draw from
                that generator, so that a resumed run makes the same choices.
        """
        given = _Arguments(
            rank=rank,
            world_size=world_size,
            sequence_parallel=sequence_parallel,
            epochs=epochs,
            split=split,
            pin_memory=pin_memory,
            full_batches=full_batches,
        )
        self._epochs, self._device = given.epochs, parse_device(device)
        self._is_pinned = self._device.type == "cuda" or (given.pin_memory and torch.cuda.is_available())
        rank, world_size = choose_rank(given.rank, given.world_size)
        if world_size % sequence_parallel:
            raise SettingsError(
                f"`sequence_parallel={sequence_parallel}` must divide the {world_size} ranks."
            )
        self._replica = Replica(rank // sequence_parallel, world_size // sequence_parallel)

        mix = data if isinstance(data, Mix) else Mix((data,))
        self._data = mix
        if world_size > 1:
            require_same_parts(mix.datasets)
        settings = ScheduleSettings.pick(options).replace(
            batch_size=batch_size,
            batch_tokens=batch_tokens,
            pack=pack,
            batches_per_step=batches_per_step,
            balance_ranks=balance_ranks,
            loss_mean=loss_mean,
            seed=seed,
            shuffle=shuffle,
            drop_last=drop_last,
        )
        self._settings, self._full_batches = LoaderSettings.pick(options), given.full_batches
        if self._full_batches:
            _require_plain_batches(settings, LatentSettings.pick(options))
        refuse_unknown(options, list(inspect.signature(Loader).parameters))
        self._reader = self._open_reader(mix.datasets, split, settings, options, shared_transform, transform)
        self._columns = Columns(mix.datasets)
        self._given_settings = dataclasses.replace(settings, pack=self._reader.pack)
        facts = {
            "world_size": self._replica.total,
            "has_planner": getattr(self._reader, "has_planner", False),
        }
        warn_of_unused([settings, *(each.pick(options) for each in READING_SETTINGS)], facts)

        if split == "holdout":
            if not any(workload.cycle_length for workload in self._reader.workloads):
                raise SettingsError(
                    "No sample is held out. Give the plan or the Dataset a `holdout`, or a larger one."
                )
            mix = Mix(mix.datasets, batch_sizes=mix.batch_sizes)  # Each held-out sample is visited once.
        mixture = mix.scheduled(self._reader.workloads)
        buffer_bytes = self._settings.shuffle_buffer_bytes
        self._options, self._runs = options, None
        if settings.shuffle == "shards":
            self._runs = Runs(buffer_bytes, [dataset.describe_storage() for dataset in mix.datasets])
        schedule = Schedule(mixture, self._given_settings, self._replica.total, self._runs)
        self._history = History(mix, split, settings.pack, schedule)
        warn_of_short_reads(self._schedule, self._replica.total, buffer_bytes, is_resumed=False)
        self._identity = states.identify(
            mix.datasets,
            self._schedule,
            split=split,
            weights=mix.weights,
            repeats=mix.repeats,
            samples_per_epoch=mix.samples_per_epoch,
            **({"batch_sizes": mix.batch_sizes} if mix.batch_sizes else {}),
            **self._reader.order_options,
        )
        if not (collate is None or collate == "nemo" or callable(collate)):
            raise SettingsError(f"`collate` must be a function of the batch, or 'nemo', not {collate!r}.")
        self._collate = NemoCollate(self._reader) if collate == "nemo" else collate
        if self._collate and self._reader.take_collate(self._collate):
            self._collate = None

        self._stats = Stats(_log_path(self._settings.stats_dir, rank, mix.datasets))
        self._failure_budget = FailureBudget(self._stats, self._replica, self._settings.max_failures)
        self._buffers = BufferPool(self._is_pinned)
        self._position, self._is_just_loaded, self._epoch_lag = Position(), False, 0
        self._prefetcher: Prefetcher | None = None

    def __iter__(self) -> Iterator[Any]:
        """This rank's batches, from the last complete step to the end of the pass."""
        return _Pass(self._batches())

    def steps(self) -> Iterator[list[Any]]:
        """The same batches, as one list for each optimizer step."""
        return _Pass(self._steps())

    def __len__(self) -> int:
        """This rank's batches in a whole pass, fillers included."""
        if self._epochs is None:
            raise TypeError("A loader with epochs=None has no end, and so no length.")
        step, epoch, step_in_epoch, in_pass = self._position
        epochs, num_steps = range(epoch - in_pass, epoch - in_pass + self._epochs), 0
        if self._schedule.start:  # Of the epochs before a change, only the sum of all their steps is known.
            epochs, num_steps = epochs[in_pass:], (step - step_in_epoch) * in_pass // max(1, epoch)
        return (num_steps + self._schedule.count_steps(epochs)) * self._batches_in_step()

    def preview(self) -> Iterator[list[NDArray[np.int64]]]:
        """For each step left in the pass, the sample ids of all ranks' batches, group after group.

        It leaves out fillers and repeats, reads no data, and does not move the loader.
        """
        return remaining_steps(
            self._schedule,
            self._position,
            self._epochs,
            lambda epoch, step: [epoch.sample_ids(step.number)],
        )

    def describe(self, batch: Mapping[str, Any]) -> list[dict[str, Any]]:
        """For each row: `path`, `start_seconds`, `end_seconds` and `captions`. A filler's path is None."""
        return describe_rows(self._data, batch)

    def dropped(self) -> dict[str, torch.Tensor]:
        """The `sample_id` and `dataset_id` of what `drop_last` leaves out of the current epoch."""
        visits = self._schedule.epoch(self._position.epoch).dropped()
        return {
            "sample_id": torch.from_numpy(visits.sample_ids),
            "dataset_id": torch.from_numpy(visits.dataset_ids),
        }

    def stats(self) -> dict[str, Any]:
        """Totals since the loader was made: counts, bytes read, and seconds spent waiting and working."""
        return self._stats.snapshot()

    def state_dict(self) -> dict[str, Any]:
        """A small dict in JSON's types, equal on all ranks. It counts the steps handed over in full."""
        history = self._history.save(self._position)
        return states.save(self._position, self._schedule, self._identity, history, self._epoch_lag)

    def load_state_dict(self, state: Mapping[str, Any], *, allow_changes: bool = False) -> None:
        """Goes on from a state, on any number of ranks, with its `batches_per_step` and `balance_ranks`.

        Args:
            state: What `state_dict` returned.
            allow_changes: Go on even if the data or the settings are now others, such as a grown cache, a
                view, new mix weights or another batch size. Each dataset then goes on with the samples that
                its cycle has not had yet. A `batches_per_step` that you gave counts as such a change.
        """
        position, adopted, epoch_lag = states.read(state)
        is_changed = states.has_changed(state, self._identity, allow_changes)
        given, runs = self._given_settings, self._runs
        if allow_changes and given.batches_per_step not in (None, adopted["batches_per_step"]):
            adopted = {}
        elif allow_changes and given.balance_ranks:
            adopted["balance_ranks"] = given.balance_ranks
        settings = dataclasses.replace(given, **adopted).for_world(self._replica.total)  # type: ignore[arg-type]
        is_changed |= allow_changes and any(getattr(settings, name) != state[name] for name in states.ADOPTED)
        if runs and not is_changed:
            runs = runs._replace(buffer_bytes=states.read_buffer_bytes(state))
        schedule = self._schedule
        if schedule.start or runs != schedule.runs or settings != schedule.settings:
            schedule = Schedule(schedule.mixture, settings, self._replica.total, runs)

        history = self._history.afresh(schedule)
        if is_changed:
            history, position = history.changed(state, position, self._open_earlier_reader)
        elif state["version"] > 1:
            history = history.resumed(state, position, self._open_earlier_reader)
        if position.step_in_epoch >= history.schedule.count_steps(range(position.epoch, position.epoch + 1)):
            raise states.damaged("step_in_epoch", position.step_in_epoch)
        for name, value in adopted.items():
            if (asked := getattr(given, name)) not in (None, value):
                _logger.warning("The loaded state brings `%s=%d`, in place of %d.", name, value, asked)
        warn_of_short_reads(
            schedule, self._replica.total, self._settings.shuffle_buffer_bytes, is_resumed=True
        )
        if self._epochs is not None:
            position = position._replace(epoch_in_pass=position.epoch_in_pass % self._epochs)
        self._end_pass()
        self._history, self._position, self._epoch_lag = history, position, epoch_lag
        self._is_just_loaded = True

    def set_epoch(self, epoch: int) -> None:
        """Jumps to the start of an epoch. A state just loaded within that epoch keeps its place.

        So does a state from that epoch's very end. The loader then goes on with the next epoch, and stays
        one ahead of the numbers that you give.
        """
        if isinstance(epoch, bool) or not isinstance(epoch, int | np.integer) or not 0 <= epoch < 2**31:
            raise SettingsError(f"epoch must be a whole number from 0 up, not {epoch!r}.")
        self._end_pass()
        epoch, now, schedule = int(epoch) + self._epoch_lag, self._position, self._schedule
        if self._is_just_loaded and (epoch + 1, 0) == (now.epoch, now.step_in_epoch):
            self._epoch_lag += 1
        elif epoch != now.epoch or (now.step_in_epoch and not self._is_just_loaded):
            if schedule.start and epoch >= now.epoch:
                step = self._count_steps_to(epoch) + schedule.first_step(epoch)
                self._position = Position(step, epoch, schedule.first_step(epoch))
                return
            if schedule.start:  # Going back repeats samples in any case, so what was seen no longer counts.
                schedule = Schedule(schedule.mixture, schedule.settings, self._replica.total, schedule.runs)
                self._history = self._history.afresh(schedule)
            self._position = Position(step=schedule.count_steps(range(epoch)), epoch=epoch)

    def close(self) -> None:
        """Ends the running pass, as leaving a `for` loop does, and also the processes of `num_workers`."""
        self._end_pass()
        self._reader.close()

    @property
    def _schedule(self) -> Schedule:
        return self._history.schedule

    def _count_steps_to(self, epoch: int) -> int:
        """The step at which an epoch begins, if it is the current one or a later one."""
        now = self._position
        return now.step - now.step_in_epoch + self._schedule.count_steps(range(now.epoch, epoch))

    def _open_earlier_reader(self, datasets: Sequence[BaseDataset], settings: ScheduleSettings) -> Reader:
        """Only for its workloads, which may depend on the settings."""
        options = {name: value for name, value in self._options.items() if name != "pad_multiple"}
        return self._open_reader(datasets, self._identity["split"], settings, options, None, None)

    def _batches(self) -> Generator[Any, None, None]:
        with closing(self._run(min_window=1)) as delivered:
            for task, batch in delivered:
                if task.is_last_in_step:
                    self._position = task.step.next_position
                yield batch

    def _steps(self) -> Generator[list[Any], None, None]:
        batches = []
        with closing(self._run(min_window=self._batches_in_step())) as delivered:
            for task, batch in delivered:
                batches.append(batch)
                if task.is_last_in_step:
                    self._position = task.step.next_position
                    yield batches
                    batches = []

    def _end_pass(self) -> None:
        if self._prefetcher is not None:
            self._prefetcher.close()
            self._prefetcher = None

    def _batches_in_step(self) -> int:
        return self._replica.batches_in_step(self._schedule.batches_per_step)

    def _run(self, min_window: int) -> Generator[tuple[BatchTask, Any], None, None]:
        self._end_pass()
        self._is_just_loaded, stats = False, self._stats
        asked_at = delivered_at = time.perf_counter()
        num_threads, prefetch = self._concurrency()
        transfer = Transfer(self._device, self._is_pinned)
        prefetcher = self._prefetcher = Prefetcher(
            self._reader,
            self._columns,
            self._collate,
            self._buffers,
            transfer,
            stats,
            num_threads=num_threads,
            prefetch=prefetch,
            shuffle_buffer_bytes=self._settings.shuffle_buffer_bytes if self._schedule.runs else None,
        )
        try:
            for task, batch, failures in prefetcher.run(
                self._tasks(), max(prefetch, min_window, _MIN_BATCHES_AHEAD)
            ):
                self._failure_budget.record(task, failures)
                now = time.perf_counter()
                stats.add(wait_seconds=now - asked_at, elapsed_seconds=now - delivered_at)
                stats.log(only_if_due=True)
                delivered_at = now
                yield task, batch
                asked_at = time.perf_counter()
        finally:
            prefetcher.close()
            stats.log()

    def _tasks(self) -> Iterator[BatchTask]:
        assign = functools.partial(assign_batches, replica=self._replica, full_batches=self._full_batches)
        return remaining_steps(self._schedule, self._position, self._epochs, assign)

    def _concurrency(self) -> tuple[int, int]:
        """Threads for samples, and batches read at once: by default, two tasks for every thread."""
        num_threads = self._settings.num_threads
        num_threads = self._reader.num_threads if num_threads is None else num_threads
        with self._stats.counting_cpu(), self._stats.stage("schedule"):
            epoch = self._schedule.epoch(self._position.epoch)
        share = min(1, self._reader.samples_per_task * len(epoch.kinds) / epoch.num_visits)
        enough = math.ceil(2 * num_threads * share)
        # Copies from memory share its bandwidth, so a second thread mostly adds CPU time.
        return num_threads, self._settings.prefetch or (max(2, enough) if num_threads else 1)


def _require_plain_batches(schedule: ScheduleSettings, latents: LatentSettings) -> None:
    conflicts = {
        "`batch_tokens`, under which batches differ in size": schedule.batch_tokens,
        "`pad_multiple`, which adds a filler": latents.pad_multiple > 1,
        "`loss_mean`, since all rows of a batch weigh the same": schedule.loss_mean != "step",
    }
    for conflict in filter(conflicts.get, conflicts):
        raise SettingsError(f"`full_batches` does not go with {conflict}. Leave one of them out.")


def _log_path(folder: str | None, rank: int, datasets: Sequence[BaseDataset]) -> Path | None:
    if folder is None:
        return None
    for dataset in datasets:
        if isinstance(dataset, Plan):
            storage.refuse_inside(folder, dataset.catalog.data, "stats_dir")
    return Path(folder, f"loader-rank{rank}.jsonl")
