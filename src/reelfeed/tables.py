"""Arrow tables to and from Parquet bytes and NumPy, and tables that are too large for memory.

A long table is worked on a chunk at a time, and the results are spilled to a temporary file. Arrow's `take`,
`combine_chunks`, `unique` and `is_in` hold a whole column, and fail at 2 GiB of text.
"""

import abc
import errno
import itertools
import mmap
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import ArrayLike, NDArray

from reelfeed import storage
from reelfeed.errors import StorageError
from reelfeed.workers import Ranks

T = TypeVar("T")

CHUNK_ROWS = 65536
SPILL_BYTES = 32 << 20  # A smaller table stays in memory.
_FEW_ROWS = 256  # Up to here, a slice for each row costs less than sorting them by chunk.

_maps: weakref.WeakKeyDictionary[mmap.mmap, range] = weakref.WeakKeyDictionary()  # with their addresses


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


def join_texts(texts: pa.Array, separator: str) -> pa.Buffer:
    """All texts of a large_string array, as one."""
    as_list = pa.LargeListArray.from_arrays([0, len(texts)], texts)
    return pc.binary_join(as_list, pa.scalar(separator, pa.large_string()))[0].as_buffer()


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


def map_chunks(function: Callable[..., pa.Array], *columns: Any) -> pa.ChunkedArray:
    """A function of arrays that goes row by row, applied a chunk at a time. The result is spilled."""

    def apply(chunk: pa.Table) -> pa.Table:
        arrays = list(map(_as_array, chunk.combine_chunks().columns))
        return pa.table({"value": unless_equal(function(*arrays), arrays[0])})

    return spill(map(apply, in_chunks(pa.table(list(columns), list(map(str, range(len(columns))))))))[0]


def unless_equal(new: pa.Array, old: pa.Array) -> pa.Array:
    """`old` if a step changed nothing, as `spill` does not write again what it has written."""
    return old if isinstance(new, pa.Array) and new.equals(old) else new


def constant(value: pa.Scalar, num_rows: int) -> pa.ChunkedArray:
    """A column of one value, whose chunks share their memory."""
    chunk = pa.repeat(value, min(num_rows, CHUNK_ROWS))
    return pa.chunked_array([chunk[: num_rows - at] for at in range(0, max(1, num_rows), CHUNK_ROWS)])


def chain(columns: Iterable[Any], kind: pa.DataType) -> pa.ChunkedArray:
    """Arrays, chunked arrays or lists one after another, without a copy."""
    return pa.chunked_array([chunk for each in columns for chunk in getattr(each, "chunks", [each])], kind)


