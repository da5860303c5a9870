"""What a sweep keeps on disk.

sweep.json                 the runs of the latest grid, in order
summary.csv, summary.svg
runs/<key>/                recipe.yaml, log.txt, train/metrics.jsonl, and last of all exit.json
"""

import contextlib
import dataclasses
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import filelock

from reelfeed import storage
from reelfeed.errors import ReelfeedError, SettingsError, require_known_version
from reelfeed.tools.sweep.grid import Run, SweepSettings

_VERSION = 1


@dataclasses.dataclass(frozen=True)
class Exit:
    """How a run's process ended, and where."""

    code: int
    started: str
    elapsed_seconds: float
    environment: dict[str, str]


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.recipe = path / "recipe.yaml"
        self.log = path / "log.txt"
        self.output = path / "train"
        self.metrics = self.output / "metrics.jsonl"
        self._exit = path / "exit.json"

    def read_exit(self) -> Exit | None:
        """None unless the run has ended by itself."""
        return Exit(**_read(self._exit)["exit"]) if self._exit.exists() else None

    def write_exit(self, ended: Exit) -> None:
        _write(self._exit, {"exit": dataclasses.asdict(ended)})


class SweepFolder:
    def __init__(self, location: str) -> None:
        if storage.is_remote(location):
            raise SettingsError(
                f"A sweep writes to a local folder, not to {location}. Choose another output."
            )
        self.path = Path(location).expanduser().absolute()
        self.csv = self.path / "summary.csv"
        self.chart = self.path / "summary.svg"
        self.cache = self.path / "cache"
        self._grid = self.path / "sweep.json"

    def of(self, run: Run) -> RunFolder:
        return RunFolder(self.path / "runs" / run.key)

    def read_grid(self) -> tuple[list[Run], SweepSettings]:
        if not self._grid.exists():
            raise SettingsError(
                f"{self.path} holds no sweep. Name a recipe to run, or the output of a sweep."
            )
        stored = _read(self._grid)
        runs = [Run(number, settings) for number, settings in enumerate(stored["runs"], 1)]
        return runs, SweepSettings(**stored["settings"])

    def write_grid(self, runs: Sequence[Run], settings: SweepSettings) -> None:
        _write(self._grid, {"settings": dataclasses.asdict(settings), "runs": [run.settings for run in runs]})

    @contextlib.contextmanager
    def claim(self) -> Iterator[None]:
        """Two sweeps at once would spoil each other's timings, as well as these files."""
        if self._grid.exists():
            _read(self._grid)  # Refuses a newer release's folder.
        elif self.csv.exists() or self.chart.exists():
            raise SettingsError(f"{self.path} has a summary that is not a sweep's. Choose another output.")
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            held = filelock.FileLock(self.path / "sweep.lock").acquire(blocking=False)
        except filelock.Timeout:
            raise ReelfeedError(f"Another sweep is running in {self.path}. Wait for it to end.") from None
        with held:
            yield


def _read(path: Path) -> dict[str, Any]:
    try:
        stored: dict[str, Any] = json.loads(path.read_bytes())
        require_known_version(str(path), stored["version"], _VERSION)
    except (ValueError, KeyError, TypeError) as error:
        raise ReelfeedError(f"{path} is damaged ({error}). Delete it, and run the sweep again.") from error
    return stored


def _write(path: Path, content: dict[str, Any]) -> None:
    storage.write_bytes(str(path), [json.dumps({"version": _VERSION, **content}, indent=1).encode()])
