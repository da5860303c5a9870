"""One fused pass from a decoded frame to the caller's pixels: crop, scale, colour and turn."""

import numpy as np
from av.video.frame import VideoFrame
from av.video.plane import VideoPlane

from reelfeed.media.base import Colour, Pixels, View
from reelfeed.media.colour import UNSPECIFIED, ColourTags
from reelfeed.media.geometry import Orientation
from reelfeed.media.graph import FilterChain, Step

# These codecs put chroma on the left column of its block, and the others at its centre.
_LEFT_SITED_CODECS = ("h264", "hevc", "mpeg2video", "mpeg4")
_TRANSPOSE_DIRECTIONS = {
    (False, False): "cclock_flip",
    (True, False): "clock",
    (False, True): "cclock",
    (True, True): "clock_flip",
}
_RGB_PLANES = (2, 0, 1)  # of FFmpeg's green, blue, red


def has_alpha(frame: VideoFrame) -> bool:
    return frame.format.has_palette or any(component.is_alpha for component in frame.format.components)


def retag(frame: VideoFrame, tags: ColourTags) -> None:
    """Tells FFmpeg the matrix and range, and hides the rest: it takes seconds to set up for those."""
    frame.colorspace, frame.color_range = tags.matrix, tags.range
    frame.color_trc = frame.color_primaries = UNSPECIFIED


class Scaler:
    """Converts frames that have the size, format and tags of `template`, which has been through `retag`."""

    def __init__(
        self, template: VideoFrame, tags: ColourTags, view: View, codec_name: str, background: Colour
    ) -> None:
        left, top, width, height = view.box
        steps: list[Step] = [("crop", f"{width}:{height}:{left}:{top}:exact=1")]
        size = f"{view.width}:{view.height}:flags=bicubic"
        siting = _chroma_siting(template, left, top, codec_name)
        self._flatten, self._background = None, np.array(background, np.uint16)[:, None, None]
        if has_alpha(template):  # Composite first, or colours that the alpha hides would bleed into edges.
            self._flatten = FilterChain(
                template, [*steps, ("scale", f"flags=bicubic{siting}"), ("format", "gbrap")]
            )
            template, steps, siting = _planar_frame(width, height), [], ""
        steps.append(("scale", size + siting))
        if tags.needs_table:
            steps += [("format", "gbrp16le"), ("haldclut", "clut=first"), ("scale", "sws_dither=none")]
        steps += [("format", "gbrp"), *turning_steps(view.orientation)]
        self._chain = FilterChain(template, steps, tags.table() if tags.needs_table else None)
        self._num_frames = 0

    def write(self, frame: VideoFrame, out: Pixels) -> None:
        """`out` is (3, H, W)."""
        if self._flatten:
            self._flatten.push(frame)
            frame = self._composite(self._flatten.pull())
        frame.pts, self._num_frames = self._num_frames, self._num_frames + 1
        self._chain.push(frame)
        planes = self._chain.pull().planes
        for channel, plane in enumerate(_RGB_PLANES):
            out[channel] = plane_array(planes[plane])

    def close(self) -> None:
        self._chain.close()
        if self._flatten:
            self._flatten.close()

    def _composite(self, frame: VideoFrame) -> VideoFrame:
        flat = _planar_frame(frame.width, frame.height)
        alpha = plane_array(frame.planes[3]).astype(np.uint16)
        for level, plane in zip(self._background, _RGB_PLANES, strict=True):
            mixed = plane_array(frame.planes[plane]) * alpha + level * (255 - alpha)
            plane_array(flat.planes[plane])[:] = (mixed + 127) // 255
        return flat


def turning_steps(orientation: Orientation) -> list[Step]:
    transpose, flip_x, flip_y = orientation
    if transpose:
        return [("transpose", _TRANSPOSE_DIRECTIONS[flip_x, flip_y])]
    return [("vflip", "")] * flip_y + [("hflip", "")] * flip_x + [("copy", "")] * (flip_y and not flip_x)


def plane_array(plane: VideoPlane) -> Pixels:
    return np.ndarray((plane.height, plane.width), np.uint8, plane, strides=(plane.line_size, 1))


def _planar_frame(width: int, height: int) -> VideoFrame:
    frame = VideoFrame(width, height, "gbrp")
    retag(frame, ColourTags.of(frame))
    return frame


def _chroma_siting(frame: VideoFrame, left: int, top: int, codec_name: str) -> str:
    """Scaler options that keep chroma in place when a crop starts inside a chroma block."""
    block_width, block_height = 4 // frame.format.chroma_width(4), 4 // frame.format.chroma_height(4)
    skipped_x, skipped_y = left % block_width, top % block_height
    if not skipped_x and not skipped_y:
        return ""
    # Positions count 256ths of a luma sample, from the first one.
    x = 0 if codec_name in _LEFT_SITED_CODECS else 128 * (block_width - 1)
    y = 128 * (block_height - 1)
    return f":in_h_chr_pos={max(x - 256 * skipped_x, -512)}:in_v_chr_pos={y - 256 * skipped_y}"
