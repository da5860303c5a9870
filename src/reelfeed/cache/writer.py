"""Appending entries to a cache, one shard at a time."""

import secrets
import time
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

import pyarrow as pa

from reelfeed import storage
from reelfeed.cache import tensorfile
from reelfeed.cache.folder import CacheFolder
from reelfeed.cache.index import describe_tensors, index_shard, write_part
from reelfeed.cache.tensorfile import Stored

SHARD_BYTES = 256 << 20
_SHARD_ENTRIES = 50_000  # Keeps the header far below the format's limit.
# A shard also ends after a time that doubles, so that a short job loses little when it is killed, and a
# long one still gets large shards.
_FIRST_SHARD_SECONDS = 1.0
_LONGEST_SHARD_SECONDS = 120.0


class ShardWriter:
    """Collects entries, and writes each full shard on a thread while the next one fills."""

    def __init__(self, folder: CacheFolder, provenance: Mapping[str, str]) -> None:
        self.waited_seconds = 0.0
        self._folder = folder
        self._provenance = dict(provenance)
        self._executor = ThreadPoolExecutor(1, thread_name_prefix="reelfeed-writer")
        self._writing: Future[None] | None = None
        self._written: list[pa.Table] = []
        self._shard_seconds = _FIRST_SHARD_SECONDS
        self._begin_shard()

    def add(self, key: bytes, fields: Mapping[str, Stored]) -> None:
        for name in sorted(fields):
            self._tensors[f"{key.hex()}/{name}"] = fields[name]
            self._num_bytes += fields[name].data.nbytes
        self._num_entries += 1
        is_full = self._num_bytes >= SHARD_BYTES or self._num_entries >= _SHARD_ENTRIES
        if is_full or time.monotonic() >= self._due:
            self._shard_seconds = min(2 * self._shard_seconds, _LONGEST_SHARD_SECONDS)
            self._end_shard()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """Keeps what was encoded, after an error or Ctrl-C too."""
        with self._executor:
            self._end_shard()
            self._wait()
        if self._written:
            write_part(self._folder, pa.concat_tables(self._written).combine_chunks())

    def _begin_shard(self) -> None:
        self._tensors: dict[str, Stored] = {}
        self._num_bytes = self._num_entries = 0
        self._due = time.monotonic() + self._shard_seconds

    def _end_shard(self) -> None:
        self._wait()
        if self._tensors:
            self._writing = self._executor.submit(self._write, self._tensors)
        self._begin_shard()

    def _wait(self) -> None:
        start = time.perf_counter()
        if self._writing:
            self._writing.result()
        self.waited_seconds += time.perf_counter() - start

    def _write(self, tensors: Mapping[str, Stored]) -> None:
        # A shard that is encoded again must not get the name of the damaged one.
        unique = {"random": secrets.token_hex(6)}
        chunks = tensorfile.serialize(tensors, self._provenance | unique | describe_tensors(tensors))
        shard = f"{self._folder.writer or unique['random']}-{storage.checksum(chunks)}"
        storage.write_bytes(self._folder.shard_path(shard), chunks)
        self._written.append(index_shard(shard, bytes(chunks[0])))
