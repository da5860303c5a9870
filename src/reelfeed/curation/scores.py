"""Motion, sharpness and brightness, in units that depend on neither a file's size nor its frame rate.

Pictures are grey, from 0 for black to 255 for white, and their borders are already cut off.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

_Floats = NDArray[np.floating[Any]]

SHARPNESS_SIDE = 320

_OVERLAY_SHARE = 0.19
_TINY_SIDE = 128
_PAIR_GAP_SECONDS = 0.1
_PAIRS_PER_SECOND = 3
_GOLDEN_SHARE = 0.618034
_BLOCK_PIXELS = 6
_LEAST_SLOPE_LEVELS = 0.5  # for each pixel. A flatter block shows no motion, whatever it does.
_BLACK_LEVEL = 26
_BLACK_RANGE_LEVELS = 12
_CODEC_NOISE_LEVELS = 6


class Scores(NamedTuple):
    motion: float  # The picture's mean speed, in percent of its longer side each second
    brightness: float  # The mean grey level, from 0 to 1
    is_black: bool
    is_frozen: bool


def measure_sharpness(picture: NDArray[np.uint8]) -> float:
    """The share of the edges' contrast that a slight blur takes away, or NaN for a picture without edges.

    A picture that is blurred already has little to lose. Strong edges count most, so a sharp subject before
    a soft ground is sharp. The softer of the two directions counts, since a shaken camera blurs only one.
    """
    height, width = picture.shape
    zoom = SHARPNESS_SIDE / max(height, width)
    if zoom != 1:
        size = (max(8, round(width * zoom)), max(8, round(height * zoom)))
        picture = np.asarray(Image.fromarray(picture).resize(size, Image.Resampling.BICUBIC, reducing_gap=3))
    # Logos and subtitles are sharp whatever the picture is, so they are left out if the rest has edges.
    rim = round(_OVERLAY_SHARE * len(picture))
    for part in (picture[rim : len(picture) - rim], picture):
        if shares := _blur_losses(part.astype(np.float32)):
            return max(0.0, min(shares))
    return 0.0 if np.ptp(picture) > _BLACK_RANGE_LEVELS else math.nan


def _blur_losses(levels: NDArray[np.float32]) -> list[float]:
    """For each direction that has edges."""
    rounding = levels.size / 6  # Whole levels make small steps in any picture, which are no edges.
    shares = []
    for lines in (levels, levels.T):
        slopes = lines[1:] - lines[:-1]
        if (energy := _energy(slopes[1:-1])) > 1.5 * rounding:
            shares.append(1 - _energy(slopes[:-2] + slopes[1:-1] + slopes[2:]) / 9 / (energy - rounding))
    return shares


def score_frames(frames: NDArray[np.uint8], seconds: NDArray[np.float64]) -> Scores:
    """Scores a shot from small frames (T, h, w) and their times, or a still from one."""
    aspect = frames.shape[2] / frames.shape[1]
    if (factor := max(frames.shape[1:]) // _TINY_SIDE) > 1:
        frames = np.stack([np.asarray(Image.fromarray(frame).reduce(factor)) for frame in frames])
    pixels = frames.reshape(len(frames), -1)
    means = pixels.sum(axis=1, dtype=np.uint32) / pixels.shape[1]
    are_black = (means <= _BLACK_LEVEL) & (pixels.max(axis=1) <= means + _BLACK_RANGE_LEVELS)
    is_frozen = len(frames) > 1 and _is_frozen(pixels)
    return Scores(
        motion=0.0 if is_frozen else _motion(frames, np.asarray(seconds), aspect),
        brightness=float(means.mean() / 255),
        is_black=bool(are_black.mean() >= 0.9),
        is_frozen=is_frozen,
    )


def merge_scores(pieces: Sequence[Scores], seconds: Sequence[float]) -> Scores:
    """The scores of a shot, from those of its pieces and their lengths."""
    weights = np.maximum(seconds, 1e-6)
    return Scores(
        motion=float(np.average([piece.motion for piece in pieces], weights=weights)),
        brightness=float(np.average([piece.brightness for piece in pieces], weights=weights)),
        is_black=bool(np.average([piece.is_black for piece in pieces], weights=weights) >= 0.9),
        is_frozen=all(piece.is_frozen for piece in pieces),
    )


def _energy(values: NDArray[np.float32]) -> float:
    return float(np.einsum("ij,ij->", values, values))


def _is_frozen(pixels: NDArray[np.uint8]) -> bool:
    """Whether no spot of frames (T, pixels) ever changes by more than a codec's noise."""
    changes = pixels.max(axis=0) - pixels.min(axis=0)
    # A coarse codec disturbs the whole picture, and a small subject only its own spot.
    noise = min(float(changes.mean()), _CODEC_NOISE_LEVELS / 3)
    return bool(changes.max() <= _CODEC_NOISE_LEVELS + 3 * noise)


