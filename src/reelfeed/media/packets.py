"""A video stream's packets, listed without decoding them."""

import itertools
import operator
from collections.abc import Generator
from typing import Any, NamedTuple, TypeVar, cast

import av
import numpy as np
from av.container import InputContainer
from av.stream import Stream
from av.video.stream import VideoStream

from reelfeed.media import mp4
from reelfeed.media.files import MediaFile, truncated
from reelfeed.media.timeline import Integers

AnyStream = TypeVar("AnyStream", bound=Stream)

NO_TIME = -(2**63)
KEY, HIDDEN, AFTER_LOSS, HAS_SIDE_DATA = 1, 2, 4, 8  # The first two are as in FFmpeg's index entries.

# These codecs have packets without a picture, which only their bytes give away.
_EMPTY_PACKET_CODECS = ("mpeg4", "vp8")
_MPEG4_PICTURE, _MPEG4_EMPTY_BYTES = b"\0\0\1\xb6", 7
_PROGRESSIVE_OR_UNKNOWN = (0, 1)
_PLAIN_CODECS = ("h264", "hevc", "vp9", "libdav1d")
_MATROSKA_BLOCK_BYTES = 4  # The track, the time and the flags come before the packet.


class Packets(NamedTuple):
    """Columns of shape (packets,), in decoding order."""

    times: Integers  # see `time_of`
    positions: Integers  # in the file; -1 if unknown
    sizes: Integers  # in bytes
    flags: Integers
    durations: Integers  # in ticks; 0 if unknown
    decode_times: Integers


def time_of(packet: "av.Packet[Any]") -> int:
    """When a packet is shown or, where the container does not say, decoded."""
    time = packet.pts if packet.pts is not None else packet.dts
    return NO_TIME if time is None else time


def demux(container: InputContainer, stream: AnyStream) -> Generator["av.Packet[AnyStream]", None, None]:
    while True:
        packets = cast("Generator[av.Packet[AnyStream]]", container.demux(stream))
        try:
            yield from filter(operator.attrgetter("size"), packets)
            return
        except IndexError:  # After the last packet, PyAV may trip over a stream that appeared on the way.
            return
        except av.error.BlockingIOError:
            # MPEG-TS asks to be called again after it has sought a cell in vain.
            if container.format.name != "mpegts":
                raise
        finally:  # Otherwise it leaks a packet, and those few bytes fragment the heap for good.
            packets.close()


def read_plain(file: MediaFile, position: int, size: int, is_key: bool) -> "av.Packet[VideoStream]":
    file.seek(position)
    data = file.read(size)
    if len(data) < size:
        raise truncated("it ends inside a frame")
    return make_packet(data, is_key)


def make_packet(data: bytes, is_key: bool) -> "av.Packet[VideoStream]":
    # Made from the bytes themselves, it would lack the padding that decoders need.
    packet = cast("av.Packet[VideoStream]", av.Packet(len(data)))
    packet.update(data)
    packet.is_keyframe = is_key
    return packet


def plain_positions(
    file: MediaFile, format_name: str | None, packets: Packets, first: "av.Packet[VideoStream]"
) -> Integers | None:
    """Where the packets lie in the file, or None unless the demuxer passes them on just as they are there.

    Compression and encryption apply to a whole track, so its first packet tells.
    """
    if format_name not in ("mov", "matroska") or first.stream.codec_context.name not in _PLAIN_CODECS:
        return None
    positions = packets.positions + _MATROSKA_BLOCK_BYTES * (format_name == "matroska")
    is_plain = (
        packets.positions[0] >= 0
        and np.all(np.diff(positions) >= packets.sizes[:-1])  # Packets that share a block do not pass.
        and not (_has_side_data(first) or np.any(packets.flags & HAS_SIDE_DATA))
        and file.read_at(int(positions[0]), int(packets.sizes[0])) == bytes(first)
    )
    return positions if is_plain else None


