"""A video's sound on its picture's timeline: which of the file's times a moment has, and how to get there."""

import contextlib
import functools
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
from reelfeed.media.edits import anchors_under
from reelfeed.media.files import MediaFile, damaged, truncated
from reelfeed.media.framing import has_lost_data
from reelfeed.media.index import BROADCAST_FORMATS
from reelfeed.media.mp4 import read_edits
from reelfeed.media.packets import demux
from reelfeed.media.sound import (
    JITTER_SECONDS,
    PRE_ROLL_SECONDS,
    SoundPackets,
    choose_sound,
    decode_sound,
    seconds_of,
)

# A file may hold sound well before the picture that goes with it. After these, it is read from its start.
_SEEK_BACK_SECONDS = (0, 1, 10)
_USUAL_SHORTFALL_SECONDS = 0.02  # A codec's delay may cost a track so much of its end.


class Soundtrack:
    """It borrows the picture's demuxer, so no frames may be read until its pieces have all been taken."""

    def __init__(self, file: MediaFile, decoder: Decoder) -> None:
        self._file, self._decoder, self._index = file, decoder, decoder.track.index
        self._format_name, self._anchors = decoder.container.format.name, self._index.anchors
        if self._format_name.startswith("mov"):
            sound = choose_sound(decoder.lend_container(rewinds=False))
            assert sound is not None
            edits = read_edits(file, decoder.stream.id), read_edits(file, sound.id, fewest=2)
            self._anchors = anchors_under(self._index, *edits)

    def pieces(self, start: Fraction, num_samples: int, sample_rate: int) -> Generator[Piece, None, None]:
        anchors, timeline = self._anchors, self._index.timeline
        changes = (round((timeline.time_of(each.frame) - start) * sample_rate) for each in anchors[1:])
        edges = [0, *(min(max(change, 0), num_samples) for change in changes), num_samples]
        for number, (first, last) in enumerate(itertools.pairwise(edges)):
            if first < last:
                zero = float(start + anchors[number].seconds - timeline.time_of(anchors[number].frame))
                begin, end = zero + first / sample_rate, zero + last / sample_rate
                try:
                    stream, packets = self._seek(number, begin - PRE_ROLL_SECONDS)
                    if not self._format_name.startswith("mov"):  # Its index finds every packet.
                        shown = zero + float(timeline.duration - start)
                        packets = self._without_losses(stream, packets, number, begin, min(end, shown))
                    yield from decode_sound(stream, packets, zero, (first, last), sample_rate)
                finally:
                    self._demux_only(self._decoder.stream)

    def _seek(self, anchor: int, seconds: float) -> tuple[AudioStream, SoundPackets]:
        """Packets from this time on the file's clock, or from earlier."""
        for back_seconds in _SEEK_BACK_SECONDS:
            aim = seconds - back_seconds
            if aim <= self._anchors[0].seconds and not self._can_return_to_start():
                break
            stream = self._borrow(rewinds=False)
            try:
                is_sure = self._jump(stream, anchor, aim)
            except av.FFmpegError:
                continue
            packets = self._packets(stream, anchor)
            if is_sure:
                return stream, packets
            # The packets of the page on which it lands may be cut, or wrongly timed.
            places = (None, getattr(next(packets, None), "pos", None))
            first = next((each for each in packets if each.pos not in places and each.pts is not None), None)
            if first is not None and (seconds_of(first) or 0) <= seconds:
                return stream, itertools.chain([first], packets)
            packets.close()
        stream = self._borrow(rewinds=True)
        return stream, self._packets(stream, anchor)

    def _can_return_to_start(self) -> bool:
        """Elsewhere, a seek passes over sound that precedes the first frame."""
        return self._format_name in BROADCAST_FORMATS or self._lists_every_packet()

    def _lists_every_packet(self) -> bool:
        """As an MP4 does, unless it is in fragments."""
        return self._format_name.startswith("mov") and self._decoder.stream.frames > 0

    def _jump(self, stream: AudioStream, anchor: int, seconds: float) -> bool:
        """Returns whether it is sure not to have gone too far. FFmpeg may land only near its target."""
        container, index, own = self._decoder.container, self._index, self._anchors[anchor]
        if self._format_name in BROADCAST_FORMATS:
            position = lowest = self._bytes_of(anchor)[0]
            if seconds > own.seconds:
                time = index.timeline.time_of(own.frame) + Fraction(seconds) - own.seconds
                frame = index.timeline.select(time, Fraction(0), 1)[0][0]
                key = index.key_packets[np.searchsorted(index.key_frames, frame, side="right") - 1]
                position = max(lowest, int(self._decoder.track.positions[key]))
            container.seek(position, unsupported_byte_offset=True)
            return position == lowest
        if self._lists_every_packet() and len(stream.index_entries):
            ticks = math.floor(seconds / float(stream.time_base or 1))
            container.seek(max(ticks, stream.index_entries[0].timestamp), stream=stream)
            return True
        picture = self._decoder.stream  # Other files index their keyframes, and seldom their sound.
        container.seek(math.floor(seconds / float(picture.time_base or 1)), stream=picture)
        return False

    def _without_losses(
        self, stream: AudioStream, packets: SoundPackets, anchor: int, begin: float, end: float
    ) -> SoundPackets:
        """Raises at a gap between these times, or an early end, that the recording did not have."""
        is_lost = functools.partial(has_lost_data, self._file, self._format_name, stream.id)
        reached, position = math.inf, None
        for packet in packets:
            seconds, here = seconds_of(packet), position if packet.pos is None else packet.pos
            is_gap = seconds is not None and seconds > max(begin, reached + JITTER_SECONDS) and reached < end
            # In Ogg, the page after a lost one takes over its times.
            is_suspect = is_gap or self._format_name == "ogg"
            if is_suspect and position is not None and here is not None and is_lost(position, here):
                raise damaged("a part of its sound is lost")
            if seconds is not None:
                reached = seconds + (packet.duration or 0) * float(packet.time_base)
            position = here
            yield packet
        ends_early = reached + _USUAL_SHORTFALL_SECONDS < end and self._bytes_of(anchor)[1] == math.inf
        if ends_early and position is not None and is_lost(position, self._file.size_bytes):
            raise truncated("the end of its sound is lost")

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
        if self._format_name.startswith("mov") and len(entries := stream.index_entries):
            self._file.require_bytes(entries[-1].pos + entries[-1].size)

    def _bytes_of(self, anchor: int) -> tuple[int, float]:
        """Recordings that were joined may have the same times, and then only their places tell them apart."""
        anchors = self._anchors
        if self._format_name not in BROADCAST_FORMATS:
            return 0, math.inf
        following = anchors[anchor + 1].position if anchor + 1 < len(anchors) else -1
        return max(0, anchors[anchor].position) if anchor else 0, following if following > 0 else math.inf

    def _demux_only(self, *wanted: av.stream.Stream) -> None:
        for stream in self._decoder.container.streams:
            stream.discard = Discard.default if stream in wanted else Discard.all
