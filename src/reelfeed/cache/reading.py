"""Getting byte ranges out of shards: from a disk, from a store, or from a local copy of one."""

import contextlib
import mmap
import os
import shutil
import time
import weakref
from pathlib import Path
from typing import Protocol

import filelock
import numpy as np
import xxhash

from reelfeed import storage
from reelfeed.cache.folder import CacheFolder
from reelfeed.cache.tensorfile import copy_with_checksum
from reelfeed.storage import Extent, Fetched

# Copying from a map is twice as fast as a read, once its pages have been touched. That pays for a cache
# that stays in memory from one epoch to the next; a large one is better read. Each map holds a file
# descriptor, so the limit is for the whole process.
_MOST_MAPS = 96
_maps: "weakref.WeakSet[mmap.mmap]" = weakref.WeakSet()
_IDLE_SECONDS = 3600


class Check(Protocol):
    def __call__(self, data: memoryview, checksum: int = 0) -> bool:
        """Whether `data` is sound. Its `tensor_checksum` is worked out unless it is given."""


class DiskShards:
    def __init__(self, folder: CacheFolder, has_checksums: bool) -> None:
        self._folder, self._has_checksums = folder, has_checksums
        self._mapped: dict[str, mmap.mmap] = {}

    def read_into(
        self, shard: str, offset: int, buffer: memoryview, is_sound: Check, fetched: Fetched | None
    ) -> bool:
        """Returns whether all the bytes were there, and sound."""
        mapped = self._mapped.get(shard) or self._map(shard)
        # The file may have shrunk, and touching a map past its file's end kills the process.
        if mapped is not None and offset + len(buffer) <= min(len(mapped), mapped.size()):
            source, target = np.frombuffer(mapped, np.uint8, len(buffer), offset), np.asarray(buffer)
            if not self._has_checksums:
                target[:] = source
            if is_sound(buffer, copy_with_checksum(source, target) if self._has_checksums else 0):
                return True
            self._mapped.pop(shard, None)  # A sound copy may have taken the file's place.
        with open(self._folder.shard_path(shard), "rb") as file:
            file.seek(offset)
            return file.readinto(buffer) == len(buffer) and is_sound(buffer)

    def _map(self, shard: str) -> mmap.mmap | None:
        if len(_maps) >= _MOST_MAPS:
            return None
        # An empty file cannot be mapped, and some file systems map none.
        with open(self._folder.shard_path(shard), "rb") as file, contextlib.suppress(ValueError, OSError):
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            _maps.add(mapped)
            return self._mapped.setdefault(shard, mapped)
        return None


class StoreShards:
    def __init__(self, folder: CacheFolder, copy: "LocalCopy | None") -> None:
        self._folder = folder
        self._copy = copy

    def lacks(self, shard: str, offset: int) -> bool:
        """Whether reading a tensor would take a request."""
        return not (self._copy and self._copy.holds(shard, offset))

    def read_into(
        self, shard: str, offset: int, buffer: memoryview, is_sound: Check, fetched: Fetched | None
    ) -> bool:
        extent = Extent(self._folder.shard_path(shard), offset, len(buffer))
        if (data := (fetched or {}).get(extent)) is None:
            if self._copy and self._copy.read_into(shard, offset, buffer, is_sound):
                return True
            data = storage.read_range(*extent)
        buffer[: len(data)] = data
        if len(data) != len(buffer) or not is_sound(buffer):
            return False
        if self._copy:
            self._copy.offer(shard, offset, data)
        return True


class LocalCopy:
    """Fetched tensors, kept on a local disk up to a limit that all caches and processes share.

    Once full, it keeps what is in use: every epoch reads all samples in a new order, so evicting one to
    admit another would gain nothing and wear the disk. Only shards that have lain unread make room.
    """

    def __init__(self, parent: str, limit_bytes: int, cache_root: str, shards: set[str]) -> None:
        self._parent = Path(parent)
        self._path = self._parent / f"reelfeed-{xxhash.xxh3_64_hexdigest(cache_root.encode())}"
        self._path.mkdir(parents=True, exist_ok=True)
        self._limit_bytes, self._shards = limit_bytes, shards
        self._lock = filelock.FileLock(self._parent / "reelfeed.lock")
        self._usage = self._parent / "reelfeed.bytes"
        with self._lock:
            self._make_room(is_full=False)

    def read_into(self, shard: str, offset: int, buffer: memoryview, is_sound: Check) -> bool:
        """A tensor that is damaged, here or where it came from, is dropped and so fetched again."""
        path = self._path / shard / str(offset)
        with contextlib.suppress(OSError):
            with open(path, "rb") as file:
                is_whole, own_checksum = file.readinto(buffer) == len(buffer), file.read()
            # Its own checksum serves a cache that has none. Earlier releases wrote none.
            if is_whole and own_checksum in (b"", self._checksum(shard, offset, buffer)) and is_sound(buffer):
                os.utime(path.parent)
                return True
            with self._lock:  # Another process may be writing it.
                used_bytes = max(0, self._used_bytes() - path.stat().st_size)
                path.unlink()
                self._usage.write_bytes(used_bytes.to_bytes(8))
        return False

    def holds(self, shard: str, offset: int) -> bool:
        return os.path.exists(self._path / shard / str(offset))

    def offer(self, shard: str, offset: int, data: bytes) -> None:
        path, data = self._path / shard / str(offset), data + self._checksum(shard, offset, data)
        # The copy only saves time, so a disk that is full does not stop training.
        with contextlib.suppress(OSError), self._lock:
            if self._used_bytes() + len(data) > self._limit_bytes and time.monotonic() >= self._next_try:
                self._make_room(is_full=True)
            if (used_bytes := self._used_bytes() + len(data)) <= self._limit_bytes and not path.exists():
                self._usage.write_bytes(used_bytes.to_bytes(8))
                path.parent.mkdir(exist_ok=True)
                path.write_bytes(data)

    def _checksum(self, shard: str, offset: int, data: bytes | memoryview) -> bytes:
        return storage.checksum([f"{shard} {offset}".encode(), data]).encode()

    def _used_bytes(self) -> int:
        return int.from_bytes(self._usage.read_bytes())

    def _make_room(self, is_full: bool) -> None:
        """Counts what is kept, the most recently read first, and removes what exceeds the limit."""
        self._next_try = time.monotonic() + _IDLE_SECONDS * is_full
        folders = filter(Path.is_dir, self._parent.glob(f"reelfeed-{'[0-9a-f]' * 16}/*"))
        used_bytes = 0
        for read_at, folder in sorted(((each.stat().st_mtime, each) for each in folders), reverse=True):
            size = sum(file.stat().st_size for file in folder.iterdir())
            is_own = folder.parent == self._path and folder.name in self._shards
            is_idle = is_full and not is_own and time.time() - read_at > _IDLE_SECONDS
            if is_idle or used_bytes + size > self._limit_bytes:
                shutil.rmtree(folder)
            else:
                used_bytes += size
        self._usage.write_bytes(used_bytes.to_bytes(8))
