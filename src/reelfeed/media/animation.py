"""Animated GIF, APNG and WebP files, which are videos. Their timing is read without decoding them."""

import io
import itertools
import math
import struct
from collections.abc import Iterator
from fractions import Fraction

import numpy as np
from PIL.ImageFile import ImageFile

from reelfeed.media.base import Colour, Wanted
from reelfeed.media.files import MediaFile, UnreadableError, truncated
from reelfeed.media.pillow import open_header
from reelfeed.media.still import Still
from reelfeed.media.timeline import Timeline, constant_rate

# Browsers show a frame for a tenth of a second if it asks for a hundredth or less.
_TOO_SHORT, _INSTEAD = Fraction(1, 100), Fraction(1, 10)
_WEBP_HAS_ALPHA = 0x10
_FINEST_TICK = Fraction(1, 10**6)
# A frame can take a dozen bytes, and yet each is drawn on the whole canvas.
_MAX_FRAMES, _MAX_TOTAL_PIXELS = 100_000, 10**10


def open_image(file: MediaFile, format_name: str, background: Colour) -> Still:
    read_delays = {"gif": _gif_delays, "png": _png_delays, "webp": _webp_delays}.get(format_name)
    delays = list(itertools.islice(read_delays(file), _MAX_FRAMES + 1)) if read_delays else []
    if len(delays) > 1:
        return Animation(file, format_name, background, delays)
    return Still(file, format_name, background)


class Animation(Still):
    def __init__(self, file: MediaFile, format_name: str, background: Colour, delays: list[Fraction]) -> None:
        super().__init__(file, format_name, background)
        width, height = self._image.size
        if len(delays) > min(_MAX_FRAMES, _MAX_TOTAL_PIXELS / (width * height)):
            raise UnreadableError(
                f"It exceeds the limit for an animation, of {_MAX_FRAMES:,} frames and "
                f"{_MAX_TOTAL_PIXELS:,} pixels in all. Shorten it, or convert it to MP4."
            )
        self._first = int(self._image.info.get("default_image") is True)  # An APNG's poster is no frame.
        self.timeline = _timeline([delay if delay > _TOO_SHORT else _INSTEAD for delay in delays])

    def check_complete(self) -> None:
        """Reading the delays has been through the whole file."""

    def decode_all(self) -> None:
        for index in range(self.timeline.num_frames):
            self._seek(index)
            self._image.load()

    def _read(self, wanted: Wanted) -> None:
        for index, targets in wanted.items():
            self._seek(index)
            self.write(targets, self._displayed_size())

    def _seek(self, index: int) -> None:
        if self._first + index < self._image.tell():  # Pillow cannot always rewind an APNG.
            self._opened = None
        self._image.seek(self._first + index)

    def _open(self) -> ImageFile:
        if self._format_name != "webp":
            return super()._open()
        # What no frame covers is transparent, even if every frame is opaque and the header says so.
        data = bytearray(self._file.read_at(0, self._file.size_bytes))
        data[20] |= _WEBP_HAS_ALPHA
        return open_header(io.BytesIO(data), "webp")


def _timeline(delays: list[Fraction]) -> Timeline:
    tick = max(Fraction(1, math.lcm(100, *(delay.denominator for delay in delays))), _FINEST_TICK)
    edges, keyframes = np.cumsum([0, *(round(delay / tick) for delay in delays)]), np.zeros(1, np.int64)
    rate = constant_rate(edges, tick)
    return Timeline.constant(len(delays), rate, keyframes) if rate else Timeline(edges, tick, keyframes)


def _gif_delays(file: MediaFile) -> Iterator[Fraction]:
    data = file.read_at(0, file.size_bytes)

    def palette_bytes(flags: int) -> int:
        return 3 << (flags & 7) + 1 if flags & 0x80 else 0

    try:
        position, delay = 13 + palette_bytes(data[10]), 0
        while position != len(data) and (block := data[position : position + 2])[:1] != b";":
            if block[0] not in b"!,":
                position += 1
                continue
            if block == b"!\xf9":
                delay = data[position + 4] | data[position + 5] << 8
            position += 2 if block[:1] == b"!" else 11 + palette_bytes(data[position + 9])
            while data[position]:
                position += 1 + data[position]
            position += 1
            if block[:1] == b",":
                yield Fraction(delay, 100)
                delay = 0
    except IndexError:
        raise truncated("it ends inside a frame") from None


def _png_delays(file: MediaFile) -> Iterator[Fraction]:
    position, is_animated = 8, False
    while True:
        file.require_bytes(position + 12)
        size, name = struct.unpack(">I4s", file.read_at(position, 8))
        if name == b"IEND" or (name == b"IDAT" and not is_animated):
            return
        file.require_bytes(position + 12 + size)
        is_animated |= name == b"acTL"
        if name == b"fcTL":
            numerator, denominator = struct.unpack(">HH", file.read_at(position + 28, 4))
            yield Fraction(numerator, denominator or 100)
        position += 12 + size


def _webp_delays(file: MediaFile) -> Iterator[Fraction]:
    position, end = 12, 8 + int.from_bytes(file.read_at(4, 4), "little")
    file.require_bytes(end)
    while position + 8 <= end:
        chunk = file.read_at(position, 23)
        if chunk[:4] == b"ANMF":
            yield Fraction(int.from_bytes(chunk[20:23], "little"), 1000)
        size = int.from_bytes(chunk[4:8], "little")
        position += 8 + size + size % 2
