"""From a catalog to a plan."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from reelfeed.catalog import Catalog
from reelfeed.catalog.scoring import VERDICTS, pick_parts
from reelfeed.errors import SettingsError
from reelfeed.families import FrameRule, Model, ModelSpec
from reelfeed.planning.buckets import choose_sizes, why_too_small
from reelfeed.planning.cleaning import as_measured, clean_plan, measure_for_plan
from reelfeed.planning.clips import IS_SHOT, Clips, VideoCutter, image_clips, require_few_enough
from reelfeed.planning.clock import Clock, Ints
from reelfeed.planning.defaults import resolve_settings
from reelfeed.planning.edits import edit_clips
from reelfeed.planning.plan import Plan, held_out
from reelfeed.planning.settings import PlanSettings
from reelfeed.planning.shots import Stretches, split_shots
from reelfeed.planning.table import ClipTable
from reelfeed.tables import byte_rows, in_chunks, map_chunks, places_in, spill, spill_array
from reelfeed.workers import Ranks

_TIME_COLUMNS = (
    "num_frames",
    "rate_num",
    "rate_den",
    "duration_num",
    "duration_den",
    "start_seconds",
    "end_seconds",
)


def cut_files(
    catalog: Catalog,
    model: Model | None,
    given: PlanSettings,
    *,
    reasons: pa.ChunkedArray | None = None,
    times: Mapping[str, pa.Array] | None = None,
    ranks: Ranks | None = None,
) -> Plan:
    """Each usable file as samples of its own, under the settings that the user gave.

    `reasons` rules out more files than the catalog does, and `times` stands in for its starts and ends.
    Both have a row for each of the catalog's. The `ranks` share any measuring.
    """
    spec = model.spec if model else None
    settings = resolve_settings(given, {}, spec)
    files = _files_to_cut(
        catalog, settings, dict(times or {}) | ({} if reasons is None else {"reason": reasons})
    )
    if not settings.measures:
        clips, sizes, reasons = _cut(files, catalog, given, spec)
        return edit_clips(assemble(ClipTable.of(catalog, settings, clips, sizes), model, reasons))

    measured = measure_for_plan(catalog, settings, files, ranks or Ranks())
    files = as_measured(files, measured, settings)
    stretches = split_shots(files, measured) if settings.split_shots else Stretches.whole(files)
    clips, sizes, reasons = _cut(stretches.files, catalog, given, spec)
    table = ClipTable.of(catalog, settings, clips._replace(row=stretches.rows[clips.row]), sizes)
    plan = assemble(table, model, stretches.reasons_of_files(reasons))
    plan, clip_reasons, copies = clean_plan(plan, measured, stretches.parts[clips.row])
    plan.skipped_clips = stretches.short_shots(catalog.chunks, reasons, unless_rows=copies)
    return edit_clips(plan, clip_reasons)


def _files_to_cut(catalog: Catalog, settings: PlanSettings, stand_ins: Mapping[str, pa.Array]) -> pa.Table:
    chunks = catalog.chunks
    files = chunks.select("reason", "group", "kind", "height", "width", "size_bytes", *_TIME_COLUMNS)
    columns = dict(zip(files.column_names, files.columns, strict=True)) | dict(stand_ins)
    if settings.audio_rate and "audio_error" in chunks.names and chunks.count("audio_error"):
        columns["reason"] = map_chunks(_with_sound_errors, columns["reason"], chunks.select("audio_error")[0])
    if VERDICTS in chunks.names and not settings.split_shots:  # Files of which only some shots pass
        rows = np.arange(len(files))
        verdicts = pick_parts(chunks.select(VERDICTS)[0], rows, 0 * rows).cast(pa.string())
        columns["reason"] = map_chunks(pc.coalesce, columns["reason"], verdicts)
    return pa.table(columns)


def _cut(
    files: pa.Table, catalog: Catalog, given: PlanSettings, spec: ModelSpec | None
) -> tuple[Clips, Iterator[Ints], pa.ChunkedArray]:
    """The clips of these rows, their sizes (N, 2) in pieces, and why each row gives none or null."""
    clock = Clock.of(resolve_settings(given, {}, spec))
    # In musubi's target_frames, a length of 1 asks for stills from videos. In `frames`, it is for images.
    by_group = [
        (resolve_settings(given, own, spec), "every_length" in own and not given.frames)
        for own in catalog.groups
    ]
    why_not: list[pa.Array] = []

    def cut_chunks() -> Iterator[pa.Table]:
        first_row = num_clips = 0
        for chunk in in_chunks(files):
            cutter = _FileCutter(chunk.combine_chunks(), spec, clock)
            groups = np.where(chunk["reason"].is_null(), chunk["group"], -1)
            parts: list[tuple[Clips, Ints]] = []
            for group, choices in enumerate(by_group):
                for part in cutter.cut(np.flatnonzero(groups == group), *choices):
                    parts.append(part)
                    require_few_enough(num_clips := num_clips + len(part[1]))
            clips, sizes = Clips.join([own for own, _ in parts]), np.concatenate([own for _, own in parts])
            table = pa.table(
                clips._replace(row=clips.row + first_row)._asdict()
                | {"height": sizes[:, 0], "width": sizes[:, 1]}
            )
            why_not.append(pc.coalesce(chunk["reason"], cutter.reasons()).dictionary_encode())
            first_row += len(chunk)
            yield table.take(np.argsort(clips.row, kind="stable"))

    cut = spill(cut_chunks())
    clips = Clips(*(spill_array([part.to_numpy() for part in cut[name].chunks]) for name in Clips._fields))
    sizes = (np.stack([chunk["height"], chunk["width"]], axis=1) for chunk in in_chunks(cut))
    return clips, sizes, spill(pa.table({"reason": some.cast(pa.string())}) for some in why_not)[0]


def _with_sound_errors(reasons: pa.Array, errors: pa.Array) -> pa.Array:
    remedy = "`audio_rate=0` uses its picture alone."
    return pc.coalesce(reasons, pc.binary_join_element_wise(errors, remedy, " "))


def assemble(table: ClipTable, model: Model | None, reasons: pa.ChunkedArray) -> Plan:
    """The plan in which each clip is a sample."""
    repeats, is_held_out, num_visits = [], [], 0
    for files in table.catalog.chunks.walk(table.clips.row, "repeats", "content_hash"):
        own = files["repeats"].to_numpy().astype(np.int64) * table.settings.repeats
        num_visits += int(own.sum())
        repeats.append(own.astype(np.int32))
        is_held_out.append(held_out(byte_rows(files["content_hash"]), table.settings.holdout))
    if num_visits > np.iinfo(np.int32).max:
        raise SettingsError(f"An epoch of {num_visits:,} visits is past the limit of 2^31. Lower `repeats`.")
    return Plan(
        **fields_as_dict(table),
        model=model,
        spec=model.spec if model else None,
        repeats=np.concatenate(repeats),
        held_out=np.concatenate(is_held_out),
        reasons=reasons,
    )


def fields_as_dict(table: ClipTable) -> dict[str, Any]:
    """For building a subclass. `dataclasses.asdict` would copy every array."""
    return {field.name: getattr(table, field.name) for field in dataclasses.fields(table) if field.init}


class _FileCutter:
    """Cuts rows of a catalog into samples, and keeps the reason of each row that gives none."""

    def __init__(self, table: pa.Table, spec: ModelSpec | None, clock: Clock) -> None:
        self.clock = clock
        self._table, self._spec = table, spec
        self._times = table.select(_TIME_COLUMNS)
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
        """For every row: why `cut` made no clip of it, or null."""
        places = places_in(np.concatenate(self._skipped_rows), len(self._table))
        return pa.chunked_array(self._skip_reasons, pa.string()).take(places)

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
        is_shot = self._numbers(IS_SHOT)[rows[short]] if IS_SHOT in self._table.column_names else 0 * short
        self._skip(rows[short], list(map(cutter.why_too_short, short.tolist(), (is_shot > 0).tolist())))
        return clips._replace(row=rows[clips.row])

    def _skip(self, rows: Ints, reasons: list[str]) -> None:
        self._skipped_rows.append(rows)
        self._skip_reasons.append(pa.array(reasons, pa.string()))

    def _numbers(self, column: str) -> Ints:
        return np.asarray(self._table[column].cast(pa.int64()).fill_null(0).to_numpy(), np.int64)
