"""`reelfeed encode`."""

import argparse
import dataclasses
import os
import re
from typing import Any

import pyarrow as pa

from reelfeed import storage
from reelfeed.api import several
from reelfeed.api.encode import encode_with_report
from reelfeed.api.saved import is_saved_plan
from reelfeed.cache import Cache
from reelfeed.cache.parts import as_ranges
from reelfeed.cli import plan, scan
from reelfeed.cli.flags import Parser, add_settings
from reelfeed.cli.printing import is_distributed, print_json, print_on_rank0, print_reasons
from reelfeed.encoding import EncodeReport, EncodeSettings
from reelfeed.encoding.parts import checked_part
from reelfeed.errors import SettingsError
from reelfeed.planning import Plan, PlanSettings
from reelfeed.workers import Ranks

_LIMITS = {"decode": "decoding (more cores would help)", "vae": "the VAE", "write": "writing to the cache"}


def add_flags(parser: Parser) -> None:
    scan.add_flags(parser)
    parser.take_several_datasets()
    parser.add_argument("--model", metavar="M", help=f"{plan.MODEL_HELP} A saved plan knows its own.")
    parser.add_argument("--cache", required=True, metavar="DIR", help="The cache's folder or URL.")
    parser.add_argument(
        "--part",
        metavar="I/N",
        help="Encode only part I of N, counted from 0, as in 7/500. Each part is a job of its own, and the "
        "cache is whole when all have finished.",
    )
    add_settings(parser, PlanSettings)
    add_settings(parser, EncodeSettings)


@Ranks.together(distributed=True)  # One call, so that the ranks are also watched while they plan.
def run(args: argparse.Namespace) -> None:
    settings, entries = EncodeSettings.pick(vars(args)), several.read_entries(args.data)
    if args.model is None and not all(is_saved_plan(entry.data) for entry in entries):
        raise SettingsError("--model is required, unless DATA is a saved plan.")
    part = None if args.part is None else _parse_part(args.part)
    if part:  # Each of srun's tasks may have a part of its own. Only torchrun's ranks share one.
        os.environ.pop("SLURM_STEP_NUM_TASKS", None)
    for entry in entries:
        storage.refuse_inside(args.cache, entry.data, "cache")
    plans, caches = plan.plans_from(args, entries), [args.cache]
    if len(entries) > 1:
        caches = [storage.join(args.cache, name) for name in several.name_folders(entries)]
    results = several.for_each(entries, {}, lambda n: _encode(plans[n], caches[n], settings, part, args.json))
    if args.json and len(entries) > 1:
        rows = zip(entries, caches, results, strict=True)
        print_json({"caches": [{"data": entry.data, "cache": cache} | own for entry, cache, own in rows]})
    elif args.json:
        print_json(results[0])


def _encode(
    planned: Plan, location: str, settings: EncodeSettings, part: tuple[int, int] | None, as_json: bool
) -> dict[str, Any]:
    """Prints how it went, or returns that for JSON."""
    # Every part would list the same files, which takes time in proportion to the whole plan.
    skipped = planned.skipped if part is None or part[0] == 0 else None
    if not as_json and skipped is not None:
        scan.print_catalog(planned.catalog, planned.reasons)
        print_reasons("Skipped", skipped)
        print_reasons("Clips left out", planned.skipped_clips)
        plan.print_cleaning(planned)
    cache, report = encode_with_report(planned, location, settings, is_distributed(), part)
    if as_json:
        about = {
            "manifest": None if cache is None else cache.name,
            "limit": report.limit,
            "skipped": None if skipped is None else skipped.to_pylist(),
            "skipped_clips": None if skipped is None else planned.skipped_clips.to_pylist(),
        }
        return dataclasses.asdict(report) | about
    print_encoded(cache, report)
    return {}


def _parse_part(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"(\d{1,9})/(\d{1,9})", text.strip())):
        raise SettingsError(f"--part takes a part's number and the number of parts, as 7/500, not {text!r}.")
    return checked_part((int(match[1]), int(match[2])))


def print_encoded(cache: Cache | None, report: EncodeReport) -> None:
    print_reasons("Failed, and left out", pa.Table.from_pylist(report.failed))
    print_on_rank0(f"Latents: {report.latents_encoded:,} encoded, {report.latents_reused:,} reused.")
    print_on_rank0(f"Texts: {report.texts_encoded:,} encoded, {report.texts_reused:,} reused.")
    if report.clips_per_second and report.limit:
        print_on_rank0(
            f"{report.clips_per_second:.3g} clips per second; the limit was {_LIMITS[report.limit]}."
        )
    if cache is None:
        print_on_rank0(f"This part is finished. These are not: {as_ranges(report.missing_parts)}.")
    else:
        print_on_rank0(f"Manifest {cache.name} in {cache.location}")
