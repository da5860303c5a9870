"""Finds the transitions between shots in small frames.

At a cut, a frame holds detail that no motion of the one before explains, and much more so than its neighbours do.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from reelfeed.curation.gradual import find_blends, find_fades
from reelfeed.curation.likeness import Flags, Floats, Places, Reel

CONTEXT_SECONDS = 4.0  # What is found at a frame depends on none further away.

_NEIGHBOURS = 4  # on each side
_FLASH_LEVELS = 10
_FLASH_SECONDS, _BLINK_SECONDS = 0.45, 0.22  # the longest times from the frame before to the frame after


def find_transitions(
    luma: NDArray[np.uint8], chroma: NDArray[np.uint8], seconds: NDArray[np.float64]
) -> tuple[Flags, Flags]:
    """Which frames follow a cut, and which belong to no shot. `luma` is (T, h, w), `chroma` (T, 2, h / 2, w / 2)."""
    follows_cut, is_between = np.zeros((2, len(seconds)), bool)
    if len(seconds) < 2:
        return follows_cut, is_between
    reel = Reel(luma, chroma, seconds)
    steady = np.flatnonzero(~_flashes(reel))
    for step in _cuts(reel, steady):
        follows_cut[steady[step + 1]] = True
        is_between[steady[step] + 1 : steady[step + 1]] = True
    for start, stop in find_blends(reel, steady, follows_cut) + find_fades(reel, steady, follows_cut):
        follows_cut[start : stop + 1] = is_between[start:stop] = True
    return follows_cut, is_between


def _flashes(reel: Reel) -> Flags:
    """The frames in which the light jumps, and soon comes back. The frames around them tell if a cut is there."""
    is_flash, light = np.zeros(len(reel), bool), reel.brightness
    for before in np.flatnonzero(np.abs(np.diff(light)) > _FLASH_LEVELS):
        if is_flash[before]:
            continue
        sign = np.sign(light[before + 1] - light[before])
        longest = _FLASH_SECONDS if sign > 0 else _BLINK_SECONDS
        stop = np.searchsorted(reel.seconds, reel.seconds[before] + longest, side="right")
        rise = sign * (light[before + 1 : stop] - light[before])
        is_back = rise < 0.25 * np.maximum.accumulate(rise)
        if is_back.any():
            is_flash[before + 1 : before + 1 + is_back.argmax()] = True
    return is_flash


def _usual(changes: Floats) -> Floats:
    """The second highest among each step's neighbours, since the highest may be another cut."""
    windows = sliding_window_view(np.pad(changes, _NEIGHBOURS, "reflect"), 2 * _NEIGHBOURS + 1).copy()
    places = np.arange(len(changes))[:, None]
    windows[sliding_window_view(np.pad(places[:, 0], _NEIGHBOURS, "reflect"), windows.shape[1]) == places] = 0
    return np.sort(windows, axis=1)[:, -2]


def _cuts(reel: Reel, steady: Places) -> Places:
    """The steps from one steady frame to the next that are cuts."""
    before, after = steady[:-1], steady[1:]
    mismatch, difference = reel.mismatch(before, after), reel.difference(before, after)
    usual_mismatch, usual_difference = _usual(mismatch), _usual(difference)

    # Across a flash, things have had longer to move.
    bridges = np.flatnonzero(after - before > 1)
    lengths = (after - before)[bridges]
    for first, last in ((bridges - lengths, bridges), (bridges + 1, bridges + 1 + lengths)):
        pair = steady.take(first, mode="clip"), steady.take(last, mode="clip")
        usual_mismatch[bridges] = np.maximum(usual_mismatch[bridges], np.minimum(reel.mismatch(*pair), 0.36))
        usual_difference[bridges] = np.maximum(usual_difference[bridges], reel.difference(*pair))

    def stand_out(steps: Places) -> Flags:
        new, usual = mismatch[steps], usual_mismatch[steps]
        ratio = difference[steps] / (usual_difference[steps] + 1)
        is_new = (new > 0.35) & (new > usual + 0.12) & (ratio > 1.1)
        is_sudden = (new > 0.29) & (new > usual + 0.04) & (ratio > 2)
        is_jump = (new > 0.18) & (new > 2 * usual + 0.04) & (ratio > 3)
        tint = reel.tint_change(before[steps], after[steps])
        is_recoloured = (ratio > 8) & (tint > 20)
        are_blank = np.maximum(reel.contrast[before[steps]], reel.contrast[after[steps]]) < 6
        return is_new | is_sudden | is_jump | is_recoloured | (are_blank & (ratio > 8))

    steps = np.flatnonzero(difference > 2)
    steps = steps[stand_out(steps)]
    # A cut lasts. After a glitch or a small flash, the picture is as it was.
    for back, ahead in ((1, 0), (2, 0), (0, 1), (0, 2)):
        pair = before.take(steps - back, mode="clip"), after.take(steps + ahead, mode="clip")
        mismatch[steps] = np.minimum(mismatch[steps], reel.mismatch(*pair) + 0.03)
        difference[steps] = np.minimum(difference[steps], 1.3 * reel.difference(*pair))
    return steps[stand_out(steps)]
