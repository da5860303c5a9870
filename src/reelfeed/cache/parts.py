"""What the independent jobs of one `encode` leave in a cache: a manifest of its own for each finished part.

Those lie in `parts/<job>/`, where nothing takes them for a whole. `joining` makes one manifest of them.
"""

import collections
import contextlib
import dataclasses
import json
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from reelfeed import storage
from reelfeed.cache import manifest
from reelfeed.cache.folder import FORMAT_VERSION, JOB_DIGITS, CacheFolder
from reelfeed.errors import DamagedError
from reelfeed.workers import map_ahead

MOST_PARTS = 10**6  # The rest of a manifest's number counts how often its part had another result.
JOB_NAME = re.compile(r"([1-9]\d{0,6})-[0-9a-f]{16}")
LATEST = ("parts", "latest.json")
_READ_THREADS = 16
_MOST_RANGES_NAMED = 50


class Result(NamedTuple):
    """What one run of a part came to. Running it again gives a later one, if anything has changed."""

    part: int
    attempt: int
    name: str


@dataclasses.dataclass(frozen=True)
class Job:
    """One plan for one model, in one number of parts."""

    cache: CacheFolder
    name: str

    @classmethod
    def of(cls, cache: CacheFolder, num_parts: int, identity: Sequence[object]) -> "Job":
        return cls(cache, f"{num_parts}-{storage.checksum([json.dumps([num_parts, *identity]).encode()])}")

    @classmethod
    def all_in(cls, cache: CacheFolder) -> list["Job"]:
        return [cls(cache, name) for name in cache.names("parts") if JOB_NAME.fullmatch(name)]

    @classmethod
    def latest(cls, cache: CacheFolder) -> "Job | None":
        """The one that was at work last, unless a whole manifest has been written since."""
        if not storage.exists(cache.path(*LATEST)):
            return None
        try:
            if JOB_NAME.fullmatch(name := str(cache.read_json(*LATEST).get("job"))):
                return cls(cache, name)
        except DamagedError as error:
            if isinstance(error.__cause__, FileNotFoundError):  # Its parts have just been joined.
                return None
        raise cache.damaged(cache.path(*LATEST))

    @property
    def num_parts(self) -> int:
        return int(self.name.partition("-")[0])

    @property
    def folder(self) -> CacheFolder:
        return CacheFolder(self.cache.path("parts", self.name))

    def writer(self, part: int) -> str:
        """How the names of a part's shards begin."""
        return f"{self.name[-JOB_DIGITS:]}{part:05x}"

    def announce(self) -> None:
        """From now on, the cache does not open as some earlier manifest."""
        content = [json.dumps({"version": FORMAT_VERSION, "job": self.name}).encode()]
        storage.write_bytes(self.folder.path("begun"), [])
        storage.write_bytes(self.cache.path(*LATEST), content)

    def withdraw(self) -> None:
        with contextlib.suppress(DamagedError):
            if Job.latest(self.cache) == self:
                storage.remove(self.cache.path(*LATEST))

    def results(self) -> list[Result]:
        """Oldest first. A part that is run twice at once may have two of one attempt."""
        names = manifest.manifest_names(self.folder)
        found = (Result(*divmod(manifest.number_of(name), MOST_PARTS)[::-1], name) for name in names)
        return [each for each in found if each.part < self.num_parts and each.attempt]

    def newest(self) -> dict[int, list[Result]]:
        """For each finished part in order, the results of its last attempt."""
        by_part = collections.defaultdict(list)
        for result in self.results():
            by_part[result.part].append(result)
        return {
            part: [each for each in by_part[part] if each.attempt == by_part[part][-1].attempt]
            for part in sorted(by_part)
        }

    def missing(self) -> list[int]:
        return sorted(set(range(self.num_parts)) - self.newest().keys())

    def record(self, part: int, draft: manifest.Draft) -> None:
        """Makes a part finished. Earlier results stay if they are sound, as a training run may be on them."""
        earlier = [each for each in self.results() if each.part == part]
        for result in earlier:
            if manifest.damaged_files(self.folder, result.name):
                if result.name.endswith(draft.digest):
                    draft.store(self.folder, result.name)
                else:
                    manifest.remove_manifest(self.folder, result.name)
        attempt = earlier[-1].attempt if earlier else 0
        if [each.name[-16:] for each in earlier if each.attempt == attempt] != [draft.digest]:
            draft.store(self.folder, f"{(attempt + 1) * MOST_PARTS + part}-{draft.digest}")

    def headers(self, results: Sequence[Result]) -> list[dict[str, Any]]:
        def read(result: Result) -> dict[str, Any]:
            with self.reading(result):
                return manifest.read_manifest(self.folder, result.name)

        return list(map_ahead(read, results, _READ_THREADS, _READ_THREADS))

    @contextlib.contextmanager
    def reading(self, result: Result) -> Iterator[None]:
        try:
            yield
        except DamagedError as error:
            raise DamagedError(
                f"The manifest of part {result.part}/{self.num_parts} in {self.folder.root} is damaged. Run "
                "that part again, which encodes only what is lost."
            ) from error

    def remove(self) -> None:
        self.withdraw()
        manifest.remove_manifests_except(self.folder, ())
        for subfolder in (("manifests",), ()):
            for name in set(self.folder.names(*subfolder)) - {"manifests"}:
                storage.remove(self.folder.path(*subfolder, name))
            if not storage.is_remote(self.folder.root):
                with contextlib.suppress(OSError):
                    os.rmdir(self.folder.path(*subfolder))


def withdraw_all(cache: CacheFolder) -> None:
    """After a manifest was written without parts, which the cache then opens as."""
    if storage.exists(cache.path(*LATEST)):
        storage.remove(cache.path(*LATEST))


def as_ranges(parts: Sequence[int], most: int | None = _MOST_RANGES_NAMED) -> str:
    """Such as `0-3,7`, which `sbatch --array` takes."""
    runs = np.split(np.array(parts), np.flatnonzero(np.diff(parts) != 1) + 1) if parts else []
    named = ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs[:most])
    return named + (" and more, which `reelfeed cache info` lists" if most and len(runs) > most else "")
