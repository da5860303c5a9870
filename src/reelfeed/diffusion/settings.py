"""The options of the noise and the loss. Importing this module does not import torch."""

import dataclasses
from typing import Literal

from reelfeed.errors import SettingsError
from reelfeed.settings import Need, Settings, setting

_LOGIT_NORMAL = Need(lambda s: s.timesteps == "logit-normal", "without `timesteps='logit-normal'`")


@dataclasses.dataclass(frozen=True, kw_only=True)
class NoiseSettings(Settings):
    """How noise levels are drawn and weighted. A level, sigma, runs from 0 (clean) to 1 (pure noise)."""

    timesteps: Literal["uniform", "logit-normal", "mode", "by-task"] = setting(
        "uniform",
        "How sigma is distributed before the shift. logit-normal and mode favour middle levels. by-task is "
        "for editing, and takes Bernini's distribution and shift for each task.",
        resume="free",
    )
    logit_mean: float = setting(
        0.0,
        "The mean of the logit-normal distribution.",
        resume="free",
        minimum=-10,
        maximum=10,
        needs=[_LOGIT_NORMAL],
    )
    logit_std: float = setting(
        1.0,
        "The standard deviation of the logit-normal distribution.",
        resume="free",
        above=0,
        maximum=10,
        needs=[_LOGIT_NORMAL],
    )
    mode_scale: float = setting(
        1.29,
        "How strongly the mode distribution favours middle levels.",
        resume="free",
        minimum=-1,
        maximum=1.75,
        needs=[Need(lambda s: s.timesteps == "mode", "without `timesteps='mode'`")],
    )
    shift: float | None = setting(
        None,
        "Turns sigma into s*sigma / (1 + (s-1)*sigma), so a value above 1 favours high noise. Default: the "
        "family's for each sample's size.",
        resume="free",
        above=0,
        maximum=10**4,
    )
    shift_tokens: int | None = setting(
        None,
        "Scales `shift` by size: a sample of L tokens gets shift * sqrt(L / this number).",
        resume="free",
        minimum=1,
        maximum=2**31,
    )
    min_sigma: float = setting(
        0.0, "The lowest noise level, after the shift.", resume="free", minimum=0, maximum=1
    )
    max_sigma: float = setting(
        1.0, "The highest noise level, after the shift.", resume="free", minimum=0, maximum=1
    )
    loss_weighting: Literal["none", "linear", "bell", "cosmap"] = setting(
        "none",
        "Weights a sample's loss by its noise level. linear is 1 + shift*sigma, bell is a Gaussian around "
        "1/2 that is 0 at both ends, and cosmap is 2 / (pi * (1 - 2*sigma + 2*sigma^2)).",
        resume="free",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.min_sigma >= self.max_sigma:
            raise SettingsError(f"`min_sigma={self.min_sigma}` must be below `max_sigma={self.max_sigma}`.")
        if self.timesteps == "by-task" and self.shift:
            raise SettingsError(
                f"`timesteps='by-task'` brings its own shifts. Leave `shift={self.shift}` out."
            )
        if self.shift_tokens and self.shift is None:
            raise SettingsError(f"`shift_tokens={self.shift_tokens}` scales a shift. Set `shift` too.")
