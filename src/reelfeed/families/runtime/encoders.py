"""Turns captions and pixels into the tensors that a denoiser trains on, and latents back into pixels."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from reelfeed.families.runtime.checkpoints import Checkpoint
from reelfeed.families.runtime.components import load_components
from reelfeed.families.spec import Config, Fields, ModelSpec

# 17 frames of 832x480 just fit. Tiles change the latents, so this and the tiles' size are fixed, and
# whether a clip is tiled depends on its shape alone.
MAX_UNTILED_PIXELS = 7_000_000
_TILE_SIDE = 256


@dataclasses.dataclass(eq=False, repr=False)
class TextEncoder:
    """Call it with captions: each gives the fields of `spec.text_shapes`, unpadded, on the device."""

    device: torch.device
    dtype: torch.dtype
    _encode: Callable[..., list[Fields]]

    @torch.no_grad()
    def __call__(self, prompts: Sequence[str], sources: Sequence[Tensor] = ()) -> list[Fields]:
        """`sources`, uint8 (3, H, W), go with every prompt, in a family whose text encoder sees them."""
        return self._encode(list(prompts), self.device, **({"sources": sources} if sources else {}))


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


class FoldingVaeEncoder(VaeEncoder):
    """For images. Each 2x2 cells of the VAE's latents become one, with four times the channels."""

    def __call__(self, pixels: Tensor) -> Tensor:
        return torch.nn.functional.pixel_unshuffle(super().__call__(pixels)[:, :, 0], 2).unsqueeze(2)


@dataclasses.dataclass(eq=False, repr=False)
class LatentEncoder:
    """Call it with pixels: it gives the fields of `spec.latent_fields`, with a batch axis.

    Latents are normalised and float32, whatever `dtype` the VAE runs in.
    """

    device: torch.device
    dtype: torch.dtype
    components: dict[str, Any]
    _spec: ModelSpec
    _vae_encoder: VaeEncoder
    _normalisation: tuple[Tensor, Tensor]
    _encode_conditions: Callable[["LatentEncoder", Tensor, Tensor], Fields]
    _keeps_std: bool

    def __post_init__(self) -> None:
        self._shift, self._scale = _by_channel(self._normalisation)

    @torch.no_grad()
    def __call__(self, pixels: Tensor, source_sizes: Tensor | None = None) -> Fields:
        """`pixels` are uint8 (B, T, 3, H, W). `source_sizes`, (B, 2), default to their height and width."""
        batch_size, frames, _, height, width = pixels.shape
        self._spec.check_size(frames, height, width)
        if source_sizes is None:
            source_sizes = torch.tensor([[height, width]] * batch_size)
        latents, std = self.posterior(pixels)
        fields = {"latents": latents, "latent_std": std} if self._keeps_std else {"latents": latents}
        return fields | self._encode_conditions(self, pixels, source_sizes)

    @torch.no_grad()
    def posterior(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """The normalised mean and standard deviation, for pixels from 0 to 255 in any dtype."""
        mean, log_variance = self._vae_encoder(pixels).float().contiguous().chunk(2, dim=1)
        return (mean - self._shift) * self._scale, (log_variance.clamp(-30, 20) / 2).exp() * self._scale

    def shrink(self) -> bool:
        """After running out of memory: uses less from now on. False if it cannot."""
        return self._vae_encoder.shrink()


@torch.no_grad()
def decode(
    checkpoint: Checkpoint,
    latents: Tensor,
    encoder_dtype: str,
    normalisation_of: Callable[[Any], tuple[Tensor, Tensor]],
    decode_raw: Callable[[Any, Tensor], Tensor],
) -> Tensor:
    # float16 suits the encoders that ask for it, but decoders have larger activations.
    dtype = best_dtype(latents.device, "float32" if encoder_dtype == "float32" else "bfloat16")
    vae = load_components(checkpoint, ["vae"], latents.device, dtype)["vae"]
    vae.enable_slicing()
    shift, scale = _by_channel(normalisation_of(vae))
    raw = (latents.float() / scale + shift).to(dtype)
    try:
        video = decode_raw(vae, raw)
    except torch.OutOfMemoryError:
        video = None  # the retry waits until the traceback has let go of its tensors
    if video is None:
        vae.enable_tiling()
        video = decode_raw(vae, raw)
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


def _by_channel(values: Sequence[Tensor]) -> list[Tensor]:
    return [each.float().view(-1, 1, 1, 1) for each in values]


def best_dtype(device: torch.device, on_accelerator: str) -> torch.dtype:
    dtype: torch.dtype = torch.float32 if device.type == "cpu" else getattr(torch, on_accelerator)
    return dtype


class TiledVaeEncoder(VaeEncoder):
    """For a VAE that holds a whole clip's activations: encodes large clips in overlapping tiles."""

    def __init__(self, vae: Any, window_frames: int | None = None) -> None:
        """`window_frames` is the most that the VAE takes at once, if it splits clips in time itself."""
        super().__init__(vae)
        vae.enable_tiling(tile_sample_min_height=_TILE_SIDE, tile_sample_min_width=_TILE_SIDE)
        self._window_frames = window_frames

    def __call__(self, pixels: Tensor) -> Tensor:
        _, frames, _, height, width = pixels.shape
        self.vae.use_tiling = min(frames, self._window_frames or frames) * height * width > MAX_UNTILED_PIXELS
        return self._encode(pixels)

    def _encode(self, pixels: Tensor) -> Tensor:
        return super().__call__(pixels)


class MochiVaeEncoder(TiledVaeEncoder):
    """Keeps pixels in float32 until their Fourier features are taken.

    Those multiply a pixel by up to 804, so rounding it to bfloat16 first would turn them by over a radian.
    """

    def __init__(self, vae: Any) -> None:
        super().__init__(vae)
        dtype = vae.dtype
        vae.encoder.fourier_features.register_forward_hook(lambda _, __, features: features.to(dtype))

    def _encode(self, pixels: Tensor) -> Tensor:
        video = signed_pixels(pixels, torch.float32).transpose(1, 2).contiguous()
        moments: Tensor = self.vae.encode(video).latent_dist.parameters
        return moments
