"""Sorts files into groups of copies, and chooses which to keep.

Likeness does not carry over: every frame of a pan is like the next, yet its ends share nothing. So a file
joins a group only if it is like the group's first file, and is dropped only if it is a copy of the very
file that is kept for it.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike, NDArray

from reelfeed.curation.fingerprints import HEADER, VERSION, VIEW_BYTES, Stills, Video
from reelfeed.curation.matching import KEY_SIZE, are_same_stills, make_keys
from reelfeed.curation.neighbours import earlier_neighbours
from reelfeed.curation.overlaps import Overlap, find_overlap, video_keys
from reelfeed.errors import StorageError

Rows = NDArray[np.intp]
Keys = tuple[
    NDArray[np.int8], NDArray[np.int32]
]  # Keys, and the ascending places of the files that they are of
Test = Callable[[Rows, Rows], NDArray[np.bool_]]  # Compares rows with other rows, pair by pair

_STILL_TREES = 24
_VIDEO_TREES = 8  # A video has several keys, and so several chances in each tree.
_PAIRS_AT_ONCE = 64
_ROWS_AT_ONCE = 2048
_SLACK_SECONDS = 0.2  # Another frame rate moves a video's ends by a frame or two.
_MOST_KEPT_COMPARED = 16


class Copies(NamedTuple):
    group: Rows  # The row that stands for each row's group, which is itself if it has no copies
    keeper: Rows  # The kept row of which each row is a copy, which is itself if it is kept


def find_copies(
    read_fingerprint: Callable[[int], bytes],
    *,
    names: pa.Array | pa.ChunkedArray,
    has_caption: ArrayLike,
    pixels: ArrayLike,
    sharpness: ArrayLike,
    size_bytes: ArrayLike,
) -> Copies:
    """The other arguments have a row for each file. An empty fingerprint is nobody's copy.

    Of copies, the one with a caption is kept. After that it is the longest, the one with the most pixels,
    the sharpest, the largest file and the first by name, where small differences in the first three do not
    count. The order of the rows has no effect.
    """
    files = _Files(read_fingerprint, len(names))
    pixels, size_bytes = np.asarray(pixels, np.float64), np.asarray(size_bytes, np.float64)
    sharpness = np.nan_to_num(np.asarray(sharpness, np.float64))
    name_ranks = pc.rank(names, tiebreaker="first").to_numpy()
    order = np.lexsort((name_ranks, -size_bytes, -pixels, -files.seconds))

    group = np.arange(len(names))
    for is_of_kind, keys, trees, match in (
        (files.is_still, files.still_keys, _STILL_TREES, files.are_same_stills),
        (files.is_video, files.video_keys, _VIDEO_TREES, files.share_footage),
    ):
        rows = order[is_of_kind[order]]
        group[rows] = _lead(rows, earlier_neighbours(*keys(rows), len(rows), trees), match)

    # Merits count against the best in the group, so that a row or two of pixels decides nothing.
    def falls_short(values: NDArray[np.float64], share: float, among: NDArray[np.bool_]) -> NDArray[np.bool_]:
        best = np.zeros(len(values))
        np.maximum.at(best, group[among], values[among])
        return np.asarray(values < share * best[group])

    missing_seconds = files.seconds[group] - files.seconds
    is_whole = missing_seconds <= _SLACK_SECONDS
    is_small = falls_short(pixels, 0.95, is_whole)
    is_soft = falls_short(sharpness, 0.8, is_whole & ~is_small)
    faults = (
        ~np.asarray(has_caption, bool),
        missing_seconds * ~is_whole,
        np.where(is_small, 1 / pixels.clip(min=1), 0),
        is_soft,
        -size_bytes,
        name_ranks,
    )
    return Copies(group, _choose_keepers(np.lexsort((*faults[::-1], group)), group, files))


class _Files:
    """The fingerprints, which are read as they are needed since they may not fit in memory."""

    def __init__(self, read_fingerprint: Callable[[int], bytes], count: int) -> None:
        self._read_one = read_fingerprint
        self.is_still, self.is_video, self._has_close_up = np.zeros((3, count), bool)
        self.seconds = np.zeros(count)
        for row in range(count):
            if fingerprint := read_fingerprint(row):
                if fingerprint[0] != VERSION:
                    raise StorageError(
                        f"A fingerprint has version {fingerprint[0]}, but this release reads only "
                        f"version {VERSION}. Measure the files again with this release."
                    )
                _, is_video, _, _, self.seconds[row] = HEADER.unpack_from(fingerprint)
                (self.is_video if is_video else self.is_still)[row] = len(fingerprint) > HEADER.size
                self._has_close_up[row] = not is_video and len(fingerprint) > VIEW_BYTES
        self._overlap = functools.lru_cache(maxsize=2**18)(self._measure_overlap)

    def still_keys(self, rows: Rows) -> Keys:
        places = np.repeat(np.arange(len(rows), dtype=np.int32), 1 + self._has_close_up[rows])
        is_close_up = np.diff(places, prepend=-1) == 0
        keys = np.empty((len(places), KEY_SIZE), np.int8)
        for close_up in (False, True):
            wanted = np.flatnonzero(is_close_up == close_up)
            for start in range(0, len(wanted), _PAIRS_AT_ONCE):
                part = wanted[start : start + _PAIRS_AT_ONCE]
                keys[part] = make_keys(Stills.from_bytes(self._read(rows[places[part]]), close_up).pictures)
        return keys, places

    def video_keys(self, rows: Rows) -> Keys:
        packed, counts = bytearray(), np.zeros(len(rows), np.intp)
        for place, row in enumerate(rows):
            keys = video_keys(self._video(row))
            packed += keys.tobytes()
            counts[place] = len(keys)
        places = np.repeat(np.arange(len(rows), dtype=np.int32), counts)
        return np.frombuffer(packed, np.int8).reshape(-1, KEY_SIZE), places

    def are_same_stills(self, rows: Rows, others: Rows) -> NDArray[np.bool_]:
        same = np.zeros(len(rows), bool)
        for start in range(0, len(rows), _PAIRS_AT_ONCE):
            part = slice(start, start + _PAIRS_AT_ONCE)
            same[part] = are_same_stills(self._read(rows[part]), self._read(others[part]))
        return same

    def share_footage(self, rows: Rows, others: Rows) -> NDArray[np.bool_]:
        return np.asarray(self._overlaps(rows, others)[0] > 0)

    def lie_within(self, rows: Rows, others: Rows) -> NDArray[np.bool_]:
        """Whether each video surely shows nothing that the other does not."""
        within = self.seconds[others] >= self.seconds[rows] - _SLACK_SECONDS
        shared, is_sure = self._overlaps(rows[within], others[within])
        within[within] = (is_sure > 0) & (shared >= self.seconds[rows[within]] - _SLACK_SECONDS)
        return np.asarray(within)

    def _overlaps(self, rows: Rows, others: Rows) -> NDArray[np.float64]:
        """(2, N): the members of each pair's `Overlap`."""
        return np.array([*map(self._overlap, rows.tolist(), others.tolist())], np.float64).reshape(-1, 2).T

    def _measure_overlap(self, row: int, other: int) -> Overlap:
        return find_overlap(self._video(row), self._video(other))

    def _read(self, rows: Rows) -> list[bytes]:
        return list(map(self._read_one, rows.tolist()))

    def _video(self, row: int) -> Video:
        return Video.from_bytes(self._read_one(int(row)))


