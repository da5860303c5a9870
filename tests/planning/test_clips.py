from fractions import Fraction

import numpy as np
import pytest

import reelfeed as rf
from support.catalogs import catalog_of, image, video


def wan(*files, **options):
    return rf.plan(catalog_of(*files), "wan2.1-t2v", **options)


def starts_of(plan):
    """In frames at 16 fps."""
    return [round(sample["start_seconds"] * 16, 6) for sample in plan.describe(range(len(plan)))]


def test_a_video_takes_the_longest_length_that_fits_and_images_take_one_frame():
    plan = wan(
        video(81), video(80), video(151, 30), video(150, 30), video(32), image(900, 900), frames=[1, 33, 81]
    )
    assert plan.clips.frames.tolist() == [81, 33, 81, 33, 1]
    assert plan.skipped["path"].to_pylist() == ["4"]
    assert "32 frames at 16 fps, and 33 are needed" in plan.skipped["reason"][0].as_py()


@pytest.mark.parametrize(
    ("rate", "fps"), [(16, 16), (13, 13), (Fraction(30000, 1001), 29.97), (Fraction(25, 2), 12.5)]
)
def test_a_video_at_the_plans_rate_gives_exactly_its_frames(rate, fps):
    plan = wan(video(49, rate), video(48, rate), frames=[45, 49], fps=fps)
    assert plan.clips.frames.tolist() == [49, 45]


@pytest.mark.parametrize(
    ("options", "starts"),
    [
        ({"clips": "head"}, [0]),
        ({"clips": "middle"}, [10]),
        ({"clips": "chunks"}, [0, 9, 18]),
        ({"clips": "sliding", "clip_stride": 7}, [0, 7, 14, 21]),
        ({"clips": "sliding"}, [0, 4, 8, 12, 16, 20]),
        ({"clips": "even", "clips_per_video": 3}, [0, 10, 21]),
        ({"clips": "even", "clips_per_video": 99}, list(range(22))),
        ({"clips": "stills", "clips_per_video": 3}, [5, 15, 25]),
    ],
)
def test_clip_choices(options, starts):
    assert starts_of(wan(video(30), frames=9, **options)) == starts


def test_full_takes_the_longest_length_that_the_model_allows():
    plan = wan(video(30), video(300), video(4), frames=81, clips="full")
    assert plan.clips.frames.tolist() == [29, 81]


def test_only_a_datasets_own_lengths_cut_stills_from_videos():
    def lengths(num_frames, own, **options):
        catalog = catalog_of(video(num_frames), groups=({"frames": own, "every_length": True},))
        return rf.plan(catalog, "wan2.1-t2v", **options).clips.frames.tolist()

    assert lengths(50, (1, 25, 45)) == [45, 25, 1]
    assert lengths(3, (1, 25)) == lengths(50, (1,)) == [1]
    assert lengths(50, (1, 25), frames=[1, 25, 45]) == [45, 25]
    assert wan(video(50), frames=[1, 25, 45], every_length=True).clips.frames.tolist() == [45, 25]


def test_every_length():
    plan = wan(video(20), frames=[5, 9, 33], every_length=True, clips="chunks")
    assert sorted(zip(plan.clips.frames.tolist(), starts_of(plan), strict=True)) == [
        *((5, start) for start in (0, 5, 10, 15)),
        *((9, start) for start in (0, 9)),
    ]


def test_padding_keeps_a_short_video():
    plan = wan(video(6), video(40), frames=[9, 33], short="pad")
    assert plan.clips.frames.tolist() == [9, 33]
    assert plan.clips.valid_frames.tolist() == [6, 33]


def test_start_and_end_times_bound_the_clips():
    files = video(160, start_seconds=2.0, end_seconds=3.5), video(160, start_seconds=11.0)
    plan = wan(*files, frames=9, clips="chunks")
    assert starts_of(plan) == [32, 41]
    assert "start and end" in plan.skipped["reason"][0].as_py()


def test_a_layouts_options_yield_to_the_users_and_fit_the_model():
    groups = ({"frames": (12,), "height": 100, "width": 200}, {})
    catalog = catalog_of(video(100), video(100, group=1), groups=groups)
    assert rf.plan(catalog, "wan2.1-t2v").buckets[0].tolist() == [9, 96, 192]
    assert rf.plan(catalog, "wan2.1-t2v", resolution=632, frames=5).buckets.tolist() == [[5, 480, 832]]


def test_the_held_out_split_is_stable_and_keeps_a_files_clips_together():
    def held_out(files):
        plan = wan(*files, frames=9, clips="chunks", holdout=0.25)
        paths = np.array(plan.files(range(len(plan)), "path")[0].to_pylist())
        assert not set(paths[plan.held_out]) & set(paths[~plan.held_out])
        return set(paths[plan.held_out])

    files = [video(30, path=f"old{n}") for n in range(400)]
    before = held_out(files)
    after = held_out([video(30, path=f"new{n}") for n in range(100)] + files)
    assert 70 < len(before) < 130
    assert before == {path for path in after if path.startswith("old")}


def test_the_fingerprint_follows_captions_and_clips():
    plans = [
        wan(video(30), frames=9),
        wan(video(30), frames=9, clips="middle"),
        wan(video(30, captions=["x"]), frames=9),
    ]
    assert len({plan.fingerprint for plan in plans}) == 3
    assert wan(video(30), frames=[9]).fingerprint == plans[0].fingerprint


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"frames": 80}, "Use 77 or 81"),
        ({"height": 100, "width": 96}, "multiple of 16, not 100"),
        ({"height": 96}, "both `height` and `width`"),
        ({"fps": 8, "frame_step": 2}, "only one"),
        ({"fps": float("nan")}, "at least"),
        ({"clips": "tail"}, "head, middle"),
        ({"resolutoin": 64}, "Did you mean 'resolution'"),
        ({"resolution": 8}, "at least 16"),
        ({"frames": 4001}, "too short"),
    ],
)
def test_mistakes_name_the_remedy(options, message):
    with pytest.raises(rf.ReelfeedError, match=message):
        wan(video(100), **options)
