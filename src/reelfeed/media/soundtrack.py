"""A video's sound on its picture's timeline: which of the file's times a moment has, and how to get there."""

import contextlib
import itertools
import math
from collections.abc import Generator
from fractions import Fraction

import av
import numpy as np
from av.audio.stream import AudioStream
from av.stream import Discard

from reelfeed.media.base import Piece
from reelfeed.media.decoder import Decoder
from reelfeed.media.files import MediaFile
from reelfeed.media.index import BROADCAST_FORMATS
from reelfeed.media.packets import demux
from reelfeed.media.sound import PRE_ROLL_SECONDS, SoundPackets, choose_sound, decode_sound, seconds_of

# A file may hold sound well before the picture that goes with it. After these, it is read from its start.
_SEEK_BACK_SECONDS = (0, 1, 10)


class Soundtrack:
    """It borrows the picture's demuxer, so no frames may be read until its pieces have all been taken."""

    def __init__(self, file: MediaFile, decoder: Decoder) -> None:
        self._file, self._decoder, self._index = file, decoder, decoder.track.index

    def pieces(self, start: Fraction, num_samples: int, sample_rate: int) -> Generator[Piece, None, None]:
        anchors, timeline = self._index.anchors, self._index.timeline
        changes = (round((timeline.time_of(each.frame) - start) * sample_rate) for each in anchors[1:])
        edges = [0, *(min(max(change, 0), num_samples) for change in changes), num_samples]
        for number, (first, last) in enumerate(itertools.pairwise(edges)):
            if first < last:
                zero = start + anchors[number].seconds - timeline.time_of(anchors[number].frame)
                try:
                    stream, packets = self._seek(number, float(zero) + first / sample_rate - PRE_ROLL_SECONDS)
                    yield from decode_sound(stream, packets, zero, (first, last), sample_rate)
                finally:
                    self._demux_only(self._decoder.stream)

    def _seek(self, anchor: int, seconds: float) -> tuple[AudioStream, SoundPackets]:
        """Packets from this time on the file's clock, or earlier. Where a seek lands is checked."""
        is_mp4 = self._decoder.container.format.name.startswith("mov")
        for back_seconds in _SEEK_BACK_SECONDS:
            stream = self._borrow(rewinds=False)
            try:
                is_exact = self._jump(stream, anchor, seconds - back_seconds, is_mp4)
            except av.FFmpegError:
                continue
            if is_exact is None:
                break
            packets = self._packets(stream, anchor)
            if is_exact:
                return stream, packets
            first = next((packet for packet in packets if packet.pts is not None), None)
            if first is not None and (seconds_of(first) or 0) <= seconds:
                return stream, itertools.chain([first], packets)
            packets.close()
        stream = self._borrow(rewinds=True)
        return stream, self._packets(stream, anchor)

    def _jump(self, stream: AudioStream, anchor: int, seconds: float, is_mp4: bool) -> bool | None:
        """Whether it is sure not to have gone too far. None if only opening the file again will do."""
        container, index, own = self._decoder.container, self._index, self._index.anchors[anchor]
        if is_mp4 and len(stream.index_entries):  # Its index lists every packet.
            ticks = math.floor(seconds / float(stream.time_base or 1))
            if (
                self._decoder.stream.frames == 0 and seconds <= own.seconds
            ):  # Fragments are found as they come.
                return None
            container.seek(max(ticks, stream.index_entries[0].timestamp), stream=stream)
            return self._decoder.stream.frames > 0
        if container.format.name in BROADCAST_FORMATS:
            time = index.timeline.time_of(own.frame) + max(0, Fraction(seconds) - own.seconds)
            frame = index.timeline.select(time, Fraction(0), 1)[0][0]
            key = index.key_packets[np.searchsorted(index.key_frames, frame, side="right") - 1]
            lowest = self._bytes_of(anchor)[0]
            position = lowest if seconds <= own.seconds else max(lowest, self._decoder.track.positions[key])
            container.seek(int(position), unsupported_byte_offset=True)
            return bool(position == lowest)
        if seconds <= index.anchors[0].seconds:
            return None
        picture = self._decoder.stream  # Such files index their keyframes, and seldom their sound.
        container.seek(math.floor(seconds / float(picture.time_base or 1)), stream=picture)
        return False

    def _borrow(self, rewinds: bool) -> AudioStream:
        stream = choose_sound(self._decoder.lend_container(rewinds))
        assert stream is not None
        self._demux_only(stream, self._decoder.stream)
        return stream

    def _packets(self, stream: AudioStream, anchor: int) -> Generator["av.Packet[AudioStream]", None, None]:
        self._demux_only(stream)
        lowest, end = self._bytes_of(anchor)
        position = None
        with contextlib.closing(demux(self._decoder.container, stream)) as packets:
            for packet in packets:
                position = position if packet.pos is None else packet.pos
                if position is not None and position >= end:
                    return
                if position is None or position >= lowest:
                    yield packet
        if self._decoder.container.format.name.startswith("mov") and len(entries := stream.index_entries):
            self._file.require_bytes(entries[-1].pos + entries[-1].size)

    def _bytes_of(self, anchor: int) -> tuple[int, float]:
        """Recordings that were joined may have the same times, and then only their places tell them apart."""
        anchors = self._index.anchors
        if self._decoder.container.format.name not in BROADCAST_FORMATS:
            return 0, math.inf
        following = anchors[anchor + 1].position if anchor + 1 < len(anchors) else -1
        return max(0, anchors[anchor].position) if anchor else 0, following if following > 0 else math.inf

    def _demux_only(self, *wanted: av.stream.Stream) -> None:
        for stream in self._decoder.container.streams:
            stream.discard = Discard.default if stream in wanted else Discard.all
