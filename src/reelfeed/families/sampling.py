"""The steps of `Model.sample`, which turn noise into latents, for a picture alone or with its sound."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor, nn

from reelfeed.errors import SettingsError
from reelfeed.families.spec import Fields, ModelSpec

Size = tuple[int, int, int]  # frames, height, width
Solver = Callable[[int, Tensor, Tensor], Tensor]
"""From a step's number, latents and prediction to the next step's latents, or else the clean ones."""


class Sampler(Protocol):
    """The part of a `Model` that sampling calls."""

    family: ClassVar[str]
    needs_image: ClassVar[bool]
    has_embedded_guidance: ClassVar[bool]

    @property
    def spec(self) -> ModelSpec: ...
    @property
    def experts(self) -> Mapping[str, tuple[float, float]]: ...
    def sampling_conditions(self, size: Size, image: Tensor | None, device: torch.device) -> Fields: ...
    def load_denoiser(self, expert: str, *, device: torch.device, dtype: torch.dtype) -> nn.Module: ...
    def add_noise(self, clean: Tensor, noise: Tensor, sigma: Tensor) -> Tensor: ...
    def target(self, clean: Tensor, noise: Tensor, sigma: Tensor) -> Tensor: ...
    def predict(self, *args: Any, **kwargs: Any) -> Tensor: ...
    def predict_with_audio(self, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]: ...
    def _solver(self, levels: list[float]) -> Solver: ...


def check_request(model: Sampler, size: Size, steps: int, image: Tensor | None) -> None:
    model.spec.check_size(*size)
    if steps < 1:
        raise SettingsError(f"Sampling takes at least 1 step, not {steps}.")
    if image is None and model.needs_image:
        raise SettingsError(f"{model.family} animates an image. Give one as the first frame.")
    if image is not None and (image.shape != (3, *size[1:]) or image.dtype != torch.uint8):
        raise SettingsError(
            f"`image` must be uint8 of shape {(3, *size[1:])}, not {image.dtype} of {tuple(image.shape)}."
        )


def make_batches(
    model: Sampler,
    texts: Sequence[Fields],
    size: Size,
    image: Tensor | None,
    scales: Mapping[str, float],
    device: torch.device,
) -> list[Fields]:
    """A batch of one for the prompt, and another for the negative prompt if guidance needs it."""
    conditions = model.sampling_conditions(size, image if image is None else image.to(device), device)
    if model.has_embedded_guidance:
        conditions["guidance"] = torch.tensor([float(max(scales.values()))])
    if model.has_embedded_guidance or {*scales.values()} == {1}:
        texts = texts[:1]
    return [
        {name: value.to(device) for name, value in (model.spec.pad_texts([text]) | conditions).items()}
        for text in texts
    ]


def draw_noise(
    spec: ModelSpec, size: Size, seed: int, device: torch.device, with_sound: bool
) -> list[Tensor]:
    """The picture's (1, C, T, H, W), and then any sound's (1, L, C)."""
    generator = torch.Generator().manual_seed(seed)
    shapes: list[tuple[int, ...]] = [spec.latent_shape(*size)]
    if spec.audio and with_sound:
        shapes.append((int(spec.audio.count_latents(size[0], spec.fps)), spec.audio.latent_channels))
    return [torch.randn(1, *shape, generator=generator).to(device) for shape in shapes]


@torch.no_grad()
def denoise(
    model: Sampler,
    denoisers: Mapping[str, nn.Module],
    streams: Sequence[Tensor],
    batches: Sequence[Fields],
    levels: list[float],
    scales: Mapping[str, float],
    dtype: torch.dtype,
    predict: Callable[..., Tensor] | None,
) -> Sequence[Tensor]:
    """Each stream starts as noise, and has its own solver. `scales` has each expert's guidance."""
    solvers, loaded, device = [model._solver(levels) for _ in streams], dict(denoisers), streams[0].device

    def predict_all(denoiser: nn.Module, streams: Sequence[Tensor], sigma: Tensor) -> list[Sequence[Tensor]]:
        noisy, *sound = (each.to(dtype) for each in streams)
        if sound:
            return [model.predict_with_audio(denoiser, noisy, sound[0], sigma, each) for each in batches]
        return [[(predict or model.predict)(denoiser, noisy, sigma, each)] for each in batches]

    for step, level in enumerate(levels):
        expert = next(name for name, (lowest, _) in model.experts.items() if level >= lowest)
        if expert not in loaded:
            loaded = dict(denoisers)  # frees an expert that was loaded for earlier steps
            loaded[expert] = model.load_denoiser(expert, device=device, dtype=dtype)
        outputs = predict_all(loaded[expert], streams, torch.tensor([level], device=device))
        streams = [
            advance(step, noisy, negative.float().lerp(positive.float(), scales[expert]))
            for advance, noisy, positive, negative in zip(
                solvers, streams, outputs[0], outputs[-1], strict=True
            )
        ]
    return streams


def first_order_solver(model: Sampler, levels: Sequence[float]) -> Solver:
    """Euler's method for a flow, and DDIM for noise prediction."""

    def advance(step: int, noisy: Tensor, prediction: Tensor) -> Tensor:
        sigmas = noisy.new_tensor(levels[step : step + 2])
        clean, noise = _unmix(model, noisy, prediction, sigmas[:1])
        return model.add_noise(clean, noise, sigmas[1:]) if len(sigmas) > 1 else clean

    return advance


def _unmix(model: Sampler, noisy: Tensor, prediction: Tensor, sigma: Tensor) -> tuple[Tensor, Tensor]:
    """Solves noisy = a * clean + b * noise and prediction = c * clean + d * noise for clean and noise."""
    one = sigma.new_ones([1] * noisy.ndim)
    a, b = model.add_noise(one, 0 * one, sigma), model.add_noise(0 * one, one, sigma)
    c, d = model.target(one, 0 * one, sigma), model.target(0 * one, one, sigma)
    determinant = a * d - b * c
    return (d * noisy - b * prediction) / determinant, (a * prediction - c * noisy) / determinant
