"""`reelfeed sweep`."""

import argparse
import dataclasses
import sys
from pathlib import Path
from typing import Any

from reelfeed import storage
from reelfeed.cli.flags import Parser, add_settings, given
from reelfeed.cli.printing import count_of, print_on_rank0, print_table
from reelfeed.cli.recipes import read_texts
from reelfeed.errors import ReelfeedError, SettingsError, printable
from reelfeed.settings import names_of
from reelfeed.tools import sweep
from reelfeed.tools.sweep.grid import ProcessSettings, warn_of_unused_options
from reelfeed.training.options import SETTINGS_CLASSES

_OF_A_RUN = ("data", "model", "cache", *names_of(ProcessSettings, *SETTINGS_CLASSES))


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file",
        metavar="FILE",
        help="A training recipe, with `axes:` to vary. Or a sweep's output folder, to summarise it again.",
    )
    parser.add_argument(
        "--output", metavar="DIR", help="The sweep's folder. Default: sweeps/<recipe's name>."
    )
    parser.add_argument("--dry-run", action="store_true", help="Check and list the runs, and write nothing.")
    add_settings(parser, sweep.SweepSettings)
    add_settings(parser, ProcessSettings, "runs")
    parser.epilog = (
        "--data and every flag of `reelfeed train` also work, and win over the recipe and its axes."
    )
    num_shown = len(parser._actions)
    for name in ("data", "model", "cache"):
        parser.add_argument(f"--{name}")
    for cls in SETTINGS_CLASSES:
        add_settings(parser, cls)
    for action in parser._actions[num_shown:]:
        action.help = argparse.SUPPRESS


def run(args: argparse.Namespace) -> None:
    if storage.is_folder(args.file):
        _summarise_again(args)
        return

    base, axes = _read_sweep(args.file)
    settings = sweep.SweepSettings(
        **given(argparse.Namespace(**base), sweep.SweepSettings) | given(args, sweep.SweepSettings)
    )
    runs = sweep.expand(_of_a_run(base), axes, _of_a_run(vars(args)), settings.warmup_steps)
    folder = sweep.SweepFolder(args.output or base.get("output") or f"sweeps/{Path(args.file).stem}")
    warn_of_unused_options(runs)
    for data in {each.value("data") for each in runs}:
        storage.refuse_inside(str(folder.path), data, "output")

    if args.dry_run or base.get("dry_run"):
        summary = sweep.summarise(sweep.read_outcomes(folder, runs, settings), settings)
        _print_summary(summary)
        print_on_rank0(f"{count_of(sum(outcome.is_due for outcome in summary.outcomes), 'run')} to start.")
        return
    summary = sweep.run_sweep(folder, runs, settings, lambda line: print(printable(line), file=sys.stderr))
    _print_result(summary, folder)


def _summarise_again(args: argparse.Namespace) -> None:
    if ignored := [*_of_a_run(vars(args)), *["output"] * bool(args.output)]:
        raise SettingsError(
            f"Summarising {args.file} runs nothing, so `{ignored[0]}` cannot apply. Name a recipe."
        )
    folder = sweep.SweepFolder(args.file)
    runs, settings = folder.read_grid()
    settings = dataclasses.replace(settings, **given(args, sweep.SweepSettings))
    summary = sweep.summarise(sweep.read_outcomes(folder, runs, settings), settings)
    if args.dry_run:
        _print_summary(summary)
    else:
        _print_result(sweep.write_summary(folder, summary), folder)


def _read_sweep(path: str) -> tuple[dict[str, Any], list[list[dict[str, Any]]]]:
    """The recipe's own values, and for each axis the values that each of its choices sets."""
    parser = Parser()
    add_flags(parser)
    texts = read_texts(path)
    axes = texts.pop("axes", None) or {}
    if not isinstance(axes, dict):
        raise SettingsError(
            f"{path}: axes must hold indented lines such as `batch_size: [1, 2]`, not {axes!r}."
        )

    def convert_choice(axis: str, choice: Any) -> dict[str, Any]:
        # A mapping sets several options together, and its axis may have any name.
        texts = choice if isinstance(choice, dict) else {axis: choice}
        values = dict.fromkeys(texts) | parser.convert(path, texts)
        if fixed := [name for name in values if name not in _OF_A_RUN]:
            raise SettingsError(f"{path}: {fixed[0]} holds for the whole sweep. Move it out of axes.")
        return values

    for name, choices in axes.items():
        if not choices or not isinstance(choices, list):
            raise SettingsError(f"{path}: the axis {name} must be a list such as [1, 2], not {choices!r}.")
    try:
        base = parser.convert(path, texts)
    except SettingsError as error:
        remedy = " To vary a setting, list its values under `axes:`." * ("one value is wanted" in str(error))
        raise SettingsError(f"{error}{remedy}") from error
    parser.name_passed_over(path, texts)
    return base, [[convert_choice(name, choice) for choice in choices] for name, choices in axes.items()]


def _of_a_run(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name in _OF_A_RUN and value is not None}


def _print_summary(summary: sweep.Summary) -> None:
    print_on_rank0(*summary.shared())
    print_table(*summary.brief())
    print_on_rank0(f"{count_of(len(summary.outcomes), 'run')}: {summary.counts()}.")


def _print_result(summary: sweep.Summary, folder: sweep.SweepFolder) -> None:
    _print_summary(summary)
    print_on_rank0(f"Table: {folder.csv}", f"Chart: {folder.chart}")
    if failures := [outcome for outcome in summary.outcomes if outcome.is_failure]:
        lines = [f"{count_of(len(failures), 'run')} failed. Mend the cause, and run the recipe again:"]
        for each in failures:
            lines += [f"  run {each.run.number}: {each.reason}", f"    {folder.of(each.run).log}"]
        raise ReelfeedError(*lines)
    if not any(outcome.status == "success" for outcome in summary.outcomes):
        raise ReelfeedError("No run was measured. Run the recipe, with smaller sizes if memory ran out.")
