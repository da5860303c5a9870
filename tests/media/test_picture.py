"""Geometry and colour of video frames, against what was put in."""

import itertools
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

import reelfeed as rf
from reelfeed.media import FrameRequest, colour, open_media
from support.media import frame_indices, make_frame, psnr, write_video
from support.streams import plain_decode

LOSSLESS = {"crf": "0"}
PATCHES = np.array(
    [(200, 60, 40), (40, 160, 70), (30, 60, 170), (20, 20, 20), (128, 128, 128), (150, 120, 90)]
)
LUMA_WEIGHTS = {1: (0.2126, 0.0722), 6: (0.299, 0.114), 9: (0.2627, 0.0593)}
BT709_TO_BT2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])


def read(path, size, box=None, flip=False, index=0):
    out = np.empty((1, 3, *size), np.uint8)
    with open_media(path) as media:
        media.read([FrameRequest([index], out, box, flip)])
    return out[0]


def write_patches(path, signal, matrix, *, is_full=False, bits=8, size=(96, 32), tags=None, **options):
    """Upright stripes of the R'G'B' values in `signal`, turned into Y'CbCr by the standard's formula."""
    red, blue = LUMA_WEIGHTS[matrix]
    luma = signal @ [red, 1 - red - blue, blue]
    chroma = [(signal[:, 2] - luma) / (2 - 2 * blue), (signal[:, 0] - luma) / (2 - 2 * red)]
    levels = np.array([luma, *chroma]).T * ((255, 255, 255) if is_full else (219, 224, 224))
    levels = np.rint((levels + np.array([0 if is_full else 16, 128, 128])) * 2 ** (bits - 8))
    planes = np.broadcast_to(levels[np.arange(size[0]) * len(signal) // size[0]], (size[1], size[0], 3))
    pix_fmt = "yuv444p" if bits == 8 else "yuv444p10le"
    frame = av.VideoFrame(*size, pix_fmt)
    for plane, values in zip(frame.planes, planes.transpose(2, 0, 1), strict=True):
        np.frombuffer(plane, "u1" if bits == 8 else "<u2").reshape(size[1], -1)[:, : size[0]] = values

    def configure(stream):
        for name, value in (tags or {}).items():
            setattr(stream.codec_context, name, value)

    return write_video(
        path, frames=[frame], pix_fmt=pix_fmt, configure=configure, **{"options": LOSSLESS, **options}
    )


def read_patches(path, count=6):
    picture = rf.read_image(path)
    return picture[:, picture.shape[1] // 2, (2 * np.arange(count) + 1) * picture.shape[2] // (2 * count)].T


@pytest.mark.parametrize(
    ("degrees", "is_mirrored"), list(itertools.product([0, 90, 180, 270], [False, True]))
)
def test_rotation_and_mirroring(tmp_path, degrees, is_mirrored):
    path = write_video(
        tmp_path / "a.mov", 15, configure=lambda s: s.set_display_rotation(degrees, is_mirrored)
    )
    shown = np.rot90(plain_decode(path), degrees // 90, (2, 3))[..., :: -1 if is_mirrored else 1]
    info = rf.probe(path)
    assert (info.height, info.width) == shown.shape[2:]
    np.testing.assert_array_equal(rf.read_frames(path, [14, 1]), shown[[14, 1]])
    assert psnr(read(path, (20, 30), (4, 10, 30, 20), True, 13), shown[13, :, 10:30, 4:34][..., ::-1]) > 40
    for width in (16, 17):  # The fast colour converter works in blocks of 16.
        small = Image.fromarray(shown[0].transpose(1, 2, 0)).resize((width, 12), Image.Resampling.BICUBIC)
        found = read(path, (12, width), (0, 0, info.width, info.height))
        assert psnr(found, np.asarray(small).transpose(2, 0, 1)) > 30


@pytest.mark.parametrize("extension", ["mp4", "mkv", "ts"])
def test_non_square_pixels(tmp_path, extension):
    def configure(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(3, 2)

    path = write_video(tmp_path / f"a.{extension}", 12, configure=configure)
    assert (rf.probe(path).width, rf.probe(path).height) == (96, 48)
    assert psnr(rf.read_image(path), plain_decode(path, "format=yuv444p", "scale=96:48")[0]) > 40
    assert psnr(rf.read_image(path, 48, 48), rf.read_image(path)[:, :, 24:72]) > 40


def test_a_size_covers_crops_the_centre_and_matches_the_accurate_scaler(tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (30, 50, 3), np.uint8)
    picture = np.asarray(Image.fromarray(noise).resize((200, 120), Image.Resampling.BICUBIC))
    path = write_video(tmp_path / "a.mp4", frames=[picture])
    expected = plain_decode(
        path, "crop=120:120", "scale=48:48:flags=bicubic+accurate_rnd+full_chroma_int", "format=rgb24"
    )
    assert psnr(rf.read_image(path, 48, 48), expected[0]) > 48
    assert rf.read_image(path, height=60).shape == rf.read_image(path, width=100).shape == (3, 60, 100)
    assert rf.read_image(path, 1, 1).shape == (3, 1, 1)


@pytest.mark.parametrize(("matrix", "levels"), [(1, 1), (6, 1), (1, 2), (6, 2)])
def test_shrinking_stays_close_to_the_accurate_scaler_on_the_finest_detail(tmp_path, matrix, levels):
    """Cache keys rest on this bound. Noise in every pixel is harder than any footage."""
    frame, draw = av.VideoFrame(432, 288, "yuv420p"), np.random.default_rng(0)
    for plane, spread in zip(frame.planes, (100, 20, 20), strict=True):
        plane.update(draw.integers(128 - spread, 128 + spread, plane.buffer_size, np.uint8))

    def configure(stream):
        stream.codec_context.colorspace, stream.codec_context.color_range = matrix, levels

    path = write_video(tmp_path / "a.mp4", frames=[frame], options=LOSSLESS, configure=configure)
    for shrink in (1.2, 1.5, 2.02, 2.13, 2.26, 4.5, 9):
        height, width = round(288 / shrink), round(432 / shrink)
        scale = f"scale={width}:{height}:flags=bicubic+accurate_rnd+full_chroma_int"
        found, expected = (
            read(path, (height, width), (0, 0, 432, 288)),
            plain_decode(path, scale, "format=rgb24")[0],
        )
        assert psnr(found, expected) > 40, shrink
        assert np.abs(found.mean((1, 2)) - expected.mean((1, 2))).max() < 0.5, shrink


def test_shrinking_leaves_no_pattern_on_a_flat_colour(tmp_path):
    path = write_video(tmp_path / "a.mp4", frames=[np.full((96, 144, 3), (201, 67, 38), np.uint8)])
    assert not np.ptp(rf.read_image(path, 32, 48), axis=(1, 2)).any()


@pytest.mark.parametrize(("name", "codec"), [("a.mp4", "libx264"), ("a.webm", "libvpx-vp9")])
@pytest.mark.parametrize(("left", "top"), [(8, 6), (7, 6), (8, 5), (7, 5)])
def test_colour_stays_in_place_at_odd_crop_offsets(tmp_path, name, codec, left, top):
    y, x = np.mgrid[:48, :64]
    picture = 128 + 90 * np.stack([np.sin(x / 2), 0 * x, np.sin(y / 2)], -1)
    path = write_video(tmp_path / name, frames=[picture.astype(np.uint8)], codec=codec)
    expected = plain_decode(path)[0, :, top : top + 32, left : left + 40]
    assert psnr(read(path, (32, 40), (left, top, 40, 32))[:, 2:-2, 2:-2], expected[:, 2:-2, 2:-2]) > 50


def test_odd_sizes(tmp_path):
    path = write_video(tmp_path / "a.webm", 3, 65, 49, codec="libvpx-vp9")
    np.testing.assert_array_equal(rf.read_frames(path, [0, 1, 2]), plain_decode(path))


@pytest.mark.parametrize("second_size", [(128, 96), (64, 96)])
def test_a_change_of_size_keeps_the_first_size_and_the_aspect(tmp_path, second_size):
    later = make_frame(20, 64, 48).repeat(2, 0).repeat(2, 1) if second_size[0] == 128 else None
    later = np.pad(make_frame(20), ((24, 24), (0, 0), (0, 0))) if later is None else later
    first = write_video(tmp_path / "1.ts", 12)
    second = write_video(tmp_path / "2.ts", frames=[later] * 12, times=list(range(12, 24)))
    path = tmp_path / "a.ts"
    path.write_bytes(first.read_bytes() + second.read_bytes())
    assert (rf.probe(path).width, rf.probe(path).num_frames) == (64, 24)
    assert frame_indices(rf.read_frames(path, [23, 3, 12, 11])) == [20, 3, 20, 11]
    assert frame_indices(rf.read_frames(path, [20], 24, 32)) == [20]


@pytest.mark.parametrize(("name", "codec"), [("a.mp4", "libx264"), ("a.ts", "mpeg2video")])
def test_interlaced_frames_show_one_moment_and_keep_still_detail(tmp_path, name, codec):
    def moment(field):
        picture = np.full((64, 96, 3), 30, np.uint8)
        picture[:32, 4 * field : 4 * field + 16] = 220
        picture[40::4] = 220
        return picture

    frames = [np.where(np.arange(64)[:, None, None] % 2, moment(2 * i + 1), moment(2 * i)) for i in range(8)]

    def configure(stream):
        stream.codec_context.field_order = 2  # top field first

    flags = (
        {"flags": "+ildct+ilme", "x264-params": "tff=1"} if codec == "libx264" else {"flags": "+ildct+ilme"}
    )
    path = write_video(tmp_path / name, frames=frames, codec=codec, options=flags, configure=configure)
    woven, every = plain_decode(path), rf.read_frames(path, range(8))
    moments = np.array([moment(field).transpose(2, 0, 1) for field in range(16)])
    assert max(psnr(woven[4], moments[8]), psnr(woven[4], moments[9])) < 21
    assert max(psnr(every[4], moments[8]), psnr(every[4], moments[9])) > 28
    for index in (0, 4, 7):
        np.testing.assert_array_equal(rf.read_frames(path, [index])[0], every[index])


@pytest.mark.parametrize("bits", [8, 10])
@pytest.mark.parametrize("is_full", [False, True])
@pytest.mark.parametrize("matrix", [1, 6, 9])
def test_tagged_matrix_range_and_depth(tmp_path, matrix, is_full, bits):
    tags = {"colorspace": matrix, "color_range": 1 + is_full, "color_primaries": 1}
    path = write_patches(tmp_path / "a.mp4", PATCHES / 255, matrix, is_full=is_full, bits=bits, tags=tags)
    np.testing.assert_allclose(read_patches(path), PATCHES, atol=2)


def test_full_range_vp9(tmp_path):
    tags = {"colorspace": 1, "color_range": 2}
    options = {"codec": "libvpx-vp9", "options": {"crf": "1"}}
    path = write_patches(tmp_path / "a.webm", PATCHES / 255, 1, is_full=True, tags=tags, **options)
    np.testing.assert_allclose(read_patches(path), PATCHES, atol=2)


@pytest.mark.parametrize(("size", "matrix"), [((720, 576), 6), ((1280, 32), 1), ((96, 720), 1)])
def test_untagged_video_is_bt709_from_hd_sizes_on(tmp_path, size, matrix):
    path = write_patches(tmp_path / "a.mp4", PATCHES / 255, matrix, size=size)
    np.testing.assert_allclose(read_patches(path), PATCHES, atol=2)


def pq(nits):
    power = (nits / 10_000) ** 0.1593017578125
    return ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375


def hlg(nits):
    scene = nits / 1000 * (nits @ [0.2627, 0.6780, 0.0593] / 1000)[:, None] ** (-0.2 / 1.2)
    return np.where(
        scene <= 1 / 12, np.sqrt(3 * scene), 0.17883277 * np.log(np.abs(12 * scene - 0.28466892)) + 0.55991073
    )


def write_wide(path, transfer, nits):
    signal = {16: pq, 18: hlg, 1: lambda nits: (nits / 203) ** (1 / 2.4)}[transfer](nits @ BT709_TO_BT2020.T)
    tags = {"colorspace": 9, "color_range": 1, "color_primaries": 9, "color_trc": transfer}
    return write_patches(path, signal, 9, bits=10, tags=tags)


@pytest.mark.parametrize("transfer", [16, 18, 1], ids=["pq", "hlg", "sdr"])
def test_hdr_and_wide_gamut_give_back_sdr_colours(tmp_path, transfer):
    path = write_wide(tmp_path / "a.mp4", transfer, 203 * (PATCHES / 255) ** 2.4)
    np.testing.assert_allclose(read_patches(path), PATCHES, atol=5)


@pytest.mark.parametrize("transfer", [16, 18], ids=["pq", "hlg"])
def test_highlights_roll_off_and_the_table_is_built_once(tmp_path, transfer):
    path = write_wide(
        tmp_path / "a.mp4", transfer, np.array([100, 203, 300, 500, 1000])[:, None] * np.ones(3)
    )
    greys = read_patches(path, 5)
    assert (np.diff(greys[:, 1].astype(int)) > 0).all() and 220 < greys[1, 1] < 240 and greys[-1].min() >= 254
    num_built = colour._hald_table.cache_info().misses
    read_patches(path)
    assert colour._hald_table.cache_info().misses == num_built


@pytest.mark.parametrize(
    ("name", "codec", "pix_fmt"),
    [
        ("a.webm", "libvpx-vp9", "yuva420p"),
        ("a.mov", "prores_ks", "yuva444p10le"),
        ("a.mov", "png", "rgba"),
        ("a.mov", "qtrle", "argb"),
    ],
)
def test_alpha_is_composited_and_hidden_colours_stay_hidden(tmp_path, name, codec, pix_fmt):
    picture = np.zeros((48, 96, 4), np.uint8)
    picture[:, :32], picture[:, 32:64], picture[:, 64:] = (0, 255, 0, 0), (0, 0, 200, 255), (200, 0, 0, 128)
    path = write_video(tmp_path / name, frames=[picture] * 14, codec=codec, pix_fmt=pix_fmt)
    np.testing.assert_allclose(read_patches(path, 3), [(255, 255, 255), (0, 0, 200), (227, 127, 127)], atol=4)
    small = rf.read_frames(path, [13], 6, 12, background=(10, 0, 30))[0]
    np.testing.assert_allclose(small[:, 3, 1], (10, 0, 30), atol=4)
    assert small[1].max() < 12


@pytest.mark.parametrize(
    ("width", "height", "degrees"), [(64, 48, 0), (70, 46, 90), (14, 48, 180), (67, 45, 0)]
)
def test_repeating_chroma_gives_nearly_the_same_picture(tmp_path, width, height, degrees):
    def configure(stream):
        stream.set_display_rotation(degrees)
        stream.codec_context.colorspace, stream.codec_context.color_range = 1, 1 + degrees // 180

    smooth = Image.fromarray(make_frame(0)[32:, 20:32]).resize((width, height), Image.Resampling.BICUBIC)
    path = write_video(
        tmp_path / "a.mp4", frames=[np.asarray(smooth)], codec="libvpx-vp9", configure=configure
    )
    expected = rf.read_frames(path, [0])
    out = np.zeros((1, *expected.shape[2:], 3), np.uint8).transpose(0, 3, 1, 2)
    with open_media(path) as media:
        media.read([FrameRequest([0], out, repeats_chroma=True)])
    assert psnr(out, expected) > 38
    assert np.abs(out.astype(int) - expected).max() < 16
