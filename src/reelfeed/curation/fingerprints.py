"""What is remembered of a file in order to recognise its copies: small pictures of it.

A hash would be shorter, but could not tell a logo from another subject, or be moved to match the next
photo of a burst.
"""

import dataclasses
import math
import struct
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from reelfeed.curation.tints import TINT_SIDE, Tints

Shares = tuple[float, float, float, float]  # left, top, right and bottom, from 0 to 1

VERSION = 1
STILL_SIDE = 32
STEP_SIDE = 16
STEP_SECONDS = 0.5
# The version, a video's number of views, a still's range of levels and bare percent, and a video's seconds
HEADER = struct.Struct("<BBBBf")
_TINT_SHAPE = (2, TINT_SIDE, TINT_SIDE)
_TINT_BYTES = math.prod(_TINT_SHAPE)
VIEW_BYTES = HEADER.size + STILL_SIDE**2 + _TINT_BYTES

_MOST_STEPS = round(4 * 3600 / STEP_SECONDS)
_TICKS_PER_STEP = 16
_LEAST_LIT_LEVELS = 6
_CLOSEST_SHARE = 0.25
_INSET_SHARE = 0.03  # The rim is left out, since a trace of a bar may be in it.


@dataclasses.dataclass(frozen=True)
class Stills:
    """`pictures` is (P, 32, 32), in grey levels above the darkest. `plain_shares` is how much is bare."""

    pictures: NDArray[np.float32]
    plain_shares: NDArray[np.float32]
    tints: Tints

    @classmethod
    def from_bytes(cls, fingerprints: Sequence[bytes], close_up: bool = False) -> "Stills":
        """A picture without margins is its own close-up."""
        part = slice(-VIEW_BYTES, None) if close_up else slice(VIEW_BYTES)
        rows = np.frombuffer(b"".join(views[part] for views in fingerprints), np.uint8).reshape(
            -1, VIEW_BYTES
        )
        pictures = rows[:, HEADER.size : -_TINT_BYTES] * (rows[:, 2:3] / np.float32(255))
        tints = rows[:, -_TINT_BYTES:].reshape(-1, *_TINT_SHAPE)
        plain_shares = np.asarray(rows[:, 3] / np.float32(100), np.float32)
        return cls(np.asarray(pictures, np.float32).reshape(-1, STILL_SIDE, STILL_SIDE), plain_shares, tints)


