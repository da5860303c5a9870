"""The loader and the sampler that V-JEPA 2's loops get."""

import dataclasses
import operator
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any

import reelfeed as rf  # The loader lies above this package.
from reelfeed.compat.vjepa2.batches import BatchMaker
from reelfeed.compat.vjepa2.reader import ItemsReader
from reelfeed.errors import SettingsError
from reelfeed.loading import state as states
from reelfeed.loading.mixing import Mix
from reelfeed.loading.reader import Reader
from reelfeed.loading.tasks import BatchTask


class Loader(rf.Loader):
    """An `rf.Loader` whose batches are what the collator returns."""

    _reader: ItemsReader

    def __init__(
        self, data: Mix, make_batch: BatchMaker, num_workers: int, persistent_workers: bool, **options: Any
    ) -> None:
        self._make_batch, self._num_workers = make_batch, num_workers
        self._keeps_workers, self._keeps_place = persistent_workers, False
        self._begun = [0, -1]  # The epoch of the latest pass, and how often it had been run just before.
        collate = operator.itemgetter("collated")
        options |= {"batches_per_step": options["world_size"], "prefetch": 2 * num_workers or 1}
        super().__init__(data, pack=True, full_batches=True, collate=collate, **options)

    def set_epoch(self, epoch: int) -> None:
        """Starts that epoch's order, unless a state has just been loaded in the middle of a pass.

        V-JEPA 2 counts epochs of `ipe` steps, whatever the data's size. So its number says nothing about a
        loaded place, and it asks for the same order again when the data runs out, for new clips and crops.
        """
        if self._is_just_loaded and self._keeps_place:
            return
        is_replay = epoch == self._begun[0] == self._position.epoch - 1
        self._is_just_loaded = False
        super().set_epoch(epoch)
        self._begun[1] += is_replay

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"replay": list(self._begun)}

    def load_state_dict(self, state: Mapping[str, Any], *, allow_changes: bool = False) -> None:
        _, adopted, _ = states.read(state)
        # The loop steps after every batch, so ranks beyond the state's would train on repeats alone.
        if (num_ranks := adopted["batches_per_step"]) != self._replica.total and not allow_changes:
            raise SettingsError(
                f"The state is of {num_ranks} ranks, and `world_size` is {self._replica.total}. "
                "Pass `allow_changes=True` to go on with the samples that have not been seen."
            )
        begun = state.get("replay")
        if not isinstance(begun, list) or list(map(type, begun)) != [int, int]:
            raise states.damaged("replay", begun)
        super().load_state_dict(state, allow_changes=allow_changes)
        self._begun, self._keeps_place = list(begun), state["step_in_epoch"] > 0

    def _open_reader(self, datasets: Sequence[Any], *_: Any) -> Reader:
        return ItemsReader(datasets, self._make_batch, self._num_workers)

    def _tasks(self) -> Iterator[BatchTask]:
        """Without `drop_last`, a batch may be short there too, and an evaluation wants few repeats."""
        for task in super()._tasks():
            if task.num_own and task.weights is not None and not self._schedule.settings.drop_last:
                own = slice(task.num_own)
                yield dataclasses.replace(task, visits=task.visits[own], weights=task.weights[own])
            else:
                yield task

    def _run(self, min_window: int) -> Generator[tuple[BatchTask, Any], None, None]:
        if self._begun[0] != self._position.epoch or self._begun[1] < 0:
            self._begun = [self._position.epoch, 0]
        self._reader.replay = self._begun[1]
        with closing(super()._run(min_window)) as delivered:
            for each in delivered:
                turn = self._reader.turn
                yield each
                turn.release()
        if not self._keeps_workers:
            self.close()


class Sampler:
    """In place of a `DistributedSampler`. The loader draws the order, so this only passes the epoch on."""

    def __init__(self, loader: Loader) -> None:
        self.set_epoch = loader.set_epoch
