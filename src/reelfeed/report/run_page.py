"""The page of a training run. It lies in the run's folder, and shows the samples from their own files."""

import math
import urllib.parse
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from reelfeed import storage
from reelfeed.report.templates import load_templates, style_and_script

_MOST_POINTS = 200
_MOST_STEPS_SHOWN = 60


class Measurement(NamedTuple):
    """A loss on fixed noise. A baseline is the first with its samples, noise and objective."""

    step: int
    loss: float
    is_held_out: bool
    is_baseline: bool


class Preview(NamedTuple):
    step: int
    number: int
    prompt: str
    file: str


class SavedStep(NamedTuple):
    step: int
    paths: list[Path]  # within the run's folder
    can_resume: bool


class Outlier(NamedTuple):
    path: str
    start_seconds: float | None
    caption: str
    ratio: float  # to the usual loss at the same noise levels
    num_steps: int


def write_run_page(
    path: Path,
    *,
    model_name: str,
    status: str,
    is_running: bool,
    steps: NDArray[np.int64],
    losses: NDArray[np.float64],
    curves: Sequence[Sequence[Measurement]],
    best: Measurement | None,
    saved: Sequence[SavedStep],
    previews: Sequence[Preview],
    outliers: Sequence[Outlier],
    branches: Sequence[str],
) -> None:
    last_step = int(steps.max(initial=1))
    steps_per_point = max(1, math.ceil(len(steps) / _MOST_POINTS))
    starts = np.arange(0, len(steps), steps_per_point)
    counts = np.diff(starts, append=len(steps))
    means = zip(*(np.add.reduceat(column, starts) / counts for column in (steps, losses)), strict=True)

    sampled = sorted({each.step for each in previews})
    stride = max(1, math.ceil(len(sampled) / _MOST_STEPS_SHOWN))
    shown = {*sampled[::stride], *sampled[-1:], best.step if best else None}
    rows: dict[tuple[int, str], dict[int, str]] = {}
    for each in previews:
        rows.setdefault((each.number, each.prompt), {})[each.step] = each.file

    templates = load_templates()
    templates.filters |= {"link": lambda path: urllib.parse.quote(bytes(Path(path))), "file_link": _file_link}
    page = templates.get_template("run.html").render(
        name=path.parent.name,
        model_name=model_name,
        status=status,
        is_running=is_running,
        training=_chart([list(means)], last_step),
        steps_per_point=steps_per_point,
        fixed=_chart([[(each.step, each.loss) for each in curve] for curve in curves], last_step),
        curves=curves,
        measured={each.step: each.loss for curve in curves[-1:] for each in curve},
        best=best,
        saved=saved,
        columns=[step for step in sampled if step in shown],
        num_sampled=len(sampled),
        rows=sorted(rows.items(), key=lambda row: row[0][0]),
        outliers=outliers,
        branches=branches,
        **style_and_script(["page.css", "run.css"], "run.js"),
    )
    storage.write_bytes(str(path), [page.encode()])


def _chart(lines: Sequence[Sequence[tuple[Any, Any]]], last_step: int) -> dict[str, Any] | None:
    """Places lines of (step, loss), and the marks on both axes, in percent from the top left."""
    if not (values := [loss for line in lines for _, loss in line]):
        return None
    margin = 0.08 * (max(values) - min(values) or abs(values[0]) or 1)
    low, high = min(values) - margin, max(values) + margin

    def down(loss: float) -> float:
        return round(float(100 * (high - loss) / (high - low)), 2)

    def across(step: float) -> float:
        return round(100 * step / last_step, 2)

    return {
        "lines": [[(across(step), down(loss), step, loss) for step, loss in line] for line in lines],
        "steps": [(across(step), f"{step:,.0f}") for step in _round_numbers(0, last_step) if step % 1 == 0],
        "losses": [(down(loss), f"{loss:.6g}") for loss in _round_numbers(low, high)],
    }


def _round_numbers(low: float, high: float) -> list[float]:
    """From two to six of them, evenly spaced."""
    power = 10.0 ** math.floor(math.log10((high - low) / 5))
    gap = next(power * factor for factor in (1, 2, 5, 10, 20) if (high - low) / (power * factor) <= 5)
    return [number * gap for number in range(math.ceil(low / gap), math.floor(high / gap) + 1)]


def _file_link(path: str) -> str:
    """Empty for what a browser cannot open from the disk, such as a member of a tar."""
    try:
        return Path(path).as_uri() if Path(path).is_file() else ""
    except (OSError, ValueError):
        return ""
