"""What a run has measured and sampled so far, and which of its steps was the best."""

import array
import json
import math
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from reelfeed import storage
from reelfeed.errors import require_known_version
from reelfeed.report.run_page import Measurement, Preview
from reelfeed.training.metrics import METRICS_FILE, read_rows

HISTORY_FILE = "history.jsonl"
"""Holds what metrics.jsonl has no line for: the first loss on fixed noise, and the prompts of samples."""

_VERSION = 1
_SAMPLE_NAME = re.compile(r"step-(\d{9})-(\d+)\.(png|mp4)")


class History:
    """Read from the folder once, and then kept up with `add` and `note`."""

    def __init__(self, output: Path, last_step: float = math.inf) -> None:
        self._output = output
        self.steps, self.losses = array.array("q"), array.array("d")
        self._measurements: list[Measurement] = []
        self._prompts: dict[int, Sequence[str]] = {}
        for _, row in read_rows(output / METRICS_FILE):
            if row["step"] <= last_step:
                self.add(row)
        for _, entry in read_rows(output / HISTORY_FILE):
            if isinstance(version := entry.get("version"), int):
                require_known_version(str(output / HISTORY_FILE), version, _VERSION, is_file=True)
                self._take(entry, is_baseline=True)

    @property
    def step(self) -> int:
        return self.steps[-1] if self.steps else 0

    def add(self, row: Mapping[str, Any]) -> None:
        """A row of the metrics."""
        if _is_number(row.get("loss")):
            self.losses.append(row["loss"])
            self.steps.append(row["step"])
        self._take(row, is_baseline=False)

    def note(self, step: int, **facts: Any) -> None:
        """Stores the `prompts` of a step's samples, or a loss on fixed noise that later ones compare with."""
        entry = {"version": _VERSION, "step": step, **facts}
        with (self._output / HISTORY_FILE).open("ab") as file:
            file.write(json.dumps(entry).encode() + b"\n")
        self._take(entry, is_baseline=True)

    def curves(self) -> list[list[Measurement]]:
        """The loss on fixed noise. Another curve begins where its samples, noise or objective changed."""
        curves: list[list[Measurement]] = []
        latest = {(each.step, each.is_baseline): each for each in list(self._measurements)}
        for _, each in sorted(latest.items()):
            if not curves or each.is_baseline or each.is_held_out != curves[-1][-1].is_held_out:
                curves.append([])
            curves[-1].append(each)
        return curves

    def best(self, saved_steps: Collection[int]) -> Measurement | None:
        """The lowest held-out loss of the last curve, among the steps that have a LoRA, if any has."""
        candidates = (
            each
            for curve in self.curves()[-1:]
            for each in curve
            if each.is_held_out and each.step and (each.step in saved_steps or not saved_steps)
        )
        return min(candidates, key=lambda each: each.loss, default=None)

    def previews(self) -> list[Preview]:
        found = []
        for path in self._output.glob("samples/*"):
            if (match := _SAMPLE_NAME.fullmatch(path.name)) and (step := int(match[1])) <= self.step:
                number, prompts = int(match[2]), self._prompts.get(step)
                if prompts is None or number < len(prompts):  # Earlier releases stored no prompts.
                    prompt = prompts[number] if prompts else f"Prompt {number + 1}"
                    found.append(Preview(step, number, prompt, f"samples/{path.name}"))
        return sorted(found)

    def _take(self, row: Mapping[str, Any], is_baseline: bool) -> None:
        for key in ("holdout_loss", "fixed_noise_loss"):
            if _is_number(row.get(key)):
                self._measurements.append(
                    Measurement(row["step"], row[key], key == "holdout_loss", is_baseline)
                )
        if isinstance(row.get("prompts"), list):
            self._prompts[row["step"]] = list(map(str, row["prompts"]))


def rewind_history(output: Path, step: int) -> None:
    """Back to a checkpoint. A loss that was noted at its step is that of a later launch, and goes too."""
    if (path := output / HISTORY_FILE).exists():
        rows = read_rows(path)
        kept = [
            line for line, row in rows if row["step"] < step or (row["step"] == step and "prompts" in row)
        ]
        storage.write_bytes(str(path), kept)


def list_branches(output: Path) -> list[Path]:
    """The folders of what the run has set aside, oldest first."""
    folders = (path for path in output.glob("branches/*") if path.name.isdecimal())
    return sorted(folders, key=lambda path: int(path.name))


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)
