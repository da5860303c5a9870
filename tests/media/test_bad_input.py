"""Files that are empty, cut short, damaged, too large or that point elsewhere, and bad arguments."""

import contextlib
import http.server
import os
import struct
import subprocess
import sys
import threading
import zlib

import av
import numpy as np
import pillow_heif
import pytest
from PIL import Image, PngImagePlugin, TiffImagePlugin

import reelfeed as rf
from reelfeed.errors import SettingsError
from reelfeed.media import FrameRequest, mp4, open_media, verify
from reelfeed.media.files import MediaFile
from support.media import frame_indices, make_frame, write_image, write_video
from support.streams import plain_decode, remux, replace_box, with_bytes

NOISE = [np.random.default_rng(index).integers(0, 256, (48, 64, 3), np.uint8) for index in range(30)]
TEXTURED = [make_frame(index) // 2 + noise // 4 for index, noise in enumerate(NOISE)]


def reason_of(function, path, *arguments):
    with pytest.raises(rf.MediaError) as caught:
        function(path, *arguments)
    assert caught.value.path == str(path)
    return caught.value.reason


def test_files_that_are_no_media(tmp_path):
    (tmp_path / "empty.mp4").touch()
    (tmp_path / "page.jpg").write_text("<html>404</html>")
    (tmp_path / "folder.mp4").mkdir()
    os.mkfifo(tmp_path / "pipe.mp4")
    with av.open(str(tmp_path / "song.mp4"), "w") as container:
        stream, frame = container.add_stream("aac", 8000), av.AudioFrame("fltp", "stereo", 2048)
        frame.sample_rate = 8000
        for plane in frame.planes:
            plane.update(bytes(plane.buffer_size))
        container.mux(stream.encode(frame) + stream.encode())
    expected = {"empty.mp4": "empty", "page.jpg": "not an image or video", "folder.mp4": "folder without"}
    expected |= {"pipe.mp4": "pipe", "song.mp4": "no video stream", "missing.mp4": "does not exist"}
    for name, words in expected.items():
        assert words in reason_of(rf.probe, tmp_path / name)


def write_animated(path):
    first, *rest = map(Image.fromarray, NOISE[:4])
    first.save(path, save_all=True, append_images=rest, duration=50)


WRITERS = {
    "a.mp4": lambda path: write_video(path, frames=TEXTURED),
    "faststart.mp4": lambda path: write_video(
        path, frames=TEXTURED, container_options={"movflags": "faststart"}
    ),
    "fragmented.mp4": lambda path: write_video(
        path, frames=TEXTURED, container_options={"movflags": "frag_keyframe+empty_moov"}
    ),
    **dict.fromkeys(["a.mkv", "a.avi", "a.ts", "a.flv"], lambda path: write_video(path, frames=TEXTURED)),
    **dict.fromkeys(
        ["a.jpg", "a.png", "a.webp", "a.gif", "a.bmp", "a.tiff", "a.avif"],
        lambda path: Image.fromarray(NOISE[0]).save(path),
    ),
    "a.heic": lambda path: pillow_heif.from_pillow(Image.fromarray(NOISE[0])).save(path),
    **dict.fromkeys(["moving.gif", "moving.png", "moving.webp"], write_animated),
}


@pytest.mark.parametrize("name", WRITERS)
def test_probe_reports_a_file_that_was_half_copied(tmp_path, name):
    path = tmp_path / name
    WRITERS[name](path)
    data = path.read_bytes()
    rf.probe(path)
    for share in (0.5, 0.9):
        path.write_bytes(data[: int(share * len(data))])
        assert "truncated" in reason_of(rf.probe, path)


@pytest.mark.parametrize("name", ["faststart.mp4", "a.mp4", "a.mkv", "a.jpg", "a.png"])
def test_probe_reports_a_download_that_reserved_its_space(tmp_path, name):
    path = tmp_path / name
    WRITERS[name](path)
    data = path.read_bytes()
    path.write_bytes(data[: len(data) // 2].ljust(len(data), b"\0"))
    assert any(word in reason_of(rf.probe, path) for word in ("truncated", "damaged"))


def cut_short(data):
    return data[: len(data) // 3]


def cut_short_within_its_length(data):
    return (len(data) // 3).to_bytes(4) + data[4 : 4 + len(data) // 3]


def with_a_hole(data):
    return data[:60] + bytes(150) + data[210:]


def write_damaged(path, damage, **options):
    """Damages packet 13, and gives the frames as they were."""
    good = write_video(path.with_stem("good"), frames=TEXTURED, **options)
    remux(good, path, lambda all: [*all[:13], with_bytes(all[13], damage(bytes(all[13]))), *all[14:]])
    return plain_decode(good)


@pytest.mark.parametrize(
    ("name", "codec", "options", "damage"),
    [
        ("a.mp4", "libx264", {"x264-params": "b-adapt=0"}, cut_short_within_its_length),
        ("a.mkv", "libx264", {"bf": "0"}, cut_short_within_its_length),
        ("a.mp4", "libx265", {}, with_a_hole),
        ("a.mp4", "libx265", {}, cut_short),
        ("a.webm", "libvpx-vp9", {}, lambda data: data[:9]),
        ("a.avi", "mpeg4", {}, cut_short),
        ("a.ts", "mpeg2video", {}, cut_short),
    ],
)
def test_a_damaged_frame_is_an_error_and_never_a_wrong_picture(tmp_path, name, codec, options, damage):
    path = tmp_path / name
    plain = write_damaged(path, damage, codec=codec, options=options)
    assert rf.probe(path).num_frames == 30
    assert "damaged" in reason_of(verify, path)
    failed = []
    for index in range(30):
        try:
            np.testing.assert_array_equal(rf.read_frames(path, [index])[0], plain[index])
        except rf.MediaError:
            failed.append(index)
    assert failed and set(failed) <= set(range(12, 24))


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [("a.webm", "libvpx-vp9", {}), ("a.mp4", "libx265", {"x265-params": "log-level=none:pools=none:hash=1"})],
)
def test_verify_finds_damage_that_the_fast_decoders_pass(tmp_path, name, codec, options):
    write_damaged(
        tmp_path / name, lambda data: data[:40] + b"garbage" + data[47:], codec=codec, options=options
    )
    verify(tmp_path / f"good{name[1:]}")
    assert "damaged" in reason_of(verify, tmp_path / name)


def test_frames_after_lost_transport_packets_are_an_error(tmp_path):
    path = write_video(tmp_path / "a.ts", frames=TEXTURED, options={"bf": "0"})
    with av.open(str(path)) as container:
        starts = [packet.pos for packet in container.demux()]
    data = path.read_bytes()
    path.write_bytes(data[: starts[15]] + data[starts[16] :])
    assert "data is missing" in reason_of(rf.read_frames, path, [18])
    assert frame_indices(rf.read_frames(path, [3, 26]) * 1.5) == [3, 27]


def test_a_damaged_jpeg_is_an_error(tmp_path):
    path = tmp_path / "a.jpg"
    Image.fromarray(NOISE[0]).save(path, quality=95)
    data = path.read_bytes()
    for changed in (data[:1500] + data[2000:], data[:2000] + data[1500:]):
        path.write_bytes(changed)
        assert "damaged" in reason_of(rf.read_image, path)
        assert "damaged" in reason_of(verify, path)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", WRITERS)
def test_random_damage_raises_nothing_but_media_errors(tmp_path, name):
    path, random = tmp_path / name, np.random.default_rng(0)
    WRITERS[name](path)
    original, outcomes = np.frombuffer(path.read_bytes(), np.uint8), set()
    for trial in range(12):
        data = original.copy()
        data[random.integers(-600, 600, 2 + 9 * trial)] = random.integers(0, 256)
        path.write_bytes(data.tobytes())
        try:
            outcomes.add(rf.read_frames(path, [0, rf.probe(path).num_frames - 1], 8, 8).shape)
        except rf.MediaError:
            outcomes.add("refused")
    assert outcomes <= {"refused", (2, 3, 8, 8)}


def test_huge_frames_are_refused_before_they_are_decoded(tmp_path):
    def claim_size(side):
        data = write_image(tmp_path / "a.png").read_bytes()
        header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
        (tmp_path / "a.png").write_bytes(data[:12] + header + zlib.crc32(header).to_bytes(4) + data[33:])
        return tmp_path / "a.png"

    assert rf.probe(claim_size(15_000)).width == 15_000  # More than a phone's 200 MP, and Pillow's own limit.
    assert "exceed the limit" in reason_of(rf.read_image, claim_size(60_000))

    path = write_video(tmp_path / "a.mov", 2, codec="qtrle", pix_fmt="rgb24")
    data = bytearray(path.read_bytes())
    struct.pack_into(">HH", data, data.rindex(b"rle ") + 28, 16_000, 16_000)
    path.write_bytes(data)
    assert "exceed the limit" in reason_of(rf.probe, path)


@pytest.mark.parametrize("kept_bytes", [0, 1, 24, 90])
def test_an_index_that_ends_inside_a_track(tmp_path, kept_bytes):
    data = write_video(path := tmp_path / "a.mp4", 3).read_bytes()
    path.write_bytes(data[: data.index(b"tkhd") + 4 + kept_bytes])
    reason_of(rf.probe, path)
    with contextlib.closing(MediaFile(str(path))) as file:
        offsets = mp4.composition_offsets(file, 1, 3)
    assert offsets is None or not offsets.any()


def write_gif(path, side, num_frames):
    frame = b"," + struct.pack("<4H", 0, 0, 1, 1) + b"\0\2\2D\1\0"
    path.write_bytes(
        b"GIF89a" + struct.pack("<HH", side, side) + b"\x80\0\0" + bytes(6) + frame * num_frames + b";"
    )
    return path


# Where a header states its size, and a huge one to put there.
HUGE_SIZES = {
    "a.jpg": (b"\xff\xc0", 5, struct.pack(">HH", 60_000, 60_000)),
    "a.bmp": (b"BM", 18, struct.pack("<II", 60_000, 60_000)),
    "a.webp": (b"\x9d\x01\x2a", 3, struct.pack("<HH", 16_383, 16_383)),
    "moving.webp": (b"VP8X", 12, (59_999).to_bytes(3, "little") * 2),
    **dict.fromkeys(["a.avif", "a.heic"], (b"ispe", 8, struct.pack(">II", 60_000, 60_000))),
}


def test_bombs_are_refused_quickly_under_a_cap_on_memory(tmp_path):
    assert rf.probe(write_gif(tmp_path / "fine.gif", 64, 50)).num_frames == 50
    bombs = [write_gif(tmp_path / "long.gif", 1, 10**6), write_gif(tmp_path / "wide.gif", 15_000, 50)]
    bombs.append(write_gif(tmp_path / "huge.gif", 65_535, 1))
    for name, (marker, offset, size) in HUGE_SIZES.items():
        WRITERS[name](path := tmp_path / name)
        data = bytearray(path.read_bytes())
        start = data.index(marker) + offset
        data[start : start + len(size)] = size
        path.write_bytes(data)
        bombs.append(path)
    for count in (60_000_000, 2**31 - 1):  # Each claims so many frames of one byte.
        bombs.append(path := write_video(tmp_path / f"{count}.mp4", 3, options={"bf": "0"}))
        replace_box(path, b"stsz", struct.pack(">3I", 0, 1, count))
        replace_box(path, b"stts", struct.pack(">4I", 0, 1, count, 1))
        replace_box(path, b"stsc", struct.pack(">5I", 0, 1, 1, count, 1))
    script = """
import resource, sys, time
import reelfeed as rf
resource.setrlimit(resource.RLIMIT_AS, (2**30, 2**30))
for path in sys.argv[1:]:
    try:
        rf.read_image(path, 8, 8)
    except rf.MediaError as error:
        print(error.reason.strip().replace("\\n", " "))
assert time.process_time() < 10
"""
    reasons = subprocess.check_output([sys.executable, "-c", script, *bombs], text=True).splitlines()
    for path, reason in zip(bombs, reasons, strict=True):  # The last two libraries refuse by themselves.
        assert ("damaged" if path.suffix in (".avif", ".heic") else "the limit") in reason


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda path: rf.read_clip(path, 10**12), "limit"),
        (lambda path: rf.read_frames(path, range(10**12)), "limit"),
        (lambda path: rf.read_frames(path, [0] * 99_999, 4000, 4000), "GiB"),
        (lambda path: rf.read_image(path, 10**6, 10**6), "limit"),
        (lambda path: rf.read_image(path, 0, 8), "height"),
        (lambda path: rf.read_image(path, 8, 2.5), "width"),
        (lambda path: rf.read_image(path, background=(0, 0, 256)), "background"),
        (lambda path: rf.read_frames(path, [0.5]), "whole numbers"),
        (lambda path: rf.read_frames(path, 3), "whole numbers"),
        (lambda path: rf.read_clip(path, 0), "num_frames"),
        (lambda path: rf.read_clip(path, 2, fps=0), "fps"),
        (lambda path: rf.read_clip(path, 2, fps=float("nan")), "fps"),
        (lambda path: rf.read_clip(path, 2, start_seconds=-1), "start_seconds"),
    ],
)
def test_bad_arguments(tmp_path, call, words):
    with pytest.raises(SettingsError, match=words):
        call(write_video(tmp_path / "a.mp4", 3))


def test_frames_and_boxes_outside_the_file(tmp_path):
    path = write_video(tmp_path / "a.mp4", 3)
    assert "no frame 3" in reason_of(rf.read_frames, path, [0, 3])
    assert "no frame -1" in reason_of(rf.read_frames, path, [-1])
    assert rf.read_frames(path, []).shape == (0, 3, 48, 64)
    with open_media(path) as media, pytest.raises(rf.MediaError, match="scan it again"):
        media.read([FrameRequest([0], np.empty((1, 3, 8, 8), np.uint8), (60, 0, 8, 8))])


@pytest.fixture
def server():
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.server.paths.append(self.path)
            self.send_error(404)

        def log_message(self, *arguments):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as running:
        running.paths = []
        thread = threading.Thread(target=running.serve_forever, args=(0.01,))
        thread.start()
        yield running
        running.shutdown()
        thread.join()


@pytest.mark.parametrize("name", ["list.m3u8", "list.mp4"])
def test_playlists_and_scripts_open_nothing(tmp_path, server, name):
    other = write_video(tmp_path / "other.ts")
    url = f"http://127.0.0.1:{server.server_port}/other.ts"
    playlist = "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{}\n#EXT-X-ENDLIST\n"
    for text in (playlist.format(url), playlist.format(other), "ffconcat version 1.0\nfile other.ts\n"):
        (tmp_path / name).write_text(text)
        assert "not an image or video" in reason_of(rf.probe, tmp_path / name)
    assert server.paths == []
    assert len(plain_decode(tmp_path / name)) == 20  # FFmpeg on its own does follow the script.


def test_a_movie_whose_data_lies_in_another_file_is_refused(tmp_path):
    path = write_video(tmp_path / "reference.mov")
    (tmp_path / "other.mov").write_bytes(data := path.read_bytes())
    start, end = data.index(b"mdat") + 4, data.rindex(b"moov") - 4
    path.write_bytes(data[:start] + bytes(end - start) + data[end:])
    target = b"x/other.mov\0"
    alias = bytes(4 + 10 + 28 + 12 + 64 + 16) + struct.pack(">HH", 1, 1) + bytes(16)
    alias += struct.pack(">HH", 2, len(target)) + target + struct.pack(">hH", -1, 0)
    replace_box(path, b"dref", struct.pack(">III4s", 0, 1, 8 + len(alias), b"alis") + alias)
    with av.open(str(path), container_options={"enable_drefs": "1"}) as container:
        assert len(list(container.decode())) == 20
    reason_of(rf.read_frames, path, [0])


@pytest.mark.parametrize("name", ["frame%d.png", "concat:a.ts|a.ts", "pipe:0", "-", "ü [1]*.ts"])
def test_a_name_is_only_a_name(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    write_video(tmp_path / "a.ts", 9)
    write_image(tmp_path / "frame1.png")
    write_video(tmp_path / "real.ts", 5).rename(tmp_path / name)
    assert rf.probe(name).num_frames == 5


def test_tags_of_the_wrong_type_stop_no_scan(tmp_path):
    tags = TiffImagePlugin.ImageFileDirectory_v2()
    tags[34675], tags.tagtype[34675] = 7, 3  # The colour profile, as a number
    Image.new("RGB", (32, 32)).save(tmp_path / "a.tif", tiffinfo=tags)
    texts = PngImagePlugin.PngInfo()
    texts.add_text("default_image", "x")
    first, second = (Image.new("RGB", (32, 32), colour) for colour in ("red", "blue"))
    first.save(tmp_path / "b.png", save_all=True, append_images=[second], pnginfo=texts)
    write_image(tmp_path / "c.png")
    catalog = rf.scan(tmp_path, verify=True)
    assert len(catalog) == 3
    assert "a.tif" not in catalog.skipped["path"].to_pylist()
