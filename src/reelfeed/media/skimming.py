"""One cheap run through a whole file, for pictures that are good for measuring and not for training."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from av.video.frame import VideoFrame
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image

from reelfeed.media.base import FrameRequest, Media, Pixels
from reelfeed.media.colour import RANGE_FULL, ColourTags
from reelfeed.media.files import as_media_error
from reelfeed.media.geometry import Orientation
from reelfeed.media.graph import FilterChain, plane_array
from reelfeed.media.scaler import retag
from reelfeed.media.timeline import Integers
from reelfeed.media.track import Track
from reelfeed.media.video import Video

_SAMPLES_PER_PIXEL = 3  # each way. Averaging all of a 1080p frame would cost half as much as decoding it.
_PLANAR_FORMATS = frozenset(f"yuv{full}{chroma}p" for full in ("", "j") for chroma in (420, 422, 444))
_LONGEST_GAP_SECONDS = 0.09
_COSTLY_RATIO = 1.5


class Grey(NamedTuple):
    """A whole frame, upright. Its pixels need not be square."""

    levels: Pixels  # (H, W)
    is_limited_range: bool  # whether black is 16 and white is 235


class Glance(NamedTuple):
    """Its members hold only until the next one is made."""

    number: int  # of the frame
    luma: Pixels  # (h, w): upright, with square pixels, from 0 to 255
    chroma: tuple[Pixels, Pixels]  # each (h / 2, w / 2)
    large: Callable[[], Grey]


def skim(media: Media, long_side: int) -> Iterator[Glance]:
    """Small pictures of the frames in order. Single ones are left out, but never the first or the last."""
    with as_media_error(media.location):
        yield from (
            _skim_video(media, long_side) if isinstance(media, Video) else _skim_stills(media, long_side)
        )


def read_planes(media: Media, long_side: int) -> Pixels:
    """The luma and chroma (3, H, W) of the first frame, which is reduced if it is larger than `long_side`."""
    planes = _as_image(_read_rgb(media, 0, long_side)).convert("YCbCr").split()
    return np.stack([np.asarray(plane) for plane in planes])


def _read_grey(media: Media, number: int) -> Grey:
    return _grey(_read_rgb(media, number))


def _read_rgb(media: Media, number: int, long_side: int | None = None) -> Pixels:
    width, height = media.info.width, media.info.height
    zoom = min(1, long_side / max(width, height)) if long_side else 1
    out = np.empty((1, 3, max(1, round(height * zoom)), max(1, round(width * zoom))), np.uint8)
    media.read([FrameRequest([number], out, (0, 0, width, height))])
    return np.asarray(out[0])


def _small_request(media: Media, long_side: int) -> FrameRequest:
    width, height = media.info.width, media.info.height
    rows, columns = (2 * max(4, round(side * long_side / max(width, height) / 2)) for side in (height, width))
    return FrameRequest([0], np.empty((1, 3, rows, columns), np.uint8), (0, 0, width, height))


def _skim_stills(media: Media, long_side: int) -> Iterator[Glance]:
    small = _small_request(media, long_side)
    for number in range(media.timeline.num_frames):
        media.read([FrameRequest([number], small.out, small.box)])
        yield Glance(number, *_from_rgb(small.out[0]), functools.partial(_read_grey, media, number))


def _skim_video(video: Video, long_side: int) -> Iterator[Glance]:
    shrinker: _YuvShrinker | _RgbShrinker | None = None
    shrinker_fits = None
    try:
        for number, frame in video.rough_frames(_telling_frames):
            kind = (frame.width, frame.height, frame.format.name, ColourTags.given(frame))
            if kind != shrinker_fits:
                if shrinker:
                    shrinker.close()
                shrinker_fits, tags = kind, ColourTags.of(frame)
                retag(frame, tags)
                is_plain = frame.format.name in _PLANAR_FORMATS and not tags.needs_table
                shrinker = (_YuvShrinker if is_plain else _RgbShrinker)(
                    video, frame, tags, _small_request(video, long_side)
                )
            assert shrinker is not None
            retag(frame, tags)
            yield Glance(number, *shrinker.small(frame), functools.partial(shrinker.large, frame))
    finally:
        if shrinker:
            shrinker.close()


def _telling_frames(track: Track) -> Integers:
    """Leaves out about every second frame, unless a cut may be near.

    Frames are coded in groups, each up to one that is stored before all later ones. A cut makes its group
    cost more bytes than those before it, or begins with a keyframe.
    """
    packets, timeline = track.index.packet_of_frame, track.index.timeline
    ends = np.flatnonzero(packets == np.minimum.accumulate(packets[::-1])[::-1]) + 1
    lengths = np.diff(ends, prepend=0)
    costs = np.add.reduceat(track.sizes[packets].astype(np.int64), ends - lengths)
    usual = np.median(sliding_window_view(np.pad(costs, (5, 0), "median", stat_length=5)[:-1], 5), axis=1)
    is_costly = np.repeat(costs > _COSTLY_RATIO * usual, lengths)

    is_spare = np.zeros(len(packets), bool)
    if track.index.is_reordered:
        # As a rule, nothing is predicted from a frame that is stored after both its neighbours.
        is_spare[1:-1] = packets[1:-1] > np.maximum(packets[:-2], packets[2:])
    else:  # Every frame has to be decoded, but need not be looked at.
        is_costly[timeline.keyframes] = True
        is_spare[1:-1:2] = ~is_costly[2::2]
    edges = timeline.edges * float(timeline.tick)
    is_spare[1:] &= edges[2:] - edges[:-2] <= _LONGEST_GAP_SECONDS
    return np.flatnonzero(is_costly | ~is_spare)


class _YuvShrinker:
    """For ordinary video, whose planes already are what is wanted."""

    def __init__(self, video: Video, template: VideoFrame, tags: ColourTags, request: FrameRequest) -> None:
        view = video.view_of(template, request)
        left, top, width, height = view.box
        self._region = np.s_[top : top + height, left : left + width]
        self._orientation, self._is_limited_range = view.orientation, tags.range != RANGE_FULL
        steps = [("crop", f"{width}:{height}:{left}:{top}")]
        if width > _SAMPLES_PER_PIXEL * view.width and height > _SAMPLES_PER_PIXEL * view.height:
            size = f"{_SAMPLES_PER_PIXEL * view.width}:{_SAMPLES_PER_PIXEL * view.height}"
            steps += [("scale", f"{size}:flags=neighbor"), ("format", template.format.name)]
        steps += [("scale", f"{view.width}:{view.height}:flags=area:out_range=full"), ("format", "yuv420p")]
        self._chain = FilterChain(template, steps)

    def small(self, frame: VideoFrame) -> tuple[Pixels, tuple[Pixels, Pixels]]:
        self._chain.push(frame)
        luma, blue, red = (
            _turned(plane_array(each), self._orientation) for each in self._chain.pull().planes
        )
        return luma, (blue, red)

    def large(self, frame: VideoFrame) -> Grey:
        return Grey(
            _turned(plane_array(frame.planes[0])[self._region], self._orientation), self._is_limited_range
        )

    def close(self) -> None:
        self._chain.close()


class _RgbShrinker:
    """For HDR, transparency and rarer formats, which go the same way as they do for training."""

    def __init__(self, video: Video, template: VideoFrame, tags: ColourTags, request: FrameRequest) -> None:
        self._small, self._small_scaler = request.out[0], video.make_scaler(template, tags, request)
        out = np.empty((1, 3, video.info.height, video.info.width), np.uint8)
        self._large = out[0]
        self._large_scaler = video.make_scaler(template, tags, FrameRequest([0], out, request.box))

    def small(self, frame: VideoFrame) -> tuple[Pixels, tuple[Pixels, Pixels]]:
        self._small_scaler.write(frame, self._small)
        return _from_rgb(self._small)

    def large(self, frame: VideoFrame) -> Grey:
        self._large_scaler.write(frame, self._large)
        return _grey(self._large)

    def close(self) -> None:
        self._small_scaler.close()
        self._large_scaler.close()


def _turned(plane: Pixels, orientation: Orientation) -> Pixels:
    transpose, flip_x, flip_y = orientation
    return (plane.T if transpose else plane)[:: -1 if flip_y else 1, :: -1 if flip_x else 1]


def _as_image(rgb: Pixels) -> Image.Image:
    return Image.merge("RGB", [Image.fromarray(plane) for plane in rgb])


def _grey(rgb: Pixels) -> Grey:
    return Grey(np.asarray(_as_image(rgb).convert("L")), False)


def _from_rgb(rgb: Pixels) -> tuple[Pixels, tuple[Pixels, Pixels]]:
    luma, blue, red = _as_image(rgb).convert("YCbCr").split()
    return np.asarray(luma), (np.asarray(blue.reduce(2)), np.asarray(red.reduce(2)))
