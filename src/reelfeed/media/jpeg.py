"""JPEGs, decoded at no more than the size that is needed, and checked for damage."""

import re
import struct
import threading
from collections.abc import Iterable
from typing import Any

import numpy as np
import simplejpeg
from numpy.typing import NDArray

from reelfeed.media.base import Pixels, View
from reelfeed.media.files import damaged, truncated

# Red, green and blue, each (h, w). The level is the lowest byte of each number.
Planes = list[NDArray[np.unsignedinteger[Any]]]

# The decoder reduces by averaging blocks, which aliases unless the real filter has some work left.
_MARGIN = 4 / 3
_DAMAGE = re.compile(r"premature end of data|bad (Huffman|arithmetic) code|instead of RST")
_LEFT_OVER = re.compile(r"(\d+) extraneous bytes before marker 0xd[0-79]")
_HARMLESS_LEFT_OVER_BYTES = 8
HEAD_BYTES = 1024
_SEGMENT = struct.Struct(">HHBHHB")  # A marker and a length. The rest is that of a frame's header.
_SCAN, _FRAMES, _QUANTISATION, _JFIF = 0xFFDA, (0xFFC0, 0xFFC2), 0xFFDB, 0xFFE0
_HARMLESS = (0xFFC4, 0xFFDD, 0xFFFE)  # Huffman tables, the restart interval and comments
_KEPT_BYTES = 24 * 2**20
_scratch = threading.local()


def plain_size(head: bytes) -> tuple[int, int] | None:
    """Width and height, if the first bytes show a regular grey or colour JPEG without metadata."""
    position, size = 2, None
    while position + _SEGMENT.size <= len(head):
        marker, length, bits, height, width, num_channels = _SEGMENT.unpack_from(head, position)
        if marker == _SCAN and length in (8, 12):
            return size
        if (
            marker in _FRAMES
            and (bits, length, num_channels) in ((8, 11, 1), (8, 17, 3))
            and width
            and height
        ):
            size = width, height
        elif not (
            marker in _HARMLESS
            or (marker, length) == (_JFIF, 16)
            or (marker == _QUANTISATION and length in (67, 132) and bits < 4)
        ):
            break
        position += 2 + length
    return None


def largest_reduction(views: Iterable[View]) -> int:
    room = min(min(view.box[2] / view.width, view.box[3] / view.height) for view in views) / _MARGIN
    return next((reduction for reduction in (8, 4, 2) if reduction <= room), 1)


def decode(data: bytes, size: tuple[int, int], reduction: int) -> Planes | None:
    """The picture, valid until this thread's next call. None for a JPEG that is sound but irregular."""
    width, height = (-(-side // reduction) for side in size)
    buffer = _buffer(4 * width * height + 4)
    try:
        picture = simplejpeg.decode_jpeg(
            data, "RGBX", min_width=width, min_height=height, buffer=buffer, strict=True
        )
    except ValueError as error:
        message = str(error)
        if "Premature end of JPEG file" in message:
            raise truncated("it ends inside the picture") from error
        if _DAMAGE.search(message) or _has_lost_step(data, message):
            raise damaged(message) from error
        return None
    # NumPy narrows adjacent 32-bit numbers several times as fast as it gathers every fourth byte.
    return [np.ndarray(picture.shape[:2], "<u4", buffer, offset=channel) for channel in range(3)]


def _buffer(num_bytes: int) -> Pixels:
    """This thread's buffer. Fresh pages for each picture would cost a third as much as decoding it."""
    if num_bytes > _KEPT_BYTES:
        return np.empty(num_bytes, np.uint8)
    if not hasattr(_scratch, "buffer"):
        _scratch.buffer = np.empty(_KEPT_BYTES, np.uint8)
    buffer: Pixels = _scratch.buffer
    return buffer


def _has_lost_step(data: bytes, message: str) -> bool:
    """Whether the picture was complete before its data ran out. Some cameras just pad theirs."""
    left_over = _LEFT_OVER.search(message)
    if left_over is None or int(left_over[1]) <= _HARMLESS_LEFT_OVER_BYTES:
        return False
    end = data.rfind(b"\xff\xd9")
    return len(set(data[end - _HARMLESS_LEFT_OVER_BYTES : end])) > 1
