"""Looking after a cache: what it holds, whether it is sound, and what can go."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from reelfeed import storage
from reelfeed.cache import leases, manifest
from reelfeed.cache.dataset import Cache
from reelfeed.cache.folder import FORMAT_VERSION, MISSING, CacheFolder
from reelfeed.cache.index import Index, check_shard, checksum_rows, shards_of, write_part
from reelfeed.cache.joining import awaits_join, parts_with_failures
from reelfeed.cache.manifest import CHECKSUMS, damaged_files, manifest_names, read_manifest
from reelfeed.cache.parts import LATEST, Job
from reelfeed.errors import DamagedError, SettingsError, StorageError
from reelfeed.progress import progress_bar
from reelfeed.workers import map_ahead

_OFFSET_BITS = 38  # Far more than any shard needs.
_VERIFY_THREADS = 8
_SHARDS_PER_INDEX_FILE = 1000

_log = logging.getLogger(__name__)


def summarize(location: str) -> dict[str, Any]:
    folder = CacheFolder.open(location)
    sizes = folder.shard_sizes()
    headers, damaged = {}, []
    for name in manifest_names(folder, manifest.SUFFIXES):
        try:
            headers[name] = read_manifest(folder, name)
        except DamagedError:
            damaged.append(name)
    return {
        "version": max((header["version"] for header in headers.values()), default=FORMAT_VERSION),
        "damaged_manifests": damaged,
        "num_shards": len(sizes),
        "num_bytes": sum(sizes.values()),
        "damaged_shards": sorted(folder.damaged_shards() & sizes.keys()),
        "manifests": [
            {
                "name": name,
                "created": header["created"],
                "family": header["spec"] and header["spec"]["family"],
                "num_samples": header["num_samples"],
                "provenance": header["provenance"],
            }
            for name, header in headers.items()
        ],
        "parts": [
            {
                "name": job.name,
                "num_parts": job.num_parts,
                "missing": job.missing(),
                "with_failures": parts_with_failures(job),
                "awaits_join": awaits_join(job),
            }
            for job in Job.all_in(folder)
        ],
    }


def verify(location: str) -> dict[str, Any]:
    """Reads every byte, and marks each shard as damaged or sound, so that `encode` knows what to redo.

    It also rebuilds what follows from the shards: the index, and the checksums of manifests' tensors.
    """
    try:
        folder = CacheFolder.open(location)
    except DamagedError:
        folder = CacheFolder.create(location)
    faults = {name: damaged_files(folder, name) for name in manifest_names(folder, manifest.SUFFIXES)}
    sound = [name for name, files in faults.items() if set(files) <= {f"{name}.{CHECKSUMS}"}]
    used = {shard for name in sound for shard in read_manifest(folder, name)["shards"]}
    damaged, of_parts = _check_parts(folder)
    shards = sorted(folder.shard_sizes().keys() | used | of_parts.keys())
    was_marked, reasons = folder.damaged_shards(), _check_shards(folder, shards)

    needed = {shard: f"Part {of_parts[shard]}" for shard in of_parts}  # for each shard in use, by what
    index = functools.cache(lambda: Index(folder))
    for name in sound:
        with _if_writable():
            _complete_checksums(folder, name, index)
            faults[name] = []
        cache = Cache(location, name, checksums=False)
        needed |= dict.fromkeys(cache.shards_in_use(reasons), f"The manifest {name}")
    damaged |= {
        f"manifests/{file}": "It is damaged or missing." for files in faults.values() for file in files
    }
    # One whose entries have all been encoded again is no longer a fault.
    for shard in sorted(reasons.keys() & (needed.keys() | reasons.keys() - was_marked)):
        damaged[f"shards/{shard}.safetensors"] = reasons[shard] + (
            f" {needed[shard]} needs it." if shard in needed else ""
        )
    return {
        "shards_checked": len(shards),
        "damaged": [{"path": path, "reason": reason} for path, reason in damaged.items()],
    }


def _check_parts(folder: CacheFolder) -> tuple[dict[str, str], dict[str, str]]:
    """Why files of parts are damaged, and for each shard of their last results, a part that uses it."""
    damaged, users = {}, dict[str, str]()
    try:
        Job.latest(folder)
    except DamagedError:
        damaged["/".join(LATEST)] = "It is damaged. Run any part again."
    for job in Job.all_in(folder):
        newest = job.newest()
        for result in job.results():
            part, files = f"{result.part}/{job.num_parts}", damaged_files(job.folder, result.name)
            for file in files:
                damaged[f"parts/{job.name}/manifests/{file}"] = (
                    f"It is damaged or missing. Run part {part} again."
                )
            if not files and result in newest.get(result.part, ()):
                users |= dict.fromkeys(read_manifest(job.folder, result.name)["shards"], part)
    return damaged, users


def _check_shards(folder: CacheFolder, shards: Sequence[str]) -> dict[str, str]:
    """Why each damaged shard is so. The index gains the checksums of sound ones, a few at a time."""
    table = Index(folder).table
    has_checksums = shards_of(table.filter(table["checksums"].is_valid()))
    marked, reasons = set(folder.names("damaged", suffix=".txt")), {}

    upgraded: list[pa.Table] = []

    def save_upgraded() -> None:
        if upgraded:
            write_part(folder, pa.concat_tables(upgraded).combine_chunks())
            upgraded.clear()

    def check(shard: str) -> pa.Table | str:
        try:
            return check_shard(folder, shard)
        except FileNotFoundError:
            return MISSING
        except ValueError as error:
            return str(error)

    with progress_bar("Verifying", len(shards)) as advance:
        for shard, found in zip(
            shards, map_ahead(check, shards, _VERIFY_THREADS, _VERIFY_THREADS), strict=True
        ):
            with _if_writable():
                if isinstance(found, str):
                    reasons[shard] = found
                    folder.mark_damaged(shard, found)
                else:
                    if shard in marked:
                        folder.unmark(shard)
                    if shard not in has_checksums:
                        upgraded.append(found)
                    if len(upgraded) >= _SHARDS_PER_INDEX_FILE:
                        save_upgraded()
            advance(1)
    with _if_writable():
        save_upgraded()
    return reasons


def _complete_checksums(folder: CacheFolder, name: str, index: Callable[[], Index]) -> None:
    """Writes a manifest's checksums from the index, unless they are sound and all known."""
    header = read_manifest(folder, name)
    with contextlib.suppress(DamagedError):
        if (known := manifest.read_checksums(folder, name, header)) is not None and known[:, 0].all():
            return
    # Entries are matched by their places, since two shards may hold one key with different bits.
    arrays, table = manifest.read_arrays(folder, name, None), index().table
    numbers = pc.index_in(table["shard"], pa.array(header["shards"])).cast(pa.int64())
    places = pc.add(pc.shift_left(numbers, _OFFSET_BITS), table["offset"])
    wanted = (arrays["entry_shard"].astype(np.int64) << _OFFSET_BITS) + arrays["entry_offset"]
    chunks = manifest.serialize_checksums(name, checksum_rows(table.take(pc.index_in(wanted, places))))
    storage.write_bytes(manifest.manifest_path(folder, name, CHECKSUMS), chunks)


