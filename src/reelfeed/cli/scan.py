"""`reelfeed scan`."""

import argparse

import pyarrow as pa
import pyarrow.compute as pc

from reelfeed import storage
from reelfeed.api.scan import scan
from reelfeed.catalog import Catalog
from reelfeed.catalog.filtering import audio_flags, has_any_caption
from reelfeed.cli.flags import add_settings, given
from reelfeed.cli.printing import (
    as_flags,
    count_of,
    is_distributed,
    print_json,
    print_on_rank0,
    print_reasons,
)
from reelfeed.datasets import ScanSettings
from reelfeed.datasets.captions import default_caption
from reelfeed.datasets.probes import SOUND_COLUMNS
from reelfeed.datasets.records import CLIP_EDITS
from reelfeed.errors import NoSamplesError


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "data",
        metavar="DATA",
        help="A folder, list, table, TOML or tar file, pattern of tars, URL or hub dataset.",
    )
    parser.add_argument("--json", action="store_true", help="Print one JSON object instead of text.")
    add_settings(parser, ScanSettings)


def run(args: argparse.Namespace) -> None:
    try:
        catalog = scan_from(args)
    except NoSamplesError as error:
        if args.json:
            print_json(
                {
                    "files": [
                        {**file, "status": "skipped", "captions": []} for file in error.skipped.to_pylist()
                    ]
                }
            )
        raise
    if args.json:
        table = catalog.table
        files = table.select(
            [
                "path",
                "reason",
                "captions",
                "label",
                "repeats",
                "kind",
                "width",
                "height",
                "num_frames",
                "audio_error",
            ]
        )
        files = files.append_column("has_audio", audio_flags(table))
        files = files.add_column(1, "status", pc.if_else(pc.is_null(table["reason"]), "ok", "skipped"))
        print_json({"layout": catalog.layout, "warnings": catalog.warnings, "files": files.to_pylist()})
    else:
        print_catalog(catalog)
        print_reasons("Skipped", catalog.skipped)


def scan_from(args: argparse.Namespace) -> Catalog:
    return scan(args.data, distributed=is_distributed(), **given(args, ScanSettings))


def print_catalog(catalog: Catalog, reasons: pa.ChunkedArray | None = None) -> None:
    """With a plan's `reasons`, a file that gives no sample is not said to lack a caption."""
    names = {"kind", "has_caption", "reason", CLIP_EDITS.name, *SOUND_COLUMNS} & set(catalog.chunks.names)
    files = catalog.chunks.select(*names)
    usable = files.filter(files["reason"].is_null())
    num_videos = _count(pc.equal(usable["kind"], "video"))
    where = "in" if catalog.messages is None else "as the targets and sources of"
    print_on_rank0(
        f"Found {count_of(num_videos, 'video')} and {count_of(len(usable) - num_videos, 'image')} "
        f"{where} {storage.abridged(catalog.data)} (layout: {catalog.layout})."
    )
    if num_with_sound := _count(audio_flags(usable)):
        print_on_rank0(f"With sound: {num_with_sound:,} of {count_of(num_videos, 'video')}.")
    if "audio_error" in names and len(unheard := usable.filter(usable["audio_error"].is_valid())):
        print_on_rank0(
            f"The sound of {count_of(len(unheard), 'video')} cannot be read. "
            "A plan with sound lists why, and skips such files."
        )
    used = usable if reasons is None else files.filter(reasons.is_null())
    if num_uncaptioned := int((~has_any_caption(used)).sum()):  # A plan warns of single clips.
        settings, stand_in = catalog.settings, "the name"
        if settings.default_caption is not None:
            stand_in = repr(default_caption(settings, settings.regularization))
        elif settings.trigger and not settings.regularization and catalog.layout != "kohya":
            stand_in = "the trigger"
        print_on_rank0(f"No caption for {count_of(num_uncaptioned, 'file')}: {stand_in} stands in.")
    for warning in catalog.warnings:
        print_on_rank0(f"Warning: {as_flags(warning)}")


def _count(flags: pa.ChunkedArray) -> int:
    return int(pc.sum(flags, min_count=0).as_py())
