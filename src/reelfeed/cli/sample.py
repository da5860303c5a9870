"""`reelfeed sample`."""

import argparse

import reelfeed as rf
from reelfeed.cli.flags import add_settings, given, sharing_recipe
from reelfeed.cli.plan import MODEL_HELP
from reelfeed.cli.printing import print_on_rank0
from reelfeed.denoisers.settings import DenoiserSettings
from reelfeed.families.settings import EncoderFiles
from reelfeed.generation.settings import SampleSettings
from reelfeed.settings import names_of, warn_on_rank0

DEVICE_HELP = "Such as cpu or cuda:1. Default: a GPU, if there is one."


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", metavar="M", help=f"{MODEL_HELP} Default: that of the run in --weights.")
    parser.add_argument(
        "--weights", metavar="PATH", help="A run's folder, a checkpoint of a LoRA, or a LoRA's file."
    )
    parser.add_argument(
        "--second-weights",
        metavar="PATH",
        help="The low-noise expert's, in a model with two. --weights is then the high-noise expert's.",
    )
    parser.add_argument(
        "--lora-strength",
        type=float,
        default=1.0,
        metavar="X",
        help="What the LoRA's change to the weights is multiplied by, as in ComfyUI. Default: 1.",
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
    add_settings(parser, EncoderFiles, "encoders")


def run(args: argparse.Namespace) -> None:
    options = given(args, SampleSettings, DenoiserSettings, EncoderFiles)
    if args.passed_over and not (args.weights or args.second_weights):
        _warn_of_training_keys(args.config, list(args.passed_over))
        if args.passed_over.get("experts") == "low":  # With weights, those say so.
            options |= DenoiserSettings.pick(options).for_low_expert().given
    options |= {name: getattr(args, name) for name in ("weights", "second_weights", "lora_strength")}
    with sharing_recipe(args, DenoiserSettings):
        paths = rf.sample(args.model, output=args.output, device=args.device, **options)
    print_on_rank0(*map(str, paths))


def _warn_of_training_keys(recipe: str, keys: list[str]) -> None:
    if {f"sample_{key}" for key in keys} <= {*names_of(SampleSettings)}:
        meant = ", ".join(f"`sample_{key}`" for key in keys)
        warn_on_rank0(
            f"{recipe} sets {', '.join(keys)}, which only training reads. For a sample, set {meant}, and "
            "name in `weights` what you have trained, if anything."
        )
    else:
        warn_on_rank0(
            f"{recipe} is a training recipe, but without `weights` this samples the model as it was before "
            "training. Name the run's folder there."
        )
