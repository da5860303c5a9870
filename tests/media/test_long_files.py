"""A long video's index is kept on disk, and a clip then costs what it does in a short video."""

import os
import struct
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import numpy as np
import psutil
import pytest

import reelfeed as rf
from reelfeed.errors import MediaError
from reelfeed.media import FrameRequest, open_media, verify
from support.media import frame_indices, make_frame, write_video
from support.streams import remux, replace_box, treat_videos_as_long, with_bytes

KINDS = {"a.mp4": None, "a.mkv": None, "fragments.mp4": {"movflags": "frag_keyframe+empty_moov"}}


def looped(packets):
    """60,000 frames from 24."""
    copies = []
    for loop in range(2500):
        for packet in packets:
            copies.append(copy := with_bytes(packet, packet))
            copy.pts, copy.dts = packet.pts + loop * 24 * 512, packet.dts + loop * 24 * 512
    return copies


@pytest.mark.parametrize("name", KINDS)
def test_a_clip_reads_little_more_than_its_own_packets(tmp_path, name):
    path = remux(write_video(tmp_path / "short.mp4", 24), tmp_path / name, looped, KINDS[name])
    assert rf.probe(path).num_frames == 60_000
    open_files, out = len(psutil.Process().open_files()), np.empty((2, 3, 48, 64), np.uint8)
    with open_media(path) as media:
        media.read([FrameRequest([59_999, 24_005], out)])
    assert frame_indices(out) == [23, 5]
    assert media.bytes_read < 100_000
    assert len(psutil.Process().open_files()) == open_files


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_threads_share_an_index_and_a_changed_file_gets_its_own(tmp_path, monkeypatch, name):
    treat_videos_as_long(monkeypatch)
    path = write_video(tmp_path / name, 16)
    with ThreadPoolExecutor(8) as executor:
        found = executor.map(lambda index: frame_indices(rf.read_frames(path, [index]))[0], range(16))
    assert list(found) == list(range(16))
    write_video(path, frames=[make_frame(100 + index) for index in range(20)])
    assert frame_indices(rf.read_frames(path, [15, 19])) == [115, 119]
    with open_media(path) as media, pytest.raises(MediaError, match="truncated"):
        os.truncate(path, 100)
        media._file._file.seek(10**6)  # Forgets what it has read ahead.
        media.read([FrameRequest([19], np.empty((1, 3, 8, 8), np.uint8))])


@pytest.mark.parametrize("name", ["a.mp4", "a.mov", "a.mkv"])
def test_what_only_the_container_says_still_applies(tmp_path, monkeypatch, name):
    def configure(stream):
        stream.set_display_rotation(90)
        stream.codec_context.sample_aspect_ratio = Fraction(3, 2)
        stream.codec_context.colorspace, stream.codec_context.color_range = 1, 2

    path = write_video(tmp_path / name, configure=configure)
    if name != "a.mkv":
        replace_box(path, b"pasp", struct.pack(">II", 2, 1))
    expected = rf.read_frames(path, [13])
    treat_videos_as_long(monkeypatch)
    verify(path)
    np.testing.assert_array_equal(rf.read_frames(path, [13]), expected)
