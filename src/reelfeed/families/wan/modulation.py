"""Scaling and shifting the tokens of a pack by one row for each segment.

Giving each token a copy of its row would write a float32 tensor larger than the tokens, and sum its gradient
with atomic adds. Here a row is broadcast over each run of its tokens, and a matrix product sums the gradient.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from reelfeed.families.runtime.host import upload

# Each run launches a kernel. Beyond this many, the launches cost more than copying the rows does.
_MOST_RUNS = 64


class Runs(NamedTuple):
    """The stretches of neighbouring tokens that share a segment."""

    ids: list[int]
    lengths: list[int]


class Segments(NamedTuple):
    ids: Tensor  # int64 (N,), on the device: each token's row
    runs: Runs | None

    @classmethod
    def of(cls, ids: NDArray[np.int64], device: torch.device) -> "Segments":
        starts = np.flatnonzero(np.diff(ids, prepend=-1))
        runs = Runs(ids[starts].tolist(), np.diff(starts, append=len(ids)).tolist())
        return cls(upload(torch.from_numpy(ids), device), runs if len(starts) <= _MOST_RUNS else None)


def modulate(x: Tensor, scale: Tensor, shift: Tensor, segments: Segments, dtype: torch.dtype) -> Tensor:
    """x * scale + shift in float32, rounded to `dtype`. x is (N, width), and the others (S, width)."""
    return _apply(x, scale, shift, None, segments, dtype)


def add_gated(residual: Tensor, x: Tensor, gate: Tensor, segments: Segments) -> Tensor:
    """residual + x * gate in float32, rounded to the residual's dtype. The gate is (S, width)."""
    return _apply(x, gate, None, residual, segments, residual.dtype)


def _apply(
    x: Tensor,
    scale: Tensor,
    shift: Tensor | None,
    residual: Tensor | None,
    segments: Segments,
    dtype: torch.dtype,
) -> Tensor:
    # One graph serves all packs, so it cannot loop over runs. Its fused kernels read the rows in place.
    runs = None if torch.compiler.is_compiling() else segments.runs
    function: Any = _MultiplyAdd
    output: Tensor = function.apply(x, scale, shift, residual, segments.ids, runs, dtype)
    return output


class _MultiplyAdd(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        scale: Tensor,
        shift: Tensor | None,
        residual: Tensor | None,
        ids: Tensor,
        runs: Runs | None,
        dtype: torch.dtype,
    ) -> Tensor:
        ctx.save_for_backward(x if scale.requires_grad else None, scale, ids)
        ctx.runs, ctx.x_dtype = runs, x.dtype
        return _multiply_add(x, scale, shift, residual, ids, runs, dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, scale, ids = ctx.saved_tensors
        wants_x, wants_scale, wants_shift, wants_residual = ctx.needs_input_grad[:4]
        grad_x = grad_scale = grad_shift = None
        if wants_scale or wants_shift:
            members = (ids == torch.arange(len(scale), device=ids.device)[:, None]).float()  # (S, N)
            with torch.autocast(grad.device.type, enabled=False):
                wide = grad.float()
                grad_scale = members @ (wide * x) if wants_scale else None
                grad_shift = members @ wide if wants_shift else None
                del wide
        if wants_x:
            grad_x = _multiply_add(grad, scale, None, None, ids, ctx.runs, ctx.x_dtype)
        return grad_x, grad_scale, grad_shift, grad if wants_residual else None, None, None, None


def _multiply_add(
    x: Tensor,
    scale: Tensor,
    shift: Tensor | None,
    residual: Tensor | None,
    ids: Tensor,
    runs: Runs | None,
    dtype: torch.dtype,
) -> Tensor:
    if runs is None:
        product, addend = x * scale[ids], residual if shift is None else shift[ids]
        return (product if addend is None else product + addend).to(dtype)
    output, start = torch.empty_like(x, dtype=dtype), 0
    for row, length in zip(*runs, strict=True):
        run = slice(start, start := start + length)
        if shift is not None:
            torch.addcmul(shift[row], x[run], scale[row], out=output[run])
        elif residual is not None:
            torch.addcmul(residual[run], x[run], scale[row], out=output[run])
        else:
            torch.mul(x[run], scale[row], out=output[run])
    return output
