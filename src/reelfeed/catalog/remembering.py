"""Slow work whose results are remembered under keys of content, and which the ranks share."""

import itertools
import secrets
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from reelfeed import storage
from reelfeed.catalog.shelf import Shelf
from reelfeed.datasets.lookups import index_in
from reelfeed.tables import TableChunks, gather_table, parquet_bytes, parse_parquet, spill
from reelfeed.workers import Ranks

KEY = pa.field("key", pa.binary(16))

_LOSABLE_SECONDS = 10  # of each worker's work, if the run is killed
_MOST_ROWS = 4096  # in Python's objects

Places = NDArray[np.int64]
Row = dict[str, Any]


class Memory:
    """Rows with a `KEY`, in parts. Each part's keys are also stored apart, so only useful parts are read."""

    def __init__(self, folder: str | None, schema: pa.Schema, num_workers: int = 1) -> None:
        """Without a `folder`, nothing is remembered."""
        self.schema = schema
        self._memos = [storage.DiskMemo(f"{folder}/{name}") for name in ("keys", "rows") if folder]
        self._most_seconds = _LOSABLE_SECONDS * num_workers
        self._lock = threading.Lock()
        self._rows: list[Row] = []
        self._seconds = 0.0

    def recall(self, keys: pa.Array, names: Sequence[str]) -> Iterator[pa.Table]:
        """These columns of the rows that have one of the keys, in any order and perhaps more than once."""
        yield self.schema.empty_table().select(names)
        if not self._memos or not len(keys):
            return
        index, rows = self._memos
        parts = {name: data for name in sorted(index.names()) if (data := index.read(name))}
        ends = np.cumsum([0, *(len(data) // KEY.type.byte_width for data in parts.values())])
        stored = pa.Array.from_buffers(KEY.type, ends[-1], [None, pa.py_buffer(b"".join(parts.values()))])
        is_wanted = index_in(stored, keys) >= 0
        for name, (start, end) in zip(parts, itertools.pairwise(ends), strict=True):
            if is_wanted[start:end].any() and (data := rows.read(name)):
                yield parse_parquet(data).select(names).filter(is_wanted[start:end])

    def add(self, rows: Iterable[Row], work_seconds: float) -> None:
        """Any thread may call it."""
        with self._lock:
            self._rows += rows
            self._seconds += work_seconds
            is_due = self._seconds > self._most_seconds or len(self._rows) >= _MOST_ROWS
        if is_due:
            self.write()

    def write(self) -> None:
        with self._lock:
            rows, self._rows, self._seconds = self._rows, [], 0.0
        if rows and self._memos:
            name, table = secrets.token_hex(12), pa.Table.from_pylist(rows, self.schema)
            if self._memos[1].write(name, parquet_bytes(table)):
                self._memos[0].write(name, b"".join(row[KEY.name] for row in rows))


def recall_or_work_out(
    memory: Memory,
    keys: pa.Array,
    names: Sequence[str],
    costs: NDArray[Any],
    work: Callable[[Places], Generator[Row, None, None]],
    ranks: Ranks,
    shelf: Shelf | None = None,
) -> pa.Table:
    """These columns for each key, on every rank. They are null where `work` gave no row.

    `work` gets this rank's share of the places of the unknown keys, the costliest first. It yields their
    rows, and adds those that last to the memory. Ranks on other machines may remember other keys. The last
    column goes on the `shelf`, if there is one, and the result has its numbers there.
    """
    ranks.require_same(str(len(keys)), "numbers of files")
    names = [KEY.name, *names]
    recalled = spill(memory.recall(keys, names))
    recalled_at = index_in(keys, recalled[KEY.name])
    knowers, is_common = np.full(len(keys), -1), np.ones(len(keys), bool)
    for rank, packed in enumerate(ranks.gather(np.packbits(recalled_at >= 0).tobytes())):
        knows = np.unpackbits(np.frombuffer(packed, np.uint8), count=len(keys)).view(bool)
        knowers[knows], is_common = rank, is_common & knows
    missing = np.flatnonzero((knowers < 0) & (index_in(keys, keys) == np.arange(len(keys))))
    missing = missing[np.argsort(-costs[missing], kind="stable")]
    # Dealt forth and back, so that no rank always gets the costliest of a round.
    turns = np.arange(len(missing)) % (2 * ranks.world_size)
    own = missing[np.minimum(turns, 2 * ranks.world_size - 1 - turns) == ranks.rank]

    def news() -> Iterator[pa.Table]:
        yield from TableChunks(recalled).walk(recalled_at[(knowers == ranks.rank) & ~is_common])
        if len(own):
            with closing(work(own)) as rows:
                while some := list(itertools.islice(rows, _MOST_ROWS)):
                    yield pa.Table.from_pylist(some, memory.schema).select(names)

    try:
        fresh = spill(news())
    finally:
        memory.write()
    blank = pa.Table.from_pylist([{}], recalled.schema)
    found = pa.concat_tables([blank, recalled, gather_table(ranks, fresh).cast(recalled.schema)])
    if shelf:
        numbers = [shelf.put(batch[0]) for batch in TableChunks(found.select(names[-1:]))]
        found = found.set_column(len(names) - 1, names[-1], pa.chunked_array(numbers))
    return spill(TableChunks(found).walk(np.maximum(0, index_in(keys, found[KEY.name])), *names[1:]))
