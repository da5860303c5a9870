"""The buffer of `shuffle="shards"`.

The schedule alone decides the order. This buffer only looks ahead in it, fetches whole runs, and holds each
sample's bytes until its batch is read. So it has no state to save, and its size changes no batch.
"""

import collections
import contextlib
import threading
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Executor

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
_AHEAD_SHARE = 1 / 8  # of the buffer: the most that is on its way at once, or fetched before it is asked for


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
        self.held_bytes = sum(extent.size_bytes for extent in self.uses_left)
        self.bytes_before = bytes_before
        self.arrived: dict[Extent, bytes] = {}
        self.is_over = False


class ShuffleBuffer:
    def __init__(self, reader: Reader, limit_bytes: int, threads: Executor, stats: Stats) -> None:
        self._reader, self._limit_bytes, self._threads, self._stats = reader, limit_bytes, threads, stats
        self._changed = threading.Condition()
        self._waiting: collections.deque[_Read] = collections.deque()
        self._claims: dict[BatchTask, list[tuple[_Read, Extent]]] = {}
        self._held_bytes = self._moving_bytes = self._planned_bytes = self._asked_bytes = 0
        self._error: BaseException | None = None  # Once it is set, nothing more arrives.

    def look_ahead(self, tasks: Iterable[BatchTask]) -> Iterator[BatchTask]:
        """The same tasks. Their bytes are fetched from a little before each is taken."""
        tasks = iter(tasks)
        window = self._plan_window(tasks)
        while window:
            following = None
            for number, task in enumerate(window):
                with self._changed:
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
        claims, found = self._claims.pop(task), {}
        with self._stats.stage("fetch"), self._changed:
            for read, extent in claims:
                while not (extent in read.arrived or read.is_over or self._error):
                    self._changed.wait()
                if extent in read.arrived:
                    found[extent] = read.arrived[extent]
                elif self._error:
                    raise self._error
        try:
            yield found
        finally:
            found.clear()
            with self._changed:
                for read, extent in claims:
                    read.uses_left[extent] -= 1
                    if not read.uses_left[extent]:
                        read.arrived.pop(extent, None)
                        self._held_bytes -= extent.size_bytes
                self._start_reads()

    def close(self) -> None:
        self._stop(CancelledError())

    def _stop(self, error: BaseException) -> None:
        """Wakes all who wait. A task that has failed frees no room, so those after it would wait for ever."""
        with self._changed:
            self._error = self._error or error
            self._changed.notify_all()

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
            for served in plan_reads(Uses(*np.array(rows, np.int64).reshape(-1, 4).T), self._limit_bytes):
                own_needs = [needs[use] for use in served.tolist()]
                read = _Read([extent for _, extent in own_needs], self._planned_bytes)
                self._planned_bytes += read.held_bytes
                for owner, extent in own_needs:
                    self._claims[window[owner]].append((read, extent))
                with self._changed:
                    self._waiting.append(read)
        return window

    def _start_reads(self) -> None:
        """In the order of their first use, so that the oldest task always finds room."""
        while self._waiting and not self._error:
            read = self._waiting[0]
            if (
                read.bytes_before > self._asked_bytes + _AHEAD_SHARE * self._limit_bytes
                or self._moving_bytes > _AHEAD_SHARE * self._limit_bytes
                or self._held_bytes + read.held_bytes > self._limit_bytes
            ):
                return
            self._held_bytes += read.held_bytes
            self._moving_bytes += read.held_bytes
            try:
                self._threads.submit(self._fetch, self._waiting.popleft())
            except RuntimeError as error:  # Python is exiting, and waits for the threads that wait for this.
                self._stop(error)

    def _fetch(self, read: _Read) -> None:
        """What a file no longer has does not arrive. The reader then finds the cause for each sample."""
        extents = list(read.uses_left)
        (location, start, _), end = extents[0], max(offset + size for _, offset, size in extents)
        try:
            with self._stats.counting_cpu(), storage.open_in_order(location, end, start) as file:
                for extent in extents:
                    file.seek(extent.offset)
                    if len(data := file.read(extent.size_bytes)) < extent.size_bytes or self._error:
                        return
                    with self._changed:
                        read.arrived[extent] = data
                        self._changed.notify_all()
        except OSError:
            pass
        except BaseException as error:
            self._stop(error)
        finally:
            with self._changed:
                read.is_over = True
                self._moving_bytes -= read.held_bytes
                self._start_reads()
                self._changed.notify_all()
