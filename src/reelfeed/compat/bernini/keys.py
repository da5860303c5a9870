"""The same tensors under the names, and in the shapes, that Bernini's own code reads."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from reelfeed.editing.planner import planner_attention_mask
from reelfeed.families.wan.rotary import rotary_phases

_TIMESTEPS = 1000
_PLANNER_NAMES = {
    "input_ids": "planner_ids",
    "labels": "planner_labels",
    "position_ids": "planner_positions",
    "visual_embeds": "planner_features",
    "visual_input_token_mask": "planner_is_source",
    "visual_output_token_mask": "planner_is_target",
}


def bernini_keys(
    built: Mapping[str, Tensor], *, patch: tuple[int, int, int] = (1, 2, 2), head_dim: int = 128
) -> dict[str, Tensor]:
    """Converts what `build_sequence` returned, alone or joined by `|` with the planner stream.

    `input_vae_rope` is the sequence's `rotary` if it has one, or else complex128 (N, 1, head_dim / 2).
    """
    lengths = built["segment_grids"].prod(1)
    shared = {
        "input_vae_shape": built["segment_grids"] * torch.tensor(patch),
        "vae_latents_mask": built["is_target"],
        "vae_seqlen": lengths.sum(0, keepdim=True),
        "target_lens": lengths[built["segment_is_target"]],
    }
    if len(lengths):
        shared["input_vae_rope"] = built["rotary"] if "rotary" in built else _rope(built, head_dim)

    keys: dict[str, Tensor] = {}
    for suffix in ("", "_low") if "sigma_low" in built else ("",):
        copy = {**shared, "timesteps": built[f"sigma{suffix}"] * _TIMESTEPS}
        for name, ours in (("input_vae_latents", "noisy_tokens"), ("target_velocity", "velocity")):
            if len(tokens := built[ours + suffix]):
                copy[name] = tokens.view(len(tokens), -1, *patch)
        keys |= {name + suffix: value for name, value in copy.items()}
    if "planner_ids" in built:
        keys |= _planner_keys(built)
    return keys | {"num_tokens": keys["vae_seqlen"] + keys.get("mllm_seqlen", 0)}


def _rope(sequence: Mapping[str, Tensor], head_dim: int) -> Tensor:
    phases = rotary_phases(sequence["positions"], sequence["source_ids"], head_dim)[:, None]
    return torch.complex(phases.cos(), phases.sin())


def _planner_keys(stream: Mapping[str, Tensor]) -> dict[str, Tensor]:
    ids = stream["planner_ids"]
    return {
        **{name: stream[ours] for name, ours in _PLANNER_NAMES.items()},
        "attention_mask": torch.ones_like(ids),
        "attention_mask_4d": torch.where(planner_attention_mask(stream), 0.0, -math.inf)[None],
        "tgt_vit_mask": stream["planner_is_masked"][stream["planner_is_target"]].float(),
        "mllm_seqlen": torch.tensor([len(ids)]),
    }
