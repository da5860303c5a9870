"""Reading items: the user's own through `rf.Dataset`, or those of `rf.synthetic.dataset`."""

import dataclasses
import functools
import itertools
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import get_worker_info

from reelfeed.errors import MediaError, ReelfeedError, SettingsError
from reelfeed.loading import item_buckets, shared_memory
from reelfeed.loading.dataset import Dataset, Items
from reelfeed.loading.processes import WorkerProcesses, global_seeds, seed_globals
from reelfeed.loading.reader import Batch, Reader, Request, Split
from reelfeed.loading.settings import LoaderSettings
from reelfeed.scheduling import ScheduleSettings, Visits, Workload
from reelfeed.synthetic import datasets as synthetic

_STAND_INS_TRIED = 8


class _Failure(NamedTuple):
    """What is read in place of an item that raised."""

    reason: str
    error: Exception | str  # From another process comes only the traceback, as an error may not pickle.


class _Job(NamedTuple):
    visits: Visits
    keys: bytes | None = None  # With the batch's other keys, it is to be collated as well.


class _Collated(NamedTuple):
    batch: Any


class ItemReader(Reader):
    """Gives `items`, the list of what the datasets hold at the visits' indices."""

    def __init__(
        self,
        datasets: Sequence[Any],
        split: Split,
        schedule: ScheduleSettings,
        settings: LoaderSettings,
        num_workers: int,
    ) -> None:
        if num_workers and settings.num_threads is not None:
            raise SettingsError(
                "`num_workers` and `num_threads` both say who reads the items. Give only one."
            )
        self._datasets, self._split, self._schedule = datasets, split, schedule
        self._may_fail = bool(settings.max_failures)
        self._rounded_over_true: float | None = None
        sources = self._prepare()
        self._collate: Callable[[Batch], Any] | None = None
        self._work = functools.partial(_work, sources, functools.partial(self._join, is_packed=schedule.pack))
        self._workers = WorkerProcesses[_Job, Any](self._work, num_workers) if num_workers else None
        # Each call of `__getitems__` is seeded once, so in a worker it always gets the whole batch.
        self._is_whole = bool(num_workers) and any(getattr(each, "__getitems__", None) for each in sources)
        if num_workers:  # Each then takes whole batches, and has two on their way.
            self.num_threads, self.samples_per_task = num_workers, 2**31

    def start(self, num_threads: int) -> None:
        if self._workers:
            self._workers.start()

    def interrupt(self) -> None:
        if self._workers:
            self._workers.interrupt()

    def close(self) -> None:
        if self._workers:
            self._workers.close()

    def take_collate(self, collate: Callable[[Batch], Any]) -> bool:
        if self._workers:  # There it holds up no other Python, and only its result has to be sent.
            self._collate = collate
            work = functools.partial(self._work, collate=collate)
            self._workers = WorkerProcesses(work, self.num_threads)
        return self._collate is not None

    def read(self, request: Request) -> Batch:
        visits = request.visits
        runs = [range(len(visits))] if self._is_whole else request.split_rows(len(visits))
        return self._finish(request, self._fetch(request, [visits[run.start : run.stop] for run in runs]))

    def read_with_keys(self, request: Request, add_keys: Callable[[Batch], Batch]) -> Any:
        if not (self._workers and self._collate):
            return super().read_with_keys(request, add_keys)
        keys = add_keys(self._measure(request, _ids_of(request.visits)))
        # A queue would give each of these small tensors shared memory of its own.
        [result] = self._workers.map([_Job(request.visits, shared_memory.pack(keys, False))], request.stats)
        if isinstance(result, _Collated):
            return result.batch
        return self._collate(add_keys(self._finish(request, result)))

    def _finish(self, request: Request, items: list[Any]) -> Batch:
        ids = _ids_of(request.visits)
        for row, item in enumerate(items):
            if isinstance(item, _Failure):
                request.failures[row] = MediaError(self._name(*ids[row]), f"It {item.reason}.")
                ids[row], items[row] = self._find_stand_in(request, row, item)
        return self._join(items, self._schedule.pack) | self._measure(request, ids)

    def _measure(self, request: Request, ids: list[tuple[int, int]]) -> Batch:
        """The keys that follow from the items' lengths. It also corrects the request's weights by them."""
        if not (self._schedule.pack or self._rounded_over_true):
            return {}
        lengths = np.array([self._length(*each) for each in ids])
        if self._rounded_over_true:
            rounded = [self.workloads[n].tokens[self.workloads[n].bucket_ids[i]] for n, i in ids]
            request.weight_factors = lengths / rounded * self._rounded_over_true
        bounds = torch.from_numpy(np.r_[0, lengths].cumsum(dtype=np.int32))
        return {"cu_seqlens": bounds} if self._schedule.pack else {}

    def _prepare(self) -> list[Items]:
        """Sets `pack` and `workloads`, and returns what to index."""
        datasets, schedule = self._datasets, self._schedule
        _require_sizes(datasets, schedule)
        # Items without shapes need not be alike, so `batch_size` takes them as they come.
        is_unsorted = not schedule.batch_tokens and not any(dataset.has_shapes for dataset in datasets)
        differ = any(dataset.lengths is not None or dataset.cost is not None for dataset in datasets)
        self.pack = schedule.pack or (is_unsorted and differ)
        self.workloads = [_describe(dataset, self._split, schedule, self.pack) for dataset in datasets]
        if schedule.loss_mean == "token":
            true = rounded = 0
            for dataset, workload in zip(datasets, self.workloads, strict=True):
                is_used = dataset.held_out == (self._split == "holdout")
                true += int(dataset.lengths.sum(where=is_used, dtype=np.int64))
                rounded += int(workload.tokens[workload.bucket_ids].sum(where=is_used, dtype=np.int64))
            self._rounded_over_true = rounded / true if rounded > true else None
        return [dataset.items for dataset in datasets]

    @staticmethod
    def _join(items: list[Any], is_packed: bool) -> Batch:
        return {"items": items}

    def _length(self, dataset_id: int, index: int) -> int:
        return int(self._datasets[dataset_id].lengths[index])

    def _name(self, dataset_id: int, index: int) -> str:
        place = f"dataset {dataset_id} of the mix, " if len(self._datasets) > 1 else ""
        return f"Item {index} of {place}{self._datasets[dataset_id]!r}"

    def _fetch(self, request: Request, parts: list[Visits]) -> list[Any]:
        jobs = list(map(_Job, parts))
        found = self._workers.map(jobs, request.stats) if self._workers else request.map(self._work, jobs)
        return list(itertools.chain.from_iterable(found))

    def _find_stand_in(self, request: Request, row: int, failure: _Failure) -> tuple[tuple[int, int], Any]:
        """The ids and the item of a filler for a row that failed: a short one, of the same shape."""
        visit = request.visits[row : row + 1]
        dataset_id, index = int(visit.dataset_ids[0]), int(visit.sample_ids[0])
        dataset, remedy = self._datasets[dataset_id], "Mend it, or set `max_failures` to go on without it."
        if self._may_fail:
            fits = dataset.held_out == dataset.held_out[index]
            fits &= self.pack or dataset.bucket_ids == dataset.bucket_ids[index]
            fits[index] = False
            others = np.flatnonzero(fits)
            if getattr(dataset, "lengths", None) is not None and len(others) > _STAND_INS_TRIED:
                others = others[np.argpartition(dataset.lengths[others], range(_STAND_INS_TRIED))]
            for other in others[:_STAND_INS_TRIED, None]:
                (item,) = self._fetch(request, [dataclasses.replace(visit, sample_ids=other)])
                if not isinstance(item, _Failure):
                    return (dataset_id, int(other[0])), item
            remedy = "No other item of its shape could be read to stand in for it. Mend it."
        error = ReelfeedError(f"{self._name(dataset_id, index)} {failure.reason}. {remedy}")
        if isinstance(failure.error, str):
            error.add_note(f"In the worker process:\n{failure.error}")
            raise error
        raise error from failure.error


