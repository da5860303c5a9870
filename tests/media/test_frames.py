"""Any frames of any file equal those of a plain decode from front to back."""

import struct
from fractions import Fraction

import av
import numpy as np
import pytest

import reelfeed as rf
from reelfeed.media import FrameRequest, open_media, verify
from reelfeed.media.container import skips_exactly
from reelfeed.media.decoder import Decoder
from support.media import frame_indices, make_frame, write_video
from support.streams import (
    plain_decode,
    remux,
    replace_box,
    treat_videos_as_long,
    with_bytes,
    write_field_pictures,
)

N = 50
ALL = list(range(N))
B_FRAMES = {"x264-params": "b-adapt=0:bframes=3"}
OPEN_GOP = {"x264-params": "b-adapt=0:bframes=4:open-gop=1"}
UNEVEN_TIMES = np.cumsum([0] + [1, 1, 3, 1, 2, 7, 1] * 7).tolist()


def encoded(expected=ALL, **options):
    return lambda path: (write_video(path, N, **{"options": B_FRAMES, **options}), expected)


def coded_by(codec, **options):
    return encoded(**{"codec": codec, "options": None, **options})


def remuxed(edit, expected=ALL, source=".mp4", **options):
    def write(path):
        original, _ = encoded(**options)(path.with_name("original" + source))
        return remux(original, path, edit), expected

    return write


def patched(name, content, expected=ALL, **options):
    return lambda path: (replace_box(encoded(**options)(path)[0], name, content), expected)


def without_display_times(packets):
    for packet in packets:
        packet.pts = packet.dts = packet.dts + 1024
    return packets


def all_marked_as_keys(packets):
    for packet in packets:
        packet.is_keyframe = True
    return packets


def from_second_key(packets):
    return packets[[packet.is_keyframe for packet in packets].index(True, 1) :]


def with_hidden_vp8_frame(packets):
    data = bytearray(bytes(packets[5]))
    data[0] &= ~0x10
    return [*packets[:5], with_bytes(packets[5], data), *packets[6:]]


def with_unchanged_mpeg4_frame(packets):
    not_coded = b"\0\0\1\xb6" + int("01" + "01" + "01011" + "1" + "0" + "01111", 2).to_bytes(2)
    return [*packets[:11], with_bytes(packets[11], not_coded), *packets[12:]]


def with_packed_b_frames(packets):
    """As XviD writes AVI: P B B becomes PB, B and a stand-in."""
    packed = [bytes(packet) for packet in packets]
    is_b = [data[:4] == b"\0\0\1\xb6" and data[4] >> 6 == 2 for data in packed]
    for number in np.flatnonzero(is_b):
        packed[number - 1] = bytes(packets[number - 1]) * (not is_b[number - 1]) + bytes(packets[number])
        packed[number] = b"\0\0\1\xb6\x55\xcf"
    signature = b"\0\0\1\xb2DivX503b1393p\0\0\1\xb3"
    return list(map(with_bytes, packets, (data.replace(b"\0\0\1\xb3", signature) for data in packed)))


def joined_recordings(path):
    frames = [make_frame(index) for index in ALL]
    parts = [
        write_video(path.with_name(f"{i}.ts"), frames=frames[i : i + 25], options=B_FRAMES) for i in (0, 25)
    ]
    path.write_bytes(b"".join(part.read_bytes() for part in parts))
    return path, ALL


def overlapping_at_second_key(packets):
    """As stream-copied cuts are when they are joined: the second part starts before the first has ended."""
    for packet in from_second_key(packets):
        packet.pts -= 600
    for number, packet in enumerate(packets):
        packet.dts = 100 * number - 5000
    return packets


def cut_at_second_key(packets):
    """As `ffmpeg -ss ... -c copy` cuts: the keyframe is at time 0, and its leading frames come before."""
    kept = from_second_key(packets)
    start = kept[0].pts
    for packet in kept:
        packet.pts, packet.dts = packet.pts - start, packet.dts - start
    return kept


