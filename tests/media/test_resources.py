"""What reading costs: bytes, memory, open files and imports."""

import gc
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import av.filter
import fsspec
import numpy as np
import pytest

import reelfeed as rf
from reelfeed import storage
from reelfeed.errors import StorageError
from reelfeed.media import FrameRequest, open_media
from reelfeed.media.files import MediaFile
from support.media import frame_indices, make_frame, write_image, write_video
from support.streams import remux


@pytest.fixture(scope="module")
def large_video(tmp_path_factory):
    """Over 4 MB, in 200 frames."""
    noise = np.random.default_rng(0).integers(0, 30, (96, 160, 3), np.uint8)
    frames = [make_frame(index, 160, 96) + np.roll(noise, 7 * index**2) for index in range(200)]
    path = tmp_path_factory.mktemp("large") / "a.mp4"
    return write_video(
        path, frames=frames, pix_fmt="yuv444p", options={"crf": "1", "preset": "ultrafast", "bf": "2"}
    )


def bytes_for_a_clip(location):
    out = np.empty((2, 3, 24, 40), np.uint8)
    with open_media(location) as media:
        media.read([FrameRequest([146, 150], out)])
    assert frame_indices(out) == [146, 150]
    return media.bytes_read


def test_a_clip_of_a_remote_mp4_fetches_a_small_part(large_video, monkeypatch):
    fsspec.filesystem("memory").pipe_file("/clips/a.mp4", large_video.read_bytes())
    fetched, read_range = [], storage.files.read_range
    monkeypatch.setattr(
        storage.files, "read_range", lambda *a: fetched.append(data := read_range(*a)) or data
    )
    assert bytes_for_a_clip("memory://clips/a.mp4") < large_video.stat().st_size / 8
    assert sum(map(len, fetched)) < large_video.stat().st_size / 3
    assert len(fetched) <= 8


@pytest.mark.parametrize("extension", ["mkv", "ts"])
def test_a_large_file_without_a_full_index_is_read_once(large_video, tmp_path, extension, monkeypatch):
    monkeypatch.setenv("REELFEED_HOME", str(tmp_path / "home"))
    path = remux(large_video, tmp_path / f"a.{extension}")
    size = path.stat().st_size
    assert bytes_for_a_clip(path) > size > 4 * bytes_for_a_clip(path)

    [entry] = (tmp_path / "home").rglob("*.memo")
    entry.write_bytes(b"damaged")
    assert bytes_for_a_clip(path) > size
    remux(large_video, path, lambda packets: packets[:-8])
    assert rf.probe(path).num_frames == 192


def test_a_member_of_an_archive(tmp_path):
    video, image = (
        write_video(tmp_path / "a.mp4").read_bytes(),
        write_image(tmp_path / "a.jpg", index=3).read_bytes(),
    )
    (tmp_path / "all.tar").write_bytes(bytes(512) + video + image + bytes(512))
    archive = str(tmp_path / "all.tar")
    assert frame_indices(rf.read_frames(storage.range_location(archive, 512, len(video)), [17])) == [17]
    assert frame_indices(rf.read_image(storage.range_location(archive, 512 + len(video), len(image)))) == 3


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts", "a.jpg", "a.png"])
def test_a_failing_store_is_never_blamed_on_the_file(tmp_path, monkeypatch, name):
    path = (write_image if name in ("a.jpg", "a.png") else write_video)(tmp_path / name)
    read, calls_left = MediaFile.read, 0

    def failing_read(file, num_bytes=-1):
        nonlocal calls_left
        calls_left -= 1
        if calls_left < 0:
            raise StorageError("the store is down")
        return read(file, num_bytes)

    monkeypatch.setattr(MediaFile, "read", failing_read)
    for num_good_calls in range(100):
        calls_left = num_good_calls
        try:
            assert frame_indices(rf.read_frames(path, [0])) == [0]
            break
        except StorageError:
            pass
    assert 2 < num_good_calls < 99 and calls_left >= 0


def test_nothing_waits_for_the_cycle_collector(tmp_path):
    paths = [write_video(tmp_path / "a.mp4"), write_video(tmp_path / "a.ts"), write_image(tmp_path / "a.jpg")]
    heavy = (av.filter.Graph, av.container.Container, av.CodecContext, av.VideoFrame, MediaFile)
    gc.collect()
    gc.disable()
    try:
        before = sum(issubclass(type(thing), heavy) for thing in gc.get_objects())
        for path in paths:
            rf.probe(path)
            rf.read_clip(path, 4, height=8, width=8)
        assert sum(issubclass(type(thing), heavy) for thing in gc.get_objects()) == before
    finally:
        gc.enable()


def test_threads_read_side_by_side(tmp_path):
    path = write_video(tmp_path / "a.mp4", 40)
    with ThreadPoolExecutor(8) as executor:
        found = executor.map(lambda index: frame_indices(rf.read_frames(path, [index])), range(40))
    assert list(found) == [[index] for index in range(40)]


def test_reading_needs_no_torch_and_importing_needs_no_decoder(tmp_path):
    script = """
import sys, reelfeed.media as media
assert not {"av", "PIL"} & set(sys.modules)
for path in sys.argv[1:]:
    media.probe(path), media.read_image(path, 8, 8)
assert "torch" not in sys.modules
"""
    paths = [write_video(tmp_path / "a.mp4"), write_image(tmp_path / "a.jpg")]
    subprocess.run([sys.executable, "-c", script, *paths], check=True)
