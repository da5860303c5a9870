"""Decoding chosen frames of a video with the least work, and never the wrong ones."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from fractions import Fraction

import av
import numpy as np
from av.container import InputContainer
from av.video.frame import PictureType, VideoFrame
from av.video.stream import VideoStream
from numpy.typing import NDArray

from reelfeed.media import mp4
from reelfeed.media.container import choose_stream, make_decoder, open_container, skips_exactly
from reelfeed.media.files import MediaFile, UnreadableError, damaged, describe, truncated
from reelfeed.media.framing import ends_in_zeros, has_unfilled_cells
from reelfeed.media.index import BROADCAST_FORMATS, FrameIndex, index_frames
from reelfeed.media.losses import count_intact_frames
from reelfeed.media.packets import (
    AFTER_LOSS,
    HIDDEN,
    KEY,
    Packets,
    demux,
    from_demuxing,
    from_sample_table,
    make_packet,
    plain_positions,
    read_plain,
    time_of,
)
from reelfeed.media.timeline import Integers
from reelfeed.media.track import Track, is_large, is_slow_to_open, remembered

# Even where their times give no order, frames that were cut loose come with an earlier time, or none.
_FORMATS_THAT_MARK_LEADING_FRAMES = ("matroska", "avi")
_MAX_DELAY_FRAMES = 16
_BATCH_PACKETS = 32
_HOLE_BYTES = 128

Frames = Iterator[tuple[int, VideoFrame]]
Numbered = Iterator[tuple[int, int, "av.Packet[VideoStream] | None"]]
PacketStream = Iterator["av.Packet[VideoStream]"]


class _BadStartError(UnreadableError):
    """Decoding from this keyframe did not give every frame. An earlier start may."""


class Decoder:
    """A file's video stream, with random access by frame index."""

    def __init__(self, file: MediaFile, format_name: str | None) -> None:
        self._file, self._format_name, self._is_thorough = file, format_name, False
        self._is_open = False
        try:
            if is_slow_to_open(file, format_name):
                self.track = remembered(file, self._survey_for_keeping)
            else:
                self._open()
                packets = from_sample_table(file, self.container, self.stream)
                if packets is None and is_large(file):
                    self.track = remembered(file, self._survey_for_keeping)
                else:
                    self._survey(packets)
            if not self._is_open:
                self._open(self.track.header)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        if self._is_open:
            self._is_open = False
            self.container.close()

    def frames(self, wanted: Integers) -> Frames:
        """Yields the frames of rising, distinct indices.

        A start that turns out to be bad is made again from further back, so a frame can come twice. The
        last one counts, and only once the iteration has ended. Decoding from frame 0 is never repeated.
        """
        for key, run in self._runs(wanted, may_jump=True):
            yield from self._decode_with_back_off(key, run)

    def rough_frames(self, wanted: Integers) -> Frames:
        """Like `frames`, but from the start and never going back. They are quicker, and blockier."""
        self._open(self.track.header)
        self.codec.options["skip_loop_filter"] = "all"
        for number, (key, run) in enumerate(self._runs(wanted, may_jump=False)):
            yield from self._decode(key, run) if number else self._decode_with_back_off(0, run)
        self._open(self.track.header)

    def require_intact(self, last_frame: int) -> None:
        if (count := self.track.num_intact_frames) is not None and last_frame >= count:
            seconds = float(self.track.index.timeline.time_of(count))
            raise damaged(f"a part of it is lost, somewhere after {seconds:.1f} s")

    def lend_container(self, rewinds: bool) -> InputContainer:
        """For reading the sound. It has the whole file and, if it `rewinds`, has not been read from."""
        if rewinds or not self._has_file:
            self._open()
        return self.container

    def decode_all(self) -> None:
        self._is_thorough = True
        self._open(self.track.header)
        for _ in self.frames(np.arange(len(self.track.index.packet_of_frame))):
            pass

    def check_complete(self) -> None:
        """Raises for lost frames, and for truncations that are too costly to look for at every opening."""
        file, track, index = self._file, self.track, self.track.index
        self.require_intact(index.timeline.num_frames - 1)
        if self.container.format.name in BROADCAST_FORMATS:  # Nothing in them says where they should end.
            try:
                for _ in self.frames(index.frame_of_packet[index.packet_of_frame.max(keepdims=True)]):
                    pass
            except UnreadableError as error:
                raise truncated("its last frame does not decode") from error
        # A download may reserve the whole size before it fills it.
        if self._format_name == "mov" and self.codec.name != "rawvideo":
            is_blank = not any(file.read_at(int(track.positions[-1]), min(int(track.sizes[-1]), 64)))
        else:
            is_short = index.timeline.duration < 0.99 * (self.container.duration or 0) / av.time_base
            is_blank = is_short and ends_in_zeros(file, self.container.format.name)
            if self._format_name == "mpegts":  # Its duration is only that of what is left.
                is_blank |= has_unfilled_cells(file, self.stream.id, int(track.positions.max()))
        if is_blank:
            raise truncated("zeros stand where its last frames should be")

    def _open(self, header: bytes = b"") -> None:
        """Opens the file anew, or else a `Track.header` in its place."""
        self.close()
        file = MediaFile(self._file.location, header) if header else self._file
        self.container, self._is_open = open_container(file, self._format_name), True
        self._has_file = not header
        self.stream = choose_stream(self.container)
        self.codec = make_decoder(self.stream, self._is_thorough)

    def _survey(self, packets: Packets | None) -> Packets:
        """Sets `track`, from the packets of the file's index or else by reading the file."""
        stream, picture_format = self.stream, self.codec.format
        size, aspect = (stream.codec_context.width, stream.codec_context.height), stream.sample_aspect_ratio
        pixel_aspect = Fraction(aspect.numerator, aspect.denominator) if aspect else None
        self._held_frames = stream.codec_context.reorder_depth
        table = packets or from_demuxing(self.container, stream)
        # A palette comes with the first packet only, and only once for each opening.
        can_seek = picture_format is None or not picture_format.has_palette
        if not can_seek:
            table.flags[1:] &= ~KEY
        losses, index = np.flatnonzero(table.flags & AFTER_LOSS).tolist(), self._index(table)
        self.track = Track(
            index,
            table.times,
            table.positions,
            table.sizes,
            losses,
            size,
            pixel_aspect,
            can_seek,
            has_audio=bool(self.container.streams.audio),
            can_decode_audio=any(each.codec_context is not None for each in self.container.streams.audio),
            num_intact_frames=count_intact_frames(self._file, stream, table, index),
        )
        if (is_undecodable := self._undecodable_start()).any():
            table.flags[is_undecodable] |= HIDDEN
            count = self.track.num_intact_frames
            count = count and max(0, count - int((index.frame_of_packet[is_undecodable] >= 0).sum()))
            self.track = replace(self.track, index=self._index(table), num_intact_frames=count)
        return table

    def _survey_for_keeping(self) -> Track:
        """Also finds out whether later openings can do without FFmpeg's index, which it would parse whole."""
        self._open()
        packets = self._survey(from_sample_table(self._file, self.container, self.stream))
        header = mp4.header_alone(self._file, self.stream.id) if self._format_name == "mov" else b""
        self._open()
        first = next(demux(self.container, self.stream))
        positions = plain_positions(self._file, self._format_name, packets, first)
        self.close()
        if positions is None or (self._format_name == "mov" and not header):
            return self.track
        return replace(self.track, times=packets.times[:0], positions=positions, is_plain=True, header=header)

    def _index(self, packets: Packets) -> FrameIndex:
        tick, rate = self.stream.time_base, self.stream.average_rate or self.stream.guessed_rate
        assert tick is not None
        return index_frames(
            packets,
            Fraction(tick.numerator, tick.denominator),
            Fraction(rate.numerator, rate.denominator) if rate else None,
            self.container.format.name,
            self._held_frames,
        )

    def _undecodable_start(self) -> NDArray[np.bool_]:
        """(packets,): a stream cut at an open GOP opens with frames whose references are gone."""
        index, times = self.track.index, self.track.times
        first_key, is_undecodable = index.key_packets[0], np.zeros(len(times), bool)
        if not index.is_reordered and self._format_name in _FORMATS_THAT_MARK_LEADING_FRAMES:
            is_undecodable[first_key + 1 :] = np.logical_and.accumulate(
                times[first_key + 1 :] < times[first_key]
            )
        elif index.is_reordered and times[index.packet_of_frame[0]] < times[first_key]:
            for packet in self._seek(0):
                for frame in self.codec.decode(packet):
                    return times < (frame.pts or 0)
        return is_undecodable

    def _runs(self, wanted: Integers, may_jump: bool) -> Iterator[tuple[int, Integers]]:
        """Frames to decode in one go, each time with the key to start from."""
        index = self.track.index
        self.require_intact(int(wanted.max(initial=0)))
        keys = np.searchsorted(index.key_frames, wanted, side="right") - 1
        starts, reached = (
            index.key_packets[keys[1:]],
            np.maximum.accumulate(index.packet_of_frame[wanted])[:-1],
        )
        is_jump = may_jump & (starts > reached + 1)
        if self._format_name == "mov":
            # A key that is not shown leads into an edit, whose frames must not meet those of the one before.
            hidden = index.key_packets[index.frame_of_packet[index.key_packets] < 0]
            is_jump |= hidden.searchsorted(starts, "right") > hidden.searchsorted(reached, "right")
        jumps = np.flatnonzero(is_jump) + 1
        for start, stop in itertools.pairwise([0, *jumps.tolist(), len(wanted)]):
            yield int(keys[start]), wanted[start:stop]

    def _decode_with_back_off(self, key: int, wanted: Integers) -> Frames:
        for start in dict.fromkeys((key, max(key - 1, 0), 0)):
            try:
                yield from self._decode(start, wanted)
                return
            except _BadStartError as error:
                if start == 0:
                    raise damaged(str(error)) from error

    def _decode(self, key: int, wanted: Integers) -> Frames:
        """Decodes from a keyframe to the last wanted frame, and checks every frame on the way."""
        index, packets = self.track.index, self._seek(key)
        codec, is_reordered = self.codec, index.is_reordered
        first_frame, first_packet = int(index.key_frames[key]), int(index.key_packets[key])
        last_packet, missing = int(index.packet_of_frame[wanted].max()), set(wanted.tolist())
        may_skip = is_reordered and skips_exactly(codec)
        if codec.name == "h264":
            # A stream need not declare how far it reorders, and the decoder drops frames until it knows.
            codec.reorder_depth = max(codec.reorder_depth, min(index.reorder_depth, _MAX_DELAY_FRAMES))

        owed: dict[int | None, int] = {}  # by packet: the frames that have to come out
        shown = first_frame - 1
        # Without display times, only the frames that have come out tell how far decoding has got.
        for number, position, packet in self._number(
            packets, first_packet, last_packet, wants_more=lambda: bool(missing) and not is_reordered
        ):
            if packet is not None:
                is_skipping = may_skip and position not in missing
                if may_skip:
                    codec.skip_frame = "NONREF" if is_skipping else "DEFAULT"
                if position >= first_frame and not is_skipping:
                    owed[number] = position
            try:
                frames = codec.decode(packet)
            except av.FFmpegError as error:
                detail = f"frame {max(position, shown + 1)} does not decode: {describe(error)}"
                raise (damaged(detail) if shown >= first_frame else _BadStartError(detail)) from error

            for frame in frames:
                source = frame.pts
                if source == first_packet and key and not self._can_start(frame):
                    raise _BadStartError(f"frame {first_frame} is marked as a keyframe, but is none")
                position = owed.pop(source, -1)
                if frame.is_corrupt and (position >= 0 or not self._precedes(source, first_frame)):
                    raise damaged(f"frame {max(position, shown + 1)} does not decode cleanly")
                if position < 0:
                    continue
                if is_reordered and position <= shown:
                    raise damaged(f"its timestamps contradict the order of its frames at frame {position}")
                shown = position if is_reordered else shown + 1
                if shown in missing:
                    missing.remove(shown)
                    yield shown, frame
        if owed or missing:
            raise _BadStartError(f"frame {min([*missing, *owed.values()])} does not decode")

    def _number(
        self, packets: PacketStream, first: int, last: int, wants_more: Callable[[], bool]
    ) -> Numbered:
        """Each packet with its number and its frame, and then None, which drains the decoder.

        The number replaces the timestamp, so that the frame carries it out of the decoder. Reading a
        batch at a time keeps the demuxer and the decoder from pushing each other out of the CPU's caches.
        """
        while first <= last or wants_more():
            batch = list(itertools.islice(packets, min(max(last + 1 - first, 1), _BATCH_PACKETS)))
            if not batch:
                break
            numbers = range(first, first + len(batch))
            if (
                not self.track.is_plain
                and list(map(time_of, batch)) != self.track.times[first : numbers.stop].tolist()
            ):
                raise _BadStartError(f"its packets from number {first} on do not match its index")
            if lost := [number for number in self.track.losses if number in numbers]:
                raise damaged(f"data is missing near frame {lost[0]}")
            if self.codec.name == "hevc" and any(map(_has_hole, batch)):
                raise damaged(f"zeros stand in place of data near frame {first}")
            positions = self.track.index.frame_of_packet[first : numbers.stop].tolist()
            yield from zip(numbers, positions, list(map(_with_number, batch, numbers)), strict=True)
            first = numbers.stop
        yield first, -1, None

    def _can_start(self, frame: VideoFrame) -> bool:
        # H.264 may refresh gradually, and holds frames back until it has. Others would show grey.
        return self.codec.name == "h264" or frame.key_frame or frame.pict_type == PictureType.I

    def _precedes(self, number: int | None, first_frame: int) -> bool:
        """Whether a packet holds a leading frame of an open GOP, which nothing later refers to."""
        return number is not None and bool(0 <= self.track.index.frame_of_packet[number] < first_frame)

    def _seek(self, key: int) -> PacketStream:
        """The packets from a keyframe on. FFmpeg lands only near its target, so the landing is checked."""
        table, keys = self.track, self.track.index.key_packets
        target = int(keys[key])
        self.codec.flush_buffers()
        if table.is_plain:
            return self._read_plain(key)
        position, time = int(table.positions[target]), int(table.times[target])
        aims = keys[max(key - 2, 0) : key + 1][::-1] if table.can_seek and position >= 0 else ()
        for aim in aims:
            try:
                if self.container.format.name in BROADCAST_FORMATS:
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
        self._open()
        return itertools.islice(demux(self.container, self.stream), target, None)

    def _read_plain(self, key: int) -> PacketStream:
        track, self._has_file = self.track, False  # The demuxer would not know that the file has moved.
        for start, stop in itertools.pairwise(
            itertools.chain(track.index.key_packets[key:], [len(track.sizes)])
        ):
            for number in range(start, stop):
                yield read_plain(
                    self._file, int(track.positions[number]), int(track.sizes[number]), number == start
                )


def _has_hole(packet: "av.Packet[VideoStream]") -> bool:
    """HEVC allows a run of zeros only before a start code or the end, but its decoder reads on."""
    after = bytes(packet).partition(bytes(_HOLE_BYTES))[2].lstrip(b"\0")
    return after[:1] not in (b"", b"\1")


def _with_number(packet: "av.Packet[VideoStream]", number: int) -> "av.Packet[VideoStream]":
    if packet.is_discard:  # The decoder would swallow its frame, and with it any sign of damage.
        original, packet = packet, make_packet(bytes(packet), packet.is_keyframe)
        for side_data in original.iter_sidedata():
            packet.set_sidedata(side_data)
    packet.pts, packet.dts = number, None
    return packet
