"""Which type each part of a denoiser is stored in, and computes in."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from reelfeed.families.runtime.weights import is_kept_in_fp32

_FP8 = torch.float8_e4m3fn
_LARGEST = torch.finfo(_FP8).max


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


def store_in_fp8(layer: nn.Linear) -> None:
    """Keeps a frozen layer's matrix in fp8, with a scale for each row. It still computes in 16 bits."""
    weight = layer.weight.detach()
    scale = weight.abs().amax(dim=1, keepdim=True) / _LARGEST  # (outputs, 1)
    scale = scale.where(scale > 0, 1)
    codes = weight.to(torch.float32, copy=True).div_(scale).clamp_(-_LARGEST, _LARGEST)
    del layer.weight  # As plain attributes, the two are passed over by `to`, DDP and the state dict.
    vars(layer).update(weight=codes.to(_FP8), weight_scale=scale)
    layer.__class__ = Fp8Linear


class Fp8Linear(nn.Linear):
    weight_scale: Tensor

    def forward(self, x: Tensor) -> Tensor:
        return _multiply(x, self.weight, self.weight_scale, self.bias)


class _Product(torch.autograd.Function):
    """Widens the matrix again for the backward pass. Autograd would keep the wide one until then."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, codes: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(codes, scale)
        return F.linear(x, _widen(codes, scale), bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return gradient @ _widen(*ctx.saved_tensors), None, None, None


_multiply: Callable[..., Tensor] = _Product.apply


def _widen(codes: Tensor, scale: Tensor) -> Tensor:
    return codes.to(scale.dtype).mul_(scale)
