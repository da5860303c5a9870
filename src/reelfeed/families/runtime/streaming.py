"""Loading a denoiser one tensor at a time, so that the host never holds all of it."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor, nn

from reelfeed.families.runtime.checkpoints import Checkpoint, RandomCheckpoint, read_json
from reelfeed.families.runtime.components import empty_module
from reelfeed.families.runtime.weights import Stored, draw_weights, find_weights, is_kept_in_fp32
from reelfeed.families.spec import Config

_FIRST_VALUES = 64


class HasDenoiser(Protocol):
    """The part of a `Model` that says how its denoiser is built."""

    name: str
    checkpoint: Checkpoint
    denoiser_class: ClassVar[str]
    denoiser_components: ClassVar[tuple[str, ...]]

    def blocks(self, denoiser: nn.Module) -> list[nn.Module]: ...

    def _prepare_denoiser(self, denoiser: nn.Module) -> None: ...


def empty_denoiser(model: HasDenoiser, expert: str, dtype: torch.dtype, keep_fp32: bool = True) -> nn.Module:
    """A denoiser on the meta device. With `keep_fp32`, the parameters that diffusers keeps wide stay so."""
    configs = model.checkpoint.known_configs
    config = configs.get(expert) or configs[model.denoiser_components[0]]
    return _without_weights(model, config, dtype, keep_fp32).to("meta")


class DenoiserStream:
    """A denoiser whose parameters take no memory until `load`. A LoRA can be added before that.

    `weights` is its state dict to be. Without it, the weights are random.
    """

    def __init__(
        self, model: HasDenoiser, denoiser: nn.Module, weights: Mapping[str, Tensor | Stored] | None
    ) -> None:
        self.denoiser, self._weights = denoiser, dict(weights or {})
        self._tensors: dict[str, Tensor] = denoiser.state_dict(keep_vars=True)
        self._ends = {id([*block.parameters()][-1]): block for block in model.blocks(denoiser)}
        self.first_values: dict[str, Tensor] = {}
        """After `load`: the start of each tensor as it was stored, on the CPU."""

    @classmethod
    def open(
        cls, model: HasDenoiser, expert: str, dtype: torch.dtype, source: Path | None, keep_fp32: bool = True
    ) -> "DenoiserStream":
        """`source` is a single file or a denoiser's folder, in place of the model's own weights."""
        checkpoint = model.checkpoint
        if source is None and not isinstance(checkpoint, RandomCheckpoint):
            source = checkpoint.denoiser_path(expert)
        if source and source.is_dir():
            config: Config = read_json(source / "config.json")
        else:
            config = checkpoint.configs.get(expert) or checkpoint.configs[model.denoiser_components[0]]
        denoiser = _without_weights(model, config, dtype, keep_fp32)
        return cls(model, denoiser, find_weights(denoiser, source, model.name) if source else None)

    def load(self, device: torch.device) -> Iterator[nn.Module]:
        """Fills the denoiser on `device`. Yields each block once it is whole, to be shrunk or sharded."""
        read: Callable[[str], Tensor | Stored] = (
            self._weights.pop if self._weights else draw_weights(self._tensors, device)
        )
        for name in list(self._tensors):
            stored, tensor = read(name), self._tensors.pop(name)
            stored = stored.read() if isinstance(stored, Stored) else stored
            self.first_values[name] = stored.flatten()[:_FIRST_VALUES].to("cpu", copy=True)
            tensor.data = torch.empty(stored.shape, dtype=tensor.dtype, device=device).copy_(stored)
            block = self._ends.get(id(tensor))
            del stored, tensor  # Whoever shrinks the block must be the last to hold its weights.
            if block is not None:
                yield block.to(device)
        self.denoiser.to(device)


def _without_weights(model: HasDenoiser, config: Config, dtype: torch.dtype, keep_fp32: bool) -> nn.Module:
    """Each parameter is one number on the CPU, expanded to its shape. Buffers are real."""
    denoiser: Any = empty_module(model.denoiser_class, config)
    stand_ins = {}
    for name, parameter in denoiser.named_parameters():
        own_dtype = torch.float32 if keep_fp32 and is_kept_in_fp32(denoiser, name) else dtype
        stand_ins[name] = torch.zeros((), dtype=own_dtype).expand(parameter.shape)
    denoiser.load_state_dict(stand_ins, strict=False, assign=True)
    model._prepare_denoiser(denoiser)
    prepared: nn.Module = denoiser
    return prepared
