"""Stored files as memory maps, which all ranks of a machine share."""

import contextlib
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from reelfeed.storage.checksums import checksum
from reelfeed.storage.files import read_bytes
from reelfeed.storage.identity import file_versions
from reelfeed.storage.locations import is_remote
from reelfeed.storage.memo import try_to_keep, user_cache_dir

Content = NDArray[np.uint8]  # a whole file


def map_file(location: str, copies: str, is_sound: Callable[[Content], bool]) -> Content | None:
    """None if it is missing or not sound. `is_sound` may raise ValueError or KeyError in place of False.

    A file in a store is fetched once, into the subfolder `copies` of the user's cache folder.
    """
    if not is_remote(location):
        return _map(location, is_sound)
    import filelock

    version = file_versions([location])[0]
    path = str(user_cache_dir() / copies / checksum([f"{location} {version}".encode()]))
    if (mapped := _map(path, is_sound)) is not None:
        return mapped
    with contextlib.ExitStack() as stack:
        # The lock only saves downloads: without it, each rank puts the same whole file in place.
        with contextlib.suppress(OSError, NotImplementedError):
            stack.enter_context(filelock.FileLock(user_cache_dir() / f"{copies}.lock"))
        if (mapped := _map(path, is_sound)) is not None:
            return mapped
        with contextlib.suppress(FileNotFoundError, ValueError, KeyError):
            if is_sound(content := np.frombuffer(read_bytes(location), np.uint8)):
                return np.memmap(path, np.uint8, "r") if try_to_keep(path, [content.data]) else content
    return None


def _map(path: str, is_sound: Callable[[Content], bool]) -> Content | None:
    with contextlib.suppress(FileNotFoundError, NotADirectoryError, ValueError, KeyError):
        if is_sound(mapped := np.memmap(path, np.uint8, "r")):
            return mapped
    return None
