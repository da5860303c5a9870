"""The framing around packets. Where it is broken, FFmpeg skips ahead in silence, and what remains looks like
a recording with a pause or an early end.
"""

import itertools
import zlib
from collections.abc import Callable

import numpy as np

from reelfeed.media.files import MediaFile

_CELL_BYTES = 188
_SYNC, _HAS_PAYLOAD, _FILLER_ID = 0x47, 0x10, 0x1FFF
_CELLS_BEFORE = 5000  # Enough to hold a cell of each of the other streams.
_MOST_BYTES = 2**24
_MATROSKA_BLOCKS, _MATROSKA_PARENTS = (0xA1, 0xA3), (b"\x1f\x43\xb6\x75", b"\xa0")  # clusters and groups
_PACK, _PROGRAM_END = 0xBA, 0xB9
_MOST_PADDING_BYTES = 20  # A Video CD has these zeros after each packet of sound.
_OGG_HEADER_BYTES = 27
_MIRRORED = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))


def has_lost_data(file: MediaFile, format_name: str, stream_id: int, start: int, end: int) -> bool:
    """Between two positions of a stream's packets, or from its last to the file's size. False if unknown."""
    if format_name == "mpegts":
        return _has_lost_cells(file, stream_id, start, end)
    if format_name == "mpeg":
        reached = _walk(file, _after_program_packet, start, end)
        return end < file.size_bytes if reached is None else reached != end  # Padding may follow the last.
    if format_name == "ogg":
        return _walk(file, _after_ogg_page, start, end) != end
    if format_name.startswith("matroska") and end < file.size_bytes:  # Its header tells of a truncation.
        pairs = list(itertools.product(_blocks_at(file, start), _blocks_at(file, end)))
        return bool(pairs) and all(_walk(file, _after_element, first, last) != last for first, last in pairs)
    return False


def _walk(file: MediaFile, after: Callable[[MediaFile, int], int | None], start: int, end: int) -> int | None:
    """The first boundary from `end` on, or None if the chain breaks before it."""
    position: int | None = start
    while position is not None and position < end:
        position = after(file, position)
    return position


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
    """The next Matroska element, which for a parent is its first child."""
    head = file.read_at(position, 12).ljust(12, b"\0")
    if (id_width := _width_of(head[0])) > 4 or (size_width := _width_of(head[id_width])) > 8:
        return None
    size = int.from_bytes(head[id_width : id_width + size_width]) % 128**size_width
    return position + id_width + size_width + (0 if head[:id_width] in _MATROSKA_PARENTS else size)


def _width_of(first_byte: int) -> int:
    """Of one of Matroska's numbers, in bytes."""
    return 9 - first_byte.bit_length()
