"""Videos that no encoder writes by itself: remuxed, cut, patched or assembled bit by bit."""

import struct
from fractions import Fraction

import av
import av.filter
import numpy as np

from reelfeed.media import track


def treat_videos_as_long(monkeypatch):
    monkeypatch.setattr(track, "_REMEMBER_FROM_BYTES", 0)
    monkeypatch.setattr(track, "_REMEMBER_FROM_FRAMES", 0)


def remux(source, path, edit=None, container_options=None):
    """Copies the video stream. `edit` takes the list of packets and returns the ones to write."""
    with (
        av.open(str(source)) as reader,
        av.open(str(path), "w", container_options=container_options) as writer,
    ):
        stream = writer.add_stream_from_template(reader.streams.video[0])
        packets = [packet for packet in reader.demux(video=0) if packet.size]
        for packet in edit(packets) if edit else packets:
            packet.stream = stream
            writer.mux(packet)
    return path


def with_bytes(packet, data):
    changed = av.Packet(bytes(data))
    changed.pts, changed.dts, changed.duration = packet.pts, packet.dts, packet.duration
    changed.time_base, changed.is_keyframe = packet.time_base, packet.is_keyframe
    return changed


def replace_box(path, name, content):
    """Gives a new content to a box of an MP4 whose header comes last, or hides it if that is None."""
    data = bytearray(path.read_bytes())
    start = data.rindex(name) - 4
    if content is None:
        data[start + 4 : start + 8] = b"free"
    else:
        old_size = int.from_bytes(data[start : start + 4])
        for parent in (b"moov", b"trak", b"edts", b"mdia", b"minf", b"dinf", b"stbl"):
            at = data.rfind(parent, 0, start) - 4
            size = int.from_bytes(data[at : at + 4])
            if at >= 0 and at + size > start:
                data[at : at + 4] = (size + 8 + len(content) - old_size).to_bytes(4)
        data[start : start + old_size] = struct.pack(">I4s", 8 + len(content), name) + content
    path.write_bytes(data)
    return path


def write_field_pictures(path, levels):
    """Interlaced H.264 of 16x32 with a packet for each field, as camcorders write it. Frames are flat."""

    def unsigned(value):
        return f"{value + 1:b}".zfill(2 * (value + 1).bit_length() - 1)

    def unit(header, bits, samples=b""):
        bits += "" if samples else "1"
        bits += "0" * (-len(bits) % 8)
        payload = int(bits, 2).to_bytes(len(bits) // 8) + (samples and samples + b"\x80")
        for byte in range(4):
            payload = payload.replace(bytes([0, 0, 3 - byte]), bytes([0, 0, 3, 3 - byte]))
        return b"\0\0\0\1" + bytes([header]) + payload

    timing = "0000" + "1" + f"{0x10101:032b}{50 * 0x10101:032b}" + "1" + "0000"
    sequence = (
        f"{77:08b}{0:08b}{30:08b}"
        + "11"
        + unsigned(2)
        + unsigned(2)
        + "0"
        + "11"
        + "00"
        + "10"
        + "1"
        + timing
    )
    parameters = unit(0x67, sequence) + unit(0x68, "11" + "00" + "111" + "000" + "111" + "000")
    with av.open(str(path), "w") as container:
        stream = container.add_mux_stream("h264", width=16, height=32)
        for field in range(2 * len(levels)):
            frame, is_bottom = divmod(field, 2)
            is_start = field % 8 == 0
            header = "1" + unsigned(7) + "1" + f"{frame % 4:04b}" + "1" + str(is_bottom)
            header += unsigned(frame // 4 % 2) + "00" if is_start else "0"
            samples = bytes([levels[frame]] * 256 + [128] * 128)  # One macroblock, not compressed.
            picture = unit(0x65 if is_start else 0x61, header + "1" + unsigned(25), samples)
            packet = av.Packet(parameters * is_start + picture)
            packet.pts = packet.dts = field
            packet.time_base, packet.is_keyframe, packet.stream = Fraction(1, 50), is_start, stream
            container.mux(packet)
    return path


def plain_decode(path, *filters):
    """(T, 3, H, W): every frame from front to back, through `filters` and FFmpeg's accurate conversion."""
    steps = [*filters, "scale=flags=bicubic+accurate_rnd+full_chroma_int", "format=rgb24"]
    frames, graph = [], None
    with av.open(str(path)) as container:
        container.streams.video[0].codec_context.thread_count = 1
        for frame in container.decode(video=0):
            if graph is None:
                graph = av.filter.Graph()
                graph.threads = 1
                source = graph.add_buffer(frame, time_base=Fraction(1, 25))
                nodes = [graph.add(*step.split("=", 1)) for step in steps]
                graph.link_nodes(source, *nodes, graph.add("buffersink")).configure()
            graph.push(frame)
            frames.append(graph.pull().to_ndarray())
    return np.stack(frames).transpose(0, 3, 1, 2)
