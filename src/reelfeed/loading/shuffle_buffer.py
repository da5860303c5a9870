"""The buffer of `shuffle="shards"`.

The schedule alone decides the order. This buffer only looks ahead in it, fetches whole runs, and holds each
sample's bytes until its batch is read. So it has no state to save, and its size changes no batch.
"""

import collections
import contextlib
import threading
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future

import numpy as np

from reelfeed import storage
from reelfeed.loading.read_plan import Uses, plan_reads
from reelfeed.loading.reader import Reader
from reelfeed.loading.stats import Stats
from reelfeed.loading.tasks import BatchTask
from reelfeed.scheduling import Schedule, Visits
from reelfeed.settings import warn_on_rank0
from reelfeed.storage import Extent

FETCH_THREADS = 16
# Shares of the buffer. A read needs room of its own until it is cut into samples.
_HELD_SHARE, _ON_THE_WAY_SHARE = 5 / 8, 1 / 4


def warn_of_short_reads(schedule: Schedule, num_ranks: int, buffer_bytes: int, is_resumed: bool) -> None:
    """A schedule with runs is made for `balance_ranks` ranks, each with a buffer of a certain size."""
    lanes = schedule.settings.balance_ranks
    if schedule.runs is None or lanes is None:
        return
    fitting_bytes = schedule.runs.buffer_bytes * -(-lanes // num_ranks)
    are_shared = lanes < schedule.batches_per_step and lanes % num_ranks
    if not are_shared and fitting_bytes <= 2 * buffer_bytes:
        return
    if not is_resumed:
        remedy = "leave `balance_ranks` out"
    elif are_shared:
        remedy = f"use a number of ranks that divides {lanes}"
    else:
        remedy = f"set `shuffle_buffer_bytes={fitting_bytes}`"
    warn_on_rank0(
        f"`shuffle='shards'` has laid out runs for {lanes} ranks with {schedule.runs.buffer_bytes:,} bytes "
        f"each, so on {num_ranks} with {buffer_bytes:,} it reads in short pieces. For long ones, {remedy}."
    )


class _Read:
    def __init__(self, extents: Sequence[Extent], bytes_before: int) -> None:
        """It has an extent for each use, by offset. `bytes_before` counts those of all earlier reads."""
        self.uses_left = collections.Counter(extents)
        self.location, self.start = extents[0].location, extents[0].offset
        self.length = extents[-1].offset + extents[-1].size_bytes - self.start
        self.held_bytes = sum(extent.size_bytes for extent in self.uses_left)
        self.bytes_before = bytes_before
        self.result: Future[dict[Extent, bytes]] = Future()


Claims = list[tuple[_Read, Extent]]


class ShuffleBuffer:
    def __init__(self, reader: Reader, limit_bytes: int, threads: Executor, stats: Stats) -> None:
        self._reader, self._threads, self._stats = reader, threads, stats
        self._most_held = int(limit_bytes * _HELD_SHARE)
        self._most_on_the_way = int(limit_bytes * _ON_THE_WAY_SHARE)
        self._lock = threading.RLock()  # The garbage collector may close a pass on a thread that holds it.
        self._waiting: collections.deque[_Read] = collections.deque()
        self._on_the_way: set[_Read] = set()
        self._claims: dict[BatchTask, Claims] = {}
        self._held_bytes = self._planned_bytes = self._asked_bytes = 0
        self._is_closed = False

    def look_ahead(self, tasks: Iterable[BatchTask]) -> Iterator[BatchTask]:
        """The same tasks. Their bytes are fetched from a little before each is taken."""
        tasks = iter(tasks)
        window = self._plan_window(tasks)
        while window:
            following = None
            for number, task in enumerate(window):
                with self._lock:
                    reads = (read.bytes_before for read, _ in self._claims[task])
                    self._asked_bytes = max(self._asked_bytes, *reads, 0)
                    self._start_reads()
                yield task
                if number == len(window) // 2 and not window[-1].ends_epoch:
                    following = self._plan_window(tasks)
            window = following or self._plan_window(tasks)

    @contextlib.contextmanager
    def serving(self, task: BatchTask) -> Iterator[dict[Extent, bytes]]:
        """Waits for a task's bytes. What is not among them is left to the reader."""
        claims = self._claims.pop(task)
        with self._stats.stage("fetch"):
            found = {extent: data for read, extent in claims if (data := read.result.result().get(extent))}
        try:
            yield found
        finally:
            found.clear()
            with self._lock:
                for read, extent in claims:
                    read.uses_left[extent] -= 1
                    if not read.uses_left[extent]:
                        read.result.result().pop(extent, None)
                        self._held_bytes -= extent.size_bytes
                self._start_reads()

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            for read in (*self._waiting, *self._on_the_way):
                read.result.cancel()

    def _plan_window(self, tasks: Iterator[BatchTask]) -> list[BatchTask]:
        window = []
        for task in tasks:
            window.append(task)
            self._claims[task] = []
            if task.is_last_in_step and task.step.ends_window:
                break
        if not window:
            return window
        with self._stats.counting_cpu(), self._stats.stage("schedule"):
            owners = np.repeat(np.arange(len(window)), [len(task.visits) for task in window]).tolist()
            by_visit = self._reader.find_extents(Visits.join([task.visits for task in window]))
            needs = [(owner, each) for owner, own in zip(owners, by_visit, strict=True) for each in own]
            files: dict[str, int] = {}
            rows = [(owner, files.setdefault(file, len(files)), *place) for owner, (file, *place) in needs]
            for served in plan_reads(Uses(*np.array(rows, np.int64).reshape(-1, 4).T), self._most_held):
                own_needs = [needs[use] for use in served.tolist()]
                read = _Read([extent for _, extent in own_needs], self._planned_bytes)
                self._planned_bytes += read.held_bytes
                for owner, extent in own_needs:
                    self._claims[window[owner]].append((read, extent))
                with self._lock:
                    self._waiting.append(read)
        return window

    def _start_reads(self) -> None:
        """In the order of their first use, so that the oldest task always finds room."""
        while self._waiting and not self._is_closed:
            read, moving_bytes = self._waiting[0], sum(each.length for each in self._on_the_way)
            if (
                read.bytes_before > self._asked_bytes + self._most_on_the_way
                or self._held_bytes + read.held_bytes > self._most_held
                or (moving_bytes and moving_bytes + read.length > self._most_on_the_way)
                or len(self._on_the_way) == FETCH_THREADS
            ):
                return
            self._held_bytes += read.held_bytes
            self._on_the_way.add(self._waiting.popleft())
            self._threads.submit(self._fetch, read)

    def _fetch(self, read: _Read) -> None:
        if read.result.set_running_or_notify_cancel():
            try:
                with self._stats.counting_cpu():
                    read.result.set_result(_read_extents(read))
            except BaseException as error:
                read.result.set_exception(error)
        with self._lock:
            self._on_the_way.remove(read)
            self._start_reads()


def _read_extents(read: _Read) -> dict[Extent, bytes]:
    """Nothing from a file that is gone or cut short. The reader then finds that out for each sample."""
    try:
        data = storage.read_range(read.location, read.start, read.length)
    except OSError:
        return {}
    starts = {extent: extent.offset - read.start for extent in read.uses_left}
    return {
        extent: data[start : start + extent.size_bytes]
        for extent, start in starts.items()
        if start + extent.size_bytes <= len(data)
    }
