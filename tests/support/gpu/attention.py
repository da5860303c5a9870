"""CUDA's attention kernels on the simulated device: which one torch takes, and what each refuses.

The rules follow torch's ATen/native/transformers/cuda/sdp_utils.cpp. The CPU's flash kernel computes.
"""

import itertools
from typing import NamedTuple

import torch
from torch.nn.attention import SDPBackend

from support.gpu import simulation
from support.gpu.operators import as_one_kernel, register

aten = torch.ops.aten
_NAMES = {
    SDPBackend.CUDNN_ATTENTION: "cudnn",
    SDPBackend.FLASH_ATTENTION: "flash",
    SDPBackend.EFFICIENT_ATTENTION: "efficient",
    SDPBackend.MATH: "math",
}
_STOCK_ORDER = torch._C._get_sdp_priority_order()


class AttentionCall(NamedTuple):
    kernel: str  # cudnn, flash, efficient, varlen, or math, which is noted only in the forward pass
    direction: str  # forward or backward
    shapes: tuple  # of query, key and value: (B, heads, tokens, width), or for varlen (tokens, heads, width)


listeners = []  # lists, to which every call is added


def install():
    register("_fused_sdp_choice", _choose)
    for name, forward, backward in [
        ("_scaled_dot_product_cudnn_attention", _cudnn, _cudnn_backward),
        ("_scaled_dot_product_flash_attention", _flash, _flash_backward),
        ("_scaled_dot_product_efficient_attention", _efficient, _efficient_backward),
    ]:
        register(name, as_one_kernel(forward))
        register(f"{name}_backward", as_one_kernel(backward))
    register("_flash_attention_forward", as_one_kernel(_varlen))
    register("_flash_attention_backward", as_one_kernel(_varlen_backward))


def _choose(q, k, v, mask=None, *_, **__):
    order = torch._C._get_sdp_priority_order()
    if order == _STOCK_ORDER and simulation.current_card.capability >= (9, 0):
        order = [int(SDPBackend.CUDNN_ATTENTION), *order]
    for backend in map(SDPBackend, order):
        kernel = _NAMES.get(backend)
        if kernel and _is_enabled(kernel) and _can_run(kernel, q, k, mask):
            if kernel == "math":
                _note(kernel, "forward", q, k, v)
            return int(backend)
    raise RuntimeError("No available kernel. Aborting execution.")


def _is_enabled(kernel):
    switch = "mem_efficient" if kernel == "efficient" else kernel
    return getattr(torch.backends.cuda, f"{switch}_sdp_enabled")()


def _can_run(kernel, q, k, mask):
    if kernel == "math":
        return True
    if q.ndim != 4 or not q.shape[2] or not k.shape[2]:
        return False
    is_ampere = simulation.current_card.capability >= (8, 0)
    is_half, width = q.dtype in (torch.float16, torch.bfloat16), q.shape[3]
    if kernel == "efficient":
        return width % 8 == 0 and (is_ampere or q.dtype != torch.bfloat16) and q.dtype != torch.float64
    if kernel == "cudnn":
        takes_mask = mask is None or mask.ndim in (2, 4)
        return is_ampere and is_half and width % 8 == 0 and width <= 128 and k.shape[2] > 1 and takes_mask
    return is_ampere and is_half and width <= 256 and mask is None


def _note(kernel, direction, *qkv):
    for calls in listeners:
        calls.append(AttentionCall(kernel, direction, tuple(tuple(tensor.shape) for tensor in qkv)))


def _attend(kernel, q, k, v, bias, is_causal, scale):
    """The output, and the log-sum-exp of each query's scores, (B, heads, tokens)."""
    if not _can_run(kernel, q, k, bias) or not q.dtype == k.dtype == v.dtype:
        raise RuntimeError(f"The {kernel} kernel cannot take {q.dtype} {q.shape} with {k.dtype} {k.shape}.")
    output, log_sum = aten._scaled_dot_product_flash_attention_for_cpu(
        q, k, v, is_causal=is_causal, attn_mask=bias, scale=scale
    )
    return output, log_sum.contiguous()


def _gradients(grad, q, k, v, output, log_sum, bias, is_causal, scale):
    return aten._scaled_dot_product_flash_attention_for_cpu_backward(
        grad, q, k, v, output, log_sum.view(q.shape[:3]), 0.0, is_causal, attn_mask=bias, scale=scale
    )


