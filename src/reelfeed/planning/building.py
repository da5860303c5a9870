"""From a catalog to a plan."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from reelfeed.catalog import Catalog
from reelfeed.errors import SettingsError
from reelfeed.families import FrameRule, Model, ModelSpec
from reelfeed.planning.buckets import choose_sizes, why_too_small
from reelfeed.planning.clips import Clips, VideoCutter, image_clips, require_few_enough
from reelfeed.planning.clock import Clock, Ints
from reelfeed.planning.plan import ClipTable, Plan
from reelfeed.planning.settings import PlanSettings, resolve_settings
from reelfeed.tables import byte_rows

_TIME_COLUMNS = (
    "num_frames",
    "rate_num",
    "rate_den",
    "duration_num",
    "duration_den",
    "start_seconds",
    "end_seconds",
)
_ROWS_AT_ONCE = 65536  # bounds the memory of intermediate columns


def cut_files(
    catalog: Catalog,
    model: Model | None,
    given: PlanSettings,
    *,
    reasons: pa.ChunkedArray | None = None,
    times: Mapping[str, pa.Array] | None = None,
) -> Plan:
    """Each usable file as samples of its own, under the settings that the user gave.

    `reasons` rules out more files than the catalog does, and `times` stands in for its starts and ends.
    Both have a row for each of the catalog's.
    """
    spec = model.spec if model else None
    settings = resolve_settings(given, {}, spec)
    reasons = catalog.table["reason"] if reasons is None else reasons
    cutter = _FileCutter(catalog.table, times or {}, spec, Clock.of(settings))
    usable = pc.is_null(reasons).to_numpy()
    groups = catalog.table["group"].to_numpy()
    parts: list[tuple[Clips, Ints]] = []
    for group, from_dataset in enumerate(catalog.groups):
        rows = np.flatnonzero(usable & (groups == group))
        # In musubi's target_frames, a length of 1 asks for stills from videos. In `frames`, it is for images.
        with_stills = "every_length" in from_dataset and not given.frames
        for some in np.array_split(rows, len(rows) // _ROWS_AT_ONCE + 1):
            parts += cutter.cut(some, resolve_settings(given, from_dataset, spec), with_stills)
            require_few_enough(sum(len(sizes) for _, sizes in parts))
    clips, sizes = Clips.join([clips for clips, _ in parts]), np.concatenate([sizes for _, sizes in parts])
    order = np.argsort(clips.row, kind="stable")
    parts.clear()
    clips, sizes = clips.take(order), sizes[order]
    return assemble(
        ClipTable.of(catalog, settings, clips, sizes), model, pc.coalesce(reasons, cutter.reasons())
    )


def assemble(table: ClipTable, model: Model | None, reasons: pa.ChunkedArray) -> Plan:
    """The plan in which each clip is a sample."""
    files, rows, settings = table.catalog.table, table.clips.row, table.settings
    repeats = files["repeats"].to_numpy()[rows].astype(np.int64) * settings.repeats
    if repeats.sum() > np.iinfo(np.int32).max:
        raise SettingsError(
            f"An epoch of {repeats.sum():,} visits is past the limit of 2^31. Lower `repeats`."
        )
    return Plan(
        **fields_as_dict(table),
        model=model,
        spec=model.spec if model else None,
        repeats=repeats.astype(np.int32),
        held_out=held_out(byte_rows(files["content_hash"]), settings.holdout)[rows],
        reasons=reasons,
    )


def fields_as_dict(table: ClipTable) -> dict[str, Any]:
    """For building a subclass. `dataclasses.asdict` would copy every array."""
    return {field.name: getattr(table, field.name) for field in dataclasses.fields(table) if field.init}


def held_out(content_hashes: NDArray[np.uint8], share: float) -> NDArray[np.bool_]:
    """By content alone: a file's clips and copies stay on one side, whatever is added or renamed."""
    return np.ascontiguousarray(content_hashes[:, :4]).view("<u4")[:, 0] < share * 2**32


class _FileCutter:
    """Cuts rows of a catalog into samples, and keeps the reason of each row that gives none."""

    def __init__(
        self, table: pa.Table, times: Mapping[str, pa.Array], spec: ModelSpec | None, clock: Clock
    ) -> None:
        self.clock = clock
        self._table, self._spec = table, spec
        self._times = pa.table({name: times.get(name, table[name]) for name in _TIME_COLUMNS})
        self._sources = np.stack([self._numbers("height"), self._numbers("width")], axis=1)
        self._size_bytes = self._numbers("size_bytes")
        self._is_video = pc.equal(table["kind"], "video").fill_null(False).to_numpy()
        self._skipped_rows: list[Ints] = [np.empty(0, np.int64)]
        self._skip_reasons: list[pa.Array] = []

    def cut(self, rows: Ints, settings: PlanSettings, with_stills: bool) -> Iterator[tuple[Clips, Ints]]:
        """Yields clips with their sizes (M, 2)."""
        if limit := settings.max_file_bytes:
            is_large = self._size_bytes[rows] > limit
            self._skip(
                rows[is_large],
                [f"It is larger than {limit:,} bytes. Raise `max_file_bytes`."] * is_large.sum(),
            )
            rows = rows[~is_large]
        is_small = np.bincount(choose_sizes(self._sources[rows], settings)[0], minlength=len(rows)) == 0
        small, rows = rows[is_small], rows[~is_small]
        self._skip(small, [why_too_small(height, width, settings) for height, width in self._sources[small]])

        for clips in (
            self._cut_images(rows[~self._is_video[rows]], settings),
            self._cut_videos(rows[self._is_video[rows]], settings, with_stills),
        ):
            places, sizes = choose_sizes(self._sources[clips.row], settings)
            yield clips.take(places), sizes

    def reasons(self) -> pa.ChunkedArray:
        """For every row of the catalog: why `cut` made no clip of it, or null."""
        rows = np.concatenate(self._skipped_rows)
        places = np.full(len(self._table), -1)
        places[rows] = np.arange(len(rows))
        return pa.chunked_array(self._skip_reasons, pa.string()).take(pa.array(places, mask=places < 0))

    def _cut_images(self, rows: Ints, settings: PlanSettings) -> Clips:
        if self._spec and self._spec.min_frames > 1:
            self._skip(
                rows,
                [f"{self._spec.family} trains on videos only. Use a model that takes images."] * len(rows),
            )
            rows = rows[:0]
        return image_clips(len(rows), settings)._replace(row=rows)

    def _cut_videos(self, rows: Ints, settings: PlanSettings, with_stills: bool) -> Clips:
        if self._spec and self._spec.min_frames > 1 and settings.clips == "stills":
            raise SettingsError(f"{self._spec.family} trains on videos only, so `clips` cannot be 'stills'.")
        videos = self._times.take(rows)
        cutter = VideoCutter(videos, settings, self.clock, self._spec.frames if self._spec else FrameRule(1))
        clips = cutter.cut(with_stills)
        short = np.flatnonzero(np.bincount(clips.row, minlength=len(rows)) == 0)
        self._skip(rows[short], list(map(cutter.why_too_short, short.tolist())))
        return clips._replace(row=rows[clips.row])

    def _skip(self, rows: Ints, reasons: list[str]) -> None:
        self._skipped_rows.append(rows)
        self._skip_reasons.append(pa.array(reasons, pa.string()))

    def _numbers(self, column: str) -> Ints:
        return np.asarray(self._table[column].fill_null(0).to_numpy(), np.int64)
