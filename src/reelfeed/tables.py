"""Arrow tables to and from Parquet bytes and NumPy."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from reelfeed import storage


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
