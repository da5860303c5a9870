"""Arrow tables to and from Parquet bytes and NumPy, and tables that are too large for memory."""

import contextlib
import itertools
import mmap
import tempfile
import weakref
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from reelfeed import storage
from reelfeed.errors import StorageError

CHUNK_ROWS = 65536
SPILL_BYTES = 32 << 20  # A smaller table stays in memory.

_maps: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()


def parquet_bytes(table: pa.Table, rows_per_group: int | None = None) -> memoryview:
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, rows_per_group, compression="zstd", write_page_checksum=True)
    return memoryview(sink.getvalue())


def parse_parquet(data: bytes) -> pa.Table:
    return pq.ParquetFile(pa.BufferReader(data), page_checksum_verification=True).read()


def read_parquet(location: str) -> pa.Table:
    return parse_parquet(storage.read_bytes(location))


def concat(schema: pa.Schema, tables: Iterable[pa.Table]) -> pa.Table:
    return pa.concat_tables([schema.empty_table(), *tables]).combine_chunks()


def byte_rows(column: pa.ChunkedArray) -> NDArray[np.uint8]:
    """(N, width) from a column of fixed-size binaries, with zeros for nulls."""
    width = column.type.byte_width
    array = column.fill_null(bytes(width)).combine_chunks()
    return np.frombuffer(array.buffers()[1], np.uint8, len(array) * width, array.offset * width).reshape(
        -1, width
    )


def spill(tables: Iterable[pa.Table]) -> pa.Table:
    """One table of all these, which lies in a memory-mapped temporary file unless it is small.

    Each is written as it comes. A column that some lack is null there. The file has no name, so it goes with
    the table or the process. It is in the user's cache folder, as the temporary folder often is memory.
    """
    tables, parts, num_bytes = iter(tables), [], 0
    for table in tables:
        parts.append(table)
        if (num_bytes := num_bytes + table.nbytes) > SPILL_BYTES:
            parts = _through_file(itertools.chain((parts.pop(0) for _ in range(len(parts))), tables))
    return pa.concat_tables(parts, promote_options="default") if parts else pa.table({})


def in_chunks(table: pa.Table) -> Iterator[pa.Table]:
    """Slices of CHUNK_ROWS rows, at least one. A walk over a spilled table keeps only one in memory."""
    for start in range(0, max(1, len(table)), CHUNK_ROWS):
        yield table.slice(start, CHUNK_ROWS)
        release_pages()


def release_pages() -> None:
    """Mapped pages count as the process's memory until they are given back. The files keep their content."""
    for mapped in list(_maps) if hasattr(mmap, "MADV_DONTNEED") else ():
        mapped.madvise(mmap.MADV_DONTNEED)


def _through_file(tables: Iterable[pa.Table]) -> list[pa.Table]:
    folder, ends = storage.writable_cache_dir("temporary"), [0]
    with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
        for table in tables:
            data = memoryview(ipc_bytes(table))
            with _needing_room(folder):
                while data:
                    data = data[file.write(data) :]
            ends.append(file.tell())
        _maps.add(mapped := mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    content, parts = pa.py_buffer(mapped), []
    for start, end in itertools.pairwise(ends):
        parts.append(pa.ipc.open_stream(content[start:end]).read_all())
        release_pages()
    return parts


def ipc_bytes(table: pa.Table) -> pa.Buffer:
    """A table in Arrow's stream format, from which it is read without a copy."""
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue()


@contextlib.contextmanager
def _needing_room(folder: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(
            f"Cannot write a temporary file in {folder}: {error.strerror or error}. A large dataset needs "
            "room there for its listing. Set REELFEED_HOME to a folder that has more."
        ) from error
