"""Keeping a worker's freed memory for its next clip.

V-JEPA 2's transform makes a float copy of whole frames, which is 177 MB at 720p. glibc takes fresh pages for
each, and that costs more than the rest of the transform.
"""

import ctypes
import functools
import platform

import psutil

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # malloc.h
_MOST_KEPT_BYTES = 2**30


class _Heap:
    def __init__(self) -> None:
        self._libc, self._process = ctypes.CDLL(None), psutil.Process()
        self._libc.mallopt(_M_MMAP_MAX, 0)
        self._libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        self._needed_bytes = self._process.memory_info().rss

    def bound(self) -> None:
        """Small blocks split the large ones, so a heap that never shrinks would grow by gigabytes."""
        if self._process.memory_info().rss > self._needed_bytes + _MOST_KEPT_BYTES:
            self._libc.malloc_trim(0)
            self._needed_bytes = self._process.memory_info().rss


@functools.cache
def _find_heap() -> _Heap | None:
    return _Heap() if platform.libc_ver()[0] == "glibc" else None


def reuse_freed_memory() -> None:
    """Call it before each sample, and only in a process of our own, since it sets malloc for good."""
    if heap := _find_heap():
        heap.bound()
