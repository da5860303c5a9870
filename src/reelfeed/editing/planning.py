"""Planning samples of several media. The primary target is cut as any file is, and the rest follow."""

import dataclasses
import math

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from reelfeed.catalog import Catalog
from reelfeed.datasets.records import EncodedMedia
from reelfeed.editing.pairing import Pairing
from reelfeed.editing.plan import EditingPlan
from reelfeed.errors import SettingsError
from reelfeed.families import Model, ModelSpec
from reelfeed.planning.building import assemble, cut_files, fields_as_dict
from reelfeed.planning.clips import Clips
from reelfeed.planning.clock import Clock, Ints
from reelfeed.planning.defaults import resolve_settings
from reelfeed.planning.edits import edit_clips
from reelfeed.planning.settings import MAX_SIDE_PIXELS, PlanSettings
from reelfeed.planning.table import ClipTable
from reelfeed.scheduling.blocks import join_ranges

_UNUSED = "Every sample that it belongs to is skipped. Mend those, and it is used."
_OPTIONS_OF_ENCODED = ("repeats", "holdout", "max_file_bytes")


def plan_editing(catalog: Catalog, model: Model | None, given: PlanSettings) -> EditingPlan:
    spec = model.spec if model else None
    settings = resolve_settings(given, {}, spec)
    if settings.short == "pad" or settings.is_drawn_per_visit:
        raise SettingsError(
            "Samples with sources take fixed, whole clips. Leave out `short='pad'`, `clips='random'`, "
            "`num_clips` and `spacing`; a shorter length in `frames`, or `clips='full'`, keeps short videos."
        )
    if settings.short_side is not None:
        raise SettingsError("Samples with sources need buckets. Use `resolution` in place of `short_side`.")
    messages = catalog.messages
    assert messages is not None
    pairing = Pairing(catalog.table, messages)
    pairing.check(settings)
    if model and model.takes_sources:
        _skip_all_but_edits_of_images(pairing, model)
    if catalog.encoded:
        _check_encoded(pairing, catalog.encoded, spec, given)
        own_clips, own_sizes = _encoded_clips(pairing, catalog.encoded, Clock.of(settings)), pairing.sizes
        reasons = pairing.reasons(_UNUSED)
        firsts = np.flatnonzero(pairing.is_primary & pc.is_null(reasons).to_numpy()[pairing.primaries])
        table = ClipTable.of(catalog, settings, own_clips.take(firsts), own_sizes[firsts])
        targets = edit_clips(assemble(table, model, reasons))
    else:
        pairing.pair(settings)
        by_group = [resolve_settings(given, from_dataset, spec) for from_dataset in catalog.groups]
        own_clips, own_sizes = _reference_clips(pairing, by_group, spec)
        targets = cut_files(catalog, model, given, reasons=pairing.reasons(_UNUSED), times=pairing.times())

    starts = pairing.primaries.searchsorted(targets.clips.row)
    counts = pairing.primaries.searchsorted(targets.clips.row, side="right") - starts
    uses = join_ranges(starts.astype(np.int32), counts.astype(np.int32)).astype(np.intp)
    samples = np.repeat(np.arange(len(targets)), counts)
    is_timed, is_paired = pairing.is_timed[uses], pairing.is_paired[uses]
    timed = zip(
        _shifted(targets.clips.take(samples), pairing, uses, targets.clock), own_clips.take(uses), strict=True
    )
    clips = Clips(*(np.where(is_timed, target, own) for target, own in timed))._replace(
        row=pairing.rows[uses]
    )
    sizes = np.where(is_paired[:, None], targets.buckets[targets.bucket_ids[samples], 1:], own_sizes[uses])

    is_used = np.zeros(len(catalog), bool)
    is_used[clips.row] = True
    # A target that gives no sample of its own keeps its reason, even if it is another's source.
    reasons = pc.if_else(is_used & ~pairing.is_primary_row, None, pairing.explain(targets.reasons))
    catalog = dataclasses.replace(catalog, warnings=(*targets.catalog.warnings, *pairing.warnings))
    offsets = np.append(0, np.cumsum(counts))
    tasks = pairing.tasks(starts).dictionary_encode()
    media = ClipTable.of(catalog, dataclasses.replace(settings, repeats=1), clips, sizes)
    return EditingPlan(
        **{**fields_as_dict(targets), "catalog": catalog, "reasons": reasons},
        media=assemble(media, model, reasons),
        media_offsets=offsets,
        is_target=pairing.is_target[uses],
        is_video=pairing.is_video[uses],
        messages=messages,
        tasks=tuple(tasks.dictionary.to_pylist()),
        task_ids=tasks.indices.to_numpy().astype(np.int32),
    )


