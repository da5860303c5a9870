"""`reelfeed download`."""

import argparse

from reelfeed import families
from reelfeed.cli.printing import print_on_rank0

_STAGES = ("text", "latent", "denoiser")
_WEIGHTLESS = ("tokenizer", "image_processor")


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="A family's name, a hub id or a model's file.")
    parser.add_argument(
        "--only",
        choices=(*_STAGES, "tokenizer"),
        action="append",
        help="Fetch the text encoders, the VAE (latent) or the denoiser, and not all three. tokenizer is "
        "all that a model of single files needs. May be repeated.",
    )


def run(args: argparse.Namespace) -> None:
    model = families.load(args.model)
    stages = {stage: getattr(model, f"{stage}_components") for stage in _STAGES}
    stages["latent"] += model.audio_components
    stages["denoiser"] = list(map(model.checkpoint.denoiser_folder, stages["denoiser"]))
    stages["tokenizer"] = [
        name for name in (*stages["text"], *stages["latent"]) if name.startswith(_WEIGHTLESS)
    ]
    components = list(dict.fromkeys(name for stage in args.only or _STAGES for name in stages[stage]))
    folder = model.checkpoint.folder(components)
    print_on_rank0(f"{', '.join(components)} of {model.name} are in {folder}")
