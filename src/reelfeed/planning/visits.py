"""The source frames that one visit to a sample shows: random starts and stacked clips."""

import math
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from reelfeed.planning import vjepa2
from reelfeed.planning.clock import Clock, Ints

if TYPE_CHECKING:
    from reelfeed.media import Timeline
    from reelfeed.planning.settings import PlanSettings


class FrameChoice(NamedTuple):
    """The plan's settings that choose a visit's frames."""

    is_drawn_per_visit: bool
    clips: str
    spacing: str
    clip_overlap: bool
    keyframe_starts: bool
    fps: float | None
    frame_step: int | None
    duration_seconds: float | None

    @classmethod
    def of(cls, settings: "PlanSettings") -> "FrameChoice":
        return cls(*(getattr(settings, name) for name in cls._fields))


class Visit(NamedTuple):
    """A sample's row of `Clips`, and for each of its clips a number in [0, 1) from the visit's seed."""

    frames: int
    valid_frames: int
    start_ticks: int
    step_ticks: int
    end_ticks: int
    draws: list[float]


def choose_frames(
    visit: Visit, settings: "FrameChoice | PlanSettings", clock: Clock, timeline: "Timeline"
) -> tuple[Ints, NDArray[np.bool_]]:
    """Frame indices (K, T), and which of them are not padding."""
    if visit.end_ticks == 0:  # an image
        clips = [(np.zeros(visit.frames, np.int64), visit.frames)] * len(visit.draws)
    elif settings.spacing == "vjepa2":
        first, end = visit.start_ticks // clock.grain_ticks, visit.end_ticks // clock.grain_ticks
        stride = int(vjepa2.strides(settings, np.array([float(timeline.rate)]), visit.frames)[0])
        draws = visit.draws if settings.clips == "random" else [0.0] * len(visit.draws)
        clips = [
            (first + indices, num_valid)
            for indices, num_valid in vjepa2.clips(
                end - first, visit.frames, stride, settings.clip_overlap, draws
            )
        ]
    else:
        valid = visit.valid_frames
        clips = [
            (clock.select(timeline, start_ticks, visit.step_ticks, valid, visit.frames), valid)
            for start_ticks in choose_starts(visit, settings, clock, timeline)
        ]
    num_valid = np.array([count for _, count in clips])
    return np.stack([indices for indices, _ in clips]), np.arange(visit.frames) < num_valid[:, None]


def choose_starts(
    visit: Visit, settings: "FrameChoice | PlanSettings", clock: Clock, timeline: "Timeline"
) -> list[int]:
    """The ticks at which each clip of a video starts, where its frames are evenly spaced."""
    if not settings.is_drawn_per_visit:
        return [visit.start_ticks]
    return [_draw_start(visit, number, settings, clock, timeline) for number in range(len(visit.draws))]


def _draw_start(
    visit: Visit, number: int, settings: "FrameChoice | PlanSettings", clock: Clock, timeline: "Timeline"
) -> int:
    """Each clip has its own equal part of the video. If that is too short, clips overlap or are padded."""
    # In grains: whole source frames, or single ticks.
    grain, num_clips = clock.grain_ticks, len(visit.draws)
    origin, span = visit.start_ticks // grain, (visit.end_ticks - visit.start_ticks) // grain
    needed = (visit.frames - 1) * visit.step_ticks // grain + 1
    if not clock.counts_frames:  # A time in the second half of a frame would show the next one.
        needed += math.ceil(clock.ticks_per_unit / timeline.rate / 2)
    part, slack = span // num_clips, max(0, span - needed)
    if part >= needed or not settings.clip_overlap:
        earliest = number * span // num_clips
        if part < needed and not clock.counts_frames and visit.end_ticks < _end_ticks(clock, timeline):
            # In a tight part, the last clip could reach that next frame, which lies beyond a cut.
            padding = (visit.frames - visit.valid_frames) * visit.step_ticks
            earliest = min(earliest, max(0, span - needed + padding))
        latest = earliest + max(0, part - needed)
    elif settings.clips == "random":
        earliest, latest = number * slack // num_clips, (number + 1) * slack // num_clips
    else:
        earliest = latest = number * slack // max(1, num_clips - 1)

    draw = {"random": visit.draws[number], "middle": 0.5}.get(settings.clips, 0.0)
    start_ticks = (origin + earliest + int(draw * (latest - earliest + 1))) * grain
    if settings.keyframe_starts:
        bounds = (origin + earliest) * grain, (origin + latest) * grain
        start_ticks = _keyframe_ticks(clock, timeline, bounds, draw, otherwise=start_ticks)
    return start_ticks


def _end_ticks(clock: Clock, timeline: "Timeline") -> int:
    return math.floor(timeline.duration * clock.ticks_per_unit)


def _keyframe_ticks(
    clock: Clock, timeline: "Timeline", bounds: tuple[int, int], draw: float, otherwise: int
) -> int:
    first, last = clock.select(timeline, bounds[0], bounds[1] - bounds[0], 2, 2)
    keyframes = timeline.keyframes[(timeline.keyframes >= first) & (timeline.keyframes <= last)]
    if len(keyframes) == 0:
        return otherwise
    keyframe = int(keyframes[int(draw * len(keyframes))])
    ticks = math.ceil(
        (keyframe if clock.counts_frames else timeline.time_of(keyframe)) * clock.ticks_per_unit
    )
    return min(max(ticks, bounds[0]), bounds[1])
