"""Which type each part of a denoiser computes in."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from reelfeed.families.runtime.weights import is_kept_in_fp32


def compute_dtype(precision: str, device: torch.device) -> torch.dtype:
    if precision == "auto":
        # Before Ampere, bf16 is emulated, and only the attention kernel that stores every score takes it.
        is_old = device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False)
        precision = "fp32" if device.type == "cpu" else "fp16" if is_old else "bf16"
    return {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}[precision]


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    # The cache would hold a second copy of every weight until the forward pass ends.
    enabled = dtype != torch.float32
    return torch.autocast(device.type, dtype if enabled else None, enabled, cache_enabled=False)


def exempt_from_autocast(denoiser: nn.Module) -> None:
    """Under autocast, these layers go on computing in the types that they have in diffusers' pipelines.

    CUDA's autocast would make every norm write fp32, twice the bytes, though its kernel sums in fp32 anyway.
    And it would round the layers that the model keeps in fp32.
    """
    for name, module in denoiser.named_modules():
        if narrow_class := _NORMS.get(type(module)):
            module.__class__ = narrow_class
        elif is_kept_in_fp32(denoiser, name.rpartition(".")[2]) and any(module.children()):
            module.forward = functools.partial(_without_autocast, module.forward)


def _without_autocast(function: Callable[..., Tensor], x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    with torch.autocast(x.device.type, enabled=False):
        return function(x, *args, **kwargs)


def _like(x: Tensor, *weights: Tensor | None) -> list[Tensor | None]:
    return [None if weight is None else weight.to(x.dtype) for weight in weights]


class LayerNorm(nn.LayerNorm):
    def forward(self, x: Tensor) -> Tensor:
        weights = _like(x, self.weight, self.bias)
        return _without_autocast(F.layer_norm, x, self.normalized_shape, *weights, self.eps)


class GroupNorm(nn.GroupNorm):
    def forward(self, x: Tensor) -> Tensor:
        weights = _like(x, self.weight, self.bias)
        return _without_autocast(F.group_norm, x, self.num_groups, *weights, self.eps)


class RMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        return _without_autocast(F.rms_norm, x, self.normalized_shape, *_like(x, self.weight), self.eps)


_NORMS: dict[type, type[nn.Module]] = {nn.LayerNorm: LayerNorm, nn.GroupNorm: GroupNorm, nn.RMSNorm: RMSNorm}
