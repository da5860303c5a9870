"""Shots and the measuring pass, on footage that is edited here."""

import functools
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

import reelfeed as rf
from reelfeed.curation import measuring
from reelfeed.curation.measuring import measure_file
from reelfeed.media import FrameRequest, open_media
from reelfeed.media.skimming import skim
from reelfeed.synthetic.footage import _draw, _write_video
from support.media import write_video

FPS, HEIGHT, WIDTH = 25, 72, 128
B_FRAMES = {"preset": "veryfast", "crf": "20", "x264-params": "bframes=3:b-adapt=0:scenecut=0"}


@functools.cache
def scenery(seed):
    """(H, 8 * W, 3), with shapes of several sizes."""
    rng, total = np.random.default_rng(seed), 0
    for rows, weight in ((3, 0.5), (7, 0.3), (18, 0.2)):
        coarse = Image.fromarray(rng.integers(0, 256, (rows, rows * 14, 3), np.uint8))
        total += weight * np.asarray(coarse.resize((8 * WIDTH, HEIGHT), Image.Resampling.BICUBIC))
    return total


def take(seed, length=30, speed=0.5):
    """A pan of `speed` pixels a frame, which may differ from frame to frame."""
    lefts = np.cumsum(np.broadcast_to(speed, length)).astype(int)
    return np.stack([scenery(seed)[:, left : left + WIDTH] for left in lefts])


def film(path, *parts, **options):
    frames = list(np.concatenate(parts).clip(0, 255).astype(np.uint8))
    return write_video(path, frames=frames, **{"gop": 250, "options": B_FRAMES} | options)


def shots_in_frames(path):
    return [(round(start * FPS), round(end * FPS)) for start, end in rf.find_shots(path)]


def assert_cuts(shots, cuts):
    """A frame beside a cut may not have been decoded, and is then in neither shot."""
    assert len(shots) == len(cuts) - 1
    for (start, end), first, stop in zip(shots, cuts, cuts[1:], strict=False):
        assert first <= start <= first + 1 and stop - 1 <= end <= stop


@pytest.mark.parametrize(
    "options", [{}, {"codec": "mpeg4", "options": {"qscale": "3"}}], ids=["h264", "mpeg4"]
)
def test_cuts_are_exact_even_when_close_together(tmp_path, options):
    path = film(tmp_path / "a.mp4", take(1, 22), take(2, 4), take(3, 25), take(4, 19), **options)
    assert shots_in_frames(path) == [(0, 22), (22, 26), (26, 51), (51, 70)]


def test_cuts_between_dark_shots_and_within_one_scenery(tmp_path):
    dark = [take(seed) / 8 for seed in (1, 2)]
    elsewhere = take(3, 30, [300] + [0.5] * 29)
    assert_cuts(shots_in_frames(film(tmp_path / "a.mp4", *dark, take(3), elsewhere)), [0, 30, 60, 90, 120])


def test_flat_colours_are_shots(tmp_path):
    cards = [np.full((15, HEIGHT, WIDTH, 3), colour) for colour in ((200, 0, 0), (0, 0, 200), (0, 200, 0))]
    assert_cuts(shots_in_frames(film(tmp_path / "a.mp4", *cards)), [0, 15, 30, 45])


def _fade(level):
    return lambda old, new, done: level + (np.where(done < 0.5, old, new) - level) * np.abs(2 * done - 1)


_DOWN, _ACROSS = np.mgrid[0 : 1 : HEIGHT * 1j, 0 : 1 : WIDTH * 1j][..., None]
BLENDS = {
    "dissolve": lambda old, new, done: old + (new - old) * done,
    "through black": _fade(0),
    "through white": _fade(255),
    "wipe": lambda old, new, done: np.where(done > _ACROSS, new, old),
    "iris": lambda old, new, done: np.where(done > np.hypot(_ACROSS - 0.5, _DOWN - 0.5) * 1.41, new, old),
}


