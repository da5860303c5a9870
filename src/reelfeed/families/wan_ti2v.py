"""Wan 2.2 TI2V-5B: one denoiser that starts from text alone, or from a clean first latent frame at time 0.

Training keeps both skills: a clip's first frame is given on visits whose seed is odd. A batch may decide
instead, with the key `first_frame_given`, bool (B,). An image is never given, or nothing would be left.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING

from reelfeed.families.base import Batch, Config, Fields
from reelfeed.families.spec import ModelSpec
from reelfeed.families.wan import DENOISER_5B, TINY_DENOISER, TINY_VAE, Wan21TextToVideo, wan_configs

if TYPE_CHECKING:
    import torch
    from torch import Tensor, nn

_CHANNELS = {"in_channels": 48, "out_channels": 48}
_VAE = {
    "z_dim": 48,
    "is_residual": True,
    "patch_size": 2,
    "in_channels": 12,
    "out_channels": 12,
    "scale_factor_spatial": 16,
}


class Wan22TextImageToVideo(Wan21TextToVideo):
    family = "wan2.2-ti2v"
    default_checkpoint = "Wan-AI/Wan2.2-TI2V-5B-Diffusers"
    real_configs = wan_configs(DENOISER_5B | _CHANNELS, _VAE, shift=5.0, expand_timesteps=True)
    tiny_configs = wan_configs(TINY_DENOISER | _CHANNELS, TINY_VAE | _VAE, shift=5.0, expand_timesteps=True)

    @classmethod
    def describe(cls, configs: Mapping[str, Config]) -> ModelSpec:
        frames = (1, 25, 49, 73, 97, 121)
        return dataclasses.replace(
            super().describe(configs), fps=24, default_resolution=950, default_frames=frames
        )

    def loss_mask(self, batch: Batch) -> Tensor | None:
        import torch

        is_packed = "cu_seqlens" in batch
        if "first_frame_given" in batch:
            given = batch["first_frame_given"]
        elif "seed" in batch and ("tokens" if is_packed else "latents") in batch:
            given = batch["seed"] % 2 == 1
        else:
            return None
        if is_packed:
            from reelfeed.families.wan_packed import sample_of_tokens

            tokens: Tensor = batch["tokens"]
            given = given.to(tokens.device) & (batch["grids"][:, 0].to(tokens.device) > 1)
            is_first_frame = batch["positions"][:, 0].to(tokens.device) == 0
            is_given: Tensor = given[sample_of_tokens(batch["cu_seqlens"], tokens)] & is_first_frame
            return ~is_given[:, None]  # (N, 1)
        latents: Tensor = batch["latents"]
        mask = latents.new_ones(len(latents), 1, latents.shape[2], 1, 1, dtype=torch.bool)
        if latents.shape[2] > 1:
            mask[:, 0, 0, 0, 0] = ~given.to(latents.device)
        return mask

    def predict(self, denoiser: nn.Module, noisy: Tensor, sigma: Tensor, batch: Batch) -> Tensor:
        _, _, frames, height, width = noisy.shape
        timesteps = (1000 * sigma)[:, None].expand(-1, frames)
        if (mask := self.loss_mask(batch)) is not None:
            noisy = noisy.where(mask, batch["latents"].to(noisy.dtype))
            timesteps = timesteps * mask.flatten(1)
        tokens_per_frame = (height // self.spec.patch[1]) * (width // self.spec.patch[2])
        return self._call(denoiser, noisy, timesteps.repeat_interleave(tokens_per_frame, dim=1), batch)

    def _condition_tokens(
        self, noisy: Tensor, sigma: Tensor, segment_ids: Tensor, batch: Batch
    ) -> tuple[Tensor, Tensor, Tensor]:
        import torch

        if (mask := self.loss_mask(batch)) is None:
            return noisy, sigma, segment_ids
        # Given frames form one more segment, at time 0.
        tokens = noisy.where(mask, batch["tokens"].to(noisy.dtype))
        return tokens, torch.cat([sigma, sigma.new_zeros(1)]), segment_ids.where(mask[:, 0], len(sigma))

    def sampling_conditions(
        self, size: tuple[int, int, int], image: Tensor | None, device: torch.device
    ) -> Fields:
        import torch

        if image is None:
            return {}
        first_frame = self.latent_encoder(device)(image[None, None])["latents"]
        latents = first_frame.expand(1, *self.spec.latent_shape(*size))
        return {"latents": latents, "first_frame_given": torch.tensor([True])}
