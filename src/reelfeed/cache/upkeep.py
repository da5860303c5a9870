"""Looking after a cache: what it holds, whether it is sound, and what can go."""

from collections.abc import Sequence
from typing import Any

from reelfeed import storage
from reelfeed.cache import leases
from reelfeed.cache.dataset import Cache
from reelfeed.cache.folder import FORMAT_VERSION, CacheFolder, file_checksum
from reelfeed.cache.index import Index
from reelfeed.cache.manifest import (
    MANIFEST_NAME,
    SUFFIXES,
    damaged_files,
    manifest_names,
    manifest_path,
    read_manifest,
)
from reelfeed.errors import SettingsError
from reelfeed.progress import progress_bar
from reelfeed.workers import map_ahead

_VERIFY_THREADS = 8


def summarize(location: str) -> dict[str, Any]:
    folder = CacheFolder.open(location)
    sizes = folder.shard_sizes()
    headers = {name: read_manifest(folder, name) for name in manifest_names(folder)}
    return {
        "version": FORMAT_VERSION,
        "num_shards": len(sizes),
        "num_bytes": sum(sizes.values()),
        "damaged_shards": sorted(folder.damaged_shards() & sizes.keys()),
        "manifests": [
            {
                "name": name,
                "created": header["created"],
                "family": header["spec"]["family"],
                "num_samples": header["num_samples"],
                "provenance": header["provenance"],
            }
            for name, header in headers.items()
        ],
    }


def verify(location: str) -> dict[str, Any]:
    """Reads every byte. A damaged shard is marked, so that the next `encode` redoes its entries."""
    folder = CacheFolder.open(location)
    names = manifest_names(folder)
    damaged = {
        f"manifests/{file}": "Its checksum differs." for name in names for file in damaged_files(folder, name)
    }
    sound = [name for name in names if not any(name in file for file in damaged)]
    used = {shard for name in sound for shard in read_manifest(folder, name)["shards"]}
    shards = sorted((folder.shard_sizes().keys() | used) - folder.damaged_shards())

    checksums = map_ahead(file_checksum, map(folder.shard_path, shards), _VERIFY_THREADS, _VERIFY_THREADS)
    with progress_bar("Verifying", len(shards)) as advance:
        for shard, found in zip(shards, checksums, strict=True):
            if found != shard.partition("-")[2]:
                reason = "It is missing." if found is None else "Its checksum differs."
                folder.mark_damaged(shard, reason)
                damaged[f"shards/{shard}.safetensors"] = reason
            advance(1)
    for name in sound:
        for shard in Cache(location, name).unrepaired_shards():
            damaged.setdefault(
                f"shards/{shard}.safetensors", f"It is marked as damaged, and {name} needs it."
            )
    return {
        "shards_checked": len(shards),
        "damaged": [{"path": path, "reason": reason} for path, reason in damaged.items()],
    }


def collect_garbage(location: str, keep: int | None, drop: Sequence[str], dry_run: bool) -> dict[str, Any]:
    """Drops the manifests in `drop` and all but the newest `keep`, then the shards that none uses."""
    folder = CacheFolder.open(location)
    with leases.lease(folder, "gc"):
        names = manifest_names(folder)
        for name in set(drop) - set(names):
            raise SettingsError(f"{folder.root} has no manifest {name!r}. `reelfeed cache info` lists them.")
        # A writer may be about to reuse any shard, so nothing at all is safe to remove.
        if leases.is_active(folder, "writer"):
            return {"writer_running": True, "manifests_removed": [], "shards_removed": 0, "bytes_freed": 0}

        kept = [name for name in names[-(keep or len(names)) :] if name not in drop]
        used = {shard for name in kept for shard in Cache(location, name).shards}
        sizes, marked = folder.shard_sizes(), folder.damaged_shards()
        unused = {shard: size for shard, size in sizes.items() if shard not in used}
        if not dry_run:
            _remove_manifests_except(folder, kept)
            Index(folder).rewrite(removed_shards=unused)
            for shard in unused:
                storage.remove(folder.shard_path(shard))
            for shard in marked - used:
                storage.remove(folder.path("damaged", f"{shard}.txt"))
            _remove_leftovers(folder)
    return {
        "writer_running": False,
        "manifests_removed": [name for name in names if name not in kept],
        "shards_removed": len(unused),
        "bytes_freed": sum(unused.values()),
    }


def _remove_manifests_except(folder: CacheFolder, kept: Sequence[str]) -> None:
    for suffix in reversed(SUFFIXES):
        for name in filter(MANIFEST_NAME.fullmatch, folder.names("manifests", suffix=f".{suffix}")):
            if name not in kept:
                storage.remove(manifest_path(folder, name, suffix))


def _remove_leftovers(folder: CacheFolder) -> None:
    """What killed writers left."""
    for subfolder in ("shards", "index", "manifests"):
        for name in folder.names(subfolder, suffix=storage.PARTIAL_SUFFIX):
            storage.remove(folder.path(subfolder, name + storage.PARTIAL_SUFFIX))
