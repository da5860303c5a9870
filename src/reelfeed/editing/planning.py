"""Planning samples of several media. The first target is cut as any file is, and the rest follow it."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from reelfeed.catalog import Catalog
from reelfeed.compat.bernini import rows as stored
from reelfeed.editing.pairing import Partners
from reelfeed.editing.plan import EditingPlan
from reelfeed.errors import SettingsError
from reelfeed.families import Model, ModelSpec
from reelfeed.planning.building import assemble, cut_files
from reelfeed.planning.clips import Clips
from reelfeed.planning.clock import Clock, Ints
from reelfeed.planning.result import Plan
from reelfeed.planning.settings import MAX_SIDE_PIXELS, PlanSettings, resolve_settings
from reelfeed.scheduling.batching import join_ranges

_UNUSED = "Every sample that it belongs to is skipped. Mend those, and it is used."
_OPTIONS_OF_STORED = ("repeats", "holdout", "max_file_bytes")


def plan_conversations(catalog: Catalog, model: Model | None, options: Mapping[str, Any]) -> Plan:
    spec = model.spec if model else None
    settings = resolve_settings(options, {}, spec)
    if settings.short == "pad" or settings.is_drawn_per_visit:
        raise SettingsError(
            "Samples with sources take fixed, whole clips. Leave out short='pad', clips='random', num_clips "
            "and spacing; a shorter length in frames, or clips='full', keeps short videos."
        )
    assert catalog.conversations is not None
    partners = Partners(catalog.table, catalog.conversations)
    partners.check(settings)
    if catalog.layout == "bernini":
        _check_stored(partners, spec, options)
        own_clips, own_sizes = _stored_clips(partners, Clock.of(settings)), partners.sizes
        reasons = partners.reasons(_UNUSED)
        firsts = np.flatnonzero(partners.is_lead & pc.is_null(reasons).to_numpy()[partners.leads])
        leads = assemble(catalog, model, settings, own_clips.take(firsts), own_sizes[firsts], reasons)
    else:
        partners.pair(settings)
        by_group = [resolve_settings(options, from_layout, spec) for from_layout in catalog.groups]
        own_clips, own_sizes = _reference_clips(partners, by_group, spec)
        leads = cut_files(
            dataclasses.replace(catalog, table=partners.table_of_leads(_UNUSED)), model, options
        )

    starts = partners.leads.searchsorted(leads.clips.row)
    counts = partners.leads.searchsorted(leads.clips.row, side="right") - starts
    uses = join_ranges(starts.astype(np.int32), counts.astype(np.int32)).astype(np.intp)
    samples = np.repeat(np.arange(len(leads)), counts)
    is_timed, is_paired = partners.is_timed[uses], partners.is_paired[uses]
    timed = zip(leads.clips.take(samples), own_clips.take(uses), strict=True)
    clips = Clips(*(np.where(is_timed, lead, own) for lead, own in timed))._replace(row=partners.rows[uses])
    sizes = np.where(is_paired[:, None], leads.buckets[leads.bucket_ids[samples], 1:], own_sizes[uses])

    is_used = np.zeros(len(catalog), bool)
    is_used[clips.row] = True
    # A target that gives no sample of its own keeps its reason, even if it is another's source.
    reasons = pc.if_else(is_used & ~partners.is_lead_row, None, partners.explain(leads.reasons))
    catalog = dataclasses.replace(catalog, warnings=(*catalog.warnings, *partners.warnings))
    offsets = np.append(0, np.cumsum(counts))
    tasks = partners.tasks(starts).dictionary_encode()
    return EditingPlan(
        **{**vars(leads), "catalog": catalog, "reasons": reasons},
        media=assemble(catalog, model, dataclasses.replace(settings, repeats=1), clips, sizes, reasons),
        media_offsets=offsets,
        is_target=partners.is_target[uses],
        is_video=partners.is_video[uses],
        messages=catalog.conversations,
        tasks=tuple(tasks.dictionary.to_pylist()),
        task_ids=tasks.indices.to_numpy().astype(np.int32),
    )


def reference_sizes(
    sizes: Ints, resolution: Ints | int, multiple: int, upscale: NDArray[np.bool_] | bool
) -> Ints:
    """(M, 2): each height and width at about the area of `resolution` squared, in its own aspect."""
    scale = np.minimum(resolution / np.sqrt(sizes.prod(1)), MAX_SIDE_PIXELS / sizes.max(1))
    scale = np.where(upscale, scale, np.minimum(scale, 1))
    return np.asarray(np.maximum(1, np.rint(sizes * scale[:, None] / multiple)), np.int64) * multiple


def _reference_clips(
    partners: Partners, by_group: list[PlanSettings], spec: ModelSpec | None
) -> tuple[Clips, Ints]:
    """Each medium as a reference: at its own aspect and, for a video, from its start for as long as fits."""
    groups = partners.table["group"].to_numpy()[partners.leads]
    resolution = np.array([_reference_resolution(settings) for settings in by_group])[groups]
    # The largest resolution means "as it is", as musubi's no_resize_control does.
    upscale = np.array([settings.upscale for settings in by_group])[groups] & (resolution < MAX_SIDE_PIXELS)
    sizes = reference_sizes(partners.sizes, resolution, by_group[0].pixel_multiple or 1, upscale)

    clock, videos = Clock.of(by_group[0]), np.flatnonzero(partners.is_video)
    whole_files = partners.table.drop_columns(["start_seconds", "end_seconds"]).take(partners.rows[videos])
    for name in ("start_seconds", "end_seconds"):
        whole_files = whole_files.append_column(name, pa.nulls(len(videos), pa.float64()))
    ends = np.zeros(len(groups), np.int64)
    ends[videos] = clock.windows(whole_files)[1]
    longest = np.array([max(settings.frames) for settings in by_group])[groups]
    frames = np.clip(-(-ends // clock.step_ticks), 1, longest)
    frames = spec.frames.round_down(frames) if spec else frames
    return Clips(partners.rows, frames, frames, 0 * ends, clock.step_ticks * (ends > 0), ends), sizes


def _reference_resolution(settings: PlanSettings) -> int:
    area = (
        (settings.height or 0) * (settings.width or 0) or settings.max_pixels or min(settings.resolution) ** 2
    )
    return settings.reference_resolution or math.isqrt(area)


def _check_stored(partners: Partners, spec: ModelSpec | None, options: Mapping[str, Any]) -> None:
    if ignored := [name for name in options if name not in _OPTIONS_OF_STORED]:
        partners.warnings.append(f"These rows are encoded already, so {', '.join(ignored)} changes nothing.")
    if spec is None:
        return
    if (spec.space_ratio, spec.time_ratio) != (stored.SPACE_RATIO, stored.TIME_RATIO):
        raise SettingsError(
            f"Bernini's rows hold latents of a VAE that shrinks sides by {stored.SPACE_RATIO} and time by "
            f"{stored.TIME_RATIO}, and that of {spec.family} does not. Use the model that encoded them."
        )
    partners.skip(
        (partners.sizes % spec.pixel_multiple).sum(1) > 0,
        lambda use: (
            f"The latents of {partners.path(use)} have an odd height or width, so they do not divide into "
            f"patches. Encode it at a multiple of {spec.pixel_multiple} pixels."
        ),
    )


def _stored_clips(partners: Partners, clock: Clock) -> Clips:
    frames = partners.numbers("num_frames")
    steps = (clock.ticks_per_unit // (1 if clock.counts_frames else stored.FPS)) * partners.is_video
    return Clips(partners.rows, frames, frames, 0 * frames, steps, steps * frames)