def _lead(rows: Rows, candidates: NDArray[np.int32], match: Test) -> Rows:
    """In turn, each row joins the leader of one of its candidates if it matches that, or else leads."""
    leaders = np.arange(len(rows))
    is_settled = candidates[:, 0] < 0
    unsettled = np.flatnonzero(~is_settled)
    for start in range(0, len(unsettled), _ROWS_AT_ONCE):
        waiting = unsettled[start : start + _ROWS_AT_ONCE]
        while len(waiting):
            # Rows that wait for no other are compared together.
            is_ready = (is_settled[candidates[waiting]] | (candidates[waiting] < 0)).all(axis=1)
            ready, waiting = waiting[is_ready], waiting[~is_ready]
            offers = np.where(candidates[ready] < 0, -1, leaders[candidates[ready]])
            for slot, offer in enumerate(offers.T):
                is_new = (offer >= 0) & (offers[:, :slot] != offer[:, None]).all(axis=1)
                asked = np.flatnonzero(is_new & (leaders[ready] == ready))
                joined = asked[match(rows[ready[asked]], rows[offer[asked]])]
                leaders[ready[joined]] = offer[joined]
            is_settled[ready] = True
    return rows[leaders]


def _choose_keepers(order: Rows, group: Rows, files: _Files) -> Rows:
    """Keeps the first of each group in `order` and drops its copies, and goes on with those that are left."""
    keeper = np.arange(len(group))
    for _ in range(_MOST_KEPT_COMPARED):
        is_first = np.diff(group[order], prepend=-1) != 0
        kept = order[is_first][np.cumsum(is_first) - 1][~is_first]
        order = order[~is_first]
        is_still = files.is_still[order]
        # A group's leader has been compared with all its members.
        is_copy = is_still & ((kept == group[order]) | (order == group[order]))
        for asked, test in ((is_still & ~is_copy, files.are_same_stills), (~is_still, files.lie_within)):
            is_copy[asked] = test(order[asked], kept[asked])
        keeper[order[is_copy]] = kept[is_copy]
        order = order[~is_copy]
    return keeper
