"""`reelfeed plan`."""

import argparse
import dataclasses
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from reelfeed import families, storage
from reelfeed.api import several
from reelfeed.api.plan import plan
from reelfeed.api.saved import is_saved_plan, open_as_data
from reelfeed.cli import scan
from reelfeed.cli.flags import Parser, add_settings, given, sharing_recipe
from reelfeed.cli.printing import (
    as_flags,
    count_of,
    is_distributed,
    is_first_rank,
    print_json,
    print_on_rank0,
    print_reasons,
    print_table,
    size_of,
)
from reelfeed.datasets import ScanSettings
from reelfeed.editing.plan import must_pack
from reelfeed.errors import NoSamplesError, SettingsError
from reelfeed.planning import Plan, PlanSettings
from reelfeed.planning.cleaning import count_cleaned
from reelfeed.planning.defaults import resolve_settings
from reelfeed.planning.settings import CLEANING
from reelfeed.planning.stored import refuse_other_data
from reelfeed.scheduling import Forecast, Schedule, ScheduleSettings, Shares, forecast
from reelfeed.scheduling.workload import BatchSizes
from reelfeed.settings import warn_of_unused

MODEL_HELP = (
    "A family such as wan2.1-t2v, a safetensors file, a hub id, a diffusers folder, or tiny:<family>."
)
_ORDINARY_FLAGS = {
    "the plan": ("data", "model", "config", "report", "save", "json"),
    "the samples": ("resolution", "frames", "clips", "short", "repeats", "holdout", "batch_size"),
    "raw footage": ("clean", *CLEANING, "where", "exclude"),
    "captions": ("trigger", "edits"),
}
_EXAMPLE = """\
  reelfeed plan footage/ --model wan2.1-t2v --frames 1,33 --clips chunks --clean --report report.html
"""


def add_flags(parser: Parser) -> None:
    scan.add_flags(parser)
    parser.take_several_datasets()
    parser.add_argument("--model", metavar="M", help=f"{MODEL_HELP} Without one, the plan is for pixels.")
    parser.add_argument("--report", metavar="FILE", help="Write a page that shows what will train.")
    parser.add_argument(
        "--save", metavar="DIR", help="Save the plan in this folder or URL, which can then be given as DATA."
    )
    parser.add_argument(
        "--world-size", type=int, default=1, metavar="N", help="The GPUs to forecast for. Default: 1."
    )
    add_settings(parser, PlanSettings)
    add_settings(parser, ScheduleSettings)
    parser.shorten_help(_ORDINARY_FLAGS, _EXAMPLE)


def run(args: argparse.Namespace) -> None:
    schedule = ScheduleSettings.pick(vars(args))
    if not 1 <= args.world_size <= 10**6:
        raise SettingsError(f"--world-size must be at least 1 and at most a million, not {args.world_size}.")
    entries = several.read_entries(args.data)
    folders = several.name_folders(entries) if len(entries) > 1 else [""]
    saves = [args.save and (storage.join(args.save, name) if name else args.save) for name in folders]
    stem, ending = os.path.splitext(args.report or "")
    reports = [args.report and (f"{stem}-{name}{ending}" if name else args.report) for name in folders]
    for entry, save in zip(entries, saves, strict=True):
        if args.report:
            storage.refuse_inside(args.report, entry.data, "report")
        if args.save:
            storage.refuse_inside(args.save, entry.data, "plan")
            refuse_other_data(save)
    try:
        plans = plans_from(args, entries)
    except NoSamplesError as error:
        if args.report and is_first_rank():
            from reelfeed.report import write_empty_report

            write_empty_report(error, args.report, as_flags)
            if not args.json:
                print_on_rank0(f"Report: {args.report}")
        raise
    is_packed = any(map(must_pack, plans))
    # Only these let the order decide which samples meet, and so the steps, the shares or the idle time.
    order_matters = schedule.pack or schedule.drop_last or (schedule.batches_per_step or args.world_size) > 1
    facts = {"world_size": args.world_size, "order_matters": order_matters or is_packed}
    with sharing_recipe(args, ScheduleSettings):
        warn_of_unused([schedule], facts)
    is_sized = schedule.batch_size or schedule.batch_tokens
    sizes = [None if is_sized else several.config_batch_sizes(each, schedule.pack) for each in plans]
    mix, summaries = several.mix_of(entries, plans, sizes), []
    outputs = zip(plans, mix.batch_sizes or sizes, saves, reports, folders, strict=True)
    for result, size, save, report, name in outputs:
        if save and is_first_rank():
            result.save(save)
        outlook = forecast_plan(result, schedule, args.world_size, size)
        if report and is_first_rank():
            from reelfeed.report import write_report

            write_report(result, report, outlook, as_flags, name)
        if args.json:
            lists = {name: getattr(result, name).to_pylist() for name in ("skipped", "skipped_clips")}
            summaries.append(_summarize(result, outlook) | lists)
            continue
        print_plan(result, outlook)
        if save:
            print_on_rank0(f"Saved plan: {save}")
        if report:
            print_on_rank0(f"Report: {report}")
        if mix.names:
            print_on_rank0()
    if mix.names:
        _print_together(mix, summaries, schedule.replace(pack=schedule.pack or is_packed), args.world_size)
    elif args.json:
        print_json(summaries[0])


