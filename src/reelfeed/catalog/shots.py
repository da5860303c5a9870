"""The shots of measured files, and what they say about any stretch of a file."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from reelfeed.datasets.filters import SCORES
from reelfeed.scheduling.blocks import join_ranges

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]

_NO_END_SECONDS = 1e9
_INSTANT_SECONDS = 1e-5


class Spans(NamedTuple):
    """Stretches of time, each in one of the measured files. NaN stands for the file's own start or end."""

    files: Ints
    starts: Floats
    ends: Floats

    @classmethod
    def of_rows(cls, rows: pa.Table) -> "Spans":
        """What each of some rows of a catalog uses of its file."""
        return cls(np.arange(len(rows)), rows["start_seconds"].to_numpy(), rows["end_seconds"].to_numpy())

    @property
    def is_whole(self) -> NDArray[np.bool_]:
        return np.asarray(np.isnan(self.starts) & np.isnan(self.ends))


class Overlaps(NamedTuple):
    """Each pair of a span and a shot that share some time, in order."""

    spans: Ints
    shots: Ints
    seconds: Floats


class Shots:
    """All shots of what `measure_rows` gave, one file's after another's."""

    def __init__(self, measured: pa.Table, rates: Floats | None = None) -> None:
        """With each file's mean rate, times are frame numbers over that, as in a plan that counts frames."""
        self._measured, self._rates = measured, rates
        self._table = pa.Table.from_struct_array(pc.list_flatten(measured["shots"]).combine_chunks())
        self.counts: Ints = pc.list_value_length(measured["shots"]).fill_null(0).to_numpy().astype(np.int64)
        self.firsts: Ints = np.cumsum(self.counts) - self.counts
        self.files: Ints = np.repeat(np.arange(len(measured)), self.counts)
        self.starts, self.ends = np.nan_to_num(self.times("start")), self.times("end")
        self.ends = np.where(self.ends > 0, self.ends, _NO_END_SECONDS)  # A still is there at any time.

    def times(self, edge: str) -> Floats:
        if self._rates is None:
            return self.values(f"{edge}_seconds")
        return self.values(f"{edge}_frame") / self._rates[self.files]

    def values(self, name: str) -> Floats:
        return np.asarray(self._table[name].cast(pa.float64()).to_numpy())

    def overlaps(self, spans: Spans) -> Overlaps:
        starts = np.nan_to_num(spans.starts)
        ends = np.maximum(np.nan_to_num(spans.ends, nan=_NO_END_SECONDS), starts + _INSTANT_SECONDS)
        # Complex numbers are ordered by their real part first: here by file, and then by time.
        firsts = (self.files + 1j * self.ends).searchsorted(spans.files + 1j * starts, "right")
        counts = np.maximum(0, (self.files + 1j * self.starts).searchsorted(spans.files + 1j * ends) - firsts)
        owners, shots = np.repeat(np.arange(len(starts)), counts), join_ranges(firsts, counts)
        shared = np.minimum(ends[owners], self.ends[shots]) - np.maximum(starts[owners], self.starts[shots])
        return Overlaps(owners, np.asarray(shots, np.int64), shared)

    def mean(self, name: str, spans: Spans) -> Floats:
        """Of the shots in each span, weighted by time. NaN if none of them has a value."""
        owners, shots, seconds = self.overlaps(spans)
        values = self.values(name)[shots]
        is_known = ~np.isnan(values)
        owners, seconds, values = owners[is_known], seconds[is_known], values[is_known]
        totals = np.bincount(owners, seconds, len(spans.files))
        means = np.bincount(owners, values * (seconds / totals[owners]), len(totals))
        return np.where(totals > 0, means, np.nan)

    def scores(self, spans: Spans) -> dict[str, Floats]:
        return {
            name: np.where(
                spans.is_whole, self._measured[name].to_numpy()[spans.files], self.mean(name, spans)
            )
            for name in SCORES
        }
