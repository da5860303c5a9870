"""Noise levels by task: a shift for each task, and a distribution for each kind of target."""

import numpy as np

from reelfeed.diffusion.noise import SHARES, SigmaSampler, quantiles
from reelfeed.diffusion.settings import NoiseSettings
from reelfeed.errors import SettingsError

_SHIFTS = {"t2i": 3.0, "t2v": 3.0, "i2i": 4.0, "r2i": 4.0, "r2v": 4.0}
_OTHER_SHIFT = 5.0


def _tabulated(settings: NoiseSettings) -> SigmaSampler:
    table = quantiles(settings, SHARES)
    return SigmaSampler(lambda shares: np.asarray(np.interp(shares, SHARES, table)))


# Bernini's mean of +0.5 indexes a table of falling noise levels.
_IMAGE_SAMPLER = _tabulated(NoiseSettings(timesteps="logit-normal", logit_mean=-0.5))
_VIDEO_SAMPLER = _tabulated(NoiseSettings(timesteps="mode", mode_scale=1.29))


def task_shift(task: str) -> float:
    return _SHIFTS.get(task, _OTHER_SHIFT)


def draw_sigma(seed: int, task: str, is_video: bool, low: float = 0.0, high: float = 1.0) -> float:
    """Draws a noise level for one sample, as `timesteps="by-task"` does.

    Args:
        seed: The visit's seed, which alone decides the result.
        task: Decides the shift: 3 for t2i and t2v, 4 for i2i, r2i and r2v, and 5 for any other.
        is_video: Whether a target is a video. Videos draw from the mode distribution, and images from a
            logit-normal one.
        low: The lowest level to draw, such as an expert's boundary.
        high: The highest level to draw.
    """
    if not 0 <= low <= high <= 1:
        raise SettingsError(f"Noise levels need 0 <= low <= high <= 1, not {low} and {high}.")
    return float((_VIDEO_SAMPLER if is_video else _IMAGE_SAMPLER)(seed, task_shift(task), (low, high)))
