"""Writing video, with or without sound."""

from collections.abc import Mapping
from fractions import Fraction
from typing import BinaryIO

import av
import numpy as np
from av.container import OutputContainer
from av.video.reformatter import ColorRange, Colorspace

from reelfeed.media.base import Pixels, Samples

_BT709 = 1  # FFmpeg's number for its matrix, primaries and transfer alike
_AAC_RATES = (16000, 22050, 24000, 32000, 44100, 48000)
_BITS_PER_SAMPLE = 4  # of both channels together: 192 kbit/s at 48 kHz


def write_video(
    file: BinaryIO,
    frames: Pixels,
    fps: int | Fraction | None,
    audio: Samples | None = None,
    sample_rate: int = 0,
    options: Mapping[str, str] | None = None,
) -> None:
    """An MP4 of frames (T, H, W, 3), and of sound (2, S) that starts with the first.

    It is H.264 with its colours tagged, so that players show what the model made. `options` are x264's.
    """
    with av.open(file, "w", "mp4") as container:
        stream = container.add_stream(
            "libx264", fps, {"crf": "16", **(options or {})}, height=frames.shape[1], width=frames.shape[2]
        )
        assert isinstance(stream, av.VideoStream)
        context = stream.codec_context
        context.colorspace = context.color_primaries = context.color_trc = _BT709
        context.color_range = ColorRange.MPEG
        if audio is not None:
            sound = SoundWriter(container, sample_rate)
            # The encoder refuses what a diverged model gives.
            sound.add(np.clip(np.nan_to_num(audio), -1, 1))
            sound.finish()
        for frame in map(av.VideoFrame.from_ndarray, frames):
            tagged = frame.reformat(
                format="yuv420p", dst_colorspace=Colorspace.ITU709, dst_color_range=ColorRange.MPEG
            )
            container.mux(stream.encode(tagged))
        container.mux(stream.encode())


class SoundWriter:
    """Adds a stereo AAC track to an MP4, whose edit list then hides the encoder's delay."""

    def __init__(self, container: OutputContainer, sample_rate: int) -> None:
        rate = sample_rate if sample_rate in _AAC_RATES else _AAC_RATES[-1]
        stream = container.add_stream("aac", rate, layout="stereo", bit_rate=_BITS_PER_SAMPLE * rate)
        assert isinstance(stream, av.AudioStream)
        stream.codec_context.thread_count = 1
        self._container, self._stream, self._sample_rate = container, stream, sample_rate
        self.num_written = 0

    def add(self, samples: Samples) -> None:
        if samples.shape[1]:
            frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples, np.float32), "fltp", "stereo")
            frame.sample_rate, frame.time_base = self._sample_rate, Fraction(1, self._sample_rate)
            frame.pts = self.num_written
            self._container.mux(self._stream.encode(frame))
            self.num_written += samples.shape[1]

    def finish(self) -> None:
        self._container.mux(self._stream.encode(None))
