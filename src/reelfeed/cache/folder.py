"""The files of a cache folder, and its format version."""

import contextlib
import json
import os
import re
from dataclasses import dataclass
from typing import Any

from reelfeed import storage
from reelfeed.errors import DamagedError, ReelfeedError, require_known_version

FORMAT_VERSION = 2
MISSING = "It is missing."
JOB_DIGITS = 7  # Of the 12 with which the name of a shard begins. The others count parts.
_MARKER = "reelfeed-cache.json"
_SHARD_NAME = re.compile(r"[0-9a-f]{12}-[0-9a-f]{16}")


@dataclass(frozen=True)
class CacheFolder:
    root: str
    writer: str = ""
    """For a part of a job: how its shards' names begin. It does not look at the job's other parts."""

    @classmethod
    def open(cls, location: str | os.PathLike[str]) -> "CacheFolder":
        folder = cls(storage.absolute(location))
        if not is_cache(folder.root) and not _has_shards(folder.root):
            raise ReelfeedError(f"There is no cache at {location}. Make one with `reelfeed encode`.")
        folder.read_json(_MARKER)
        return folder

    @classmethod
    def create(cls, location: str | os.PathLike[str]) -> "CacheFolder":
        """Opens a cache, starting one if there is none."""
        folder = cls(storage.absolute(location))
        try:
            folder.read_json(_MARKER)
        except DamagedError:
            storage.write_bytes(folder.path(_MARKER), [json.dumps({"version": FORMAT_VERSION}).encode()])
        return folder

    def damaged(self, location: str, what: str = "is damaged or missing") -> DamagedError:
        return DamagedError(
            f"{location} {what}. Run `reelfeed cache verify {self.root}`, and then the `encode` or `train` "
            "that made the cache, which redoes only what is damaged."
        )

    def path(self, *parts: str) -> str:
        return storage.join(self.root, *parts)

    def names(self, *parts: str, suffix: str = "") -> list[str]:
        """The names in a subfolder that end in `suffix`, without it."""
        try:
            entries = storage.list_folder(self.path(*parts))
        except (FileNotFoundError, NotADirectoryError):
            return []
        return [
            name.removesuffix(suffix)
            for name, _ in entries
            if name.endswith(suffix) and not name.startswith(".")
        ]

    def read_json(self, *parts: str, newest: int = FORMAT_VERSION) -> dict[str, Any]:
        location = self.path(*parts)
        try:
            content: dict[str, Any] = json.loads(storage.read_bytes(location))
            require_known_version(location, content["version"], newest, is_file=True)
        except (FileNotFoundError, ValueError, KeyError, TypeError, RecursionError) as error:
            raise self.damaged(location) from error
        return content

    def shard_path(self, shard: str) -> str:
        return self.path("shards", f"{shard}.safetensors")

    def is_of_other_part(self, name: str) -> bool:
        """Of a shard or a file of the index."""
        return (
            bool(self.writer)
            and name.startswith(self.writer[:JOB_DIGITS])
            and not name.startswith(self.writer)
        )

    def shard_sizes(self) -> dict[str, int]:
        """Bytes of each shard that is there."""
        # The folder may hold files of the user's, which `gc` must never take for its own.
        shards = list(filter(_SHARD_NAME.fullmatch, self.names("shards", suffix=".safetensors")))
        shards = [shard for shard in shards if not self.is_of_other_part(shard)]
        stamps = storage.file_versions([self.shard_path(shard) for shard in shards])
        return {
            shard: storage.version_size(stamp) for shard, stamp in zip(shards, stamps, strict=True) if stamp
        }

    def damaged_shards(self) -> set[str]:
        """Those that are marked, except any that were only missing and are back."""
        marked = set(filter(_SHARD_NAME.fullmatch, self.names("damaged", suffix=".txt")))
        for shard in marked.intersection(self.names("shards", suffix=".safetensors") if marked else ()):
            with contextlib.suppress(FileNotFoundError):
                if storage.read_bytes(self._mark_path(shard)) == MISSING.encode():
                    marked.remove(shard)
        return marked

    def mark_damaged(self, shard: str, reason: str) -> None:
        storage.write_bytes(self._mark_path(shard), [reason.encode()])

    def unmark(self, shard: str) -> None:
        storage.remove(self._mark_path(shard))

    def _mark_path(self, shard: str) -> str:
        return self.path("damaged", f"{shard}.txt")


def is_cache(location: str) -> bool:
    """On a disk, one that has lost its marker counts too. Not every URL can be listed."""
    if storage.is_pattern(location):  # A list of tars may be longer than any store lets a name be.
        return False
    return storage.exists(storage.join(location, _MARKER)) or (
        os.path.isdir(location) and _has_shards(location)
    )


def _has_shards(location: str) -> bool:
    return any(map(_SHARD_NAME.fullmatch, CacheFolder(location).names("shards", suffix=".safetensors")))
