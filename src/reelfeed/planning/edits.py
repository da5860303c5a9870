"""Which planned clips the timed rows of an edits table are about.

A row with a clip's own times is about that clip alone. Any other was typed by hand, or made for another
plan. It goes by overlap, and brings a warning.
"""

import dataclasses
import operator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from reelfeed.catalog.shots import Spans
from reelfeed.datasets.edited import TOLERANCE_SECONDS, fit_no_clip, why_left_out
from reelfeed.datasets.edits import name_lines
from reelfeed.datasets.records import CLIP_EDITS
from reelfeed.planning.changing import with_clip_columns, without_clips
from reelfeed.planning.clock import Ints
from reelfeed.planning.measured import MeasuredFiles
from reelfeed.planning.plan import Plan
from reelfeed.scheduling.blocks import join_ranges

UNDESCRIBED = "Clips that have no caption"

_CAPTION_SHARE = 0.5  # of a clip, which must lie within a row to get its caption
_UNWANTED_SHARE = 0.1  # of the shorter of the two. Less is taken for times that were rounded.
_LEAST_SHOT_SECONDS = 0.05  # A row that has less of a shot shows a frame of it at most.
_NO_END_SECONDS = 1e9

Floats = NDArray[np.float64]


class _Pairs(NamedTuple):
    """Clips and rows that meet."""

    clips: Ints
    edits: Ints
    is_exact: NDArray[np.bool_]
    distances: Floats
    """Between their starts, and between their ends, in seconds."""
    of_clip: Floats
    """The share of the clip that lies within the row."""
    of_row: Floats

    def best(self, counts: NDArray[np.bool_], lines: Ints) -> "_Pairs":
        """For each clip, the closest of the pairs that count."""
        order = np.lexsort((-lines[self.edits], self.distances, -self.of_clip, ~self.is_exact, self.clips))
        order = order[counts[order]]
        order = order[np.diff(self.clips[order], prepend=-1) > 0]
        return _Pairs._make(np.asarray(column)[order] for column in self)

    def are_loose(self, lines: Ints) -> NDArray[np.bool_]:
        """Whether each pair's row has the times of no clip."""
        return ~np.isin(lines[self.edits], lines[self.edits[self.is_exact]])

    def captioning(self, edits: pa.Table) -> "_Pairs":
        """The clips that get a caption, each with the row that gives it."""
        lines, has_text = edits["line"].to_numpy(), edits["captions"].is_valid().to_numpy()
        is_within = self.are_loose(lines) & (self.of_clip > _CAPTION_SHARE)
        return self.best(has_text[self.edits] & (self.is_exact | is_within), lines)


def edit_clips(plan: Plan, reasons: pa.Array | None = None) -> Plan:
    """`reasons` leave out more clips, once the rows that are about them have found them."""
    if CLIP_EDITS.name not in plan.catalog.chunks.names:
        return plan if reasons is None else without_clips(plan, reasons)
    owners, edits = _timed_rows(plan)
    name, lines = str(plan.catalog.settings.edits), edits["line"].to_numpy()
    has_text = edits["captions"].is_valid().to_numpy()
    has_verdict, is_no = edits["keep"].is_valid().to_numpy(), ~edits["keep"].fill_null(True).to_numpy()

    pairs = _find_pairs(plan, owners, edits)
    is_touched = pairs.are_loose(lines) & (np.maximum(pairs.of_clip, pairs.of_row) > _UNWANTED_SHARE)
    told = pairs.captioning(edits)
    judged = pairs.best(
        (has_verdict[pairs.edits] & pairs.is_exact) | (is_no[pairs.edits] & is_touched), lines
    )

    # The rows of a file that the scan skipped are accounted for by its reason.
    is_usable = plan.catalog.chunks.select("reason")[0].is_null().to_numpy()[owners]
    idle = np.union1d(
        np.setdiff1d(lines[is_usable & has_text & ~is_no], lines[told.edits]),
        np.setdiff1d(lines[is_usable & is_no], lines[pairs.edits[pairs.is_exact | is_touched]]),
    )
    warnings = [fit_no_clip(name, idle.tolist())] if len(idle) else []
    for chosen, effect in ((told, "get their captions"), (judged, "are left out")):
        if len(loose := chosen.edits[~chosen.is_exact]):
            warnings.append(
                f"{name_lines(name, np.unique(lines[loose]).tolist())}: no planned clip has just those "
                f"times, so the clips that they overlap {effect}: {len(loose):,}. If the options of the plan "
                "have changed, check those clips."
                + " reelfeed caption describes anew those that their rows do not fit."
                * (chosen is told)
            )

    def for_each_clip(chosen: _Pairs) -> pa.Table:
        places = np.full(len(plan), -1)
        places[chosen.clips] = chosen.edits
        return edits.take(pa.array(places, mask=places < 0))

    if len(told.clips):
        plan = _with_captions(plan, for_each_clip(told)["captions"])
    verdicts = for_each_clip(judged)
    unwanted = why_left_out(name, pc.if_else(verdicts["keep"], None, verdicts["line"]))
    plan = without_clips(plan, unwanted if reasons is None else pc.coalesce(unwanted, reasons))
    warnings += _without_captions(plan, name, owners[has_text])
    catalog = dataclasses.replace(plan.catalog, warnings=(*plan.catalog.warnings, *warnings))
    return dataclasses.replace(plan, catalog=catalog)