def edit_list(*spans):
    """Spans of frames to show, for a file of 25 fps whose B-frames delay it by two frames."""
    rows = (struct.pack(">IiI", 40 * (stop - start), 512 * (start + 2), 1 << 16) for start, stop in spans)
    return struct.pack(">II", 0, len(spans)) + b"".join(rows)


FILES = {
    "h264.mp4": encoded(),
    "h264.mkv": encoded(),
    "h264.ts": encoded(),
    "h264.m2ts": encoded(),
    "h264.flv": encoded(),
    "h264_b_frames.avi": encoded(),
    "h264_no_b_frames.mp4": encoded(options={"bf": "0"}),
    "h264_10_bits.mp4": encoded(pix_fmt="yuv420p10le"),
    "faststart.mp4": encoded(container_options={"movflags": "faststart"}),
    "fragmented.mp4": encoded(container_options={"movflags": "frag_keyframe+empty_moov"}),
    "negative_offsets.mp4": encoded(container_options={"movflags": "negative_cts_offsets"}),
    "live_without_duration.webm": coded_by("libvpx-vp9", container_options={"live": "1"}),
    "open_gop.mp4": encoded(options=OPEN_GOP),
    "open_gop.mkv": encoded(options=OPEN_GOP),
    "open_gop.ts": encoded(options=OPEN_GOP),
    "open_gop.avi": encoded(options=OPEN_GOP),
    "gradual_refresh.mp4": encoded(options={"x264-params": "intra-refresh=1:bframes=0"}),
    "variable_rate.mp4": encoded(times=UNEVEN_TIMES),
    "variable_rate.mkv": encoded(times=UNEVEN_TIMES),
    "late_start.mp4": encoded(times=list(range(100, 100 + N))),
    "late_start.mkv": encoded(times=list(range(100, 100 + N))),
    "discarded_keyframe.mp4": encoded(ALL[5:], times=list(range(-5, N - 5))),
    "trimmed.mp4": patched(b"elst", edit_list((15, 31)), ALL[15:31]),
    "trimmed_at_the_end.mp4": patched(b"elst", edit_list((0, 45)), ALL[:45]),
    "two_edits.mp4": patched(b"elst", edit_list((3, 10), (30, 45)), ALL[3:10] + ALL[30:45]),
    "edits_that_go_back.mp4": patched(b"elst", edit_list((26, 40), (2, 30)), ALL[26:40] + ALL[2:30]),
    "no_display_times.mp4": remuxed(without_display_times),
    "false_keyframes.mp4": patched(b"stss", None, options={"bf": "0"}),
    "false_keyframes_mpeg4.mov": patched(b"stss", None, codec="mpeg4", options=None),
    "false_keyframes.webm": remuxed(all_marked_as_keys, source=".webm", codec="libvpx-vp9", options=None),
    "starts_between_keys.ts": remuxed(lambda packets: packets[4:], ALL[12:], source=".ts"),
    "starts_at_open_gop.ts": remuxed(from_second_key, ALL[12:], source=".ts", options=OPEN_GOP),
    "joined_recordings.ts": joined_recordings,
    "joined_cuts.mp4": remuxed(overlapping_at_second_key),
    "starts_at_open_gop.mkv": remuxed(cut_at_second_key, ALL[12:], codec="libx265", options=None),
    "starts_at_open_gop.avi": remuxed(from_second_key, ALL[12:], ".avi", codec="mpeg4", options={"bf": "2"}),
    "hevc.mp4": coded_by("libx265"),
    "hevc_gop_2.mp4": coded_by("libx265", gop=2),
    "hevc_temporal_layers.mp4": coded_by(
        "libx265", gop=32, options={"x265-params": "log-level=none:pools=none:temporal-layers=4"}
    ),
    "hevc.mkv": coded_by("libx265"),
    "hevc.ts": coded_by("libx265"),
    "vp8.webm": coded_by("libvpx"),
    "vp8_hidden_frame.webm": remuxed(
        with_hidden_vp8_frame, ALL[:5] + ALL[6:], ".webm", codec="libvpx", options=None
    ),
    "vp9.webm": coded_by("libvpx-vp9"),
    "vp9.mp4": coded_by("libvpx-vp9"),
    "av1.mp4": coded_by("libsvtav1", height=64),
    "av1.mkv": coded_by("libsvtav1", height=64),
    "mpeg4.avi": coded_by("mpeg4"),
    "mpeg4_b_frames.avi": coded_by("mpeg4", options={"bf": "2"}),
    "mpeg4_b_frames.mp4": coded_by("mpeg4", options={"bf": "2"}),
    "mpeg4_packed.avi": remuxed(with_packed_b_frames, source=".avi", codec="mpeg4", options={"bf": "2"}),
    "mpeg4_unchanged.avi": remuxed(
        with_unchanged_mpeg4_frame, ALL[:11] + ALL[12:], ".avi", codec="mpeg4", options=None
    ),
    "mpeg4_dropped_frames.avi": coded_by("mpeg4", times=UNEVEN_TIMES),
    "mpeg2.mpg": coded_by("mpeg2video", options={"bf": "2"}),
    "mpeg2.ts": coded_by("mpeg2video", options={"bf": "2"}),
    "mpeg2.mxf": coded_by("mpeg2video", options={"bf": "2"}),
    "prores.mov": coded_by("prores_ks", pix_fmt="yuv422p10le"),
    "mjpeg.avi": coded_by("mjpeg", pix_fmt="yuvj420p"),
    "wmv2.wmv": coded_by("wmv2"),
}


