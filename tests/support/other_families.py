"""How the contract test drives the stock pipeline of each family besides Wan."""

import torch
from diffusers import FluxPipeline

from support.families import Case


def unpacked(patches, shape):
    return FluxPipeline._unpack_latents(patches, *shape[3:], vae_scale_factor=1).unsqueeze(2)


def packed(latents):
    return FluxPipeline._pack_latents(latents[:, :, 0], *latents[:, :, 0].shape)


def real_tokens(arguments, suffix=""):
    text, mask = (f"encoder_{name}{suffix}" for name in ("hidden_states", "attention_mask"))
    kept = arguments[mask].bool()
    assert kept.any()
    return arguments | {text: arguments[text][kept], mask: kept.sum(dim=1)}


def real_tokens_of_three_streams(arguments):
    # An image embedding of zeros is masked out, however many tokens it has.
    return real_tokens(real_tokens(arguments), "_2") | {"image_embeds": arguments["image_embeds"].any()}


def real_tokens_and_their_positions(arguments):
    """Of a batch of one, which we give no mask."""
    text, positions = arguments["encoder_hidden_states"], arguments["position_ids"]
    mask = arguments.pop("encoder_attention_mask")
    kept = torch.ones(text.shape[1], dtype=torch.bool) if mask is None else mask[0]
    positions = torch.cat([positions[: len(kept)][kept], positions[len(kept) :]])
    return arguments | {"encoder_hidden_states": text[:, kept], "position_ids": positions}


def embedded_guidance(scale):
    return {"call": {"guidance_scale": scale}, "batch": {"guidance": torch.tensor([scale])}}


CASES = {
    "flux-dev": Case(
        **embedded_guidance(3.5), sigma=lambda timestep: timestep, latents=unpacked, output=packed
    ),
    "sdxl": Case(output=lambda prediction: prediction[:, :, 0]),
    "qwen-image": Case(
        call={"true_cfg_scale": 1.0}, sigma=lambda timestep: timestep, latents=unpacked, output=packed
    ),
    "z-image": Case(
        call={"guidance_scale": 0.0},
        time_argument="t",
        sigma=lambda time: 1 - time,
        latents=lambda inputs, shape: torch.stack(inputs),
        output=list,
    ),
    "krea-2": Case(
        call={"guidance_scale": 0.0},
        sigma=lambda timestep: timestep,
        latents=unpacked,
        output=packed,
        comparable=real_tokens_and_their_positions,
    ),
    "hunyuan-video": Case(**embedded_guidance(6.0), comparable=real_tokens),
    "hunyuan-video-1.5": Case(
        call={}, prepare=lambda pipeline: pipeline.guider.disable(), comparable=real_tokens_of_three_streams
    ),
    "mochi-1": Case(sigma=lambda timestep: 1 - timestep / 1000, comparable=real_tokens),
}