def borrows_caption(plan: Plan) -> NDArray[np.bool_]:
    """Whether each clip has the caption of a row that is partly about other footage.

    Such a row leaves a part of the clip out or, where shots are split, reaches into another shot.
    """
    borrows = np.zeros(len(plan), bool)
    if CLIP_EDITS.name not in plan.catalog.chunks.names:
        return borrows
    owners, edits = _timed_rows(plan)
    told = _find_pairs(plan, owners, edits).captioning(edits)
    clips, rows = told.clips[~told.is_exact], told.edits[~told.is_exact]
    is_apart = told.of_clip[~told.is_exact] < 1 - _UNWANTED_SHARE
    if plan.settings.split_shots and len(clips):
        measured = MeasuredFiles(plan.catalog, plan.settings, np.unique(owners[rows]))
        starts, ends = (edits[name].to_numpy()[rows] for name in ("start", "end"))
        spans, _, seconds = measured.shots.overlaps(
            Spans(measured.rows.searchsorted(owners[rows]), starts, ends)
        )
        is_apart |= np.bincount(spans, seconds > _LEAST_SHOT_SECONDS, len(rows)) > 1
    # A row whose own clip has been left out seems loose by now, though it gave no other its caption.
    had, given = plan.files(clips, "captions")[0].to_pylist(), edits["captions"].take(rows).to_pylist()
    borrows[clips] = is_apart & np.fromiter(map(operator.eq, had, given), bool)
    return borrows


def _timed_rows(plan: Plan) -> tuple[Ints, pa.Table]:
    """Each one's row in the catalog, and the rows."""
    lists = plan.catalog.chunks.select(CLIP_EDITS.name)[0]
    owners = np.repeat(np.arange(len(lists)), pc.list_value_length(lists).fill_null(0).to_numpy())
    return owners, pa.Table.from_struct_array(pc.list_flatten(lists).cast(CLIP_EDITS.type.value_type))


def _with_captions(plan: Plan, captions: pa.ChunkedArray) -> Plan:
    others = plan.column("captions")
    return with_clip_columns(
        plan,
        {
            "captions": pc.coalesce(captions.cast(others.type), others),
            "has_caption": pc.or_(captions.is_valid(), plan.column("has_caption")),
        },
    )


def _without_captions(plan: Plan, name: str, described_rows: Ints) -> list[str]:
    is_bare = np.isin(plan.clips.row, described_rows) & ~plan.column("has_caption").to_numpy()
    is_bare &= plan.clips.end_ticks > 0
    if not is_bare.any():
        return []
    example = plan.files(is_bare.argmax(), "path")[0][0].as_py()
    return [
        f"{UNDESCRIBED}, though {name} describes other parts of their files: {is_bare.sum():,}, "
        f"such as in {example}. Run reelfeed caption for this plan."
    ]


def _find_pairs(plan: Plan, owners: Ints, edits: pa.Table) -> _Pairs:
    ids = np.flatnonzero(np.isin(plan.clips.row, owners) & (plan.clips.end_ticks > 0))
    times = plan.whereabouts(ids)
    starts, ends = times["start_seconds"].to_numpy(), times["end_seconds"].to_numpy()
    firsts, lasts = edits["start"].fill_null(0).to_numpy(), edits["end"].fill_null(_NO_END_SECONDS).to_numpy()
    longest = np.zeros(len(plan.catalog))
    np.maximum.at(longest, plan.clips.row[ids], ends - starts)

    # Complex numbers are ordered by their real part first: here by file, and then by time.
    keys = plan.clips.row[ids] + 1j * starts
    order = np.argsort(keys, kind="stable")
    low = keys[order].searchsorted(owners + 1j * (firsts - longest[owners] - TOLERANCE_SECONDS))
    counts = keys[order].searchsorted(owners + 1j * (lasts + TOLERANCE_SECONDS), "right") - low
    clips = order[join_ranges(low.astype(np.int32), counts.astype(np.int32))]
    rows = np.repeat(np.arange(len(edits)), counts)

    own, given = (starts[clips], ends[clips]), (firsts[rows], lasts[rows])
    gaps = np.abs(np.subtract(own, given))
    is_exact = gaps.max(0) <= TOLERANCE_SECONDS
    shares = (np.where(is_exact, 1, _share_within(*each)) for each in ((own, given), (given, own)))
    return _Pairs(ids[clips], rows, is_exact, gaps.sum(0), *shares)


def _share_within(inner: tuple[Floats, Floats], outer: tuple[Floats, Floats]) -> Floats:
    """A still that is taken from a video has no length, so it lies wholly within or without."""
    (start, end), (first, last) = inner, outer
    shared = np.maximum(0, np.minimum(end, last) - np.maximum(start, first))
    shares = np.where(end > start, shared / np.maximum(end - start, 1e-9), (first <= start) & (start < last))
    return np.asarray(shares.round(6), np.float64)
