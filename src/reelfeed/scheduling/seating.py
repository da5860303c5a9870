"""Which visit fills each slot.

The slots of an epoch are divided into cells, each of which is filled when it is first needed. Plainly, a
bucket's slots take its visits in their order. To be read in runs, a cell takes its visits from one stretch of
the queue instead. That stretch never has quite the buckets that the cell needs, so its spare visits go to
cells that are short of their bucket. These strays are a few in a hundred, and are read one by one.
"""

import numpy as np
from numpy.typing import NDArray

from reelfeed.scheduling.blocks import Integers, count_values, join_ranges
from reelfeed.scheduling.hashing import count_seeds, uniform


class Seating:
    def __init__(self, by_bucket: Integers, wanted: Integers, queue: Integers | None = None) -> None:
        """`by_bucket` lists the visits by bucket, and `wanted` (cells, K) counts the slots.

        With `queue`, the buckets of the visits as they are due, each cell gets a stretch of it.
        """
        found = wanted
        if queue is not None:
            stretches = np.split(queue, np.cumsum(wanted.sum(axis=1))[:-1])
            found = np.stack([count_values(stretch, wanted.shape[1]) for stretch in stretches])
        # All of these are (K, cells), so that their running sums follow `by_bucket`.
        wanted, found = wanted.T, found.T
        self._by_bucket, self._own = by_bucket, np.minimum(wanted, found)
        self._own_starts = _starts(found)
        self._lack_starts, self._spare_starts = _starts(wanted - self._own), _starts(found - self._own)

    def visits_of(self, bucket: int | None) -> Integers:
        """All visits to a bucket, or to any."""
        bounds = np.append(self._own_starts[:, 0], len(self._by_bucket))
        return self._by_bucket if bucket is None else self._by_bucket[bounds[bucket] : bounds[bucket + 1]]

    def fill(self, cell: int, slots: Integers, mixing: float, seed: NDArray[np.int64]) -> Integers:
        """The visit for each slot of a cell. With `mixing`, each is put off by up to so many slots."""
        wanted = np.bincount(slots, minlength=len(self._own))
        buckets, turns = np.arange(len(wanted)).repeat(wanted), join_ranges(0 * wanted, wanted)
        # Strays come first. The others then wait in the buffer, which costs less than fetching a run early.
        own_turns = turns - (wanted - self._own[:, cell])[buckets]
        places = self._own_starts[buckets, cell] + own_turns

        strays = np.flatnonzero(own_turns < 0)
        spares = self._lack_starts[buckets[strays], cell] + turns[strays]
        givers = self._spare_starts.reshape(-1).searchsorted(spares, side="right") - 1
        places[strays] = (
            self._own_starts.flat[givers] + self._own.flat[givers] + spares - self._spare_starts.flat[givers]
        )

        if mixing and len(slots):
            delays = uniform(count_seeds(seed, np.arange(len(slots))), "delay") * (mixing / len(slots))
            places = places[np.lexsort((turns / wanted[buckets] + delays, buckets))]
        visits = np.empty(len(slots), self._by_bucket.dtype)
        visits[np.argsort(slots, kind="stable")] = self._by_bucket[places]
        return visits


def _starts(counts: Integers) -> NDArray[np.int64]:
    return np.ascontiguousarray(np.cumsum(counts, dtype=np.int64).reshape(counts.shape) - counts)
