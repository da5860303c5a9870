"""Which rows of a catalog are copies of one another."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike, NDArray

from reelfeed.catalog.filtering import has_any_caption
from reelfeed.catalog.shelf import Shelf
from reelfeed.catalog.shots import Ints, Spans
from reelfeed.datasets.lookups import index_in
from reelfeed.datasets.records import CLIP_EDITS
from reelfeed.tables import Chunks, spill

_COLUMNS = ("path", "location", "content_hash", "size_bytes", "has_caption", "start_seconds", "end_seconds")


class CopiedRows(NamedTuple):
    """Each is (N,), and holds rows of the catalog."""

    group: Ints
    """One that stands for all that share footage with this row. All rows of one file have the same."""
    keeper: Ints
    """The row that is kept in this one's place, or else itself."""


def find_copied_rows(files: Chunks, rows: ArrayLike, measured: pa.Table, fingerprints: Shelf) -> CopiedRows:
    """`measured` is what `measure_rows` gave for these rows and this shelf."""
    rows = np.asarray(rows, np.int64)
    table = spill(files.walk(rows, *_COLUMNS, *{CLIP_EDITS.name}.intersection(files.names)))
    spans, has_caption = Spans.of_rows(table), has_any_caption(table)
    contents, locations = (index_in(table[name], table[name]) for name in ("content_hash", "location"))

    # Equal bytes and times need no search, which would also pass over a flat picture.
    stretches = np.stack([contents, *(np.nan_to_num(each, nan=-1) for each in spans[1:])], axis=1)
    equals = _best_of(np.unique(stretches, axis=0, return_inverse=True)[1].reshape(-1), table, has_caption)
    group, keeper = (
        each[equals] for each in _search(table, measured, fingerprints, equals, has_caption, spans)
    )
    if not spans.is_whole.all():
        wholes = _best_of(contents, table, has_caption)
        group = _search(table, measured, fingerprints, wholes, has_caption, None)[0][wholes]

    # Rows that name one file were listed on purpose, whatever they show.
    is_meant = (locations[keeper] == locations) | (
        (contents[keeper] == contents) & (equals[keeper] != equals)
    )
    keeper = np.where(
        is_meant, np.where(locations[equals] == locations, np.arange(len(rows)), equals), keeper
    )
    return CopiedRows(rows[group], rows[keeper])


def _best_of(kinds: Ints, table: pa.Table, has_caption: NDArray[np.bool_]) -> Ints:
    """For each row: of those of its kind, the first by name that has a caption, or else the first."""
    order = np.lexsort((pc.rank(table["path"], tiebreaker="first").to_numpy(), ~has_caption, kinds))
    return order[kinds[order].searchsorted(kinds)]


def _search(
    table: pa.Table,
    measured: pa.Table,
    fingerprints: Shelf,
    stand_ins: Ints,
    has_caption: NDArray[np.bool_],
    spans: Spans | None,
) -> tuple[Ints, Ints]:
    """Among the rows that stand in for themselves, and within their `spans`, if those are given."""
    from reelfeed.curation.duplicates import find_copies
    from reelfeed.curation.fingerprints import excerpt

    is_searched = stand_ins == np.arange(len(table))
    numbers = np.where(is_searched, measured["fingerprint"].fill_null(-1).to_numpy(), -1)
    is_part = ~spans.is_whole if spans else np.zeros(len(table), bool)

    def read(row: int) -> bytes:
        whole = b"" if numbers[row] < 0 else fingerprints[numbers[row]]
        if not (whole and spans and is_part[row]):
            return whole
        return excerpt(whole, np.fmax(spans.starts[row], 0), np.fmin(spans.ends[row], np.inf))

    sides = (pc.list_element(measured["box"], side).fill_null(0).to_numpy() for side in (2, 3))
    return find_copies(
        read,
        names=table["path"],
        has_caption=has_caption,
        pixels=np.prod(list(sides), axis=0, dtype=np.float64),
        sharpness=measured["sharpness"].to_numpy(),
        size_bytes=table["size_bytes"].to_numpy(),
    )
