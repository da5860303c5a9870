"""`reelfeed download`."""

import argparse

from reelfeed import families
from reelfeed.cli.printing import print_on_rank0

_STAGES = ("text", "latent", "denoiser")


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="A family's name or a hub id.")
    parser.add_argument(
        "--only",
        choices=_STAGES,
        action="append",
        help="Fetch the text encoders, the VAE (latent) or the denoiser, and not all three. May be repeated.",
    )


def run(args: argparse.Namespace) -> None:
    model = families.load(args.model)
    components = [name for stage in args.only or _STAGES for name in getattr(model, f"{stage}_components")]
    folder = model.checkpoint.folder(components)
    print_on_rank0(f"{', '.join(components)} of {model.name} are in {folder}")
