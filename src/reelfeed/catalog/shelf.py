"""Byte strings that are too large for memory together, and are read in no order.

A spilled column will not do. Each read of a memory map brings in up to megabytes around it, so a few
thousand reads make all of it the process's memory.
"""

import array
import tempfile
import weakref

import numpy as np
import pyarrow as pa

from reelfeed import storage
from reelfeed.errors import StorageError


class Shelf:
    """They lie in a temporary file without a name, and tables hold their numbers. It is for one thread."""

    def __init__(self) -> None:
        self._folder = storage.writable_cache_dir("temporary")
        self._file = tempfile.TemporaryFile(dir=self._folder, buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._ends = array.array("q", [0])

    def put(self, values: pa.Array) -> pa.Array:
        """The number of each. A null is read back as no bytes."""
        values = values.cast(pa.large_binary()).fill_null(b"")
        ends = np.frombuffer(values.buffers()[1], np.int64, len(values) + 1, 8 * values.offset)
        first, data = len(self._ends) - 1, memoryview(values.buffers()[2])[ends[0] : ends[-1]]
        try:
            self._file.seek(self._ends[-1])
            while data:
                data = data[self._file.write(data) :]
        except OSError as error:
            raise StorageError(
                f"Cannot write a temporary file in {self._folder}: {error.strerror}. The search for copies "
                "needs room there. Set REELFEED_HOME to a folder that has more."
            ) from error
        self._ends.extend((ends[1:] - ends[0] + self._ends[-1]).tolist())
        return pa.array(np.arange(first, first + len(values)))

    def __getitem__(self, number: int) -> bytes:
        self._file.seek(start := self._ends[number])
        return self._file.read(self._ends[number + 1] - start)
