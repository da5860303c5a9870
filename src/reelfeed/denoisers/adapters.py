"""Which expert a LoRA is for, and how strongly it acts."""

from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn

from reelfeed.families import Model

EXPERT_KEY = "reelfeed.expert"  # In a LoRA's metadata, it holds the `expert_label`.


def expert_label(model: Model, expert: str) -> str:
    """As users know it, by its noise: high or low. Empty for a model with one denoiser."""
    if len(model.experts) == 1:
        return ""
    return "high" if expert == next(iter(model.experts)) else "low"


def scale_lora(denoiser: nn.Module, strength: float) -> None:
    """Multiplies the change that the LoRA makes to each weight, as ComfyUI's strength does."""

    def blend(layer: Any, inputs: tuple[torch.Tensor, ...], output: torch.Tensor) -> torch.Tensor:
        return torch.lerp(layer.base_layer(*inputs).to(output), output, strength)

    for layer in denoiser.modules() if strength != 1 else ():
        if getattr(layer, "lora_magnitude_vector", None):  # A DoRA's change is not linear in its scaling.
            layer.register_forward_hook(blend)
        elif isinstance(layer, BaseTunerLayer):
            layer.scaling = {name: scale * strength for name, scale in layer.scaling.items()}
