"""The framing around packets. Where it is broken, FFmpeg skips ahead in silence, and what remains looks like
a recording with a pause or an early end.
"""

import functools
import re
import zlib
from collections.abc import Callable

import numpy as np

from reelfeed.media.container import promised_bytes
from reelfeed.media.files import MediaFile

GAPLESS_FORMATS = ("ogg", "mxf")  # What follows a loss may take over its times.

# From a boundary to the next, which for a parent is its first child. None if no header stands there.
_Step = Callable[[MediaFile, int], int | None]

_CELL_BYTES = 188
_SYNC, _HAS_PAYLOAD, _FILLER_ID = 0x47, 0x10, 0x1FFF
_CELLS_BEFORE = 5000  # Enough to hold a cell of each of the other streams.
_MOST_TRAILING_ZEROS = 2**16
_MOST_BYTES = 2**24
_HOLE_BYTES, _TAIL_BYTES, _AHEAD_BYTES = 128, 1024, 2**22
_MATROSKA_BLOCKS = (0xA1, 0xA3)
_MATROSKA_PARENTS = (b"\x18\x53\x80\x67", b"\x1f\x43\xb6\x75", b"\xa0")  # segments, clusters and groups
_AVI_NAME = re.compile(rb"[\w ]{4}")
_FLV_TAGS = (8, 9, 18)  # sound, picture and metadata
_MXF_KEY = b"\x06\x0e\x2b\x34"
_ASF_PROPERTIES = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")
_ASF_WIDTHS = (0, 1, 2, 4)  # of a field, by the two bits that announce it
_PACK, _PROGRAM_END = 0xBA, 0xB9
_MOST_PADDING_BYTES = 20  # A Video CD has these zeros after each packet of sound.
_OGG_HEADER_BYTES = 27
_MIRRORED = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))


def has_lost_data(file: MediaFile, format_name: str, stream_id: int, start: int, end: int) -> bool:
    """Between two positions of a stream's packets, or from its last to the file's size. False if unknown."""
    if format_name == "mpegts":
        return _has_lost_cells(file, stream_id, start, end)
    if format_name == "mpeg":
        reached = _walk(file, _after_program_packet, start, end)[1]
        return end < file.size_bytes if reached is None else reached != end  # Padding may follow the last.
    return find_break(file, format_name, start, end) is not None


def can_find_break(format_name: str) -> bool:
    return format_name in ("asf", *_STEPS)


def find_break(file: MediaFile, format_name: str, start: int, end: int) -> int | None:
    """Where the framing breaks, from a packet's position or 0 up to a later one's or the file's size."""
    after = _asf_step(file) if format_name == "asf" else _STEPS.get(format_name)
    if after is None:
        return None
    if end == file.size_bytes and start < (stated := _stated_end(file, format_name)):
        end = stated
    if not start:
        file = _ReadAhead(file, end)
    walks = [
        _walk(file, after, first, end)
        for first in (_blocks_at(file, start) if start and after is _after_element else [start])
    ]
    if any(reached is not None and reached <= file.size_bytes for _, reached in walks):
        return None
    return max((last for last, _ in walks), default=0) or None  # At 0, something precedes the header.


def ends_in_zeros(file: MediaFile, format_name: str) -> bool:
    """Padding does not count, where the headers tell it from the content."""
    if any(file.read_tail(_TAIL_BYTES)):
        return False
    return not any(file.read_at(max(0, _stated_end(file, format_name) - _TAIL_BYTES), _TAIL_BYTES))


def has_unfilled_cells(file: MediaFile, stream_id: int, position: int) -> bool:
    """Whether an MPEG-TS file ends in too many zeros for padding, or in zeros from within a picture's cell.

    `position` is that of any cell.
    """
    if any(file.read_tail(_TAIL_BYTES)):
        return False
    tail = file.read_tail(_MOST_TRAILING_ZEROS)
    if not (content := tail.rstrip(b"\0")):
        return True
    last = file.size_bytes - len(tail) + len(content) - 1
    for size in (_CELL_BYTES, _CELL_BYTES + 4):
        cell = file.read_at(max(0, last - (last - position) % size), size)[-_CELL_BYTES:]
        if cell[0] == _SYNC and int.from_bytes(cell[1:3]) & _FILLER_ID == stream_id:
            return not any(cell[-2:])
    return False


def _stated_end(file: MediaFile, format_name: str) -> int:
    """After which anything may have been appended. The file's size, if its headers do not say."""
    end = promised_bytes(file, format_name.partition(",")[0])
    if end and format_name == "avi":  # Beyond a gigabyte, it goes on in further parts.
        end += 8
        while end < file.size_bytes and (head := file.read_at(end, 8)).startswith(b"RIFF"):
            end += 8 + int.from_bytes(head[4:], "little")
    return min(end or file.size_bytes, file.size_bytes)