def _skip_all_but_edits_of_images(pairing: Pairing, model: Model) -> None:
    pairing.skip(
        pairing.is_video & ~pairing.is_target,
        lambda use: (
            f"Its source {pairing.path(use)} is a video, and {model.family} takes only images. Save one "
            "frame as an image, or edit videos with wan2.1-t2v."
        ),
    )
    pairing.skip(
        pairing.is_target & ~pairing.is_primary,
        lambda use: (
            f"{pairing.path(use)} is a second target, and {model.family} makes one image. Give each target a "
            "sample of its own."
        ),
    )


def _shifted(clips: Clips, pairing: Pairing, uses: NDArray[np.intp], clock: Clock) -> Clips:
    """A target's clips in the time of each of its pairs, whose used part may start elsewhere."""
    if not pairing.is_part.any():
        return clips
    videos = pairing.table.select(["rate_num", "rate_den"]).take(pairing.rows[uses])
    grains = np.rint(pairing.lead_seconds[uses] * clock.ticks_per_second(videos) / clock.grain_ticks)
    ticks = grains.astype(np.int64) * clock.grain_ticks
    return clips._replace(
        start_ticks=np.maximum(0, clips.start_ticks + ticks), end_ticks=clips.end_ticks + ticks
    )


def reference_sizes(
    sizes: Ints, resolution: Ints | int, multiple: int, upscale: NDArray[np.bool_] | bool
) -> Ints:
    """(M, 2): each height and width at about the area of `resolution` squared, in its own aspect."""
    scale = np.minimum(resolution / np.sqrt(sizes.prod(1)), MAX_SIDE_PIXELS / sizes.max(1))
    scale = np.where(upscale, scale, np.minimum(scale, 1))
    return np.asarray(np.maximum(1, np.rint(sizes * scale[:, None] / multiple)), np.int64) * multiple


def _reference_clips(
    pairing: Pairing, by_group: list[PlanSettings], spec: ModelSpec | None
) -> tuple[Clips, Ints]:
    """Each media item as a reference: at its own aspect and, for a video, as much of its start as fits."""
    groups = pairing.table["group"].to_numpy()[pairing.primaries]
    resolution = np.array([_reference_resolution(settings) for settings in by_group])[groups]
    # The largest resolution means "as it is", as musubi's no_resize_control does.
    upscale = np.array([settings.upscale for settings in by_group])[groups] & (resolution < MAX_SIDE_PIXELS)
    sizes = reference_sizes(pairing.sizes, resolution, by_group[0].pixel_multiple or 1, upscale)

    clock, videos = Clock.of(by_group[0]), np.flatnonzero(pairing.is_video)
    whole_files = pairing.table.drop_columns(["start_seconds", "end_seconds"]).take(pairing.rows[videos])
    offsets = pairing.offset_seconds
    for name, times in (("start_seconds", offsets), ("end_seconds", offsets + pairing.seconds)):
        whole_files = whole_files.append_column(name, pa.array(times[videos], mask=~pairing.is_part[videos]))
    starts, ends = np.zeros((2, len(groups)), np.int64)
    starts[videos], ends[videos], _ = clock.windows(whole_files)
    longest = np.array([max(settings.frames) for settings in by_group])[groups]
    frames = np.clip(-((starts - ends) // clock.step_ticks), 1, longest)
    frames = spec.frames.round_down(frames) if spec else frames
    return Clips(pairing.rows, frames, frames, starts, clock.step_ticks * (ends > 0), ends), sizes


def _reference_resolution(settings: PlanSettings) -> int:
    area = (
        (settings.height or 0) * (settings.width or 0) or settings.max_pixels or min(settings.resolution) ** 2
    )
    return settings.reference_resolution or math.isqrt(area)


def _check_encoded(
    pairing: Pairing, encoded: EncodedMedia, spec: ModelSpec | None, given: PlanSettings
) -> None:
    if ignored := [f"`{name}`" for name in given.given if name not in _OPTIONS_OF_ENCODED]:
        pairing.warnings.append(f"These rows are encoded already, so {', '.join(ignored)} changes nothing.")
    if spec is None:
        return
    if (spec.space_ratio, spec.time_ratio) != (encoded.space_ratio, encoded.time_ratio):
        raise SettingsError(
            f"This dataset holds latents of a VAE that shrinks sides by {encoded.space_ratio} and time by "
            f"{encoded.time_ratio}, and that of {spec.family} does not. Use the model that encoded them."
        )
    pairing.skip(
        (pairing.sizes % spec.pixel_multiple).sum(1) > 0,
        lambda use: (
            f"The latents of {pairing.path(use)} have an odd height or width, so they do not divide into "
            f"patches. Encode it at a multiple of {spec.pixel_multiple} pixels."
        ),
    )


def _encoded_clips(pairing: Pairing, encoded: EncodedMedia, clock: Clock) -> Clips:
    frames = pairing.numbers("num_frames")
    steps = (clock.ticks_per_unit // (1 if clock.counts_frames else encoded.fps)) * pairing.is_video
    return Clips(pairing.rows, frames, frames, 0 * frames, steps, steps * frames)
