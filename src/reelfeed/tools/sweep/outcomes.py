"""What became of one run, judged from the files that it left."""

import dataclasses
import json
import math
import re
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from reelfeed.tools.sweep.folder import Exit, RunFolder
from reelfeed.tools.sweep.grid import Run

Status = Literal["success", "oom", "oom-skipped", "nan", "empty", "error", "not-run"]
Step = dict[str, Any]

_TAIL_STEPS = 10
_REASON_LENGTH = 300
# reelfeed's own last words, or the last line of a traceback; torchrun puts the rank before either.
_COMPLAINT = re.compile(
    r"^(?:\[rank\d+\]: ?)?(?:reelfeed: |(?=[\w.]*(?:Error|Exception)\b))(.+)$", re.MULTILINE
)
_CAUSES: dict[Status, re.Pattern[str]] = {
    "oom": re.compile("out of memory|can(?:'t|not) allocate memory|MemoryError|ALLOC_FAILED", re.IGNORECASE),
    "nan": re.compile("not finite"),
}


@dataclasses.dataclass(frozen=True)
class Outcome:
    run: Run
    status: Status
    reason: str = ""
    ended: Exit | None = None
    figures: dict[str, float | None] = dataclasses.field(default_factory=dict)  # only of a success

    @property
    def is_failure(self) -> bool:
        return self.status in ("nan", "empty", "error")

    @property
    def is_due(self) -> bool:
        """Whether running the sweep starts this run."""
        return self.is_failure or self.status == "not-run"


def judge(run: Run, folder: RunFolder, warmup_steps: int) -> Outcome:
    """A success has to be shown: a clean exit, every step, finite losses, and something to measure."""
    ended = folder.read_exit()
    if ended is None:
        return Outcome(run, "not-run")
    if ended.code:
        return Outcome(run, *_diagnose(folder.log, ended.code), ended)

    steps = _read_steps(folder.metrics)
    for step in steps:
        if step["loss"] is None or not math.isfinite(step["loss"]):
            return Outcome(run, "nan", f"The loss of step {step['step']} is {step['loss']}.", ended)
    if not any(step["samples"] for step in steps[warmup_steps:]):
        reason = f"Of {len(steps)} steps, none trained on a sample after the {warmup_steps} of the warm-up."
        return Outcome(run, "empty", reason, ended)
    wanted = run.value("steps") or len(steps)
    if [step["step"] for step in steps] != list(range(1, wanted + 1)):
        return Outcome(run, "error", f"Its metrics do not hold each of the steps 1 to {wanted} once.", ended)
    return Outcome(run, "success", "", ended, measure(steps, warmup_steps, run.value("processes")))


def measure(steps: Sequence[Step], warmup_steps: int, num_devices: int) -> dict[str, float | None]:
    """Rates are totals over total time. A mean of each step's rate would overstate them."""
    measured = steps[warmup_steps:]

    def column(name: str) -> list[float]:
        return [step[name] for step in measured]

    wall_seconds, num_samples = sum(column("wall_seconds")), sum(column("samples"))

    def over_time(name: str) -> float | None:
        return None if None in column(name) else statistics.fmean(column(name), column("wall_seconds"))

    # The first steps need memory as much as the others do.
    peak_bytes = max(step["peak_memory_bytes"] or 0 for step in steps)
    figures = {
        "measured_steps": len(measured),
        "samples_per_second": num_samples / wall_seconds,
        "samples_per_second_per_device": num_samples / wall_seconds / num_devices,
        "samples_per_device_second": num_samples / sum(column("device_seconds")) / num_devices,
        "tokens_per_second": sum(column("tokens")) / wall_seconds,
        "tflops_per_second": over_time("tflops_per_second"),
        "mfu": over_time("mfu"),
        "data_wait_share": sum(column("data_wait_seconds")) / wall_seconds,
        "peak_memory_gb": peak_bytes / 1e9 or None,
    }
    series = {name: column(name) for name in ("wall_seconds", "device_seconds", "loss")}
    for name, values in (series | {"loss_tail": column("loss")[-_TAIL_STEPS:]}).items():
        figures |= {f"{name}_mean": statistics.fmean(values), f"{name}_std": statistics.pstdev(values)}
    return figures


def _diagnose(log: Path, exit_code: int) -> tuple[Status, str]:
    # The log is what a process wrote, and a crash can leave any bytes in it.
    complaints = _COMPLAINT.findall(log.read_text("utf-8", errors="replace") if log.exists() else "")
    # When one rank fails the others follow, in any order, with errors of their own.
    for status, cause in _CAUSES.items():
        if found := next(filter(cause.search, complaints), None):
            return status, found[:_REASON_LENGTH]
    ending = f"Killed by signal {-exit_code}." if exit_code < 0 else f"Ended with exit status {exit_code}."
    return "error", next(iter(complaints), ending)[:_REASON_LENGTH]


def _read_steps(metrics: Path) -> list[Step]:
    steps = []
    for line in metrics.read_bytes().splitlines() if metrics.exists() else []:
        try:
            steps.append(json.loads(line))
        except ValueError:  # The steps from here on count as missing.
            break
    return steps
