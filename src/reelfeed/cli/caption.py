"""`reelfeed caption`."""

import argparse
import dataclasses
import logging
import os

import pyarrow as pa

from reelfeed import storage
from reelfeed.api import several
from reelfeed.api.saved import is_saved_plan
from reelfeed.cli import plan, scan
from reelfeed.cli.flags import Parser, add_settings, given
from reelfeed.cli.printing import as_flags, count_of, print_json, print_on_rank0, print_reasons
from reelfeed.datasets import ScanSettings
from reelfeed.datasets.edits import read_edits
from reelfeed.errors import ReelfeedError, SettingsError
from reelfeed.planning import Plan, PlanSettings
from reelfeed.planning.edits import UNDESCRIBED
from reelfeed.settings import names_of, warn_of_unused, warn_on_rank0
from reelfeed.tools.captioning.asking import Captioner
from reelfeed.tools.captioning.running import Tally, caption_plan
from reelfeed.tools.captioning.server import Server
from reelfeed.tools.captioning.settings import CaptionSettings
from reelfeed.tools.captioning.table import EditsWriter

_ORDINARY_FLAGS = {
    "the table": ("data", "output", "config", "json"),
    "the captioner": names_of(CaptionSettings),
    "the clips, as in training": ("model", "resolution", "frames", "clips", "clean", "where", "edits"),
}
_EXAMPLE = """\
  reelfeed caption footage/ --output edits.csv --model wan2.1-t2v --frames 1,33 --clips chunks --clean
"""

_log = logging.getLogger(__name__)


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
    parser.reads_itself = ("datasets",)
    scan.add_flags(parser)
    add_settings(parser, PlanSettings)
    parser.shorten_help(_ORDINARY_FLAGS, _EXAMPLE)


def run(args: argparse.Namespace) -> None:
    args = _with_own_options(args)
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


def _with_own_options(args: argparse.Namespace) -> argparse.Namespace:
    """Where a recipe lists DATA among its datasets, that entry decides the clips, as it does in training."""
    if "datasets" not in args.passed_over:
        return args
    recipe = Parser()
    recipe.take_several_datasets()
    entries = several.read_entries(
        recipe.convert(args.config, {"datasets": args.passed_over["datasets"]})["data"]
    )
    own = [each for each in entries if storage.absolute(each.data) == storage.absolute(args.data)]
    if len(own) > 1:
        raise SettingsError(
            f"{args.config} lists {args.data} {len(own)} times, and a table is for one plan. Give the flags "
            "of one entry in place of the recipe."
        )
    if not own:
        warn_on_rank0(f"{args.data} is none of the datasets of {args.config}, so their options do not apply.")
        return args
    _log.info("The clips follow the entry for %s in %s.", args.data, args.config)
    several.warn_of_overruled(own, vars(args))
    shared = given(args, ScanSettings, PlanSettings)
    others = {name: value for name, value in vars(args).items() if name not in shared}
    return argparse.Namespace(**others | own[0].over(shared))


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
    plan.print_cleaning(planned)


def _print_tally(tally: Tally, output: str) -> None:
    print_reasons("Failed", pa.Table.from_pylist(tally.failed))
    print_on_rank0(
        f"Of {count_of(tally.num_clips, 'clip')}, {tally.num_written:,} got a caption, and "
        f"{tally.num_kept:,} had one already."
    )
    if not tally.stopped:
        print_on_rank0(f"To use them, train with the same flags for the plan, and with --edits {output}")
