"""Processes in which a decoder may hang or crash at the cost of one file."""

import contextlib
import io
import itertools
import json
import math
import os
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NoReturn, Self, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from reelfeed import errors, storage
from reelfeed.errors import MediaError, ReelfeedError
from reelfeed.workers.child import READY, load_decoders

Outputs = Sequence[NDArray[np.uint8]]

_PIPE_BYTES = 1 << 20
_START_SECONDS = 300
_HUNG, _KILLED = "hung", -9  # In place of an exit status, and the status after SIGKILL.


class SupervisedPool:
    """Runs calls in child processes, which start when they are first needed.

    The children are fresh interpreters that never import the user's script, so it needs no
    `if __name__ == "__main__"` guard.
    """

    def __init__(self, num_processes: int, time_limit_seconds: float, threads_per_process: int = 1) -> None:
        self.capacity = num_processes * threads_per_process
        self._num_processes = num_processes
        self._threads_per_process = threads_per_process
        self._time_limit_seconds = time_limit_seconds
        self._free = threading.Semaphore(self.capacity)
        self._lock = threading.Lock()
        self._loads: dict[_Child, int] = {}
        self._is_closed = False

    def call(
        self,
        function: Callable[..., Any],
        location: str,
        *arguments: Any,
        data: bytes | None = None,
        outputs: Outputs = (),
        extra_seconds: float = 0,
        on_progress: Callable[[int], object] | None = None,
    ) -> Any:
        """Runs the module-level `function(location, *arguments)` and waits for it. Thread-safe.

        Arguments and result travel as JSON. With `outputs`, C-contiguous arrays, the function also
        gets `outputs=`, arrays of the same shapes, and what it writes there arrives in the caller's.
        With `data`, it gets those bytes as `data=`. With `child.report_progress`, it may take any time,
        and another thread tells `on_progress` now and then how many steps it has made.
        A decoder's error, hang or crash is a `MediaError`. Any other fault is another `ReelfeedError`.
        """
        request = _request(function, [location, *arguments], outputs)
        request |= {"data": data, "on_progress": on_progress}
        limit_seconds = min(self._time_limit_seconds + extra_seconds, threading.TIMEOUT_MAX)
        with self._free:
            reply = self._ask(request, outputs, limit_seconds, self._threads_per_process)
            # Another thread's file, a signal or a passing outage may be the cause: only a repeat counts.
            may_pass = reply.get("died") != _HUNG or self._threads_per_process > 1
            if "died" in reply and (_await_store(location) or may_pass):
                reply = self._ask(request, outputs, limit_seconds, 1)
            if "died" in reply:
                self._raise_death(location, function.__module__, reply["died"], limit_seconds)
        if "error" in reply:
            raise getattr(errors, reply["error"], ReelfeedError)(*reply["arguments"])
        return reply["result"]

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            children, self._loads = self._loads, {}
        for child in children:
            child.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _raise_death(self, location: str, module: str, status: int | str, limit_seconds: float) -> NoReturn:
        if status == _KILLED:
            raise ReelfeedError(
                f"The system killed the process that was reading {location}, as it does when the machine is "
                "out of memory. Free some, or use fewer workers."
            )
        if "died" in self._ask(_request(load_decoders, [location, module]), (), _START_SECONDS, 1):
            raise _cannot_start("it dies while it loads the decoders")
        _await_store(location)
        raise MediaError(
            location,
            f"The decoder did not finish within {limit_seconds:.0f} s. Re-encode the file, or raise "
            "`time_limit_seconds`."
            if status == _HUNG
            else f"The decoder crashed (exit status {status}). Re-encode the file.",
        )

    def _ask(self, request: dict[str, Any], outputs: Outputs, limit_seconds: float, num_threads: int) -> Any:
        child = self._take_child(num_threads)
        reply = child.ask(request, outputs, limit_seconds)
        with self._lock:
            self._require_open()
            self._loads[child] -= 1
            is_spent = not child.is_alive or num_threads != self._threads_per_process
            if is_spent and not self._loads[child]:
                del self._loads[child]
                child.stop()
        if not child.has_started:
            raise _cannot_start("it ended or stood still before it had read any file")
        return reply

    def _take_child(self, num_threads: int) -> "_Child":
        with self._lock:
            self._require_open()
            usable = [
                child
                for child in self._loads
                if child.is_alive and child.num_threads == num_threads == self._threads_per_process
            ]
            child = min(usable, key=self._loads.__getitem__, default=None)
            if child is None or (self._loads[child] and len(usable) < self._num_processes):
                try:
                    child = _Child(num_threads)
                except (OSError, RuntimeError) as error:  # No process, pipe or thread was to be had.
                    raise _cannot_start(str(error)) from error
            self._loads[child] = self._loads.get(child, 0) + 1
            return child

    def _require_open(self) -> None:
        if self._is_closed:
            raise ReelfeedError("The worker processes were stopped.")


def _request(function: Callable[..., Any], arguments: list[Any], outputs: Outputs = ()) -> dict[str, Any]:
    names = {"module": function.__module__, "function": function.__name__}
    return {**names, "arguments": arguments, "shapes": [output.shape for output in outputs]}