@pytest.mark.parametrize("length", [8, 30])
@pytest.mark.parametrize("kind", BLENDS)
def test_gradual_transitions_are_left_out(tmp_path, kind, length):
    old, new = take(1, 30 + length, 0.25), take(2, 30 + length, 0.25)
    done = (np.arange(1, length + 1) / (length + 1))[:, None, None, None]
    path = film(tmp_path / "a.mp4", old[:30], BLENDS[kind](old[30:], new[:length], done), new[length:])
    (start, end), (next_start, next_end) = shots_in_frames(path)
    assert (start, next_end) == (0, 60 + length)
    assert 20 <= end <= 30 + length / 8 and 30 + length * 7 / 8 <= next_start <= 40 + length


def test_flashes_light_and_fast_pans_are_no_cuts(tmp_path):
    frames = take(1, 130, [0.5] * 90 + [6, 14, 22, 26, 26, 26, 22, 14, 6, 2] + [0.5] * 30)
    frames[10] += 120
    frames[25:28] = 255
    frames[40:56:4] *= 2
    frames[70:] *= 0.6  # A lamp goes out.
    assert shots_in_frames(film(tmp_path / "a.mp4", frames)) == [(0, 130)]


def test_held_frames_are_no_cuts(tmp_path):
    held = [take(seed, 7, 14).repeat(6, axis=0) for seed in (1, 2)]
    assert rf.find_shots(film(tmp_path / "a.mp4", *held, fps=50)) == [(0, 0.84), (0.84, 1.68)]


def test_a_subject_that_crosses_a_bare_ground_is_no_wipe(tmp_path):
    frames = [_draw(320, 180, "green", "ball", "dusk", 0, y) for y in np.linspace(-0.3, 0.3, 17)]
    _write_video(tmp_path / "a.webm", frames, "libvpx", Fraction(FPS))
    assert shots_in_frames(tmp_path / "a.webm") == [(0, 17)]


def test_a_flash_does_not_hide_a_cut(tmp_path):
    flash = np.full((3, HEIGHT, WIDTH, 3), 255)
    first, second = shots_in_frames(film(tmp_path / "a.mp4", take(1), flash, take(2)))
    assert_cuts([first], [0, 30])
    assert_cuts([second], [33, 63])


def test_times_give_each_shots_own_frames_at_a_variable_rate(tmp_path):
    lengths = np.random.default_rng(0).integers(1, 4, 60)
    times = (np.cumsum(lengths) + 50).tolist()
    tints = np.eye(3)[:, None, None, None] * 110
    path = film(tmp_path / "a.mkv", *(take(n, 20) / 2 + tints[n] for n in range(3)), times=times, fps=50)
    shots = rf.find_shots(path)
    assert len(shots) == 3 and shots[-1][1] == rf.probe(path).duration_seconds
    assert shots[1][0] == pytest.approx((times[20] - times[0]) / 50)
    for channel, (start, end) in enumerate(shots):
        clip = rf.read_clip(path, int((end - start - 0.02) * 50), 50, start)
        assert set(clip.frames.mean(axis=(2, 3)).argmax(axis=1)) == {channel}


def test_each_shot_has_its_own_scores(tmp_path):
    blurred = sum(np.roll(take(3, 30, 2), shift, axis=2) for shift in range(9)) / 9
    path = film(
        tmp_path / "a.mp4", take(1, 30, 0), np.zeros((30, HEIGHT, WIDTH, 3)), take(2, 30, 0.5), blurred
    )
    frozen, black, slow, fast = measure_file(path).shots
    assert [shot.is_frozen for shot in (frozen, slow, fast)] == [True, False, False]
    assert [shot.is_black for shot in (frozen, black, slow)] == [False, True, False]
    assert frozen.motion < slow.motion < fast.motion
    assert fast.sharpness < slow.sharpness
    assert slow.brightness == pytest.approx((take(2) @ [0.299, 0.587, 0.114]).mean() / 255, abs=0.02)


