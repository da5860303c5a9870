"""Time as whole numbers, so that planning in NumPy is as exact as decoding in fractions."""

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    import pyarrow as pa

    from reelfeed.media import Timeline
    from reelfeed.planning.settings import PlanSettings

Ints = NDArray[np.int64]

_FINEST_TICKS = 10**6


@dataclass(frozen=True)
class Clock:
    """Counts ticks: fractions of a second or, if `counts_frames`, of one of the file's own frames."""

    counts_frames: bool
    ticks_per_unit: int
    step_ticks: int
    """Between two frames of a clip."""

    @classmethod
    def of(cls, settings: "PlanSettings") -> "Clock":
        if settings.frame_step or settings.spacing == "vjepa2":
            return cls(True, _FINEST_TICKS, (settings.frame_step or 1) * _FINEST_TICKS)
        if settings.duration_seconds:
            fps = max(settings.frames) / Fraction(settings.duration_seconds).limit_denominator(1000)
        else:
            fps = _exact_rate(settings.fps or 1)
        ticks_per_second = math.lcm(_FINEST_TICKS, fps.numerator)
        return cls(False, ticks_per_second, int(ticks_per_second / fps))

    @property
    def grain_ticks(self) -> int:
        """Clips start on multiples of this."""
        return self.ticks_per_unit if self.counts_frames else 1

    def windows(self, videos: "pa.Table") -> tuple[Ints, Ints, NDArray[np.float64]]:
        """For catalog rows: the ticks at which the usable part starts and ends, and those of one frame."""
        if self.counts_frames:
            totals = videos["num_frames"].to_numpy() * self.ticks_per_unit
        else:  # In Python's integers, which cannot overflow. Rounded up, `tick < total` stays exact.
            numerators, denominators = (
                videos[name].to_numpy().astype(object) for name in ("duration_num", "duration_den")
            )
            totals = (-(-numerators * self.ticks_per_unit // denominators)).astype(np.int64)

        def to_ticks(column: str, default_seconds: float) -> Ints:
            ticks = videos[column].fill_null(default_seconds).to_numpy() * self.ticks_per_second(videos)
            return np.asarray(
                np.clip(np.rint(ticks / self.grain_ticks) * self.grain_ticks, 0, totals), np.int64
            )

        return (
            to_ticks("start_seconds", 0),
            to_ticks("end_seconds", math.inf),
            totals / videos["num_frames"].to_numpy(),
        )

    def ticks_per_second(self, videos: "pa.Table") -> NDArray[np.float64]:
        """For each catalog row. Counted in frames, this goes by a video's mean rate."""
        if not self.counts_frames:
            return np.full(len(videos), float(self.ticks_per_unit))
        rates = videos["rate_num"].to_numpy() / videos["rate_den"].to_numpy()
        return np.asarray(np.where(rates > 0, rates, 1) * self.ticks_per_unit)

    def select(
        self, timeline: "Timeline", start_ticks: int, step_ticks: int, num_valid: int, num_frames: int
    ) -> Ints:
        """The source frames of a clip. After `num_valid` of them, the last one is repeated."""
        if self.counts_frames:
            ticks = start_ticks + step_ticks * np.arange(num_valid)
            indices = np.minimum(
                (ticks + self.ticks_per_unit // 2) // self.ticks_per_unit, timeline.num_frames - 1
            )
        else:
            start, step = (Fraction(ticks, self.ticks_per_unit) for ticks in (start_ticks, step_ticks))
            indices = timeline.select(start, step, num_valid)[0]
        return np.pad(indices, (0, num_frames - num_valid), mode="edge")


def _exact_rate(fps: float) -> Fraction:
    """29.97 and its kin stand for 30000/1001."""
    ntsc = Fraction(round(fps * 1.001) * 1000, 1001)
    return ntsc if ntsc and abs(fps / ntsc - 1) < 2e-4 else Fraction(fps).limit_denominator(1000)
