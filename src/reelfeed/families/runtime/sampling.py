"""One sampler for every family, built on `add_noise`, `target` and `predict` alone.

It is Euler's method for flow models and DDIM for noise prediction.
"""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from reelfeed.errors import SettingsError
from reelfeed.families.base import Fields, Model, Predict


@torch.no_grad()
def sample(
    model: Model,
    predict: Predict,
    denoisers: Mapping[str, nn.Module],
    text: Fields,
    negative_text: Fields,
    size: tuple[int, int, int],
    device: torch.device | str,
    dtype: torch.dtype | None,
    image: Tensor | None,
    steps: int,
    guidance: float,
    seed: int,
) -> Tensor:
    spec, device, dtype = model.spec, torch.device(device), dtype or torch.float32
    spec.check_size(*size)
    if steps < 1:
        raise SettingsError(f"Sampling takes at least 1 step, not {steps}.")
    if image is None and model.needs_image:
        raise SettingsError(f"{model.family} animates an image. Give one as the first frame.")
    if image is not None and (image.shape != (3, *size[1:]) or image.dtype != torch.uint8):
        raise SettingsError(
            f"The image must be uint8 of shape {(3, *size[1:])}, not {image.dtype} of {tuple(image.shape)}."
        )

    conditions = model.sampling_conditions(size, image if image is None else image.to(device), device)
    if model.has_embedded_guidance:
        conditions["guidance"] = torch.tensor([float(guidance)])
    texts = [text] if model.has_embedded_guidance or guidance == 1 else [text, negative_text]
    batches = [
        {name: value.to(device) for name, value in (spec.pad_texts([item]) | conditions).items()}
        for item in texts
    ]

    generator = torch.Generator().manual_seed(seed)
    clean = noise = torch.randn(1, *spec.latent_shape(*size), generator=generator).to(device)
    loaded = dict(denoisers)
    for step, level in enumerate(model.sampling_sigmas(steps, spec.num_tokens(*size))):
        expert = next(name for name, (lowest, _) in model.experts.items() if level >= lowest)
        if expert not in loaded:
            loaded = dict(denoisers)  # frees an expert that was loaded for earlier steps
            loaded[expert] = model.load_denoiser(expert, device=device, dtype=dtype)
        sigma = torch.tensor([level], device=device)
        noisy = model.add_noise(clean, noise, sigma) if step else noise
        outputs = [predict(loaded[expert], noisy.to(dtype), sigma, batch).float() for batch in batches]
        prediction = outputs[-1].lerp(outputs[0], guidance)
        clean, noise = _unmix(model, noisy, prediction, sigma)

    mask = model.loss_mask({"latents": clean, **batches[0]})
    return clean if mask is None else torch.where(mask, clean, batches[0]["latents"])


def _unmix(model: Model, noisy: Tensor, prediction: Tensor, sigma: Tensor) -> tuple[Tensor, Tensor]:
    """Solves noisy = a * clean + b * noise and prediction = c * clean + d * noise for clean and noise."""
    one = sigma.new_ones(1, 1, 1, 1, 1)
    a, b = model.add_noise(one, 0 * one, sigma), model.add_noise(0 * one, one, sigma)
    c, d = model.target(one, 0 * one, sigma), model.target(0 * one, one, sigma)
    determinant = a * d - b * c
    return (d * noisy - b * prediction) / determinant, (a * prediction - c * noisy) / determinant
