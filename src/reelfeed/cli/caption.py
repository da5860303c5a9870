"""`reelfeed caption`."""

import argparse
import dataclasses
import os

import pyarrow as pa

from reelfeed import storage
from reelfeed.api.saved import is_saved_plan
from reelfeed.cli import plan, scan
from reelfeed.cli.flags import Parser, add_settings
from reelfeed.cli.printing import as_flags, count_of, print_json, print_on_rank0, print_reasons
from reelfeed.datasets import ScanSettings
from reelfeed.datasets.edits import read_edits
from reelfeed.errors import ReelfeedError, SettingsError
from reelfeed.planning import Plan, PlanSettings
from reelfeed.planning.edits import UNDESCRIBED
from reelfeed.settings import warn_of_unused
from reelfeed.tools.captioning.asking import Captioner
from reelfeed.tools.captioning.running import Tally, caption_plan
from reelfeed.tools.captioning.server import Server
from reelfeed.tools.captioning.settings import CaptionSettings
from reelfeed.tools.captioning.table import EditsWriter


def add_flags(parser: Parser) -> None:
    parser.add_argument(
        "--output",
        required=True,
        metavar="FILE",
        help="The edits table, a CSV file outside DATA. Rows that it has already are kept.",
    )
    parser.add_argument(
        "--model", metavar="M", help=f"The model to be trained, which decides the clips. {plan.MODEL_HELP}"
    )
    add_settings(parser, CaptionSettings)
    parser.differs_from_training = ("output", "prompt")
    scan.add_flags(parser)
    add_settings(parser, PlanSettings)


def run(args: argparse.Namespace) -> None:
    settings, scanning = CaptionSettings.pick(vars(args)), ScanSettings.pick(vars(args))
    warn_of_unused([settings])
    if is_saved_plan(args.data):
        raise SettingsError(
            f"{args.data} is a saved plan, which takes no edits. Caption its data, and plan that."
        )
    storage.refuse_inside(args.output, args.data, "edits table")

    def open_captioner() -> Captioner:
        if settings.server is not None:
            return Server(settings.server, settings.captioner, settings.requests, scanning.time_limit_seconds)
        from reelfeed.tools.captioning.local import LocalModel  # It imports torch.

        return LocalModel(settings.captioner, settings.device)

    with EditsWriter.alone(args.output, scanning.encoding) as table:
        if scanning.edits and os.path.realpath(scanning.edits) != os.path.realpath(args.output):
            table.take_over(read_edits(scanning.edits, scanning.encoding))
        elif os.path.exists(args.output):
            table.prepare()
        args.edits = args.output if os.path.exists(args.output) else None
        planned = plan.plan_from(args)
        if not args.json:
            _print_plan(planned)
        tally = caption_plan(planned, table, settings, open_captioner)
    if args.json:
        about = {"warnings": _warnings(planned), "skipped": planned.skipped.to_pylist()}
        print_json(dataclasses.asdict(tally) | about | {"skipped_clips": planned.skipped_clips.to_pylist()})
    else:
        _print_tally(tally, args.output)
    if tally.stopped:
        raise ReelfeedError(tally.stopped, *["Run the same command to go on."] * bool(tally.num_written))
    if tally.failed:
        raise ReelfeedError(f"No caption for {count_of(len(tally.failed), 'clip')}. Run again to retry.")


def _warnings(planned: Plan) -> list[str]:
    """Without the one that asks for this command."""
    return [each for each in planned.catalog.warnings if not each.startswith(UNDESCRIBED)]


def _print_plan(planned: Plan) -> None:
    print_on_rank0(
        f"{count_of(len(planned), 'sample')} planned from {storage.abridged(planned.catalog.data)}."
    )
    for warning in _warnings(planned):
        print_on_rank0(f"Warning: {as_flags(warning)}")
    print_reasons("Skipped", planned.skipped)
    print_reasons("Clips left out", planned.skipped_clips)


def _print_tally(tally: Tally, output: str) -> None:
    print_reasons("Failed", pa.Table.from_pylist(tally.failed))
    print_on_rank0(
        f"Of {count_of(tally.num_clips, 'clip')}, {tally.num_written:,} got a caption, and "
        f"{tally.num_kept:,} had one already."
    )
    if not tally.stopped:
        print_on_rank0(f"To use them, train with the same flags for the plan, and with --edits {output}")
