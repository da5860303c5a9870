"""How the denoiser's repeated blocks run: recomputed, compiled, and on which attention kernel.

Each block's `forward` is replaced in place, so parameter names stay those of diffusers.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch._dynamo.config
import torch._functorch.config
import torch.fx.experimental._config
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from reelfeed.denoisers.offloading import first_share
from reelfeed.errors import SettingsError
from reelfeed.families.runtime.sdpa import ALL_BUT_CUDNN, first_choice
from reelfeed.settings import suggest
from reelfeed.training.settings import LaunchSettings

Forward = Callable[..., Any]

_DIFFUSERS_PREFIX = "diffusers:"
# After the chosen kernel come those for the calls that it refuses: flash takes no mask, and cuDNN no single
# token. cuDNN is never among them, since it builds a plan for every new length.
_KERNELS = {
    "cudnn": [SDPBackend.CUDNN_ATTENTION, *ALL_BUT_CUDNN],
    "flash": ALL_BUT_CUDNN,
    "efficient": [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH],
    "math": [SDPBackend.MATH],
}
# Sizes stay symbolic, but graphs differ by kind of block, by recomputation, and for a size of one.
_MOST_GRAPHS = 32


def recomputed_share(launch: LaunchSettings, offloaded_share: float, is_gpu: bool) -> float:
    """Offloaded blocks are always recomputed: their activations would outweigh what offloading saves."""
    default = float(is_gpu and launch.activation_budget is None)
    return max(default if launch.recompute is None else launch.recompute, offloaded_share)


def prepare_blocks(
    blocks: list[nn.Module], launch: LaunchSettings, offloaded_share: float, device: torch.device
) -> None:
    recomputed = first_share(blocks, recomputed_share(launch, offloaded_share, device.type != "cpu"))
    for block in blocks:
        wrappers: list[Callable[[Forward], Forward]] = []
        if block in recomputed:
            wrappers.append(functools.partial(_recomputed, keep_attention=launch.keep_attention))
        if launch.compile:
            # Ulysses breaks the graph, and a break inside a checkpoint would leave all of it uncompiled.
            wrappers.insert(0 if launch.sequence_ranks > 1 else len(wrappers), _compiled)
        for wrap in wrappers:
            block.forward = wrap(block.forward)


def choose_attention(denoiser: Any, attention: str) -> None:
    """Applies a backend of diffusers'. A kernel of PyTorch's is only checked: `step_context` applies it."""
    if not attention.startswith(_DIFFUSERS_PREFIX):
        if attention not in ("auto", *_KERNELS):
            remedy = suggest(attention, ["auto", *_KERNELS, f"{_DIFFUSERS_PREFIX}<backend>"])
            raise SettingsError(f"`attention` cannot be {attention!r}. {remedy}")
        return
    processors = [getattr(module, "processor", None) for module in denoiser.modules()]
    if not any(hasattr(processor, "_attention_backend") for processor in processors):
        raise SettingsError(
            f"`attention` cannot be {attention!r}: this denoiser calls PyTorch's attention directly. "
            f"Choose from: auto, {', '.join(_KERNELS)}."
        )
    try:
        denoiser.set_attention_backend(attention.removeprefix(_DIFFUSERS_PREFIX))
    except (ValueError, RuntimeError) as error:
        raise SettingsError(f"`attention` cannot be {attention!r}: {error}") from error
    # Under autocast the norms of queries and keys give fp32, and only PyTorch's attention casts it back.
    for name, module in denoiser.named_modules():
        if name.endswith((".norm_q", ".norm_k", ".norm_added_q", ".norm_added_k")):
            module.register_forward_hook(lambda _, inputs, output: output.to(inputs[0].dtype))


def attention_kernel(attention: str, dtype: torch.dtype, device: torch.device) -> SDPBackend | None:
    """PyTorch's kernel under this setting, or None for one of diffusers'. Refuses one that cannot run."""
    # PyTorch settles its default order at its first choice, which must not be made under another order.
    default = first_choice(dtype, device)
    if attention not in _KERNELS:
        return default if attention == "auto" else None
    with sdpa_kernel(_KERNELS[attention], set_priority=True):
        kernel = first_choice(dtype, device)
    if kernel != _KERNELS[attention][0]:
        raise SettingsError(
            f"`attention` cannot be {attention!r}: PyTorch has no such kernel for "
            f"{str(dtype).removeprefix('torch.')} on {device}. Use `attention='auto'`."
        )
    return kernel


@contextlib.contextmanager
def step_context(launch: LaunchSettings) -> Iterator[None]:
    """Holds over the forward and the backward pass, since that recomputes attention."""
    with contextlib.ExitStack() as stack:
        if launch.attention in _KERNELS:
            stack.enter_context(sdpa_kernel(_KERNELS[launch.attention], set_priority=True))
        if launch.compile:
            # One graph for each block already lets DDP overlap its reductions.
            stack.enter_context(torch._dynamo.config.patch(recompile_limit=_MOST_GRAPHS, optimize_ddp=False))
            # Otherwise sizes that happen to be equal in the first batch are taken to be equal always.
            shape_config: Any = torch.fx.experimental._config
            stack.enter_context(shape_config.patch(use_duck_shape=False))
        if (budget := launch.activation_budget) is not None:
            # Without the second, the attention of a packed sequence would count as free to recompute.
            stack.enter_context(
                torch._functorch.config.patch(activation_memory_budget=budget, is_non_builtin_to_include=True)
            )
        yield


def _compiled(forward: Forward) -> Forward:
    compiled = torch.compile(forward, dynamic=True)

    def with_uniform_inputs(*args: Any, **kwargs: Any) -> Any:
        # Graphs depend on the shape behind a view: a rotary table would tell images from videos.
        args, kwargs = tree_map_only(Tensor, _without_base, (args, kwargs))
        if args and not args[0].requires_grad:  # Under a LoRA, the first block would get a graph of its own.
            args = (args[0].detach().requires_grad_(), *args[1:])
        return compiled(*args, **kwargs)

    return with_uniform_inputs


def _without_base(tensor: Tensor) -> Tensor:
    return tensor.detach() if tensor._is_view() and not tensor.requires_grad else tensor


def _recomputed(forward: Forward, keep_attention: bool) -> Forward:
    def recomputed(*args: Any, **kwargs: Any) -> Any:
        if keep_attention:  # Made here, because the compiler refuses a context_fn from outside.
            kwargs["context_fn"] = functools.partial(create_selective_checkpoint_contexts, _keep_attention)
        return checkpoint(forward, *args, use_reentrant=False, preserve_rng_state=False, **kwargs)

    return recomputed


def _keep_attention(context: Any, operator: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
    is_attention = "attention" in operator.name() or "attn" in operator.name()
    return CheckpointPolicy.MUST_SAVE if is_attention else CheckpointPolicy.PREFER_RECOMPUTE
