"""Where each step's metrics go: metrics.jsonl, the terminal, TensorBoard and W&B."""

import contextlib
import json
import logging
import os
import secrets
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import xxhash
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TextColumn

from reelfeed import storage
from reelfeed.errors import import_extra
from reelfeed.training.settings import OutputSettings

Row = Mapping[str, Any]
Sink = Callable[[Row], None]

_SHOWN = {
    "loss": "loss {:.4f}",
    "learning_rate": "lr {:.2e}",
    "wall_seconds": "{:.3f} s",
    "device_seconds": "device {:.3f} s",
    "data_wait_seconds": "data wait {:.3f} s",
    "samples_per_second": "{:.2f} samples/s",
    "tokens_per_second": "{:,.0f} tokens/s",
    "tflops_per_second": "{:.3g} TFLOP/s",
    "mfu": "MFU {:.1%}",
    "peak_memory_gb": "peak {:.1f} GB",
    "holdout_loss": "held-out loss {:.4f}",
    "fixed_noise_loss": "loss on fixed noise {:.4f}",
}
_SHOWN_IN_BAR = ("loss", "samples_per_second", "mfu")
METRICS_FILE = "metrics.jsonl"
WANDB_FILE = "wandb-run.json"

_log = logging.getLogger(__name__)


class MetricsLog:
    """Takes the rows after `steps_done`. Later rows of an earlier attempt are dropped."""

    def __init__(
        self,
        output: Path,
        settings: OutputSettings,
        steps_done: int,
        num_steps: int,
        world_size: int,
        config: Row,
    ) -> None:
        with contextlib.ExitStack() as stack:
            path = output / METRICS_FILE
            if (num_lost := steps_done - _drop_lines_after(path, steps_done)) > 0:
                _log.warning("Warning: %s has lost %d of its %d steps.", path, num_lost, steps_done)
            self._file = stack.enter_context(path.open("ab"))
            self._sinks: list[Sink] = []
            if "tensorboard" in settings.trackers:
                self._sinks.append(stack.enter_context(_tensorboard(output, steps_done)))
            if "wandb" in settings.trackers:
                self._sinks.append(stack.enter_context(_wandb(output, steps_done, config)))
            if settings.log_format == "amd":
                self._sinks.append(lambda row: print(amd_line(row, world_size), file=sys.stderr, flush=True))
            elif settings.log_format == "auto" and Console(stderr=True).is_terminal:
                self._sinks.append(stack.enter_context(_progress_bar(steps_done, num_steps)))
            elif settings.log_format != "none":
                self._sinks.append(lambda row: print(plain_line(row, num_steps), file=sys.stderr, flush=True))
            self.close = stack.pop_all().close

    def write(self, row: Row) -> None:
        self._file.write(json.dumps(row).encode() + b"\n")
        self._file.flush()
        for sink in self._sinks:
            sink(row)

    def sync(self) -> None:
        """Before a checkpoint, so that none is ever ahead of the file."""
        os.fsync(self._file.fileno())


def plain_line(row: Row, num_steps: int) -> str:
    peak_bytes = row["peak_memory_bytes"]
    shown = _show({**row, "peak_memory_gb": peak_bytes and peak_bytes / 1e9})
    return f"step {row['step']}/{num_steps}  {shown}"


def amd_line(row: Row, world_size: int) -> str:
    """As AMDiffusionBenchmark prints a step. Its rates are for one GPU, over device time alone."""
    device_seconds = row["device_seconds"]
    values = {
        "step_time_total": row["wall_seconds"],
        "step_loss": row["loss"],
        "lr": row["learning_rate"],
        "step_time_gpu": device_seconds,
        "fps_gpu": row["samples"] / world_size / device_seconds,
        "tflops/s": (row["tflops_per_second"] or 0) * row["wall_seconds"] / device_seconds,
        "train_loss": row["loss"],
    }
    pairs = (f"'{key}': {value:.{10 if key == 'lr' else 6}f}" for key, value in values.items())
    return f"INFO - Step {row['step']} - {{{', '.join(pairs)}}}"


def _show(row: Row) -> str:
    return "  ".join(text.format(row[key]) for key, text in _SHOWN.items() if row.get(key) is not None)


def read_rows(path: Path) -> Iterator[tuple[bytes, Row]]:
    """Each line with its row, but for those that are damaged, or were cut off by a crash."""
    for line in path.read_bytes().splitlines() if path.exists() else ():
        try:
            row = json.loads(line)
            is_sound = isinstance(row["step"], int) and 0 <= row["step"] < 2**63
        except (ValueError, KeyError, TypeError):
            continue
        if is_sound:
            yield line + b"\n", row


def _drop_lines_after(path: Path, last_step: int) -> int:
    """Damaged lines go too. Returns how many are left."""
    kept = [line for line, row in read_rows(path) if row["step"] <= last_step]
    if path.exists() and b"".join(kept) != path.read_bytes():
        storage.write_bytes(str(path), kept)
    return len(kept)


def _scalars(row: Row) -> dict[str, float]:
    return {key: value for key, value in row.items() if key != "step" and isinstance(value, int | float)}


@contextlib.contextmanager
def _progress_bar(steps_done: int, num_steps: int) -> Iterator[Sink]:
    columns = (*Progress.get_default_columns(), MofNCompleteColumn(), TextColumn("{task.fields[figures]}"))
    with Progress(*columns, console=Console(stderr=True)) as bar:
        task = bar.add_task("Training", total=num_steps, completed=steps_done, figures="")

        def advance(row: Row) -> None:
            bar.update(task, completed=row["step"], figures=_show({key: row[key] for key in _SHOWN_IN_BAR}))
            if measured := _show({key: row[key] for key in row if key.endswith("_loss")}):
                bar.console.print(f"step {row['step']}  {measured}", highlight=False)

        yield advance


@contextlib.contextmanager
def _tensorboard(output: Path, steps_done: int) -> Iterator[Sink]:
    tensorboard = import_extra("torch.utils.tensorboard", "The tensorboard tracker")
    with tensorboard.SummaryWriter(str(output / "tensorboard"), purge_step=steps_done + 1) as writer:

        def write(row: Row) -> None:
            for key, value in _scalars(row).items():
                writer.add_scalar(key, value, row["step"])

        yield write


@contextlib.contextmanager
def _wandb(output: Path, steps_done: int, config: Row) -> Iterator[Sink]:
    wandb = import_extra("wandb", "The wandb tracker")
    run_id = os.environ.get("WANDB_RUN_ID") or _wandb_id(output, steps_done)
    storage.write_bytes(str(output / WANDB_FILE), [json.dumps({"version": 1, "id": run_id}).encode()])
    with wandb.init(dir=output, name=output.name, id=run_id, resume="allow", config=dict(config)) as run:
        yield lambda row: run.log(_scalars(row), step=row["step"])


def _wandb_id(output: Path, steps_done: int) -> str:
    """W&B drops the steps that a run has seen, so only a run that resumes may keep its id."""
    path = output / WANDB_FILE
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        if steps_done:
            return str(json.loads(path.read_bytes())["id"])
    if steps_done and not path.exists() and (output / "wandb").is_dir():  # It began in an earlier release.
        return xxhash.xxh3_64_hexdigest(os.fsencode(output))
    return secrets.token_hex(8)
