"""What measurements change in a plan: sizes without borders, copies, and clips that are black or frozen."""

import dataclasses
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from reelfeed.catalog import Catalog
from reelfeed.catalog.copies import find_copied_rows
from reelfeed.catalog.filtering import COLUMN
from reelfeed.catalog.scoring import PARTS, pick_parts
from reelfeed.datasets.records import skip_where
from reelfeed.planning.changing import with_clip_columns, without_clips
from reelfeed.planning.clips import SHORT_SHOT
from reelfeed.planning.clock import Ints
from reelfeed.planning.columns import replace_columns
from reelfeed.planning.measured import MeasuredFiles
from reelfeed.planning.plan import Plan, held_out
from reelfeed.planning.settings import PlanSettings
from reelfeed.planning.table import BOX
from reelfeed.tables import TableChunks, byte_rows, in_pieces, places_in, spill
from reelfeed.workers import Ranks

# A saved plan has no other record of these causes, so their wording is a part of its format.
_COPY, _KEPT = "It is a copy of ", ", which `drop_duplicates` keeps."
_BLACK = "The picture is black, so `clean` leaves it out."
_FROZEN = "The picture never changes, so `clean` leaves it out."
MOST_BAD_SHARE = 0.5  # of a clip's time


def measure_for_plan(
    catalog: Catalog, settings: PlanSettings, files: pa.Table, ranks: Ranks
) -> MeasuredFiles:
    """Only the files that the settings need. `files` has the reasons of those that are out already."""
    compares = bool(settings.drop_duplicates or settings.holdout)
    is_due = files["reason"].is_null()
    if not (compares or settings.crop_borders or settings.clean):
        is_due = pc.and_(is_due, pc.equal(files["kind"], "video"))
    if settings.max_file_bytes:
        is_due = pc.and_(is_due, pc.less_equal(files["size_bytes"], settings.max_file_bytes))
    return MeasuredFiles(catalog, settings, np.flatnonzero(is_due.fill_null(False)), ranks, compares)


def as_measured(files: pa.Table, measured: MeasuredFiles, settings: PlanSettings) -> pa.Table:
    """A catalog's columns with the reasons of the files that failed, and the sizes that buckets follow."""
    found = measured.table.select(["reason", "box"]).take(places_in(measured.rows, len(files)))
    files = skip_where(files, found["reason"].is_valid(), found["reason"])
    if not settings.crop_borders:
        return files
    sides = {"width": 2, "height": 3}
    return replace_columns(
        files,
        **{name: pc.coalesce(pc.list_element(found["box"], at), files[name]) for name, at in sides.items()},
    )


def clean_plan(plan: Plan, measured: MeasuredFiles, parts: Ints) -> tuple[Plan, pa.Array, Ints]:
    """A plan that has just been cut, with its clips' boxes and scores and without copies.

    `parts` is each clip's, as `Stretches` counts them. This also gives why each clip that is left has yet to
    be left out or null, and the rows of the copies.
    """
    settings, catalog = plan.settings, plan.catalog.chunks
    reasons = _black_or_frozen(plan, measured) if settings.clean else pa.nulls(len(plan), pa.string())
    columns = {}
    for name in catalog.names if settings.split_shots else ():
        if name.startswith(PARTS):
            values = pick_parts(catalog.select(name)[0], plan.clips.row, parts)
            if name.startswith(PARTS + COLUMN):
                columns[name.removeprefix(PARTS)] = values.fill_null(np.nan)
            else:
                reasons = pc.coalesce(values.cast(pa.string()), reasons)
    if np.isin(plan.clips.row, measured.rows).all():  # A saved plan can then be filtered without its footage.
        columns |= measured.scores(plan.clips)
    if settings.crop_borders:
        boxes = TableChunks(measured.table).take(measured.rows.searchsorted(plan.clips.row), "box")[0]
        flat = pc.list_flatten(boxes).combine_chunks()
        if (flat.to_numpy().reshape(-1, 4) != plan.boxes(np.arange(len(plan)))).any():
            columns[BOX] = pa.FixedSizeListArray.from_arrays(flat, 4)
    plan = with_clip_columns(plan, columns) if columns else plan
    return _settle_copies(plan, measured, reasons)


def _black_or_frozen(plan: Plan, measured: MeasuredFiles) -> pa.Array:
    """A single frame of a frozen shot is a good picture."""
    spans = measured.spans(plan.clips)
    is_black, is_frozen = (
        measured.shots.mean(name, spans) > MOST_BAD_SHARE for name in ("is_black", "is_frozen")
    )
    codes = np.where(is_black, 1, 2 * (is_frozen & (plan.clips.frames > 1)))
    return pa.array([None, _BLACK, _FROZEN]).take(codes)


def _settle_copies(plan: Plan, measured: MeasuredFiles, reasons: pa.Array) -> tuple[Plan, pa.Array, Ints]:
    """Only files that give a sample compete, so none is dropped for a copy that is of no use."""
    if measured.fingerprints is None or not reasons.null_count:
        return plan, reasons, np.empty(0, np.int64)
    files, rows = plan.catalog.chunks, np.unique(plan.clips.row[np.asarray(reasons.is_null())])
    found = TableChunks(measured.table).walk(
        measured.rows.searchsorted(rows), "box", "sharpness", "fingerprint"
    )
    groups, keepers = np.tile(np.arange(len(files)), (2, 1))
    groups[rows], keepers[rows] = find_copied_rows(files, rows, spill(found), measured.fingerprints)
    hashes = files.walk(groups[plan.clips.row], "content_hash")
    sides = [held_out(byte_rows(some[0]), plan.settings.holdout) for some in hashes]
    plan = dataclasses.replace(plan, held_out=np.concatenate(sides))
    if not plan.settings.drop_duplicates:
        return plan, reasons, rows[:0]
    is_copy = keepers[plan.clips.row] != plan.clips.row
    kept = files.take(keepers[plan.clips.row[is_copy]], "path")[0].cast(pa.string()).combine_chunks()
    texts = pc.binary_join_element_wise(_COPY, kept, _KEPT, "")
    plan = without_clips(plan, texts.take(pa.array(np.cumsum(is_copy) - 1, mask=~is_copy)), is_listed=False)
    return plan, reasons.filter(~is_copy), rows[keepers[rows] != rows]


def kept_paths(reasons: pa.ChunkedArray) -> pa.ChunkedArray:
    """For each file's reason, the path that is kept in its place if it is a copy, or else null."""
    paths = pc.utf8_slice_codeunits(reasons, len(_COPY), -len(_KEPT))
    return pc.if_else(pc.starts_with(reasons, _COPY), paths, None)


def count_cleaned(plan: Plan) -> dict[str, int]:
    """What the options that measure have done to a plan. It measures nothing."""

    def count(reasons: pa.ChunkedArray, start: str) -> int:
        return int(pc.sum(pc.starts_with(reasons, start), min_count=0).as_py())

    def cropped_rows() -> Iterator[Ints]:
        for ids in in_pieces(np.arange(len(plan) if plan.is_cropped else 0)):
            yield np.unique(plan.clips.row[ids][plan.has_borders(ids)])

    left_out = plan.skipped_clips["reason"]
    return {
        "num_short_shots": count(left_out, SHORT_SHOT),
        "num_cropped": len(np.unique(np.concatenate(list(cropped_rows())))),
        "num_copies": count(plan.reasons, _COPY),
        "num_black": count(left_out, _BLACK),
        "num_frozen": count(left_out, _FROZEN),
    }
