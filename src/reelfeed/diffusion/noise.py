"""Noise, noise levels and their weights, each a function of a visit's seed alone."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from reelfeed.families import Model
from reelfeed.scheduling import derive_seeds, uniform
from reelfeed.training.settings import NoiseSettings

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]

_SHARES = np.linspace(0, 1, 16385)
# The mean of exp(-2 (sigma - 1/2)^2) over [0, 1], and its value at both ends.
_BELL_MEAN, _BELL_FLOOR = math.sqrt(math.pi / 2) * math.erf(math.sqrt(0.5)), math.exp(-0.5)


class NoiseLevels:
    """Draws sigma from a shifted distribution, cut to a range without rejecting any draw."""

    def __init__(self, model: Model, settings: NoiseSettings, sigma_range: tuple[float, float]) -> None:
        self._model, self._settings, self.sigma_range = model, settings, sigma_range
        self.is_by_task = settings.timesteps == "by-task"  # The objective then draws them itself.
        self._table = self._quantiles(_SHARES)

    def draw(self, seeds: Ints, num_tokens: Ints) -> tuple[Floats, Floats]:
        """Each sample's sigma, and the weight of its loss."""
        shift = self._shifts(num_tokens)
        low, high = (np.interp(_shifted(end, 1 / shift), self._table, _SHARES) for end in self.sigma_range)
        shares = low + (high - low) * uniform(seeds, "sigma")
        sigma = np.clip(_shifted(self._quantiles(shares), shift), *self.sigma_range)
        return sigma, self.weights(sigma, shift)

    def _shifts(self, num_tokens: Ints) -> Floats:
        shift, at_tokens = self._settings.shift, self._settings.shift_tokens
        if shift is None:
            return np.array([self._model.default_shift(tokens) for tokens in num_tokens.tolist()])
        return shift * np.sqrt(num_tokens / (at_tokens or num_tokens))

    def _quantiles(self, shares: Floats) -> Floats:
        settings = self._settings
        if settings.timesteps == "logit-normal":
            normal = torch.special.ndtri(torch.from_numpy(shares))
            return torch.sigmoid(settings.logit_mean + settings.logit_std * normal).numpy()
        if settings.timesteps == "mode":
            return np.asarray(shares - settings.mode_scale * (np.sin(np.pi / 2 * shares) ** 2 - shares))
        return shares

    def weights(self, sigma: Floats, shift: Floats) -> Floats:
        match self._settings.loss_weighting:
            case "linear":
                return 1 + shift * sigma
            case "bell":
                return (np.exp(-2 * (sigma - 0.5) ** 2) - _BELL_FLOOR) / (_BELL_MEAN - _BELL_FLOOR)
            case "cosmap":
                return 2 / (np.pi * (1 - 2 * sigma + 2 * sigma**2))
        return np.ones_like(sigma)


def draw_noise(seeds: Ints, shapes: Sequence[Sequence[int]], device: torch.device) -> list[Tensor]:
    """Standard normal float32 noise for each visit, whichever batch or rank it falls to."""
    generator = torch.Generator(device)
    return [
        torch.randn(shape, generator=generator.manual_seed(seed), device=device)
        for seed, shape in zip(derive_seeds(seeds, "noise").tolist(), shapes, strict=True)
    ]


def _shifted(sigma: Floats | float, shift: Floats) -> Floats:
    return shift * sigma / (1 + (shift - 1) * sigma)
