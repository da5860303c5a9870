"""Finds the picture inside black bars.

Darkness alone proves nothing: night scenes, fades and objects on a black ground are dark too. A bar is of one
level throughout the file, and ends at a straight edge that runs along the whole picture.
"""

import dataclasses

import numpy as np
from numpy.typing import NDArray

Box = tuple[int, int, int, int]  # left, top, right, bottom
Span = tuple[int, int]  # The first line, and the one after the last

_PROBES = 96  # How many places along each edge are looked at
_BRIGHTEST_BAR_LEVEL = 44
_LEAST_STEP_LEVELS = 4
_FLICKER_LEVELS = 20
_BLOCK_PIXELS = 8  # A codec's block, through which an edge leaks into the bar
_LEAST_PICTURE_SHARE = 0.15
_DEEPEST_LONE_BAR_SHARE = 0.35
_MOST_MARKED_SHARE = 0.2

# The share of an edge's length along which the picture must stand out from the bar.
_LONE_EDGE_SHARE = 0.75
_PAIRED_EDGE_SHARE = 0.5
_FAINT_EDGE_SHARE = 0.1


class BorderFinder:
    """Is shown frames from all over one file, and keeps the same few numbers however many there are."""

    def __init__(self) -> None:
        self._shape = (0, 0)
        self._count = 0
        self._sums: list[NDArray[np.uint32]] = []  # (H, probes) for the rows, and (W, probes) for the columns
        self._peaks: list[NDArray[np.uint8]] = []
        self._is_limited_range = False
        self._changes_size = False

    def add(self, luma: NDArray[np.uint8], is_limited_range: bool = False) -> None:
        """`luma` is (H, W) at the file's own size. With a limited range, black is 16 and white is 235."""
        height, width = luma.shape
        if self._shape not in ((0, 0), (height, width)):
            self._changes_size = True
            return
        self._shape, self._is_limited_range = (height, width), is_limited_range
        strips = [luma[:, _probes(width)], luma[_probes(height)].T]
        if int(strips[1].max()) - int(strips[1].min()) < _LEAST_STEP_LEVELS:
            return  # A blank frame, as in a fade to white, says nothing about bars.
        if not self._count:
            self._sums = [np.zeros_like(strip, np.uint32) for strip in strips]
            self._peaks = [np.zeros_like(strip) for strip in strips]
        self._count += 1
        for strip, total, peak in zip(strips, self._sums, self._peaks, strict=True):
            total += strip
            np.maximum(peak, strip, out=peak)

    def box(self) -> Box:
        """The picture in the frames so far. In doubt, it is the whole frame."""
        height, width = self._shape
        if not self._count or self._changes_size or min(height, width) < 16:
            return (0, 0, width, height)
        black, gain = (16, 255 / 219) if self._is_limited_range else (0, 1)
        rows, columns = (
            _Lines(
                ((total / self._count - black) * gain).astype(np.float32),
                (peak.astype(np.float32) - black) * gain,
            )
            for total, peak in zip(self._sums, self._peaks, strict=True)
        )
        down, across = _inside_four_bars(rows, columns) or (_span(rows, columns), _span(columns, rows))
        if (down[1] - down[0]) * (across[1] - across[0]) < _LEAST_PICTURE_SHARE * height * width:
            return (0, 0, width, height)
        return (across[0], down[0], across[1], down[1])


def _probes(length: int) -> NDArray[np.intp]:
    return (2 * np.arange(_PROBES) + 1) * length // (2 * _PROBES)


@dataclasses.dataclass(frozen=True)
class _Lines:
    """A frame's rows or columns: the mean and the highest level over time, each (lines, probes)."""

    mean: NDArray[np.float32]
    peak: NDArray[np.float32]

    def __len__(self) -> int:
        return len(self.mean)

    def reversed(self) -> "_Lines":
        return _Lines(self.mean[::-1], self.peak[::-1])

    def within(self, span: Span, length: int) -> "_Lines":
        """Only the probes that lie in a span of the other direction."""
        inside = (_probes(length) >= span[0]) & (_probes(length) < span[1])
        return _Lines(self.mean[:, inside], self.peak[:, inside]) if inside.sum() >= 8 else self

    def lit_span(self) -> Span:
        """Roughly where there is more than a dark ground."""
        level, tolerance = _ground(self.mean)
        lit = np.flatnonzero((self.mean > level + 2 * tolerance).mean(axis=1) > _FAINT_EDGE_SHARE)
        return (
            (int(lit[0]), int(lit[-1]) + 1) if len(lit) and level <= _BRIGHTEST_BAR_LEVEL else (0, len(self))
        )


@dataclasses.dataclass(frozen=True)
class _Bar:
    depth_pixels: int
    level: float
    edge_share: float
    is_marked: bool  # by subtitles or a logo


def _inside_four_bars(rows: _Lines, columns: _Lines) -> tuple[Span, Span] | None:
    """Bars in both directions hide a part of each other's edges, so each is judged inside the others."""
    height, width = len(rows), len(columns)
    down, across = rows.lit_span(), columns.lit_span()
    for _ in range(2):  # The second round checks the edges along the whole box that the first one found.
        inner_rows, inner_columns = rows.within(across, width), columns.within(down, height)
        down = _picture_span(inner_rows, _PAIRED_EDGE_SHARE)
        if down == (0, height):
            return None
        across = _picture_span(inner_columns, _PAIRED_EDGE_SHARE)
        if across == (0, width):
            return None
    is_clear = (
        _picture_span(inner_rows, _LONE_EDGE_SHARE) == down
        or _picture_span(inner_columns, _LONE_EDGE_SHARE) == across
    )
    return (down, across) if is_clear else None