def _print_together(
    mix: several.Mix, summaries: list[dict[str, Any]], schedule: ScheduleSettings, world_size: int
) -> None:
    """As JSON, if there are `summaries` of the datasets."""
    mixture = mix.scheduled([each.workload() for each in mix.datasets])
    num_steps = Schedule(mixture, schedule, world_size).count_steps(range(1))
    if not summaries:
        print_on_rank0(*several.describe_shares(mix), f"Together: {count_of(num_steps, 'step')} per epoch.")
        return
    rows = zip(mix.names or (), mixture.visits_per_epoch, summaries, strict=True)
    plans = [{"data": name, "samples_per_epoch": count} | summary for name, count, summary in rows]
    print_json({"steps_per_epoch": num_steps, "plans": plans})


def plans_from(args: argparse.Namespace, entries: Sequence[several.Entry]) -> list[Plan]:
    """The plan of each dataset, under its own options."""
    shared = given(args, ScanSettings, PlanSettings)
    others = {name: value for name, value in vars(args).items() if name not in shared}
    several.warn_of_overruled(entries, vars(args))

    def make(number: int) -> Plan:
        entry = entries[number]
        return plan_from(argparse.Namespace(**others | entry.over(shared) | {"data": entry.data}))

    return several.for_each(entries, shared, make)


def plan_from(args: argparse.Namespace) -> Plan:
    options, model = given(args, PlanSettings), None if args.model is None else families.load(args.model)
    if is_saved_plan(args.data):
        return open_as_data(args.data, model, given(args, ScanSettings, PlanSettings))
    # A mistake in these should not have to wait for a long scan.
    resolve_settings(options, {}, model.spec if model else None)
    return plan(scan.scan_from(args), args.model, distributed=is_distributed(), **options)


def forecast_plan(
    result: Plan, schedule: ScheduleSettings, world_size: int, batch_sizes: BatchSizes = None
) -> Forecast:
    if must_pack(result):
        schedule = dataclasses.replace(schedule, pack=True)
    return forecast(result.workload().with_batch_sizes(batch_sizes), schedule, world_size, result.group_ids)


