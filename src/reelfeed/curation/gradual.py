"""Finds fades, dissolves and wipes."""

import numpy as np
from numpy.typing import NDArray

from reelfeed.curation.likeness import UNLIKE, UNRELATED, Flags, Floats, Places, Reel

Span = tuple[int, int]  # a transition's first frame, and the one after its last

_BLANK_CONTRAST = 2.5
_BLACK_LEVEL = 20
_LONGEST_PAUSE_SECONDS = 1.0
_LONGEST_FADE_SECONDS = 3.0
_LOOK_SECONDS = 0.2

_HALF_SECONDS = (0.06, 0.11, 0.18, 0.28, 0.43, 0.63, 0.9)  # of the windows in which blends are looked for
_LEAST_BLEND_LEVELS = 12
_LEAST_WIPE_COVERAGE = 0.05


def find_fades(reel: Reel, steady: Places, follows_cut: Flags) -> list[Span]:
    """In a fade, the contrast runs down to next to nothing, or up from it."""
    seconds, contrast, is_cut = reel.seconds[steady], reel.contrast[steady], follows_cut[steady]
    is_blank = contrast < _BLANK_CONTRAST
    # A quick fade may have no blank frame.
    for low in np.flatnonzero((contrast[1:-1] <= contrast[:-2]) & (contrast[1:-1] < contrast[2:])) + 1:
        first, stop = np.searchsorted(seconds, seconds[low] + np.array([-0.5, 0.5]))
        if first < low < stop - 1:
            is_blank[low] |= contrast[low] < 0.3 * min(contrast[first:low].max(), contrast[low:stop].max())

    spans = []
    for start, stop in _runs(is_blank):
        light, least = reel.brightness[steady[start:stop]], 2 * contrast[start:stop].min() + 6
        top, end = (
            _climb(contrast, seconds, is_cut, start, -1),
            _climb(contrast, seconds, is_cut, stop - 1, 1),
        )
        # A fade that runs to an end of the file takes the outermost frame too.
        fade_out = [(top + (top > 0), start)] if contrast[top] > least else []
        fade_in = [(stop, end + (end == len(steady) - 1))] if contrast[end] > least else []
        spans += fade_out + fade_in
        if seconds[min(stop, len(steady) - 1)] - seconds[start] < _LONGEST_PAUSE_SECONDS:
            is_cut_off = (start == 0 or is_cut[start]) and (stop == len(steady) or is_cut[stop])
            if fade_out or fade_in or (is_cut_off and light.max() < _BLACK_LEVEL):
                spans.append((start, stop))
        elif light.max() > 3 * _BLACK_LEVEL:  # A flat picture has no contrast to lose, only light.
            for dark, lit in _runs(light < _BLACK_LEVEL):
                if seconds[start + lit - 1] - seconds[start + dark] < _LONGEST_PAUSE_SECONDS:
                    spans.append((start + dark, start + lit))
    edges = np.append(steady, len(reel))
    return [(int(edges[first]), int(edges[last])) for first, last in spans]


def _climb(contrast: Floats, seconds: NDArray[np.float64], is_cut: Flags, foot: int, direction: int) -> int:
    """The frame nearest to `foot` at which the contrast has stopped rising."""
    place = foot
    while 0 <= (following := place + direction) < len(seconds):
        if is_cut[max(place, following)] and place != foot:  # Leaving the blank often looks like a cut.
            break
        ahead = int(np.searchsorted(seconds, seconds[place] + direction * _LOOK_SECONDS))
        ahead = min(max(ahead, following) if direction > 0 else min(ahead, following), len(seconds) - 1)
        elapsed = abs(seconds[place] - seconds[foot])
        pace = (contrast[place] - contrast[foot]) / max(elapsed, 1e-3)
        rise = (contrast[ahead] - contrast[place]) / max(abs(seconds[ahead] - seconds[place]), 1e-3)
        if elapsed > _LONGEST_FADE_SECONDS or rise <= max(0.25 * pace, 1):
            break
        place = following
    return place


def _runs(flags: Flags) -> list[list[int]]:
    return list(np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2).tolist())


def find_blends(reel: Reel, steady: Places, follows_cut: Flags) -> list[Span]:
    """In a dissolve or a wipe, one picture turns into an unlike one, and each pixel goes straight there.

    Motion can also end in an unlike picture, but pixels then go up and down on the way.
    """
    seconds, shot_of = reel.seconds[steady], np.cumsum(follows_cut, dtype=np.intp)[steady]
    windows = np.concatenate(
        [_straight_windows(reel, steady, shot_of, half) for half in _HALF_SECONDS], axis=1
    )
    mismatch = reel.mismatch(steady[windows[0]], steady[windows[2]])
    windows, mismatch = windows[:, mismatch > UNLIKE], mismatch[mismatch > UNLIKE]
    if not len(mismatch):
        return []
    evidence = _blend_evidence(reel, steady, windows, mismatch)

    spans: list[Span] = []
    for first, middle, last in windows[:, np.argsort(-evidence)[: np.count_nonzero(evidence > 0)]].T:
        is_known = any(start <= steady[middle] < stop for start, stop in spans)
        if not is_known and not reel.is_pan(steady[first : last + 1]):
            reach = seconds[last] - seconds[first] + 0.3
            around = np.flatnonzero(
                (np.abs(seconds - seconds[middle]) <= reach) & (shot_of == shot_of[middle])
            )
            spans.append(_extent(reel, steady[around], steady[first], steady[middle], steady[last]))
    return spans


