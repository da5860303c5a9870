"""`reelfeed demo`."""

import argparse
import dataclasses
import itertools
import shlex
from pathlib import Path
from typing import Any

import numpy as np

from reelfeed import families, storage
from reelfeed.api.encode import encode_with_report
from reelfeed.api.plan import plan
from reelfeed.api.scan import scan
from reelfeed.cli.encode import print_encoded
from reelfeed.cli.plan import forecast_plan, print_plan
from reelfeed.cli.printing import print_on_rank0
from reelfeed.encoding import EncodeSettings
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
    from reelfeed.training import train

    output, family = Path(args.output), families.names()[0]
    model = f"tiny:{family}"
    data = args.data or str(output / "footage")
    storage.refuse_inside(args.output, data, "output")
    if not args.data:
        write_footage(Path(data))

    print_on_rank0(f"1. Scan and plan, for {model}")
    planned = plan(scan(data), model, **_PLAN)
    outlook = forecast_plan(planned, ScheduleSettings(batch_size=_BATCH_SIZE), world_size=1)
    print_plan(planned, outlook)
    write_report(planned, str(output / "report.html"), outlook)
    print_on_rank0(f"Report: {output / 'report.html'}")

    print_on_rank0("\n2. Encode")
    cache, report = encode_with_report(
        _at_most(planned, _MOST_FILES), output / "cache", EncodeSettings(), False
    )
    print_encoded(cache, report)

    print_on_rank0(f"\n3. Train a LoRA for {_STEPS} steps")
    run_folder = next(path for n in itertools.count(1) if not (path := output / f"run-{n}").exists())
    result = train(
        cache.location,
        model,
        str(run_folder),
        steps=_STEPS,
        batch_size=_BATCH_SIZE,
        learning_rate=_LEARNING_RATE,
    )
    print_on_rank0(f"LoRA: {result.weights}")
    before, after = result.loss_before, result.loss_after
    if before is not None and after is not None:
        change = f"{'fell' if after < before else 'rose'} by {abs(after / before - 1):.0%}"
        print_on_rank0(f"The loss on fixed noise {change}, from {before:.4f} to {after:.4f}.")
    print_on_rank0("\nWith a real checkpoint, on a GPU:")
    print_on_rank0(
        "  "
        + shlex.join(["reelfeed", "train", args.data or "footage/", "--model", family, "--output", "lora"])
    )


def _at_most(planned: Plan, num_files: int) -> Plan:
    rows = np.unique(planned.clips.row)
    if len(rows) <= num_files or planned.model is None:
        return planned
    print_on_rank0(f"To stay quick, the demo goes on with {num_files} of the {len(rows):,} files.")
    table = planned.catalog.table.take(rows[np.arange(num_files) * len(rows) // num_files])
    return plan(dataclasses.replace(planned.catalog, table=table), planned.model.name, **_PLAN)
