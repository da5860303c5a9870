"""What is remembered of a file in order to recognise its copies: small grey pictures of it.

A hash would be shorter, but could not tell a logo from another subject, or be moved to match the next
photo of a burst.
"""

import dataclasses
import functools
import math
import struct

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from reelfeed.curation.borders import BorderFinder

VERSION = 1
STILL_SIDE = 32
STEP_SIDE = 16
STEP_SECONDS = 0.5
HEADER = struct.Struct("<BBHf")  # version, whether it is a video, a still's range of levels, seconds
STILL_BYTES = HEADER.size + STILL_SIDE**2

_MOST_STEPS = round(4 * 3600 / STEP_SECONDS)
_TICKS_PER_STEP = 16
_INSET_SHARE = 0.03  # The rim is left out, since a trace of a bar may be in it.


@dataclasses.dataclass(frozen=True)
class Video:
    """`steps` is (T, 16, 16). Step k is the mean picture around k * STEP_SECONDS from the first frame."""

    seconds: float
    steps: NDArray[np.uint8]

    @classmethod
    def from_bytes(cls, fingerprint: bytes) -> "Video":
        steps = np.frombuffer(fingerprint, np.uint8, offset=HEADER.size)
        return cls(HEADER.unpack_from(fingerprint)[3], steps.reshape(-1, STEP_SIDE, STEP_SIDE))

    def to_bytes(self) -> bytes:
        return HEADER.pack(VERSION, True, 0, self.seconds) + self.steps.tobytes()


def fingerprint_still(picture: NDArray[np.uint8]) -> bytes:
    """`picture` is grey and upright, (H, W)."""
    # Bars that are not black stay in the picture that trains, but should not hide a copy.
    ground = picture[0, 0]
    finder = BorderFinder()
    finder.add(np.maximum(picture, ground) - np.minimum(picture, ground))
    left, top, right, bottom = finder.box()
    if not _is_busy(picture[top:bottom, left:right]):
        left, top, (bottom, right) = 0, 0, picture.shape

    across, down = _INSET_SHARE * (right - left), _INSET_SHARE * (bottom - top)
    inside = Image.fromarray(picture).convert("F").crop((left, top, right, bottom))
    box = (across, down, inside.width - across, inside.height - down)
    small = np.asarray(inside.resize((STILL_SIDE, STILL_SIDE), Image.Resampling.BILINEAR, box))
    # Stretched, so that a dark or pale picture loses nothing to rounding.
    spread = math.ceil(small.max() - small.min())
    levels = np.rint((small - small.min()) * (255 / max(spread, 1))).astype(np.uint8)
    return HEADER.pack(VERSION, False, spread, 0) + levels.tobytes()


def _is_busy(picture: NDArray[np.uint8]) -> bool:
    """Whether this is a picture in its own right, and not a plain shape whose place matters."""
    levels = np.bincount(picture[::4, ::4].ravel() // 8)
    return bool(levels.max() < 0.6 * levels.sum())


class VideoPrinter:
    """Makes a video's fingerprint from its small frames, of which it keeps two a second, for up to four hours.

    Each is a mean over a second, so that a copy which starts between two steps can be interpolated.
    """

    def __init__(self) -> None:
        self._steps: list[NDArray[np.uint8]] = []
        self._open: dict[int, tuple[NDArray[np.float32], float]] = {}  # weighted sums, and their weights
        self._start_seconds = 0.0
        self._seconds = 0.0
        self._ticks = 0
        self._last: NDArray[np.uint8] | None = None

    def add(self, frames: NDArray[np.uint8], seconds: NDArray[np.float64]) -> None:
        """The next grey frames (T, h, w), with their borders, and when each is first shown."""
        if not len(frames):
            return
        if self._last is None:
            self._start_seconds, self._last = float(seconds[0]), frames[0]
        times = np.maximum.accumulate(np.maximum(np.asarray(seconds) - self._start_seconds, self._seconds))
        self._seconds = float(times[-1])
        # Looking at what is shown at regular ticks makes the result the same at any frame rate.
        end = min(int(self._seconds / STEP_SECONDS * _TICKS_PER_STEP) + 1, _MOST_STEPS * _TICKS_PER_STEP)
        while self._ticks < end:
            step, phase = divmod(self._ticks, _TICKS_PER_STEP)
            phases = np.arange(phase, min(_TICKS_PER_STEP, phase + end - self._ticks)) / _TICKS_PER_STEP
            places = np.searchsorted(times, (step + phases) * STEP_SECONDS, side="right") - 1
            shown = frames[places].astype(np.float32)
            shown[places < 0] = self._last
            weights = np.stack([1 - phases, phases]).astype(np.float32)
            for side, total in enumerate(weights @ shown.reshape(len(shown), -1)):
                earlier, weight = self._open.get(step + side, (np.zeros_like(total), 0.0))
                self._open[step + side] = (earlier + total, weight + float(weights[side].sum()))
            self._ticks += len(phases)
            if self._ticks % _TICKS_PER_STEP == 0:
                self._steps.append(_mean(*self._open.pop(step)))
        self._last = frames[-1].copy()

    def finish(self, box_shares: tuple[float, float, float, float], quarter_turns: int = 0) -> bytes:
        """`box_shares` is left, top, right and bottom, from 0 to 1. `quarter_turns` is for `np.rot90`."""
        if self._last is None:
            return Video(0, np.zeros((0, STEP_SIDE, STEP_SIDE), np.uint8)).to_bytes()
        count = min(int(self._seconds / STEP_SECONDS) + 1, _MOST_STEPS)
        steps = self._steps + [_mean(*self._open[step]) for step in range(len(self._steps), count)]
        height, width = self._last.shape
        left, top, right, bottom = box_shares
        rows, columns = _shrinker(height, top, bottom), _shrinker(width, left, right)
        small = np.stack(
            [np.rint(rows @ step.reshape(height, width) @ columns.T).astype(np.uint8) for step in steps]
        )
        return Video(self._seconds, np.rot90(small, quarter_turns, axes=(1, 2))).to_bytes()


def _mean(total: NDArray[np.float32], weight: float) -> NDArray[np.uint8]:
    return np.rint(total / weight).astype(np.uint8)


@functools.lru_cache(maxsize=16)
def _shrinker(length: int, start_share: float, end_share: float) -> NDArray[np.float32]:
    """The matrix (16, length) that shrinks a part of a line, without the pixels that touch a bar."""
    start, end = start_share * length, end_share * length
    inset = _INSET_SHARE * (end - start)
    cell = (end - start - 2 * inset) / STEP_SIDE
    centres, pixels = start + inset + cell * (np.arange(STEP_SIDE) + 0.5), np.arange(length) + 0.5
    weights = np.maximum(0, 1 - np.abs(pixels - centres[:, None]) / max(cell, 1))
    weights *= np.where((pixels - 0.5 >= start - 0.05) & (pixels + 0.5 <= end + 0.05), 1, 1e-3)
    return np.asarray(weights / weights.sum(axis=1, keepdims=True), np.float32)


def excerpt(fingerprint: bytes, start_seconds: float, end_seconds: float) -> bytes:
    """The fingerprint of a part of a video. Times count from its first frame. A still's is unchanged."""
    if not HEADER.unpack_from(fingerprint)[1]:
        return fingerprint
    video = Video.from_bytes(fingerprint)
    start_seconds, end_seconds = max(start_seconds, 0), min(end_seconds, video.seconds)
    steps = video.steps[math.ceil(start_seconds / STEP_SECONDS) : int(end_seconds / STEP_SECONDS) + 1]
    return Video(max(0, end_seconds - start_seconds), steps).to_bytes()
