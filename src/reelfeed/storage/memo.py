"""What is slow to work out and safe to lose, kept in the user's cache folder.

Losing an entry costs only time, so a fault here never stops the work: an entry that is missing or damaged is
worked out again, and one that cannot be written brings a warning.
"""

import contextlib
import functools
import logging
import os
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import xxhash

from reelfeed.errors import StorageError
from reelfeed.storage.files import write_bytes

if TYPE_CHECKING:
    import pyarrow as pa

_SUFFIX = ".memo"
_CHECKSUM_BYTES = 8

_log = logging.getLogger(__name__)


def user_cache_dir() -> Path:
    """Where reelfeed keeps what it can work out again, such as probes."""
    import platformdirs

    return Path(os.environ.get("REELFEED_HOME") or platformdirs.user_cache_dir("reelfeed"))


def writable_cache_dir(name: str) -> Path:
    """A subfolder for what has to lie on a disk: of the user's cache folder, or else of the temporary one."""
    folder = user_cache_dir() / name
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        _warn_once(user_cache_dir(), error.strerror)
        # The same for all ranks and runs, as catalogs name the files in it.
        user = os.getuid() if hasattr(os, "getuid") else 0
        spare = Path(tempfile.gettempdir()) / f"reelfeed-{user}"
        spare.mkdir(0o700, exist_ok=True)
        if spare.lstat().st_uid != user:
            raise StorageError(
                f"{spare} is another user's. Set REELFEED_HOME to a folder with room."
            ) from error
        (folder := spare / name).mkdir(exist_ok=True)
    return folder


def disk_cached(
    folder: str, key: object, build: Callable[[], bytes], is_current: Callable[[bytes], bool] | None = None
) -> bytes:
    """What `build` returned for this key before, in any process, or else what it returns now.

    The `repr` of `key` must cover all that the result depends on, such as a file's version.
    """
    name = xxhash.xxh3_128_hexdigest(ascii(key).encode())
    memo = DiskMemo(f"{folder}/{name[:2]}")
    data = memo.read(name)
    if data is None or (is_current and not is_current(data)):
        memo.write(name, data := build())
    return data


class DiskMemo:
    """Named entries in one subfolder of the user's cache folder, each stored behind its checksum."""

    def __init__(self, folder: str) -> None:
        self._folder = user_cache_dir() / folder

    def names(self) -> list[str]:
        return [path.stem for path in self._folder.glob(f"*{_SUFFIX}")]

    def read(self, name: str) -> bytes | None:
        with contextlib.suppress(OSError), open(self._path(name), "rb") as file:
            checksum, data = file.read(_CHECKSUM_BYTES), file.read()
            if checksum == xxhash.xxh3_64_digest(data):
                return data
        return None

    def map(self, name: str) -> "pa.Buffer | None":
        """As `read`, but in memory that processes share. Unlike Python's maps, it keeps no file open."""
        import pyarrow as pa

        if self.read(name) is not None:
            with contextlib.suppress(OSError), pa.memory_map(self._path(name)) as file:
                return file.read_buffer()[_CHECKSUM_BYTES:]
        return None

    def write(self, name: str, data: bytes | memoryview) -> bool:
        """Returns whether the entry was stored."""
        return try_to_keep(self._path(name), [xxhash.xxh3_64_digest(data), data])

    def remove(self, names: Iterable[str]) -> None:
        for name in names:
            with contextlib.suppress(OSError):
                os.remove(self._path(name))

    def _path(self, name: str) -> str:
        return str(self._folder / f"{name}{_SUFFIX}")


def try_to_keep(path: str, chunks: Iterable[bytes | memoryview]) -> bool:
    """Writes a file in the user's cache folder, and returns whether that worked."""
    try:
        write_bytes(path, chunks)
    except StorageError as error:
        _warn_once(user_cache_dir(), getattr(error.__cause__, "strerror", None))
        return False
    return True


@functools.cache
def _warn_once(home: Path, cause: str | None) -> None:
    _log.warning(
        "Cannot write to %s (%s), so later runs repeat this work. Set REELFEED_HOME to a folder with room.",
        home,
        cause,
    )
