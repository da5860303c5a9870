"""A damaged media file is read or blamed. Any other error would stop a whole run for the sake of one file."""

import contextlib
import functools

import numpy as np
import pillow_heif
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import reelfeed as rf
from reelfeed.media import framing, mp4
from reelfeed.media.files import MediaFile, UnreadableError
from support.media import make_frame, write_image, write_video
from support.sound import write_flash_and_beep


def write_animation(path):
    first, *rest = (Image.fromarray(make_frame(index, 16, 16)) for index in range(3))
    first.save(path, save_all=True, append_images=rest, duration=50)


def write_turned(path):
    exif = Image.Exif()
    exif[0x0112] = 6
    write_image(path, 16, 16, exif=exif.tobytes())


video = functools.partial(write_video, num_frames=6, width=32, height=32, gop=3)
MOVIES = {
    "plain.mp4": video,
    "uneven.mov": functools.partial(video, times=[5, 6, 9, 20, 21, 23]),
    "fragmented.mp4": functools.partial(video, container_options={"movflags": "frag_keyframe+empty_moov"}),
}
OTHERS = {
    **dict.fromkeys(["a.mkv", "a.ts", "a.flv"], video),
    "a.avi": functools.partial(video, codec="mpeg4"),
    "a.webm": functools.partial(video, codec="libvpx"),
    **dict.fromkeys(["a.jpg", "a.png", "a.webp", "a.bmp", "a.tiff", "a.avif"], write_turned),
    "a.heic": lambda path: pillow_heif.from_pillow(Image.fromarray(make_frame(0))).save(path),
    **dict.fromkeys(["moving.gif", "moving.png", "moving.webp"], write_animation),
}
# Their rate is uneven and their sound has a gap, so that their framing gets checked.
PAUSED = {
    f"paused.{extension}": functools.partial(
        write_flash_and_beep,
        at_seconds=0,
        seconds=0.5,
        codec=codec,
        times=range(12) if extension == "mxf" else [0, 1, 2, 5, 9, 10, 11],
        gap=None if extension == "mxf" else (0.1, 0.2),
    )
    for extension, codec in (
        {"mkv": "flac", "ogv": "flac", "flv": "aac", "mxf": "pcm_s16le"}
        | dict.fromkeys(["avi", "wmv", "ts", "m2ts", "mpg"], "mp2")
    ).items()
}
EXTREMES = [number.to_bytes(4) for number in (0, 1, 8, 9, 2**16, 2**24, 2**31 - 1, 2**31, 2**32 - 1)]
CHANGES = st.lists(
    st.tuples(st.integers(0, 2**14), st.sampled_from(EXTREMES) | st.binary(min_size=1, max_size=8)),
    min_size=1,
    max_size=5,
)
HOLES = st.lists(st.tuples(st.integers(0, 2**17), st.integers(1, 2000).map(bytes)), max_size=2)
CUTS = st.none() | st.none() | st.integers(0, 2**14)


@pytest.fixture(scope="module")
def damage(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fuzz")
    for name, write in (MOVIES | OTHERS | PAUSED).items():
        write(folder / name)

    def damaged_copy(name, changes, cut):
        data = bytearray((folder / name).read_bytes())
        start = data.index(b"moov") - 4 if name in MOVIES else 0
        for place, new in changes:
            place = start + place % (len(data) - start)
            data[place : place + len(new)] = new
        (folder / "damaged").write_bytes(data if cut is None else data[: start + cut % (len(data) - start)])
        return str(folder / "damaged")

    return damaged_copy


def assert_read_or_blamed(path):
    try:
        info = rf.probe(path)
        numbers = [*info.rate.as_integer_ratio(), *info.duration.as_integer_ratio()]
        assert min(info.width, info.height, info.num_frames) > 0 and 0 <= min(numbers) <= max(numbers) < 2**63
        assert rf.read_frames(path, [0, info.num_frames - 1], 8, 8).shape == (2, 3, 8, 8)
        assert rf.read_clip(path, 3, 10, height=8, width=8).valid[0]
    except rf.MediaError as error:
        assert error.path == path


@given(st.sampled_from(list(MOVIES)), CHANGES, CUTS)
def test_the_mp4_index(damage, name, changes, cut):
    file = MediaFile(path := damage(name, changes, cut))
    try:  # On its own as well, since FFmpeg refuses many a file before this code sees it.
        offsets = mp4.composition_offsets(file, 1, 6)
        assert offsets is None or (offsets.shape, offsets.dtype) == ((6,), np.int64)
        mp4.count_samples(file)
        mp4.check_boxes(file)
    except UnreadableError:
        pass
    finally:
        file.close()
    assert_read_or_blamed(path)


@pytest.mark.filterwarnings("ignore")
@given(st.sampled_from(list(OTHERS)), CHANGES, CUTS)
def test_other_media(damage, name, changes, cut):
    assert_read_or_blamed(damage(name, changes, cut))


@pytest.mark.filterwarnings("ignore")
@given(st.sampled_from(list(PAUSED)), CHANGES, HOLES, CUTS, st.integers(0, 2**17))
def test_the_framing_of_packets(damage, name, changes, holes, cut, start):
    file = MediaFile(path := damage(name, changes + holes, cut))
    try:  # On its own as well, from any place and as any format.
        for format_name in ("asf", *framing._STEPS):
            for first in (0, start % (file.size_bytes or 1)):
                with contextlib.suppress(UnreadableError):
                    framing.has_lost_data(file, format_name, 256, first, file.size_bytes)
    finally:
        file.close()
    assert_read_or_blamed(path)
    with contextlib.suppress(rf.MediaError):
        assert rf.read_audio(path, 0.05, 0.5).shape == (2, 8000)
