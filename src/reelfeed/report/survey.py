"""What the measuring pass says about as many of a plan's files as can be measured quickly."""

import dataclasses
import functools

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from reelfeed.catalog.measuring import measure_rows, why_unmeasurable
from reelfeed.catalog.shelf import Shelf
from reelfeed.catalog.shots import Shots, Spans
from reelfeed.datasets.filters import SCORES
from reelfeed.planning import Plan
from reelfeed.planning.shots import crosses_cut
from reelfeed.report.choosing import Ints, Mask, without_repeats
from reelfeed.report.statuses import Floats

MAX_FILES = 2000
MAX_NEW_FILES = 500
MAX_NEW_PIXELS = 15 * 60 * 25 * 1280 * 720  # a quarter of an hour at 720p
_LEAST_FRAME_PIXELS = 640 * 360  # A smaller frame takes about as long.
_LEAST_BORDER_SHARE = 0.04


@dataclasses.dataclass(frozen=True)
class Survey:
    plan: Plan
    rows: Ints
    """Of the catalog, rising."""
    measured: pa.Table | None
    """What `measure_rows` gave for them. None if the files cannot be measured."""
    fingerprints: Shelf

    @classmethod
    def of(cls, plan: Plan, sample_order: Ints) -> "Survey":
        """Of the first files in this order. Those that were measured before cost nothing."""
        catalog, fingerprints = plan.catalog, Shelf()
        if catalog.encoded or why_unmeasurable(catalog.settings, catalog.chunks):
            return cls(plan, np.empty(0, np.int64), None, fingerprints)
        measure = functools.partial(measure_rows, catalog.chunks, catalog.settings)
        rows = without_repeats(plan.clips.row[sample_order])[:MAX_FILES]
        is_known = measure(rows, recall_only=True)["box"].is_valid().to_numpy()
        rows = np.sort(rows[is_known | _are_affordable(plan, rows)])
        return cls(plan, rows, measure(rows, fingerprints=fingerprints), fingerprints)

    @functools.cached_property
    def places(self) -> Ints:
        """For each row of the catalog, its place in `measured`. It is -1 unless measuring succeeded."""
        places = np.full(len(self.plan.catalog), -1)
        if self.measured is not None:
            is_read = self.measured["box"].is_valid().to_numpy()
            places[self.rows[is_read]] = np.flatnonzero(is_read)
        return places

    @property
    def errors(self) -> dict[int, str]:
        reasons = [] if self.measured is None else self.measured["reason"].to_pylist()
        return {row: reason for row, reason in zip(self.rows.tolist(), reasons, strict=True) if reason}

    @functools.cached_property
    def shots(self) -> Shots:
        return Shots(self.measured)

    @functools.cached_property
    def sample_ids(self) -> Ints:
        """Those of the measured files."""
        return np.flatnonzero(self.places[self.plan.clips.row] >= 0)

    def samples_of(self, row: int) -> Ints:
        return np.arange(*self._sample_rows.searchsorted(np.array([row, row + 1], self._sample_rows.dtype)))

    def border_shares(self) -> Floats:
        """For each row of the catalog, how much of its frame is borders. NaN unless it was measured."""
        shares = np.full(len(self.plan.catalog), np.nan)
        if self.measured is not None:
            sizes = self.plan.catalog.chunks.take(self.rows, "width", "height")
            inner = [pc.list_element(self.measured["box"], side).to_numpy() for side in (2, 3)]
            shares[self.rows] = 1 - (inner[0] / sizes[0].to_numpy()) * (inner[1] / sizes[1].to_numpy())
        return np.where(shares < _LEAST_BORDER_SHARE, 0, shares)

    @functools.cached_property
    def crosses_cut(self) -> Mask:
        crosses = np.zeros(len(self.plan), bool)
        if len(self.sample_ids):
            crosses[self.sample_ids] = crosses_cut(self.plan, self.sample_ids)
        return crosses

    def clip_values(self, name: str) -> Floats:
        """For each sample, the mean of a score or a flag over the shots that it shows, or else NaN."""
        values = np.full(len(self.plan), np.nan)
        if len(self.sample_ids):
            values[self.sample_ids] = self.shots.mean(name, self._spans)
        return values

    def file_scores(self, row: int) -> dict[str, float | None]:
        if self.measured is None or (place := self.places[row]) < 0:
            return {}
        return {name: self.measured[name][place].as_py() for name in SCORES}

    @functools.cached_property
    def _sample_rows(self) -> Ints:
        return np.asarray(self.plan.clips.row)

    @functools.cached_property
    def _spans(self) -> Spans:
        times = self.plan.whereabouts(self.sample_ids)
        starts, ends = times["start_seconds"].to_numpy(), times["end_seconds"].to_numpy()
        return Spans(self.places[self._sample_rows[self.sample_ids]], starts, ends)


def _are_affordable(plan: Plan, rows: Ints) -> Mask:
    """The first that fit. If no video does, the cheapest is taken, as raw footage is where cuts are."""
    sizes = plan.catalog.chunks.take(rows, "num_frames", "height", "width")
    frames, heights, widths = (column.to_numpy().astype(np.float64) for column in sizes.columns)
    costs, is_video = frames * np.maximum(heights * widths, _LEAST_FRAME_PIXELS), frames > 1
    fits, pixels_left = np.zeros(len(rows), bool), float(MAX_NEW_PIXELS)
    for place, cost in enumerate(costs[:MAX_NEW_FILES]):
        if cost <= pixels_left:
            fits[place], pixels_left = True, pixels_left - cost
    if is_video.any() and not (fits & is_video).any():
        fits[np.where(is_video, costs, np.inf).argmin()] = True
    return fits
