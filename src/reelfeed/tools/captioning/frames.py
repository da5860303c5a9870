"""A few frames of each clip, cut and cropped as they will train."""

import dataclasses
from collections.abc import Generator
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from reelfeed.api.loader import Loader
from reelfeed.loading.pixels.reader import PixelReader
from reelfeed.loading.pixels.settings import PixelSettings
from reelfeed.loading.reader import Batch, Request
from reelfeed.planning import ClipTable, Plan, PlanSettings
from reelfeed.planning.building import fields_as_dict
from reelfeed.planning.clips import Clips
from reelfeed.planning.clock import Ints
from reelfeed.workers import usable_cores

# About 200 and 600 tokens for a model with cells of 32 pixels.
_FRAME_PIXELS, _STILL_PIXELS = 448**2, 768**2
_MOST_THREADS = 8
_DECODE_PROCESSES = 1  # A decoder that hangs or crashes then costs only its clip.


class Shown(NamedTuple):
    place: int
    """Among the clips that were asked for."""
    frames: list[Image.Image]
    failure: str | None


class _Reader(PixelReader):
    """Names a clip that fails and its reason, where a loader would put in a filler."""

    def read(self, request: Request) -> Batch:
        batch, failure = super().read(request), request.failures.pop(0, None)
        return batch | {"failure": failure and failure.reason}


class _Loader(Loader):
    @staticmethod
    def _open_reader(datasets: Any, split: Any, *_: Any) -> _Reader:
        return _Reader(
            datasets, split, False, PixelSettings(decode_processes=_DECODE_PROCESSES), 0.0, None, None
        )


def show_clips(plan: Plan, clip_ids: Ints, most_frames: int) -> Generator[Shown, None, None]:
    """Each of these clips once, in any order."""
    threads = min(usable_cores(), _MOST_THREADS)
    loader = _Loader(
        _thinned(plan, clip_ids, most_frames), 1, shuffle=False, rank=0, world_size=1, num_threads=threads
    )
    try:
        for batch in loader:
            frames = [Image.fromarray(frame.permute(1, 2, 0).numpy()) for frame in batch["pixels"][0]]
            yield Shown(int(batch["sample_id"]), frames, batch["failure"])
    finally:
        loader.close()


def _thinned(plan: Plan, clip_ids: Ints, most_frames: int) -> Plan:
    """A plan of these clips with fewer and smaller frames. A sample for editing is its first target."""
    clips, settings = plan.clips.take(clip_ids), dataclasses.replace(plan.settings, audio_rate=None)
    if settings.is_drawn_per_visit:
        clips, settings = _whole_spans(clips, settings)
    available = np.where(clips.step_ticks > 0, clips.valid_frames, 1)
    counts = np.minimum(available, most_frames)
    spans = (available - 1) * clips.step_ticks  # from the first frame to the last
    starts = clips.start_ticks + np.where(counts > 1, 0, spans // 2)
    clips = Clips(clips.row, counts, counts, starts, spans // np.maximum(1, counts - 1), clips.end_ticks)

    sizes = plan.buckets[plan.bucket_ids[clip_ids], 1:]
    scales = np.sqrt(np.minimum(1, np.where(counts > 1, _FRAME_PIXELS, _STILL_PIXELS) / sizes.prod(1)))
    table = ClipTable.of(plan.catalog, settings, clips, np.ceil(sizes * scales[:, None]).astype(np.int64))
    table.own_columns = plan.own_columns and plan.own_columns.take(clip_ids)
    return Plan(
        **fields_as_dict(table),
        model=None,
        spec=None,
        repeats=np.ones(len(clip_ids), np.int32),
        held_out=np.zeros(len(clip_ids), bool),
        reasons=plan.reasons,
    )


def _whole_spans(clips: Clips, settings: PlanSettings) -> tuple[Clips, PlanSettings]:
    """The caption of a clip that is drawn anew at each visit must fit all that it is drawn from."""
    frames = np.maximum(1, (clips.end_ticks - clips.start_ticks) // np.maximum(1, clips.step_ticks))
    changes: dict[str, Any] = {
        "clips": "head",
        "num_clips": None,
        "spacing": "even",
        "keyframe_starts": False,
    }
    if settings.spacing != "even":  # Its times are counted in frames.
        changes |= {"frame_step": settings.frame_step or 1, "fps": None, "duration_seconds": None}
    return clips._replace(valid_frames=frames), dataclasses.replace(settings, **changes)
