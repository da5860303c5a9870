"""One pass: threads that read ahead, and delivery in order."""

import dataclasses
import functools
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch

from reelfeed.errors import MediaError, ReelfeedError
from reelfeed.loading.buffers import BufferPool
from reelfeed.loading.columns import Columns
from reelfeed.loading.reader import Batch, Reader, Request
from reelfeed.loading.shuffle_buffer import FETCH_THREADS, ShuffleBuffer
from reelfeed.loading.stats import Stats
from reelfeed.loading.tasks import BatchTask
from reelfeed.loading.transfer import Sent, Transfer
from reelfeed.scheduling import Visits
from reelfeed.storage import Fetched

_Result = tuple[Sent, list[MediaError]]


class Prefetcher:
    """Reads up to `prefetch` batches at once, and their samples on `num_threads` more threads."""

    def __init__(
        self,
        reader: Reader,
        columns: Columns,
        collate: Callable[[Batch], Any] | None,
        buffers: BufferPool,
        transfer: Transfer,
        stats: Stats,
        *,
        num_threads: int,
        prefetch: int,
        shuffle_buffer_bytes: int | None,
    ) -> None:
        self._reader, self._collate, self._buffers = reader, collate, buffers
        self._columns, self._transfer, self._stats = columns, transfer, stats
        self._own_threads: set[int] = set()
        # A method would make a circle, and a forgotten loader's workers would wait for the garbage collector.
        enter = functools.partial(_enter_thread, self._own_threads, transfer)
        self._batch_threads = ThreadPoolExecutor(prefetch, "reelfeed-batch", enter)
        self._sample_threads = None
        if num_threads:
            self._sample_threads = ThreadPoolExecutor(num_threads, "reelfeed-sample", enter)
        self._num_tasks = max(1, -(-2 * num_threads // prefetch))
        self._fetch_threads, self._buffer = None, None
        if shuffle_buffer_bytes:
            self._fetch_threads = ThreadPoolExecutor(FETCH_THREADS, "reelfeed-fetch", enter)
            self._buffer = ShuffleBuffer(reader, shuffle_buffer_bytes, self._fetch_threads, stats)
        self._pending: deque[tuple[BatchTask, Future[_Result]]] = deque()
        self._is_closed = False
        reader.start(num_threads)

    def run(
        self, tasks: Iterable[BatchTask], window: int
    ) -> Iterator[tuple[BatchTask, Any, list[MediaError]]]:
        """Each task with its batch and its failures. `window` more are on their way meanwhile."""
        is_starting = True
        for task in self._buffer.look_ahead(tasks) if self._buffer else tasks:
            self._pending.append((task, self._batch_threads.submit(self._prepare, task)))
            # A huge epoch takes seconds to lay out, and the first batches should not wait for a second one.
            ahead = 0 if is_starting and task.ends_epoch else window
            while len(self._pending) > ahead:
                is_starting = False
                yield self._next()
                self._require_open()
        while self._pending:
            yield self._next()
            self._require_open()

    def close(self) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        self._pending.clear()
        if self._buffer:
            self._buffer.close()
        pools = [pool for pool in (self._batch_threads, self._sample_threads, self._fetch_threads) if pool]
        for pool in pools:
            pool.shutdown(wait=False, cancel_futures=True)
        try:
            self._reader.interrupt()
            # The garbage collector may close a forgotten pass from one of its own threads.
            if threading.get_ident() not in self._own_threads:
                for pool in pools:
                    pool.shutdown()
        finally:
            self._reader.stop()

    def _require_open(self) -> None:
        if self._is_closed:
            raise ReelfeedError(
                "This iterator was ended by a newer one, or by close, set_epoch or load_state_dict. "
                "Call iter(loader) again, and use two loaders to read in two places at once."
            )

    def _next(self) -> tuple[BatchTask, Any, list[MediaError]]:
        task, future = self._pending.popleft()
        sent, failures = future.result()
        return task, self._transfer.receive(sent), failures

    def _prepare(self, task: BatchTask) -> _Result:
        serving: AbstractContextManager[Fetched] = (
            self._buffer.serving(task) if self._buffer else nullcontext({})
        )
        with self._stats.counting_cpu():
            with serving as fetched, self._stats.stage("read"):
                request = Request(
                    task.visits, self._buffers, self._stats, self._sample_threads, self._num_tasks, fetched
                )
                batch = self._read(task, request)
                failures = [error for row, error in sorted(request.failures.items()) if row < task.num_own]
                if request.failures and task.spares is not None:
                    batch = self._replace_failures(task, request, task.spares)
            if self._collate:
                with self._stats.stage("collate"):
                    batch = self._collate(batch)
            with self._stats.stage("copy"):
                sent = self._transfer.send(batch)
        return sent, failures

    def _read(self, task: BatchTask, request: Request) -> Any:
        def add_keys(batch: Batch) -> Batch:
            batch |= _visit_keys(dataclasses.replace(task, visits=request.visits), request)
            self._columns.add(batch, request.visits)
            return batch

        return self._reader.read_with_keys(request, add_keys)

    def _replace_failures(self, task: BatchTask, request: Request, spares: Visits) -> Any:
        """Reads the batch anew with spares in the rows that failed, and at last with any that has not."""
        size, choices = len(request.visits), Visits.join([request.visits, spares])
        rows, unused, lost = np.arange(size), list(range(size, len(choices))), set[int]()
        while True:
            failed = sorted(request.failures)
            lost.update(rows[failed].tolist())
            if not (left := unused or [row for row in range(len(choices)) if row not in lost]):
                raise ReelfeedError(
                    "`full_batches` found no sound sample of the right shape to take the place of one that "
                    f"failed. Mend or exclude it: {request.failures[failed[0]]}"
                )
            rows[failed], unused = np.resize(left, len(failed)), unused[len(failed) :]
            request = dataclasses.replace(request, visits=choices[rows], failures={})
            batch = self._read(task, request)
            if not request.failures:
                return batch


def _enter_thread(own_threads: set[int], transfer: Transfer) -> None:
    own_threads.add(threading.get_ident())
    transfer.enter_thread()


def _visit_keys(task: BatchTask, request: Request) -> Batch:
    visits = task.visits
    if request.num_padding_rows:
        visits = visits[np.minimum(np.arange(len(visits) + request.num_padding_rows), len(visits) - 1)]
    sample_ids, weights = np.full(len(visits), -1, np.int64), np.zeros(len(visits), np.float32)
    if task.weights is not None:
        sample_ids[: len(task.visits)] = task.visits.sample_ids
        weights[: len(task.visits)] = task.weights * request.weight_factors
    for row in request.failures:
        sample_ids[row], weights[row] = -1, 0
    return {
        "sample_id": torch.from_numpy(sample_ids),
        "dataset_id": torch.from_numpy(visits.dataset_ids),
        "seed": torch.from_numpy(visits.seeds),
        "weight": torch.from_numpy(weights),
        "step": task.step.position.step,
        "epoch": task.step.position.epoch,
        "is_last_in_step": task.is_last_in_step,
    }