@dataclasses.dataclass(frozen=True)
class Video:
    """`views` is (1, T, 16, 16), or (2, T, 16, 16) with a close-up that leaves out margins.

    Step k is the mean picture around k * STEP_SECONDS from the first frame.
    """

    seconds: float
    views: NDArray[np.uint8]
    tints: NDArray[np.uint8]  # (views, T, 2, 8, 8)

    @classmethod
    def from_bytes(cls, fingerprint: bytes) -> "Video":
        _, view_count, _, _, seconds = HEADER.unpack_from(fingerprint)
        levels = np.frombuffer(fingerprint, np.uint8, offset=HEADER.size)
        views, tints = np.split(levels, [len(levels) // (STEP_SIDE**2 + _TINT_BYTES) * STEP_SIDE**2])
        return cls(
            seconds,
            views.reshape(view_count, -1, STEP_SIDE, STEP_SIDE),
            tints.reshape(view_count, -1, *_TINT_SHAPE),
        )

    def to_bytes(self) -> bytes:
        header = HEADER.pack(VERSION, len(self.views), 0, 0, self.seconds)
        return header + self.views.tobytes() + self.tints.tobytes()


def fingerprint_still(planes: NDArray[np.uint8]) -> bytes:
    """`planes` is luma and chroma, (3, H, W). If it has margins of one level, a close-up follows."""
    inner = _without_margins(planes)
    if abs(_ground(inner[0]) - _ground(planes[0])) > 32:  # Bars around a ground of another level
        inner = _without_margins(inner)
    return _view(planes) + (_view(inner) if inner.size < 0.94 * planes.size else b"")


def _view(planes: NDArray[np.uint8]) -> bytes:
    picture, stride = planes[0], max(1, min(planes.shape[1:]) // 96)
    tints = _shrink(planes[1:, ::stride, ::stride], (0, 0, 1, 1), TINT_SIDE)
    height, width = picture.shape
    across, down = _INSET_SHARE * width, _INSET_SHARE * height
    box = (across, down, width - across, height - down)
    image = Image.fromarray(picture).convert("F")
    small = np.asarray(image.resize((STILL_SIDE, STILL_SIDE), Image.Resampling.BILINEAR, box))
    # Stretched, so that a dark or pale picture loses nothing to rounding.
    spread = min(255, math.ceil(small.max() - small.min()))
    levels = np.rint((small - small.min()) * (255 / max(spread, 1))).astype(np.uint8)
    header = HEADER.pack(VERSION, 0, spread, round(100 * _plain_share(picture)), 0)
    return b"".join([header, levels.tobytes(), tints.tobytes()])


def _ground(picture: NDArray[np.uint8]) -> float:
    return float(np.median(picture[[0, 0, -1, -1], [0, -1, 0, -1]]))


def _without_margins(planes: NDArray[np.uint8]) -> NDArray[np.uint8]:
    picture = planes[0]
    ground = _ground(picture)
    tolerance = max(8, (int(picture.max()) - int(picture.min())) / 6)
    rows, columns = (
        np.flatnonzero((picture.max(axis) > ground + tolerance) | (picture.min(axis) < ground - tolerance))
        for axis in (1, 0)
    )
    if min(len(rows), len(columns)) < 4:
        return planes
    return planes[:, _widened(rows, picture.shape[0]), _widened(columns, picture.shape[1])]


def _widened(lines: NDArray[np.intp], length: int) -> slice:
    """From the first line to the last, but not so close that a smaller copy would look blurred."""
    spare = max(0, round((_CLOSEST_SHARE * length - (lines[-1] + 1 - lines[0])) / 2))
    return slice(max(0, lines[0] - spare), lines[-1] + 1 + spare)


def _plain_share(picture: NDArray[np.uint8]) -> float:
    """How much of a picture is bare, as paper is: of one level, or the same from one spot to the next."""
    stride = max(1, min(picture.shape) // 96)
    spots = picture[::stride, ::stride].astype(np.int16)
    counts = np.bincount(spots.ravel())
    width = max(2, round(0.04 * int(np.ptp(spots))))
    ground_share = np.convolve(counts, np.ones(width)).max() / spots.size
    even = (np.abs(np.diff(spots, axis=0))[:, 1:] <= 1) & (np.abs(np.diff(spots, axis=1))[1:] <= 1)
    return float(max(ground_share, even.sum() / spots.size - 0.1))


class VideoPrinter:
    """Makes a video's fingerprint from its small frames. It keeps two a second, for up to four hours.

    Each is a mean over a second, so that a copy which starts between two steps can be interpolated.
    """

    def __init__(self) -> None:
        self._steps: list[NDArray[np.uint8]] = []
        self._open: dict[int, tuple[NDArray[np.float32], float]] = {}  # weighted sums, and their weights
        self._start_seconds = 0.0
        self._seconds = 0.0
        self._ticks = 0
        self._last: NDArray[np.uint8] | None = None
        self._shapes: tuple[tuple[int, ...], ...] = ()  # of a frame's luma and chroma

    def add(self, luma: NDArray[np.uint8], chroma: NDArray[np.uint8], seconds: NDArray[np.float64]) -> None:
        """The next frames with their borders, (T, h, w) and (T, 2, h / 2, w / 2), and when each appears."""
        if not len(luma):
            return
        self._shapes = luma.shape[1:], chroma.shape[1:]
        frames = np.concatenate([planes.reshape(len(luma), -1) for planes in (luma, chroma)], axis=1)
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
            for side, total in enumerate(weights @ shown):
                earlier, weight = self._open.get(step + side, (np.zeros_like(total), 0.0))
                self._open[step + side] = (earlier + total, weight + float(weights[side].sum()))
            self._ticks += len(phases)
            if self._ticks % _TICKS_PER_STEP == 0:
                self._steps.append(_mean(*self._open.pop(step)))
        self._last = frames[-1].copy()

    def finish(self, box_shares: Shares) -> bytes:
        """`box_shares` is the picture inside its borders."""
        if self._last is None:
            return HEADER.pack(VERSION, 1, 0, 0, 0)
        count = min(int(self._seconds / STEP_SECONDS) + 1, _MOST_STEPS)
        steps = self._steps + [_mean(*self._open[step]) for step in range(len(self._steps), count)]
        parts = np.split(np.array(steps), [math.prod(self._shapes[0])], axis=1)
        frames, chroma = (
            part.reshape(count, *shape) for part, shape in zip(parts, self._shapes, strict=True)
        )
        boxes = [box_shares]
        if close_up := _lit_box(frames, box_shares):
            boxes.append(close_up)
        views = np.stack([_shrink(frames, box, STEP_SIDE) for box in boxes])
        tints = np.stack([_shrink(chroma, box, TINT_SIDE) for box in boxes])
        return Video(self._seconds, views, tints).to_bytes()


def _lit_box(frames: NDArray[np.uint8], box: Shares) -> Shares | None:
    """A box without its margins, if they are wide. Bars too doubtful to crop must not hide a copy."""
    highest, lowest = frames.max(axis=0), frames.min(axis=0)
    ground = _ground(highest)
    is_lit = (highest > ground + _LEAST_LIT_LEVELS) | (lowest < ground - _LEAST_LIT_LEVELS)
    rows, columns = (np.flatnonzero(is_lit.any(axis)) for axis in (1, 0))
    if min(len(rows), len(columns)) < 8:
        return None
    # The outermost lit pixels are partly margin.
    height, width = is_lit.shape
    left, top = max(box[0], (columns[0] + 0.5) / width), max(box[1], (rows[0] + 0.5) / height)
    right, bottom = min(box[2], (columns[-1] + 0.5) / width), min(box[3], (rows[-1] + 0.5) / height)
    share = max(0, right - left) * max(0, bottom - top) / ((box[2] - box[0]) * (box[3] - box[1]))
    return (left, top, right, bottom) if 0.1 < share < 0.9 else None


def _shrink(frames: NDArray[np.uint8], box: Shares, side: int) -> NDArray[np.uint8]:
    rows, columns = (
        _shrinker(frames.shape[-2], side, *box[1::2]),
        _shrinker(frames.shape[-1], side, *box[::2]),
    )
    return np.stack([np.rint(rows @ frame @ columns.T).astype(np.uint8) for frame in frames])


def _mean(total: NDArray[np.float32], weight: float) -> NDArray[np.uint8]:
    return np.asarray(np.rint(total / weight), np.uint8)


def _shrinker(length: int, side: int, start_share: float, end_share: float) -> NDArray[np.float32]:
    """The matrix (side, length) that shrinks a part of a line, without the pixels that touch a bar."""
    start, end = start_share * length, end_share * length
    inset = _INSET_SHARE * (end - start)
    cell = (end - start - 2 * inset) / side
    centres, pixels = start + inset + cell * (np.arange(side) + 0.5), np.arange(length) + 0.5
    weights = np.maximum(0, 1 - np.abs(pixels - centres[:, None]) / max(cell, 1))
    weights *= np.where((pixels - 0.5 >= start - 0.05) & (pixels + 0.5 <= end + 0.05), 1, 1e-3)
    return np.asarray(weights / weights.sum(axis=1, keepdims=True), np.float32)


def excerpt(fingerprint: bytes, start_seconds: float, end_seconds: float) -> bytes:
    """The fingerprint of a part of a video. Times count from its first frame. A still's is unchanged."""
    if not HEADER.unpack_from(fingerprint)[1]:
        return fingerprint
    video = Video.from_bytes(fingerprint)
    start_seconds, end_seconds = max(start_seconds, 0), min(end_seconds, video.seconds)
    steps = np.s_[:, math.ceil(start_seconds / STEP_SECONDS) : int(end_seconds / STEP_SECONDS) + 1]
    return Video(max(0, end_seconds - start_seconds), video.views[steps], video.tints[steps]).to_bytes()
