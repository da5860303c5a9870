import math
from fractions import Fraction

import numpy as np
import pytest

import reelfeed as rf
from reelfeed.media import Timeline, open_media
from support.media import frame_indices, write_image, write_video

NTSC = Fraction(30000, 1001)


@pytest.mark.parametrize("extension", ["mp4", "mkv", "ts", "flv", "avi"])
@pytest.mark.parametrize("rate", [Fraction(16), Fraction(30), NTSC, Fraction(24000, 1001), Fraction(25, 2)])
def test_rounded_timestamps_give_the_exact_rate_and_consecutive_frames(tmp_path, extension, rate):
    path = write_video(tmp_path / f"a.{extension}", 49, 32, 24, rate)
    info = rf.probe(path)
    assert (info.kind, info.num_frames, info.rate, info.duration) == ("video", 49, rate, 49 / rate)
    for fps in (info.fps, round(info.fps, 2), None):
        clip = rf.read_clip(path, 49, fps)
        assert clip.indices.tolist() == frame_indices(clip.frames) == list(range(49))
        assert clip.valid.all()


def test_resampling_takes_the_nearest_frame_and_ties_go_up(tmp_path):
    clip = rf.read_clip(write_video(tmp_path / "a.mp4", 60, fps=30), num_frames=20, fps=16, start_seconds=0.3)
    assert frame_indices(clip.frames) == [9 + math.floor(30 * i / 16 + 0.5) for i in range(20)]


def test_times_past_the_end_repeat_the_last_frame(tmp_path):
    path = write_video(tmp_path / "a.mp4", 10, fps=10)
    clip = rf.read_clip(path, 5, fps=25, start_seconds=0.88)
    assert (frame_indices(clip.frames), clip.valid.tolist()) == ([9] * 5, [True] * 3 + [False] * 2)
    clip = rf.read_clip(path, 3, start_seconds=0.8)
    assert (clip.indices.tolist(), clip.valid.tolist()) == ([8, 9, 9], [True, True, False])
    with pytest.raises(rf.MediaError, match="ends at 1 s"):
        rf.read_clip(path, 3, start_seconds=1)


@pytest.mark.parametrize("extension", ["mp4", "mkv", "ts"])
def test_a_variable_rate_shows_the_frame_on_screen(tmp_path, extension):
    times = [50, 51, 52, 53, 63, 64, 65, 70, 71, 72]
    path = write_video(tmp_path / f"a.{extension}", fps=10, times=times)
    assert rf.probe(path).duration == Fraction(23, 10)
    clip = rf.read_clip(path, 24, fps=10)
    assert frame_indices(clip.frames) == [sum(time <= 50 + i for time in times) - 1 for i in range(24)]
    assert clip.valid.tolist() == [True] * 23 + [False]
    with open_media(path) as media:
        assert media.timeline.time_of(4) == Fraction(13, 10)


def test_jitter_neither_repeats_nor_drops_frames(tmp_path):
    jitter = np.random.default_rng(0).integers(-6, 7, 30)
    jitter[0] = 0
    path = write_video(tmp_path / "a.mp4", fps=1000, times=(40 * np.arange(30) + jitter).tolist())
    assert rf.read_clip(path, 28, fps=25).indices.tolist() == list(range(28))


def test_validity_follows_the_duration_exactly():
    random = np.random.default_rng(0)
    for _ in range(200):
        edges = np.cumsum([0, *random.integers(1, 50, random.integers(1, 9))])
        timeline = Timeline(edges, Fraction(1, 600), np.zeros(1, np.int64))
        step = Fraction(int(random.integers(1, 40)), int(random.choice([600, 1001, 10**18 + 3])))
        start = timeline.duration - 3 * step if 3 * step < timeline.duration else Fraction(0)
        indices, valid = timeline.select(start, step, 9)
        assert valid.tolist() == [start + i * step < timeline.duration for i in range(9)]
        assert (indices[~valid] == timeline.num_frames - 1).all()


@pytest.mark.parametrize("num_frames", [1, 2])
@pytest.mark.parametrize("extension", ["mp4", "mkv"])
def test_the_shortest_videos(tmp_path, extension, num_frames):
    info = rf.probe(write_video(tmp_path / f"a.{extension}", num_frames, fps=30))
    assert (info.kind, info.num_frames, info.rate) == ("video", num_frames, 30)


def test_a_still_is_one_frame(tmp_path):
    path = write_image(tmp_path / "a.png", index=7)
    info = rf.probe(path)
    assert (info.kind, info.num_frames, info.fps, info.duration_seconds) == ("image", 1, 0, 0)
    clip = rf.read_clip(path, 3, fps=16)
    assert (frame_indices(clip.frames), clip.valid.tolist()) == ([7] * 3, [True, False, False])
