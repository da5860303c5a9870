"""Finds the transitions between shots in small frames.

At a cut, a frame holds detail that no motion of the one before explains, and more so than its neighbours do.
"""

import itertools

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from reelfeed.curation.gradual import find_blends, find_fades
from reelfeed.curation.likeness import PAN_LIKENESS, Flags, Floats, Places, Reel
from reelfeed.curation.wipes import find_wipes

CONTEXT_SECONDS = 4.0  # What is found at a frame depends on none further away.

_NEIGHBOURS = 4  # on each side
_FLASH_LEVELS = 10
_FLASH_SECONDS, _BLINK_SECONDS = 0.45, 0.22  # the longest times from the frame before to the frame after
_NOISE_CONTRAST, _FLAT_CONTRAST = 1.5, 6
_REPEAT_LEVELS, _LONGEST_HOLD_SECONDS = 0.7, 0.15


def find_transitions(
    luma: NDArray[np.uint8], chroma: NDArray[np.uint8], seconds: NDArray[np.float64]
) -> tuple[Flags, Flags]:
    """Which frames follow a cut, and which belong to no shot. The arguments are those of `Reel`."""
    follows_cut, is_between = np.zeros((2, len(seconds)), bool)
    if len(seconds) < 2:
        return follows_cut, is_between
    reel = Reel(luma, chroma, seconds)
    flashes = _flashes(reel)
    steady = np.flatnonzero(flashes == 0)
    for step in _cuts(reel, steady):
        follows_cut[steady[step + 1]] = True
        is_between[steady[step] + 1 : steady[step + 1]] = True
    spans = find_blends(reel, steady, follows_cut) + find_wipes(reel, steady, follows_cut)
    # A dark blink, or a flash between two shots, may be the depth of a fade.
    spans += find_fades(
        reel, np.flatnonzero((flashes <= 0) | is_between), follows_cut & ~np.roll(is_between, 1)
    )
    for start, stop in spans:
        is_between[start:stop] = follows_cut[stop : stop + 1] = True
    return follows_cut, is_between


def _flashes(reel: Reel) -> Floats:
    """1 where the light has jumped up and soon comes back, and -1 for down. Cuts are judged without these."""
    flashes, light = np.zeros(len(reel), np.float32), reel.brightness
    for before in np.flatnonzero(np.abs(np.diff(light)) > _FLASH_LEVELS):
        if flashes[before]:
            continue
        sign = np.sign(light[before + 1] - light[before])
        longest = _FLASH_SECONDS if sign > 0 else _BLINK_SECONDS
        stop = np.searchsorted(reel.seconds, reel.seconds[before] + longest, side="right")
        rise = sign * (light[before + 1 : stop] - light[before])
        is_back = rise < 0.25 * np.maximum.accumulate(rise)
        if is_back.any() and rise[0] > 0.5 * rise[: is_back.argmax()].max():
            flashes[before + 1 : before + 1 + is_back.argmax()] = sign
    return flashes


