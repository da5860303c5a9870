"""`reelfeed train`."""

import argparse
import dataclasses
import logging
from typing import TYPE_CHECKING, Any

from reelfeed import training
from reelfeed.cli import plan, scan
from reelfeed.cli.flags import add_settings, given
from reelfeed.cli.printing import count_of, is_first_rank, print_json, print_on_rank0, print_reasons, size_of
from reelfeed.errors import SettingsError
from reelfeed.planning import Plan
from reelfeed.training.forecast.cards import CARDS, find_card
from reelfeed.training.options import SETTINGS_CLASSES
from reelfeed.workers import find_rank

if TYPE_CHECKING:
    from reelfeed.training.forecast.forecaster import Forecast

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
    group = parser.add_argument_group("dry run")
    group.add_argument(
        "--dry-run",
        action="store_true",
        help="Check the run and say what it will take, with no GPU or weights.",
    )
    group.add_argument(
        "--gpu", metavar="NAME", help='The card to plan for, such as "RTX 4090". Default: this one.'
    )
    group.add_argument("--world-size", type=int, metavar="N", help="The GPUs to plan for. Default: 1.")
    group.add_argument("--json", action="store_true", help="Print the result as JSON.")
    for cls in SETTINGS_CLASSES:
        add_settings(parser, cls)


def run(args: argparse.Namespace) -> None:
    logging.getLogger("reelfeed").setLevel(logging.INFO if is_first_rank() else logging.WARNING)
    options: dict[str, Any] = {
        name: value for cls in SETTINGS_CLASSES for name, value in given(args, cls).items()
    }
    if args.dry_run:
        _dry_run(args, options)
        return
    for name in ("gpu", "world_size", "json"):
        if getattr(args, name) not in (None, False):
            raise SettingsError(f"--{name.replace('_', '-')} is for --dry-run. Add that, or leave it out.")
    result = training.train(args.data, args.model, args.output, args.cache, on_plan=_say_fates, **options)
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


def _dry_run(args: argparse.Namespace, options: dict[str, Any]) -> None:
    card = None if args.gpu is None else find_card(args.gpu)
    if args.gpu is not None and card is None:
        raise SettingsError(
            f"The GPU {args.gpu!r} is not known. Give its size with --gpu-gb and its speed with "
            f"--peak-tflops, or choose from: {', '.join(each.name for each in CARDS)}."
        )
    world_size = find_rank()[1] if args.world_size is None else args.world_size
    if world_size < 1:
        raise SettingsError(f"--world-size must be at least 1, not {world_size}.")
    from reelfeed.training.launching import dry_run

    dry_run(
        args.data,
        args.model,
        args.output,
        args.cache,
        card=card,
        world_size=world_size,
        on_plan=(lambda planned: None) if args.json else _say_fates,
        on_forecast=(lambda forecast: print_json(dataclasses.asdict(forecast)))
        if args.json
        else _say_forecast,
        **options,
    )


def _say_forecast(forecast: "Forecast") -> None:
    done = f", of which {forecast.steps_done:,} are done" if forecast.steps_done else ""
    print_on_rank0(f"Steps: {forecast.steps:,}{done}. An epoch has {forecast.steps_per_epoch:,}.")
    if forecast.cache_bytes is not None:
        print_on_rank0(f"Cache: about {size_of(forecast.cache_bytes)}.")
    if forecast.output_bytes:
        print_on_rank0(f"Checkpoints and weights: up to {size_of(forecast.output_bytes)}.")
    print_on_rank0("\n".join(forecast.memory_lines()))
    if forecast.fits is False and not forecast.flags:
        print_on_rank0(f"--fit {forecast.gpu_gb:.3g} looks for settings that do fit.")
    if forecast.calculated_seconds:
        unit, seconds = ("hours", 3600) if forecast.calculated_seconds[1] > 7200 else ("minutes", 60)
        fast, slow = (f"{float(f'{each / seconds:.2g}'):g}" for each in forecast.calculated_seconds)
        where = f" on {forecast.gpu}" if forecast.gpu else ""
        print_on_rank0(f"Time to train{where}: {fast} to {slow} {unit}. This is calculated, not measured.")


def _say_fates(planned: Plan) -> None:
    scan.print_catalog(planned.catalog)
    print_reasons("Skipped", planned.skipped)
    num_held_out = int(planned.held_out.sum())
    sizes = f"{count_of(len(planned), 'sample')} in {count_of(len(planned.buckets), 'bucket')}"
    print_on_rank0(f"{sizes}, {num_held_out:,} held out." if num_held_out else f"{sizes}.")