@pytest.mark.parametrize("pix_fmt", ["yuv420p", "yuv420p10le"])
def test_the_box_is_in_displayed_pixels(tmp_path, pix_fmt):
    frames = np.pad(np.concatenate([take(1, 12), take(2, 12)]), [(0, 0), (16, 0), (0, 0), (0, 0)])
    path = film(
        tmp_path / "a.mp4", frames, pix_fmt=pix_fmt, configure=lambda stream: stream.set_display_rotation(90)
    )
    measurement, shown = measure_file(path), rf.read_image(path)
    lit = np.flatnonzero(shown.mean(axis=(0, 1)) > 40)
    assert shown.shape[1:] == (WIDTH, HEIGHT + 16)
    assert measurement.box == (lit[0], 0, len(lit), WIDTH)
    assert len(measurement.shots) == 2


def test_the_result_does_not_depend_on_how_many_frames_are_held(tmp_path, monkeypatch):
    done = np.linspace(0, 1, 20)[:, None, None, None]
    old, new = take(2, 90), take(3, 130)
    path = film(
        tmp_path / "a.mp4", take(1, 70), old[:70], BLENDS["dissolve"](old[70:], new[:20], done), new[20:]
    )
    at_once = measure_file(path)
    held, find = [], measuring.find_transitions
    monkeypatch.setattr(
        measuring, "find_transitions", lambda *arrays: held.append(len(arrays[0])) or find(*arrays)
    )
    monkeypatch.setattr(measuring, "_WINDOW_FRAMES", 21)
    monkeypatch.setattr(measuring, "CONTEXT_SECONDS", 2)
    in_windows = measure_file(path)
    assert len(held) > 4 and max(held) < 90
    assert [shot[:2] for shot in in_windows.shots] == [shot[:2] for shot in at_once.shots]
    assert len(at_once.shots) == 3 and in_windows.fingerprint == at_once.fingerprint


def test_skimming_skips_frames_and_numbers_the_rest_rightly(tmp_path):
    path = film(tmp_path / "a.mp4", take(1, 41, 4))
    with av.open(path) as container:
        plain = np.stack([frame.to_ndarray(format="gray") for frame in container.decode(video=0)]).astype(int)
    with open_media(path) as media:
        glances = [(glance.number, glance.luma.copy()) for glance in skim(media, WIDTH)]
        again = np.empty((1, 3, HEIGHT, WIDTH), np.uint8)
        media.read([FrameRequest([20], again)])
    assert len(glances) < 30 and (glances[0][0], glances[-1][0]) == (0, 40)
    assert all(np.abs(plain - luma).mean(axis=(1, 2)).argmin() == number for number, luma in glances)
    assert np.array_equal(again, rf.read_frames(path, [20]))


def test_stills_animations_and_odd_videos(tmp_path):
    pictures = [Image.fromarray(frame.astype(np.uint8)) for frame in np.concatenate([take(1, 6), take(2, 6)])]
    pictures[0].save(tmp_path / "a.png")
    pictures[0].save(
        tmp_path / "a.apng", save_all=True, append_images=pictures[1:], duration=100, compress_level=1
    )
    assert rf.find_shots(tmp_path / "a.png") == [(0, 0)]
    assert rf.find_shots(tmp_path / "a.apng") == [(0, 0.6), (0.6, 1.2)]
    for length, height, width in ((1, 72, 128), (2, 72, 128), (3, 4, 4), (12, 2, 128), (12, 72, 2)):
        path = film(tmp_path / "a.mp4", take(1, length, 0)[:, :height, :width])
        assert shots_in_frames(path) == [(0, length)]
    assert shots_in_frames(film(tmp_path / "a.mp4", np.zeros((10, 16, 16, 3)))) == [(0, 10)]


def test_a_damaged_file_is_named(tmp_path):
    path = film(tmp_path / "a.mp4", take(1))
    path.write_bytes(path.read_bytes()[:-600])
    with pytest.raises(rf.MediaError, match=r"a\.mp4"):
        rf.find_shots(path)


def test_a_flat_picture_fades_by_its_light(tmp_path):
    light = 255 * np.abs(np.linspace(-1, 1, 41))[:, None, None, None]
    shots = shots_in_frames(film(tmp_path / "a.mp4", light * np.ones((HEIGHT, WIDTH, 3))))
    (_, end), (start, _) = shots
    assert end < 20 < start
