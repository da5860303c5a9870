"""Probes remembered between scans, in the user's cache folder."""

import contextlib
import logging
import os
import time

import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from reelfeed import media, storage
from reelfeed.catalog.probing import PROBE_SCHEMA
from reelfeed.errors import StorageError
from reelfeed.tables import concat, parquet_bytes, read_parquet

# Part of the folder's name, so that no release reads what another remembered in another form.
_FORMAT_VERSION = 1
_MOST_PARTS = 8

_log = logging.getLogger(__name__)


class ProbeMemory:
    """The probes of one dataset. Losing them costs time only, so a fault here never stops a scan."""

    def __init__(self, root: str) -> None:
        name = f"v{_FORMAT_VERSION}.{media.DECODE_VERSION}-{xxhash.xxh3_64_hexdigest(os.fsencode(root))}"
        self._folder = storage.user_cache_dir() / "probes" / name

    def recall(self, locations: pa.Array, verified: bool) -> pa.Table:
        """The probes of those locations whose files have not changed since."""
        probes = self._read_newest()
        probes = probes.filter(pc.is_in(probes["location"], locations))
        if verified:
            probes = probes.filter(probes["is_verified"])
        stamps = pa.array(storage.file_versions(probes["location"].to_pylist()), pa.string())
        return probes.filter(pc.equal(probes["stamp"], stamps))

    def add(self, probes: pa.Table) -> None:
        # A failed probe is tried again, as its cause may pass. Damage that decoding found does not.
        self._write(probes.filter(pc.or_(pc.is_null(probes["reason"]), probes["is_verified"])))

    def _read_newest(self) -> pa.Table:
        parts = sorted(self._folder.glob("*.parquet"), reverse=True)
        tables = []
        for part in parts:
            with contextlib.suppress(OSError, pa.ArrowException):
                tables.append(read_parquet(str(part)))
        probes = concat(PROBE_SCHEMA, tables)
        if len(parts) > 1:
            probes = probes.take(pc.index_in(pc.unique(probes["location"]), probes["location"]))
        if len(parts) > _MOST_PARTS and self._write(probes):
            for part in parts:
                part.unlink(missing_ok=True)
        return probes

    def _write(self, probes: pa.Table) -> bool:
        try:
            if len(probes):
                path = self._folder / f"{time.time_ns()}-{os.getpid()}.parquet"
                storage.write_bytes(str(path), [parquet_bytes(probes)])
        except StorageError as error:
            _log.warning(
                "Probes are not remembered (%s). Set REELFEED_HOME to a folder with room.", error.__cause__
            )
            return False
        return True
