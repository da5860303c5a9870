"""What transformers share that run text and picture tokens through one attention, as FLUX does.

That includes their LoRAs for ComfyUI, whose models have one fused linear layer where diffusers has several.
"""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING

from reelfeed.errors import ReelfeedError
from reelfeed.families.base import Batch, Model
from reelfeed.families.spec import Config, Cost, LoraLayers

if TYPE_CHECKING:
    from torch import Tensor

# What the cost of a sample assumes where padding is not attended to.
TYPICAL_TEXT_TOKENS = 64

PICTURE_QKV = ("attn.to_q", "attn.to_k", "attn.to_v")
TEXT_QKV = ("attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj")
ATTENTION_LAYERS = (*PICTURE_QKV, "attn.to_out.0", *TEXT_QKV, "attn.to_add_out")
FEED_FORWARD_LAYERS = ("ff.net.0.proj", "ff.net.2", "ff_context.net.0.proj", "ff_context.net.2")
SINGLE_STREAM_LAYERS = ("proj_mlp", "proj_out")

# Diffusers' list of blocks -> ComfyUI's, and each layer of its blocks with the diffusers layers it stacks.
BlockLayouts = Mapping[str, tuple[str, Mapping[str, tuple[str, ...]]]]
_PREFIX = re.compile(r"^(diffusion_model\.|transformer\.|lora_unet_)")


class JointAttentionModel(Model):
    @classmethod
    def recognises(cls, configs: Mapping[str, Config]) -> bool:
        if not super().recognises(configs):
            return False
        # FLUX.1-schnell, for one, has the same pipeline as FLUX.1-dev but no guidance input.
        return bool(configs["transformer"].get("guidance_embeds")) == cls.has_embedded_guidance

    def default_shift(self, num_tokens: int) -> float:
        """What the checkpoint's flow-matching scheduler applies."""
        scheduler = (self.checkpoint.declared_configs or self.checkpoint.configs)["scheduler"]
        if not scheduler.get("use_dynamic_shifting"):
            return float(scheduler.get("shift", 1.0))
        return math.exp(log_shift(scheduler, num_tokens))


def log_shift(scheduler: Config, num_tokens: int) -> float:
    """A scheduler with dynamic shifting gives it at two sizes, and it is linear in the tokens."""
    first, last = scheduler["base_image_seq_len"], scheduler["max_image_seq_len"]
    slope = (scheduler["max_shift"] - scheduler["base_shift"]) / (last - first)
    return float(scheduler["base_shift"] + slope * (num_tokens - first))


def joint_cost(
    config: Config, text_tokens: int, text_width: int | None = None, feed_forward_weights: int = 8
) -> Cost:
    """Counts the blocks' attention, projections and feed-forward layers; all else is below 1%.

    Blocks with one stream and with two cost the same. `feed_forward_weights` is in squares of the width.
    """
    width = config["num_attention_heads"] * config["attention_head_dim"]
    text_width = text_width or width
    layers = config["num_layers"] + config.get("num_single_layers", 0)
    per_pair = 4.0 * width * layers
    per_picture_token = (8.0 + 2 * feed_forward_weights) * width**2 * layers
    per_text_token = (8.0 * width + 2 * feed_forward_weights * text_width) * text_width * layers
    return Cost(
        per_sample=text_tokens * per_text_token + text_tokens**2 * per_pair,
        per_token=per_picture_token + 2 * text_tokens * per_pair,
        per_token_squared=per_pair,
    )


def single_stream_cost(width: int, block_weights: int, num_blocks: int, num_refiners: int = 0) -> Cost:
    """For blocks whose matrices hold `block_weights` values. Text and picture each have refiners alone."""
    text_tokens, per_pair, depth = TYPICAL_TEXT_TOKENS, 4.0 * width, num_blocks + num_refiners
    return Cost(
        per_sample=depth * text_tokens * (2 * block_weights + text_tokens * per_pair),
        per_token=depth * 2 * block_weights + num_blocks * 2 * text_tokens * per_pair,
        per_token_squared=depth * per_pair,
    )


def without_padding(states: Tensor, masks: Tensor) -> list[Tensor]:
    """(B, L, ...) and (B, L) -> each text's real tokens."""
    return [text[mask] for text, mask in zip(states, masks.bool(), strict=True)]


def embedded_guidance(batch: Batch, sigma: Tensor) -> Tensor:
    """In training it is 1, where a distilled model predicts the plain flow that is its target."""
    guidance: Tensor = batch.get("guidance", sigma.new_ones(sigma.shape))
    return guidance


def fuse_layers(model: Model, layers: LoraLayers, layouts: BlockLayouts) -> LoraLayers:
    """The same weight changes under ComfyUI's names. A fused layer's rank is the sum of its parts' ranks."""
    import torch

    fused, unplaced = {}, set(layers)
    for fused_name, parts in _fused_parts(model, layouts).items():
        if downs := [layers[part][0] for part in parts if part in layers]:
            ups = [
                layers[part][1] if part in layers else downs[0].new_zeros(outputs, 0)
                for part, outputs in parts.items()
            ]
            fused[f"diffusion_model.{fused_name}"] = (torch.cat(downs), torch.block_diag(*ups))
            unplaced -= parts.keys()
    if unplaced:
        raise ReelfeedError(
            f"The LoRA changes {min(unplaced)}, and only linear layers of the repeated blocks can take "
            "ComfyUI's names. Save it with diffusers' names, or train it without that layer."
        )
    return fused


def split_layers(model: Model, fused: LoraLayers, layouts: BlockLayouts) -> LoraLayers | None:
    """The way back, also from kohya's spelling of those names. None if a name is not one of them."""
    known = {name.replace(".", "_"): parts for name, parts in _fused_parts(model, layouts).items()}
    layers = {}
    for name, (down, up) in fused.items():
        parts = known.get(_PREFIX.sub("", name).replace(".", "_"))
        if parts is None:
            return None
        for part, rows in zip(parts, up.split(list(parts.values())), strict=True):
            layers[part] = (down, rows)
    return layers


def _fused_parts(model: Model, layouts: BlockLayouts) -> dict[str, dict[str, int]]:
    """For each of ComfyUI's layers, the diffusers layers that it stacks and their numbers of outputs."""
    weights = model.load_denoiser(device="meta").named_parameters()
    outputs = {name.removesuffix(".weight"): len(weight) for name, weight in weights}
    fused_parts = {}
    for blocks, (fused_blocks, layout) in layouts.items():
        fused_by_first_part = {parts[0]: fused_layer for fused_layer, parts in layout.items()}
        for name in outputs:
            index, _, layer = name.removeprefix(f"{blocks}.").partition(".")
            if name.startswith(blocks) and (fused_layer := fused_by_first_part.get(layer)):
                parts = [f"{blocks}.{index}.{part}" for part in layout[fused_layer]]
                fused_parts[f"{fused_blocks}.{index}.{fused_layer}"] = {part: outputs[part] for part in parts}
    return fused_parts
