"""Which rows of a catalog are copies of one another."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike, NDArray

from reelfeed.catalog.shots import Ints, Spans
from reelfeed.datasets.lookups import index_in
from reelfeed.datasets.records import CLIP_EDITS
from reelfeed.tables import Chunks, in_chunks, spill

_COLUMNS = ("path", "location", "content_hash", "size_bytes", "has_caption", "start_seconds", "end_seconds")


class CopiedRows(NamedTuple):
    """Each is (N,), and holds rows of the catalog."""

    group: Ints
    """One that stands for all that share footage with this row. All rows of one file have the same."""
    keeper: Ints
    """The row that is kept in this one's place, or else itself."""


def find_copied_rows(files: Chunks, rows: ArrayLike, measured: pa.Table) -> CopiedRows:
    """`measured` is what `measure_rows` gave for these rows, with fingerprints."""
    rows = np.asarray(rows, np.int64)
    table = spill(files.walk(rows, *_COLUMNS))
    spans, has_caption = Spans.of_rows(table), _has_caption(files, rows, table)
    contents, locations = (index_in(table[name], table[name]) for name in ("content_hash", "location"))

    # Equal bytes and times need no search, which would also pass over a flat picture.
    stretches = np.stack([contents, *(np.nan_to_num(each, nan=-1) for each in spans[1:])], axis=1)
    equals = _best_of(np.unique(stretches, axis=0, return_inverse=True)[1].reshape(-1), table, has_caption)
    group, keeper = (each[equals] for each in _search(table, measured, equals, has_caption, spans))
    if not spans.is_whole.all():
        wholes = _best_of(contents, table, has_caption)
        group = _search(table, measured, wholes, has_caption, None)[0][wholes]

    # Rows that name one file were listed on purpose, whatever they show.
    is_meant = (locations[keeper] == locations) | (
        (contents[keeper] == contents) & (equals[keeper] != equals)
    )
    keeper = np.where(
        is_meant, np.where(locations[equals] == locations, np.arange(len(rows)), equals), keeper
    )
    return CopiedRows(rows[group], rows[keeper])


def _has_caption(files: Chunks, rows: Ints, table: pa.Table) -> NDArray[np.bool_]:
    """Captions of single clips count, so that a file is still kept after its clips have been described."""
    has_caption = np.array(table["has_caption"].fill_null(False).to_numpy())
    if CLIP_EDITS.name in files.names:
        edits = files.take(rows, CLIP_EDITS.name)[0].combine_chunks()
        has_caption[edits.value_parent_indices().filter(edits.flatten().field("captions").is_valid())] = True
    return has_caption


def _best_of(kinds: Ints, table: pa.Table, has_caption: NDArray[np.bool_]) -> Ints:
    """For each row: of those of its kind, the first by name that has a caption, or else the first."""
    order = np.lexsort((pc.rank(table["path"], tiebreaker="first").to_numpy(), ~has_caption, kinds))
    return order[kinds[order].searchsorted(kinds)]


def _search(
    table: pa.Table, measured: pa.Table, stand_ins: Ints, has_caption: NDArray[np.bool_], spans: Spans | None
) -> tuple[Ints, Ints]:
    """Among the rows that stand in for themselves, and within their `spans`, if those are given."""
    from reelfeed.curation.duplicates import find_copies
    from reelfeed.curation.fingerprints import excerpt

    is_searched = stand_ins == np.arange(len(table))

    def searched() -> Iterator[pa.Table]:
        start = 0
        for chunk in in_chunks(measured.select(["fingerprint"])):
            some = slice(start, start := start + len(chunk))
            prints = pc.if_else(is_searched[some], chunk[0], None)
            if spans and not (is_whole := spans.is_whole[some]).all():
                times = np.nan_to_num(spans.starts[some]), np.nan_to_num(spans.ends[some], nan=np.inf)
                cut = zip(prints.to_pylist(), is_whole, *times, strict=True)
                prints = [
                    whole and (whole if is_all else excerpt(whole, *own)) for whole, is_all, *own in cut
                ]
            yield pa.table({"fingerprint": prints}, pa.schema([chunk.field(0)]))

    sides = (pc.list_element(measured["box"], side).fill_null(0).to_numpy() for side in (2, 3))
    return find_copies(
        spill(searched())[0],
        names=table["path"],
        has_caption=has_caption,
        pixels=np.prod(list(sides), axis=0, dtype=np.float64),
        sharpness=measured["sharpness"].to_numpy(),
        size_bytes=table["size_bytes"].to_numpy(),
    )
