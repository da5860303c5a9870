"""The loop that turns noise into latents, for a picture alone or with its sound."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

import torch
from torch import Tensor

Solver = Callable[[int, Tensor, Tensor], Tensor]
"""From a step's number, latents and prediction to the next step's latents, or else the clean ones."""


class Diffusion(Protocol):
    """The part of a `Model` that says how noise is mixed in."""

    def add_noise(self, clean: Tensor, noise: Tensor, sigma: Tensor) -> Tensor: ...

    def target(self, clean: Tensor, noise: Tensor, sigma: Tensor) -> Tensor: ...


@torch.no_grad()
def denoise(
    streams: Sequence[Tensor],
    solvers: Sequence[Solver],
    levels: Sequence[float],
    experts: Mapping[str, tuple[float, float]],
    scales: Mapping[str, float],
    predict: Callable[[str, Sequence[Tensor], Tensor], Sequence[Sequence[Tensor]]],
) -> Sequence[Tensor]:
    """Each stream starts as noise, and has its own solver.

    `predict` takes an expert's name, the streams and sigma. It gives their predictions under the prompt, and
    then under the negative prompt if there is one.
    """
    for step, level in enumerate(levels):
        expert = next(name for name, (lowest, _) in experts.items() if level >= lowest)
        outputs = predict(expert, streams, torch.tensor([level], device=streams[0].device))
        streams = [
            advance(step, noisy, negative.float().lerp(positive.float(), scales[expert]))
            for advance, noisy, positive, negative in zip(
                solvers, streams, outputs[0], outputs[-1], strict=True
            )
        ]
    return streams


def first_order_solver(model: Diffusion, levels: Sequence[float]) -> Solver:
    """Euler's method for a flow, and DDIM for noise prediction."""

    def advance(step: int, noisy: Tensor, prediction: Tensor) -> Tensor:
        sigmas = noisy.new_tensor(levels[step : step + 2])
        clean, noise = _unmix(model, noisy, prediction, sigmas[:1])
        return model.add_noise(clean, noise, sigmas[1:]) if len(sigmas) > 1 else clean

    return advance


def _unmix(model: Diffusion, noisy: Tensor, prediction: Tensor, sigma: Tensor) -> tuple[Tensor, Tensor]:
    """Solves noisy = a * clean + b * noise and prediction = c * clean + d * noise for clean and noise."""
    one = sigma.new_ones([1] * noisy.ndim)
    a, b = model.add_noise(one, 0 * one, sigma), model.add_noise(0 * one, one, sigma)
    c, d = model.target(one, 0 * one, sigma), model.target(0 * one, one, sigma)
    determinant = a * d - b * c
    return (d * noisy - b * prediction) / determinant, (a * prediction - c * noisy) / determinant
