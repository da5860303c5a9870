"""Bernini's noise levels: a shift for each task, and a distribution for each kind of target."""

import numpy as np
import torch
from numpy.typing import NDArray

from reelfeed.errors import SettingsError
from reelfeed.scheduling import uniform

_SHIFTS = {"t2i": 3.0, "t2v": 3.0, "i2i": 4.0, "r2i": 4.0, "r2v": 4.0}
_OTHER_SHIFT = 5.0
_LOGIT_MEAN = -0.5  # Bernini's +0.5 indexes a table of falling noise levels.
_MODE_SCALE = 1.29

# Each distribution before the shift, as the sigma below which a share of its draws lies.
_SHARES = np.linspace(0, 1, 16385)
_IMAGE_LEVELS = torch.sigmoid(_LOGIT_MEAN + torch.special.ndtri(torch.from_numpy(_SHARES))).numpy()
_VIDEO_LEVELS = _SHARES - _MODE_SCALE * (np.sin(np.pi / 2 * _SHARES) ** 2 - _SHARES)


def task_shift(task: str) -> float:
    return _SHIFTS.get(task, _OTHER_SHIFT)


def draw_sigma(seed: int, task: str, is_video: bool, low: float = 0.0, high: float = 1.0) -> float:
    """A noise level from `low` to `high`: logit-normal for an image and "mode" for a video, then shifted.

    It is distributed as if draws outside the range were rejected, and takes only one.
    """
    if not 0 <= low <= high <= 1:
        raise SettingsError(f"Noise levels need 0 <= low <= high <= 1, not {low} and {high}.")
    levels, shift = _VIDEO_LEVELS if is_video else _IMAGE_LEVELS, task_shift(task)
    first, last = np.interp(_shifted(np.array([low, high]), 1 / shift), levels, _SHARES)
    level = np.interp(first + (last - first) * uniform(seed, "sigma"), _SHARES, levels)
    return float(np.clip(_shifted(np.asarray(level), shift), low, high))


def _shifted(sigma: NDArray[np.float64], shift: float) -> NDArray[np.float64]:
    return shift * sigma / (1 + (shift - 1) * sigma)
