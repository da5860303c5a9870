"""Attention over a packed sequence, within each of its spans.

The default is one call of PyTorch's attention per span, which wastes nothing and gets the best kernel. Under
`torch.compile` that loop hides in a custom operator, so that one graph serves any number of spans of any
lengths. `varlen_attn`, one call of the flash kernel for all spans, runs on CUDA when flash is allowed and
cuDNN is not (`torch.nn.attention.sdpa_kernel`), or under compilation when flash is PyTorch's own choice.
"""

import contextlib
import itertools
import math
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.varlen import varlen_attn
from torch.utils.flop_counter import flop_registry, register_flop_formula

from reelfeed.families.runtime.sdpa import ALL_BUT_CUDNN, first_choice

aten = torch.ops.aten

_LONGEST_FILLER_TOKENS = 511

# "fused": the custom operator has a kernel. "flash": CUDA's flash is PyTorch's choice. "varlen": the user's.
Kernel = Literal["fused", "flash", "varlen", "other"]


class Spans(NamedTuple):
    """Where each span starts, and the last ends: int32 (B + 1,)."""

    on_cpu: Tensor
    on_device: Tensor
    longest: int  # tokens, and at least 2: compiled code would need another graph for 1

    @classmethod
    def of(cls, bounds: Tensor, device: torch.device) -> "Spans":
        bounds = bounds.to("cpu", torch.int32)
        return cls(bounds, bounds.to(device, non_blocking=True, copy=True), max(2, *bounds.diff().tolist()))


def choose_kernel(head_dim: int, dtype: torch.dtype, device: torch.device) -> Kernel:
    """Asks PyTorch which kernel it would take. It is called outside compiled code."""
    backend = first_choice(dtype, device, head_dim)
    if backend == SDPBackend.FLASH_ATTENTION and device.type == "cuda":
        return "flash" if torch.backends.cuda.cudnn_sdp_enabled() else "varlen"
    return "fused" if backend in (SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION) else "other"


def attend(query: Tensor, key: Tensor, value: Tensor, queries: Spans, keys: Spans, kernel: Kernel) -> Tensor:
    """All are (tokens, heads, head width). Span i of the queries sees span i of the keys."""
    is_compiling = torch.compiler.is_compiling()
    output: Any
    if kernel == "varlen" or (kernel == "flash" and is_compiling):
        bounds = (queries.on_device, keys.on_device)
        output = varlen_attn(query, key, value, *bounds, queries.longest, keys.longest)
    elif kernel == "fused" and is_compiling:
        output = _forward(query, key, value, queries.on_cpu, keys.on_cpu)[0]
    else:
        output = _each_span(query, key, value, queries.on_cpu, keys.on_cpu, kernel)
    attended: Tensor = output
    return attended


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _each_span(
    query: Tensor, key: Tensor, value: Tensor, query_bounds: Tensor, key_bounds: Tensor, kernel: Kernel
) -> Tensor:
    outputs = []
    spans = zip(_split(query_bounds, query), _split(key_bounds, key, value), strict=True)
    for ((q,), (k, v)), skips_cudnn in zip(spans, _skips_cudnn(query_bounds, query), strict=True):
        with sdpa_kernel(ALL_BUT_CUDNN) if skips_cudnn and kernel == "fused" else contextlib.nullcontext():
            outputs.append(F.scaled_dot_product_attention(q, k, v))
    return _join(outputs)


def _skips_cudnn(bounds: Tensor, query: Tensor) -> list[bool]:
    """For each span. cuDNN refuses a single token, and builds a plan for every new length.

    Samples have the few lengths of their buckets, but the filler that ends a padded pack has any.
    """
    lengths = bounds.diff().tolist()
    skips = [length == 1 for length in lengths]
    skips[-1] |= len(lengths) > 1 and lengths[-1] <= _LONGEST_FILLER_TOKENS
    return [skip and query.is_cuda for skip in skips]


