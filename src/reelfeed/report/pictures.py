"""The pictures of one sample or file, as data URLs. This runs in a supervised process."""

import base64
import io
import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from reelfeed.media import FrameRequest, Media, open_media
from reelfeed.media.geometry import cover_within
from reelfeed.media.writing import write_video
from reelfeed.planning.clock import Clock, Ints
from reelfeed.planning.visits import FrameChoice, Visit, choose_frames

Pixels = NDArray[np.uint8]

_STILL_BOUNDS = (256, 320)  # height and width
_STRIP_FRAME_BOUNDS = (112, 280)
_STRIP_ASPECT = 5
_FILM_LEVEL = 68  # As in page.css: a grey that nobody takes for a black border.
_QUALITY = 60

_LEAST_WHOLE_PIXELS, _MOST_STILL_PIXELS, _MOST_MOVIE_PIXELS = 320 * 180, 1280 * 720, 768 * 432
_PIXELS_PER_BYTE = 8  # of a still, and of one frame of a movie
_MOST_MOVIE_FRAMES, _BYTES_PER_MOVIE_FRAME = 81, 500


def draw_sample(
    location: str,
    size: list[int],
    box: list[int],
    visit: list[Any],
    clock: list[Any],
    choice: list[Any],
    background: list[int],
    max_bytes: int,
) -> dict[str, Any]:
    """`picture` has a few frames as they train. `whole` is the clip uncropped, in about `max_bytes`.

    `crop` is the part of `whole` that trains: left, top, width and height as shares.
    """
    red, green, blue = background
    with open_media(location, background=(red, green, blue)) as media:
        info, options, clip = media.info, FrameChoice(*choice), Visit(*visit)
        indices = choose_frames(clip, options, Clock(*clock), media.timeline)[0].ravel()
        is_still = info.kind == "image" or len(indices) == 1
        few = _spread(indices, 1 if is_still else np.clip(round(_STRIP_ASPECT * size[0] / size[1]), 3, 8))
        many = few if is_still else _spread(indices, _movie_frames(max_bytes))
        crop = cover_within((box[0], box[1], box[2], box[3]), size[1], size[0])
        frames = _frames_within(
            len(few), size[0], size[1], _STILL_BOUNDS if is_still else _STRIP_FRAME_BOUNDS
        )
        wholes = _whole_frames(len(many), info.height, info.width, max_bytes)
        media.read([FrameRequest(few, frames, crop), FrameRequest(many, wholes, _all_of(media))])
        if is_still:
            whole = _within(max_bytes, lambda tries: _webp(wholes[0], 80 - 30 * tries))
        else:
            fps = _pace(media, options, indices[: clip.valid_frames]) * len(many) / len(indices)
            whole = _within(max_bytes, lambda tries: _mp4(wholes, fps, max_bytes * 0.7**tries))
    return {
        "picture": _webp(_side_by_side(frames), _QUALITY),
        "whole": whole,
        "crop": (np.array(crop) / np.tile([info.width, info.height], 2)).round(4).tolist(),
        "aspect": round(info.width / info.height, 4),
        "is_still": is_still,
    }


def draw_file(location: str, seconds: float, background: list[int]) -> dict[str, Any]:
    """`picture` is the whole frame at that time."""
    red, green, blue = background
    with open_media(location, background=(red, green, blue)) as media:
        indices = np.zeros(1, np.int64)
        if seconds:
            indices += media.timeline.select(Fraction(round(1000 * seconds), 1000), Fraction(1), 1)[0]
        frames = _frames_within(1, media.info.height, media.info.width, _STILL_BOUNDS)
        media.read([FrameRequest(indices, frames, _all_of(media))])
    return {"picture": _webp(frames[0], _QUALITY)}


def _all_of(media: Media) -> tuple[int, int, int, int]:
    return (0, 0, media.info.width, media.info.height)


def _spread(indices: Ints, count: int) -> Ints:
    return indices.take(np.linspace(0, len(indices) - 1, min(count, len(indices))).round().astype(np.int64))


def _movie_frames(max_bytes: int) -> int:
    return min(_MOST_MOVIE_FRAMES, max(9, max_bytes // _BYTES_PER_MOVIE_FRAME))


def _pace(media: Media, options: FrameChoice, indices: Ints) -> float:
    """Frames a second: the plan's, or else the footage's own as far as that can be watched."""
    seconds = float(media.timeline.time_of(int(indices[-1])) - media.timeline.time_of(int(indices[0])))
    return options.fps or float(np.clip((len(indices) - 1) / max(seconds, 1e-3), 4, 60))


def _frames_within(count: int, height: int, width: int, bounds: tuple[int, int]) -> Pixels:
    zoom = min(1, bounds[0] / height, bounds[1] / width)
    return np.empty((count, 3, max(1, round(height * zoom)), max(1, round(width * zoom))), np.uint8)


def _whole_frames(count: int, height: int, width: int, max_bytes: int) -> Pixels:
    """Sized by area, so that a panorama is not a sliver. H.264 needs even sides."""
    most = _MOST_STILL_PIXELS if count == 1 else _MOST_MOVIE_PIXELS
    pixels = np.clip(_PIXELS_PER_BYTE * max_bytes * (1 if count == 1 else 0.5), _LEAST_WHOLE_PIXELS, most)
    zoom = min(1, math.sqrt(pixels / (height * width)), 2048 / max(height, width))
    sides = [2 * max(1, round(side * zoom / 2)) for side in (height, width)]
    return np.empty((count, *sides, 3), np.uint8).transpose(0, 3, 1, 2)  # Encoders want the channels last.


def _side_by_side(frames: Pixels) -> Pixels:
    gap = max(1, frames.shape[2] // 40)
    spaced = np.pad(frames, [(0, 0)] * 3 + [(0, gap)], constant_values=_FILM_LEVEL)
    return np.concatenate(spaced, axis=2)[..., :-gap]


def _within(max_bytes: int, encode: Callable[[int], str]) -> str:
    """The first try that fits, or else the last."""
    for tries in range(3):
        if len(url := encode(tries)) * 3 / 4 <= max_bytes:
            break
    return url


def _webp(frame: Pixels, quality: int) -> str:
    file = io.BytesIO()
    Image.fromarray(frame.transpose(1, 2, 0)).save(file, "WEBP", quality=quality, method=2)
    return "data:image/webp;base64," + base64.b64encode(file.getvalue()).decode()


def _mp4(frames: Pixels, fps: float, max_bytes: float) -> str:
    # The encoder may spend its buffer, and then its rate for each second. The rest is for the container.
    bits, file = 8 * max(1000, max_bytes - 2000), io.BytesIO()
    limits = {"bufsize": 0.4 * bits, "maxrate": max(1000, 0.6 * bits * fps / len(frames))}
    options = {"crf": "25", "preset": "veryfast", "threads": "1"} | {k: f"{v:.0f}" for k, v in limits.items()}
    rate = Fraction(max(fps, 0.01)).limit_denominator(100)
    write_video(file, frames.transpose(0, 2, 3, 1), rate, options=options)
    return "data:video/mp4;base64," + base64.b64encode(file.getvalue()).decode()
