"""A parallel map that keeps order and bounds memory."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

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
