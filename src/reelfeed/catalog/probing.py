"""Probing files in supervised processes."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from reelfeed import storage
from reelfeed.datasets import ScanSettings
from reelfeed.errors import MediaError, blame
from reelfeed.media.scanned import find_damage, measure, require_unchanged, slow_seconds
from reelfeed.tables import Chunks
from reelfeed.workers import SupervisedPool, map_ahead, usable_cores

PROBE_SCHEMA = pa.schema(
    {
        "location": pa.string(),
        "stamp": pa.string(),  # the file's version, from `storage.file_version`
        "kind": pa.string(),
        "width": pa.int32(),
        "height": pa.int32(),
        "num_frames": pa.int64(),
        "rate_num": pa.int64(),
        "rate_den": pa.int64(),
        "duration_num": pa.int64(),
        "duration_den": pa.int64(),
        "size_bytes": pa.int64(),
        "content_hash": pa.binary(16),
        "checksum": pa.uint64(),  # xxh3_64 of a remote file's bytes, if the scan read them whole
        "is_verified": pa.bool_(),  # every frame was decoded, or tried
        "reason": pa.string(),
    }
)

_REMOTE_THREADS = 8
_FILES_AHEAD = 4096


def read_any_copy(files: Chunks, row: int, read: Callable[[str], object], is_mask: bool = False) -> None:
    """Calls `read` with a row's location or, if that file has gone or changed, with an equal file's.

    Equal files share a cache entry, so the loss of the one that was to be read would cost them all.
    """
    names = ("mask_location", "mask_hash") if is_mask else ("location", "content_hash")
    location, content_hash = (column[0] for column in files.take([row], *names).columns)
    try:
        read(location.as_py())
    except MediaError:
        locations, hashes = files.select(*names).columns
        copies = pc.unique(locations.filter(pc.equal(hashes, content_hash))).to_pylist()
        for copy in copies if len(copies) > 1 else ():
            with contextlib.suppress(MediaError):
                require_unchanged(copy, None, content_hash.as_py().hex())
                break
        else:
            raise
        if copy == location.as_py():  # The fault lies in the content, which they all have.
            raise
        read(copy)


def probe_files(locations: Sequence[str], settings: ScanSettings) -> Iterator[dict[str, Any]]:
    """A row of PROBE_SCHEMA for each location, in order."""
    num_threads = _REMOTE_THREADS if any(map(storage.is_remote, locations)) else 1
    with SupervisedPool(
        settings.scan_workers or usable_cores(), settings.time_limit_seconds, num_threads
    ) as pool:
        yield from map_ahead(
            lambda location: _probe_row(pool, location, settings.verify),
            locations,
            pool.capacity,
            _FILES_AHEAD,
        )


def _probe_row(pool: SupervisedPool, location: str, verify: bool) -> dict[str, Any]:
    row: dict[str, Any] = {"location": location, "is_verified": False}
    try:
        # Taken first: if the file changes from here on, the next look at its version shows it.
        row["stamp"] = _version(location)
        row["size_bytes"] = storage.version_size(row["stamp"])
        row |= pool.call(measure, location, row["stamp"], extra_seconds=slow_seconds(row["size_bytes"]))
        row["content_hash"] = bytes.fromhex(row["content_hash"])
        if verify:
            seconds = slow_seconds(row["size_bytes"], row["num_frames"] * row["height"] * row["width"])
            row |= {"reason": pool.call(find_damage, location, extra_seconds=seconds), "is_verified": True}
    except MediaError as error:
        row["reason"] = error.reason
    return row


def _version(location: str) -> str:
    try:
        return storage.file_version(location)
    except FileNotFoundError:
        raise MediaError(
            location, "It is missing, or is a broken link. Restore it or correct its path."
        ) from None
    except OSError as error:
        raise blame(location, error) from error
    except ValueError as error:  # A listed path may hold a character that no path can.
        raise MediaError(location, f"It cannot be opened ({error}). Check its path.") from error
