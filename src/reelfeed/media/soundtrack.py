"""A video's sound on its picture's timeline: which of the file's times a moment has, and how to get there."""

import bisect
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
from reelfeed.media.edits import anchors_under
from reelfeed.media.files import MediaFile, damaged, truncated
from reelfeed.media.framing import GAPLESS_FORMATS, has_avi_chunk, has_lost_data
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
_SETTLING_SECONDS = 0.1  # A decoder takes this long to get over a loss.
_LOST = "a part of its sound is lost"
_AVI_CHUNKS_BEFORE = 3  # A seek may land on a lost one, and the first that it finds is passed over.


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
        last_frames, _ = timeline.select(start + Fraction(num_samples, sample_rate), Fraction(0), 1)
        self._decoder.require_intact(int(last_frames[0]))
        changes = (round((timeline.time_of(each.frame) - start) * sample_rate) for each in anchors[1:])
        edges = [0, *(min(max(change, 0), num_samples) for change in changes), num_samples]
        for number, (first, last) in enumerate(itertools.pairwise(edges)):
            if first < last:
                zero = float(start + anchors[number].seconds - timeline.time_of(anchors[number].frame))
                begin, end = zero + first / sample_rate, zero + last / sample_rate
                try:
                    stream, packets = self._seek(number, begin - PRE_ROLL_SECONDS)
                    if self._format_name == "avi":
                        packets = self._without_lost_chunks(stream, packets)
                    elif not self._format_name.startswith("mov"):  # Its index finds every packet.
                        shown = zero + float(timeline.duration - start)
                        begin = max(begin - _SETTLING_SECONDS, float(anchors[number].seconds))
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
            num_listed = len(self._decoder.stream.index_entries)
            if self._format_name == "avi" and num_listed < len(self._decoder.track.sizes):
                break  # After a seek, the time is what the index adds up to, and this one has holes.
            try:
                is_sure = self._jump(stream, anchor, aim)
            except av.FFmpegError:
                continue
            packets = self._packets(stream, anchor)
            if is_sure:
                return stream, packets
            # The packets of the page on which it lands may be cut, or wrongly timed.
            landing = getattr(next(packets, None), "pos", None)
            places = (None, landing)
            first = next((each for each in packets if each.pos not in places and each.pts is not None), None)
            if first is not None and (seconds_of(first) or 0) <= seconds:
                if self._format_name in GAPLESS_FORMATS and self._is_lost(stream, landing, first.pos):
                    raise damaged(_LOST)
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
        begun = reached = math.inf
        position, is_gapless = None, self._format_name in GAPLESS_FORMATS
        for packet in packets:
            seconds, here = seconds_of(packet), position if packet.pos is None else packet.pos
            if position is None and seconds is not None and self._format_name not in BROADCAST_FORMATS:
                is_first = is_gapless and seconds <= self._anchors[0].seconds + JITTER_SECONDS
                if is_first or seconds > begin + JITTER_SECONDS:  # The track's start may be what is lost.
                    begun, reached, position = -math.inf, -math.inf, 0
            is_gap = seconds is not None and seconds > max(begin, reached + JITTER_SECONDS) and begun < end
            if (is_gap or is_gapless) and self._is_lost(stream, position, here):
                raise damaged(_LOST)
            if seconds is not None:
                begun, reached = seconds, seconds + (packet.duration or 0) * float(packet.time_base)
            position = here
            yield packet
        ends_early = reached + _USUAL_SHORTFALL_SECONDS < end and self._bytes_of(anchor)[1] == math.inf
        if ends_early and self._is_lost(stream, position, self._file.size_bytes):
            raise truncated("the end of its sound is lost")

    def _is_lost(self, stream: AudioStream, start: int | None, end: int | None) -> bool:
        if start is None or end is None:
            return False
        return has_lost_data(self._file, self._format_name, stream.id, start, end)

    def _without_lost_chunks(self, stream: AudioStream, packets: SoundPackets) -> SoundPackets:
        """AVI times sound by counting it, so a loss leaves no gap. Its index says where each chunk was."""
        entries, number = stream.index_entries, None
        for packet in packets:
            if packet.pos is not None:
                if number is None:
                    following = bisect.bisect(entries, packet.pos, key=lambda entry: entry.pos)
                    number = max(0, following - 1 - _AVI_CHUNKS_BEFORE)
                # Up to the chunk after this one, whose loss may have begun here.
                while number < len(entries) and (not number or entries[number - 1].pos <= packet.pos):
                    own, before = entries[number], entries[max(0, number - 1)]
                    # FFmpeg lists a track that is one long chunk in parts, with no header between them.
                    if own.pos != before.pos + before.size and not has_avi_chunk(self._file, own.pos):
                        raise damaged(_LOST)
                    number += 1
            yield packet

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
