"""`reelfeed train`."""

import argparse
import dataclasses
import os
from typing import TYPE_CHECKING, Any

import reelfeed as rf
from reelfeed.cli import plan, scan
from reelfeed.cli.flags import Parser, add_settings, given, sharing_recipe
from reelfeed.cli.printing import (
    as_flags,
    count_of,
    print_json,
    print_on_rank0,
    print_reasons,
    size_of,
)
from reelfeed.cli.recipes import read_texts
from reelfeed.errors import SettingsError
from reelfeed.generation.settings import SampleSettings
from reelfeed.planning import Plan
from reelfeed.training.options import SETTINGS_CLASSES
from reelfeed.workers import find_rank

if TYPE_CHECKING:
    from reelfeed.training.forecast.forecaster import Forecast
    from reelfeed.training.loop import TrainResult

_KILLED_BY_SIGNAL = 128  # plus its number, as shells report it


_ORDINARY_FLAGS = {
    "the run": ("data", "model", "vae_file", "text_encoder_file", "output", "config", "steps", "epochs"),
    "the data": (
        "trigger",
        "resolution",
        "frames",
        "clean",
        "edits",
        "repeats",
        "holdout",
        "batch_size",
        "batches_per_step",
    ),
    "the LoRA": (
        "lora_rank",
        "lora_alpha",
        "learning_rate",
        "lr_warmup_steps",
        "init_lora",
        "seed",
    ),
    "memory": ("fit", "dry_run", "gpu", "fp8_base", "offload_blocks"),
    "samples and checkpoints": ("prompt", "sample_every", "checkpoint_every", "resume_from"),
}
_EXAMPLE = """\
  reelfeed train clips/ --model wan2.1-t2v --output run/ --trigger ohwx \\
      --frames 1,33 --steps 2000 --fit auto --prompt "ohwx on a beach"
"""
_OF_A_DRY_RUN = ("gpu", "world_size", "host_gb")


def add_flags(parser: Parser) -> None:
    parser.add_argument(
        "data",
        metavar="DATA",
        help="Your images and videos: a folder, a table or another trainer's TOML file. Or a saved plan, "
        "a cache, or synthetic:FRAMESxHEIGHTxWIDTH. Several may follow each other.",
    )
    parser.take_several_datasets()
    parser.add_argument(
        "--model",
        required=True,
        metavar="M",
        help=f"{plan.MODEL_HELP} random:<family> has the full size and random weights, for benchmarks.",
    )
    parser.add_argument(
        "--output",
        required=True,
        metavar="DIR",
        help="The run's folder. If it holds a checkpoint, the run resumes.",
    )
    parser.add_argument(
        "--cache", metavar="DIR", help="The cache's folder or URL. Default: cache/ in the output."
    )
    group = parser.add_argument_group("dry run")
    group.add_argument(
        "--dry-run",
        action="store_true",
        help="Checks the run and says what it will take, with no GPU or weights.",
    )
    group.add_argument(
        "--gpu",
        metavar="NAME",
        help='The card that a dry run plans for, such as "RTX 4090". Default: this one.',
    )
    group.add_argument("--world-size", type=int, metavar="N", help="The GPUs to plan for. Default: 1.")
    group.add_argument(
        "--host-gb",
        type=float,
        metavar="X",
        help="The memory of the machine to plan for. Default: this one's.",
    )
    group.add_argument("--json", action="store_true", help="Prints the result as JSON.")
    for cls in SETTINGS_CLASSES:
        add_settings(parser, cls)
    parser.shorten_help(_ORDINARY_FLAGS, _EXAMPLE)


