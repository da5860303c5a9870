import numpy as np
import pytest

from reelfeed.curation.borders import BorderFinder
from support.scenery import resized, scenery, through_jpeg, written

LETTERBOX = ((31, 31), (0, 0))


def find(*frames, is_limited_range=False):
    finder = BorderFinder()
    for frame in frames:
        finder.add(frame, is_limited_range)
    return finder.box()


@pytest.mark.parametrize("level", [0, 22])
@pytest.mark.parametrize(
    "bars", [LETTERBOX, ((0, 0), (203, 203)), ((45, 45), (99, 99)), ((0, 21), (0, 0)), ((9, 30), (3, 0))]
)
def test_bars_are_found_exactly_through_a_codec(bars, level):
    (top, _), (left, _) = bars
    frame = through_jpeg(np.pad(scenery(0), bars, constant_values=level))
    assert find(frame) == (left, top, left + 240, top + 180)


def test_noisy_bars_in_a_limited_range_are_found():
    frame = np.pad(scenery(0), LETTERBOX) * (219 / 255) + 24
    noisy = np.random.default_rng(0).normal(frame, 4).astype(np.uint8)
    assert find(noisy, is_limited_range=True) == (0, 31, 240, 211)


def test_a_soft_edge_leaves_no_dim_line():
    frame = resized(np.pad(scenery(0), LETTERBOX), 4)
    _, top, _, bottom = find(frame)
    assert 124 <= top <= 126
    assert 842 <= bottom <= 844
    assert frame[top].mean() > 0.75 * frame[top + 4].mean()


def test_subtitles_and_a_logo_go_with_the_bars():
    frames = [
        written(
            written(np.pad(scenery(seed), LETTERBOX), line, (120, 226), 14, 255), "TV", (215, 15), 16, 255
        )
        for seed, line in enumerate(["Where were you?", "", "Down by the river, as always."])
    ]
    assert find(*frames) == (0, 31, 240, 211)


def test_fades_and_dark_scenes_do_not_hide_bars():
    frames = [np.pad(scenery(seed) // divisor, LETTERBOX) for seed, divisor in enumerate([255, 12, 6])]
    assert find(*frames, np.full_like(frames[0], 255)) == (0, 31, 240, 211)


def test_one_scene_that_fills_the_frame_keeps_it_whole():
    assert find(*[np.pad(scenery(0), LETTERBOX)] * 100, scenery(1, 242)) == (0, 0, 240, 242)


def test_a_file_that_changes_size_is_kept_whole():
    assert find(np.pad(scenery(0), LETTERBOX), scenery(1)) == (0, 0, 240, 242)


def pictures_without_bars():
    down, across = np.indices((180, 240))
    black = np.zeros((180, 240), np.uint8)
    logo = scenery(0) // 16 * (across > 60)
    logo[8:28, 8:50] = 255
    return {
        "black": black,
        "disc": scenery(0) * (np.hypot(down - 90, across - 120) < 70),
        "tower": scenery(0) * ((np.abs(across - 120) < 40) & (down > 70)),
        "stars": (np.random.default_rng(0).random((180, 240)) < 0.01) * 255,
        "vignette": scenery(0) * (1 - np.abs(down - 90) / 70).clip(0),
        "hills at night": scenery(0) * (down > 50 + 12 * np.sin(across / 25)),
        "title": written(black, "THE END\nOF IT ALL", (120, 90), 40, 255),
        "white ground": np.pad(scenery(0, 120, 160), ((30, 30), (40, 40)), constant_values=255),
        "logo in the dark": logo,
    }


@pytest.mark.parametrize("name", pictures_without_bars())
def test_darkness_alone_is_no_bar(name):
    assert find(through_jpeg(pictures_without_bars()[name].astype(np.uint8))) == (0, 0, 240, 180)


def test_a_tiny_picture_is_kept_whole():
    assert find(np.array([[0, 255]], np.uint8)) == (0, 0, 2, 1)
