"""The loader and the sampler that V-JEPA 2's loops get."""

import dataclasses
import operator
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any

import reelfeed as rf  # The loader lies above this package.
from reelfeed.compat.vjepa2.batches import BatchMaker
from reelfeed.compat.vjepa2.reader import ItemsReader
from reelfeed.loading import state as states
from reelfeed.loading.mixing import Mix
from reelfeed.loading.reader import Reader
from reelfeed.loading.tasks import BatchTask


class Loader(rf.Loader):
    """An `rf.Loader` whose batches are what the collator returns."""

    def __init__(
        self, data: Mix, make_batch: BatchMaker, num_workers: int, persistent_workers: bool, **options: Any
    ) -> None:
        self._items = ItemsReader(data.datasets, make_batch, num_workers)  # type: ignore[arg-type]
        self._keeps_workers = persistent_workers
        self._begun = [0, -1]  # The epoch of the latest pass, and how often it had been run just before.
        collate = operator.itemgetter("collated")
        super().__init__(
            data, pack=True, full_batches=True, collate=collate, prefetch=2 * num_workers or 1, **options
        )

    def set_epoch(self, epoch: int) -> None:
        """Starts that epoch's order, unless a state has just been loaded in the middle of a pass.

        V-JEPA 2 counts epochs of `ipe` steps, whatever the data's size. So its number says nothing about a
        loaded place, and it asks for the same order again when the data runs out, for new clips and crops.
        """
        if self._is_just_loaded and self._position.step_in_epoch:
            return
        is_replay = epoch == self._begun[0] == self._position.epoch - 1
        self._is_just_loaded = False
        super().set_epoch(epoch)
        self._begun[1] += is_replay

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"replay": list(self._begun)}

    def load_state_dict(self, state: Mapping[str, Any], **options: Any) -> None:
        begun = state.get("replay") if isinstance(state, Mapping) else [0, 0]
        if not isinstance(begun, list) or list(map(type, begun)) != [int, int]:
            raise states.damaged("replay", begun)
        super().load_state_dict(state, **options)
        self._begun = list(begun)

    def _open_reader(self, datasets: Sequence[Any], *_: Any) -> Reader:
        return self._items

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
        self._items.replay = self._begun[1]
        with closing(super()._run(min_window)) as delivered:
            for each in delivered:
                turn = self._items.turn
                yield each
                turn.release()
        if not self._keeps_workers:
            self.close()


class Sampler:
    """In place of a `DistributedSampler`. The loader draws the order, so this only passes the epoch on."""

    def __init__(self, loader: Loader) -> None:
        self.set_epoch = loader.set_epoch
