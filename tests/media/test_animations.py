from fractions import Fraction

import numpy as np
import pytest
from PIL import Image

import reelfeed as rf
from reelfeed.media import verify
from support.media import frame_indices, make_frame, write_image

FORMATS = ["gif", "png", "webp"]


def write_animation(path, delays_ms, frames=None, **options):
    frames = frames or [make_frame(index) for index in range(len(delays_ms))]
    first, *rest = map(Image.fromarray, frames)
    first.save(path, save_all=True, append_images=rest, duration=delays_ms, lossless=True, **options)
    return path


@pytest.mark.parametrize("extension", FORMATS)
def test_unequal_delays(tmp_path, extension):
    path = write_animation(tmp_path / f"a.{extension}", [100, 500, 200])
    info = rf.probe(path)
    assert (info.kind, info.num_frames, info.duration) == ("video", 3, Fraction(8, 10))
    clip = rf.read_clip(path, 9, fps=10)
    assert frame_indices(clip.frames) == [0, 1, 1, 1, 1, 1, 2, 2, 2]
    assert clip.valid.tolist() == [True] * 8 + [False]
    verify(path)


@pytest.mark.parametrize("extension", FORMATS)
@pytest.mark.parametrize(
    ("delays_ms", "rate"), [([70] * 9, Fraction(100, 7)), ([0] * 9, 10), ([30, 40, 30] * 3, 30)]
)
def test_rates_and_random_access(tmp_path, extension, delays_ms, rate):
    path = write_animation(tmp_path / f"a.{extension}", delays_ms)
    assert rf.probe(path).rate == rate
    with rf.media.open_media(path) as media:
        for indices in ([8, 2, 2], [1], [5, 0]):
            out = np.empty((len(indices), 3, 24, 32), np.uint8)
            media.read([rf.media.FrameRequest(indices, out)])
            assert frame_indices(out) == indices


@pytest.mark.parametrize(("extension", "options"), [("gif", {"disposal": 2}), ("png", {}), ("webp", {})])
def test_a_moving_shape_on_a_transparent_canvas(tmp_path, extension, options):
    frames = [np.zeros((8, 24, 4), np.uint8) for _ in range(3)]
    for index, frame in enumerate(frames):
        frame[:, 8 * index : 8 * index + 8] = (255, 0, 0, 255)
    path = write_animation(tmp_path / f"a.{extension}", [50] * 3, frames, **options)
    pictures = rf.read_frames(path, [0, 1, 2], background=(0, 0, 255))
    np.testing.assert_array_equal(pictures[:, 0, 4, 4::8], 255 * np.eye(3))
    np.testing.assert_array_equal(pictures[:, 2, 4, 4::8], 255 - 255 * np.eye(3))


def test_the_poster_of_an_apng_is_not_a_frame(tmp_path):
    frames = [make_frame(index) for index in (99, 0, 1)]
    path = write_animation(tmp_path / "a.png", [40, 40], frames, default_image=True)
    assert rf.probe(path).num_frames == 2
    assert frame_indices(rf.read_frames(path, [0, 1])) == [0, 1]


def test_a_folder_of_numbered_frames(tmp_path):
    for index in range(12):
        zoom = 2 if index == 5 else 1
        write_image(
            tmp_path / f"shot2_{index}.{'JPG' if index % 2 else 'png'}", 64 * zoom, 48 * zoom, index=index
        )
    write_image(tmp_path / "cover.png", index=99)
    (tmp_path / "._shot2_1.JPG").write_bytes(b"resource fork")
    (tmp_path / "shot2_1.txt").write_text("a caption")
    info = rf.probe(tmp_path)
    assert (info.kind, info.width, info.num_frames, info.fps) == ("video", 64, 12, 30)
    assert frame_indices(rf.read_frames(tmp_path, [11, 2, 5, 10, 2])) == [11, 2, 5, 10, 2]

    (tmp_path / "shot2_4.png").write_bytes(b"")
    with pytest.raises(rf.MediaError, match=r"Frame shot2_4\.png") as caught:
        verify(tmp_path)
    assert caught.value.path == str(tmp_path)