def read_recipe(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Reads a YAML recipe, as `--config` does, into keyword arguments for `train` or `dry_run`.

    For example, `rf.train(**rf.read_recipe("wan.yaml") | {"data": "footage/", "output": "run/"})`.
    It leaves out `dry_run` and `json`, since in Python the function that you call decides those.
    A recipe's `datasets` come as a list under `data`.

    Args:
        path: The recipe's file or URL.
    """
    parser = Parser()
    add_flags(parser)
    values = parser.convert(os.fspath(path), read_texts(os.fspath(path)))
    return {name: value for name, value in values.items() if name not in ("dry_run", "json")}


def run(args: argparse.Namespace) -> None:
    for_sampling = [] if SampleSettings.pick(vars(args)).has_prompts else [SampleSettings]
    with sharing_recipe(args, *for_sampling):
        _run(args)


def _run(args: argparse.Namespace) -> None:
    options = given(args, *SETTINGS_CLASSES)
    options |= {name: getattr(args, name) for name in ("data", "model", "output", "cache")}
    planning = {name: getattr(args, name) for name in _OF_A_DRY_RUN if getattr(args, name) is not None}
    if args.dry_run:
        planning.setdefault("world_size", find_rank()[1])
        forecast = rf.dry_run(on_plan=None if args.json else _print_plan, **planning, **options)
        if args.json:
            print_json(dataclasses.asdict(forecast))
        else:
            _print_forecast(forecast)
        return
    for name in (*planning, *["json"] * args.json):
        raise SettingsError(f"`{name}` is for `dry_run`. Add that, or leave it out.")

    result = rf.train(on_plan=_print_plan, **options)
    if result.stop_signal:
        print_on_rank0(
            f"Stopped after step {result.step}. Run the same command to go on from the newest checkpoint."
        )
        raise SystemExit(_KILLED_BY_SIGNAL + result.stop_signal)
    print_on_rank0(f"Trained for {count_of(result.step, 'step')}.")
    if result.loss_before is not None and result.loss_after is not None:
        print_on_rank0(
            f"Loss on fixed noise: {result.loss_before:.4f} before, {result.loss_after:.4f} after."
        )
    if result.weights:
        print_on_rank0(f"Weights: {result.weights}")
    _print_choice(result)


def _print_choice(result: "TrainResult") -> None:
    """Which step is the best, and which of its files is for what."""
    if result.best_step:
        print_on_rank0(f"Step {result.best_step} has the lowest held-out loss, {result.best_loss:.4f}.")
    if result.loras:
        step = result.best_step or result.step
        print_on_rank0(f"For ComfyUI, copy the LoRA of step {step} into models/loras:")
        print_on_rank0(*(f"  {path}" for path in result.loras))
        if len(result.loras) > 1:
            print_on_rank0(
                "Load the file that ends in high on the high-noise model, and the other on the low-noise one."
            )
        print_on_rank0(
            "The LoRAs of the other steps lie beside it"
            + ("." if result.best_step else ", and with --holdout a run names the best."),
            "Files named pytorch_lora_weights.safetensors are for diffusers, not for ComfyUI.",
            "The folder checkpoints/ is for resuming.",
        )
    if result.page:
        print_on_rank0(f"Losses and samples: {result.page}")


def _print_forecast(forecast: "Forecast") -> None:
    done = f", of which {forecast.steps_done:,} are done" if forecast.steps_done else ""
    print_on_rank0(f"Steps: {forecast.steps:,}{done}. An epoch has {forecast.steps_per_epoch:,}.")
    if forecast.cache_bytes is not None:
        print_on_rank0(f"Cache: about {size_of(forecast.cache_bytes)}.")
    if forecast.output_bytes:
        print_on_rank0(f"Checkpoints and weights: up to {size_of(forecast.output_bytes)}.")
    print_on_rank0(*map(as_flags, forecast._memory_lines()))
    if forecast.fits is False and not forecast.flags:
        print_on_rank0(f"--fit {forecast.gpu_gb:.3g} looks for settings that do fit.")
    if forecast.calculated_seconds:
        unit, seconds = ("hours", 3600) if forecast.calculated_seconds[1] > 7200 else ("minutes", 60)
        fast, slow = (f"{float(f'{each / seconds:.2g}'):g}" for each in forecast.calculated_seconds)
        where = f" on {forecast.gpu}" if forecast.gpu else ""
        print_on_rank0(f"Time to train{where}: {fast} to {slow} {unit}. This is calculated, not measured.")


def _print_plan(planned: Plan) -> None:
    scan.print_catalog(planned.catalog, planned.reasons)
    print_reasons("Skipped", planned.skipped)
    print_reasons("Clips left out", planned.skipped_clips)
    plan.print_cleaning(planned)
    num_held_out = int(planned.held_out.sum())
    sizes = f"{count_of(len(planned), 'sample')} in {count_of(len(planned.buckets), 'bucket')}"
    print_on_rank0(f"{sizes}, {num_held_out:,} held out." if num_held_out else f"{sizes}.")
