"""Noise, noise levels and their weights, each a function of a visit's seed alone."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from reelfeed.diffusion.settings import NoiseSettings
from reelfeed.families import Model
from reelfeed.scheduling import derive_seeds, uniform

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]

SHARES = np.linspace(0, 1, 16385)
# The mean of exp(-2 (sigma - 1/2)^2) over [0, 1], and its value at both ends.
_BELL_MEAN, _BELL_FLOOR = math.sqrt(math.pi / 2) * math.erf(math.sqrt(0.5)), math.exp(-0.5)


def quantiles(settings: NoiseSettings, shares: Floats) -> Floats:
    """Before the shift: the sigma below which each of these shares of the draws lies."""
    if settings.timesteps == "logit-normal":
        normal = torch.special.ndtri(torch.from_numpy(shares))
        return torch.sigmoid(settings.logit_mean + settings.logit_std * normal).numpy()
    if settings.timesteps == "mode":
        return np.asarray(shares - settings.mode_scale * (np.sin(np.pi / 2 * shares) ** 2 - shares))
    return shares


class SigmaSampler:
    """Draws from the distribution with these quantiles, shifted, and cut to a range without rejecting."""

    def __init__(self, quantiles: Callable[[Floats], Floats]) -> None:
        self._quantiles, self._table = quantiles, quantiles(SHARES)

    def __call__(self, seeds: Ints | int, shift: Floats | float, sigma_range: tuple[float, float]) -> Floats:
        low, high = (np.interp(_shifted(end, 1 / shift), self._table, SHARES) for end in sigma_range)
        shares = low + (high - low) * uniform(seeds, "sigma")
        return np.clip(_shifted(self._quantiles(shares), shift), *sigma_range)


class NoiseLevels:
    """The noise levels of one expert under a run's settings, and their weights in the loss."""

    def __init__(self, model: Model, settings: NoiseSettings, sigma_range: tuple[float, float]) -> None:
        self._model, self.settings, self.sigma_range = model, settings, sigma_range
        self._draw_sigma = SigmaSampler(functools.partial(quantiles, settings))

    def draw(self, seeds: Ints, num_tokens: Ints) -> tuple[Floats, Floats]:
        """Each sample's sigma, and the weight of its loss."""
        shift = self._shifts(num_tokens)
        sigma = self._draw_sigma(seeds, shift, self.sigma_range)
        return sigma, self.weights(sigma, shift)

    def _shifts(self, num_tokens: Ints) -> Floats:
        shift, at_tokens = self.settings.shift, self.settings.shift_tokens
        if shift is None:
            return np.array([self._model.default_shift(tokens) for tokens in num_tokens.tolist()])
        return shift * np.sqrt(num_tokens / (at_tokens or num_tokens))

    def weights(self, sigma: Floats, shift: Floats) -> Floats:
        match self.settings.loss_weighting:
            case "linear":
                return 1 + shift * sigma
            case "bell":
                return (np.exp(-2 * (sigma - 0.5) ** 2) - _BELL_FLOOR) / (_BELL_MEAN - _BELL_FLOOR)
            case "cosmap":
                return 2 / (np.pi * (1 - 2 * sigma + 2 * sigma**2))
        return np.ones_like(sigma)


def draw_noise(
    seeds: Ints, shapes: Sequence[Sequence[int]], device: torch.device, purpose: str | None = None
) -> list[Tensor]:
    """Standard normal float32 noise for each visit, whichever batch or rank it falls to."""
    seeds = derive_seeds(seeds, purpose) if purpose else seeds
    generator = torch.Generator(device)
    return [
        torch.randn(shape, generator=generator.manual_seed(seed), device=device)
        for seed, shape in zip(derive_seeds(seeds, "noise").tolist(), shapes, strict=True)
    ]


def _shifted(sigma: Floats | float, shift: Floats | float) -> Floats:
    return np.asarray(shift * sigma / (1 + (shift - 1) * sigma))
