"""`reelfeed encode`."""

import argparse
import dataclasses

import pyarrow as pa

from reelfeed.api.encode import encode_with_report
from reelfeed.api.saved import is_saved_plan
from reelfeed.cache import Cache
from reelfeed.cli import plan, scan
from reelfeed.cli.flags import add_settings
from reelfeed.cli.printing import is_distributed, print_json, print_on_rank0, print_reasons
from reelfeed.encoding import EncodeReport, EncodeSettings
from reelfeed.errors import SettingsError
from reelfeed.planning import PlanSettings
from reelfeed.workers import Ranks

_LIMITS = {"decode": "decoding (more cores would help)", "vae": "the VAE", "write": "writing to the cache"}


def add_flags(parser: argparse.ArgumentParser) -> None:
    scan.add_flags(parser)
    parser.add_argument("--model", metavar="M", help=f"{plan.MODEL_HELP} A saved plan knows its own.")
    parser.add_argument("--cache", required=True, metavar="DIR", help="The cache's folder or URL.")
    add_settings(parser, PlanSettings)
    add_settings(parser, EncodeSettings)


@Ranks.together(distributed=True)  # One call, so that the ranks are also watched while they plan.
def run(args: argparse.Namespace) -> None:
    settings = EncodeSettings.pick(vars(args))
    if args.model is None and not is_saved_plan(args.data):
        raise SettingsError("--model is required, unless DATA is a saved plan.")
    planned = plan.plan_from(args)
    if not args.json:
        scan.print_catalog(planned.catalog)
        print_reasons("Skipped", planned.skipped)
    cache, report = encode_with_report(planned, args.cache, settings, is_distributed())
    if args.json:
        about = {"manifest": cache.name, "limit": report.limit, "skipped": planned.skipped.to_pylist()}
        print_json(dataclasses.asdict(report) | about)
    else:
        print_encoded(cache, report)


def print_encoded(cache: Cache, report: EncodeReport) -> None:
    print_reasons("Failed, and left out", pa.Table.from_pylist(report.failed))
    print_on_rank0(f"Latents: {report.latents_encoded:,} encoded, {report.latents_reused:,} reused.")
    print_on_rank0(f"Texts: {report.texts_encoded:,} encoded, {report.texts_reused:,} reused.")
    if report.clips_per_second and report.limit:
        print_on_rank0(
            f"{report.clips_per_second:.3g} clips per second; the limit was {_LIMITS[report.limit]}."
        )
    print_on_rank0(f"Manifest {cache.name} in {cache.location}")
