"""Probing files in supervised processes, many in each call."""

import contextlib
import posixpath
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from reelfeed import storage
from reelfeed.datasets.settings import ScanSettings
from reelfeed.errors import MediaError
from reelfeed.media.scanned import measure_all, slow_seconds, verify_all
from reelfeed.workers import SupervisedPool, usable_cores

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
        "has_audio": pa.bool_(),
        "audio_error": pa.string(),  # why its sound cannot be used. Its picture still can.
        "size_bytes": pa.int64(),
        "content_hash": pa.binary(16),
        "checksum": pa.uint64(),  # xxh3_64 of a remote file's bytes, if the scan read them whole
        "is_verified": pa.bool_(),  # every frame was decoded, or tried
        "reason": pa.string(),
    }
)
SOUND_COLUMNS = ("has_audio", "audio_error")  # Plans that earlier releases saved lack them.
# Part of every memo's name, so that no release reads what another remembered in another form.
PROBE_VERSION = 6
# A further column of records, for a mask that has been probed already.
MASK_PROBE = pa.field("mask_probe", pa.struct(PROBE_SCHEMA))
BATCH_FILES = 128
REMOTE_THREADS = 8

_BATCH_BYTES = 8 << 20

Probe = dict[str, Any]
"""A row of PROBE_SCHEMA. It also has `may_pass` if it failed for a cause that need not lie in the bytes."""


class File(NamedTuple):
    location: str
    stamp: str
    data: bytes | None = None  # if it has been read already


def in_batches(files: Iterable[File]) -> Iterator[list[File]]:
    """A call to a worker costs more than probing a small picture does. A large file goes alone."""
    batch: list[File] = []
    num_bytes = 0
    for file in files:
        size = storage.version_size(file.stamp)
        if batch and (len(batch) == BATCH_FILES or num_bytes + size > _BATCH_BYTES):
            yield batch
            batch, num_bytes = [], 0
        batch.append(file)
        num_bytes += size
    if batch:
        yield batch


class Prober(contextlib.ExitStack):
    """Any number of threads may use it, within its `with` block."""

    def __init__(self, settings: ScanSettings) -> None:
        super().__init__()
        self.num_processes, self.verify = settings.scan_workers or usable_cores(), settings.verify
        # Those that fetch from a store mostly wait. No process starts before it is needed.
        self._pool, self._fetching_pool = (
            self.enter_context(SupervisedPool(self.num_processes, settings.time_limit_seconds, num_threads))
            for num_threads in (1, REMOTE_THREADS)
        )

    def probe(self, files: Sequence[File]) -> list[Probe]:
        """Either all the files come with their data, or none does."""
        probes: list[Probe] = [
            {"location": location, "stamp": stamp, "size_bytes": storage.version_size(stamp)}
            for location, stamp, _ in files
        ]
        seconds = [slow_seconds(probe["size_bytes"]) for probe in probes]
        for probe, found in zip(probes, self._ask(measure_all, files, seconds), strict=True):
            probe.update(found, is_verified=False)
            if "content_hash" in found:
                probe["content_hash"] = bytes.fromhex(found["content_hash"])
        if self.verify and (sound := [place for place, probe in enumerate(probes) if "kind" in probe]):
            seconds = [
                slow_seconds(probe["size_bytes"], probe["num_frames"] * probe["height"] * probe["width"])
                for probe in map(probes.__getitem__, sound)
            ]
            verdicts = self._ask(verify_all, [files[place] for place in sound], seconds)
            for place, verdict in zip(sound, verdicts, strict=True):
                probes[place] |= verdict
        return probes

    def _ask(self, function: Callable[..., Any], files: Sequence[File], seconds: list[float]) -> list[Probe]:
        pool, name, data = self._pool, files[0].location, None
        if files[0].data is not None:  # The pool would ask a URL's store whether it caused a hang.
            name, data = posixpath.basename(name), b"".join(file.data or b"" for file in files)
        elif storage.is_remote(name):
            pool = self._fetching_pool
        try:
            named = [file[:2] for file in files]
            return list(pool.call(function, name, named, data=data, extra_seconds=sum(seconds)))
        except MediaError as error:
            if len(files) == 1:
                return [{"reason": error.reason, "may_pass": True}]
        # One of them hung or crashed the decoder.
        return [self._ask(function, [file], [extra])[0] for file, extra in zip(files, seconds, strict=True)]
