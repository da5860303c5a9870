"""What transformers share that run text and picture tokens through one attention, as FLUX does."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING

from reelfeed.families.base import Batch, Config, Model
from reelfeed.families.spec import Cost

if TYPE_CHECKING:
    from torch import Tensor

# What the cost of a sample assumes where padding is not attended to.
TYPICAL_TEXT_TOKENS = 64

PICTURE_QKV = ("attn.to_q", "attn.to_k", "attn.to_v")
TEXT_QKV = ("attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj")
ATTENTION_LAYERS = (*PICTURE_QKV, "attn.to_out.0", *TEXT_QKV, "attn.to_add_out")
FEED_FORWARD_LAYERS = ("ff.net.0.proj", "ff.net.2", "ff_context.net.0.proj", "ff_context.net.2")
SINGLE_STREAM_LAYERS = ("proj_mlp", "proj_out")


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
        first, last = scheduler["base_image_seq_len"], scheduler["max_image_seq_len"]
        slope = (scheduler["max_shift"] - scheduler["base_shift"]) / (last - first)
        return math.exp(scheduler["base_shift"] + slope * (num_tokens - first))


def joint_cost(config: Config, text_tokens: int, text_width: int | None = None) -> Cost:
    """Counts the blocks' attention, projections and feed-forward layers; all else is below 1%.

    Blocks with one stream and with two cost the same, and so do gated and plain feed-forward layers.
    """
    width = config["num_attention_heads"] * config["attention_head_dim"]
    text_width = text_width or width
    layers = config["num_layers"] + config.get("num_single_layers", 0)
    per_pair = 4.0 * width * layers
    per_picture_token = 24.0 * width**2 * layers
    per_text_token = (8.0 * width + 16.0 * text_width) * text_width * layers
    return Cost(
        per_sample=text_tokens * per_text_token + text_tokens**2 * per_pair,
        per_token=per_picture_token + 2 * text_tokens * per_pair,
        per_token_squared=per_pair,
    )


def without_padding(states: Tensor, masks: Tensor) -> list[Tensor]:
    """(B, L, D) and (B, L) -> each text's real tokens."""
    return [text[mask] for text, mask in zip(states, masks.bool(), strict=True)]


def embedded_guidance(batch: Batch, sigma: Tensor) -> Tensor:
    """In training it is 1, where a distilled model predicts the plain flow that is its target."""
    guidance: Tensor = batch.get("guidance", sigma.new_ones(sigma.shape))
    return guidance