def print_plan(result: Plan, outlook: Forecast) -> None:
    summary = _summarize(result, outlook)
    scan.print_catalog(result.catalog, result.reasons)
    print_on_rank0()
    print_table(
        ["frames", "width x height", "samples", "share", "loss weight"],
        [
            [b["frames"], f"{b['width']} x {b['height']}", f"{b['num_samples']:,}", *_percents(b)]
            for b in summary["buckets"]
        ],
    )
    if len(summary["datasets"]) > 1:
        print_on_rank0()
        print_table(
            ["dataset", "samples", "share", "loss weight"],
            [
                [number, f"{d['num_samples']:,}", *_percents(d)]
                for number, d in enumerate(summary["datasets"], 1)
            ],
        )
    print_on_rank0()
    print_reasons("Skipped", result.skipped)
    print_reasons("Clips left out", result.skipped_clips)
    print_cleaning(result)
    held_out = f", {summary['num_held_out']:,} of them held out" if summary["num_held_out"] else ""
    print_on_rank0(
        f"{count_of(len(result), 'sample')}{held_out}; {count_of(outlook.steps_per_epoch, 'step')} per epoch."
    )
    if rate := summary["audio_rate"]:
        print_on_rank0(_describe_sound(result, rate, summary["num_with_audio"], summary["num_muted"]))
    if outlook.idle_share > 0:
        print_on_rank0(f"Ranks are expected to idle {outlook.idle_share:.1%} of the time.")
    if outlook.num_dropped:
        print_on_rank0(
            f"--drop-last leaves out {count_of(outlook.num_dropped, 'sample')}, other ones in each epoch."
        )
    if summary["cache_bytes"] is not None:
        print_on_rank0(f"The cache will take about {size_of(summary['cache_bytes'])}.")


def print_cleaning(result: Plan) -> None:
    settings = result.settings
    if not settings.measures:
        return
    counts, lines = count_cleaned(result), []
    if settings.split_shots:
        lines.append(f"split at cuts, with {count_of(counts['num_short_shots'], 'shot')} too short")
    if settings.crop_borders:
        lines.append(f"borders cropped from {count_of(counts['num_cropped'], 'file')}")
    if settings.drop_duplicates:
        lines.append(f"{count_of(counts['num_copies'], 'duplicate')} dropped")
    if settings.clean:
        lines.append(
            f"{counts['num_black']:,} black and {count_of(counts['num_frozen'], 'frozen clip')} left out"
        )
    print_on_rank0(f"Cleaning: {'; '.join(lines)}.")


def _describe_sound(result: Plan, rate: int, num_audible: int, num_muted: int) -> str:
    parts = [f"{'up to ' * result.catalog.settings.trust_table}{count_of(num_audible, 'sample')} with it"]
    if num_silent := len(result) - num_audible - num_muted:
        parts.append(f"{num_silent:,} without")
    if num_muted:
        parts.append(f"{num_muted:,} muted because the plan changes their speed")
    return f"Sound at {rate:,} Hz: {', '.join(parts)}."


def _summarize(result: Plan, outlook: Forecast) -> dict[str, Any]:
    def rows(ids: NDArray[Any], shares: Shares) -> list[dict[str, Any]]:
        counts = np.bincount(ids, minlength=len(shares.samples)).tolist()
        return [
            {"num_samples": count, "sample_share": samples, "loss_share": loss}
            for count, samples, loss in zip(
                counts, shares.samples.tolist(), shares.loss_weight.tolist(), strict=True
            )
        ]

    num_audible, num_muted = result.count_sounds()
    return {
        "layout": result.catalog.layout,
        "warnings": result.catalog.warnings,
        "num_samples": len(result),
        "num_held_out": int(result.held_out.sum()),
        "audio_rate": result.settings.audio_rate or 0,
        "num_with_audio": num_audible,
        "num_muted": num_muted,
        **({"cleaning": count_cleaned(result)} if result.settings.measures else {}),
        "steps_per_epoch": outlook.steps_per_epoch,
        "idle_share": outlook.idle_share,
        "num_dropped": outlook.num_dropped,
        "cache_bytes": result.expected_cache_bytes(),
        "buckets": [
            dict(zip(("frames", "height", "width"), shape, strict=True)) | row
            for shape, row in zip(
                result.buckets.tolist(), rows(result.bucket_ids, outlook.buckets), strict=True
            )
        ],
        "datasets": rows(result.group_ids, outlook.datasets),
    }


def _percents(row: dict[str, Any]) -> list[str]:
    return [f"{row['sample_share']:.1%}", f"{row['loss_share']:.1%}"]
