"""Where in each file its clips lie."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from reelfeed.errors import SettingsError
from reelfeed.families import FrameRule
from reelfeed.planning import vjepa2
from reelfeed.planning.clock import Clock, Ints
from reelfeed.planning.settings import PlanSettings

MAX_SAMPLES = 200_000_000
IS_SHOT = "is_shot"  # a further column of the files to cut, true where a row is one shot of several
SHORT_SHOT = "The shot is too short"
LONGER_OR_PADDED = "List a shorter length in `frames`, or use `short='pad'`."


class Clips(NamedTuple):
    """Columns with a row for each clip. Frame i of a clip is at `start_ticks + i * step_ticks`."""

    row: Ints
    frames: Ints
    valid_frames: Ints
    """Fewer than `frames` where the last one is repeated."""
    start_ticks: Ints
    step_ticks: Ints
    end_ticks: Ints
    """Where the usable part of the file ends. With random or stacked clips, `start_ticks` is its start."""

    def take(self, places: NDArray[np.intp]) -> "Clips":
        return Clips(*(column[places] for column in self))

    @staticmethod
    def join(parts: Sequence["Clips"]) -> "Clips":
        return Clips(*map(np.concatenate, zip(*parts, strict=True)))


def image_clips(num_images: int, settings: PlanSettings) -> Clips:
    frames = np.full(num_images, max(settings.frames) if settings.stills_as_clips else 1)
    zeros = np.zeros(num_images, np.int64)
    return Clips(np.arange(num_images), frames, frames, zeros, zeros, zeros)


class VideoCutter:
    """Cuts the videos of some catalog rows. A video that is too short is in no clip."""

    def __init__(self, videos: pa.Table, settings: PlanSettings, clock: Clock, rule: FrameRule) -> None:
        self._settings, self._clock, self._rule = settings, clock, rule
        self._starts, self._ends, self._frame_ticks = clock.windows(videos)
        self._spans = np.maximum(0, self._ends - self._starts)
        # A length of 1 is for images: a video never shrinks to one frame just because it is short.
        self._lengths = sorted({frames for frames in settings.frames if frames > 1}) or [1]
        # The frames that one clip can have.
        if settings.clips in ("whole", "stills"):
            self._available = np.maximum(self._spans > 0, np.rint(self._spans / self._frame_ticks)).astype(
                np.int64
            )
        elif settings.spacing == "vjepa2":
            rates = clock.ticks_per_second(videos) / clock.ticks_per_unit
            self._available = (
                self._spans // clock.grain_ticks // vjepa2.strides(settings, rates, self._lengths[-1])
            )
        else:
            num_parts = 1 if settings.clip_overlap else settings.num_clips or 1
            parts = self._paced_spans(videos) // clock.grain_ticks // num_parts * clock.grain_ticks
            self._available = -(-parts // clock.step_ticks)

    def cut(self, with_stills: bool) -> Clips:
        """`with_stills` makes a length of 1 count for `every_length` too."""
        if self._settings.clips == "stills":
            return self._stills()
        if self._settings.clips == "full":
            capped = np.minimum(self._available, self._lengths[-1])
            longest = self._rule.round_down(capped)
        else:
            longest = np.array([0, *self._lengths])[
                np.searchsorted(self._lengths, self._available, side="right")
            ]
        longest[longest < self._shortest()] = 0
        if self._settings.short == "pad":
            longest[(longest == 0) & (self._spans > 0)] = self._shortest()
        parts = [self._place(longest)]
        if self._settings.every_length:
            parts += [self._place(np.where(length < longest, length, 0)) for length in self._lengths]
            if with_stills and 1 in self._settings.frames:
                parts.append(self._place(np.where((longest != 1) & (self._available > 0), 1, 0)))
        return Clips.join(parts)

    def why_too_short(self, row: int, is_shot: bool = False) -> str:
        if self._spans[row] == 0 and not is_shot:
            return "Its start and end times leave no frames. Correct them."
        settings = self._settings
        given = f"{self._available[row]} frames"
        if settings.clips != "whole":
            fps = settings.fps or max(settings.frames) / (settings.duration_seconds or 1)
            given += f" at frame step {settings.frame_step}" if settings.frame_step else f" at {fps:.4g} fps"
        if settings.num_clips:
            given += " a clip"
        shortfall = f"it gives {given}, and {self._shortest()} are needed."
        return f"{SHORT_SHOT}: {shortfall}" if is_shot else f"It is too short: {shortfall} {LONGER_OR_PADDED}"

    def _paced_spans(self, videos: pa.Table) -> Ints:
        """The spans in which a clip's times may lie. Just before a cut, the next scene is nearer."""
        frames_before_end = np.rint(self._ends / self._frame_ticks)
        is_cut = (frames_before_end < videos["num_frames"].to_numpy()) & (not self._clock.counts_frames)
        ends = np.minimum(self._ends, ((frames_before_end - 0.5) * self._frame_ticks).astype(np.int64))
        spans: Ints = np.where(is_cut, np.maximum(self._spans > 0, ends - self._starts), self._spans)
        return spans

    def _shortest(self) -> int:
        return (
            min(self._lengths[-1], self._rule.shortest_video)
            if self._settings.clips == "full"
            else self._lengths[0]
        )

    def _place(self, lengths: Ints) -> Clips:
        """Clips of the given length for each video; none where it is 0."""
        choice = self._settings.clips
        slack = np.maximum(0, self._available - lengths)  # frames by which a clip can move
        strides = np.maximum(1, lengths // 2 if choice == "sliding" else lengths)
        if choice == "sliding" and self._settings.clip_stride:
            strides[:] = self._settings.clip_stride
        counts = np.ones_like(lengths)
        if choice in ("chunks", "sliding"):
            counts = slack // strides + 1
        elif choice == "even":
            counts = np.minimum(self._settings.clips_per_video, slack + 1)
        rows, ranks = _expand(counts * (lengths > 0))

        offsets = ranks * strides[rows]
        if choice == "even":
            offsets = ranks * slack[rows] // np.maximum(1, counts[rows] - 1)
        elif choice == "middle" and not self._settings.is_drawn_per_visit:
            offsets = slack[rows] // 2
        valid = np.minimum(lengths, np.maximum(1, self._available))[rows]
        steps = np.full(len(rows), self._clock.step_ticks)
        if choice == "whole":
            steps = (np.maximum(0, self._spans - self._frame_ticks)[rows] // np.maximum(1, valid - 1)).astype(
                np.int64
            )
        return Clips(
            rows, lengths[rows], valid, self._starts[rows] + offsets * steps, steps, self._ends[rows]
        )

    def _stills(self) -> Clips:
        """The middle frames of equal parts."""
        counts = np.minimum(self._settings.clips_per_video, self._available)
        rows, ranks = _expand(counts)
        frame_numbers = (2 * ranks + 1) * self._available[rows] // (2 * counts[rows])
        starts = self._starts[rows] + (frame_numbers * self._frame_ticks[rows]).astype(np.int64)
        ones = np.ones_like(rows)
        return Clips(rows, ones, ones, starts, 0 * ones, self._ends[rows])


def require_few_enough(num_samples: int) -> None:
    if num_samples > MAX_SAMPLES:
        raise SettingsError(
            f"These options give {num_samples:,} clips or more, and a plan holds at most {MAX_SAMPLES:,}. "
            "Raise `clip_stride` or lower `clips_per_video`."
        )


def _expand(counts: Ints) -> tuple[Ints, Ints]:
    """Each row as often as its count, and each copy's rank within its row."""
    require_few_enough(counts.sum())
    rows = np.repeat(np.arange(len(counts)), counts)
    return rows, np.arange(len(rows)) - (np.cumsum(counts) - counts)[rows]