@pytest.mark.parametrize("name", FILES)
def test_any_indices_equal_a_plain_decode(name, tmp_path, monkeypatch):
    path, expected = FILES[name](tmp_path / name)
    plain = plain_decode(path)
    assert frame_indices(plain) == expected
    assert rf.probe(path).num_frames == len(plain)
    verify(path)

    random = np.random.default_rng(list(name.encode()))
    draws = [[index] for index in range(len(plain))]
    draws += [random.integers(0, len(plain), random.integers(2, 12)) for _ in range(12)]
    with open_media(path) as media:
        for indices in random.permutation(np.array(draws, object)):
            out = np.zeros_like(plain[indices])
            media.read([FrameRequest(indices, out)])
            assert frame_indices(out) == [expected[index] for index in indices]
            np.testing.assert_array_equal(out, plain[indices])
    for indices in draws[-3:]:
        np.testing.assert_array_equal(rf.read_frames(path, indices), plain[indices])

    info = rf.probe(path)
    treat_videos_as_long(monkeypatch)
    assert rf.probe(path) == info
    for indices in draws[-2:]:
        np.testing.assert_array_equal(rf.read_frames(path, indices), plain[indices])


@pytest.mark.parametrize(
    "name",
    [
        "h264.mp4",
        "h264.mkv",
        "h264.ts",
        "h264_b_frames.avi",
        "open_gop.mp4",
        "hevc.mp4",
        "vp9.webm",
        "av1.mp4",
        "mpeg2.ts",
    ],
)
def test_decoding_starts_at_the_keyframe_and_stops_at_the_frame(name, tmp_path, monkeypatch):
    path, _ = FILES[name](tmp_path / name)
    sent, number = [], Decoder._number
    monkeypatch.setattr(
        Decoder, "_number", lambda *a, **k: (sent.append(row[0]) or row for row in number(*a, **k))
    )
    with open_media(path) as media:
        assert media.timeline.keyframes.tolist() == [0, 12, 24, 36, 48]
        media.read([FrameRequest([26], np.empty((1, 3, 8, 8), np.uint8))])
    assert 20 <= min(sent) <= max(sent) <= 32


@pytest.mark.parametrize(
    ("name", "expected"),
    {
        "h264.mp4": True,
        "hevc.mp4": True,
        "hevc.ts": True,
        "hevc_temporal_layers.mp4": False,
        "av1.mp4": False,
    }.items(),
)
def test_frames_are_skipped_only_where_that_is_exact(name, expected, tmp_path):
    with av.open(str(FILES[name](tmp_path / name)[0])) as container:
        assert skips_exactly(container.streams.video[0].codec_context) == expected


