"""Benchmarks of `reelfeed train` over a grid of settings: one process for each run, and one summary."""

from reelfeed.training.sweep.folder import SweepFolder
from reelfeed.training.sweep.grid import Run, expand
from reelfeed.training.sweep.outcomes import Outcome
from reelfeed.training.sweep.running import run_sweep, write_summary
from reelfeed.training.sweep.settings import SweepSettings
from reelfeed.training.sweep.summary import Summary, read_outcomes, summarise

__all__ = [
    "Outcome",
    "Run",
    "Summary",
    "SweepFolder",
    "SweepSettings",
    "expand",
    "read_outcomes",
    "run_sweep",
    "summarise",
    "write_summary",
]
