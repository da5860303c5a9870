"""The files of a cache folder, and its format version."""

import json
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import xxhash

from reelfeed import storage
from reelfeed.errors import ReelfeedError, require_known_version

FORMAT_VERSION = 1
_MARKER = "reelfeed-cache.json"
_SHARD_NAME = re.compile(r"[0-9a-f]{12}-[0-9a-f]{16}")
_CHUNK_BYTES = 16 << 20


class DamagedFileError(ReelfeedError):
    def __init__(self, location: str) -> None:
        super().__init__(f"{location} is damaged. Delete it, and run `reelfeed encode` again.")


@dataclass(frozen=True)
class CacheFolder:
    root: str

    @classmethod
    def open(cls, location: str | os.PathLike[str]) -> "CacheFolder":
        folder = cls(storage.absolute(location))
        if not is_cache(folder.root):
            raise ReelfeedError(f"There is no cache at {location}. Make one with `reelfeed encode`.")
        folder.read_json(_MARKER)
        return folder

    @classmethod
    def create(cls, location: str | os.PathLike[str]) -> "CacheFolder":
        """Opens a cache, starting one if there is none."""
        folder = cls(storage.absolute(location))
        if not is_cache(folder.root):
            storage.write_bytes(folder.path(_MARKER), [json.dumps({"version": FORMAT_VERSION}).encode()])
        return cls.open(location)

    def path(self, *parts: str) -> str:
        return storage.join(self.root, *parts)

    def names(self, *parts: str, suffix: str = "") -> list[str]:
        """The names in a subfolder that end in `suffix`, without it."""
        try:
            entries = storage.list_folder(self.path(*parts))
        except FileNotFoundError:
            return []
        return [
            name.removesuffix(suffix)
            for name, _ in entries
            if name.endswith(suffix) and not name.startswith(".")
        ]

    def read_json(self, *parts: str) -> dict[str, Any]:
        location = self.path(*parts)
        try:
            content: dict[str, Any] = json.loads(storage.read_bytes(location))
            require_known_version(location, content["version"], FORMAT_VERSION)
        except (ValueError, KeyError, TypeError) as error:
            raise DamagedFileError(location) from error
        return content

    def shard_path(self, shard: str) -> str:
        return self.path("shards", f"{shard}.safetensors")

    def shard_sizes(self) -> dict[str, int]:
        """Bytes of each shard that is there."""
        # The folder may hold files of the user's, which `gc` must never take for its own.
        shards = list(filter(_SHARD_NAME.fullmatch, self.names("shards", suffix=".safetensors")))
        stamps = storage.file_versions([self.shard_path(shard) for shard in shards])
        return {
            shard: storage.version_size(stamp) for shard, stamp in zip(shards, stamps, strict=True) if stamp
        }

    def damaged_shards(self) -> set[str]:
        return set(self.names("damaged", suffix=".txt"))

    def mark_damaged(self, shard: str, reason: str) -> None:
        storage.write_bytes(self.path("damaged", f"{shard}.txt"), [reason.encode()])


def is_cache(location: str) -> bool:
    return storage.exists(storage.join(location, _MARKER))


def checksum(chunks: Iterable[bytes | memoryview]) -> str:
    digest = xxhash.xxh3_64()
    for chunk in chunks:
        digest.update(chunk)
    return digest.hexdigest()


def file_checksum(location: str) -> str | None:
    """None if the file is missing."""
    try:
        with storage.open_file(location) as file:
            return checksum(iter(lambda: file.read(_CHUNK_BYTES), b""))
    except FileNotFoundError:
        return None
