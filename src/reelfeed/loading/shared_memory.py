"""How a result crosses from a worker process: all its arrays and tensors in one block of shared memory.

Torch shares each tensor on its own, at the price of a file descriptor and a round trip to the worker. That
suits a collated batch, but not a list of many small items.
"""

import io
import itertools
import pickle
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch

_LEAST_SHARED_BYTES = 256 << 10  # A pipe is faster for less.
# Loops keep small tensors, such as ids and labels. Each would hold its whole block, and a file descriptor.
_MOST_COPIED_BYTES = 64 << 10
_ALIGNMENT = 64


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, may_share: bool) -> None:
        self.buffers, self._may_share = list[pickle.PickleBuffer](), may_share
        super().__init__(file, protocol=5, buffer_callback=self.buffers.append)

    def reducer_override(self, value: Any) -> Any:
        if type(value) is not torch.Tensor or value.requires_grad:
            return NotImplemented
        try:
            array = (value.view(torch.int16) if value.dtype == torch.bfloat16 else value).numpy()
        except (TypeError, RuntimeError):  # Such as a sparse one, which torch can pickle itself.
            return NotImplemented
        if self._may_share and array.nbytes >= _LEAST_SHARED_BYTES and value.is_shared():
            # In a worker, `default_collate` stacks straight into shared memory.
            return pickle.loads, (bytes(ForkingPickler.dumps(value)),)
        if not array.size:
            return NotImplemented
        return _rebuild, (pickle.PickleBuffer(np.ascontiguousarray(array).data), value.dtype, array.shape)


def _rebuild(memory: Any, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    flat = torch.frombuffer(memory, dtype=dtype)
    return flat if len(shape) == 1 else flat.view(shape)


def pack(value: Any, may_share: bool = True) -> bytes:
    """Raises here what a queue would only print, such as that shared memory is full."""
    pickler = _Pickler(stream := io.BytesIO(), may_share)
    pickler.dump(value)
    parts = [buffer.raw() for buffer in pickler.buffers]
    starts = [0, *itertools.accumulate(len(part) + -len(part) % _ALIGNMENT for part in parts)]
    block: torch.Tensor | bytearray
    if starts[-1] < _LEAST_SHARED_BYTES or not may_share:
        block = bytearray(starts[-1])
    else:  # As torch's own collate does; `share_memory_` would copy the empty block first.
        block = torch.empty(0, dtype=torch.uint8).set_(torch.UntypedStorage._new_shared(starts[-1]))
    memory, spans = (
        _as_memory(block),
        [(start, start + len(part)) for start, part in zip(starts, parts, strict=False)],
    )
    for (start, stop), part in zip(spans, parts, strict=True):
        memory[start:stop] = part
    return bytes(ForkingPickler.dumps((stream.getvalue(), block, spans)))


def unpack(message: bytes) -> Any:
    """Once for each message, and while its sender lives."""
    stream, block, spans = pickle.loads(message)
    memory = _as_memory(block)
    parts = (memory[start:stop] for start, stop in spans)
    buffers = [bytearray(part) if len(part) <= _MOST_COPIED_BYTES else part for part in parts]
    return pickle.loads(stream, buffers=buffers)


def _as_memory(block: torch.Tensor | bytearray) -> memoryview:
    return np.asarray(block).data
