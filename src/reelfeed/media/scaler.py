"""One fused pass from a decoded frame to the caller's pixels: crop, scale, colour and turn."""

import platform

import av
import numpy as np
from av.video.frame import VideoFrame

from reelfeed.media.base import Colour, Pixels, View
from reelfeed.media.colour import UNSPECIFIED, ColourTags, mapped_planes
from reelfeed.media.geometry import Orientation
from reelfeed.media.graph import FilterChain, Step, plane_array, rgb_planes

_FLAGS = "flags=bicubic+accurate_rnd+full_chroma_int+full_chroma_inp"
# FFmpeg's new colour converter is three times as fast as the one inside its scaler. It has to be asked for as
# "unstable", so it is used only where it has been checked: in FFmpeg 8 and 9, on x86.
_HAS_FAST_COLOUR = av.library_versions["libswscale"] < (11,) and platform.machine() in ("x86_64", "AMD64")
_FAST_COLOUR = "flags=neighbor+accurate_rnd+unstable:sws_dither=none"
# These codecs put chroma on the left of its block. Before FFmpeg 9, the scaler takes all chroma for centred.
_LEFT_SITED_CODECS = (
    ("h264", "hevc", "mpeg2video", "mpeg4") if av.library_versions["libswscale"] >= (10,) else ()
)
_TRANSPOSE_DIRECTIONS = {
    (False, False): "cclock_flip",
    (True, False): "clock",
    (False, True): "cclock",
    (True, True): "clock_flip",
}


def _has_alpha(frame: VideoFrame) -> bool:
    return frame.format.has_palette or any(component.is_alpha for component in frame.format.components)


def retag(frame: VideoFrame, tags: ColourTags) -> None:
    """Tells FFmpeg the matrix and range, and hides the rest: it takes seconds to set up for those."""
    frame.colorspace, frame.color_range = tags.matrix, tags.range
    frame.color_trc = frame.color_primaries = UNSPECIFIED


class Scaler:
    """Converts frames that have the size, format and tags of `template`, which has been through `retag`."""

    def __init__(
        self,
        template: VideoFrame,
        tags: ColourTags,
        view: View,
        codec_name: str,
        background: Colour,
        repeats_chroma: bool,
    ) -> None:
        left, top, width, height = view.box
        steps: list[Step] = [("crop", f"{width}:{height}:{left}:{top}:exact=1")]
        size = f"{view.width}:{view.height}"
        shrink = width / view.width
        is_common = template.format.name in ("yuv420p", "yuvj420p") and not tags.needs_table
        siting = _chroma_siting(template, left, top, codec_name)
        self._flatten, self._background = None, background
        if _has_alpha(template):  # Composite first, or colours that the alpha hides would bleed into edges.
            self._flatten = FilterChain(template, [*steps, ("scale", _FLAGS + siting), ("format", "gbrap")])
            template, steps, siting = _planar_frame(width, height), [], ""
        is_unscaled = (width, height) == (view.width, view.height)
        self._is_packed = repeats_chroma and is_common and is_unscaled and not siting
        kernel = "flags=bicubic" if self._is_packed else _kernel(shrink) if is_common else _FLAGS
        steps.append(("scale", f"{size}:{kernel}{siting}"))
        if is_common and shrink > 1 and _HAS_FAST_COLOUR:
            steps += [("format", "yuv444p"), ("scale", _FAST_COLOUR)]
        if tags.needs_table:
            steps += [("format", "rgb48le"), ("haldclut", "clut=first")]
        else:
            steps.append(("format", "rgb24" if self._is_packed else "gbrp"))
        steps += _turning_steps(view.orientation)
        self._chain = FilterChain(template, steps, tags.table() if tags.needs_table else None)
        self._planes_of = mapped_planes if tags.needs_table else rgb_planes
        # `vflip` would have the colour converter write upwards, at which it crashes in a narrow picture.
        self._row_step = -1 if view.orientation.flip_y and not view.orientation.transpose else 1
        self._num_frames = 0

    def write(self, frame: VideoFrame, out: Pixels) -> None:
        """`out` is (3, H, W)."""
        if self._flatten:
            self._flatten.push(frame)
            frame = self._composite(self._flatten.pull())
        frame.pts, self._num_frames = self._num_frames, self._num_frames + 1
        self._chain.push(frame)
        converted = self._chain.pull()
        if self._is_packed:
            out.transpose(1, 2, 0)[:] = converted.to_ndarray()[:: self._row_step]
            return
        for channel, plane in enumerate(self._planes_of(converted)):
            out[channel] = plane[:: self._row_step]

    def close(self) -> None:
        self._chain.close()
        if self._flatten:
            self._flatten.close()

    def _composite(self, frame: VideoFrame) -> VideoFrame:
        flat = _planar_frame(frame.width, frame.height)
        alpha = plane_array(frame.planes[3]).astype(np.uint16)
        for level, source, target in zip(self._background, rgb_planes(frame), rgb_planes(flat), strict=True):
            target[:] = (source * alpha + level * (255 - alpha) + 127) // 255
        return flat


def _kernel(shrink: float) -> str:
    """The scaler is far faster with 8 taps than with more, and bicubic takes `4 * shrink`.

    Just above that, as from 1080 rows to 480, a Lanczos kernel that is cut to fit differs little from it.
    Bilinear is no faster, and it and area come down to 40 dB or less on detailed footage.
    """
    return f"flags=lanczos+full_chroma_int:param0={4.15 / shrink:.3f}" if 2 < shrink < 2.27 else _FLAGS


def _turning_steps(orientation: Orientation) -> list[Step]:
    """All but a plain flip from top to bottom, which `Scaler.write` does as it copies."""
    transpose, flip_x, flip_y = orientation
    if transpose:
        return [("transpose", _TRANSPOSE_DIRECTIONS[flip_x, flip_y])]
    return [("hflip", "")] * flip_x


def _planar_frame(width: int, height: int) -> VideoFrame:
    frame = VideoFrame(width, height, "gbrp")
    retag(frame, ColourTags.of(frame))
    return frame


def _chroma_siting(frame: VideoFrame, left: int, top: int, codec_name: str) -> str:
    """Scaler options that keep chroma in place when a crop starts inside a chroma block."""
    block_width, block_height = 4 // frame.format.chroma_width(4), 4 // frame.format.chroma_height(4)
    if left % block_width == top % block_height == 0:
        return ""
    # Positions count 256ths of a luma sample, from the first one, and the scaler takes -512 at least.
    x = 0 if codec_name in _LEFT_SITED_CODECS else 128 * (block_width - 1)
    x = max(x - 256 * (left % block_width), -512)
    y = 128 * (block_height - 1) - 256 * (top % block_height)
    return f":in_h_chr_pos={x}:in_v_chr_pos={y}"
