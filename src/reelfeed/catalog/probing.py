"""Probing the files that a listing names, and reading one whose copies are known."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import pyarrow.compute as pc

from reelfeed import storage
from reelfeed.datasets import ScanSettings
from reelfeed.datasets.probes import BATCH_FILES, REMOTE_THREADS, File, Probe, Prober, in_batches
from reelfeed.datasets.probes import PROBE_SCHEMA as PROBE_SCHEMA
from reelfeed.errors import MediaError, blame
from reelfeed.media.scanned import require_unchanged
from reelfeed.tables import Chunks
from reelfeed.workers import map_ahead

_CALLS_AHEAD = 1024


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


def probe_files(locations: Sequence[str], settings: ScanSettings) -> Iterator[Probe]:
    """A row of PROBE_SCHEMA for each location, in order."""
    listed = storage.listed_versions(locations)
    is_remote = any(map(storage.is_remote, locations))
    with Prober(settings) as prober:

        def probe_some(start: int) -> list[Probe]:
            some, files, probes = locations[start : start + step], [], {}
            for location in some:
                try:  # Taken first: if the file changes from here on, the next look at its version shows it.
                    files.append(File(location, listed.get(location) or _version(location)))
                except MediaError as error:
                    probes[location] = {"location": location, "is_verified": False, "reason": error.reason}
            for batch in in_batches(files):
                probes |= {probe["location"]: probe for probe in prober.probe(batch)}
            return [probes[location] for location in some]

        # Slow files gain nothing from sharing a call, and every process should get several calls.
        is_slow = is_remote or settings.verify
        step = 1 if is_slow else min(BATCH_FILES, len(locations) // (4 * prober.num_processes) + 1)
        num_threads = prober.num_processes * (REMOTE_THREADS if is_remote else 1)
        for probes in map_ahead(probe_some, range(0, len(locations), step), num_threads, _CALLS_AHEAD):
            yield from probes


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