class SyntheticItemReader(ItemReader):
    """Joins the items' tensors as their models take them."""

    def _prepare(self) -> list[Items]:
        datasets, self.pack = self._datasets, self._schedule.pack
        kinds = [dataset.kind for dataset in datasets]
        if self.pack and not all(dataset.has_tokens for dataset in datasets):
            whole = next(dataset for dataset in datasets if not dataset.has_tokens)
            raise SettingsError(f"`pack` joins tokens, and {whole!r} gives whole latents. Leave it out.")
        if self.pack and len(with_media := sorted(set(kinds) - {"text"})) > 1:
            raise SettingsError(
                f"`pack` cannot join {' and '.join(with_media)}, whose media differ. Mix one with text."
            )
        # Items of different kinds have different keys, so the kind becomes part of the bucket.
        self.workloads = [
            dataclasses.replace(
                dataset.workload(self._split), shapes=np.c_[dataset.buckets, kinds.index(dataset.kind)]
            )
            for dataset in datasets
        ]
        return list(datasets)

    @staticmethod
    def _join(items: list[Any], is_packed: bool) -> Batch:
        return (synthetic.pack if is_packed else synthetic.collate)(items)

    def _length(self, dataset_id: int, index: int) -> int:
        return int(self.workloads[dataset_id].tokens[0])


