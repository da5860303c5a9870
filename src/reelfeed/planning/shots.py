"""Letting each shot stand for a video, and telling which clips cross a cut."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike, NDArray

from reelfeed.datasets.records import skip_where
from reelfeed.planning.clips import IS_SHOT, LONGER_OR_PADDED, SHORT_SHOT
from reelfeed.planning.clock import Ints
from reelfeed.planning.columns import replace_columns
from reelfeed.planning.measured import MeasuredFiles
from reelfeed.planning.plan import SKIPPED_CLIPS
from reelfeed.planning.table import ClipTable
from reelfeed.tables import Chunks, TableChunks, spill

_LEAST_SHARED_SECONDS = 0.002  # Less of a shot lies within a row's times only because those were rounded.
_IN_NO_SHOT = "No shot lies within its start and end times. Correct them."


class Stretches(NamedTuple):
    """What is cut in place of a catalog's rows: one for each shot of a video, and one for any other file."""

    files: pa.Table
    rows: Ints
    """Each one's row in the catalog."""
    parts: Ints
    """Its number among its file's shots, from 1. It is 0 for any other file."""
    times: NDArray[np.float64]
    """(N, 2): its start and end in seconds, with the margins."""

    @classmethod
    def whole(cls, files: pa.Table) -> "Stretches":
        rows = np.arange(len(files))
        return cls(files, rows, 0 * rows, np.broadcast_to(np.nan, (len(files), 2)))

    def reasons_of_files(self, reasons: pa.ChunkedArray) -> pa.ChunkedArray:
        """From why each stretch gave no clip, to why each file gave none."""
        firsts = np.flatnonzero(np.diff(self.rows, prepend=-1))
        is_used = np.logical_or.reduceat(np.asarray(reasons.is_null()), firsts)
        own = pc.if_else(is_used, None, reasons.take(firsts))
        return pc.if_else(_is_short(own), f"None of its shots is long enough. {LONGER_OR_PADDED}", own)

    def short_shots(self, files: Chunks, reasons: pa.ChunkedArray, unless_rows: Ints) -> pa.Table:
        short = np.flatnonzero(np.asarray(_is_short(reasons)) & ~np.isin(self.rows, unless_rows))
        paths = files.take(self.rows[short], "path")[0]
        return pa.table([paths, *self.times[short].T, reasons.take(short)], SKIPPED_CLIPS.names).cast(
            SKIPPED_CLIPS
        )


def _is_short(reasons: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.starts_with(reasons, SHORT_SHOT).fill_null(False)


def split_shots(files: pa.Table, measured: MeasuredFiles) -> Stretches:
    """`files` has the columns that cutting needs, for every row of the catalog."""
    shots, ranges = measured.shots, measured.ranges
    is_video = (
        pc.and_(pc.equal(files["kind"], "video"), files["reason"].is_null()).fill_null(False).to_numpy()
    )
    is_video = is_video & np.isin(np.arange(len(files)), measured.rows)
    owners, places, seconds = shots.overlaps(ranges)
    counts = is_video[measured.rows[owners]] & (seconds > _LEAST_SHARED_SECONDS)
    owners, places = owners[counts], places[counts]
    others = np.setdiff1d(np.arange(len(files)), measured.rows[owners])
    rows = np.append(measured.rows[owners], others)
    order = np.argsort(rows, kind="stable")

    def spread(values: ArrayLike, otherwise: float) -> NDArray[np.float64]:
        return np.append(values, np.full(len(others), otherwise))[order]

    def within_ranges(start_edge: str, end_edge: str) -> NDArray[np.float64]:
        starts = np.fmax(shots.times(start_edge)[places], ranges.starts[owners])
        ends = np.fmin(shots.times(end_edge)[places], ranges.ends[owners])
        return np.stack([spread(starts, np.nan), spread(np.maximum(starts, ends), np.nan)], axis=1)

    # A video without a transition keeps its own times, and so its clips and their keys in a cache.
    times, inner = within_ranges("start", "end"), within_ranges("inner_start", "inner_end")
    num_frames = files["num_frames"].to_numpy()[measured.rows[owners]]
    is_first = spread(shots.values("start_frame")[places] == 0, 1) > 0
    is_last = spread(shots.values("end_frame")[places] >= num_frames, 1) > 0
    rows, parts = rows[order], spread(places - shots.firsts[owners] + 1, 0).astype(np.int64)
    table = spill(TableChunks(files).walk(rows))
    table = replace_columns(
        skip_where(table, pa.array(is_video[rows] & (parts == 0)), _IN_NO_SHOT),
        start_seconds=pc.if_else(is_first, table["start_seconds"], inner[:, 0]),
        end_seconds=pc.if_else(is_last, table["end_seconds"], inner[:, 1]),
        **{IS_SHOT: pa.array(~(is_first & is_last))},
    )
    return Stretches(table, rows, parts, times)


def crosses_cut(plan: ClipTable, clip_ids: ArrayLike) -> NDArray[np.bool_]:
    """Whether each clip shows more than one shot, or a transition. It measures their files if it must."""
    clips = plan.clips.take(np.asarray(clip_ids, np.int64))
    crosses = (clips.valid_frames > 1) & (clips.end_ticks > 0)
    clips = clips.take(np.flatnonzero(crosses))
    measured = MeasuredFiles(plan.catalog, plan.settings, np.unique(clips.row))
    shots, spans = measured.shots, measured.spans(clips)
    owners, places, _ = shots.overlaps(spans)
    holds = (shots.starts[places] <= spans.starts[owners]) & (spans.ends[owners] <= shots.ends[places])
    crosses[crosses] = (np.bincount(owners, holds, len(clips.row)) == 0) & (shots.counts[spans.files] > 0)
    return np.asarray(crosses)
