"""Signs of life that keep writers and `gc` out of each other's way.

Each side first takes a lease and then looks for the other's, so at least one of them sees the other.
"""

import contextlib
import os
import secrets
import threading
import time
from collections.abc import Iterator
from typing import Literal

import filelock

from reelfeed import storage
from reelfeed.cache.folder import CacheFolder
from reelfeed.errors import ReelfeedError, StorageError

Role = Literal["writer", "gc"]

# A store has no locks. There, a lease is a time that its holder keeps renewing.
_RENEW_SECONDS = 30
_EXPIRY_SECONDS = 600


@contextlib.contextmanager
def writing(folder: CacheFolder) -> Iterator[None]:
    """Protects the shards that a run writes or reuses, until its manifest does."""
    with lease(folder, "writer"):
        if is_active(folder, "gc"):
            raise ReelfeedError(
                f"`reelfeed cache gc` is at work on {folder.root}. Run again when it is done."
            )
        yield


@contextlib.contextmanager
def lease(folder: CacheFolder, role: Role) -> Iterator[None]:
    location = folder.path("leases", f"{secrets.token_hex(6)}.{role}")
    try:
        with _renewed(location) if storage.is_remote(location) else _locked(location):
            yield
    finally:
        with contextlib.suppress(StorageError, OSError):  # Left behind, it counts for nothing in the end.
            storage.remove(location)


def is_active(folder: CacheFolder, role: Role) -> bool:
    """Whether anyone holds a lease in that role."""
    names = folder.names("leases", suffix=f".{role}")
    return any(_is_held(folder.path("leases", f"{name}.{role}")) for name in names)


def _is_held(location: str) -> bool:
    try:
        if storage.is_remote(location):
            return time.time() - float(storage.read_bytes(location)) < _EXPIRY_SECONDS
        with filelock.FileLock(location, blocking=False):
            return False
    except filelock.Timeout:
        return True
    except FileNotFoundError:
        return False


@contextlib.contextmanager
def _locked(path: str) -> Iterator[None]:
    lock = filelock.FileLock(path)
    try:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        lock.acquire()
    except OSError as error:
        raise storage.write_error(path, error) from error
    try:
        yield
    finally:
        lock.release()


@contextlib.contextmanager
def _renewed(url: str) -> Iterator[None]:
    done = threading.Event()

    def keep_renewing() -> None:
        while not done.wait(_RENEW_SECONDS):
            with contextlib.suppress(StorageError):  # The run's own writes report an outage.
                storage.write_bytes(url, [str(time.time()).encode()])

    storage.write_bytes(url, [str(time.time()).encode()])
    thread = threading.Thread(target=keep_renewing, name="reelfeed-lease", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
