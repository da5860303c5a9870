"""`reelfeed sample`."""

import argparse
import logging

import reelfeed as rf
from reelfeed.cli.flags import add_settings, given
from reelfeed.cli.plan import MODEL_HELP
from reelfeed.cli.printing import print_on_rank0
from reelfeed.denoisers.settings import DenoiserSettings
from reelfeed.generation.settings import SampleSettings

DEVICE_HELP = "Such as cpu or cuda:1. Default: a GPU, if there is one."

_log = logging.getLogger(__name__)


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", required=True, metavar="M", help=MODEL_HELP)
    parser.add_argument(
        "--weights", metavar="PATH", help="A run's folder, a checkpoint of a LoRA, or a LoRA's file."
    )
    parser.add_argument(
        "--output",
        default="samples",
        metavar="PATH",
        help="A folder, or one .mp4 or .png file. Default: samples.",
    )
    parser.add_argument("--device", help=DEVICE_HELP)
    add_settings(parser, SampleSettings)
    add_settings(parser, DenoiserSettings)


def run(args: argparse.Namespace) -> None:
    options = given(args, SampleSettings, DenoiserSettings)
    if args.passed_over and not args.weights:
        _log.warning(
            "Warning: %s is a training recipe, but without `weights` this samples the model as it was before "
            "training. Name the run's folder there.",
            args.config,
        )
    if args.passed_over.get("experts") == "low":
        options |= DenoiserSettings.pick(options).for_low_expert().given
    for path in rf.sample(
        args.model, weights=args.weights, output=args.output, device=args.device, **options
    ):
        print_on_rank0(str(path))
