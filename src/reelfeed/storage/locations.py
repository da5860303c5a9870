"""Opening a location for reading."""

import io
import os
import re
from pathlib import Path
from typing import Any, BinaryIO, cast

_RANGE = re.compile(r"bytes://(\d+)\+(\d+)::(.*)", re.DOTALL)
_URL = re.compile(r"[a-zA-Z][a-zA-Z0-9+.-]+://")


def range_location(location: str, offset: int, size_bytes: int) -> str:
    """The location of a member that is stored, uncompressed, inside the file at `location`."""
    return f"bytes://{offset}+{size_bytes}::{location}"


def split_range(location: str) -> tuple[str, int, int | None]:
    """The enclosing file, the offset, and the size; the size is None for a whole file."""
    match = _RANGE.fullmatch(location)
    return (match[3], int(match[1]), int(match[2])) if match else (location, 0, None)


def is_remote(location: str) -> bool:
    return _URL.match(split_range(location)[0]) is not None


def local_path(location: str) -> str | None:
    """The location itself if the operating system can open it by name."""
    return None if _URL.match(location) else location


def open_file(location: str) -> BinaryIO:
    """Opens a location as a seekable binary file. Remote bytes are fetched by range, as they are read."""
    whole, offset, size_bytes = split_range(location)
    if is_remote(whole):
        import fsspec

        file = cast(BinaryIO, fsspec.open(whole, "rb").open())
    else:
        file = open(whole, "rb")  # noqa: SIM115
    return file if size_bytes is None else io.BufferedReader(_Window(file, offset, size_bytes))


def user_cache_dir() -> Path:
    """Where reelfeed keeps what it can work out again, such as probes. Never inside a data folder."""
    import platformdirs

    return Path(os.environ.get("REELFEED_HOME") or platformdirs.user_cache_dir("reelfeed"))


class _Window(io.RawIOBase):
    """A byte range of a file, seen as a file."""

    def __init__(self, file: BinaryIO, offset: int, size_bytes: int) -> None:
        self._file, self._offset, self._size_bytes, self._position = file, offset, size_bytes, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._size_bytes)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        self._file.seek(self._offset + self._position)
        data = self._file.read(max(0, min(len(buffer), self._size_bytes - self._position)))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def close(self) -> None:
        self._file.close()
        super().close()