def has_hole_at(file: MediaFile, position: int) -> bool:
    """Whether zeros explain a break, and the file goes on after them."""
    data = file.read_at(max(0, position - _HOLE_BYTES), _MOST_BYTES)
    return bytes(_HOLE_BYTES) in data and any(file.read_tail(_TAIL_BYTES))


def has_avi_chunk(file: MediaFile, position: int) -> bool:
    return _after_avi_chunk(file, position) is not None


class _ReadAhead(MediaFile):
    """For a long walk, in which a store would otherwise get a request for each header."""

    def __init__(self, file: MediaFile, end: int) -> None:
        self._source, self._end, self.size_bytes = file, end, file.size_bytes
        self._start, self._data = 0, b""

    def read_at(self, offset: int, num_bytes: int) -> bytes:
        if not self._start <= offset <= self._start + len(self._data) - num_bytes:
            ahead = max(num_bytes, min(_AHEAD_BYTES, self._end - offset))
            self._start, self._data = offset, self._source.read_at(offset, ahead)
        return self._data[offset - self._start : offset - self._start + num_bytes]


def _walk(file: MediaFile, after: _Step, start: int, end: int) -> tuple[int, int | None]:
    """The last boundary before `end` that the chain reaches, and the next, unless it breaks there."""
    last = start
    position: int | None = start
    while position is not None and position < end:
        last, position = position, after(file, position)
    return last, position