def _split(bounds: Tensor, *tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Each span of (tokens, heads, ...) tensors, as views of shape (1, heads, tokens, ...)."""
    lengths = [end - start for start, end in itertools.pairwise(bounds.tolist())]
    parts = [[part[None].transpose(1, 2) for part in tensor.split(lengths)] for tensor in tensors]
    return zip(*parts, strict=True)


def _join(parts: list[Tensor]) -> Tensor:
    return torch.cat([part.transpose(1, 2) for part in parts], dim=1).squeeze(0).contiguous()


@torch.library.custom_op("reelfeed::segment_attention", mutates_args=())
def _forward(
    query: Tensor, key: Tensor, value: Tensor, query_bounds: Tensor, key_bounds: Tensor
) -> tuple[Tensor, Tensor]:
    """The output, and the log-sum-exp of each query's scores, float32 (tokens, heads)."""
    outputs, sums = [], []
    spans = zip(_split(query_bounds, query), _split(key_bounds, key, value), strict=True)
    for ((q,), (k, v)), skips_cudnn in zip(spans, _skips_cudnn(query_bounds, query), strict=True):
        output, log_sum = (_plain_forward if skips_cudnn else fused_forward)(q, k, v)
        outputs.append(output)
        sums.append(log_sum)
    return _join(outputs), _join(sums)


@torch.library.custom_op("reelfeed::segment_attention_backward", mutates_args=())
def _backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_bounds: Tensor,
    key_bounds: Tensor,
    output: Tensor,
    log_sums: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    queries = _split(query_bounds, grad.contiguous(), query, output, log_sums)
    spans = zip(queries, _split(key_bounds, key, value), _skips_cudnn(query_bounds, query), strict=True)
    grads = [
        (_plain_backward if skips_cudnn else fused_backward)(g, q, k, v, out, log_sum)
        for (g, q, out, log_sum), (k, v), skips_cudnn in spans
    ]
    grad_query, grad_key, grad_value = (_join(list(parts)) for parts in zip(*grads, strict=True))
    return grad_query, grad_key, grad_value


def fused_forward(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """The kernels behind PyTorch's attention, which also give the log-sum-exp, (1, heads, tokens)."""
    if q.is_cpu:
        output, log_sum = aten._scaled_dot_product_flash_attention_for_cpu(q, k, v)
    else:
        output, log_sum, *_ = aten._scaled_dot_product_cudnn_attention(q, k, v, None, True)
    return output, log_sum.reshape(q.shape[:3])


def fused_backward(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, output: Tensor, log_sum: Tensor) -> Any:
    if q.is_cpu:
        return aten._scaled_dot_product_flash_attention_for_cpu_backward(
            grad, q, k, v, output, log_sum, 0.0, False
        )
    seed = offset = q.new_zeros((), dtype=torch.int64)  # read only for dropout
    saved = (output, log_sum.contiguous().unsqueeze(-1), seed, offset)
    no_bias_or_spans = (None, None, None, q.shape[2], k.shape[2])
    return aten._scaled_dot_product_cudnn_attention_backward(
        grad, q, k, v, *saved, *no_bias_or_spans, 0.0, False
    )


def _plain_forward(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """`fused_forward` in matrix products, which suit a short span."""
    scores = _scores(q, k)
    return (scores.softmax(-1) @ v.float()).type_as(q), scores.logsumexp(-1)


def _plain_backward(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, output: Tensor, log_sum: Tensor) -> Any:
    shares, grad = (_scores(q, k) - log_sum[..., None]).exp(), grad.float()
    grad_shares = grad @ v.float().mT - (grad * output).sum(-1, keepdim=True)
    grad_scores = shares * grad_shares / math.sqrt(q.shape[3])
    grads = (grad_scores @ k.float(), grad_scores.mT @ q.float(), shares.mT @ grad)
    return [part.type_as(q) for part in grads]


def _scores(q: Tensor, k: Tensor) -> Tensor:
    return q.float() @ k.float().mT / math.sqrt(q.shape[3])


@_forward.register_fake
def _forward_shapes(query: Tensor, *_: Tensor) -> tuple[Tensor, Tensor]:
    return query.new_empty(query.shape), query.new_empty(query.shape[:2], dtype=torch.float32)


@_backward.register_fake
def _backward_shapes(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, *_: Tensor
) -> tuple[Tensor, ...]:
    return tuple(tensor.new_empty(tensor.shape) for tensor in (query, key, value))


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs, *output)


def _gradients(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    return *_backward(grad, *ctx.saved_tensors), None, None


def _flops(
    query: torch.Size, key: torch.Size, value: torch.Size, bounds: torch.Size, *_: Any, **__: Any
) -> int:
    """As if the spans were equal. Without it, an activation memory budget would take attention to be free."""
    return 4 * query[0] * key[0] * query[1] * query[2] // (bounds[0] - 1)


_forward.register_autograd(_gradients, setup_context=_save)
register_flop_formula(torch.ops.reelfeed.segment_attention)(_flops)
if torch.ops.torch_attn._varlen_attn not in flop_registry:  # as in torch 2.11
    register_flop_formula(torch.ops.torch_attn._varlen_attn)(_flops)
