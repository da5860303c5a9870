"""Finds fades, dissolves and wipes."""

import numpy as np

from reelfeed.curation.likeness import Flags, Places, Reel

Span = tuple[int, int]  # a transition's first frame, and the one after its last

_BLANK_CONTRAST = 2.5
_LONGEST_PAUSE_SECONDS = 1.0
_LONGEST_FADE_SECONDS = 3.0
_LOOK_SECONDS = 0.2


def find_fades(reel: Reel, steady: Places, follows_cut: Flags) -> list[Span]:
    """In a fade, the contrast runs down to next to nothing, or up from it."""
    seconds, contrast, is_cut = reel.seconds[steady], reel.contrast[steady], follows_cut[steady]
    is_blank = contrast < _BLANK_CONTRAST
    # A quick fade may have no blank frame.
    for low in np.flatnonzero((contrast[1:-1] <= contrast[:-2]) & (contrast[1:-1] < contrast[2:])) + 1:
        first, stop = np.searchsorted(seconds, seconds[low] + np.array([-0.5, 0.5]))
        if first < low < stop - 1 and not is_cut[low : low + 2].any():
            is_blank[low] |= contrast[low] < 0.3 * min(contrast[first:low].max(), contrast[low:stop].max())

    def climb(place: int, direction: int) -> int:
        """The nearest frame at which the contrast has stopped rising."""
        foot = place
        while 0 <= (following := place + direction) < len(steady) and not is_cut[max(place, following)]:
            ahead = np.searchsorted(seconds, seconds[place] + direction * _LOOK_SECONDS)
            ahead = min(max(ahead, following) if direction > 0 else min(ahead, following), len(steady) - 1)
            elapsed = abs(seconds[place] - seconds[foot])
            pace = (contrast[place] - contrast[foot]) / max(elapsed, 1e-3)
            rise = (contrast[ahead] - contrast[place]) / abs(seconds[ahead] - seconds[place])
            if elapsed > _LONGEST_FADE_SECONDS or rise <= max(0.25 * pace, 1):
                break
            place = following
        return place

    spans = []
    for start, stop in np.flatnonzero(np.diff(is_blank, prepend=False, append=False)).reshape(-1, 2).tolist():
        top, end = climb(start, -1), climb(stop - 1, 1)
        fades_out, fades_in = (contrast[place] > 2 * contrast[start:stop].min() + 3 for place in (top, end))
        first, last = (
            top + (top > 0) if fades_out else start,
            end + (end == len(steady) - 1) if fades_in else stop,
        )
        is_black = reel.brightness[steady[start:stop]].max() < 20
        if seconds[min(stop, len(steady) - 1)] - seconds[start] >= _LONGEST_PAUSE_SECONDS:
            spans += [(first, start)] * bool(fades_out) + [(stop, last)] * bool(fades_in)
        elif fades_out or fades_in or is_black:
            spans.append((first, last))
    edges = np.append(steady, len(reel))
    return [(int(edges[first]), int(edges[last])) for first, last in spans]


def find_blends(reel: Reel, steady: Places, follows_cut: Flags) -> list[Span]:
    return []
