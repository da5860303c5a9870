"""Frozen linear layers that store their matrix in fp8, with a scale for each row, and compute in 16 bits."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_FP8 = torch.float8_e4m3fn
_LARGEST = torch.finfo(_FP8).max


def store_in_fp8(layer: nn.Linear) -> None:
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