def _cuts(reel: Reel, steady: Places) -> Places:
    """The steps from one steady frame to the next that are cuts."""
    before, after = steady[:-1], steady[1:]
    measures = (reel.mismatch, reel.difference, reel.palette_change)
    changes = np.stack([measure(before, after) for measure in measures])  # (3, steps)
    usual, is_told = changes.copy(), ~_are_repeats(changes[1], reel.seconds[steady])
    usual[:, is_told] = _usual(changes[:, is_told], (reel.seconds[after] - reel.seconds[before])[is_told])

    # Across a flash, things have had longer to move, so it is compared with as long a time on each side.
    bridges = np.flatnonzero(after - before > 1)
    lengths = (after - before)[bridges]
    for first, last in ((bridges - lengths, bridges), (bridges + 1, bridges + 1 + lengths)):
        pair = steady.take(first, mode="clip"), steady.take(last, mode="clip")
        beside = np.stack([measure(*pair) for measure in measures])
        beside *= beside[0] < 0.4  # Otherwise there is another cut.
        usual[:, bridges] = np.maximum(usual[:, bridges], beside)

    (mismatch, difference, _), excess = changes, changes[0] - usual[0]
    ratio, palette_ratio = changes[1:] / (usual[1:] + 1)
    # Unrelated pictures have a mismatch of 0.4 to 0.55. The less there is, the more else has to stand out.
    is_new = (
        ((mismatch > 0.40) & (excess > 0.09) & (ratio > 1.3))
        | ((mismatch > 0.34) & (excess > 0.18))
        | ((mismatch > 0.34) & (excess > 0.04) & (palette_ratio > 3.5))
        | ((mismatch > 0.28) & (excess > 0.07) & (ratio > 2.5))
    )
    is_jump = (mismatch > 0.18) & (excess > usual[0] + 0.04) & (ratio > 3) & (difference > 12)
    # Without detail, or with the same, only colour is left to go by. A lamp changes the tint little.
    contrast = np.maximum(reel.contrast[before], reel.contrast[after])
    is_reshaped, are_flat = (is_new | is_jump) & (contrast > _NOISE_CONTRAST), contrast < _FLAT_CONTRAST
    is_recoloured = (ratio > 8) & (difference > 12) & (are_flat | (reel.tint_change(before, after) > 20))
    steps = np.flatnonzero((is_reshaped | is_recoloured) & (difference > 2))

    # A pan may be too fast for `mismatch` to follow, but does not come out of the blue.
    steps = steps[(ratio[steps] > 3) | (reel.pan_likeness(before[steps], after[steps]) < PAN_LIKENESS)]
    # It can also sweep past something bright, which looks like a flash.
    runs = [np.arange(before[step], after[step]) for step in steps]
    are_pans = [len(run) > 1 and reel.pan_likeness(run, run + 1).min() >= PAN_LIKENESS for run in runs]
    steps = steps[~np.array(are_pans, bool)]

    # A cut lasts. After a glitch or a small flash, the picture is as it was.
    for back, ahead in ((1, 0), (2, 0), (0, 1), (0, 2)):
        pair = before.take(steps - back, mode="clip"), after.take(steps + ahead, mode="clip")
        is_alike = reel.mismatch(*pair) <= np.minimum(0.7 * mismatch[steps], 0.3)
        steps = steps[~(is_alike & (reel.difference(*pair) < 0.7 * difference[steps]))]
    return np.asarray(steps, np.intp)


def _are_repeats(differences: Floats, seconds: NDArray[np.float64]) -> Flags:
    """The steps in which a frame is held briefly, as in a cartoon, or after its frame rate was raised.

    Beside them, any motion would stand out. `seconds` has the times before and after each step.
    """
    moves = np.flatnonzero(differences > _REPEAT_LEVELS)
    are_repeats = np.zeros(len(differences), bool)
    for step, following in itertools.pairwise([-1, *moves.tolist(), len(differences)]):
        held_seconds = seconds[following] - seconds[step + 1]
        if following - step > 2 and held_seconds <= _LONGEST_HOLD_SECONDS:
            are_repeats[step + 1 : following] = True
    return are_repeats & (len(moves) > _NEIGHBOURS)  # A few moves are no measure for each other.


def _usual(changes: Floats, lengths_seconds: NDArray[np.float64]) -> Floats:
    """For `changes` (kinds, steps), the second highest nearby, since the highest may be another cut."""
    own = np.arange(changes.shape[1])[:, None]
    others = sliding_window_view(np.pad(own[:, 0], _NEIGHBOURS, "reflect"), 2 * _NEIGHBOURS + 1)
    # Where a frame was left out, more has happened.
    longer = np.clip(lengths_seconds[own] / np.maximum(lengths_seconds[others], 1e-6), 1, 2) ** 0.4
    return np.sort(changes[:, others] * longer * (others != own))[..., -2].astype(np.float32)
