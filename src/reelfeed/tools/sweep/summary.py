"""A sweep's outcomes as one table: in full for the CSV, and in brief for people."""

import collections
import csv
import dataclasses
import io
from collections.abc import Iterable, Sequence
from typing import Any

from reelfeed.tools.sweep.folder import Exit, SweepFolder
from reelfeed.tools.sweep.grid import Run, SweepSettings, describe, setting_names, spell, varying_names
from reelfeed.tools.sweep.outcomes import Outcome, judge

_BRIEF_FIGURES = {
    "wall_seconds_mean": ("s/step", "{:.3g}"),
    "samples_per_second": ("samples/s", "{:.4g}"),
    "tflops_per_second": ("TFLOP/s", "{:.3g}"),
    "mfu": ("MFU", "{:.1%}"),
    "peak_memory_gb": ("peak GB", "{:.1f}"),
}


@dataclasses.dataclass(frozen=True)
class Summary:
    outcomes: Sequence[Outcome]
    warmup_steps: int

    @property
    def runs(self) -> list[Run]:
        return [outcome.run for outcome in self.outcomes]

    def labels(self) -> tuple[list[str], list[list[str]]]:
        """The header and rows of what tells the runs apart: settings, and after a move the environment."""
        names = varying_names(self.runs)
        facts = [name for name, values in self._environments().items() if len(values) > 1]
        rows = [
            [
                str(outcome.run.number),
                *(spell(outcome.run.value(name)) or "default" for name in names),
                *(outcome.ended.environment.get(name, "") if outcome.ended else "" for name in facts),
            ]
            for outcome in self.outcomes
        ]
        return ["run", *names, *facts], rows

    def brief(self) -> tuple[list[str], list[list[str]]]:
        """The labels, with each run's status and main figures."""
        header, rows = self.labels()
        shown = self.measured(_BRIEF_FIGURES)
        for row, outcome in zip(rows, self.outcomes, strict=True):
            row += [outcome.status, *(format_figure(outcome, name) for name in shown)]
        return [*header, "status", *(_BRIEF_FIGURES[name][0] for name in shown)], rows

    def measured(self, figures: Iterable[str]) -> list[str]:
        """Those of these figures that some run has."""
        return [name for name in figures if any(outcome.figures.get(name) for outcome in self.outcomes)]

    def shared(self) -> list[str]:
        """What all runs have in common: a line of settings, and one of hardware and versions."""
        varying = varying_names(self.runs)
        settings = describe(self.runs[0], [name for name in setting_names(self.runs) if name not in varying])
        facts = [f"{name} {values[0]}" for name, values in self._environments().items() if len(values) == 1]
        return list(filter(None, [f"{settings}, warmup_steps={self.warmup_steps}", "; ".join(facts)]))

    def counts(self) -> str:
        counted = collections.Counter(outcome.status for outcome in self.outcomes)
        return ", ".join(f"{count} {status}" for status, count in counted.items())

    def to_csv(self) -> bytes:
        names = setting_names(self.runs)
        rows = [
            {
                "run": outcome.run.number,
                "key": outcome.run.key,
                "status": outcome.status,
                **{name: outcome.run.value(name) for name in names},
                "warmup_steps": self.warmup_steps,
                **outcome.figures,
                "reason": outcome.reason,
                **(_about_the_process(outcome.ended) if outcome.ended else {}),
            }
            for outcome in self.outcomes
        ]
        header = dict.fromkeys(name for row in sorted(rows, key=len, reverse=True) for name in row)
        text = io.StringIO()
        # Quoted, so that a spreadsheet which splits on semicolons cannot start a cell in mid-text.
        writer = csv.DictWriter(text, header, quoting=csv.QUOTE_NONNUMERIC)
        writer.writeheader()
        writer.writerows({name: _cell(value) for name, value in row.items()} for row in rows)
        return text.getvalue().encode(errors="backslashreplace")

    def _environments(self) -> dict[str, list[str]]:
        """The different values of each fact about the environment."""
        values: dict[str, list[str]] = {}
        for outcome in self.outcomes:
            for name, value in outcome.ended.environment.items() if outcome.ended else ():
                if value and value not in values.get(name, []):
                    values.setdefault(name, []).append(value)
        return values


def summarise(judged: Sequence[Outcome], settings: SweepSettings) -> Summary:
    """Marks the runs that are not worth starting, as a smaller one ran out of memory."""
    too_large = [outcome.run for outcome in judged if outcome.status == "oom" and settings.skip_larger]

    def skip_if_larger(outcome: Outcome) -> Outcome:
        smaller = next(filter(outcome.run.needs_no_less_memory_than, too_large), None)
        if smaller is None:
            return outcome
        return Outcome(outcome.run, "oom-skipped", f"Run {smaller.number} is smaller, and ran out of memory.")

    outcomes = [skip_if_larger(outcome) if outcome.status == "not-run" else outcome for outcome in judged]
    return Summary(outcomes, settings.warmup_steps)


def read_outcomes(folder: SweepFolder, runs: Sequence[Run], settings: SweepSettings) -> list[Outcome]:
    return [judge(run, folder.of(run), settings.warmup_steps) for run in runs]


def format_figure(outcome: Outcome, name: str) -> str:
    value = outcome.figures.get(name)
    return "" if value is None else _BRIEF_FIGURES[name][1].format(value)


def _about_the_process(ended: Exit) -> dict[str, Any]:
    return {"started": ended.started, "elapsed_seconds": ended.elapsed_seconds, **ended.environment}


def _cell(value: Any) -> str | float:
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if type(value) in (int, float):
        return float(f"{value:.6g}") if isinstance(value, float) else int(value)
    text = spell(value)
    # A spreadsheet runs a cell that starts like a formula, even a quoted one.
    return f"'{text}" if text.startswith(("\t", "\r")) or text.lstrip().startswith(tuple("=+-@")) else text