def _straight_windows(reel: Reel, steady: Places, shot_of: Places, half_seconds: float) -> Places:
    """(3, N): first, middle and last frames, where the middle one lies about halfway between the others."""
    seconds = reel.seconds[steady]
    # A long window need not be tried at every frame.
    middle = np.unique(np.floor(seconds / (half_seconds / 4)), return_index=True)[1]
    first = np.searchsorted(seconds, seconds[middle] - half_seconds, side="right") - 1
    last = np.searchsorted(seconds, seconds[middle] + half_seconds)
    windows = np.stack([first, middle, last])[:, (first >= 0) & (last < len(steady))]
    windows = windows[:, shot_of[windows[0]] == shot_of[windows[2]]]
    start, centre, end = steady[windows]
    there, onward, direct = (
        reel.difference(start, centre),
        reel.difference(centre, end),
        reel.difference(start, end),
    )
    detour = (there + onward) / (direct + 0.01)
    is_fit = (
        (direct > _LEAST_BLEND_LEVELS)
        & (detour < 1.4)
        & (np.minimum(there, onward) > 0.5 * np.maximum(there, onward))
        & (np.minimum(reel.contrast[start], reel.contrast[end]) > 2 * _BLANK_CONTRAST)
    )
    merit = np.pad(is_fit * direct / np.maximum(detour, 1) ** 2, 1)
    return windows[:, is_fit & (merit[1:-1] >= np.maximum(merit[:-2], merit[2:]))]


def _blend_evidence(reel: Reel, steady: Places, windows: Places, mismatch: Floats) -> Floats:
    """Above 0 for a dissolve or a wipe. A detour is how much longer the pixels' way is than it need be.

    The weights are rounded from a fit to spliced shots and to footage without transitions.
    """
    quarters = steady[np.rint(np.linspace(windows[0], windows[2], 5)).astype(np.intp)]
    colours = reel.colours[quarters]
    changes = np.abs(np.diff(colours, axis=0)).sum(axis=2)  # (4, N, pixels)
    way = changes.sum(axis=(0, 2)) + 1
    straight = np.abs(colours[-1] - colours[0]).sum(axis=1)
    detour = way / straight.sum(axis=1) - 1

    # Two pictures that are laid over each other keep their edges in place, and each weakens the other's.
    old, mixed, new = (reel.edges(steady[places]) for places in windows)
    edge_detour = (_size(mixed - old) + _size(new - mixed)) / _size(new - old) - 1
    strength = np.sqrt(2 * _size(mixed**2) / (_size(old**2) + _size(new**2)))
    # A moving subject leaves its background as it was.
    coverage = np.sort(straight)[:, straight.shape[1] // 4] / straight.mean(axis=1)
    weakening = 1 - np.maximum(strength, 0.7)
    dissolve = mismatch + 0.8 * (weakening + coverage) - edge_detour - 0.3 * detour - 0.42

    # A wipe changes each pixel at one moment, and different pixels at different moments.
    ranked = np.sort(changes, axis=0)
    suddenness = (ranked[3] - ranked[1]).sum(axis=1) / way
    unevenness = changes.sum(axis=2).max(axis=0) / way
    wipe = mismatch + suddenness - 1.5 * unevenness - 0.45 * detour - 0.29
    wipe = np.min([wipe, mismatch - UNRELATED, coverage - _LEAST_WIPE_COVERAGE], axis=0)
    return np.asarray(np.maximum(dissolve, wipe), np.float32)


def _size(values: Floats) -> Floats:
    return np.asarray(np.abs(values).mean(axis=(0, 1)) + 0.05)


def _extent(reel: Reel, around: Places, first: int, middle: int, last: int) -> Span:
    """The frames near `middle` that keep moving from the old picture towards the new one."""
    colours, seconds = reel.colours[around].reshape(len(around), -1).astype(np.float32), reel.seconds[around]
    start, centre, end = np.searchsorted(around, [first, middle, last])
    for _ in range(2):  # The window may have held only a part of the transition.
        progress = np.einsum(
            "tp,p->t", colours, colours[min(end + 2, len(around) - 1)] - colours[max(start - 2, 0)]
        )
        pace = (progress[end] - progress[start]) / (seconds[end] - seconds[start])
        lead = progress - 0.3 * pace * seconds
        start, end = lead[:centre].argmin(), centre + 1 + lead[centre + 1 :].argmax()
    return int(around[start]), int(around[end]) + 1