def _has_lost_cells(file: MediaFile, stream_id: int, start: int, end: int) -> bool:
    """MPEG-TS counts each stream's cells. All counts skip where recordings were joined, which is no loss."""
    for prefix in (0, 4):  # Blu-ray and AVCHD put a time before each cell.
        size = prefix + _CELL_BYTES
        num_before = min(start // size, _CELLS_BEFORE)
        data = file.read_at(
            start - num_before * size, (num_before + 1) * size + min(end - start, _MOST_BYTES)
        )
        cells = np.frombuffer(data, np.uint8, len(data) // size * size).reshape(-1, size)
        heads = cells[:, prefix : prefix + 4]
        is_whole = heads[:, 0] == _SYNC
        if not is_whole[max(0, num_before - 2) : num_before + 1].all():
            continue
        if (end - start) % size or not is_whole[num_before:].all():
            return True
        ids = (heads[:, 1] & 0x1F) * np.int64(256) + heads[:, 2]
        ids[~is_whole | (heads[:, 3] & _HAS_PAYLOAD == 0)] = _FILLER_ID
        skipping = set()
        for own in set(ids.tolist()) - {_FILLER_ID}:
            (places,) = (ids == own).nonzero()
            if np.any((np.diff(heads[places, 3]) % 16 > 1) & (places[1:] > num_before)):
                skipping.add(own)
        return skipping == {stream_id}
    return False


def _after_cells(file: MediaFile, position: int) -> int | None:
    """Up to any zeros that outlast a cell. Cells that are out of step only show a join."""
    data = file.read_at(position, 2**15)
    length = data.find(bytes(2 * _CELL_BYTES))
    if length < 0:
        length = len(data) - 2 * _CELL_BYTES * (position + len(data) < file.size_bytes)
    return position + length if length else None


def _after_program_packet(file: MediaFile, position: int) -> int | None:
    head = file.read_at(position, _MOST_PADDING_BYTES)
    if not any(head):
        padding_end = position + len(head)
        return padding_end if any(file.read_at(padding_end, 3) or b"end") else None
    if head[:3] != b"\0\0\1" or len(head) < 4:
        return None
    head = head.ljust(_MOST_PADDING_BYTES, b"\0")
    if head[3] == _PACK:  # MPEG-2's, with its stuffing, or MPEG-1's
        return position + (14 + head[13] % 8 if head[4] >> 6 == 1 else 12)
    return position + (4 if head[3] == _PROGRAM_END else 6 + int.from_bytes(head[4:6]))


def _after_ogg_page(file: MediaFile, position: int) -> int | None:
    head = file.read_at(position, _OGG_HEADER_BYTES + 255)
    if head[:4] != b"OggS" or len(head) < _OGG_HEADER_BYTES:
        return None
    lengths = head[_OGG_HEADER_BYTES:][: head[_OGG_HEADER_BYTES - 1]]
    page = file.read_at(position, _OGG_HEADER_BYTES + len(lengths) + sum(lengths))
    # Ogg's checksum is zlib's with the bits in reverse, and without its inversions.
    mirrored = (page[:22] + bytes(4) + page[26:]).translate(_MIRRORED)
    checksum = zlib.crc32(mirrored, 0xFFFFFFFF) ^ 0xFFFFFFFF
    return position + len(page) if checksum.to_bytes(4).translate(_MIRRORED) == page[22:26] else None


def _blocks_at(file: MediaFile, content: int) -> list[int]:
    """Where the element may begin whose content is at a packet's position. A size can look like a header."""
    before = file.read_at(content - 9, 9)
    return [
        content - width - 1
        for width in range(1, 9)
        if before[-width - 1] in _MATROSKA_BLOCKS and _width_of(before[-width]) == width
    ]


def _after_element(file: MediaFile, position: int) -> int | None:
    head = file.read_at(position, 13).ljust(13, b"\0")
    if (id_width := _width_of(head[0])) > 4 or (size_width := _width_of(head[id_width])) > 8:
        return None
    if head[0] in _MATROSKA_BLOCKS and not head[1 + size_width]:  # It names no track.
        return None
    size = int.from_bytes(head[id_width : id_width + size_width]) % 128**size_width
    return position + id_width + size_width + (0 if head[:id_width] in _MATROSKA_PARENTS else size)


def _width_of(first_byte: int) -> int:
    """Of one of Matroska's numbers, in bytes."""
    return 9 - first_byte.bit_length()


def _after_avi_chunk(file: MediaFile, position: int) -> int | None:
    head = file.read_at(position, 8)
    if not _AVI_NAME.match(head):
        return None
    size = 4 if head[:4] in (b"RIFF", b"LIST") else int.from_bytes(head[4:], "little")
    return min(position + 8 + size + size % 2, max(position + 8 + size, file.size_bytes))


def _after_flv_tag(file: MediaFile, position: int) -> int | None:
    """Each is followed by its size again, without which FFmpeg drops it."""
    head = file.read_at(position, 11).ljust(11, b"\0")
    if head[:3] == b"FLV":
        return position + int.from_bytes(head[5:9]) + 4
    size = int.from_bytes(head[1:4])
    end = position + 11 + size + 4
    is_blank = end <= file.size_bytes and int.from_bytes(file.read_at(end - 8, 8)) < size
    return end if head[0] & 0x1F in _FLV_TAGS and not is_blank else None


def _after_mxf_item(file: MediaFile, position: int) -> int | None:
    head = file.read_at(position, 25).ljust(25, b"\0")
    if not head.startswith(_MXF_KEY):
        return None
    width = max(0, head[16] - 0x80)
    return position + 17 + width + int.from_bytes(head[17 : 17 + width] or head[16:17])


def _asf_step(file: MediaFile) -> _Step | None:
    """ASF has a header, packets of one size, and then indexes."""
    header_bytes = int.from_bytes(file.read_at(16, 8), "little")
    properties = file.read_at(0, min(header_bytes, _MOST_BYTES)).partition(_ASF_PROPERTIES)[2]
    size = int.from_bytes(properties[80:84], "little")
    data_bytes = int.from_bytes(file.read_at(min(header_bytes, file.size_bytes) + 16, 8), "little")
    if not size or properties[72] & 1:  # A broadcast does not say where its packets end.
        return None
    return functools.partial(_after_asf_packet, range(header_bytes + 50, header_bytes + data_bytes, size))


def _after_asf_packet(packets: range, file: MediaFile, position: int) -> int | None:
    """One holds parts of several frames, each behind a header that names its stream."""
    if position not in packets:
        return packets.start if position < packets.start else file.size_bytes
    data = file.read_at(position, min(packets.step, _MOST_BYTES)) or b"\0"

    def widths(flags: int, *shifts: int) -> int:
        return sum(_ASF_WIDTHS[flags >> shift & 3] for shift in shifts)

    def number(at: int, width: int) -> int:
        return int.from_bytes(data[at : at + width], "little")

    at = 1 + data[0] % 16 if data[0] & 0x80 else 0  # past the error correction
    of_packet, of_parts = number(at, 1), number(at + 1, 1)
    at += 2 + widths(of_packet, 1, 3, 5) + 6  # past the sequence, padding and length, and two times
    counted = number(at, 1) if of_packet & 1 else 1
    at += of_packet & 1
    for _ in range(counted % 64 or 1):
        if not number(at, 1):
            return None
        at += 1 + widths(of_parts, 2, 4)  # past the stream, the offset and the frame's number
        at += widths(of_parts, 0) + number(at, widths(of_parts, 0))  # past what every part of it repeats
        at += widths(counted, 6) + number(at, widths(counted, 6))
    return position + packets.step


_STEPS: dict[str, _Step] = {
    "matroska": _after_element,
    "matroska,webm": _after_element,  # its name when FFmpeg had to guess
    "mpeg": _after_program_packet,
    "mpegts": _after_cells,
    "ogg": _after_ogg_page,
    "avi": _after_avi_chunk,
    "flv": _after_flv_tag,
    "mxf": _after_mxf_item,
}
