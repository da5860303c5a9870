"""Wan 2.2 TI2V-5B: one denoiser that starts from text alone, or from a clean first latent frame at time 0."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING

from reelfeed.families.base import Batch
from reelfeed.families.first_frame import first_frame_conditions, first_frames_given, frames_to_predict
from reelfeed.families.runtime.host import upload
from reelfeed.families.spec import Config, Fields, ModelSpec
from reelfeed.families.wan.t2v import DENOISER_5B, TINY_DENOISER, TINY_VAE, Wan21TextToVideo, wan_configs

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
    """Wan 2.2 TI2V-5B, which starts from text alone or from a first frame. The family `wan2.2-ti2v`."""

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
        if (given := first_frames_given(batch)) is None:
            return None
        if "cu_seqlens" in batch:
            return upload(~_given_tokens(given, batch)[:, None], batch["tokens"].device)  # (N, 1)
        return frames_to_predict(given, batch["latents"])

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

        if (given := first_frames_given(batch)) is None:
            return noisy, sigma, segment_ids
        # Given frames form one more segment, at time 0.
        is_given = _given_tokens(given, batch)
        tokens = batch["tokens"].to(noisy.dtype).where(upload(is_given[:, None], noisy.device), noisy)
        return tokens, torch.cat([sigma, sigma.new_zeros(1)]), segment_ids.masked_fill(is_given, len(sigma))

    def sampling_conditions(
        self, size: tuple[int, int, int], image: Tensor | None, device: torch.device
    ) -> Fields:
        return first_frame_conditions(self, size, image, device)


def _given_tokens(given: Tensor, batch: Batch) -> Tensor:
    """Bool (N,), on the CPU: the tokens of a pack that lie in a given first frame."""
    import torch

    is_given, start = torch.zeros(len(batch["tokens"]), dtype=torch.bool), 0
    for (frames, height, width), has_frame in zip(batch["grids"].tolist(), given.tolist(), strict=True):
        is_given[start : start + height * width] = has_frame and frames > 1
        start += frames * height * width
    return is_given
