"""LoRAs for ComfyUI, whose models have one fused linear layer where diffusers has several."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING

from reelfeed.errors import ReelfeedError

if TYPE_CHECKING:
    from reelfeed.families.base import LoraLayers, Model

# Diffusers' list of blocks -> ComfyUI's, and each layer of its blocks with the diffusers layers it stacks.
BlockLayouts = Mapping[str, tuple[str, Mapping[str, tuple[str, ...]]]]
_PREFIX = re.compile(r"^(diffusion_model\.|transformer\.|lora_unet_)")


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
