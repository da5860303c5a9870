"""Joining the byte ranges that a rank will need into few, long reads that fit its buffer."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]

_READS_PER_BUFFER = 16  # The longest read is this part of the buffer, which is at least two runs.
_LARGEST_LONE_BYTES = 8 << 20  # Of a longer file, a clip is better fetched by its own ranges.
# A gap is read along if it is like the usual one, which holds tar headers and captions...
_USUAL_GAP_BYTES = (4 << 10, 1 << 20)
# ...and so are the shortest of the others, up to this share of what is needed.
_WASTE_SHARE = 0.1
_LAG_OVER_LEAD = 8


class Uses(NamedTuple):
    """Each time that a batch needs a byte range, in the order of the batches. Each array is (U,)."""

    batches: Ints
    files: Ints
    offsets: Ints
    sizes: Ints

    def take(self, rows: Ints) -> "Uses":
        return Uses(*(column[rows] for column in self))


def plan_reads(uses: Uses, limit_bytes: int) -> list[Ints]:
    """For each read, in the order in which they are needed, the uses that it serves. Some uses may have none.

    If each range is held from the first batch of its read to its own last, they stay within the limit.
    """
    most_bytes = limit_bytes // _READS_PER_BUFFER
    rows = np.flatnonzero(uses.sizes <= most_bytes)
    if not len(rows):
        return []
    rows = rows[np.lexsort((uses.sizes[rows], uses.offsets[rows], uses.files[rows]))]
    stretches = np.cumsum(_begins_read(uses.take(rows), uses.files[rows], most_bytes)) - 1
    clock = np.cumsum(np.bincount(uses.batches, uses.sizes))[uses.batches[rows]]  # bytes used up to then
    firsts = np.flatnonzero(np.diff(stretches, prepend=-1))
    middles = clock[np.lexsort((clock, stretches))][(firsts + np.r_[firsts[1:], len(rows)]) // 2]
    delays = clock - middles[stretches]

    # While too much is held, what is needed long before or after most of its stretch is read apart from it.
    # One early sample makes all the others wait, so less is allowed on that side.
    lead = float(np.abs(delays).max() + 1)
    while True:
        phases = (delays + lead) // np.where(delays < -lead, lead, _LAG_OVER_LEAD * lead)
        groups = stretches * len(rows) + np.unique(phases, return_inverse=True)[1]
        order = np.argsort(groups, kind="stable")
        lined_up = uses.take(rows[order])
        begins = _begins_read(lined_up, groups[order], most_bytes)
        is_kept = ~(begins & np.r_[begins[1:], True] & (lined_up.sizes > _LARGEST_LONE_BYTES))
        if not is_kept.any():
            return []
        kept, begins = rows[order][is_kept], begins[is_kept]
        if _peak_bytes(uses.take(kept), begins) <= limit_bytes:
            return sorted(np.split(kept, np.flatnonzero(begins)[1:]), key=np.min)
        if lead * _LAG_OVER_LEAD < most_bytes:  # One batch alone is too large.
            return []
        lead = min(lead / 1.3, 2 * limit_bytes)


def _begins_read(uses: Uses, groups: Ints, most_bytes: int) -> NDArray[np.bool_]:
    """For uses that are sorted by offset within their groups."""
    gaps = uses.offsets[1:] - uses.offsets[:-1] - uses.sizes[:-1]
    is_joined = groups[1:] == groups[:-1]
    if len(real := np.sort(gaps[is_joined & (gaps >= 0)])):
        usual = np.clip(2 * real[len(real) // 2], *_USUAL_GAP_BYTES)
        wide = real[real > usual]
        needed_bytes = uses.sizes[np.r_[True, gaps >= 0]].sum()
        spent = wide.cumsum()[wide.searchsorted(wide, side="right") - 1]  # Equal gaps go together.
        is_joined &= gaps <= wide[spent <= _WASTE_SHARE * needed_bytes].max(initial=usual)
    begins = np.r_[True, ~is_joined]
    parts = (uses.offsets - uses.offsets[begins][np.cumsum(begins) - 1]) // most_bytes
    return np.asarray(begins | (np.diff(parts, prepend=0) != 0))


def _peak_bytes(uses: Uses, begins: NDArray[np.bool_]) -> float:
    # Two scans of a file that changed between them give ranges that begin alike.
    differs = (np.diff(uses.offsets, prepend=0) != 0) | (np.diff(uses.sizes, prepend=0) != 0)
    ranges = np.flatnonzero(begins | differs)
    arrivals = np.minimum.reduceat(uses.batches, np.flatnonzero(begins))[np.cumsum(begins) - 1][ranges]
    departures, sizes = np.maximum.reduceat(uses.batches, ranges) + 1, uses.sizes[ranges]
    changes = np.bincount(np.r_[arrivals, departures], np.r_[sizes, -sizes])
    return float(np.cumsum(changes).max())
