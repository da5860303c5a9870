"""Decides whether two videos show the same footage, and for how long.

They must agree for all the time that both run, so a shared intro is not enough. They must also change in
the same way, which tells two takes from one tripod apart.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from reelfeed.curation.fingerprints import STEP_SECONDS, STEP_SIDE, Video
from reelfeed.curation.matching import (
    FLAT_LEVELS,
    KEY_SCALE,
    Pictures,
    make_keys,
    plain_misfit,
    relief,
    shared_relief,
)
from reelfeed.curation.tints import differ_in_colour

_LEAST_SHARED = 0.6  # of the shorter video
_LEAST_OVERLAP_STEPS = 6
_NEW_KEY_COSINE = 0.9
_MOST_PROBES = 48
_OFFSETS_TRIED = 3
_LEAST_AGREEMENT = 0.85
_LEAST_STEP_AGREEMENT = 0.7
_BLANK_RELIEF = 20
_MOST_LOGO_SHARE = 0.2
_PLAIN_SHARE = 0.3
_PLAIN_TOLERANCE = 0.06
_LEAST_CHANGE_AGREEMENT = 0.6
_LEAST_BRIEF_CHANGE_AGREEMENT = 0.8  # A second or two agrees with some part of a long take by chance.
_NOISE_LEVELS = 1.2
_LEAST_COMMON_CHANGE = 0.8

_IS_RIM = np.abs(np.arange(STEP_SIDE) - (STEP_SIDE - 1) / 2) > 3
_IS_CORNER = np.outer(_IS_RIM, _IS_RIM)


class Overlap(NamedTuple):
    seconds: float
    is_sure: bool  # False if too little happens to tell a copy from another take


def video_keys(video: Video) -> NDArray[np.int8]:
    """A key for each step that looks new, so that a quiet video has few."""
    keys = make_keys(np.concatenate(video.views).astype(np.float32))
    vectors = keys.astype(np.float32) / KEY_SCALE
    chosen: list[int] = []
    for step in np.flatnonzero(keys.any(axis=1)).tolist():
        if not chosen or vectors[step] @ vectors[chosen[-1]] < _NEW_KEY_COSINE:
            chosen.append(step)
    return keys[chosen]


def find_overlap(first: Video, second: Video) -> Overlap:
    """How long both show the same footage. It is 0 if they differ anywhere, or share only a small part."""
    short, long = sorted((first, second), key=lambda video: (video.views.shape[1], video.seconds))
    for view in range(max(len(short.views), len(long.views))):
        a, b = (video.views[-view].astype(np.float32) for video in (short, long))
        for offset in _likely_offsets(a, b):
            steps, places = _overlap(len(a), len(b), offset)
            if _agree_at(a, b, offset) and not _is_recoloured(short, long, view, offset):
                # A video of many hours outlasts its steps, and what follows them is unknown.
                start = offset * STEP_SECONDS
                end = min(
                    start + min(short.seconds, len(a) * STEP_SECONDS), long.seconds, len(b) * STEP_SECONDS
                )
                is_sure = _common_change(a[steps], _at(b, places)) >= _LEAST_COMMON_CHANGE
                return Overlap(max(1e-3, end - max(start, 0)), is_sure)
    return Overlap(0.0, False)


def _is_recoloured(short: Video, long: Video, view: int, offset: float) -> bool:
    """Whether the subject has another colour for most of the time."""
    steps, places = _overlap(short.views.shape[1], long.views.shape[1], offset)
    nearest = np.rint(places).clip(0, long.views.shape[1] - 1).astype(np.intp)
    # Only the whole pictures show that both subjects stand on a plain ground.
    for each in (0, 1) if len(short.views) == len(long.views) == 2 else (-view,):
        is_plain = _are_plain(short.views[each, steps].astype(np.float32))
        if differ_in_colour(short.tints[each, steps], long.tints[each, nearest], is_plain).mean() > 0.5:
            return True
    return False


def _are_plain(steps: Pictures) -> NDArray[np.bool_]:
    return np.asarray((np.abs(np.diff(steps, axis=2)) <= 1).mean(axis=(1, 2)) > _PLAIN_SHARE)


def _common_change(a: Pictures, b: Pictures) -> float:
    """How alike, up to 1, the spots of two videos stray from their means. It is near 0 for noise alone."""
    a, b = a - a.mean(axis=0), b - b.mean(axis=0)
    rounding = a.size / 12
    return float((a * b).sum() / np.sqrt(((a * a).sum() + rounding) * ((b * b).sum() + rounding)))


def _overlap(count: int, other_count: int, offset: float) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
    """The steps that fall within the other video, and where."""
    places = np.asarray(np.arange(count) + offset, np.float64)
    steps = np.flatnonzero((places > -0.3) & (places < other_count - 0.7))
    return steps, places[steps]


def _at(steps: Pictures, places: NDArray[np.float64]) -> Pictures:
    places = places.clip(0, len(steps) - 1)
    before = places.astype(np.intp)
    share = (places - before).astype(np.float32)[:, None, None]
    return np.asarray(steps[before] * (1 - share) + steps[np.minimum(before + 1, len(steps) - 1)] * share)


def _likely_offsets(a: Pictures, b: Pictures) -> list[float]:
    """At which step of `b` the shorter `a` may begin, the likeliest first."""
    # The ends have no say, or an offset would be favoured at which two different endings hang over.
    rim = min(2, len(a) // 4)
    probes = np.unique(np.linspace(rim, len(a) - 1 - rim, _MOST_PROBES).round().astype(np.intp))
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
        return np.where(overhang <= (1 - _LEAST_SHARED) * len(a), means - 0.002 * overhang / len(a), 0)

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


def _agree_at(a: Pictures, b: Pictures, offset: float) -> bool:
    steps, places = _overlap(len(a), len(b), offset)
    if len(steps) < min(len(a), _LEAST_OVERLAP_STEPS):  # So few may agree by chance.
        return False
    if abs(offset) > 0.1 and len(steps) > 2:
        # A step at an end is the mean of less time than its counterpart, which may reach into another shot.
        # So it need only resemble that, or what lies a little further in.
        nearby = places[[0, -1], None] + np.outer([1, -1], [0, 0.5, 1])
        shared, energy = shared_relief(a[steps[[0, -1]].repeat(3)], _at(b, nearby.ravel()), _NOISE_LEVELS)
        resembles = shared.sum(axis=(1, 2)) + _BLANK_RELIEF > 0.5 * (energy.sum(axis=(1, 2)) + _BLANK_RELIEF)
        if not resembles.reshape(2, 3).any(axis=1).all():
            return False
        inner = slice(1, None if len(steps) == 3 else -1)
        steps, places = steps[inner], places[inner]
    return _agree(a[steps], _at(b, places))


def _agree(a: Pictures, b: Pictures) -> bool:
    """Compares steps that should show the same moments."""
    shared, energy = shared_relief(a, b, _NOISE_LEVELS)  # (T, 16, 16)
    # A logo is a small part that differs all the time.
    is_logo = (energy - shared > 0.3 * energy + 0.05).mean(axis=0) > 0.5
    if is_logo.mean() > _MOST_LOGO_SHARE:
        return False
    shared, energy = shared[:, ~is_logo].sum(axis=1), energy[:, ~is_logo].sum(axis=1)
    if shared.sum() < _LEAST_AGREEMENT * (energy.sum() + _BLANK_RELIEF / 2):
        return False
    # A nearly blank step, as in a fade, says nothing either way.
    differs = shared + _BLANK_RELIEF < _LEAST_STEP_AGREEMENT * (energy + _BLANK_RELIEF)
    if differs.mean() > 0.01 or _persists(differs, 2):
        return False
    # Away from the corners, what always differs may be the subject, and a watermark lets change through.
    return _change_alike(a, b, ~(is_logo & _IS_CORNER))


def _change_alike(a: Pictures, b: Pictures, where: NDArray[np.bool_]) -> bool:
    """Compares what happens from each step to a second later, at the spots `where` (16, 16) is true."""
    gain = float(np.median((a[:, where].std(axis=1) + 1) / (b[:, where].std(axis=1) + 1)))
    gap = 2 if len(a) > 3 else 1
    ours, theirs = (a[gap:] - a[:-gap])[:, where], (b[gap:] - b[:-gap])[:, where] * gain
    # Only what stands out from a codec's noise counts, since a small subject may be all that moves.
    noise = max(1, gain) * np.clip(3 * np.abs(ours - theirs).mean(axis=1), _NOISE_LEVELS / 2, _NOISE_LEVELS)
    counts = np.maximum(np.abs(ours), np.abs(theirs)) > 2.5 * noise[:, None]
    energies = ((ours**2 + theirs**2) * counts).sum(axis=1)
    moves = energies > 40 * noise**2
    least_agreement = _LEAST_CHANGE_AGREEMENT if len(moves) > 3 else _LEAST_BRIEF_CHANGE_AGREEMENT
    differs = moves & ((2 * ours * theirs * counts).sum(axis=1) < least_agreement * energies)
    if differs.sum() > max(0.15 * moves.sum(), 0.05 * len(moves)) or _persists(differs, 4):
        return False

    # Slides are told apart only by their print, as plain stills are.
    spans = np.ptp(a, axis=(1, 2))
    is_calm = spans > 3 * FLAT_LEVELS
    is_calm[gap:] &= ~moves
    is_calm[:-gap] &= ~moves
    calm = np.flatnonzero(is_calm)
    if moves.any():
        calm = calm[_are_plain(a[calm])]
    misfits = np.zeros(len(a), bool)
    if len(calm):
        misfits[calm] = plain_misfit(a[calm], b[calm]) > _PLAIN_TOLERANCE
    return bool(misfits.mean() <= 0.1) and not _persists(misfits, 4)


def _persists(flags: NDArray[np.bool_], steps: int) -> bool:
    """Whether so many steps in a row are flagged. However long the video, that is no glitch."""
    return len(flags) >= steps and bool(np.convolve(flags, np.ones(steps)).max() >= steps)
