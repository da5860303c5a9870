"""The open file that decoders read from, and how their failures become a `MediaError`."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from reelfeed import storage
from reelfeed.errors import MediaError, ReelfeedError


class UnreadableError(Exception):
    """The reason why a file cannot be read. `blame` adds which file."""


def damaged(detail: str) -> UnreadableError:
    return UnreadableError(f"It is damaged ({detail}). Replace it with a good copy, or remove it.")


def truncated(detail: str) -> UnreadableError:
    return UnreadableError(f"It is truncated ({detail}). Copy or download it again.")


def describe(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error) or type(error).__name__


@contextmanager
def as_media_error(location: str) -> Iterator[None]:
    """Turns whatever a decoder raises over bad bytes into a `MediaError`. A failing store passes through."""
    try:
        yield
    except (ReelfeedError, ImportError):
        raise
    except UnreadableError as error:
        raise MediaError(location, str(error)) from error.__cause__
    except (FileNotFoundError, NotADirectoryError) as error:
        raise MediaError(location, "It does not exist. Check the path.") from error
    except PermissionError as error:
        raise MediaError(location, "It may not be read. Check its permissions.") from error
    except MemoryError as error:
        raise MediaError(location, "Decoding it ran out of memory. Scale it down.") from error
    except Exception as error:
        raise MediaError(location, str(damaged(describe(error)))) from error


class MediaFile:
    """A seekable file that counts the bytes read. It has no name, so FFmpeg cannot interpret one."""

    def __init__(self, location: str) -> None:
        self.location = location
        self.bytes_read = 0
        self._file = storage.open_file(location)
        self.size_bytes = self._file.seek(0, os.SEEK_END)

    def read(self, num_bytes: int = -1) -> bytes:
        data = self._file.read(num_bytes)
        self.bytes_read += len(data)
        return data

    def read_at(self, offset: int, num_bytes: int) -> bytes:
        """Reads without moving, so that it is safe while a decoder uses the file."""
        position = self.tell()
        self.seek(offset)
        data = self.read(max(0, min(num_bytes, self.size_bytes - offset)))
        self.seek(position)
        return data

    def read_tail(self, num_bytes: int) -> bytes:
        return self.read_at(max(0, self.size_bytes - num_bytes), num_bytes)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return self._file.seek(offset, whence)

    def tell(self) -> int:
        return self._file.tell()

    def require_bytes(self, promised_bytes: int) -> None:
        if promised_bytes > self.size_bytes:
            raise truncated(f"{self.size_bytes:,} of at least {promised_bytes:,} bytes are there")

    def close(self) -> None:
        self._file.close()
