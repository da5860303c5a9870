"""`reelfeed demo`."""

import argparse
import dataclasses
import itertools
import logging
import shlex
import sys
from pathlib import Path
from typing import Any

import numpy as np

import reelfeed as rf
from reelfeed import families, storage
from reelfeed.cli.plan import forecast_plan
from reelfeed.cli.printing import as_flags, count_of, print_on_rank0, print_reasons
from reelfeed.cli.scan import print_catalog
from reelfeed.planning import Plan
from reelfeed.scheduling import ScheduleSettings

_PLAN: dict[str, Any] = {"resolution": 64, "frames": (1, 9, 17)}
_BATCH_SIZE = 4
_STEPS = 80
_LEARNING_RATE = 1e-2
_MOST_FILES = 100


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "data", nargs="?", metavar="DATA", help="Your own dataset. Default: generated footage."
    )
    parser.add_argument("--output", default="reelfeed-demo", metavar="DIR", help="Default: reelfeed-demo.")


def run(args: argparse.Namespace) -> None:
    from reelfeed.report import write_report
    from reelfeed.synthetic.footage import write_footage

    logging.getLogger("reelfeed").setLevel(logging.WARNING)
    output, family = Path(args.output), families.names()[0]
    model, data = f"tiny:{family}", args.data or str(output / "footage")
    storage.refuse_inside(args.output, data, "output")
    if not args.data:
        write_footage(Path(data))

    planned = rf.plan(rf.scan(data), model, **_PLAN)
    print_catalog(planned.catalog)
    print_reasons("Skipped", planned.skipped)
    report = output / "report.html"
    outlook = forecast_plan(planned, ScheduleSettings(batch_size=_BATCH_SIZE), world_size=1)
    write_report(planned, report, outlook, as_flags)
    print_on_rank0(f"Planned {count_of(len(planned), 'sample')} for {model}. See them in {report}")

    cache = rf.encode(_at_most(planned, _MOST_FILES), output / "cache")
    print_on_rank0(f"Encoded {count_of(len(cache), 'sample')}. Training a LoRA for {_STEPS} steps...")
    result = rf.train(
        cache.location,
        model,
        next(path for n in itertools.count(1) if not (path := output / f"run-{n}").exists()),
        steps=_STEPS,
        batch_size=_BATCH_SIZE,
        learning_rate=_LEARNING_RATE,
        log_format="auto" if sys.stderr.isatty() else "none",
    )
    before, after = result.loss_before, result.loss_after
    if before is not None and after is not None:
        change = f"{'fell' if after < before else 'rose'} by {abs(after / before - 1):.0%}"
        print_on_rank0(f"The loss on fixed noise {change}, from {before:.4f} to {after:.4f}.")
    print_on_rank0(f"LoRA: {result.weights}")
    command = [
        "reelfeed",
        "train",
        args.data or "footage/",
        "--model",
        family,
        "--output",
        "lora",
        "--fit",
        "auto",
    ]
    print_on_rank0(f"With the real model, on a GPU: {shlex.join(command)}")


def _at_most(planned: Plan, num_files: int) -> Plan:
    rows = np.unique(planned.clips.row)
    if len(rows) <= num_files or planned.model is None:
        return planned
    print_on_rank0(f"To stay quick, the demo goes on with {num_files} of the {len(rows):,} files.")
    table = planned.catalog.table.take(rows[np.arange(num_files) * len(rows) // num_files])
    return rf.plan(dataclasses.replace(planned.catalog, table=table), planned.model.name, **_PLAN)
