"""Worker processes for the user's Python code, which threads cannot run side by side. They serve any reader.

They are those of a torch `DataLoader`, so that code finds what it expects there, such as `get_worker_info`.
A `DataLoader` wants to draw its own indices, so its dataset here is an endless one that works off a queue.
"""

import concurrent.futures
import dataclasses
import itertools
import multiprocessing.util
import queue
import random
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch.utils.data import DataLoader, IterableDataset

from reelfeed.errors import ReelfeedError
from reelfeed.loading import shared_memory
from reelfeed.loading.stats import Stats
from reelfeed.scheduling import derive_seeds
from reelfeed.settings import MOST_WORKERS, Settings, setting

Job = TypeVar("Job")
Result = TypeVar("Result")

_POLL_SECONDS = 0.2
_IDLE_SECONDS = 1.0  # How often an idle worker lets torch check that its parent lives.
_GRACE_SECONDS = 2.0  # For a job to finish, once its worker is told to end.


@dataclasses.dataclass(frozen=True, kw_only=True)
class WorkerSettings(Settings):
    num_workers: int = setting(
        0,
        "Processes that run your Python code, such as an `rf.Dataset`'s `items[i]` and `collate`, as in "
        "torch's DataLoader. They last until `close`. With 0, threads run it.",
        resume="launch",
        minimum=0,
        maximum=MOST_WORKERS,
    )


class WorkerProcesses(Generic[Job, Result]):
    """Runs `function(job)` in `num_workers` processes, each of which takes the next job when it is free.

    A reader calls `start`, `interrupt` and `close` from its own methods of those names, and `map` from
    `read`. `function` must not refer to the reader, or a forgotten loader's workers outlive it until the next
    collection of garbage. Where processes are not forked, `function` is pickled.
    """

    def __init__(self, function: Callable[[Job], Result], num_workers: int) -> None:
        self._function, self._num_workers = function, num_workers
        self._pool: _Pool | None = None
        self._end_pool: Callable[[], object] = lambda: None

    def start(self) -> None:
        """Starts the processes, unless those of an earlier pass are all still there."""
        if self._pool is None or self._pool.find_fault():
            self.close()
            self._pool = _Pool(self._function, self._num_workers)
            # Unlike `weakref.finalize`, this never runs in a forked copy.
            self._end_pool = multiprocessing.util.Finalize(self, self._pool.close, exitpriority=20)
        self._pool.is_taking_jobs = True

    def map(self, jobs: Sequence[Job], stats: Stats) -> list[Result]:
        """Each job's result. Several threads may call this at once."""
        pool, results = self._pool, []
        if pool is None:
            raise concurrent.futures.CancelledError
        for future in [pool.submit(job) for job in jobs]:
            result, cpu_seconds = pool.wait(future)
            stats.add(cpu_seconds=cpu_seconds)
            results.append(result)
        return results

    def interrupt(self) -> None:
        """Gives up all jobs, and takes no more until `start`."""
        if self._pool is not None:
            self._pool.cancel()

    def close(self) -> None:
        self._pool = None
        self._end_pool()


def global_seeds(visit_seeds: ArrayLike) -> list[list[int]]:
    """For each visit, the arguments of `seed_globals`. Equal seeds would give NumPy and torch equal draws."""
    seeds = [derive_seeds(visit_seeds, name) for name in ("python", "numpy", "torch")]
    found: list[list[int]] = np.column_stack(seeds).tolist()
    return found


def seed_globals(python_seed: int, numpy_seed: int, torch_seed: int) -> None:
    """Only for a worker process: threads share these generators with one another and with the user's loop."""
    random.seed(python_seed)
    np.random.seed(numpy_seed % 2**32)
    torch.default_generator.manual_seed(torch_seed)


