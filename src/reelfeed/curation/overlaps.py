"""Decides whether two videos show the same footage, and for how long.

They must agree for all the time that both run, so a shared intro is not enough. They must also change in the same way,
which tells two takes from one tripod apart.
"""

import numpy as np
from numpy.typing import NDArray

from reelfeed.curation.fingerprints import STEP_SECONDS, Video
from reelfeed.curation.matching import (
    FLAT_LEVELS,
    KEY_SCALE,
    Pictures,
    compare,
    make_keys,
    plain_misfit,
    relief,
)

_LEAST_SHARED = 0.6  # of the shorter video
_NEW_KEY_COSINE = 0.9
_MOST_PROBES = 48
_OFFSETS_TRIED = 3
_LEAST_AGREEMENT = 0.85
_MOST_CHANGED_SHARE = 0.3
_PLAIN_TOLERANCE = 0.06
_LEAST_CHANGE_AGREEMENT = 0.6
_CHANGE_NOISE_LEVELS = 0.8


def video_keys(video: Video) -> NDArray[np.int8]:
    """A key for each step that looks new, so that a quiet video has few."""
    keys = make_keys(video.steps.astype(np.float32))
    vectors = keys.astype(np.float32) / KEY_SCALE
    chosen: list[int] = []
    for step in np.flatnonzero(keys.any(axis=1)).tolist():
        if not chosen or vectors[step] @ vectors[chosen[-1]] < _NEW_KEY_COSINE:
            chosen.append(step)
    return keys[chosen]


def shared_seconds(first: Video, second: Video) -> float:
    """How long both show the same footage. It is 0 if they differ anywhere, or share only a small part."""
    short, long = sorted((first, second), key=lambda video: (len(video.steps), video.seconds))
    a, b = short.steps.astype(np.float32), long.steps.astype(np.float32)
    for offset in _likely_offsets(a, b):
        steps, places = _overlap(len(a), len(b), offset)
        if _agree(a[steps], _at(b, places), is_in_step=abs(offset) < 0.1):
            start = offset * STEP_SECONDS
            # A video that outlasts its steps was not looked at to its end.
            ends = [min(video.seconds, len(video.steps) * STEP_SECONDS) for video in (short, long)]
            return max(1e-3, min(start + ends[0], ends[1]) - max(start, 0))
    return 0.0


def _overlap(count: int, other_count: int, offset: float) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
    """The steps that fall within the other video, and where."""
    places = np.arange(count) + offset
    steps = np.flatnonzero((places > -0.3) & (places < other_count - 0.7))
    return steps, places[steps]


def _at(steps: Pictures, places: NDArray[np.float64]) -> Pictures:
    places = places.clip(0, len(steps) - 1)
    before = places.astype(np.intp)
    share = (places - before).astype(np.float32)[:, None, None]
    return np.asarray(steps[before] * (1 - share) + steps[np.minimum(before + 1, len(steps) - 1)] * share)


def _likely_offsets(a: Pictures, b: Pictures) -> list[float]:
    """At which step of `b` the shorter `a` may begin, the likeliest first."""
    probes = np.unique(np.linspace(0, len(a) - 1, _MOST_PROBES).round().astype(np.intp))
    ours, theirs = (relief(steps, 1.5).reshape(len(steps), -1) for steps in (a[probes], b))
    products = ours @ theirs.T  # (probes, steps of b)
    our_energy, their_energy = (ours * ours).sum(axis=1) + 1, (theirs * theirs).sum(axis=1) + 1
    next_products = np.append((theirs[:-1] * theirs[1:]).sum(axis=1) + 1, their_energy[-1])

    def likeness(offsets: NDArray[np.float64]) -> NDArray[np.float64]:
        places = probes + offsets[:, None]  # (offsets, probes)
        inside = (places > -0.3) & (places < len(b) - 0.7)
        places = places.clip(0, len(b) - 1)
        before = places.astype(np.intp)
        after, late, each = np.minimum(before + 1, len(b) - 1), places - before, np.arange(len(probes))
        early = 1 - late
        shared = early * products[each, before] + late * products[each, after] + 1
        energy = early**2 * their_energy[before] + late**2 * their_energy[after]
        energy += 2 * early * late * next_products[before]
        means = (shared / np.sqrt(energy * our_energy) * inside).sum(axis=1) / inside.sum(axis=1).clip(min=1)
        # Of equal matches, as in a video that stands still, the one that hangs over least is taken.
        overhang = np.maximum(0, np.maximum(-offsets, offsets + len(a) - len(b)))
        return np.where(inside.mean(axis=1) >= _LEAST_SHARED, means - 0.002 * overhang / len(a), 0)

    spare = int((1 - _LEAST_SHARED) * len(a))
    offsets = np.arange(-2 * spare, 2 * (len(b) - len(a) + spare) + 2) / 2
    scores = likeness(offsets)
    likely = []
    for _ in range(_OFFSETS_TRIED):
        best = offsets[scores.argmax()]
        if scores.max() < 0.6:
            break
        close = best + np.array([0, -1, 1, -2, 2, -3, 3]) / 8
        likely.append(float(close[likeness(close).argmax()]))
        scores[np.abs(offsets - best) <= 1] = 0
    return likely


def _agree(a: Pictures, b: Pictures, is_in_step: bool) -> bool:
    """Compares steps that should show the same moments."""
    if not is_in_step and len(a) > 2:
        # A step at an end is the mean of less time than its counterpart.
        inner = slice(1, None if len(a) == 3 else -1)
        a, b = a[inner], b[inner]
    spans = np.stack([np.ptp(steps, axis=(1, 2)) for steps in (a, b)])
    shows = spans.max(axis=0) > 3 * FLAT_LEVELS
    if not shows.any():
        return False
    agreement, changed_share = compare(a[shows], b[shows])
    differs = (agreement < _LEAST_AGREEMENT) | (changed_share > _MOST_CHANGED_SHARE)
    return bool(differs.mean() <= 0.02) and _change_alike(a, b)


def _change_alike(a: Pictures, b: Pictures) -> bool:
    gain = np.float32(np.median((a.std(axis=(1, 2)) + 1) / (b.std(axis=(1, 2)) + 1)))
    ours, theirs = np.diff(a, axis=0), np.diff(b, axis=0) * gain
    # Only what stands out from a codec's noise counts, since a small subject may be all that moves.
    noise = _CHANGE_NOISE_LEVELS * max(1, gain)
    counts = np.maximum(np.abs(ours), np.abs(theirs)) > 3 * noise
    energies = ((ours**2 + theirs**2) * counts).sum(axis=(1, 2))
    moves = energies > 100 * noise**2
    agreements = (2 * ours * theirs * counts).sum(axis=(1, 2))[moves] / energies[moves]
    if (agreements < _LEAST_CHANGE_AGREEMENT).sum() > 0.1 * moves.sum():
        return False
    # Where nothing moves, as on a slide, the pictures themselves must tell.
    calm = np.flatnonzero(~(np.append(moves, False) | np.append(False, moves)))
    calm = calm[np.ptp(a[calm], axis=(1, 2)) > 3 * FLAT_LEVELS]
    if not len(calm):
        return True
    misfits = plain_misfit(a[calm], b[calm])
    return bool((misfits > _PLAIN_TOLERANCE).sum() <= 0.1 * len(a))
