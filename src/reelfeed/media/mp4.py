"""The little of MP4's box structure that FFmpeg does not pass on."""

import struct
from collections.abc import Iterator
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from reelfeed.media.files import MediaFile, UnreadableError, truncated
from reelfeed.media.timeline import Integers

_MAX_FRAMES = 10_000_000


class _Box(NamedTuple):
    name: bytes
    start: int  # of the content
    end: int


class Edit(NamedTuple):
    """A stretch of a track that its edit list plays."""

    start_seconds: Fraction  # on the file's clock
    lead_seconds: Fraction  # from its start to its first whole packet, if it starts inside another
    num_packets: int  # that start within it


def check_boxes(file: MediaFile) -> None:
    """Raises if the file ends inside its header or its data, or has no header."""
    has_header = False
    for box in _boxes(file, 0, file.size_bytes):
        if box.name in (b"moov", b"meta", b"moof", b"mdat"):
            file.require_bytes(box.end)
        has_header |= box.name in (b"moov", b"meta")
    if not has_header:
        raise truncated("the index, which is written last, is missing")


def count_samples(file: MediaFile) -> int:
    """In the longest track. A few bytes can claim millions, for which FFmpeg would fill gigabytes."""
    most = 0
    for track in _tracks(file):
        handler = _find(file, track, b"mdia", b"hdlr")
        if handler and file.read_at(handler.start + 8, 4) == b"soun":  # It may count each sample of sound.
            continue
        if sizes := _find(file, track, b"mdia", b"minf", b"stbl", b"stsz"):
            count = int.from_bytes(file.read_at(sizes.start + 8, 4))
            if count > _MAX_FRAMES:
                raise UnreadableError(f"Its {count:,} frames exceed the limit of {_MAX_FRAMES:,}. Split it.")
            file.require_bytes(count)
            most = max(most, count)
    return most


def header_alone(file: MediaFile, track_id: int) -> bytes:
    """A file that has this track and none of its samples. Empty if the track changes its description."""

    def copy(parent: _Box) -> Iterator[bytes]:
        for box in _boxes(file, parent.start, parent.end):
            is_other_track = box.name == b"trak" and _track_id(file, box) != track_id
            if is_other_track or box.name == b"edts" or (parent.name == b"stbl" and box.name != b"stsd"):
                continue
            yield pack(box)

    def pack(box: _Box) -> bytes:
        is_parent = box.name in (b"moov", b"trak", b"mdia", b"minf", b"stbl")
        content = b"".join(copy(box)) if is_parent else file.read_at(box.start, box.end - box.start)
        return struct.pack(">I4s", 8 + len(content), box.name) + content

    whole = _Box(b"", 0, file.size_bytes)
    track = next((track for track in _tracks(file) if _track_id(file, track) == track_id), None)
    descriptions = track and _find(file, track, b"mdia", b"minf", b"stbl", b"stsd")
    if not descriptions or int.from_bytes(file.read_at(descriptions.start + 4, 4)) != 1:
        return b""
    first = next(_boxes(file, 0, file.size_bytes))
    return b"".join(
        pack(box) for box in (first.name == b"ftyp" and first, _find(file, whole, b"moov")) if box
    )


def composition_offsets(file: MediaFile, track_id: int, num_samples: int) -> Integers | None:
    """Ticks from decoding each sample to showing it, or None unless the table has `num_samples` rows."""
    for track in _tracks(file):
        if _track_id(file, track) != track_id:
            continue
        table = _find(file, track, b"mdia", b"minf", b"stbl", b"ctts")
        if table is None:
            return np.zeros(num_samples, np.int64)
        data = file.read_at(table.start + 8, table.end - table.start - 8)
        counts, offsets = np.frombuffer(data, ">i4", len(data) // 8 * 2).reshape(-1, 2).T.astype(np.int64)
        if counts.sum() == num_samples and counts.min() >= 0:
            return np.repeat(offsets, counts)
    return None


def read_edits(file: MediaFile, track_id: int, fewest: int = 1) -> list[Edit]:
    """Empty unless the track's edit list has so many entries, and its tables agree."""

    def content(parent: _Box | None, *path: bytes) -> bytes:
        box = parent and _find(file, parent, *path)
        return file.read_at(box.start, box.end - box.start) if box else b""

    track = next((track for track in _tracks(file) if _track_id(file, track) == track_id), None)
    listed = content(track, b"edts", b"elst")
    entries = _rows(listed, ">u8,>i8,>i4" if listed[:1] == b"\1" else ">u4,>i4,>i4").tolist()
    if len(entries) < fewest:
        return []
    headers = content(track, b"mdia", b"mdhd"), content(_Box(b"", 0, file.size_bytes), b"moov", b"mvhd")
    scale, movie_scale = map(_after_times, headers)
    runs = _rows(content(track, b"mdia", b"minf", b"stbl", b"stts"), ">u4,>u4")
    counts, steps = runs["f0"].astype(np.int64), runs["f1"].astype(np.int64)
    if not (scale and movie_scale and 0 < counts.sum() <= _MAX_FRAMES):
        return []
    steps = np.repeat(steps, counts)
    if (offsets := composition_offsets(file, track_id, len(steps))) is None:
        return []
    times, edits, start = np.sort(np.cumsum(steps) - steps + offsets), [], Fraction(0)
    for length, first, _ in entries:
        seconds = Fraction(length, movie_scale)
        if first >= 0:  # Otherwise it is a pause.
            place, stop = times.searchsorted([first, min(first + round(seconds * scale), 2**62)]).tolist()
            lead = int(times[place]) - first if 0 < place < len(times) else 0
            edits.append(Edit(start, Fraction(lead, scale), stop - place))
        start += seconds
    return edits


def _rows(table: bytes, dtype: str) -> NDArray[np.void]:
    """Those that follow a box's version and count."""
    return np.frombuffer(table[8:], dtype, len(table[8:]) // np.dtype(dtype).itemsize)


def _tracks(file: MediaFile) -> Iterator[_Box]:
    if movie := _find(file, _Box(b"", 0, file.size_bytes), b"moov"):
        yield from (box for box in _boxes(file, movie.start, movie.end) if box.name == b"trak")


def _track_id(file: MediaFile, track: _Box) -> int | None:
    header = _find(file, track, b"tkhd")
    if header is None:
        return None
    return _after_times(file.read_at(header.start, 24))


def _after_times(header: bytes) -> int:
    """The number that follows a header's two dates: a track's id, or a clock's ticks a second."""
    return int.from_bytes(header[20:24] if header[:1] == b"\1" else header[12:16])


def _find(file: MediaFile, parent: _Box, name: bytes, *deeper: bytes) -> _Box | None:
    box = next((box for box in _boxes(file, parent.start, parent.end) if box.name == name), None)
    return _find(file, box, *deeper) if box and deeper else box


def _boxes(file: MediaFile, start: int, end: int) -> Iterator[_Box]:
    while start + 8 <= min(end, file.size_bytes):
        header = file.read_at(start, 16)
        (size, name), header_bytes = struct.unpack_from(">I4s", header), 8
        if size == 1:
            size, header_bytes = int.from_bytes(header[8:]), 16
        size = size or end - start
        if size < header_bytes:
            return
        yield _Box(name, start + header_bytes, start + size)
        start += size
