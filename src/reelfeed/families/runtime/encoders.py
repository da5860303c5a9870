"""Turns captions and pixels into the tensors that a denoiser trains on, and latents back into pixels."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from reelfeed.errors import SettingsError
from reelfeed.families.base import Config, Fields, Model
from reelfeed.families.runtime.components import load_components


class TextEncoder:
    """Call it with captions: each gives the fields of `spec.text_shapes`, unpadded, on the device."""

    def __init__(self, model: Model, device: torch.device | str, dtype: torch.dtype | None) -> None:
        self.device = torch.device(device)
        self.dtype = dtype or _best_dtype(self.device, "bfloat16")
        self._model = model
        self._pipeline = model.text_pipeline(
            load_components(model, model.text_components, device, self.dtype)
        )

    @torch.no_grad()
    def __call__(self, prompts: Sequence[str]) -> list[Fields]:
        return self._model.encode_texts(self._pipeline, list(prompts), self.device)


class VaeEncoder:
    """Runs a VAE's encoder as diffusers does."""

    def __init__(self, vae: Any, has_time_axis: bool = True) -> None:
        self.vae = vae
        self._has_time_axis = has_time_axis

    def __call__(self, pixels: Tensor) -> Tensor:
        """(B, T, 3, H, W) from 0 to 255 -> the posterior's mean and log-variance, (B, 2C, T, H, W)."""
        video = signed_pixels(pixels, self.vae.dtype).transpose(1, 2).contiguous()
        moments: Tensor = self.vae.encode(
            video if self._has_time_axis else video[:, :, 0]
        ).latent_dist.parameters
        return moments if self._has_time_axis else moments.unsqueeze(2)

    def shrink(self) -> bool:
        """Uses less memory from now on, for the same result. False if it cannot; tiling would change it."""
        return False


class LatentEncoder:
    """Call it with pixels: it gives the fields of `spec.latent_fields`, with a batch axis.

    Latents are normalised and float32, whatever `dtype` the VAE runs in.
    """

    def __init__(
        self,
        model: Model,
        device: torch.device | str,
        dtype: torch.dtype | None,
        posterior: str,
        total_pixels: int,
    ) -> None:
        if posterior not in ("mode", "sample"):
            raise SettingsError(f"posterior cannot be {posterior!r}. Choose from: mode, sample.")
        self.device = torch.device(device)
        self.dtype = dtype or _best_dtype(self.device, model.vae_dtype)
        self.components = load_components(model, model.latent_components, device, self.dtype)
        self._model = model
        self._keeps_std = posterior == "sample"
        self._vae_encoder = model.vae_encoder(self.components["vae"], total_pixels)
        self._shift, self._scale = normalisation(self.components["vae"].config, self.device)

    @torch.no_grad()
    def __call__(self, pixels: Tensor, source_sizes: Tensor | None = None) -> Fields:
        """`pixels` are uint8 (B, T, 3, H, W). `source_sizes`, (B, 2), default to their height and width."""
        batch_size, frames, _, height, width = pixels.shape
        self._model.spec.check_size(frames, height, width)
        if source_sizes is None:
            source_sizes = torch.tensor([[height, width]] * batch_size)
        latents, std = self.posterior(pixels)
        fields = {"latents": latents, "latent_std": std} if self._keeps_std else {"latents": latents}
        return fields | self._model.encode_conditions(self, pixels, source_sizes)

    @torch.no_grad()
    def posterior(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """The normalised mean and standard deviation, for pixels from 0 to 255 in any dtype."""
        mean, log_variance = self._vae_encoder(pixels).float().contiguous().chunk(2, dim=1)
        return (mean - self._shift) * self._scale, (log_variance.clamp(-30, 20) / 2).exp() * self._scale

    def shrink(self) -> bool:
        """After running out of memory: uses less from now on. False if it cannot."""
        return self._vae_encoder.shrink()


@torch.no_grad()
def decode(model: Model, latents: Tensor) -> Tensor:
    # float16 suits the encoders that ask for it, but decoders have larger activations.
    dtype = _best_dtype(latents.device, "float32" if model.vae_dtype == "float32" else "bfloat16")
    vae = load_components(model, ["vae"], latents.device, dtype)["vae"]
    vae.enable_slicing()
    shift, scale = normalisation(vae.config, latents.device)
    raw = (latents.float() / scale + shift).to(dtype)

    def run() -> Any:
        return (
            vae.decode(raw).sample
            if model.vae_has_time_axis
            else vae.decode(raw[:, :, 0]).sample.unsqueeze(2)
        )

    try:
        video = run()
    except torch.OutOfMemoryError:
        video = None  # the retry waits until the traceback has let go of its tensors
    if video is None:
        vae.enable_tiling()
        video = run()
    pixels: Tensor = ((video.float() + 1) * 127.5).round().clamp(0, 255).to(torch.uint8)
    return pixels.transpose(1, 2).contiguous()


def signed_pixels(pixels: Tensor, dtype: torch.dtype) -> Tensor:
    """0 to 255 -> -1 to 1, rounded once."""
    return (pixels.float() / 127.5 - 1).to(dtype)


def normalisation(vae_config: Config, device: torch.device) -> tuple[Tensor, Tensor]:
    """The denoiser sees (raw latents - shift) * scale. Each VAE's config states a part of this formula."""
    shift = torch.tensor(vae_config.get("latents_mean") or vae_config.get("shift_factor") or 0.0)
    scale = (vae_config.get("scaling_factor") or 1.0) / torch.tensor(vae_config.get("latents_std") or 1.0)
    return shift.view(-1, 1, 1, 1).to(device), scale.view(-1, 1, 1, 1).to(device)


def _best_dtype(device: torch.device, on_accelerator: str) -> torch.dtype:
    dtype: torch.dtype = torch.float32 if device.type == "cpu" else getattr(torch, on_accelerator)
    return dtype
