"""`reelfeed train`."""

import argparse
import logging
from typing import Any

from reelfeed import training
from reelfeed.cli import plan, scan
from reelfeed.cli.flags import add_settings, given
from reelfeed.cli.printing import count_of, is_first_rank, say, say_reasons
from reelfeed.planning import Plan
from reelfeed.training.options import SETTINGS_CLASSES

_KILLED_BY_SIGNAL = 128  # plus its number, as shells report it


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "data",
        metavar="DATA",
        help="A dataset as scan takes it, a cache, synthetic:FRAMESxHEIGHTxWIDTH or synthetic:FILE.json.",
    )
    parser.add_argument("--model", required=True, metavar="M", help=f"{plan.MODEL_HELP} Or random:<family>.")
    parser.add_argument(
        "--output", required=True, metavar="DIR", help="The run's folder. A checkpoint in it resumes."
    )
    parser.add_argument(
        "--cache", metavar="DIR", help="The cache's folder or URL. Default: cache/ in the output."
    )
    for cls in SETTINGS_CLASSES:
        add_settings(parser, cls)


def run(args: argparse.Namespace) -> None:
    logging.getLogger("reelfeed.training").setLevel(logging.INFO if is_first_rank() else logging.WARNING)
    options: dict[str, Any] = {
        name: value for cls in SETTINGS_CLASSES for name, value in given(args, cls).items()
    }
    result = training.train(args.data, args.model, args.output, args.cache, on_plan=_say_fates, **options)
    if result.stop_signal:
        say(f"Stopped after step {result.step}. Run the same command to go on from the newest checkpoint.")
        raise SystemExit(_KILLED_BY_SIGNAL + result.stop_signal)
    say(f"Trained for {count_of(result.step, 'step')}.")
    if result.loss_before is not None and result.loss_after is not None:
        say(f"Loss on fixed noise: {result.loss_before:.4f} before, {result.loss_after:.4f} after.")
    if result.weights:
        say(f"Weights: {result.weights}")


def _say_fates(planned: Plan) -> None:
    scan.say_catalog(planned.catalog)
    say_reasons("Skipped", planned.skipped)
    num_held_out = int(planned.held_out.sum())
    sizes = f"{count_of(len(planned), 'sample')} in {count_of(len(planned.buckets), 'bucket')}"
    say(f"{sizes}, {num_held_out:,} held out." if num_held_out else f"{sizes}.")
