"""Checksums of bytes and of files, and the list of them that a folder of weights carries."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path

import xxhash

from reelfeed.storage.files import open_file, write_bytes

CHECKSUMS_FILE = "checksums.json"
_LIST_VERSION = 1
_CHUNK_BYTES = 1 << 20  # It is still in the CPU's cache when it is hashed.


def checksum(chunks: Iterable[bytes | memoryview]) -> str:
    digest = xxhash.xxh3_64()
    for chunk in chunks:
        digest.update(chunk)
    return digest.hexdigest()


def file_checksum(location: str) -> str | None:
    """None if the file is missing."""
    try:
        with open_file(location) as file:
            return checksum(iter(lambda: file.read(_CHUNK_BYTES), b""))
    except FileNotFoundError:
        return None


def checksums_of(folder: Path, paths: Iterable[Path]) -> dict[str, str | None]:
    """Of these files, and of all files in those that are folders, by their names within `folder`."""
    files = (file for path in paths for file in (sorted(path.rglob("*")) if path.is_dir() else [path]))
    return {
        each.relative_to(folder).as_posix(): file_checksum(str(each)) for each in files if not each.is_dir()
    }


def write_checksums(folder: Path, checksums: Mapping[str, str | None]) -> None:
    listing = {"version": _LIST_VERSION, "xxh3_64": dict(checksums)}
    write_bytes(str(folder / CHECKSUMS_FILE), [json.dumps(listing, indent=1).encode()])


def find_damage(folder: Path, paths: Iterable[Path]) -> str | None:
    """What is wrong with these files, by the folder's list. None if nothing is, or if it has no list."""
    try:
        listing = json.loads((folder / CHECKSUMS_FILE).read_bytes())
        if listing["version"] > _LIST_VERSION:
            return f"{CHECKSUMS_FILE} has the version {listing['version']}, which needs a later reelfeed"
        expected = dict(listing["xxh3_64"])
    except FileNotFoundError:
        return None
    except (ValueError, KeyError, TypeError, RecursionError):
        return f"{CHECKSUMS_FILE} is unreadable"
    for name, found in checksums_of(folder, paths).items():
        if found is None:
            return f"{name} is missing"
        if found != expected.get(name):
            return f"{name} does not match {CHECKSUMS_FILE}"
    return None
