"""Ulysses sequence parallelism: each rank holds some tokens, and during attention some heads.

A denoiser's `_cp_plan` in diffusers says where tokens are split and joined. The exchange is made here,
because diffusers' own has no backward pass for lengths or head counts that do not divide evenly.
"""

import fnmatch
import functools
import inspect
import math
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from diffusers.models.attention_dispatch import dispatch_attention_fn
from torch import Tensor, nn

from reelfeed.errors import SettingsError

_TOKEN_AXIS, _HEAD_AXIS = 1, 2  # of queries, keys and values: (B, tokens, heads, head width)
_STREAMS = ("hidden_states", "encoder_hidden_states")  # The plan's names of what self-attention joins.

Cut = tuple[int, list[int]]  # an axis, and each rank's size along it


def most_sequence_ranks(denoiser: Any) -> int:
    return int(denoiser.config.num_attention_heads) if denoiser._cp_plan else 1


def require_splittable(denoiser: Any, num_ranks: int) -> None:
    if num_ranks > (most := most_sequence_ranks(denoiser)):
        cause = (
            f"has {most} attention heads"
            if most > 1
            else "has no complete plan in diffusers for splitting its tokens"
        )
        raise SettingsError(
            f"`sequence_ranks` is {num_ranks}, and this denoiser {cause}. Set it to at most {most}."
        )


def split_sequences(denoiser: Any, group: dist.ProcessGroup) -> None:
    """Makes the ranks of `group`, which call the denoiser with equal inputs, share its tokens.

    Each gets the whole output. The mean of their gradients is the gradient of one rank working alone.
    """
    require_splittable(denoiser, group.size())
    split = _Split(group)
    for name, module in denoiser.named_modules():
        for pattern, rule in denoiser._cp_plan.items():
            if not (fnmatch.fnmatchcase(name, pattern) and name.count(".") == pattern.count(".")):
                continue
            if isinstance(rule, dict):
                module.register_forward_pre_hook(functools.partial(split.inputs, rule), with_kwargs=True)
                module.register_forward_hook(functools.partial(split.outputs, rule))
            else:
                module.register_forward_hook(functools.partial(split.join_output, rule))
        processor = getattr(module, "processor", None)
        if processor is not None:
            # A processor hands this attribute to the dispatcher in self-attention, and only there.
            processor._parallel_config = split
            vars(sys.modules[type(processor).__module__])["dispatch_attention_fn"] = _dispatch_attention


def _dispatch_attention(*tensors: Tensor, parallel_config: Any = None, **options: Any) -> Any:
    if isinstance(parallel_config, _Split):
        return parallel_config.attend(*tensors, **options)
    return dispatch_attention_fn(*tensors, parallel_config=parallel_config, **options)


class _Split:
    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group = group
        self._tokens: dict[str, list[int]] = {}  # by stream: each rank's tokens in the latest forward pass

    def inputs(self, rules: dict[Any, Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
        call = inspect.signature(type(module).forward).bind(module, *args, **kwargs)
        for name, rule in rules.items():
            whole = call.arguments.get(name)
            if whole is not None and whole.ndim == rule.expected_dims:
                call.arguments[name] = self._own_part(whole, rule.split_dim)
                if name in _STREAMS:
                    self._tokens[name] = self._shares(whole.shape[rule.split_dim])
        return call.args[1:], call.kwargs

    def outputs(self, rules: dict[Any, Any], module: nn.Module, args: Any, output: Any) -> Any:
        if not any(rule.split_output for rule in rules.values()):
            return output
        return tuple(self._own_part(whole, rules[index].split_dim) for index, whole in enumerate(output))

    def join_output(self, rule: Any, module: nn.Module, args: Any, output: Tensor) -> Tensor:
        return self._gather(output, rule.gather_dim, self._tokens["hidden_states"])

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, **options: Any
    ) -> Any:
        tokens = (_TOKEN_AXIS, [sum(counts) for counts in zip(*self._tokens.values(), strict=True)])
        heads = (_HEAD_AXIS, self._shares(query.shape[_HEAD_AXIS]))
        by_head = [_exchange(x.to(value.dtype), self._group, heads, tokens) for x in (query, key, value)]
        if attn_mask is not None:  # bool (B, 1, 1, this rank's tokens)
            attn_mask = self._gather(attn_mask.to(torch.uint8), attn_mask.ndim - 1, tokens[1]).bool()
        attended = dispatch_attention_fn(*by_head, attn_mask=attn_mask, **options)
        return _exchange(attended, self._group, tokens, heads)

    def _shares(self, total: int) -> list[int]:
        each, left = divmod(total, self._group.size())
        return [each + (rank < left) for rank in range(self._group.size())]

    def _own_part(self, whole: Tensor, axis: int) -> Tensor:
        return torch.split(whole, self._shares(whole.shape[axis]), axis)[self._group.rank()].contiguous()

    def _gather(self, part: Tensor, axis: int, sizes: list[int]) -> Tensor:
        """Its backward pass sums over the ranks, which makes up for DDP's and FSDP's mean."""
        copies = part.expand(len(sizes), *part.shape)
        return _exchange(copies, self._group, (0, [1] * len(sizes)), (axis + 1, sizes))[0]


class _Exchange(torch.autograd.Function):
    """Cuts a tensor along one axis, sends each rank its piece, and joins what arrives along another."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: dist.ProcessGroup, cut: Cut, join: Cut) -> Tensor:
        ctx.reverse = (group, join, cut)
        pieces = tensor.split(cut[1], cut[0])
        own_shape, axis = pieces[group.rank()].shape, join[0]
        shapes = [(*own_shape[:axis], size, *own_shape[axis + 1 :]) for size in join[1]]
        counts = [math.prod(shape) for shape in shapes]
        sent, arrived = torch.cat([piece.flatten() for piece in pieces]), tensor.new_empty(sum(counts))
        dist.all_to_all_single(arrived, sent, counts, [piece.numel() for piece in pieces], group)
        return torch.cat(
            [x.view(shape) for x, shape in zip(arrived.split(counts), shapes, strict=True)], axis
        )

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return _exchange(gradient, *ctx.reverse), None, None, None


_exchange: Callable[[Tensor, dist.ProcessGroup, Cut, Cut], Tensor] = _Exchange.apply