def _dropout_state(like, dropout):
    """A seed and an offset, which the kernels return whether or not they use them."""
    if dropout:
        raise NotImplementedError("The simulated GPU has no dropout in attention.")
    return like.new_empty((), dtype=torch.int64), like.new_empty((), dtype=torch.int64)


# Each of the functions below has the arguments and results of the operator that it stands for.


def _cudnn(q, k, v, bias, wants_log_sum, dropout=0.0, is_causal=False, debug=False, *, scale=None):
    _note("cudnn", "forward", q, k, v)
    output, log_sum = _attend("cudnn", q, k, v, bias, is_causal, scale)
    return output, log_sum[..., None], None, None, q.shape[2], k.shape[2], *_dropout_state(q, dropout), None


def _cudnn_backward(grad, q, k, v, output, log_sum, seed, offset, bias, *rest, scale=None):
    _note("cudnn", "backward", q, k, v)
    return _gradients(grad, q, k, v, output, log_sum, bias, rest[-1], scale)


def _flash(q, k, v, dropout=0.0, is_causal=False, debug=False, *, scale=None):
    _note("flash", "forward", q, k, v)
    results = _attend("flash", q, k, v, None, is_causal, scale)
    return *results, None, None, q.shape[2], k.shape[2], *_flash_extras(q, dropout)


def _flash_extras(like, dropout):
    seed, offset = _dropout_state(like, dropout)
    return seed.new_empty(2, dtype=torch.uint64), offset.view(torch.uint64), like.new_empty(0)


def _flash_backward(grad, q, k, v, output, log_sum, *rest, scale=None):
    _note("flash", "backward", q, k, v)
    *_, is_causal, _seed, _offset = rest
    return _gradients(grad, q, k, v, output, log_sum, None, is_causal, scale)


def _efficient(q, k, v, bias, wants_log_sum, dropout=0.0, is_causal=False, *, scale=None):
    _note("efficient", "forward", q, k, v)
    return *_attend("efficient", q, k, v, bias, is_causal, scale), *_dropout_state(q, dropout)


def _efficient_backward(
    grad, q, k, v, bias, output, log_sum, seed, offset, dropout, is_wanted, is_causal=False, *, scale=None
):
    _note("efficient", "backward", q, k, v)
    return *_gradients(grad, q, k, v, output, log_sum, bias, is_causal, scale), None


def _varlen(q, k, v, q_bounds, k_bounds, longest_q, longest_k, dropout, is_causal, debug, *, scale=None, **_):
    _note("varlen", "forward", q, k, v)
    output, log_sum = q.new_zeros(q.shape), q.new_zeros(q.shape[1], len(q), dtype=torch.float32)
    for rows, columns in zip(_spans(q_bounds, longest_q), _spans(k_bounds, longest_k), strict=True):
        part, sums = _attend("flash", *_as_batches(q[rows], k[columns], v[columns]), None, is_causal, scale)
        output[rows], log_sum[:, rows] = part[0].transpose(0, 1), sums[0]
    return output, log_sum, *_flash_extras(q, dropout)


def _varlen_backward(
    grad, q, k, v, output, log_sum, q_bounds, k_bounds, longest_q, longest_k, *rest, scale=None, **_
):
    _note("varlen", "backward", q, k, v)
    _dropout, is_causal, *_ = rest
    grads = [tensor.new_zeros(tensor.shape) for tensor in (q, k, v)]
    for rows, columns in zip(_spans(q_bounds, longest_q), _spans(k_bounds, longest_k), strict=True):
        tensors = _as_batches(grad[rows], q[rows], k[columns], v[columns], output[rows])
        parts = _gradients(*tensors, log_sum[:, rows], None, is_causal, scale)
        for whole, span, part in zip(grads, (rows, columns, columns), parts, strict=True):
            whole[span] = part[0].transpose(0, 1)
    return tuple(grads)


def _spans(bounds, longest):
    if not bounds.is_cuda or bounds.dtype != torch.int32:
        raise RuntimeError("The bounds of the spans must be int32, and on the device.")
    spans = [slice(start, end) for start, end in itertools.pairwise(bounds.tolist())]
    if any(span.stop - span.start > longest for span in spans):  # CUDA would leave the rest uncomputed.
        raise RuntimeError(f"A span is longer than the {longest} tokens given as the longest.")
    return spans


def _as_batches(*tensors):
    """From (tokens, heads, width) to (1, heads, tokens, width)."""
    return [tensor.transpose(0, 1)[None] for tensor in tensors]
