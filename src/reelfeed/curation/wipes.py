"""Finds the common wipes by their edge, which shows even between shots that move a lot."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from reelfeed.curation.likeness import UNRELATED, Flags, Places, Reel

_BANDS = 12
_DURATIONS_SECONDS = 0.22 * 1.15 ** np.arange(17)  # up to 2
_LEAST_LEVELS, _LEAST_RATIO = 4, 1.5
_LEAST_HITS, _LEAST_LEAD = 10, 6


def find_wipes(reel: Reel, steady: Places, follows_cut: Flags) -> list[tuple[int, int]]:
    """An edge that crosses the picture at an even pace makes each band of it change once, in turn."""
    seconds, shot_of = reel.seconds[steady], np.cumsum(follows_cut)[steady]
    if len(steady) < 8 or min(reel.colour_shape) < 4:
        return []
    changes = np.abs(np.diff(reel.colours[steady], axis=0)).sum(axis=1, dtype=np.int16).T.copy()
    y, x = np.meshgrid(*(np.linspace(0, 1, side) for side in reel.colour_shape), indexing="ij")
    shapes = (x, y, (x + y) / 2, (1 + x - y) / 2, np.hypot(x - 0.5, y - 0.5) * 2**0.5)
    stands_out = np.stack([_stands_out(changes, shape.ravel()) for shape in shapes], axis=-1)

    found, bands = [], np.arange(_BANDS)
    for duration in _DURATIONS_SECONDS:
        # (starts, bands): the step in which the edge passes the middle of each band
        times = seconds[:, None] + duration * (bands + 0.5) / _BANDS
        steps = np.searchsorted(seconds, times[times[:, -1] < seconds[-1]]) - 1
        # (starts, shapes). A burst of motion changes the bands in any order.
        forth, back = (stands_out[steps, order].sum(axis=1) for order in (bands, bands[::-1]))
        hits = (np.maximum(forth, back) * (np.abs(forth - back) >= _LEAST_LEAD)).max(axis=1)
        for first in np.flatnonzero(hits >= _LEAST_HITS).tolist():
            last = min(int(steps[first, -1]) + 2, len(steady) - 1)
            if shot_of[first] == shot_of[last]:
                found.append((-int(hits[first]), first, last))

    spans: list[tuple[int, int]] = []
    is_tried = np.zeros(len(steady), bool)
    for _, first, last in sorted(found):
        if not is_tried[(first + last) // 2]:
            is_tried[first:last] = True
            is_unlike = reel.mismatch(steady[[first]], steady[[last]])[0] > UNRELATED
            if is_unlike and not reel.is_pan(steady[first : last + 1]):
                spans.append((int(steady[first]), int(steady[last])))
    return spans


def _stands_out(changes: NDArray[np.int16], place: NDArray[np.float64]) -> Flags:
    """(steps, bands): where a band changes far more than it does before and after, and than others do.

    `changes` is (pixels, steps), and `place` says how far the edge has got, from 0 to 1, at each pixel.
    """
    band_of = np.minimum(place * _BANDS, _BANDS - 1).astype(np.intp)
    levels = np.zeros((changes.shape[1], _BANDS), np.float32)
    for band in np.flatnonzero(np.bincount(band_of) > 1):
        # Both halves of a band must change. A passing car crosses only one.
        halves = np.array_split(changes[band_of == band], 2)
        levels[:, band] = np.minimum(*(half.sum(axis=0, dtype=np.int32) / len(half) for half in halves))
    around = sliding_window_view(np.pad(levels, [(7, 7), (0, 0)], "reflect"), 15, axis=0)
    usual = np.maximum(*(np.sort(side)[..., 3] for side in (around[..., :7], around[..., 8:])))
    is_high = (levels > _LEAST_RATIO * usual + _LEAST_LEVELS) & (
        levels > _LEAST_RATIO * np.sort(levels)[:, _BANDS // 3, None]
    )
    # The edge need not keep exact time.
    is_high[:-1] |= is_high[1:]
    return is_high
