"""Builds the tiny models of the Wan families."""

from typing import Any

import diffusers
import torch
import torch.nn.functional as F
import transformers
from torch import nn

from reelfeed.families.base import Model
from reelfeed.families.runtime.tiny import tiny_tokenizer
from reelfeed.families.spec import Config


def build_pipeline(family: type[Model]) -> Any:
    configs = family.tiny_configs
    tokenizer, text_width = tiny_tokenizer(), configs["transformer"]["text_dim"]
    text_config = transformers.UMT5Config(
        vocab_size=len(tokenizer), d_model=text_width, d_kv=8, d_ff=64, num_layers=1, num_heads=2
    )
    components = {
        "tokenizer": tokenizer,
        "text_encoder": transformers.UMT5EncoderModel(text_config),
        "vae": calibrated_vae(diffusers.AutoencoderKLWan(**configs["vae"])),
        "scheduler": diffusers.UniPCMultistepScheduler(
            prediction_type="flow_prediction", use_flow_sigmas=True, **configs["scheduler"]
        ),
    }
    components |= {name: _denoiser(configs["transformer"]) for name in family.denoiser_components}
    if clip := configs.get("image_encoder"):
        side = clip["image_size"]
        components["image_encoder"] = transformers.CLIPVisionModel(transformers.CLIPVisionConfig(**clip))
        components["image_processor"] = transformers.CLIPImageProcessorPil(size=side, crop_size=side)
    return getattr(diffusers, family.pipeline_class)(**components, **configs["model_index"])


def calibrated_vae(vae: Any) -> Any:
    """Makes a random VAE of Wan's design behave like a trained one, as far as training can tell.

    Latents follow the colours under them, have about unit variance once a per-channel mean and
    deviation are taken out, and come with a narrow posterior.
    """
    for conv in vae.encoder.modules():
        if isinstance(conv, nn.Conv2d | nn.Conv3d):
            # Most weight goes to the current frame's own pixel, or padding would drown the picture.
            tap: Any = (
                (-1, *(size // 2 for size in conv.kernel_size[1:])) if conv.weight.ndim == 5 else (0, 0)
            )
            conv.weight.mul_(0.15)
            nn.init.orthogonal_(own := torch.empty(conv.out_channels, conv.in_channels))
            conv.weight[:, :, *tap] += own

    channels = vae.config.z_dim
    colours = torch.rand(8, 3, 2, 4, 4) * 2 - 1
    raw = vae.encode(F.interpolate(colours, (5, 64, 64))).latent_dist.mode().transpose(0, 1).flatten(1)
    mean, std = torch.linspace(-1, 1.5, channels), torch.linspace(3, 1.2, channels)
    gain = std / raw.std(dim=1)
    weight, bias = vae.quant_conv.weight, vae.quant_conv.bias
    weight[:channels] *= gain.view(-1, 1, 1, 1, 1)
    bias[:channels] = (bias[:channels] - raw.mean(dim=1)) * gain + mean
    bias[channels:] = -6
    vae.register_to_config(latents_mean=mean.tolist(), latents_std=std.tolist())
    return vae


def _denoiser(config: Config) -> Any:
    """Random, but with open gates and an output layer that reads the patch embedding back.

    A LoRA reaches none of these, and learns quickly only if they are as in a trained model.
    """
    denoiser = diffusers.WanTransformer3DModel(**config)
    embedding = nn.init.orthogonal_(denoiser.patch_embedding.weight)[:, : config["out_channels"]]
    # The embedding takes (channel, patch cell), and the output layer gives (patch cell, channel).
    denoiser.proj_out.weight.copy_(embedding.flatten(2).permute(2, 1, 0).flatten(0, 1))
    for block in denoiser.blocks:
        block.scale_shift_table[:, [2, 5]] += 1
    return denoiser
