"""The one pass over a file that finds its shots, borders, scores and fingerprint."""

import dataclasses
import itertools
import math
import os
import statistics
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from reelfeed.curation.borders import BorderFinder
from reelfeed.curation.fingerprints import Shares, VideoPrinter, fingerprint_still
from reelfeed.curation.scores import SHARPNESS_SIDE, Scores, measure_sharpness, merge_scores, score_frames
from reelfeed.curation.shots import CONTEXT_SECONDS, find_transitions
from reelfeed.media import Media, open_media
from reelfeed.media.base import WHITE, Colour, Pixels
from reelfeed.media.geometry import PixelBox
from reelfeed.media.skimming import Glance, Grey, read_planes, skim

MEASURE_VERSION = 3  # Raise it with any change to what a file's measurement holds.

_SMALL_SIDE = 96
_STILL_SIDE = 2048
_WINDOW_FRAMES = 1200  # So many small frames are held, besides those that give them context.
_WINDOW_SAMPLES = 150  # or so many large ones
_MOST_CONTEXT_FRAMES = 500
_SAMPLE_SECONDS = 2.0  # between looks at a whole frame, unless the picture has changed
_LEAST_SAMPLE_SECONDS = 0.3
_CHANGED_LEVELS = 12
_SAMPLES_PER_SHOT = 3


class Shot(NamedTuple):
    """From when its first frame appears until its last one goes. `scores.Scores` gives the units."""

    start_seconds: float
    end_seconds: float
    motion: float
    sharpness: float  # NaN for a flat picture, or a shot of a few frames
    brightness: float
    is_black: bool
    is_frozen: bool


@dataclasses.dataclass(frozen=True)
class Measurement:
    shots: tuple[Shot, ...]  # At least one. Transitions lie between them. A still's lasts from 0 to 0.
    whole: Shot  # the file as one shot
    box: PixelBox  # the picture inside any borders: left, top, width and height in displayed pixels
    fingerprint: bytes


def find_shots(path: str | os.PathLike[str]) -> list[tuple[float, float]]:
    """Finds the shots of a video: the stretches between its cuts, dissolves, fades and wipes.

    Args:
        path: A video, an image or a folder of numbered images, as a path or a URL.

    Returns:
        Each shot's start and end in seconds, in order, with the first frame at 0. The frames of a gradual
        transition are in no shot. An image has one, from 0 to 0.
    """
    return [(shot.start_seconds, shot.end_seconds) for shot in measure_file(path).shots]


def measure_file(
    location: str | os.PathLike[str],
    *,
    background: Colour = WHITE,
    data: bytes | None = None,
    on_progress: Callable[[], object] | None = None,
) -> Measurement:
    """`background` and `data` are as in `open_media`. `on_progress` is called after each frame."""
    with open_media(location, background=background, data=data) as media:
        if not media.timeline.tick:
            return _measure_still(media)
        meter = _VideoMeter(media)
        for glance in skim(media, _SMALL_SIDE):
            meter.add(glance)
            if on_progress:
                on_progress()
        return meter.finish()


def _measure_still(media: Media) -> Measurement:
    planes, finder = read_planes(media, _STILL_SIDE), BorderFinder()
    finder.add(planes[0])
    shares = _shares(finder, planes.shape[1:])
    planes = _crop(planes, shares)
    shot = _shot(0.0, 0.0, score_frames(planes[:1], np.zeros(1)), [measure_sharpness(planes[0])])
    return Measurement((shot,), shot, _displayed_box(media, shares), fingerprint_still(planes))


@dataclasses.dataclass
class _Stretch:
    """A shot so far. It has a piece in each window of frames that it reaches into."""

    start_seconds: float
    end_seconds: float
    scores: list[Scores] = dataclasses.field(default_factory=list)
    lengths_seconds: list[float] = dataclasses.field(default_factory=list)
    sharpnesses: list[float] = dataclasses.field(default_factory=list)

    def shot(self) -> Shot:
        scores = merge_scores(self.scores, self.lengths_seconds)
        return _shot(self.start_seconds, self.end_seconds, scores, self.sharpnesses)