def _require_sizes(datasets: Sequence[Dataset], schedule: ScheduleSettings) -> None:
    asked = {
        "`batch_tokens`": schedule.batch_tokens,
        "`pack`": schedule.pack,
        "`loss_mean='token'`": schedule.loss_mean == "token",
    }
    shaped = [each for each in datasets if each.has_shapes and not (schedule.batch_tokens or schedule.pack)]
    for dataset in datasets:
        for name in (name for name, value in asked.items() if value and dataset.lengths is None):
            raise SettingsError(f"{name} needs each item's size. Give {dataset!r} `lengths` or `shapes`.")
        if schedule.base_resolution and not dataset.has_shapes:
            raise SettingsError(f"`base_resolution` needs each item's area. Give {dataset!r} `shapes`.")
        if shaped and not dataset.has_shapes and dataset.lengths is not None:
            raise SettingsError(
                f"{shaped[0]!r} has `shapes`, so each batch holds one size, and {dataset!r} would need a "
                "batch for each of its `lengths`. Give both the same kind of size, or turn `pack` on."
            )
        if (dataset.cost is None) != (datasets[0].cost is None):
            raise SettingsError(
                f"Only one of {datasets[0]!r} and {dataset!r} has a `cost`, so their batches cannot be "
                "compared. Give it to every dataset of the mix, in one unit, or to none."
            )


def _describe(dataset: Dataset, split: Split, schedule: ScheduleSettings, is_mixed: bool) -> Workload:
    """`is_mixed` says whether a batch may hold several buckets."""
    workload, budget, cost = dataset.workload(split), schedule.batch_tokens, dataset.cost
    if dataset.lengths is None and cost is None:
        return workload
    lengths = dataset.repeats if dataset.lengths is None else dataset.lengths
    bits = item_buckets.choose_precision(lengths, cost) if is_mixed else item_buckets.COARSE
    has_shapes = dataset.has_shapes and not is_mixed
    sizes = dataset.bucket_ids if has_shapes else item_buckets.round_lengths(lengths, bits.length)
    if budget and budget < 2**31:
        is_over = lengths > budget
        if (over := np.flatnonzero(is_over & (dataset.held_out == (split == "holdout")))).size:
            longest = over[lengths[over].argmax()]
            raise SettingsError(
                f"`batch_tokens={budget}` is too small for {len(over)} of the items of {dataset!r}. The "
                f"longest, item {longest}, has {lengths[longest]} tokens. Raise it, or shorten the items."
            )
        if not has_shapes and sizes.max() > budget:  # Rounding must not push an item that fits over it.
            sizes = np.where(is_over, sizes, np.minimum(sizes, budget))
    columns, bucket_ids = item_buckets.number_rows(
        [sizes] if cost is None else [sizes, item_buckets.round_cost(cost, bits.cost)]
    )
    tokens = workload.tokens[columns[0]] if has_shapes else columns[0].astype(np.int64)
    return Workload(
        bucket_ids=bucket_ids,
        tokens=tokens,
        cost=(tokens if cost is None else columns[1]).astype(np.float64),
        repeats=workload.repeats,
        shapes=dataset.buckets[columns[0]] if has_shapes else np.ones((len(tokens), 3), np.int64),
    )


def _ids_of(visits: Visits) -> list[tuple[int, int]]:
    return list(zip(visits.dataset_ids.tolist(), visits.sample_ids.tolist(), strict=True))


def _work(
    sources: Sequence[Items],
    join: Callable[[list[Any]], Batch],
    job: _Job,
    collate: Callable[[Batch], Any] | None = None,
) -> Any:
    """The job's items, or their collated batch if that is asked for and none has failed."""
    items = _read_items(sources, job.visits)
    if collate is None or job.keys is None or any(isinstance(item, _Failure) for item in items):
        return items
    return _Collated(collate(join(items) | shared_memory.unpack(job.keys)))


def _read_items(sources: Sequence[Items], visits: Visits) -> list[Any]:
    """Each visit's item, or a `_Failure`."""
    seeds = global_seeds(visits.seeds) if get_worker_info() else None
    indices, items = visits.sample_ids.tolist(), [None] * len(visits)

    def call(read: Any, argument: Any, row: int) -> Any:
        if seeds:
            seed_globals(*seeds[row])
        try:
            return read(argument)
        except Exception as error:
            return _Failure(f"raised {error!r}", traceback.format_exc() if seeds else error)

    def call_for_several(read: Any, rows: list[int]) -> list[Any]:
        wanted = [indices[row] for row in rows]
        found = call(read, wanted, rows[0])
        if isinstance(found, _Failure):
            if len(rows) == 1:
                return [found]
            alone = [call_for_several(read, [row])[0] for row in rows]
            if any(isinstance(each, _Failure) for each in alone):
                return alone
            raise ReelfeedError(f"__getitems__({wanted}) {found.reason}, though it reads each of them alone.")
        if isinstance(found, Mapping) or not hasattr(found, "__len__") or len(found) != len(rows):
            raise ReelfeedError(f"__getitems__({wanted}) must return a list with one item for each index.")
        return list(found)

    for dataset_id in set(visits.dataset_ids.tolist()):
        source, rows = sources[dataset_id], np.flatnonzero(visits.dataset_ids == dataset_id).tolist()
        if read_several := getattr(source, "__getitems__", None):
            found = call_for_several(read_several, rows)
        else:
            found = [call(source.__getitem__, indices[row], row) for row in rows]
        for row, item in zip(rows, found, strict=True):
            items[row] = item
    return items
