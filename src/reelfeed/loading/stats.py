"""Where a loader's time goes."""

import json
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from reelfeed.errors import StorageError

_COUNTS = ("batches", "samples", "fillers", "repeats", "failures", "dropped", "bytes_read")
_TIMES = ("elapsed_seconds", "wait_seconds", "cpu_seconds")
_LOG_INTERVAL_SECONDS = 5


class Stats:
    """Totals since the loader was made. Any thread may add to them."""

    def __init__(self, log_path: Path | None = None) -> None:
        self._lock = threading.Lock()
        self._totals: dict[str, float] = dict.fromkeys(_COUNTS, 0) | dict.fromkeys(_TIMES, 0.0)
        self._stage_seconds: dict[str, float] = defaultdict(float)
        self._log_path, self._logged_at = log_path, -float("inf")

    def add(self, **amounts: float) -> None:
        """Adds to totals such as `bytes_read`, or the `cpu_seconds` of a worker process."""
        with self._lock:
            for name, amount in amounts.items():
                self._totals[name] += amount

    def add_stage(self, name: str, seconds: float) -> None:
        with self._lock:
            self._stage_seconds[name] += seconds

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        """Adds the block's wall time to a stage."""
        start = time.perf_counter()
        yield
        self.add_stage(name, time.perf_counter() - start)

    @contextmanager
    def counting_cpu(self) -> Iterator[None]:
        """Adds the CPU time that this thread spends in the block."""
        start = time.thread_time()
        yield
        self.add(cpu_seconds=time.thread_time() - start)

    def snapshot(self) -> dict[str, Any]:
        with self._lock:
            return {**self._totals, "stage_seconds": dict(self._stage_seconds)}

    def log(self, *, only_if_due: bool = False) -> None:
        """Appends the totals to the log, if there is one, as a line of JSON."""
        now = time.monotonic()
        if self._log_path is None or (only_if_due and now - self._logged_at < _LOG_INTERVAL_SECONDS):
            return
        self._logged_at = now
        try:
            self._log_path.parent.mkdir(parents=True, exist_ok=True)
            with self._log_path.open("a", encoding="utf-8") as file:
                file.write(json.dumps({"time": time.time(), **self.snapshot()}) + "\n")
        except OSError as error:
            raise StorageError(
                f"Cannot write {self._log_path}: {error.strerror}. Give another `stats_dir`, or none."
            ) from error
