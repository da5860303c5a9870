"""The pictures of one sample. This runs in a supervised process."""

import base64
import io
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from reelfeed.media import FrameRequest, cover_box, open_media
from reelfeed.planning import PlanSettings
from reelfeed.planning.clock import Clock
from reelfeed.planning.visits import Visit, choose_frames

Pixels = NDArray[np.uint8]

_STILL_SIDE_PIXELS = 256
_STRIP_FRAME_PIXELS = (128, 320)  # height and width that a frame of a strip fits in
_STRIP_ASPECT = 6
_WHOLE_SIDE_PIXELS = 128
_JPEG_QUALITY = 78
_FILM_LEVEL = 68  # As in page.css: a grey that nobody takes for a black border.

_BLACK_LEVEL = 24
_LEAST_BORDER_SHARE = 0.04
_LEAST_EDGE_SHARE = 0.3


def draw_sample(
    location: str, size: list[int], visit: list[Any], clock: list[Any], settings: dict[str, Any]
) -> dict[str, Any]:
    """`picture` and `whole` are data URLs: frames as they train, and the first of them uncropped."""
    options, clip = PlanSettings(**settings), Visit(*visit)
    red, green, blue = options.background
    with open_media(location, background=(red, green, blue)) as media:
        info = media.info
        indices = choose_frames(clip, options, Clock(*clock), media.timeline)[0].ravel()
        is_still = info.kind == "image" or len(indices) == 1
        wanted = 1 if is_still else np.clip(round(_STRIP_ASPECT * size[0] / size[1]), 3, 8)
        indices = indices[np.linspace(0, len(indices) - 1, min(wanted, len(indices))).round().astype(int)]

        bounds = (_STILL_SIDE_PIXELS, _STILL_SIDE_PIXELS) if is_still else _STRIP_FRAME_PIXELS
        frames = _frames_within(len(indices), size[0], size[1], bounds)
        wholes = _frames_within(len(indices), info.height, info.width, (_WHOLE_SIDE_PIXELS,) * 2)
        box = cover_box(info.width, info.height, size[1], size[0])
        media.read(
            [
                FrameRequest(indices, frames, box),
                FrameRequest(indices, wholes, (0, 0, info.width, info.height)),
            ]
        )
    return {
        "picture": _data_url(_side_by_side(frames)),
        "whole": _data_url(wholes[0]),
        "box": (np.array(box) / np.tile([info.width, info.height], 2)).tolist(),
        "is_still": is_still,
        "border_share": border_share(wholes),
    }


def border_share(frames: Pixels) -> float:
    """The share of frames (T, 3, H, W) taken up by black bars on two opposite sides.

    A bar is black in every frame and ends at a straight edge, which a dark scene does not.
    """
    is_lit = frames.max(axis=(0, 1)) > _BLACK_LEVEL  # (H, W)
    return float(1 - (1 - _bars(is_lit)) * (1 - _bars(is_lit.T)))


def _bars(is_lit: NDArray[np.bool_]) -> float:
    """The share of the rows that lie in bars at the top and the bottom."""
    lit_shares = is_lit.mean(axis=1)
    lit_rows = np.flatnonzero(lit_shares > 0.02)
    if len(lit_rows) < 3:
        return 0.0
    top, bottom = lit_rows[0], len(is_lit) - 1 - lit_rows[-1]
    # Scaling blurs the edge over a row or two.
    edge = max(lit_shares[lit_rows[:2]].max(), lit_shares[lit_rows[-2:]].max())
    share = float(top + bottom) / len(is_lit)
    are_bars = min(top, bottom) > 0 and share >= _LEAST_BORDER_SHARE and edge >= _LEAST_EDGE_SHARE
    return share if are_bars else 0.0


def _frames_within(count: int, height: int, width: int, bounds: tuple[int, ...]) -> Pixels:
    zoom = min(1, bounds[0] / height, bounds[1] / width)
    return np.empty((count, 3, max(1, round(height * zoom)), max(1, round(width * zoom))), np.uint8)


def _side_by_side(frames: Pixels) -> Pixels:
    gap = max(1, frames.shape[2] // 40)
    return np.concatenate(np.pad(frames, [(0, 0)] * 3 + [(0, gap)], constant_values=_FILM_LEVEL), axis=2)[
        ..., :-gap
    ]


def _data_url(frame: Pixels) -> str:
    buffer = io.BytesIO()
    Image.fromarray(frame.transpose(1, 2, 0)).save(buffer, "JPEG", quality=_JPEG_QUALITY, optimize=True)
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()
