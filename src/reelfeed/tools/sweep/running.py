"""Starts the runs that are due, one after another."""

import contextlib
import datetime
import os
import platform
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from importlib import metadata
from pathlib import Path

import yaml

import reelfeed
from reelfeed import storage
from reelfeed.cache import is_cache
from reelfeed.tools.sweep.chart import draw_chart
from reelfeed.tools.sweep.folder import Exit, SweepFolder
from reelfeed.tools.sweep.grid import Run, SweepSettings, describe, varying_names
from reelfeed.tools.sweep.outcomes import judge
from reelfeed.tools.sweep.summary import Summary, read_outcomes, summarise
from reelfeed.training.shapes import SYNTHETIC_PREFIX

_SECONDS_TO_STOP = 60  # torchrun kills its own workers after 30


def run_sweep(
    folder: SweepFolder, runs: Sequence[Run], settings: SweepSettings, report: Callable[[str], None]
) -> Summary:
    """The summary on disk is kept current, so that a sweep which is cut short still has one."""
    names = varying_names(runs) or ["model"]
    with folder.claim():
        folder.write_grid(runs, settings)
        judged = read_outcomes(folder, runs, settings)
        summary = write_summary(folder, summarise(judged, settings))
        for index, run in enumerate(runs):
            if summary.outcomes[index].is_due:
                report(f"Run {run.number} of {len(runs)}: {describe(run, names)}")
                report(f"  {folder.of(run).log}")
                _execute(folder, run)
                judged[index] = outcome = judge(run, folder.of(run), settings.warmup_steps)
                report(f"  {outcome.status}{': ' if outcome.reason else ''}{outcome.reason}")
                summary = write_summary(folder, summarise(judged, settings))
    return summary


def write_summary(folder: SweepFolder, summary: Summary) -> Summary:
    storage.write_bytes(str(folder.csv), [summary.to_csv()])
    storage.write_bytes(str(folder.chart), [draw_chart(summary)])
    return summary


def train_command(recipe: Path, num_processes: int) -> list[str]:
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    launcher = [*launcher, f"--nproc-per-node={num_processes}"] if num_processes > 1 else []
    return [sys.executable, *launcher, "-m", "reelfeed", "train", "--config", str(recipe)]


def _execute(sweep: SweepFolder, run: Run) -> None:
    folder = sweep.of(run)
    if folder.path.exists():  # From a checkpoint the trainer would resume, and skip the steps to be timed.
        shutil.rmtree(folder.path)
    folder.path.mkdir(parents=True)
    recipe = run.recipe | {"output": str(folder.output)}
    data = run.value("data")
    if not (
        data.startswith(SYNTHETIC_PREFIX) or run.value("from_pixels") or is_cache(storage.absolute(data))
    ):
        recipe.setdefault("cache", str(sweep.cache))  # Shared, so that each clip is encoded once.
    folder.recipe.write_text(yaml.safe_dump(recipe, sort_keys=False), "utf-8")

    environment = describe_environment(run.value("device"))
    started, start_seconds = datetime.datetime.now().astimezone(), time.monotonic()
    with folder.log.open("wb") as log, _sigterm_as_interrupt():
        process = subprocess.Popen(
            train_command(folder.recipe, run.value("processes")),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=os.environ | {"PYTHONIOENCODING": "utf-8"},
        )
        try:
            exit_code = process.wait()
        finally:
            _stop(process)
    elapsed_seconds = time.monotonic() - start_seconds
    folder.write_exit(Exit(exit_code, started.isoformat(timespec="seconds"), elapsed_seconds, environment))


@contextlib.contextmanager
def _sigterm_as_interrupt() -> Iterator[None]:
    """Otherwise a sweep that is told to stop would leave its run behind, holding the GPUs."""
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


def _stop(process: subprocess.Popen[bytes]) -> None:
    process.terminate()
    try:
        process.wait(_SECONDS_TO_STOP)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


def describe_environment(device_name: str | None) -> dict[str, str]:
    import torch

    accelerator = torch.accelerator.current_accelerator(check_available=True)
    hardware = f"{os.cpu_count()} {platform.machine()} cores"
    if accelerator and device_name != "cpu":
        # Reading a name takes none of the device's memory.
        name = torch.cuda.get_device_name(0) if accelerator.type == "cuda" else accelerator.type
        hardware = f"{torch.accelerator.device_count()} x {name}, {hardware}"
    return {
        "hardware": hardware,
        "system": platform.system(),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "diffusers": metadata.version("diffusers"),
        "reelfeed": reelfeed.__version__,
        "commit": _commit(),
    }


def _commit() -> str:
    """Of reelfeed's own checkout. An installed release has none, and its version says it all."""
    checkout = Path(reelfeed.__file__).parents[2]
    if not (checkout / ".git").exists():
        return ""
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--untracked-files=no"]
    try:
        lines = subprocess.run(command, cwd=checkout, capture_output=True, check=True).stdout.splitlines()
    except (OSError, subprocess.CalledProcessError):  # No git, or a checkout that another user owns.
        return "unknown"
    is_changed = any(not line.startswith(b"#") for line in lines)
    return lines[0].split()[-1][:12].decode() + "-dirty" * is_changed
