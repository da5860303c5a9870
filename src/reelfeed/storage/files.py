"""Reading, writing and listing, alike for every kind of location."""

import contextlib
import errno
import io
import os
import secrets
import stat
from collections import deque
from collections.abc import Iterable
from typing import Any, BinaryIO, NamedTuple

from reelfeed.errors import StorageError
from reelfeed.storage import remote
from reelfeed.storage.locations import is_remote, split_range

PARTIAL_SUFFIX = ".partial"

# Small enough that a header costs little, and doubled while reading goes straight on.
_FIRST_FETCH_BYTES = 1 << 16
_LARGEST_FETCH_BYTES = 1 << 22
_KEPT_FETCHES = 4


class FolderEntry(NamedTuple):
    name: str
    is_folder: bool


def open_file(location: str) -> BinaryIO:
    """Opens a seekable binary file. Remote bytes are fetched by range, as they are read."""
    whole, offset, size = split_range(location)
    if size is None and not is_remote(whole):
        return _open_local(whole)
    return io.BufferedReader(_RangeFile(whole, offset, size_bytes(location)))


def read_bytes(location: str) -> bytes:
    whole, offset, size = split_range(location)
    if size is not None:
        return read_range(whole, offset, size)
    if is_remote(whole):
        return remote.call(whole, lambda filesystem, path: bytes(filesystem.cat_file(path)))
    with _open_local(whole) as file:
        return file.read()


def read_range(location: str, offset: int, num_bytes: int) -> bytes:
    """Bytes of a whole file; fewer than asked for where it ends."""
    if num_bytes == 0:
        return b""
    if is_remote(location):
        # The hub's backend reads through a file object, whose cache would fetch 5 MiB more.
        options = {"cache_type": "none"} if location.startswith("hf://") else {}
        end = offset + num_bytes
        return remote.call(
            location,
            lambda filesystem, path: bytes(filesystem.cat_file(path, start=offset, end=end, **options)),
        )
    with _open_local(location) as file:
        file.seek(offset)
        return file.read(num_bytes)


def size_bytes(location: str) -> int:
    size = split_range(location)[2]
    if size is not None:
        return size
    if is_remote(location):
        return remote.call(location, lambda filesystem, path: int(filesystem.size(path)))
    return os.path.getsize(location)


def exists(location: str) -> bool:
    return _remote_type(location) is not None if is_remote(location) else os.path.exists(location)


def is_folder(location: str) -> bool:
    return _remote_type(location) == "directory" if is_remote(location) else os.path.isdir(location)


def list_folder(location: str) -> list[FolderEntry]:
    """The entries of a folder, sorted by name. A link counts as what it points to.

    In a store, a file and a folder can share a name, and the key `folder//a/b` is a file named `/a/b`.
    """
    if is_remote(location):
        entries = [FolderEntry(name.rstrip("/"), name.endswith("/")) for name in list_remote(location)]
    else:
        with os.scandir(location) as found:
            entries = [FolderEntry(entry.name, _is_dir(entry)) for entry in found]
    return sorted(entries)


def list_remote(url: str) -> dict[str, dict[str, Any]]:
    """fsspec's details of each entry, by name. A folder's name ends in a slash."""

    def listing(filesystem: Any, path: str) -> dict[str, dict[str, Any]]:
        found, path, entries = filesystem.ls(path, detail=True), path.rstrip("/"), {}
        for info in found:
            name, is_folder = info["name"].rstrip("/"), info["type"] == "directory"
            if name != path:  # Some tools store an empty object to mark a folder.
                entries[name.rpartition("/")[2] + "/" * is_folder] = info
            elif is_folder and "://" not in path:  # No listing of a folder reaches keys behind `//`.
                for key, below in filesystem.find(path, detail=True).items():
                    if key.startswith(f"{path}//") and not key.endswith("/"):
                        entries[key.removeprefix(f"{path}/")] = below
        return entries

    return remote.call(url, listing)


def remote_info(url: str) -> dict[str, Any]:
    """fsspec's details. An empty object that has keys below it only marks a folder."""
    info: dict[str, Any] = remote.call(url, lambda filesystem, path: filesystem.info(path))
    is_marker = (
        info["type"] == "file" and info["size"] == 0 and not url.startswith("http") and list_remote(url)
    )
    return info | {"type": "directory"} if is_marker else info


def write_bytes(location: str, chunks: Iterable[bytes | memoryview]) -> None:
    """Writes a file that appears whole or not at all: by rename on a disk, by one upload in a store."""
    try:
        if is_remote(location):
            _upload(location, b"".join(chunks))
        else:
            _write_and_rename(location, chunks)
    except OSError as error:
        raise write_error(location, error) from error


def write_error(location: str, error: OSError) -> StorageError:
    return StorageError(
        f"Cannot write {location}: {error.strerror or error}. What was written before is intact. "
        "Free some space or choose a place that can be written, and run again."
    )


def remove(location: str) -> None:
    """Removes a file, if it is there."""
    with contextlib.suppress(FileNotFoundError):
        if is_remote(location):
            remote.call(location, lambda filesystem, path: filesystem.rm_file(path))
        else:
            os.remove(location)


def _open_local(path: str) -> BinaryIO:
    """Opening a pipe would wait for a writer, and reading a device may never end."""
    if stat.S_IFMT(os.stat(path).st_mode) not in (stat.S_IFREG, stat.S_IFDIR):
        raise OSError(errno.EINVAL, "a pipe or a device, not a file", path)
    return open(path, "rb")


def _upload(url: str, data: bytes) -> None:
    def upload(filesystem: Any, path: str) -> None:
        if not filesystem.async_impl:  # Object stores have no folders, and would create a bucket.
            filesystem.makedirs(path.rpartition("/")[0], exist_ok=True)
        filesystem.pipe_file(path, data)

    remote.call(url, upload)


def _write_and_rename(path: str, chunks: Iterable[bytes | memoryview]) -> None:
    os.makedirs(os.path.dirname(os.path.abspath(path)), exist_ok=True)
    partial = f"{path}.{secrets.token_hex(4)}{PARTIAL_SUFFIX}"
    try:
        with open(partial, "wb") as file:
            file.writelines(chunks)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    finally:
        remove(partial)


def _is_dir(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # A link that loops: whoever opens it gets the reason.
        return False


def _remote_type(url: str) -> str | None:
    # fsspec's own `exists` and `isdir` take a broken connection for "no".
    try:
        return str(remote_info(url)["type"])
    except FileNotFoundError:
        return None


class SeekableFile(io.RawIOBase):
    """A subclass reads at `_position`, and moves it on."""

    _position: int
    _size: int

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._size)[whence])
        return self._position


class _RangeFile(SeekableFile):
    """A byte range of a local or remote file, seen as a file."""

    def __init__(self, location: str, offset: int, size: int) -> None:
        self._location, self._offset, self._size = location, offset, size
        self._position = 0
        # Readers go back and forth between a file's start and its index. Newest first, by position.
        self._fetched = deque([(0, b"")], _KEPT_FETCHES)

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._size:
            return 0
        for start, fetched in self._fetched:
            if 0 <= (skip := self._position - start) < len(fetched):
                break
        else:
            start, last = self._fetched[0]
            ahead = min(2 * len(last), _LARGEST_FETCH_BYTES) if self._position == start + len(last) else 0
            wanted = min(max(len(buffer), ahead, _FIRST_FETCH_BYTES), self._size - self._position)
            fetched, skip = read_range(self._location, self._offset + self._position, wanted), 0
            self._fetched.appendleft((self._position, fetched))
        data = memoryview(fetched)[skip : skip + len(buffer)]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