class _VideoMeter:
    """Is shown a video's frames in order, and settles a window of them at a time."""

    def __init__(self, media: Media) -> None:
        self._media, self._edges, self._tick = media, media.timeline.edges, media.timeline.tick
        self._finder, self._printer = BorderFinder(), VideoPrinter()
        self._large_shape: tuple[int, ...] = ()  # of the first frame
        self._numbers: list[int] = []
        self._luma: list[Pixels] = []
        self._chroma: list[Pixels] = []
        self._num_settled = 0  # So many of those frames are only the context of later ones.
        self._stop = _WINDOW_FRAMES  # where the window ends
        self._samples: dict[int, Grey] = {}  # by the frame's number
        self._last_sample: tuple[float, NDArray[np.int16]] | None = None
        self._stretches: list[_Stretch] = []
        self._is_open = False  # whether the last settled frame was in a shot
        self._sample_seconds = min(_SAMPLE_SECONDS, float(media.timeline.duration) / 8)

    def add(self, glance: Glance) -> None:
        self._numbers.append(glance.number)
        self._luma.append(glance.luma.copy())
        self._chroma.append(np.array(glance.chroma))
        seconds = self._seconds(glance.number)
        if self._wants_sample(seconds, glance.luma):
            self._sample(glance.number, glance.large())
            self._last_sample = seconds, glance.luma[::4, ::4].astype(np.int16)
        if len(self._samples) >= _WINDOW_SAMPLES:
            self._stop = min(self._stop, len(self._numbers))
        stop = self._stop
        if len(self._numbers) > stop and (
            seconds > self._seconds(self._numbers[stop]) + CONTEXT_SECONDS
            or len(self._numbers) > stop + _MOST_CONTEXT_FRAMES
        ):
            self._settle(stop)

    def finish(self) -> Measurement:
        shares = self._settle(len(self._numbers))
        stretches = self._stretches
        whole = _Stretch(0.0, float(self._media.timeline.duration))
        for stretch in stretches:
            whole.scores += stretch.scores
            whole.lengths_seconds += stretch.lengths_seconds
            whole.sharpnesses += stretch.sharpnesses
        shots = tuple(stretch.shot() for stretch in stretches)
        return Measurement(
            shots, whole.shot(), _displayed_box(self._media, shares), self._printer.finish(shares)
        )

    def _seconds(self, number: int) -> float:
        return int(self._edges[number]) * self._tick.numerator / self._tick.denominator

    def _wants_sample(self, seconds: float, luma: Pixels) -> bool:
        if self._last_sample is None:
            return True
        then, picture = self._last_sample
        return seconds - then >= self._sample_seconds or (
            seconds - then >= _LEAST_SAMPLE_SECONDS
            and np.abs(luma[::4, ::4] - picture).mean() > _CHANGED_LEVELS
        )

    def _sample(self, number: int, grey: Grey) -> None:
        self._large_shape = self._large_shape or grey.levels.shape
        self._finder.add(*grey)
        # Twice the size that sharpness is measured at leaves enough to average over.
        step = max(1, max(grey.levels.shape) // (2 * SHARPNESS_SIDE))
        self._samples[number] = grey._replace(levels=grey.levels[::step, ::step].copy())

    def _settle(self, stop: int) -> Shares:
        """Adds the frames before `stop` to shots, inside the borders that are known so far."""
        shares, start = _shares(self._finder, self._large_shape), self._num_settled
        seconds = np.array([self._seconds(number) for number in self._numbers])
        whole, chroma = np.array(self._luma), np.array(self._chroma)
        self._printer.add(whole[start:stop], chroma[start:stop], seconds[start:stop])
        luma = _crop(whole, shares)
        follows_cut, is_between = find_transitions(luma, _crop(chroma, shares), seconds)
        if not self._stretches and is_between[start:stop].all():
            is_between[:] = False

        breaks = np.flatnonzero(follows_cut | np.diff(is_between, prepend=is_between[0]))
        for first, end in itertools.pairwise([start, *breaks[(breaks > start) & (breaks < stop)], stop]):
            if not is_between[first]:
                if follows_cut[first] or not self._is_open:
                    self._stretches.append(_Stretch(float(seconds[first]), 0.0))
                self._extend(self._numbers[first:end], luma[first:end], seconds[first:end], shares)
            self._is_open = not is_between[first]

        self._samples = {
            number: grey for number, grey in self._samples.items() if number > self._numbers[stop - 1]
        }
        oldest = int(np.searchsorted(seconds, seconds[stop - 1] - CONTEXT_SECONDS))
        oldest = max(oldest, stop - _MOST_CONTEXT_FRAMES)
        del self._numbers[:oldest], self._luma[:oldest], self._chroma[:oldest]
        self._num_settled = stop - oldest
        self._stop = self._num_settled + _WINDOW_FRAMES
        return shares

    def _extend(self, numbers: list[int], luma: Pixels, seconds: NDArray[np.float64], shares: Shares) -> None:
        stretch = self._stretches[-1]
        stretch.end_seconds = self._seconds(numbers[-1] + 1)
        stretch.scores.append(score_frames(luma, seconds))
        stretch.lengths_seconds.append(stretch.end_seconds - float(seconds[0]))
        samples = [grey for number, grey in self._samples.items() if numbers[0] <= number <= numbers[-1]]
        count = min(len(samples), _SAMPLES_PER_SHOT, math.ceil(stretch.lengths_seconds[-1] / _SAMPLE_SECONDS))
        for place in range(count):
            levels = samples[(2 * place + 1) * len(samples) // (2 * count)].levels
            stretch.sharpnesses.append(measure_sharpness(_crop(levels, shares)))


def _shot(start_seconds: float, end_seconds: float, scores: Scores, sharpnesses: list[float]) -> Shot:
    sharpness = statistics.median([value for value in sharpnesses if not math.isnan(value)] or [math.nan])
    return Shot(
        start_seconds,
        end_seconds,
        scores.motion,
        sharpness,
        scores.brightness,
        scores.is_black,
        scores.is_frozen,
    )


def _shares(finder: BorderFinder, shape: tuple[int, ...]) -> Shares:
    left, top, right, bottom = finder.box()
    height, width = shape
    return (left / width, top / height, right / width, bottom / height)


def _inner_span(start_share: float, end_share: float, length: int) -> tuple[int, int]:
    """The pixels that touch no border, and at least one."""
    start = min(math.ceil(start_share * length - 0.01), length - 1)
    return start, max(math.floor(end_share * length + 0.01), start + 1)


def _crop(pictures: Pixels, shares: Shares) -> Pixels:
    """Of (..., h, w)."""
    rows, columns = (
        _inner_span(*shares[1::2], pictures.shape[-2]),
        _inner_span(*shares[::2], pictures.shape[-1]),
    )
    return pictures[..., slice(*rows), slice(*columns)]


def _displayed_box(media: Media, shares: Shares) -> PixelBox:
    left, right = _inner_span(*shares[::2], media.info.width)
    top, bottom = _inner_span(*shares[1::2], media.info.height)
    return (left, top, right - left, bottom - top)
