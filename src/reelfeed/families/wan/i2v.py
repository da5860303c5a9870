"""Wan's image-to-video families: the first frame comes in as extra channels, and in 2.1 as CLIP tokens."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, ClassVar

from reelfeed.families.base import Batch
from reelfeed.families.spec import Config, Fields, ModelSpec
from reelfeed.families.wan.t2v import (
    DENOISER_14B,
    TINY_DENOISER,
    TINY_VAE,
    VAE,
    Wan21TextToVideo,
    Wan22TextToVideo,
    wan_configs,
)

if TYPE_CHECKING:
    import torch
    from torch import Tensor, nn

    from reelfeed.families.runtime.encoders import LatentEncoder

# 16 noisy channels, 4 of mask and 16 of condition.
CONDITIONED = {"in_channels": 36}

_TINY_CLIP = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}


class Wan21ImageToVideo(Wan21TextToVideo):
    """Wan 2.1 image-to-video, which animates a first frame. The family `wan2.1-i2v`."""

    family = "wan2.1-i2v"
    default_checkpoint = "Wan-AI/Wan2.1-I2V-14B-480P-Diffusers"
    pipeline_class = "WanImageToVideoPipeline"
    latent_components: ClassVar[tuple[str, ...]] = ("vae", "image_processor", "image_encoder")
    lora_targets = (*Wan21TextToVideo.lora_targets, "add_k_proj", "add_v_proj")
    real_configs = wan_configs(
        DENOISER_14B | CONDITIONED | {"image_dim": 1280, "added_kv_proj_dim": 5120}, VAE, shift=3.0
    ) | {"image_encoder": {"image_size": 224, "patch_size": 14}}
    tiny_configs = wan_configs(
        TINY_DENOISER | CONDITIONED | {"image_dim": 16, "added_kv_proj_dim": 96}, TINY_VAE, shift=3.0
    ) | {"image_encoder": _TINY_CLIP | {"image_size": 32, "patch_size": 8}}
    needs_image = True

    @classmethod
    def recognises(cls, configs: Mapping[str, Config]) -> bool:
        # The first-and-last-frame checkpoints look the same but for this table, and need two images.
        return super().recognises(configs) and not configs["transformer"].get("pos_embed_seq_len")

    @classmethod
    def describe(cls, configs: Mapping[str, Config]) -> ModelSpec:
        conditions: dict[str, tuple[int, ...] | None] = {"condition_latents": None}
        if "image_encoder" in cls.latent_components:
            clip = configs["image_encoder"]
            num_tokens = (clip["image_size"] // clip["patch_size"]) ** 2 + 1
            conditions["image_embeds"] = (num_tokens, configs["transformer"]["image_dim"])
        return dataclasses.replace(super().describe(configs), condition_shapes=conditions)

    def encode_conditions(self, encoder: LatentEncoder, pixels: Tensor, source_sizes: Tensor) -> Fields:
        # The first frame and then mid-grey. The VAE spreads both over time, so this takes a pass of its own.
        video = pixels[:, :1].half().repeat(1, pixels.shape[1], 1, 1, 1)
        video[:, 1:] = 127.5
        fields = {"condition_latents": encoder.posterior(video)[0]}
        if clip := encoder.components.get("image_encoder"):
            images = list(pixels[:, 0].permute(0, 2, 3, 1).cpu().numpy())
            inputs = encoder.components["image_processor"](images=images, return_tensors="pt").pixel_values
            states = clip(inputs.to(encoder.device, encoder.dtype), output_hidden_states=True).hidden_states
            fields["image_embeds"] = states[-2].float()
        return fields

    def predict(self, denoiser: nn.Module, noisy: Tensor, sigma: Tensor, batch: Batch) -> Tensor:
        import torch

        mask = noisy.new_zeros(len(noisy), self.spec.time_ratio, *noisy.shape[2:])
        mask[:, :, 0] = 1
        inputs = torch.cat([noisy, mask, batch["condition_latents"].to(noisy.dtype)], dim=1)
        return super().predict(denoiser, inputs, sigma, batch)

    def _condition_tokens(
        self, noisy: Tensor, sigma: Tensor, segment_ids: Tensor, batch: Batch
    ) -> tuple[Tensor, Tensor, Tensor]:
        import torch

        # Channels vary slowest within a token, so joining tokens joins channels.
        is_first_frame = (batch["positions"][:, :1] == 0).to(noisy)
        mask = is_first_frame.expand(-1, self.spec.time_ratio * math.prod(self.spec.patch))
        return torch.cat([noisy, mask, batch["condition_latents"].to(noisy.dtype)], dim=1), sigma, segment_ids

    def sampling_conditions(
        self, size: tuple[int, int, int], image: Tensor | None, device: torch.device
    ) -> Fields:
        import torch

        assert image is not None
        pixels = image.expand(1, size[0], -1, -1, -1)
        return self.encode_conditions(self.latent_encoder(device), pixels, torch.tensor([size[1:]]))


class Wan22ImageToVideo(Wan22TextToVideo, Wan21ImageToVideo):
    """Wan 2.2 A14B image-to-video, with two denoisers. The family `wan2.2-i2v`."""

    family = "wan2.2-i2v"
    default_checkpoint = "Wan-AI/Wan2.2-I2V-A14B-Diffusers"
    latent_components = ("vae",)  # no CLIP
    lora_targets = Wan21TextToVideo.lora_targets
    real_configs = wan_configs(DENOISER_14B | CONDITIONED, VAE, shift=3.0, boundary_ratio=0.9)
    tiny_configs = wan_configs(TINY_DENOISER | CONDITIONED, TINY_VAE, shift=3.0, boundary_ratio=0.9)
    sampling_guidance = 3.5
    _low_noise_guidance = 3.5
    _sampling_shift = 5.0