def test_several_requests_share_one_pass(tmp_path):
    path = write_video(tmp_path / "a.mp4", N)
    plain = plain_decode(path)
    requests = [
        FrameRequest([30, 2, 2], np.empty((3, 3, 48, 64), np.uint8)),
        FrameRequest([2, 45], np.empty((2, 3, 48, 64), np.uint8), flip=True),
        FrameRequest([30, 31], np.empty((2, 3, 24, 32), np.uint8)),
    ]
    with open_media(path) as media:
        media.read(requests)
        assert media.bytes_read > 0
    np.testing.assert_array_equal(requests[0].out, plain[[30, 2, 2]])
    np.testing.assert_array_equal(requests[1].out, plain[[2, 45]][..., ::-1])
    assert frame_indices(requests[2].out) == [30, 31]


def test_an_overstated_header_is_not_believed(tmp_path):
    path = write_video(tmp_path / "a.avi", 30, codec="mpeg4")
    data = bytearray(path.read_bytes())
    for offset in (data.index(b"avih") + 24, data.index(b"strh") + 40):
        data[offset : offset + 4] = (431).to_bytes(4, "little")
    path.write_bytes(data)
    with av.open(str(path)) as container:
        assert container.streams.video[0].frames == 431
    assert rf.probe(path).num_frames == 30
    assert frame_indices(rf.read_frames(path, [29])) == [29]


def test_fields_in_packets_of_their_own_count_as_one_frame(tmp_path):
    levels = list(range(40, 200, 16))
    path = write_field_pictures(tmp_path / "camcorder.ts", levels)
    info = rf.probe(path)
    assert (info.num_frames, info.rate) == (len(levels), 25)
    verify(path)
    frames = rf.read_frames(path, [9, 0, 5, 4])
    np.testing.assert_allclose(
        frames.mean((1, 2, 3)), (np.array(levels)[[9, 0, 5, 4]] - 16) * 255 / 219, atol=1
    )


@pytest.mark.parametrize("extension", ["mp4", "mkv"])
def test_the_best_stream_is_read_and_cover_art_is_not(tmp_path, extension):
    path = tmp_path / f"a.{extension}"
    with av.open(str(path), "w") as container:
        shapes = {"mjpeg": (128, 96, 1, 99), "mpeg4": (32, 24, 10, 100), "libx264": (64, 48, 10, 0)}
        streams = [
            container.add_stream(codec, 25, width=w, height=h) for codec, (w, h, _, _) in shapes.items()
        ]
        streams[0].codec_context.pix_fmt, streams[0].disposition = (
            "yuvj420p",
            av.stream.Disposition.attached_pic.value,
        )
        for stream in streams[1:]:
            stream.disposition = av.stream.Disposition.default.value
        streams[0].metadata.update(filename="cover.jpg", mimetype="image/jpeg")
        for stream, (width, height, count, first) in zip(streams, shapes.values(), strict=True):
            for index in range(count):
                frame = av.VideoFrame.from_ndarray(make_frame(first + index, width, height), "rgb24")
                frame.pts, frame.time_base = index, Fraction(1, 25)
                container.mux(stream.encode(frame))
            container.mux(stream.encode())
    info = rf.probe(path)
    assert (info.width, info.height, info.num_frames) == (64, 48, 10)
    assert frame_indices(rf.read_frames(path, [7, 0])) == [7, 0]


def test_a_title_that_is_not_utf8(tmp_path):
    path = write_video(tmp_path / "a.avi", 3, codec="mpeg4")
    path.write_bytes(path.read_bytes().replace(b"Lavf", b"\xe9t\xe9\xff"))
    assert rf.probe(path).num_frames == 3


def test_a_palette_reaches_later_frames(tmp_path):
    palette = np.random.default_rng(0).integers(0, 256, (256, 4), np.uint8) | np.uint8([255, 0, 0, 0])
    frames = [
        av.VideoFrame.from_ndarray((np.full((8, 8), index, np.uint8), palette), "pal8") for index in range(5)
    ]
    path = write_video(tmp_path / "a.avi", frames=frames, codec="rawvideo", pix_fmt="pal8")
    np.testing.assert_array_equal(rf.read_frames(path, [3])[0, :, 0, 0], palette[3, 1:])