@contextlib.contextmanager
def _if_writable() -> Iterator[None]:
    try:
        yield
    except (StorageError, PermissionError) as error:
        _log.warning("Warning: what `verify` found cannot be recorded. %s", error)


def collect_garbage(location: str, keep: int | None, drop: Sequence[str], dry_run: bool) -> dict[str, Any]:
    """Drops the manifests in `drop` and all but the newest `keep`, then the shards that none uses.

    The parts of a job go only if `drop` names it, since a training run may have begun on some of them.
    """
    folder = CacheFolder.open(location)
    with leases.lease(folder, "gc"):
        names = manifest_names(folder, manifest.SUFFIXES)
        jobs = Job.all_in(folder)
        for name in set(drop) - {*names, *(job.name for job in jobs)}:
            raise SettingsError(f"{folder.root} has no manifest {name!r}. `reelfeed cache info` lists them.")
        # A writer may be about to reuse any shard, so nothing at all is safe to remove.
        if leases.is_active(folder, "writer"):
            return {"writer_running": True, "manifests_removed": [], "shards_removed": 0, "bytes_freed": 0}

        for job in jobs:
            if job.name in drop and awaits_join(job):
                raise SettingsError(
                    f"The parts {job.name} are finished but not joined, so dropping them would lose all that "
                    "they encoded. Run any of them again first, which joins them."
                )
        kept = [name for name in names[-(keep or len(names)) :] if name not in drop]
        for name in kept:
            for file in damaged_files(folder, name):
                raise DamagedError(
                    f"{folder.path('manifests', file)} is damaged or missing, so `gc` cannot tell "
                    "what is in use, and has removed nothing. Encode that data again. If it is still named "
                    "then, give it up with "
                    f"`drop={name}`."
                )
        used = {shard for name in kept for shard in Cache(location, name, checksums=False).shards}
        sizes, marked = folder.shard_sizes(), folder.damaged_shards()
        for job in jobs:
            if job.name not in drop:
                used |= {shard for header in job.headers(job.results()) for shard in header["shards"]}
                awaited = set(map(job.writer, job.missing()))  # A part that is requeued goes on from these.
                used |= {shard for shard in sizes if shard.partition("-")[0] in awaited}
        unused = {shard: size for shard, size in sizes.items() if shard not in used}
        if not dry_run:
            manifest.remove_manifests_except(folder, kept)
            for job in jobs:
                if job.name in drop:
                    job.remove()
            Index(folder).rewrite(removed_shards=unused)
            for shard in unused:
                storage.remove(folder.shard_path(shard))
            for shard in marked - used:
                folder.unmark(shard)
            _remove_leftovers(folder)
    return {
        "writer_running": False,
        "manifests_removed": [name for name in names if name not in kept]
        + [job.name for job in jobs if job.name in drop],
        "parts_kept": [job.name for job in jobs if job.name not in drop],
        "shards_removed": len(unused),
        "bytes_freed": sum(unused.values()),
    }


def _remove_leftovers(folder: CacheFolder) -> None:
    """What killed writers left."""
    for subfolder in ("shards", "index", "manifests"):
        for name in folder.names(subfolder, suffix=storage.PARTIAL_SUFFIX):
            storage.remove(folder.path(subfolder, name + storage.PARTIAL_SUFFIX))