def _motion(frames: NDArray[np.uint8], seconds: NDArray[np.float64], aspect: float) -> float:
    if len(frames) < 2 or seconds[-1] <= seconds[0] or min(frames.shape[1:]) < _BLOCK_PIXELS + 3:
        return 0.0
    count = max(4, round((seconds[-1] - seconds[0]) * _PAIRS_PER_SECOND))
    # Even steps could keep time with frames that are held, as a cartoon's are, and never see one change.
    places = (np.arange(count) + np.arange(count) ** 2 * _GOLDEN_SHARE % 1) / count
    starts = seconds[0] + places * max(0, seconds[-1] - seconds[0] - _PAIR_GAP_SECONDS)
    firsts = np.unique(np.searchsorted(seconds, starts, side="right") - 1)
    lasts = np.searchsorted(seconds, seconds[firsts] + 0.75 * _PAIR_GAP_SECONDS).clip(max=len(frames) - 1)
    pairs = frames[np.stack([firsts, lasts])].astype(np.float32)  # (2, pairs, h, w)
    # How much of the picture's longer side one pixel is, across and down
    pixel = np.array([min(1, aspect) / frames.shape[2], min(1, 1 / aspect) / frames.shape[1]])

    shifts = _mean_shifts(pairs, pixel)
    # Slopes tell of shifts up to about a pixel, so larger ones are measured again on smaller frames.
    fast = np.arange(len(shifts))
    while min(pairs.shape[2:]) >= 2 * (_BLOCK_PIXELS + 2):
        are_fast = shifts[fast] > 0.6 * pixel.min()
        if not are_fast.any():
            break
        fast, pairs, pixel = fast[are_fast], _halve(pairs[:, are_fast]), pixel * 2
        shifts[fast] = _mean_shifts(pairs, pixel)
    return float(100 * shifts.sum() / max((seconds[lasts] - seconds[firsts]).sum(), 1e-6))


def _smooth(frames: NDArray[np.float32]) -> NDArray[np.float32]:
    rows = frames[..., :-1, :] + frames[..., 1:, :]
    return np.asarray((rows[..., :-1] + rows[..., 1:]) / 4)


def _simpson(frames: NDArray[np.float32], axis: int) -> NDArray[np.float32]:
    lines = frames.swapaxes(0, axis)
    return np.asarray((lines[:-2] + 4 * lines[1:-1] + lines[2:]).swapaxes(0, axis))


def _halve(frames: NDArray[np.float32]) -> NDArray[np.float32]:
    return _smooth(_smooth(frames))[..., ::2, ::2]


def _mean_shifts(pairs: NDArray[np.float32], pixel: NDArray[np.float64]) -> NDArray[np.float64]:
    """How far the blocks of each pair (2, pairs, h, w) move on average, by Lucas and Kanade's method."""
    first, last = _smooth(pairs)
    # A change of exposure is no motion.
    gain = (first.mean(axis=(1, 2), keepdims=True) + 1) / (last.mean(axis=(1, 2), keepdims=True) + 1)
    last = last * gain
    middle, change = (first + last) / 24, (last - first) / 36
    # Differences understate the slopes of fine detail. Simpson's weights, 1, 4 and 1, weaken a change alike.
    upright, level = _simpson(middle, 1), _simpson(middle, 2)
    across, down = upright[..., 2:] - upright[..., :-2], level[:, 2:] - level[:, :-2]
    change = _simpson(_simpson(change, 1), 2)

    rows, columns = (_block_means(length) for length in change.shape[1:])
    xx, xy, yy, xt, yt = (
        rows @ (a * b) @ columns.T  # (pairs, block rows, block columns)
        for a, b in ((across, across), (across, down), (down, down), (across, change), (down, change))
    )
    has_texture = xx + yy > _LEAST_SLOPE_LEVELS**2
    # Along a straight edge a shift cannot be seen, so there a block is taken to move with the whole picture.
    weights = has_texture / (xx + yy + _LEAST_SLOPE_LEVELS**2)
    whole = ((each * weights).sum(axis=(1, 2), keepdims=True) for each in (xx, xy, yy, xt, yt))
    pan_across, pan_down = _solve(*whole, damping=1e-3)
    damping = 0.01 * (xx + yy) + 0.02
    rightwards, downwards = _solve(
        xx, xy, yy, xt + damping * pan_across, yt + damping * pan_down, damping=damping
    )
    shifts = np.hypot(rightwards * pixel[0], downwards * pixel[1])
    return np.asarray((shifts * has_texture).sum(axis=(1, 2)) / has_texture.sum(axis=(1, 2)).clip(min=1))


def _solve(*means: _Floats, damping: _Floats | float) -> tuple[_Floats, _Floats]:
    """The shift across and down that best explains a change, from the mean products of it and the slopes."""
    xx, xy, yy, xt, yt = means
    xx, yy = xx + damping, yy + damping
    determinant = xx * yy - xy * xy
    return (yy * xt - xy * yt) / determinant, (xx * yt - xy * xt) / determinant


def _block_means(length: int) -> NDArray[np.float32]:
    """The matrix (blocks, length) that averages a line in blocks of nearly equal size."""
    count = max(1, length // _BLOCK_PIXELS)
    members = (np.arange(length) * count // length == np.arange(count)[:, None]).astype(np.float32)
    return np.asarray(members / members.sum(axis=1, keepdims=True))
