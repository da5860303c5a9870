"""Generated images and videos whose frames can be told apart by their pixels."""

from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from PIL import Image

_GRID = 4  # The top half holds 4 x 3 blocks, each one bit of the index.
_CODEC_OPTIONS = {
    "libx264": {"preset": "veryfast", "crf": "18", "sc_threshold": "0"},
    "libx265": {"preset": "ultrafast", "crf": "18", "x265-params": "log-level=none:pools=none:scenecut=0"},
    "libvpx": {"deadline": "realtime", "cpu-used": "8", "crf": "10", "b": "1M"},
    "libvpx-vp9": {"deadline": "realtime", "cpu-used": "8", "crf": "20", "b": "0"},
    "libsvtav1": {"preset": "12", "crf": "25", "svtav1-params": "lp=1"},
    "mpeg4": {"qmin": "2", "qmax": "2"},
    "mpeg2video": {"qmin": "2", "qmax": "2"},
}


def make_frame(index, width=64, height=48, tint=0):
    """uint8 (H, W, 3): the index in black and white blocks, above colours that move with it."""
    y, x = np.mgrid[:height, :width]
    phase = 2 * np.pi * (x / width + index / 23)
    frame = np.stack(
        [np.sin(phase + tint), np.sin(phase + 2 + y / height), np.cos(3 * y / height + tint + 0 * x)], -1
    )
    frame = 128 + 90 * frame
    bit = (6 * y // height) * _GRID + _GRID * x // width
    frame[bit < 12] = 30 + 195 * (index >> bit[bit < 12] & 1)[:, None]
    return frame.astype(np.uint8)


def frame_indices(frames):
    """Reads the indices back from (..., 3, H, W) frames of any size that are not cropped or turned."""
    frames = np.asarray(frames)
    height, width = frames.shape[-2:]
    bits = np.arange(12)
    centres = frames[..., 1, (2 * (bits // _GRID) + 1) * height // 12, (2 * (bits % _GRID) + 1) * width // 8]
    return ((centres > 127) << bits).sum(-1).tolist()


def write_image(path, width=64, height=48, *, index=0, tint=0, **options):
    """Writes a still in the format of its extension. Files with another `index` or `tint` differ."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(make_frame(index, width, height, tint)).save(path, **options)
    return path


def write_video(
    path,
    num_frames=20,
    width=64,
    height=48,
    fps=25,
    *,
    tint=0,
    codec="libx264",
    gop=12,
    pix_fmt="yuv420p",
    frames=None,
    times=None,
    options=None,
    container_options=None,
    configure=None,
):
    """Writes a video in the container of its extension. Files with another `tint` differ.

    `frames` replaces the generated ones with RGB(A) arrays or PyAV frames, `times` gives each frame's
    time in units of 1 / fps, and `configure(stream)` runs before the first is encoded.
    """
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    if frames is None:
        frames = [
            make_frame(index, width, height, tint) for index in range(len(times) if times else num_frames)
        ]
    frames = [
        av.VideoFrame.from_ndarray(frame, "rgba" if frame.shape[2] == 4 else "rgb24")
        if isinstance(frame, np.ndarray)
        else frame
        for frame in frames
    ]
    rate = Fraction(fps).limit_denominator(1001)
    with open(path, "w+b") as file, av.open(file, "w", container_options=container_options) as container:
        stream = container.add_stream(codec, rate, options=_CODEC_OPTIONS.get(codec, {}) | (options or {}))
        encoder = stream.codec_context
        encoder.width, encoder.height, encoder.pix_fmt = frames[0].width, frames[0].height, pix_fmt
        encoder.gop_size, encoder.thread_count = gop, 1
        if configure:
            configure(stream)
        for index, frame in enumerate(frames):
            is_hd_rgb = frame.format.is_rgb and (frame.width >= 1280 or frame.height > 576)
            frame = frame.reformat(format=pix_fmt, dst_colorspace="ITU709" if is_hd_rgb else None, threads=1)
            frame.pts, frame.time_base = times[index] if times else index, 1 / rate
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def psnr(first, second):
    error = np.mean((np.asarray(first, np.float64) - np.asarray(second, np.float64)) ** 2)
    return 10 * np.log10(255**2 / max(error, 1e-10))
