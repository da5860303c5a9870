"""The sound that goes with a clip: how long it is, whether it is muted, and reading it.

Worker processes import this module, so it must not import pyarrow.
"""

from collections.abc import Sequence
from fractions import Fraction
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from reelfeed.planning.clock import Clock, Ints

if TYPE_CHECKING:
    import pyarrow as pa

    from reelfeed.media import Media
    from reelfeed.media.base import Samples
    from reelfeed.planning.clips import Clips

_MOST_DRIFT_SECONDS = 0.01  # between picture and sound, by a clip's last frame


class SoundRule(NamedTuple):
    """What a plan says of the sound of all its clips. It suits JSON."""

    sample_rate: int
    """0 if the plan has no sound."""
    needs_steady_rate: bool
    """Whether a model will take a clip's frames to be equally far apart."""
    is_even: bool
    """Whether the frames of a clip are evenly spaced."""


NO_SOUND = SoundRule(0, False, True)


class Sounds(NamedTuple):
    """Columns with a row for each clip."""

    start_seconds: NDArray[np.float64]
    """For clips that are drawn at each visit, the earliest start."""
    fps: NDArray[np.float64]
    """The rate at which the clip is taken to play. 0 for a still, if clips go by their files' own frames."""
    num_samples: Ints
    """The length that goes with all its frames, padding included."""
    is_muted: NDArray[np.bool_]
    """Its file has sound, which would not keep up with the picture."""
    is_audible: NDArray[np.bool_]
    """It is not muted, and its file has sound or was never probed."""


def sounds_of(
    clips: "Clips", files: "pa.Table", may_have_sound: NDArray[np.bool_], rule: SoundRule, clock: Clock
) -> Sounds:
    """`files` has each clip's `rate_num` and `rate_den`."""
    ticks_per_second, is_video = clock.ticks_per_second(files), clips.end_ticks > 0
    fps, has_rate = ticks_per_second / clock.step_ticks, is_video | (not clock.counts_frames)
    drift = np.abs(clips.step_ticks - clock.step_ticks) * (clips.valid_frames - 1) / ticks_per_second
    has_sound = may_have_sound & is_video & (clips.frames > 1) & (rule.sample_rate > 0)
    is_muted = has_sound & ((drift > _MOST_DRIFT_SECONDS) | (not rule.is_even))
    num_samples = np.rint(clips.frames * rule.sample_rate / fps * has_rate).astype(np.int64)
    return Sounds(
        clips.start_ticks / ticks_per_second, fps * has_rate, num_samples, is_muted, has_sound & ~is_muted
    )


def read_sound(opened: "Media", rule: SoundRule, clock: Clock, clip: Sequence[int], out: "Samples") -> bool:
    """Fills `out` (2, S) with a clip's sound, and with zeros where it is padded. Returns whether it has any.

    `clip` is its `start_ticks`, `step_ticks`, `valid_frames` and `end_ticks`.
    """
    out[:] = 0
    if not opened.has_audio:
        return False
    (start_ticks, step_ticks, num_valid, end_ticks), timeline = clip, opened.timeline
    indices = clock.select(timeline, start_ticks, step_ticks, num_valid, num_valid)
    shown = timeline.edges[indices] * float(timeline.tick)
    end_units = Fraction(min(end_ticks, start_ticks + num_valid * step_ticks), clock.ticks_per_unit)
    if clock.counts_frames:
        start, end = (
            timeline.time_of(indices[0]),
            timeline.time_of(min(round(end_units), timeline.num_frames)),
        )
        # A plan knows only a file's mean rate. Where the rate varies, this clip's may be another.
        fps = float(timeline.rate) * clock.ticks_per_unit / step_ticks
        if rule.needs_steady_rate and np.abs((shown - shown[0]) * fps - np.arange(num_valid)).max() > 0.5:
            return False
    else:
        start, end = Fraction(start_ticks, clock.ticks_per_unit), end_units
        if timeline.is_even:
            # A clip that starts between two frames may show them all early or all late. The sound follows.
            offsets = shown - (start_ticks + step_ticks * np.arange(num_valid)) / clock.ticks_per_unit
            shift = Fraction(round(np.clip(0, offsets.min(), offsets.max()) * 10**6), 10**6)
            start, end = max(Fraction(0), start + shift), end + shift
    return opened.read_sound(start, out[:, : round((end - start) * rule.sample_rate)], rule.sample_rate)
