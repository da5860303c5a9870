"""LoRAs for ComfyUI, whose models have one fused linear layer where diffusers has several."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from reelfeed.errors import ReelfeedError

if TYPE_CHECKING:
    from reelfeed.families.base import LoraLayers, Model

# Diffusers' list of blocks -> ComfyUI's, and each layer of its blocks with the diffusers layers it stacks.
BlockLayouts = Mapping[str, tuple[str, Mapping[str, tuple[str, ...]]]]


def fuse_layers(model: Model, layers: LoraLayers, layouts: BlockLayouts) -> LoraLayers:
    """The same weight changes under ComfyUI's names. A fused layer's rank is the sum of its parts' ranks."""
    import torch

    fused_parts: dict[str, list[str]] = {}
    for name in layers:
        fused_name, parts = _find_fused_layer(name, layouts)
        fused_parts[fused_name] = parts

    denoiser = model.load_denoiser(device="meta")
    fused = {}
    for fused_name, parts in fused_parts.items():
        downs = [layers[part][0] for part in parts if part in layers]
        ups = [
            layers[part][1]
            if part in layers
            else downs[0].new_zeros(denoiser.get_parameter(f"{part}.weight").shape[0], 0)
            for part in parts
        ]
        fused[f"diffusion_model.{fused_name}"] = (torch.cat(downs), torch.block_diag(*ups))
    return fused


def _find_fused_layer(name: str, layouts: BlockLayouts) -> tuple[str, list[str]]:
    """ComfyUI's name for the layer that holds this one, and the diffusers names of all that it holds."""
    blocks, _, rest = name.partition(".")
    index, _, layer = rest.partition(".")
    fused_blocks, layout = layouts.get(blocks, ("", {}))
    for fused_layer, parts in layout.items():
        if layer in parts:
            return f"{fused_blocks}.{index}.{fused_layer}", [f"{blocks}.{index}.{part}" for part in parts]
    raise ReelfeedError(
        f"The LoRA changes {name}, and only linear layers of the repeated blocks can take ComfyUI's names. "
        "Save it with diffusers' names, or train it without that layer."
    )