def from_sample_table(file: MediaFile, container: InputContainer, stream: VideoStream) -> Packets | None:
    """None unless the file has an index that is complete."""
    entries = stream.index_entries
    if not container.format.name.startswith("mov") or not len(entries):
        return None
    file.require_bytes(entries[-1].pos + entries[-1].size)
    # The counts differ in a fragmented file, and where an edit list has dropped or repeated samples.
    if len(entries) != stream.frames or stream.codec_context.name in _EMPTY_PACKET_CODECS:
        return None
    offsets = mp4.composition_offsets(file, stream.id, len(entries))
    rows = map(operator.attrgetter("timestamp", "pos", "flags", "size"), entries)
    values = np.fromiter(itertools.chain.from_iterable(rows), np.int64)
    decode_times, positions, flags, sizes = values.reshape(-1, 4).T
    if offsets is None or not sizes.all() or np.any(np.diff(positions) <= 0):
        return None
    first = next(demux(container, stream), None)
    if first is None:
        return None
    times = decode_times + offsets
    times += time_of(first) - times[0]
    durations = np.zeros_like(times)
    if stream.duration and not flags[-1] & HIDDEN:
        durations[times.argmax()] = max(0, (stream.start_time or 0) + stream.duration - times.max())
    return Packets(times, positions, sizes, flags & (KEY | HIDDEN), durations, decode_times)


def from_demuxing(container: InputContainer, stream: VideoStream) -> Packets:
    rows, follows_loss = [], False
    is_empty = _EmptyPackets(stream)
    for packet in demux(container, stream):
        flags = (
            KEY * packet.is_keyframe
            + HIDDEN * (is_empty(packet) or packet.is_discard)
            + AFTER_LOSS * follows_loss
            + HAS_SIDE_DATA * _has_side_data(packet)
        )
        rows.append(
            (
                time_of(packet),
                -1 if packet.pos is None else packet.pos,
                packet.size,
                flags,
                packet.duration or 0,
                NO_TIME if packet.dts is None else packet.dts,
            )
        )
        follows_loss = packet.is_corrupt  # FFmpeg's parser reports a gap one packet early.
    if follows_loss:
        raise truncated("it ends inside a frame")
    packets = Packets(*np.array(rows, np.int64).reshape(-1, len(Packets._fields)).T)
    # A gap just before a keyframe harms no other frame. It is what joining two recordings leaves.
    packets.flags[:-1][packets.flags[1:] & KEY > 0] &= ~AFTER_LOSS
    return packets


def _has_side_data(packet: "av.Packet[VideoStream]") -> bool:
    return bool(list(packet.iter_sidedata()))


class _EmptyPackets:
    """Tells, packet after packet, which ones add no frame."""

    def __init__(self, stream: VideoStream) -> None:
        codec = stream.codec_context
        self._codec_name = codec.name
        self._frame_ticks = 0.0
        if codec.field_order not in _PROGRESSIVE_OR_UNKNOWN and codec.framerate and stream.time_base:
            self._frame_ticks = float(1 / (codec.framerate * stream.time_base))
        self._is_half_done = False

    def __call__(self, packet: "av.Packet[VideoStream]") -> bool:
        if self._codec_name == "vp8":
            return not memoryview(packet)[0] & 0x10  # A reference frame that is never shown.
        if self._codec_name == "mpeg4":
            # A tiny packet means "no change", or makes up for a B-frame that was packed into an earlier one.
            if packet.size > _MPEG4_EMPTY_BYTES:
                self._is_half_done |= bytes(packet).count(_MPEG4_PICTURE) > 1
                return False
            was_packed, self._is_half_done = self._is_half_done, False
            return not was_packed
        if self._codec_name == "h264":
            # Camcorders code each field as a packet, and the second completes the frame of the first.
            is_field = 0 < (packet.duration or 0) < 0.75 * self._frame_ticks
            self._is_half_done = is_field and not self._is_half_done
            return is_field and not self._is_half_done
        return False
