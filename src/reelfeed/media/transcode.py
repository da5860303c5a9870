"""Proxies: small copies of videos, with the same timeline, that are quick to seek in and to decode."""

import contextlib
import os
from collections.abc import Iterator
from fractions import Fraction

import av
import numpy as np
import xxhash
from av.container import OutputContainer
from av.video.frame import VideoFrame
from av.video.reformatter import Colorspace, VideoReformatter
from av.video.stream import VideoStream

from reelfeed import storage
from reelfeed.errors import MediaError
from reelfeed.media.base import DECODE_VERSION, SOUND_VERSION, FrameRequest, Media
from reelfeed.media.colour import MATRIX_BT709, RANGE_LIMITED
from reelfeed.media.files import as_media_error
from reelfeed.media.reading import open_media
from reelfeed.media.timeline import Timeline
from reelfeed.media.video import Video
from reelfeed.media.writing import SoundWriter

# CAVLC and no deblocking halve the decoder's work. Flat B-frames can be skipped when they are not wanted.
_X264_OPTIONS = {
    "preset": "veryfast",
    "tune": "fastdecode",
    "x264-params": "b-adapt=0:b-pyramid=none:scenecut=0",
}
_SAMPLE_RATE = 48000


def write_proxy(
    location: str, target: str, short_side: int, gop: int, crf: int, keep_audio: bool = False
) -> bool:
    """Writes an H.264 MP4 that appears whole or not at all. False if `target` is that proxy already."""
    with as_media_error(location):
        recipe: tuple[object, ...] = (DECODE_VERSION, storage.file_version(location), short_side, gop, crf)
    if keep_audio:
        recipe += (SOUND_VERSION,)
    label = f"reelfeed proxy {xxhash.xxh3_64_hexdigest(ascii(recipe).encode())}"
    if _label_of(target) == label:
        return False

    with open_media(location) as media:
        if not isinstance(media, Video):
            raise MediaError(location, "It is an image with the name of a video. Correct its extension.")
        with as_media_error(location):
            media.check_complete()
            with _new_mp4(target, media.timeline.tick) as container, contextlib.ExitStack() as stack:
                # The sound is read beside the picture, so it needs a demuxer of its own.
                heard = stack.enter_context(open_media(location)) if keep_audio and media.has_audio else None
                container.metadata["comment"] = label
                options = _X264_OPTIONS | {"crf": str(crf), "g": str(gop)}
                _encode(media, heard, container, short_side, options)
    return True


def _label_of(path: str) -> str | None:
    with contextlib.suppress(MediaError), open_media(path) as media:
        return media.comment if isinstance(media, Video) else None
    return None


@contextlib.contextmanager
def _new_mp4(path: str, tick: Fraction) -> Iterator[OutputContainer]:
    partial, timescale = path + storage.PARTIAL_SUFFIX, str(tick.denominator)
    options = {"video_track_timescale": timescale, "movie_timescale": timescale}
    try:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(partial, "wb") as file:
            with av.open(file, "w", format="mp4", container_options=options) as container:
                yield container
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    except av.FFmpegError:  # Some of a decoder's errors are OSErrors too.
        raise
    except OSError as error:
        raise storage.write_error(path, error) from error
    finally:
        with contextlib.suppress(OSError):
            os.remove(partial)


def _encode(
    video: Video, heard: Media | None, container: OutputContainer, short_side: int, options: dict[str, str]
) -> None:
    info, timeline = video.info, video.timeline
    zoom = min(1, short_side / min(info.width, info.height))
    width, height = (max(2, round(side * zoom + 0.01) // 2 * 2) for side in (info.width, info.height))
    stream = container.add_stream("libx264", timeline.rate.limit_denominator(10_000), options=options)
    assert isinstance(stream, VideoStream)
    codec = stream.codec_context
    codec.width, codec.height, codec.pix_fmt, codec.thread_count = width, height, "yuv420p", 1
    codec.colorspace, codec.color_range = MATRIX_BT709, RANGE_LIMITED
    codec.time_base = Fraction(1, timeline.tick.denominator)

    request = FrameRequest([0], np.empty((1, 3, height, width), np.uint8), (0, 0, info.width, info.height))
    muxer, num_written = _Muxer(container, stream, timeline), 0
    sound = heard and _SoundCopier(container, heard)

    def on_written(index: int) -> None:
        nonlocal num_written
        if index == num_written:
            frame = VideoFrame.from_ndarray(request.out[0].transpose(1, 2, 0), "gbrp")
            muxer.add(frame, index)
            num_written += 1
            if sound:
                sound.copy_until(timeline.time_of(num_written))

    video.render(np.arange(timeline.num_frames), lambda index: {request: [0]}, on_written)
    muxer.finish()
    if sound:
        sound.finish()


class _SoundCopier:
    """Writes the sound as one unbroken track from the first frame on, with silence in any gaps."""

    def __init__(self, container: OutputContainer, heard: Media) -> None:
        self._writer = SoundWriter(container, _SAMPLE_RATE)
        num_samples = round(heard.timeline.duration * _SAMPLE_RATE)
        self._pieces = iter(heard.sound_pieces(Fraction(0), num_samples, _SAMPLE_RATE))

    def copy_until(self, seconds: Fraction) -> None:
        """It may run ahead by one piece."""
        while self._writer.num_written < seconds * _SAMPLE_RATE and (piece := next(self._pieces, None)):
            position, samples = piece
            while (missing := position - self._writer.num_written) > 0:
                self._writer.add(np.zeros((2, min(missing, _SAMPLE_RATE)), np.float32))
            self._writer.add(samples[:, self._writer.num_written - position :])

    def finish(self) -> None:
        self._writer.finish()


class _Muxer:
    """Encodes frames, and gives each the time and the length that it has in the original."""

    def __init__(self, container: OutputContainer, stream: VideoStream, timeline: Timeline) -> None:
        self._container, self._stream = container, stream
        self._edges = timeline.edges * timeline.tick.numerator
        self._scaler = VideoReformatter()

    def add(self, frame: VideoFrame, index: int) -> None:
        frame = self._scaler.reformat(
            frame,
            format="yuv420p",
            dst_colorspace=Colorspace.ITU709,
            dst_color_range=RANGE_LIMITED,
            threads=1,
        )
        frame.pts = int(self._edges[index])
        self._mux(frame)

    def finish(self) -> None:
        self._mux(None)

    def _mux(self, frame: VideoFrame | None) -> None:
        for packet in self._stream.encode(frame):
            assert packet.pts is not None
            packet.duration = int(self._edges[self._edges.searchsorted(packet.pts) + 1]) - packet.pts
            self._container.mux(packet)
