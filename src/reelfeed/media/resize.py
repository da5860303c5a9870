"""Writing a still picture into the caller's pixels, with the scaler that videos go through."""

import math

import numpy as np
from av.video.frame import VideoFrame
from av.video.reformatter import Interpolation, VideoReformatter
from PIL import Image
from PIL.ImageCms import ImageCmsTransform

from reelfeed.media.base import Pixels, View
from reelfeed.media.graph import plane_array, rgb_planes

_BICUBIC = Interpolation.BICUBIC | Interpolation.ACCURATE_RND
_UNNOTICED_SHIFT_PIXELS = 0.03  # of the output


def write_view(
    picture: Pixels, reduction: int, view: View, transform: ImageCmsTransform | None, out: Pixels
) -> None:
    """From `picture` (h, w, 3), which is the stored one divided by `reduction`, to `out` (3, H, W)."""
    left, top, width, height = (value / reduction for value in view.box)
    columns, inner_x = _enclose(left, width, view.width)
    rows, inner_y = _enclose(top, height, view.height)
    crop = picture[rows, columns]

    # FFmpeg is several times faster, but only Pillow can crop between the pixels of a reduced picture.
    size = (crop.shape[1] if inner_x else view.width, crop.shape[0] if inner_y else view.height)
    planes = _scale_planes(crop, *size)
    if inner_x or inner_y:
        (x0, x1), (y0, y1) = inner_x or (0, view.width), inner_y or (0, view.height)
        planes = [
            np.asarray(
                Image.fromarray(plane).resize(
                    (view.width, view.height), Image.Resampling.BICUBIC, (x0, y0, x1, y1)
                )
            )
            for plane in planes
        ]
    if transform:
        merged = Image.merge("RGB", [Image.fromarray(plane) for plane in planes])
        planes = [np.asarray(band) for band in transform.apply(merged).split()]

    transpose, flip_x, flip_y = view.orientation
    for channel, plane in enumerate(planes):
        out[channel] = (plane.T if transpose else plane)[:: -1 if flip_y else 1, :: -1 if flip_x else 1]


def _enclose(start: float, length: float, out_length: int) -> tuple[slice, tuple[float, float] | None]:
    """Whole pixels for a span, and where the span lies in them, unless they are close enough to it."""
    end = start + length
    shift = max(abs(start - round(start)), abs(end - round(end))) * out_length / length
    if shift <= _UNNOTICED_SHIFT_PIXELS:
        return slice(round(start), round(end)), None
    first = math.floor(start)
    return slice(first, math.ceil(end)), (start - first, end - first)


def _scale_planes(picture: Pixels, width: int, height: int) -> list[Pixels]:
    """Scales each channel as a grey picture, which spares FFmpeg its lossy round trip through YUV."""
    planes = rgb_planes(VideoFrame.from_numpy_buffer(picture, "rgb24").reformat(format="gbrp", threads=1))
    if (height, width) == picture.shape[:2]:
        return planes
    scaler = VideoReformatter()
    greys = (VideoFrame.from_numpy_buffer(plane, "gray") for plane in planes)
    return [
        plane_array(scaler.reformat(grey, width, height, interpolation=_BICUBIC, threads=1).planes[0])
        for grey in greys
    ]
