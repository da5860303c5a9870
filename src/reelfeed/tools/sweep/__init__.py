"""Benchmarks of `reelfeed train` over a grid of settings: one process for each run, and one summary."""

from reelfeed.tools.sweep.folder import SweepFolder
from reelfeed.tools.sweep.grid import Run, SweepSettings, expand
from reelfeed.tools.sweep.outcomes import Outcome
from reelfeed.tools.sweep.running import run_sweep, write_summary
from reelfeed.tools.sweep.summary import Summary, read_outcomes, summarise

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
