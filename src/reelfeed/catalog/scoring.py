"""Motion, sharpness and brightness in a scan's `where` and `columns`, and in a catalog's filter.

A scan does not know whether the plan will split shots. So it judges each of a row's parts: first the whole,
and then every shot of its file. A row stays usable if any part passes, and the plan looks up those it uses.
"""

from collections.abc import Callable, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from reelfeed.catalog.measuring import measure_rows
from reelfeed.catalog.shots import Floats, Ints, Shots, Spans
from reelfeed.datasets import ScanSettings
from reelfeed.datasets.records import skip_where
from reelfeed.tables import TableChunks, places_in
from reelfeed.workers import Ranks

PARTS = "parts:"
"""What goes before the name of a catalog's column, for one that lists its value for each of a row's parts."""
VERDICTS = PARTS + "reason"

_PARTS_AT_ONCE = 16384

Judge = Callable[[Ints, Mapping[str, pa.Array]], pa.Array]
"""From some parts' rows in the catalog, and their scores, to why each is left out or null."""


class Parts:
    """The parts of some usable rows of a catalog, which it measures."""

    def __init__(self, table: pa.Table, settings: ScanSettings, rows: Ints, ranks: Ranks) -> None:
        files = TableChunks(table)
        measured = measure_rows(files, settings, rows, ranks)
        shots, spans = Shots(measured), Spans.of_rows(files.take(rows, "start_seconds", "end_seconds"))
        self._rows, self._num_rows, self._failures = rows, len(table), measured["reason"]
        self._counts = shots.counts + 1
        self._wholes = np.cumsum(self._counts) - self._counts
        self._scores: dict[str, Floats] = {
            name: np.insert(shots.values(name), shots.firsts, whole)
            for name, whole in shots.scores(spans).items()
        }
        is_in_range = np.zeros(len(shots.files), bool)
        is_in_range[shots.overlaps(spans).shots] = True
        self._is_in_range = np.insert(is_in_range, shots.firsts, True)

    def whole(self, name: str) -> pa.Array:
        """A score for every row of the catalog, which is null where it is not known."""
        return self._spread(pa.array(self._scores[name][self._wholes], from_pandas=True))

    def listed(self, name: str) -> pa.Array:
        """The same for each part, with NaN."""
        return self._as_lists(pa.array(self._scores[name]))

    def without_failures(self, table: pa.Table) -> pa.Table:
        reasons = self._spread(self._failures.combine_chunks())
        return skip_where(table, reasons.is_valid(), reasons)

    def judged(self, table: pa.Table, judge: Judge, is_splittable: bool) -> pa.Table:
        """The catalog's table with the verdict on each part, and without the rows of which none passes."""
        if not len(self._rows):
            return table
        owners, found = np.repeat(self._rows, self._counts), []
        for start in range(0, len(owners), _PARTS_AT_ONCE):
            some = slice(start, start + _PARTS_AT_ONCE)
            scores = {name: pa.array(each[some], from_pandas=True) for name, each in self._scores.items()}
            found += pa.table([judge(owners[some], scores)], ["reason"])[0].cast(pa.large_string()).chunks
        reasons, name = pa.concat_arrays(found), VERDICTS
        if name in table.column_names:  # An earlier test's verdicts come first.
            earlier = TableChunks(table).take(self._rows, name)[0].combine_chunks()
            has_any = np.repeat(np.asarray(earlier.is_valid()), self._counts)
            places = pa.array(np.cumsum(has_any) - 1, mask=~has_any)
            reasons, table = pc.coalesce(earlier.flatten().take(places), reasons), table.drop_columns(name)

        passes = np.asarray(reasons.is_null())
        passes_any = np.logical_or.reduceat(passes & self._is_in_range, self._wholes)
        is_kept = passes_any if is_splittable else passes[self._wholes]
        skipped = self._spread(pc.if_else(is_kept, None, reasons.take(self._wholes)).cast(pa.string()))
        table = skip_where(self.without_failures(table), skipped.is_valid(), skipped)
        return table.append_column(name, self._as_lists(reasons))

    def _as_lists(self, values: pa.Array) -> pa.Array:
        return self._spread(pa.LargeListArray.from_arrays(np.append(self._wholes, len(values)), values))

    def _spread(self, values: pa.Array) -> pa.Array:
        return values.take(places_in(self._rows, self._num_rows))


def pick_parts(lists: pa.ChunkedArray, rows: Ints, parts: Ints) -> pa.Array:
    """From a catalog's column of PARTS: the value of one part of each of these rows."""
    joined = lists.combine_chunks()
    is_listed = np.asarray(joined.is_valid())[rows]
    return joined.values.take(pa.array(joined.offsets.to_numpy()[rows] + parts, mask=~is_listed))