def _span(lines: _Lines, others: _Lines) -> Span:
    """For bars in one direction. A picture reaches both their ends, unlike an object on a black ground."""
    first, last = others.lit_span()
    reaches_ends = last - first >= 0.9 * len(others)
    return _picture_span(lines, _PAIRED_EDGE_SHARE if reaches_ends else _LONE_EDGE_SHARE)


def _picture_span(lines: _Lines, paired_edge_share: float) -> Span:
    length = len(lines)
    starts, ends = _possible_bars(lines), _possible_bars(lines.reversed())
    # Two like bars vouch for each other, so one edge may be faint, and either may be marked.
    for start in starts:
        for end in ends:
            are_alike = (
                abs(start.depth_pixels - end.depth_pixels) <= max(3, length / 100)
                and abs(start.level - end.level) <= _LEAST_STEP_LEVELS
            )
            faint, clear = sorted((start, end), key=lambda bar: bar.edge_share)
            if start.is_marked or end.is_marked:
                is_proven = clear.edge_share >= _LONE_EDGE_SHARE and (
                    not faint.is_marked or faint.edge_share >= _PAIRED_EDGE_SHARE
                )
            else:
                is_proven = clear.edge_share >= paired_edge_share
            if are_alike and is_proven:
                return start.depth_pixels, length - end.depth_pixels

    def lone_depth(bars: list[_Bar]) -> int:
        proven = (bar for bar in bars if not bar.is_marked and bar.edge_share >= _LONE_EDGE_SHARE)
        return next((bar.depth_pixels for bar in proven if bar.depth_pixels <= deepest), 0)

    deepest = _DEEPEST_LONE_BAR_SHARE * length
    return lone_depth(starts), length - lone_depth(ends)


def _ground(levels: NDArray[np.float32]) -> tuple[float, float]:
    """The level of the outermost line, and how far noise strays from it."""
    ranked, changes = np.sort(levels[0]), np.sort(np.abs(np.diff(levels[0])))
    level = float(ranked[len(ranked) // 2])
    # Where noise is clipped at black, most neighbours are equal.
    noise = max(float(changes[len(changes) // 2]), float(ranked[len(ranked) * 17 // 20]) - level)
    return level, _LEAST_STEP_LEVELS + 3.5 * min(noise, 6)


def _possible_bars(lines: _Lines) -> list[_Bar]:
    """Where a bar that begins at the first line could end, from the outside in."""
    level, tolerance = _ground(lines.mean)
    peak_level, peak_tolerance = _ground(lines.peak)
    if level > _BRIGHTEST_BAR_LEVEL or peak_level > level + _FLICKER_LEVELS + peak_tolerance:
        return []
    if (np.abs(lines.mean[0] - level) > 3 * tolerance).mean() > _MOST_MARKED_SHARE:
        return []
    reach = max(2, round(len(lines) / 240))  # An enlarged file has soft edges.
    block = _BLOCK_PIXELS * reach // 2
    rise = lines.mean[: len(lines) // 2 + block] - level
    ever_lit = lines.peak[: len(rise)] > peak_level + peak_tolerance + _FLICKER_LEVELS
    is_picture = ((np.abs(rise) > tolerance).mean(axis=1) > 0.9) | (ever_lit.mean(axis=1) > 0.9)
    limit = int(np.append(is_picture, True).argmax()) + block

    bars = []
    for depth, edge_share in _edges(np.abs(rise[: limit + 2 * block]), tolerance, reach, block).items():
        if not 2 <= depth <= limit:
            continue
        # Near the edge, only what is too strong for ringing counts against the bar.
        distances = np.arange(depth)[::-1]
        leaks = np.select([distances < reach, distances < block, distances < 3 * block], [2, 1 / 4, 1 / 16])
        ringing = (leaks * np.abs(rise[depth : depth + block]).max())[:, None]
        marks = np.abs(rise[:depth]) > np.maximum(ringing, tolerance)
        bright_marks = ever_lit[:depth] & (lines.peak[:depth] - peak_level > 2 * ringing)
        is_marked = bool((marks | bright_marks).mean() > 0.002)
        # Subtitles and logos are bright, and keep clear of the frame's edge. Dim shapes are scenery.
        if not is_marked or (
            marks.mean() <= _MOST_MARKED_SHARE
            and bright_marks.mean(axis=1).max() <= 0.9
            and (marks[0] | bright_marks[0]).mean() <= 0.03
            and (marks & ~bright_marks).mean() <= max(0.02, 2 * bright_marks.mean())
        ):
            bars.append(_Bar(depth, level, edge_share, is_marked))
    return bars


def _edges(rise: NDArray[np.float32], tolerance: float, reach: int, block: int) -> dict[int, float]:
    """The lines at which levels (lines, probes) step up from nothing, and along what share of each."""
    before, after = rise[: -reach - 1], rise[reach + 1 :]
    steps = (after > tolerance) & (before < np.maximum(after / 4, tolerance / 2))
    shares = steps.mean(axis=1)
    edges: dict[int, float] = {}
    for line in np.flatnonzero(shares >= _FAINT_EDGE_SHARE).tolist():
        if shares[line] < shares[max(0, line - 1) : line + 2].max():
            continue
        profile = np.median(rise[line : line + 2 + reach + 2 * block, steps[line]], axis=1).tolist()
        # The picture begins where the step is nearly complete, so that no dim line or ringing is left.
        for place, level in enumerate(profile[1 : reach + block + 1], 1):
            ahead = profile[place : place + block]
            if level >= max(tolerance, 0.8 * max(ahead[: reach + 1]), 0.2 * max(ahead)):
                if min(profile[max(0, place - reach - 1) : place]) < level / 3:  # A vignette rises slowly.
                    edges[line + place] = max(edges.get(line + place, 0), float(shares[line]))
                break
    return dict(sorted(edges.items()))
