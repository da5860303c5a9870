"""V-JEPA 2's frame indices, for runs that must match its own: whole strides, and uneven spacing."""

from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray


class Pace(Protocol):
    @property
    def fps(self) -> float | None: ...
    @property
    def duration_seconds(self) -> float | None: ...
    @property
    def frame_step(self) -> int | None: ...


def strides(settings: Pace, rates: NDArray[np.float64], frames: int) -> NDArray[np.int64]:
    """Source frames per clip frame, for videos of these rates. Never 0, where V-JEPA 2 would stop."""
    whole_rates = np.ceil(rates)
    if settings.fps:
        found = whole_rates // settings.fps
    elif settings.duration_seconds:
        found = settings.duration_seconds * whole_rates / frames
    else:
        found = np.full(len(rates), settings.frame_step)
    return np.maximum(1, found.astype(np.int64))


def clips(
    num_frames: int, frames: int, stride: int, overlap: bool, draws: Sequence[float]
) -> Iterator[tuple[NDArray[np.int64], int]]:
    """For each draw in [0, 1): a clip's indices, and how many of them come before the padding."""
    length, part = frames * stride, num_frames // len(draws)
    for number, draw in enumerate(draws):
        if part > length:
            reach, num_points, offset = length, frames, number * part + int(draw * (part - length))
        elif not overlap:
            reach, num_points, offset = part, part // stride, number * part
        else:
            reach = min(length, num_frames) - 1
            num_points, offset = (
                reach // stride,
                number * (max(0, num_frames - length) // max(1, len(draws) - 1)),
            )
        points = np.append(np.linspace(0, reach, num_points), np.full(frames - num_points, reach))
        yield offset + np.maximum(0, np.minimum(points, reach - 1)).astype(np.int64), max(1, num_points)