def _await_store(location: str) -> bool:
    """Whether the file is remote. If so, this returns once its store answers, or raises a `StorageError`."""
    if is_remote := storage.is_remote(location):
        with contextlib.suppress(OSError), storage.open_file(location) as file:
            file.read(1)
    return is_remote


def _cannot_start(cause: str) -> ReelfeedError:
    return ReelfeedError(
        f"A worker process cannot start: {cause}. No file is at fault. Check the installation, the free "
        "memory, and the limits on processes and open files (ulimit -a)."
    )


class _Child:
    """One process, and the thread that takes in its replies."""

    def __init__(self, num_threads: int) -> None:
        self.num_threads = num_threads
        self.is_alive, self.has_started = True, False
        self._start_is_over = threading.Event()
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", f"from reelfeed.workers.child import serve; serve({num_threads})"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,  # Ctrl-C is the parent's to handle.
            env={
                **os.environ,
                "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
                "OMP_NUM_THREADS": "1",
                "OPENBLAS_NUM_THREADS": "1",
            },
        )
        self._requests = cast(io.BufferedWriter, self._process.stdin)
        self._replies = cast(io.BufferedReader, self._process.stdout)
        _grow_pipe(self._replies.fileno())
        _grow_pipe(self._requests.fileno())
        # A process that hangs stops reading, and a caller that wrote to it would never see its time run out.
        self._sender = ThreadPoolExecutor(1, "reelfeed-requests")
        self._ids = itertools.count()
        self._lock = threading.Lock()
        self._waiting: dict[int, tuple[Future[Any], Outputs, Callable[[int], object] | None]] = {}
        self._progress_times: dict[int, float] = {}
        self._receiver = threading.Thread(target=self._receive, name="reelfeed-replies", daemon=True)
        self._receiver.start()

    def ask(self, request: dict[str, Any], outputs: Outputs, limit_seconds: float) -> Any:
        future: Future[Any] = Future()
        if not self._start_is_over.wait(_START_SECONDS):  # A slow start does not count against the file.
            self.stop()
        with self._lock:
            if not self.is_alive:
                return self._crash()
            request_id = next(self._ids)
            request = dict(request)
            self._waiting[request_id] = future, outputs, request.pop("on_progress", None)
            data = request.get("data")
            line = json.dumps({**request, "id": request_id, "data": None if data is None else len(data)})
            self._sender.submit(self._send, line.encode() + b"\n", data)
        left_seconds = limit_seconds
        while left_seconds > 0:
            with contextlib.suppress(TimeoutError):
                return future.result(left_seconds)
            left_seconds = self._progress_times.get(request_id, -math.inf) - time.monotonic() + limit_seconds
        self.stop()
        return {"died": _HUNG}

    def stop(self) -> None:
        """Once this returns, nothing writes to a caller's arrays any more."""
        self._process.kill()
        self._receiver.join()

    def _send(self, line: bytes, data: bytes | None) -> None:
        with contextlib.suppress(OSError):  # The receiver reports a death.
            self._requests.write(line)
            self._requests.write(data or b"")
            self._requests.flush()

    def _receive(self) -> None:
        # What a library prints while Python starts comes first.
        self.has_started = any(line.endswith(READY) for line in self._replies)
        self._start_is_over.set()
        while (line := self._replies.readline()).endswith(b"\n"):
            reply = json.loads(line)
            if "progress" in reply:
                self._progress_times[reply["id"]] = time.monotonic()
                if on_progress := self._waiting[reply["id"]][2]:
                    on_progress(reply["progress"])
                continue
            future, outputs, _ = self._waiting[reply["id"]]
            if "result" in reply and any(self._replies.readinto(out.data) < out.nbytes for out in outputs):
                break
            del self._waiting[reply["id"]]
            future.set_result(reply)
            self._progress_times.pop(reply["id"], None)
            del future, outputs  # A buffer is free again only when nothing refers to it.
        self._process.wait()
        with self._lock:
            self.is_alive = False
            self._sender.shutdown()
            self._replies.close()
            with contextlib.suppress(OSError):
                self._requests.close()
        for future, *_ in self._waiting.values():
            future.set_result(self._crash())

    def _crash(self) -> dict[str, int]:
        return {"died": self._process.returncode}


def _grow_pipe(descriptor: int) -> None:
    """Fewer, larger transfers cost less CPU. Linux refuses them past a quota, which does no harm."""
    if sys.platform == "linux":
        import fcntl

        with contextlib.suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)


Item = TypeVar("Item")
Result = TypeVar("Result")


def usable_cores() -> int:
    """This process's share of the cores, which the ranks of one machine divide."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def map_ahead(
    function: Callable[[Item], Result], items: Iterable[Item], num_threads: int, num_ahead: int
) -> Generator[Result, None, None]:
    """Yields `function(item)` in order, while threads work on up to `num_ahead` later items."""
    executor = ThreadPoolExecutor(num_threads, thread_name_prefix="reelfeed")
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(executor.submit(function, item))
            if len(pending) > num_ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        # Waiting here would hold up Ctrl-C; a running call ends when its pool is closed.
        executor.shutdown(wait=not pending, cancel_futures=True)
