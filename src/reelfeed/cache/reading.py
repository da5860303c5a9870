"""Getting byte ranges out of shards: from a disk, from a store, or from a local copy of one."""

import contextlib
import mmap
import shutil
import weakref
from pathlib import Path

import filelock
import numpy as np
import xxhash

from reelfeed import storage
from reelfeed.cache.folder import CacheFolder

# Copying from a map is twice as fast as a read, once its pages have been touched. That pays for a cache
# that stays in memory from one epoch to the next; a large one is better read. Each map holds a file
# descriptor, so the limit is for the whole process.
_MOST_MAPS = 96
_maps: "weakref.WeakSet[mmap.mmap]" = weakref.WeakSet()


class DiskShards:
    def __init__(self, folder: CacheFolder) -> None:
        self._folder = folder
        self._mapped: dict[str, mmap.mmap] = {}

    def read_into(self, shard: str, offset: int, buffer: memoryview) -> int:
        """Returns how many bytes there were."""
        mapped = self._mapped.get(shard) or self._map(shard)
        # The file may have shrunk, and touching a map past its file's end kills the process.
        if mapped is not None and offset + len(buffer) <= min(len(mapped), mapped.size()):
            np.frombuffer(buffer, np.uint8)[:] = np.frombuffer(mapped, np.uint8, len(buffer), offset)
            return len(buffer)
        with open(self._folder.shard_path(shard), "rb") as file:
            file.seek(offset)
            return file.readinto(buffer)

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

    def read_into(self, shard: str, offset: int, buffer: memoryview) -> int:
        if self._copy and self._copy.read_into(shard, offset, buffer):
            return len(buffer)
        data = storage.read_range(self._folder.shard_path(shard), offset, len(buffer))
        buffer[: len(data)] = data
        if self._copy and len(data) == len(buffer):
            self._copy.offer(shard, offset, data)
        return len(data)


class LocalCopy:
    """Fetched tensors, kept on a local disk up to a limit that all processes share.

    Once full, it keeps what it has: every epoch reads all samples in a new order, so evicting one to
    admit another would gain nothing and wear the disk.
    """

    def __init__(self, parent: str, limit_bytes: int, cache_root: str, shards: set[str]) -> None:
        self._path = Path(parent, f"reelfeed-{xxhash.xxh3_64_hexdigest(cache_root.encode())}")
        self._path.mkdir(parents=True, exist_ok=True)
        self._limit_bytes = limit_bytes
        self._lock = filelock.FileLock(self._path / "lock")
        self._usage = self._path / "bytes"
        with self._lock:
            used_bytes = 0
            for kept in filter(Path.is_dir, self._path.iterdir()):
                size = sum(file.stat().st_size for file in kept.iterdir())
                if kept.name in shards and used_bytes + size <= limit_bytes:
                    used_bytes += size
                else:
                    shutil.rmtree(kept)
            self._usage.write_bytes(used_bytes.to_bytes(8))

    def read_into(self, shard: str, offset: int, buffer: memoryview) -> bool:
        try:
            with open(self._path / shard / str(offset), "rb") as file:
                return file.readinto(buffer) == len(buffer)
        except FileNotFoundError:
            return False

    def offer(self, shard: str, offset: int, data: bytes) -> None:
        path = self._path / shard / str(offset)
        # The copy only saves time, so a disk that is full does not stop training. A file that is cut
        # short is never used.
        with self._lock, contextlib.suppress(OSError):
            used_bytes = int.from_bytes(self._usage.read_bytes()) + len(data)
            if used_bytes <= self._limit_bytes and not path.exists():
                self._usage.write_bytes(used_bytes.to_bytes(8))
                path.parent.mkdir(exist_ok=True)
                path.write_bytes(data)
