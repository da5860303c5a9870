"""Encoders for video VAEs that hold a whole clip's activations at once."""

from typing import Any

import torch
from torch import Tensor

from reelfeed.families.runtime.encoders import VaeEncoder, signed_pixels

# 17 frames of 832x480 just fit. Tiles change the latents, so this and the tiles' size are fixed, and
# whether a clip is tiled depends on its shape alone.
MAX_UNTILED_PIXELS = 7_000_000
_TILE_SIDE = 256


class TiledVaeEncoder(VaeEncoder):
    """Encodes large clips in overlapping tiles, as the stock pipelines decode them."""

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
