"""Signs of life that keep writers and `gc` out of each other's way.

Each side first takes a lease and then looks for the other's, so at least one of them sees the other. A lease
is a time that its holder keeps renewing. Locks would not do: stores have none, and those of many shared
disks hold only within one node.
"""

import contextlib
import json
import os
import secrets
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import filelock

from reelfeed import storage
from reelfeed.cache.folder import FORMAT_VERSION, CacheFolder
from reelfeed.errors import ReelfeedError, StorageError

Role = Literal["writer", "gc"]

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
    location, done = folder.path("leases", f"{secrets.token_hex(6)}.{role}"), threading.Event()
    holder = {"version": FORMAT_VERSION, "host": _host(), "pid": os.getpid(), "began": _began(os.getpid())}

    def renew() -> None:
        storage.write_bytes(location, [json.dumps(holder | {"time": time.time()}).encode()])

    def keep_renewing() -> None:
        while not done.wait(_RENEW_SECONDS):
            with contextlib.suppress(StorageError):  # The run's own writes report an outage.
                renew()

    renew()
    thread = threading.Thread(target=keep_renewing, name="reelfeed-lease", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        with contextlib.suppress(StorageError, OSError):  # Left behind, it counts for nothing in the end.
            storage.remove(location)


def is_active(folder: CacheFolder, role: Role) -> bool:
    """Whether anyone holds a lease in that role."""
    names = folder.names("leases", suffix=f".{role}")
    return any(_is_held(folder.path("leases", f"{name}.{role}")) for name in names)


def _is_held(location: str) -> bool:
    try:
        if not (
            content := storage.read_bytes(location)
        ):  # On a disk, version 1 held a lock on an empty file.
            with filelock.FileLock(location, blocking=False):
                return False
        holder = json.loads(content)
        if isinstance(holder, float):  # In a store, it wrote only the time.
            holder = {"host": None, "time": holder}
        # On its own host, a killed run need not be waited for.
        if holder["host"] and holder["host"] == _host():
            return bool(_began(holder["pid"]) == holder["began"])
        return bool(time.time() - holder["time"] < _EXPIRY_SECONDS)
    except filelock.Timeout:
        return True
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return False


def _host() -> str | None:
    """Is equal for processes that can see each other. Only Linux says which those are."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {os.readlink('/proc/self/ns/pid')} {os.getuid()}"
    except OSError:
        return None


def _began(pid: int) -> str | None:
    """When the process began, which tells it from a later one with its id. None if it is gone."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return None
    return None if fields[0] == "Z" else fields[19]