class _Server(IterableDataset[tuple[int, bytes] | None]):
    """What each worker iterates over."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function = function
        self.jobs: multiprocessing.Queue[tuple[int, Any] | None] = multiprocessing.Queue()
        self.jobs.cancel_join_thread()
        self.first_wanted = multiprocessing.RawValue("q", 0)

    def __iter__(self) -> Iterator[tuple[int, bytes] | None]:
        while True:
            try:
                numbered = self.jobs.get(timeout=_IDLE_SECONDS)
            except queue.Empty:
                yield None
                continue
            if numbered is None:
                return
            if numbered[0] >= self.first_wanted.value:
                yield numbered[0], self._run(numbered[1])

    def _run(self, job: Any) -> bytes:
        start = time.process_time()
        try:
            result = self._function(job)
        except Exception as error:
            failure = error if isinstance(error, ReelfeedError) else _failed("failed", error)
            failure.add_note(traceback.format_exc())
            return shared_memory.pack(failure)
        try:
            return shared_memory.pack((result, time.process_time() - start))
        except Exception as error:
            remedy = " Its results must be picklable and fit in /dev/shm. Otherwise use `num_workers=0`."
            return shared_memory.pack(_failed("could not send what it read", error, remedy))


def _failed(what: str, error: Exception, remedy: str = "") -> ReelfeedError:
    return ReelfeedError(f"A worker process {what}: {error!r}.{remedy}")


def _unchanged(value: Any) -> Any:
    return value


class _Pool:
    """One set of processes, and the thread that receives their results."""

    def __init__(self, function: Callable[[Any], Any], num_workers: int) -> None:
        self.is_taking_jobs, self._is_closed = False, False
        self._server, self._numbers = _Server(function), itertools.count()
        # The garbage collector may end a pass on a thread that holds this lock.
        self._lock = threading.RLock()
        self._futures: dict[int, concurrent.futures.Future[Any]] = {}
        loader = DataLoader(
            self._server,
            batch_size=None,
            num_workers=num_workers,
            collate_fn=_unchanged,
            timeout=_POLL_SECONDS,
            generator=torch.Generator(),  # Or it draws from the user's.
            prefetch_factor=4,
            in_order=False,
        )
        started = concurrent.futures.Future[list[multiprocessing.Process]]()
        self._receiver = threading.Thread(
            target=self._receive, args=(loader, started), name="reelfeed-receiver", daemon=True
        )
        self._receiver.start()
        self._processes = started.result()

    def submit(self, job: Any) -> concurrent.futures.Future[Any]:
        with self._lock:
            if not self.is_taking_jobs:
                raise concurrent.futures.CancelledError
            number = next(self._numbers)
            future = self._futures[number] = concurrent.futures.Future()
            self._server.jobs.put((number, job))
        return future

    def wait(self, future: concurrent.futures.Future[Any]) -> Any:
        while True:
            try:
                return future.result(_POLL_SECONDS)
            except TimeoutError:
                if fault := self.find_fault():
                    raise ReelfeedError(fault) from None

    def find_fault(self) -> str | None:
        """Torch looks for dead workers only while no results come, and the living ones keep sending."""
        for process in self._processes:
            if (code := process.exitcode) is not None:
                how = f"was killed by signal {-code}" if code < 0 else f"exited with the code {code}"
                return (
                    f"Worker process {process.pid} {how}. If memory or /dev/shm ran out, lower `num_workers` "
                    "or `prefetch`. To find a crash in your code, try `num_workers=0`."
                )
        return None if self._receiver.is_alive() else "The worker processes no longer answer."

    def cancel(self) -> None:
        with self._lock:
            self.is_taking_jobs = False
            self._server.first_wanted.value = next(self._numbers)
            futures, self._futures = self._futures, {}
        for future in futures.values():
            future.set_exception(concurrent.futures.CancelledError())

    def close(self) -> None:
        self.cancel()
        self._is_closed = True
        for _ in self._processes:
            self._server.jobs.put(None)
        self._server.jobs.close()
        if threading.current_thread() is not self._receiver:
            self._receiver.join(0 if self.find_fault() else _GRACE_SECONDS)
            for process in self._processes:
                process.terminate()
            self._receiver.join(10 * _POLL_SECONDS)

    def _receive(self, loader: DataLoader[Any], started: concurrent.futures.Future[Any]) -> None:
        # Begun on the main thread, torch would raise a worker's death at any line of the user's loop.
        try:
            results: Any = iter(loader)
        except Exception as error:
            started.set_exception(error)
            return
        started.set_result(results._workers)
        try:
            while True:
                try:
                    numbered = next(results)
                except StopIteration:
                    return
                except RuntimeError as error:
                    if "timed out" in str(error) and not self._is_closed:
                        continue
                    return
                if numbered is not None:
                    self._deliver(*numbered)
        finally:
            results._shutdown_workers()

    def _deliver(self, number: int, message: bytes) -> None:
        try:  # Also if nobody waits for it, because its worker holds the memory until then.
            result = shared_memory.unpack(message)
        except Exception as error:
            remedy = " It may have died, or too many files are open: see ulimit -n."
            result = _failed("sent what could not be received", error, remedy)
        with self._lock:
            future = self._futures.pop(number, None)
        if future is not None:
            (future.set_exception if isinstance(result, Exception) else future.set_result)(result)
