"""The memory that one batch's forward and backward pass take, counted by running them on hollow weights.

Of each run of equal blocks only three are traced: the second stands for all but the first and the last.
"""

import functools
import itertools
import warnings
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from reelfeed.denoisers.offloading import before_each_pass
from reelfeed.diffusion.noise import NoiseLevels
from reelfeed.diffusion.objective import Denoising
from reelfeed.diffusion.settings import NoiseSettings
from reelfeed.families import Batch, Model
from reelfeed.families.connectors import use_connectors
from reelfeed.training.blocks import prepare_blocks, step_context
from reelfeed.training.forecast.hollow import Hollow, storage_of
from reelfeed.training.settings import LaunchSettings

_CPU = torch.device("cpu")


@dataclass
class Phase:
    """From the start of one block's forward or backward pass to the start of the next."""

    block: int  # -1 before the first
    direction: int  # 1: forward, -1: backward
    growth_bytes: int = 0  # Both figures count from what was allocated at the phase's start.
    peak_bytes: int = 0


class Tracer:
    """Takes over a denoiser on the meta device, which is ready to train but for its weights."""

    def __init__(
        self,
        model: Model,
        denoiser: nn.Module,
        connectors: nn.Module | None,
        dtype: torch.dtype,
        batch: Batch,
    ) -> None:
        use_connectors(model, connectors)
        self._denoiser, self._batch = denoiser, batch
        self._objective = Denoising(model, NoiseLevels(model, NoiseSettings(), (0.0, 1.0)), dtype)
        self._stands_for = _drop_repeated_blocks(denoiser, model.blocks(denoiser))
        self._weights_of = [denoiser] if connectors is None else [denoiser, connectors]
        for module in self._weights_of:
            _make_hollow(module)
        self._counter = _Counter()
        for block, numbers in self._stands_for.items():
            before_each_pass(block, functools.partial(self._start_phase, numbers[0]))

    def trace(self, launch: LaunchSettings, has_gradients: bool) -> list[Phase]:
        """The phases of every block, in order. With `has_gradients`, those exist already and do not count."""
        for weight in self._denoiser.parameters():
            weight.grad = torch.empty_like(weight) if has_gradients and weight.requires_grad else None
        blocks = list(self._stands_for)
        for block in blocks:
            vars(block).pop("forward", None)
        prepare_blocks(blocks, launch, 0, _CPU)

        weights = [each for module in self._weights_of for each in (*module.parameters(), *module.buffers())]
        self._counter = _Counter([*weights, *(weight.grad for weight in weights), *self._batch.values()])
        with self._counter, step_context(launch), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # They would be about the CPU.
            self._objective(self._denoiser, self._batch).sum().backward()

        numbers = {group[0]: group for group in self._stands_for.values()} | {-1: [-1]}
        return [
            Phase(number, phase.direction, phase.growth_bytes, phase.peak_bytes)
            for phase in self._counter.phases
            for number in numbers[phase.block][:: phase.direction]
        ]

    def _start_phase(self, block: int, direction: int) -> None:
        self._counter.phases.append(Phase(block, direction))


class _Counter(TorchDispatchMode):
    """Books each new storage to the current phase, and takes it off again when it is freed."""

    def __init__(self, existing: Any = ()) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.phases = [Phase(-1, 1)]
        self._seen = weakref.WeakSet(_storages(existing))

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **kwargs or {})
        for storage in _storages(result):
            if storage not in self._seen:
                self._seen.add(storage)
                self._grow(storage.nbytes())
                weakref.finalize(storage, self._grow, -storage.nbytes()).atexit = False
        # Autograd sums real gradients in place, unless they are views. Here the parts are freed after.
        is_summing = operator is torch.ops.aten.add.Tensor and not torch.is_grad_enabled()
        if not is_summing or args[0]._is_view():
            phase = self.phases[-1]
            phase.peak_bytes = max(phase.peak_bytes, phase.growth_bytes)
        return result

    def _grow(self, num_bytes: int) -> None:
        self.phases[-1].growth_bytes += num_bytes


def _storages(values: Any) -> Iterator[torch.UntypedStorage]:
    values = values if isinstance(values, list | tuple) else [values]
    return (storage_of(value) for value in values if isinstance(value, Tensor))


def _drop_repeated_blocks(denoiser: nn.Module, blocks: list[nn.Module]) -> dict[nn.Module, list[int]]:
    """The blocks that stay, each with the numbers of those that it stands for."""
    stands_for = {block: [number] for number, block in enumerate(blocks)}

    def kind(module: nn.Module) -> object:
        weights = [(name, each.shape, each.requires_grad) for name, each in module.named_parameters()]
        return (type(module), weights) if module in stands_for else module

    for siblings in [module for module in denoiser.modules() if isinstance(module, nn.ModuleList)]:
        for run in [list(run) for _, run in itertools.groupby(siblings, kind)]:
            for repeated in run[2:-1]:
                stands_for[run[1]] += stands_for.pop(repeated)
                del siblings[list(siblings).index(repeated)]
    return stands_for


def _make_hollow(denoiser: nn.Module) -> None:
    """The batch stays real, so that a family can read its masks and lengths."""
    for module in denoiser.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            setattr(module, name, nn.Parameter(Hollow(weight.detach()), weight.requires_grad))
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, Hollow(buffer))
        if isinstance(module, nn.RMSNorm):
            vars(module)["forward"] = functools.partial(_FusedNorm.apply, module.weight)


class _FusedNorm(torch.autograd.Function):
    """Keeps what CUDA's one kernel for RMSNorm keeps. The CPU has none, and keeps each step's result."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor | None, x: Tensor) -> Tensor:
        ctx.save_for_backward(x, x.new_empty(x.shape[:-1], dtype=torch.float32), weight)
        return torch.empty_like(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor]:
        x, _, weight = ctx.saved_tensors
        return torch.empty_like(weight) if ctx.needs_input_grad[0] else None, torch.empty_like(x)
