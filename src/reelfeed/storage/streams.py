"""Reading a large file from front to back, with as few requests as its store allows."""

import contextlib
from collections.abc import Generator
from typing import Any, BinaryIO, cast

from reelfeed.storage import remote
from reelfeed.storage.files import SeekableFile, open_file, read_range
from reelfeed.storage.locations import is_remote

# To jump and fetch by range costs a few round trips. In their time, a connection carries about this much.
JUMP_BYTES = 32 << 20

_PIECE_BYTES = 2 << 20
_GLANCE_BYTES = 1 << 16


def open_in_order(location: str, end: int, start: int = 0) -> BinaryIO:
    """Opens a file whose reader moves forward. A store also sends what it skips, up to JUMP_BYTES.

    A store is asked only for the bytes from `start` to `end`.
    """
    return cast(BinaryIO, _Stream(location, start, end)) if is_remote(location) else open_file(location)


class _Stream(SeekableFile):
    def __init__(self, url: str, start: int, end: int) -> None:
        self._url, self._size = url, end
        self._position, self._start = 0, start
        self._piece = b""  # The bytes from `_start` on.
        self._pieces = _pieces(url, start, end)

    def read(self, size: int = -1) -> bytes:
        end, parts = self._size if size < 0 else min(self._size, self._position + size), []
        while self._position < end and (part := self._read_some(end - self._position)):
            parts.append(part)
            self._position += len(part)
        return b"".join(parts)  # Unlike other ways to copy, this lets other threads run.

    def _read_some(self, most_bytes: int) -> bytes:
        if not 0 <= self._position - self._start < len(self._piece) + JUMP_BYTES:
            # Another jump may follow, so the rest of the file is not asked for yet.
            self._pieces.close()
            self._start, end = self._position, min(self._position + _GLANCE_BYTES, self._size)
            self._piece = read_range(self._url, self._start, end - self._start)
            self._pieces = _pieces(self._url, self._start + len(self._piece), self._size)
        while (skip := self._position - self._start) >= len(self._piece):
            self._start += len(self._piece)
            self._piece = next(self._pieces, b"")
            if not self._piece:
                return b""
        return self._piece[skip : skip + most_bytes]

    def close(self) -> None:
        self._pieces.close()
        super().close()


def _pieces(url: str, start: int, end: int) -> Generator[bytes, None, None]:
    """S3 sends them all in one answer. fsspec has no such call for other stores, which get long ranges."""
    with contextlib.closing(_S3Answer()) as answer:

        def read(filesystem: Any, path: str) -> list[bytes]:
            return answer.read(filesystem, path, start, end)

        while start < end:
            if remote.is_s3(url):
                pieces = remote.call(url, read)
            else:
                pieces = [read_range(url, start, min(JUMP_BYTES, end - start))]
            yield from pieces
            start += sum(map(len, pieces))


class _S3Answer:
    """An open download. After a fault, the next `read` starts a new one at the byte that it wants."""

    def __init__(self) -> None:
        self._body: Any = None
        self._loop: Any = None

    def read(self, filesystem: Any, path: str, start: int, end: int) -> list[bytes]:
        from fsspec.asyn import sync

        if self._body is None:
            bucket, key, _ = filesystem.split_path(path)
            reply = filesystem.call_s3(
                "get_object", Bucket=bucket, Key=key, Range=f"bytes={start}-{end - 1}", **filesystem.req_kw
            )
            self._body, self._loop = reply["Body"], filesystem.loop
        return list(sync(self._loop, self._receive, min(_PIECE_BYTES, end - start)))

    def close(self) -> None:
        if self._body is not None:
            self._loop.call_soon_threadsafe(self._body.close)
            self._body = None

    async def _receive(self, num_bytes: int) -> list[bytes]:
        parts = []
        try:
            while num_bytes:
                if not (part := await self._body.read(num_bytes)):
                    raise ConnectionError("the download ended early")
                parts.append(part)
                num_bytes -= len(part)
        except Exception:
            self.close()
            if not parts:
                raise
        return parts
