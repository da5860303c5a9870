import math

import numpy as np
import pytest
from PIL import Image, ImageFilter

from reelfeed.curation.scores import Scores, measure_sharpness, merge_scores, score_frames
from support.scenery import pan, resized, scenery, written


@pytest.mark.parametrize("speed", [0.01, 0.1, 0.5])
@pytest.mark.parametrize(("rate", "size"), [(12, (96, 54)), (60, (96, 54)), (24, (64, 36))])
def test_motion_is_the_speed_of_a_pan_at_any_rate_and_size(speed, rate, size):
    assert score_frames(*pan(0, 1, speed, rate, size)).motion == pytest.approx(100 * speed, rel=0.08)


def test_a_pan_along_straight_edges_counts_in_full():
    frames, seconds = pan(0, 1, 0.05)
    frames[:, :27] = 128 + 60 * np.sin(np.arange(27)[:, None] / 2)  # as the boards of a wall
    assert score_frames(frames, seconds).motion == pytest.approx(5, rel=0.15)


@pytest.mark.parametrize("seconds", [2, 3, 4.1, 6.1])
def test_held_frames_give_about_the_same_motion(seconds):
    frames, times = pan(0, seconds, 0.1, rate=60)
    assert 5 < score_frames(frames[np.arange(len(frames)) // 7 * 7], times).motion < 15


def test_a_change_of_exposure_is_no_motion():
    frames, seconds = pan(0, 1, speed=0)
    scores = score_frames((frames * np.linspace(1, 0.5, 24)[:, None, None]).astype(np.uint8), seconds)
    assert scores.motion < 0.5
    assert not scores.is_frozen


def test_a_small_subject_keeps_a_shot_from_being_frozen():
    frames, seconds = pan(0, 1, speed=0)
    frames = frames + np.random.default_rng(0).integers(3, size=frames.shape, dtype=np.uint8)
    assert score_frames(frames, seconds).is_frozen
    frames[np.arange(24), 20, 30 + np.arange(24) // 6] += 25
    assert not score_frames(frames, seconds).is_frozen


def test_a_dark_picture_is_not_black():
    black = np.full((1, 54, 96), 5, np.uint8)
    assert score_frames(black, np.zeros(1)) == Scores(0, 5 / 255, is_black=True, is_frozen=False)
    black[0, 10, 10] = 90
    assert not score_frames(black, np.zeros(1)).is_black


def test_pieces_count_by_their_length():
    merged = merge_scores([Scores(0, 0, True, True), Scores(8, 0.4, False, False)], [3, 1])
    assert merged == Scores(2, pytest.approx(0.1), is_black=False, is_frozen=False)


def blurred(picture, radius):
    return np.asarray(Image.fromarray(picture).filter(ImageFilter.GaussianBlur(radius)))


def test_sharpness_falls_with_blur_and_not_with_size_or_contrast():
    picture = scenery(0, 540, 960)
    sharp, soft, softer = (measure_sharpness(blurred(picture, radius)) for radius in (0, 3, 8))
    assert sharp > 1.5 * soft > 2.25 * softer
    for same in (resized(picture, 0.6), resized(picture, 2), picture // 2):
        assert measure_sharpness(same) == pytest.approx(sharp, rel=0.1)


def test_subtitles_do_not_make_a_picture_sharp():
    soft = blurred(scenery(0, 540, 960), 6)
    assert measure_sharpness(written(soft, "Who is there?", (480, 490), 40, 255)) == measure_sharpness(soft)


@pytest.mark.parametrize("shape", [(1, 1), (90, 120), (2, 4000)])
def test_a_flat_picture_has_no_sharpness(shape):
    assert math.isnan(measure_sharpness(np.full(shape, 80, np.uint8)))
