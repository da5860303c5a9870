"""Builds the tiny LTX-2."""

from collections.abc import Mapping
from typing import Any

import diffusers
import torch
import torch.nn.functional as F
import transformers
from diffusers.pipelines import ltx2
from torch import nn

from reelfeed.families.ltx2.audio import log_mel
from reelfeed.families.runtime.tiny import tiny_tokenizer
from reelfeed.families.runtime.tiny_parts import language_model_config
from reelfeed.families.spec import Config


def build_pipeline(configs: Mapping[str, Config]) -> Any:
    connectors, vocoder = configs["connectors"], dict(configs["vocoder"])
    gemma = language_model_config(connectors["caption_channels"]) | {
        "num_hidden_layers": connectors["text_proj_in_factor"] - 1,
        "head_dim": 8,
        "query_pre_attn_scalar": 8,
    }
    return diffusers.LTX2Pipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(**configs["scheduler"]),
        vae=_video_vae(configs["vae"]),
        audio_vae=_audio_vae(configs["audio_vae"]),
        text_encoder=transformers.Gemma3ForCausalLM(transformers.Gemma3TextConfig(**gemma)),
        tokenizer=tiny_tokenizer(),
        connectors=diffusers.LTX2TextConnectors(**connectors),
        transformer=_denoiser(configs["transformer"]),
        vocoder=getattr(ltx2, vocoder.pop("_class_name"))(**vocoder),
    )


def _video_vae(config: Config) -> Any:
    """Its latents follow the colours under them, have about unit variance, and a narrow posterior."""
    vae = diffusers.AutoencoderKLLTX2Video(**config)
    for name, conv in vae.encoder.named_modules():
        if isinstance(conv, nn.Conv3d) and "_block" in name:  # The paths around these then carry the picture.
            conv.weight.mul_(0.1)
    last = vae.encoder.conv_out.conv
    last.weight[:, :, :-1] *= 0.1  # Most weight goes to the current frame.
    last.weight[-1], last.bias[-1] = 0, -12
    colours = F.interpolate(torch.rand(16, 3, 2, 2, 2) * 2 - 1, (9, 64, 64))
    raw = vae.encode(colours).latent_dist.mode().transpose(0, 1).flatten(1)
    vae.latents_std, vae.latents_mean = torch.std_mean(raw, dim=1)
    return vae


def _audio_vae(config: Config) -> Any:
    """Its latents have about unit variance over silence and noise of any loudness."""
    vae = diffusers.AutoencoderKLLTX2Audio(**config)
    loudness = torch.tensor([0, 0, 1e-3, 1e-2, 0.1, 1]).view(-1, 1, 1)
    sizes = vae.config.sample_rate, vae.config.mel_hop_length, vae.config.mel_bins
    raw = vae.encode(log_mel(loudness * torch.randn(6, 2, 8000), *sizes)).latent_dist.mode()
    vae.latents_std, vae.latents_mean = torch.std_mean(raw.transpose(1, 2).flatten(2), dim=(0, 1))
    return vae


def _denoiser(config: Config) -> Any:
    """Random, but with open gates and output layers that read the inputs back, as a LoRA needs them."""
    denoiser = diffusers.LTX2VideoTransformer3DModel(**config)
    for first, last in (
        (denoiser.proj_in, denoiser.proj_out),
        (denoiser.audio_proj_in, denoiser.audio_proj_out),
    ):
        last.weight.copy_(nn.init.orthogonal_(first.weight).T)
    for block in denoiser.transformer_blocks:
        block.scale_shift_table[2::3] += 1
        block.audio_scale_shift_table[2::3] += 1
        for table in (
            block.video_a2v_cross_attn_scale_shift_table,
            block.audio_a2v_cross_attn_scale_shift_table,
        ):
            table.mul_(0.1)[4] += 1
    return denoiser
