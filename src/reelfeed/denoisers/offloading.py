"""Blocks whose frozen matrices wait in pinned host memory, and reach the device just before they are used.

While one block computes, the next is copied on a side stream. Nothing is copied back, since nothing changes.
diffusers' group offloading is made for inference: it also takes away the LoRA and the norms, before the
backward pass has used them.
"""

import functools
import itertools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from reelfeed.devices import host_memory
from reelfeed.errors import ReelfeedError

# torch rounds pinned memory up to a power of two, so a block is cut into pieces of such a size.
_PIECE_BYTES = 1 << 24
_ALIGNMENT_BYTES = 512
_SPARE_HOST_BYTES = 1_000_000_000


def count_share(num_blocks: int, share: float) -> int:
    return math.floor(round(share * num_blocks, 9))


def first_share(blocks: list[nn.Module], share: float) -> list[nn.Module]:
    return blocks[: count_share(len(blocks), share)]


def before_each_pass(block: nn.Module, call: Callable[[int], None]) -> None:
    """Calls `call(1)` before the block's forward pass, and `call(-1)` before its backward pass."""

    def watch_gradients(_: nn.Module, args: Any, kwargs: Any, outputs: Any) -> None:
        # The gradient of an input that passes through would arrive in the middle of an earlier block.
        inputs = set(map(id, tree_leaves((args, kwargs))))
        made = [x for x in tree_leaves(outputs) if isinstance(x, Tensor) and id(x) not in inputs]
        if made := [x for x in made if x.requires_grad]:
            torch.autograd.graph.register_multi_grad_hook(made, lambda _: call(-1), mode="any")

    block.register_forward_pre_hook(lambda *_: call(1))
    block.register_forward_hook(watch_gradients, with_kwargs=True)


def on_device(index: int, direction: int, num_offloaded: int) -> set[int]:
    """The offloaded blocks that are on the device while block `index` runs: itself, and the one after it.

    `direction` is 1 in the forward pass and -1 in the backward pass, which starts where the other ends.
    """
    first = min(index if direction > 0 else index - 1, num_offloaded - 2)
    return set(range(num_offloaded)[max(first, 0) :][:2])


def bring_to_device(block: nn.Module) -> None:
    """Its matrices can then be read, until another block is used."""
    if fetch := vars(block).get("_fetch"):
        fetch()


class Offloader:
    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.Stream(device)
        self._slabs: list[_Slab] = []
        self._arrivals: dict[int, torch.Event] = {}  # of the slabs that are on the device, or on their way
        # A copy must not outlive the memory that it writes to.
        weakref.finalize(self, self._stream.synchronize).atexit = False

    def add(self, block: nn.Module, layers: Sequence[nn.Linear]) -> None:
        """Moves the layers' matrices to the host. Blocks are added in the order in which they run."""
        index = len(self._slabs)
        self._slabs.append(_Slab(layers, self._device))
        before_each_pass(block, functools.partial(self._use, index))
        vars(block)["_fetch"] = functools.partial(self._use, index, 1)

    def _use(self, index: int, direction: int) -> None:
        main, wanted = torch.accelerator.current_stream(self._device), [index]
        wanted += on_device(index, direction, len(self._slabs)) - {index}
        for other in self._arrivals.keys() - wanted:
            main.wait_event(self._arrivals.pop(other))
            self._slabs[other].free()
        for other in wanted:
            if other not in self._arrivals:
                self._arrivals[other] = self._slabs[other].fetch(main, self._stream)
        main.wait_event(self._arrivals[index])


class _Slab:
    """One block's matrices, as views of one buffer that has memory only while the block is on the device.

    Autograd's saved tensors and compiled graphs hold those views, so the buffer stays the same one.
    """

    def __init__(self, layers: Sequence[nn.Linear], device: torch.device) -> None:
        sizes = [-(-layer.weight.nbytes // _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES for layer in layers]
        _require_host_memory(sum(sizes))
        self._buffer = torch.empty(sum(sizes), dtype=torch.uint8, device=device)
        for layer, start in zip(layers, itertools.accumulate([0, *sizes]), strict=False):
            weight = layer.weight.detach()
            view = self._buffer[start : start + weight.nbytes].view(weight.dtype).view(weight.shape)
            del layer.weight  # No longer a parameter, it is passed over by `to` and by DDP.
            vars(layer)["weight"] = view.copy_(weight).detach()
        # Through `data`, autograd does not take a refill for a change of the saved weights.
        self._pieces = [
            (piece, torch.empty(len(piece), dtype=torch.uint8, pin_memory=True).copy_(piece))
            for piece in self._buffer.data.split(_PIECE_BYTES)
        ]
        self.free()

    def fetch(self, main: torch.Stream, side: torch.Stream) -> torch.Event:
        self._buffer.untyped_storage().resize_(len(self._buffer))
        side.wait_stream(main)  # Kernels that are still queued may use the memory that was just handed out.
        with side:
            for piece, pinned in self._pieces:
                piece.copy_(pinned, non_blocking=True)
        return side.record_event()

    def free(self) -> None:
        self._buffer.untyped_storage().resize_(0)


def _require_host_memory(num_bytes: int) -> None:
    """Pinned memory cannot be swapped out, so the system would kill the process rather than refuse it."""
    if (memory := host_memory()).available_bytes < num_bytes + _SPARE_HOST_BYTES:
        raise ReelfeedError(
            f"The machine's {memory.total_bytes / 1e9:.0f} GB are out of memory for offloaded blocks. Add "
            "`fp8_base=True`, which halves them, lower `offload_blocks`, or close other programs."
        )