def spill_array(parts: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """`np.concatenate`, into a read-only map of a temporary file unless the result is small."""
    if sum(part.nbytes for part in parts) <= SPILL_BYTES:
        return np.concatenate(parts)
    mapped = _write_and_map(parts, lambda part, file: file.write(np.ascontiguousarray(part).data))[0]
    return np.frombuffer(mapped, parts[0].dtype).reshape(-1, *parts[0].shape[1:])


def in_pieces(array: NDArray[Any]) -> Iterator[NDArray[Any]]:
    """`in_chunks` for an array."""
    for start in range(0, max(1, len(array)), CHUNK_ROWS):
        yield array[start : start + CHUNK_ROWS]
        release_pages()


def gather_table(ranks: Ranks, own: pa.Table) -> pa.Table:
    """The tables of all ranks one after another, sent a chunk at a time."""

    def received() -> Iterator[pa.Table]:
        chunks = in_chunks(own)
        num_chunks = max(1, -(-len(own) // CHUNK_ROWS))
        for source, count in enumerate(map(int, ranks.gather(str(num_chunks).encode()))):
            for _ in range(count):
                data = bytes(parquet_bytes(next(chunks))) if source == ranks.rank else b""
                yield parse_parquet(ranks.gather(data)[source])

    return own if ranks.world_size == 1 else spill(received())


def release_pages() -> None:
    """Mapped pages count as the process's memory until they are given back. The files keep their content."""
    for mapped in list(_maps) if hasattr(mmap, "MADV_DONTNEED") else ():
        mapped.madvise(mmap.MADV_DONTNEED)


def _as_array(column: pa.ChunkedArray) -> pa.Array:
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def _through_file(tables: Iterable[pa.Table]) -> list[pa.Table]:
    kept: list[list[tuple[int, pa.Field, pa.ChunkedArray]]] = []

    def write(table: pa.Table, file: Any) -> None:
        places = [place for place, column in enumerate(table.columns) if _is_spilled(column)]
        kept.append([(place, table.field(place), table[place]) for place in places])
        _write_stream(
            table.select([place for place in range(table.num_columns) if place not in places]), file
        )

    mapped, ends = _write_and_map(tables, write)
    content, parts = pa.py_buffer(mapped), []
    for (start, end), columns in zip(itertools.pairwise(ends), kept, strict=True):
        table = pa.ipc.open_stream(content[start:end]).read_all()
        for column in columns:
            table = table.add_column(*column)
        parts.append(table)
        release_pages()
    return parts


def _is_spilled(column: pa.ChunkedArray) -> bool:
    """Whether nine tenths of it lie in temporary files already. Its offsets, for one, may be new."""
    spans, sizes = list(_maps.values()), [0, 0]
    for buffer in filter(None, (buffer for chunk in column.chunks for buffer in chunk.buffers())):
        sizes[any(buffer.address in span for span in spans)] += buffer.size
    return sizes[True] > 9 * sizes[False]


def _write_and_map(items: Iterable[T], write: Callable[[T, Any], object]) -> tuple[mmap.mmap, list[int]]:
    """Also where the items begin and end."""
    folder, ends = storage.writable_cache_dir("temporary"), [0]
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            for item in items:
                write(item, file)
                ends.append(file.tell())
                release_pages()
            file.flush()
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):  # It may come from reading an item.
            raise
        raise StorageError(
            f"Cannot write a temporary file in {folder}: {error.strerror}. A large dataset needs room "
            "there for its listing. Set REELFEED_HOME to a folder that has more."
        ) from error
    address = pa.py_buffer(mapped).address
    _maps[mapped] = range(address, address + len(mapped))
    return mapped, ends


def _write_stream(table: pa.Table, sink: Any) -> None:
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)


def ipc_bytes(table: pa.Table) -> pa.Buffer:
    """A table in Arrow's stream format, from which it is read without a copy."""
    _write_stream(table, size := pa.MockOutputStream())  # A buffer that grows would be copied many times.
    _write_stream(table, pa.FixedSizeBufferWriter(data := pa.allocate_buffer(size.size())))
    return data


class Chunks(abc.ABC):
    """A table in chunks, of which a reader touches only the columns and the chunks that it needs."""

    def __init__(self, names: Sequence[str], lengths: ArrayLike) -> None:
        self.names = list(names)
        self._starts = np.append(0, np.cumsum(lengths))
        self._selections: dict[tuple[str, ...], dict[int, pa.RecordBatch]] = {}

    @abc.abstractmethod
    def batch(self, number: int, names: Sequence[str]) -> pa.RecordBatch:
        """These columns of one chunk."""

    @abc.abstractmethod
    def count(self, name: str) -> int:
        """How many values of a column are not null."""

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __iter__(self) -> Iterator[pa.RecordBatch]:
        for number in range(len(self._starts) - 1):
            yield self.batch(number, self.names)
            release_pages()

    def select(self, *names: str) -> pa.Table:
        """These columns, or all, without a copy."""
        numbers = range(len(self._starts) - 1)
        return pa.Table.from_batches([self.batch(number, names or self.names) for number in numbers])

    def take(self, rows: ArrayLike, *names: str) -> pa.Table:
        """These rows of these columns, or of all. Arrow's own `take` would first join all the chunks."""
        rows, names = np.asarray(rows, np.int64).reshape(-1), names or tuple(self.names)
        if len(rows) and not 0 <= rows.min() <= rows.max() < len(self):
            raise IndexError(f"The table has {len(self)} rows.")
        if not len(rows):
            return pa.table(self.batch(0, names)[:0])
        starts = range(0, len(rows), CHUNK_ROWS)
        return pa.Table.from_batches([self._take(rows[at : at + CHUNK_ROWS], names) for at in starts])

    def walk(self, rows: NDArray[np.int64], *names: str) -> Iterator[pa.Table]:
        """As `take`, CHUNK_ROWS at a time. If the rows ascend, only so many are in memory."""
        return (self.take(some, *names) for some in in_pieces(rows))

    def _take(self, rows: NDArray[np.int64], names: tuple[str, ...]) -> pa.RecordBatch:
        numbers = self._starts.searchsorted(rows, "right") - 1
        places, batches = rows - self._starts[numbers], self._selections.setdefault(names, {})
        for number in set(numbers.tolist()).difference(batches):
            batches[number] = self.batch(number, names)
        if len(rows) <= min(_FEW_ROWS, CHUNK_ROWS // 2):
            pairs = zip(numbers.tolist(), places.tolist(), strict=True)
            return pa.concat_batches([batches[number].slice(place, 1) for number, place in pairs])
        order, parts = np.argsort(numbers, kind="stable"), []
        for run in np.split(order, np.flatnonzero(np.diff(numbers[order])) + 1):
            batch, some = batches[int(numbers[run[0]])], places[run]
            parts.append(batch.slice(some[0], len(some)) if (np.diff(some) == 1).all() else batch.take(some))
        joined = parts[0] if len(parts) == 1 else pa.concat_batches(parts)
        return joined if (np.diff(order) == 1).all() else joined.take(np.argsort(order))


class TableChunks(Chunks):
    """Those of a table in memory, or of a spilled one."""

    def __init__(self, table: pa.Table) -> None:
        self._table = table
        self._batches = table.to_batches() or [pa.RecordBatch.from_pylist([], table.schema)]
        super().__init__(table.column_names, [len(batch) for batch in self._batches])

    def batch(self, number: int, names: Sequence[str]) -> pa.RecordBatch:
        return self._batches[number].select(names)

    def count(self, name: str) -> int:
        return len(self) - int(self._table[name].null_count)


def places_in(rows: ArrayLike, num_rows: int) -> pa.Array:
    """For each of all rows, its place in `rows` or null. `take` then spreads their values over all."""
    rows, places = np.asarray(rows, np.int64), np.full(num_rows, -1)
    places[rows] = np.arange(len(rows))
    return pa.array(places, mask=places < 0)
