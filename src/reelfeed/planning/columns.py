"""The catalog's columns with a row for each clip. Where clips of one file differ, a plan has its own."""

import dataclasses
from collections.abc import Iterator
from typing import Any, cast

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike

from reelfeed.planning.arrays import Taken
from reelfeed.planning.clock import Ints
from reelfeed.tables import Chunks, in_pieces


@dataclasses.dataclass(frozen=True)
class OwnColumns:
    """A table, and each clip's row (N,) in it."""

    chunks: Chunks
    rows: Ints

    def take(self, clip_ids: Any) -> "OwnColumns":
        return OwnColumns(self.chunks, cast(Ints, Taken(self.rows, clip_ids)))


@dataclasses.dataclass(frozen=True)
class ClipColumns:
    """An own column goes before the catalog's of the same name."""

    files: Chunks
    file_rows: Ints
    own: OwnColumns | None

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys([*self.files.names, *(self.own.chunks.names if self.own else ())]))

    def is_own(self, name: str) -> bool:
        return self.own is not None and name in self.own.chunks.names

    def take(self, rows: ArrayLike, *names: str) -> pa.Table:
        ids, names = np.asarray(rows, np.int64).reshape(-1), names or tuple(self.names)
        own_names = [name for name in names if self.is_own(name)]
        if self.own is None or not own_names:
            return self.files.take(self.file_rows[ids], *names)
        parts = [self.own.chunks.take(self.own.rows[ids], *own_names)]
        if others := [name for name in names if name not in own_names]:
            parts.append(self.files.take(self.file_rows[ids], *others))
        columns = {name: part[name] for part in parts for name in part.column_names}
        return pa.table({name: columns[name] for name in names})

    def column(self, name: str) -> pa.ChunkedArray:
        chunks, rows = self._source(name)
        return chunks.take(rows, name)[0]

    def walk(self, name: str) -> Iterator[pa.ChunkedArray]:
        """The same, some clips at a time."""
        chunks, rows = self._source(name)
        return (chunks.take(some, name)[0] for some in in_pieces(rows))

    def _source(self, name: str) -> tuple[Chunks, Ints]:
        if self.own is not None and self.is_own(name):
            return self.own.chunks, self.own.rows
        return self.files, self.file_rows


def replace_columns(table: pa.Table, **columns: Any) -> pa.Table:
    """It adds those that are new."""
    return pa.table(dict(zip(table.column_names, table.columns, strict=True)) | columns)
