"""Decoding chosen frames of a video with the least work, and never the wrong ones."""

import itertools
from collections.abc import Iterator
from fractions import Fraction

import av
import numpy as np
from av.video.frame import PictureType, VideoFrame
from av.video.stream import VideoStream

from reelfeed.media.container import choose_stream, make_decoder, open_container
from reelfeed.media.files import MediaFile, damaged, describe
from reelfeed.media.index import FrameIndex, index_frames
from reelfeed.media.packets import HIDDEN, demux, list_packets, time_of
from reelfeed.media.timeline import Integers

# Other decoders lose wanted frames when they are told to skip some.
_EXACT_SKIPPING = ("h264", "hevc")
_UNTIMED_FORMATS = ("avi", "asf")
_BYTE_SEEKING_FORMATS = ("mpegts", "mpeg")
_MAX_DELAY_FRAMES = 16

Frames = Iterator[tuple[int, VideoFrame]]
PacketStream = Iterator["av.Packet[VideoStream]"]


class _BadStartError(Exception):
    """Decoding from this keyframe did not give every frame. An earlier start may."""


class Decoder:
    """A file's video stream, with random access by frame index."""

    def __init__(self, file: MediaFile, format_name: str | None) -> None:
        self._file, self._format_name = file, format_name
        self._open()
        try:
            # The decoder overwrites these with the values of each frame.
            self.first_size = (self.stream.width, self.stream.height)
            self.first_pixel_aspect = self.stream.sample_aspect_ratio
            self._packets = list_packets(file, self.container, self.stream)
            self.index = self._index()
            self._hide_undecodable_start()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self.container.close()

    def frames(self, wanted: Integers) -> Frames:
        """Yields the frames of rising, distinct indices.

        A start that turns out to be bad is made again from further back, so a frame can come twice. The
        last one counts, and only once the iteration has ended. Decoding from frame 0 is never repeated.
        """
        index = self.index
        keys = np.searchsorted(index.key_frames, wanted, side="right") - 1
        reached = np.maximum.accumulate(index.packet_of_frame[wanted])
        jumps = np.flatnonzero(index.key_packets[keys[1:]] > reached[:-1] + 1) + 1
        for start, stop in itertools.pairwise([0, *jumps.tolist(), len(wanted)]):
            yield from self._decode_with_back_off(int(keys[start]), wanted[start:stop])

    def _open(self) -> None:
        self.container = open_container(self._file, self._format_name)
        try:
            self.stream = choose_stream(self.container)
            self.codec = make_decoder(self.stream)
        except BaseException:
            self.close()
            raise

    def _index(self) -> FrameIndex:
        tick, rate = self.stream.time_base, self.stream.average_rate or self.stream.guessed_rate
        assert tick is not None
        return index_frames(
            self._packets,
            Fraction(tick.numerator, tick.denominator),
            Fraction(rate.numerator, rate.denominator) if rate else None,
            is_timed=self.container.format.name not in _UNTIMED_FORMATS,
        )

    def _hide_undecodable_start(self) -> None:
        """A stream cut at an open GOP opens with frames whose references are gone."""
        index, times = self.index, self._packets.times
        first_key = index.key_packets[0]
        if not index.is_reordered or times[index.packet_of_frame[0]] >= times[first_key]:
            return
        for packet in self._seek(0):
            for frame in self.codec.decode(packet):
                self._packets.flags[times < (frame.pts or 0)] |= HIDDEN
                self.index = self._index()
                return

    def _decode_with_back_off(self, key: int, wanted: Integers) -> Frames:
        for start in dict.fromkeys((key, max(key - 1, 0), 0)):
            try:
                yield from self._decode(start, wanted)
                return
            except _BadStartError as error:
                if start == 0:
                    raise damaged(str(error)) from None

    def _decode(self, key: int, wanted: Integers) -> Frames:
        """Decodes from a keyframe to the last wanted frame, and checks every frame on the way."""
        index, wanted_set = self.index, set(wanted.tolist())
        first_frame, first_packet = int(index.key_frames[key]), int(index.key_packets[key])
        owed: set[int] = set()  # packets that were sent, and whose frames must come out
        previous = first_frame - 1
        for number, frame in self._send(key, wanted, owed):
            position = int(index.frame_of_packet[number])
            if number == first_packet and key and not self._can_start(frame):
                raise _BadStartError(f"frame {first_frame} is marked as a keyframe, but is none")
            if index.is_reordered and 0 <= position < first_frame:
                continue
            if frame.is_corrupt:
                raise damaged(f"frame {max(position, previous + 1)} does not decode cleanly")
            if position < 0:
                continue
            if not index.is_reordered:
                position = previous + 1
            elif position <= previous:
                raise damaged(f"its timestamps contradict the order of its frames at frame {position}")
            previous = position
            owed.discard(number)
            if position in wanted_set:
                wanted_set.remove(position)
                yield position, frame
        if owed or wanted_set:
            missing = min([*wanted_set, *(int(index.frame_of_packet[number]) for number in owed)])
            raise _BadStartError(f"frame {missing} does not decode")

    def _can_start(self, frame: VideoFrame) -> bool:
        # H.264 may refresh gradually, and holds frames back until it has. Others would show grey.
        return self.codec.name == "h264" or frame.key_frame or frame.pict_type == PictureType.I

    def _send(self, key: int, wanted: Integers, owed: set[int]) -> Frames:
        """Feeds the decoder. Yields each frame that comes out, with the number of its packet."""
        index, packets = self.index, self._seek(key)
        codec, wanted_set = self.codec, set(wanted.tolist())
        first, last = int(index.key_packets[key]), int(index.packet_of_frame[wanted].max())
        first_frame = int(index.key_frames[key])
        may_skip = index.is_reordered and codec.name in _EXACT_SKIPPING
        if codec.name == "h264":
            # A stream need not declare how far it reorders, and the decoder drops frames until it knows.
            codec.reorder_depth = max(codec.reorder_depth, min(index.reorder_depth, _MAX_DELAY_FRAMES))

        num_decoded = 0
        for number, packet in zip(range(first, len(index.frame_of_packet)), packets, strict=False):
            position = int(index.frame_of_packet[number])
            if time_of(packet) != self._packets.times[number]:
                raise _BadStartError(f"packet {number} is not where the index says")
            if packet.is_corrupt:
                raise damaged(f"data is missing near frame {max(position, first_frame)}")
            is_skippable = may_skip and position not in wanted_set
            if may_skip:
                codec.skip_frame = "NONREF" if is_skippable else "DEFAULT"
            if position >= first_frame and not is_skippable:
                owed.add(number)
            for frame in self._decode_packet(_numbered(packet, number), num_decoded, position):
                assert frame.pts is not None
                num_decoded += index.frame_of_packet[frame.pts] >= 0
                yield frame.pts, frame
            # Without display times, only the frames that have come out show how far decoding has got.
            if number >= last and (index.is_reordered or first_frame + num_decoded > wanted[-1]):
                break
        for frame in self._decode_packet(None, num_decoded, int(wanted[-1])):
            if frame.pts is not None:
                yield frame.pts, frame

    def _decode_packet(
        self, packet: "av.Packet[VideoStream] | None", num_decoded: int, position: int
    ) -> list[VideoFrame]:
        try:
            return self.codec.decode(packet)
        except av.FFmpegError as error:
            detail = f"frame {max(position, 0)} does not decode: {describe(error)}"
            raise (damaged(detail) if num_decoded else _BadStartError(detail)) from error

    def _seek(self, key: int) -> PacketStream:
        """The packets from a keyframe on. FFmpeg lands only near its target, so the landing is checked."""
        table, target = self._packets, int(self.index.key_packets[key])
        position, time = int(table.positions[target]), int(table.times[target])
        self.codec.flush_buffers()
        aims = self.index.key_packets[max(key - 2, 0) : key + 1][::-1] if position >= 0 else ()
        for aim in aims:
            try:
                if self.container.format.name in _BYTE_SEEKING_FORMATS:
                    self.container.seek(int(table.positions[aim]), unsupported_byte_offset=True)
                else:
                    self.container.seek(int(table.times[aim]), stream=self.stream)
            except av.FFmpegError:
                continue
            packets = demux(self.container, self.stream)
            for packet in packets:
                if packet.pos == position and time_of(packet) == time:
                    return itertools.chain([packet], packets)
                if packet.pos is not None and packet.pos > position:
                    break
        self.close()
        self._open()
        return itertools.islice(demux(self.container, self.stream), target, None)


def _numbered(packet: "av.Packet[VideoStream]", number: int) -> "av.Packet[VideoStream]":
    """Replaces the packet's timestamp with its number, which the decoder hands on to the frame."""
    if packet.is_discard:  # The decoder would swallow its frame, and with it any sign of damage.
        original, packet = packet, av.Packet(bytes(packet))
        packet.is_keyframe = original.is_keyframe
        for side_data in original.iter_sidedata():
            packet.set_sidedata(side_data)
    packet.pts, packet.dts = number, None
    return packet
