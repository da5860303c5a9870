"""Adding a LoKr or a DoRA, only to layers whose change ComfyUI can be given exactly."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from reelfeed.errors import ReelfeedError, SettingsError
from reelfeed.families.runtime import dora, lokr, lora
from reelfeed.families.runtime.components import building_modules
from reelfeed.families.runtime.rows import Rename, gather_rows, trace_rows


def linear_layers(denoiser: nn.Module, blocks: Sequence[nn.Module], targets: Sequence[str]) -> dict[str, int]:
    """Those of the blocks whose names end in a target, with their numbers of rows."""
    allowed = {layer for block in blocks for layer in block.modules()}
    return {
        name: layer.out_features
        for name, layer in denoiser.named_modules()
        if layer in allowed and isinstance(layer, nn.Linear) and lora.ends_in(name, targets)
    }


def stacked_layers(layers: dict[str, int], to_comfyui: Rename) -> set[str]:
    """Those that are only a part of a layer in ComfyUI. Kronecker products cannot be stacked into one."""
    stacks = [parts for parts in trace_rows(layers, to_comfyui).values() if len(parts) > 1]
    return {name for parts in stacks for name, _ in parts if name}


def add_lokr(
    denoiser: Any,
    layers: dict[str, int],
    rank: int,
    alpha: float,
    factor: int | None,
    seed: int,
    to_comfyui: Rename,
) -> None:
    with building_modules(seed):
        lokr.add(denoiser, list(layers), rank, alpha, factor)
    lora.train_only_adapter(denoiser)
    shapes = {
        name: torch.zeros(each.shape) for name, each in denoiser.named_parameters() if each.requires_grad
    }
    try:
        lokr.renamed(lokr.to_store(denoiser, shapes), to_comfyui)
    except (ValueError, ReelfeedError) as error:
        raise SettingsError(
            f"This LoKr could not be exported: {error}. Leave that layer out of `lora_targets`, or use "
            "`method='lora'`."
        ) from error


def add_dora(
    denoiser: Any, layers: dict[str, int], rank: int, alpha: float, seed: int, to_comfyui: Rename
) -> None:
    try:
        gather_rows({name: torch.zeros(count) for name, count in layers.items()}, to_comfyui)
    except (ValueError, ReelfeedError) as error:
        raise SettingsError(
            f"This DoRA could not be exported: {error}. Name all of its parts in `lora_targets`, or none."
        ) from error
    scope = [denoiser.get_submodule(name) for name in layers]
    lora.add_lora(denoiser, scope, list(layers), rank, alpha, seed, use_dora=True)
    dora.adopt(denoiser, holds="nothing")
