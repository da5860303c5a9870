"""Memory for batches. Fresh memory costs a page fault for every 4 KB, which is costlier than the read."""

import math
import mmap
import threading
import weakref
from collections import deque
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

_Block = NDArray[np.uint8]

_ALIGNMENT_BYTES = 64
_MIN_POOLED_BYTES = 1 << 16
_MIN_SCANNED_BYTES = 1 << 20
_SCAN_BYTES = 1 << 15


class BufferPool:
    """Hands out tensors, and takes a tensor's memory back once its storage is released.

    Views, NumPy aliases and autograd's saved tensors all hold the storage, so none is ever overwritten.
    """

    def __init__(self, pinned: bool = False) -> None:
        self._pinned = pinned
        self._lock = threading.Lock()
        self._free: dict[str, list[_Block]] = {}
        # Any thread may release a tensor at any time, even one that holds the lock.
        self._released: deque[tuple[str, _Block]] = deque()

    def empty(
        self, key: str, shape: Sequence[int], dtype: torch.dtype, *, padded: bool = False
    ) -> torch.Tensor:
        """A tensor of any contents. Tensors with the same `key`, their batch key, reuse the same memory.

        `padded` says that most of it may be padding, for `clear`.
        """
        num_bytes = math.prod(shape) * dtype.itemsize
        if self._pinned or num_bytes < _MIN_POOLED_BYTES:
            # torch pools pinned memory itself, and also waits for the copies that still read from it.
            return torch.empty(tuple(shape), dtype=dtype, device="cpu", pin_memory=self._pinned)
        block = self._take(key, num_bytes)
        if block is None:
            # Pages cost nothing until they are touched, so there is room to grow.
            block = _allocate(1 << (num_bytes - 1).bit_length(), padded)
        lease = block[:num_bytes]
        weakref.finalize(lease, _release, weakref.ref(self), key, block).atexit = False
        return torch.from_numpy(lease).view(dtype).view(tuple(shape))

    def clear(self, memory: NDArray[np.uint8]) -> None:
        """Makes a stretch of a buffer all zeros, such as the padding after a text."""
        if not self._pinned and len(memory) >= _MIN_SCANNED_BYTES:
            # Padding can be most of a batch. Pages that were never written are all one page of zeros, which
            # stays in the CPU's cache: so looking for what was written is cheaper than writing it all.
            written = np.maximum.reduceat(memory, np.arange(0, len(memory), _SCAN_BYTES)).nonzero()[0]
            memory = memory[: (written[-1] + 1) * _SCAN_BYTES if len(written) else 0]
        memory.fill(0)

    def _take(self, key: str, num_bytes: int) -> _Block | None:
        with self._lock:
            while self._released:
                released_key, block = self._released.popleft()
                self._free.setdefault(released_key, []).append(block)
            free = self._free.get(key, [])
            # The last to be released is the likeliest to be in the CPU's cache. Blocks that are too small
            # go back to the system, so the pool never holds more blocks than were once in use together.
            while free:
                block = free.pop()
                if len(block) >= num_bytes:
                    return block
        return None


def _allocate(num_bytes: int, padded: bool) -> _Block:
    # NumPy asks for huge pages, which copy faster. Padding wants small ones, to leave most unwritten.
    if padded:
        return np.frombuffer(mmap.mmap(-1, num_bytes, access=mmap.ACCESS_COPY), np.uint8)
    memory = np.empty(num_bytes + _ALIGNMENT_BYTES, np.uint8)
    return memory[-memory.ctypes.data % _ALIGNMENT_BYTES :][:num_bytes]


def _release(pool: "weakref.ref[BufferPool]", key: str, block: _Block) -> None:
    if (alive := pool()) is not None:
        alive._released.append((key, block))


def as_bytes(tensor: torch.Tensor) -> NDArray[np.uint8]:
    """The memory of a contiguous tensor (B, ...), as (B, bytes in a row)."""
    return tensor.view(len(tensor), -1).view(torch.uint8).numpy()
