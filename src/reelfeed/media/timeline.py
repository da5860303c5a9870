"""When each frame is shown. Planning and decoding share this one rule, in exact arithmetic."""

import functools
import math
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from reelfeed.media.files import check_frame_count

Integers = NDArray[np.int64]

_NTSC = Fraction(1000, 1001)


@dataclass(frozen=True, eq=False)
class Timeline:
    """Frame i is shown from `edges[i] * tick` to `edges[i + 1] * tick` seconds."""

    edges: Integers  # (frames + 1,), from 0
    tick: Fraction  # 0 for a still
    keyframes: Integers  # the frames at which decoding can start

    @classmethod
    def constant(cls, num_frames: int, rate: Fraction, keyframes: Integers) -> "Timeline":
        return cls(np.arange(num_frames + 1), 1 / rate if rate else Fraction(0), keyframes)

    @property
    def num_frames(self) -> int:
        return len(self.edges) - 1

    @functools.cached_property
    def duration(self) -> Fraction:
        return int(self.edges[-1]) * self.tick

    @functools.cached_property
    def rate(self) -> Fraction:
        """Frames per second: the mean where the rate varies, and 0 for a still."""
        return self.num_frames / self.duration if self.tick else Fraction(0)

    @property
    def is_even(self) -> bool:
        """Whether every frame lasts one tick."""
        return int(self.edges[-1]) == self.num_frames

    def time_of(self, index: int) -> Fraction:
        return int(self.edges[index]) * self.tick

    def select(self, start: Fraction, step: Fraction, count: int) -> tuple[Integers, NDArray[np.bool_]]:
        """The frames to show at `start + i * step` seconds, and which of those times precede the end.

        Later times give the last frame. A still is valid once.
        """
        check_frame_count(count)
        if not self.tick:
            return np.zeros(count, np.int64), np.arange(count) == 0

        # Times count half ticks, rounded down. All that they are compared with are whole half ticks.
        first, stride = 2 * Fraction(start) / self.tick, 2 * Fraction(step) / self.tick
        divisor = math.lcm(first.denominator, stride.denominator)
        offset, increment, end = int(first * divisor), int(stride * divisor), 2 * int(self.edges[-1])
        times = np.array([min((offset + i * increment) // divisor, end) for i in range(count)], np.int64)

        # A frame takes over half a frame early. That picks the nearest one at a constant rate, and
        # otherwise the one on screen, without letting jitter in the timestamps repeat or drop frames.
        if self.is_even:
            return np.minimum((times + 1) // 2, self.num_frames - 1), times < end
        lengths = np.diff(self.edges)
        typical = np.partition(lengths, len(lengths) // 4)[len(lengths) // 4]
        shown = np.minimum(np.searchsorted(self.edges, times // 2, side="right"), self.num_frames) - 1
        following = np.minimum(shown + 1, self.num_frames - 1)
        lead = np.minimum(np.minimum(lengths[shown], lengths[following]), typical)
        return np.where(times >= 2 * self.edges[following] - lead, following, shown), times < end


def constant_rate(ticks: Integers, tick: Fraction, declared: Fraction | None = None) -> Fraction | None:
    """The rate whose rounded timestamps `ticks` are, if there is one. Needs two or more of them."""
    mean = (len(ticks) - 1) / (int(ticks[-1] - ticks[0]) * tick)
    is_even = np.ptp(np.diff(ticks)) == 0
    if is_even and mean == declared:
        return mean
    # A file that has passed through Matroska keeps its rounding to milliseconds, whatever its own tick.
    tolerance = min(max(float(tick), 0.001), 0.3 / mean) * 1.001
    seconds, counts = ticks * float(tick), np.arange(len(ticks))

    candidates = [declared] if declared and declared.denominator in (1, 2, 1001) else []
    if is_even:
        candidates.append(mean)
    candidates += [Fraction(round(mean)), round(mean / _NTSC) * _NTSC, mean.limit_denominator(100), mean]
    return next(
        (rate for rate in candidates if rate and np.ptp(seconds - counts / float(rate)) <= tolerance), None
    )
