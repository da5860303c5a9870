import json
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

import reelfeed as rf
from reelfeed.media import Timeline
from reelfeed.planning.visits import Visit, choose_frames
from support.catalogs import catalog_of, video

VJEPA = json.loads((Path(__file__).parents[1] / "golden/vjepa_clips.json").read_text())["cases"]


def frames_of(num_frames, rate=30, draw=0.0, gop=10, **options):
    """Indices (K, T) and their mask, for one video."""
    rate = Fraction(str(rate))
    plan = rf.plan(catalog_of(video(num_frames, rate)), **options)
    visit = Visit(*(int(column[0]) for column in plan.clips[1:]), [draw] * (plan.settings.num_clips or 1))
    timeline = Timeline.constant(num_frames, rate, np.arange(0, num_frames, gop))
    indices, valid = choose_frames(visit, plan.settings, plan.clock, timeline)
    return indices.tolist(), valid.tolist()


@pytest.mark.parametrize("case", VJEPA)
def test_vjepa2_spacing_gives_its_indices(case):
    def indices():
        return frames_of(
            case["video_frames"],
            case["video_fps"],
            spacing="vjepa2",
            frames=case["frames_per_clip"],
            frame_step=case.get("frame_step"),
            fps=case.get("fps"),
            duration_seconds=case.get("duration"),
            num_clips=case["num_clips"],
            clip_overlap=case["allow_clip_overlap"],
            short="skip" if case["filter_short_videos"] else "pad",
        )[0]

    if case.get("skipped"):
        with pytest.raises(rf.ReelfeedError, match="too short"):
            indices()
    elif "upstream_bug" in case:
        assert 0 <= np.min(indices()) <= np.max(indices()) < case["video_frames"]
    else:
        assert indices() == case["clips"]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"frame_step": 4}, [[0, 4, 8, 12]]),
        ({"fps": 16}, [[0, 2, 4, 6]]),
        ({"fps": 12}, [[0, 3, 5, 8]]),
        ({"duration_seconds": 2}, [[0, 15, 30, 45]]),
        ({"clips": "whole"}, [[0, 20, 39, 59]]),
        ({"frame_step": 2, "num_clips": 2}, [[0, 2, 4, 6], [30, 32, 34, 36]]),
        ({"frame_step": 2, "num_clips": 2, "clips": "middle"}, [[12, 14, 16, 18], [42, 44, 46, 48]]),
        (
            {"frame_step": 2, "num_clips": 2, "clips": "random", "draw": 0.999},
            [[23, 25, 27, 29], [53, 55, 57, 59]],
        ),
        ({"frame_step": 15, "num_clips": 2, "clip_overlap": True}, [[0, 15, 30, 45], [14, 29, 44, 59]]),
        ({"frame_step": 15, "num_clips": 2, "short": "pad"}, [[0, 15, 15, 15], [30, 45, 45, 45]]),
    ],
)
def test_even_spacing(options, expected):
    indices, valid = frames_of(60, frames=4, **options)
    assert indices == expected
    assert valid == [[i == 0 or clip[i] != clip[i - 1] for i in range(4)] for clip in expected]


@pytest.mark.parametrize("draw", [0.0, 0.4, 0.6, 0.999])
def test_a_random_clip_at_the_files_own_rate_repeats_no_frame(draw):
    assert frames_of(9, 16, draw, frames=9, fps=16, clips="random")[0] == [list(range(9))]


@pytest.mark.parametrize("end_seconds", [38 / 30, 1.267, 1.26])
def test_a_clip_never_shows_the_frame_at_which_its_row_ends(end_seconds):
    plan = rf.plan(catalog_of(video(60, 30, end_seconds=end_seconds)), frames=99, fps=16, clips="full")
    timeline = Timeline.constant(60, Fraction(30), np.zeros(1, int))
    visit = Visit(*(int(column[0]) for column in plan.clips[1:]), [0.0])
    assert choose_frames(visit, plan.settings, plan.clock, timeline)[0][0, -1] == 36


@pytest.mark.parametrize("frames", [6, 8])
def test_nor_does_the_last_of_several_clips(frames):
    catalog = catalog_of(*(video(60, 16, end_seconds=end / 16) for end in range(1, 60)))
    plan = rf.plan(catalog, frames=frames, fps=8, num_clips=3, short="pad")
    timeline = Timeline.constant(60, Fraction(16), np.zeros(1, int))
    assert len(plan) == 59
    for end, clip in enumerate(np.transpose(plan.clips[1:]).tolist(), 1):
        assert choose_frames(Visit(*clip, [0.0] * 3), plan.settings, plan.clock, timeline)[0].max() < end


@pytest.mark.parametrize("pace", [{"frame_step": 2}, {"fps": 15}])
def test_random_starts_reach_every_place_or_every_keyframe_that_leaves_room(pace):
    def starts(**options):
        clips = [
            frames_of(25, draw=draw, frames=4, clips="random", **pace, **options)[0][0]
            for draw in np.arange(0, 1, 0.02)
        ]
        assert all(np.diff(clip)[:-1].tolist() == [2, 2] for clip in clips)
        return {clip[0] for clip in clips}

    assert starts() >= set(range(19))
    assert starts(keyframe_starts=True) == {0, 10}
