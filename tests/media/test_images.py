import io
import itertools
import struct

import numpy as np
import pillow_heif
import pytest
import simplejpeg
from PIL import Image, ImageCms, ImageOps
from PIL.JpegImagePlugin import JpegImageFile

import reelfeed as rf
from reelfeed.media import FrameRequest, jpeg, open_media, verify
from support.media import make_frame, psnr, write_image

PICTURE = make_frame(0b010011010110)


def planes(image):
    return np.asarray(image.convert("RGB")).transpose(2, 0, 1)


def exif_with(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def icc_profile(space, device_class, tags):
    """A version 2 profile with the given tags."""
    tags = {b"wtpt": xyz_tag(0.9642, 1, 0.8249), **tags}
    table, body, start = b"", b"", 132 + 12 * len(tags)
    for name, data in tags.items():
        table += struct.pack(">4sII", name, start + len(body), len(data))
        body += data + bytes(-len(data) % 4)
    connection = b"Lab " if space == b"CMYK" else b"XYZ "
    header = struct.pack(
        ">I4xI4s4s4s12x4s28x", start + len(body), 0x02100000, device_class, space, connection, b"acsp"
    )
    return (header + tags[b"wtpt"][8:]).ljust(128, b"\0") + struct.pack(">I", len(tags)) + table + body


def xyz_tag(*values):
    return b"XYZ \0\0\0\0" + struct.pack(">3i", *(round(65536 * value) for value in values))


LINEAR = b"curv\0\0\0\0" + struct.pack(">IH", 1, 256)
# Linear light, with the red and blue primaries of sRGB swapped.
SWAPPED_RGB = icc_profile(
    b"RGB ",
    b"mntr",
    {b"bXYZ": xyz_tag(0.4361, 0.2225, 0.0139), b"gXYZ": xyz_tag(0.3851, 0.7169, 0.0971)}
    | {b"rXYZ": xyz_tag(0.1431, 0.0606, 0.7141), b"rTRC": LINEAR, b"gTRC": LINEAR, b"bTRC": LINEAR},
)


def srgb_from_linear(levels):
    return 255 * (1.055 * (np.array(levels) / 255) ** (1 / 2.4) - 0.055)


@pytest.mark.parametrize("extension", ["jpg", "png", "webp", "tiff", "avif", "heic"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_all_eight_orientations(tmp_path, extension, orientation):
    path, image = tmp_path / f"a.{extension}", Image.fromarray(PICTURE)
    image.info["exif"] = exif_with(orientation).tobytes()
    expected = planes(ImageOps.exif_transpose(image))
    if extension == "heic":
        pillow_heif.from_bytes("RGB", image.size, image.tobytes()).save(
            path, exif=image.info["exif"], quality=90, enc_params={"preset": "ultrafast"}
        )
    else:
        image.save(
            path, exif=image.info["exif"], **({} if extension == "tiff" else {"quality": 95, "speed": 10})
        )
    info = rf.probe(path)
    assert (info.kind, info.height, info.width) == ("image", *expected.shape[1:])
    whole = rf.read_image(path)
    assert psnr(whole, expected) > 28

    out = np.empty((2, 3, 20, 30), np.uint8)
    with open_media(path) as media:
        media.read([FrameRequest([0, 0], out, (3, 11, 30, 20), flip=True)])
    np.testing.assert_array_equal(out[1], whole[:, 11:31, 3:33][..., ::-1])


@pytest.mark.parametrize("size", [(300, 400), (120, 160), (56, 100), (37, 37), (61, 23), (900, 1000), (1, 1)])
@pytest.mark.parametrize("extension", ["jpg", "png"])
def test_a_size_matches_pillow_whatever_the_reduction(tmp_path, size, extension):
    noise = np.random.default_rng(0).integers(0, 256, (30, 40, 3), np.uint8)
    path = tmp_path / f"a.{extension}"
    Image.fromarray(noise).resize((803, 601), Image.Resampling.BICUBIC).save(
        path, quality=95, compress_level=1
    )
    left, top, width, height = rf.media.cover_box(803, 601, size[1], size[0])
    with Image.open(path) as image:
        expected = image.crop((left, top, left + width, top + height)).resize(
            size[::-1], Image.Resampling.BICUBIC
        )
    assert psnr(rf.read_image(path, *size), planes(expected)) > 40


@pytest.mark.parametrize(
    "options", [{}, {"subsampling": 0}, {"progressive": True}, {"format": "PNG"}], ids=str
)
def test_small_and_odd_crops_of_fine_detail_match_pillow(tmp_path, options):
    random, path = np.random.default_rng(0), tmp_path / "a.jpg"
    layers = [
        Image.fromarray(random.integers(0, 256, (375 // grain, 501 // grain, 3), np.uint8)).resize((501, 375))
        for grain in (1, 3, 9)
    ]
    Image.fromarray(np.mean(layers, axis=0).astype(np.uint8)).save(path, quality=95, **options)
    boxes = [(0, 0, 501, 375), (1, 1, 223, 225), (333, 207, 168, 168), (7, 3, 17, 13), (500, 374, 1, 1)]
    boxes += [(101, 33, 399, 91), (3, 5, 224, 301), (277, 151, 224, 224)]
    out = np.empty((1, 3, 224, 224), np.uint8)
    with Image.open(path) as image, open_media(path) as media:
        for left, top, width, height in boxes:
            media.read([FrameRequest([0], out, (left, top, width, height))])
            crop = image.crop((left, top, left + width, top + height))
            assert psnr(out[0], planes(crop.resize((224, 224), Image.Resampling.BICUBIC))) > 45


@pytest.mark.parametrize("mode", ["L", "RGB", "CMYK"])
@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"comment": "hello"}, {"exif": exif_with(6)}])
def test_only_a_plain_jpeg_header_bypasses_pillow(mode, options):
    Image.fromarray(PICTURE).convert(mode).save(buffer := io.BytesIO(), "JPEG", **options)
    is_plain = mode != "CMYK" and "exif" not in options
    head = buffer.getvalue()[: jpeg.HEAD_BYTES]
    assert jpeg.plain_size(head) == (PICTURE.shape[1::-1] if is_plain else None)

    # Whatever else passes for plain, Pillow must see the same picture in it.
    for position, flipped in itertools.product(range(3, 200), (1, 2, 16, 255)) if is_plain else ():
        damaged = bytearray(head)
        damaged[position] ^= flipped
        if size := jpeg.plain_size(bytes(damaged)):
            assert JpegImageFile(io.BytesIO(damaged)).size == size


def test_shrinking_a_hundredfold_keeps_the_levels(tmp_path):
    """FFmpeg then scales in two passes, and may change the range between them."""
    Image.new("RGB", (800, 400), (10, 128, 250)).save(tmp_path / "a.bmp")
    assert rf.read_image(tmp_path / "a.bmp", 4, 8)[:, 2, 4].tolist() == [10, 128, 250]


def test_a_large_jpeg_is_not_decoded_at_full_size(tmp_path, monkeypatch):
    shapes, decode = [], simplejpeg.decode_jpeg
    monkeypatch.setattr(
        simplejpeg, "decode_jpeg", lambda *a, **k: shapes.append((p := decode(*a, **k)).shape) or p
    )
    rf.read_image(write_image(tmp_path / "a.jpg", 800, 600), 100, 100)
    assert shapes == [(150, 200, 4)]


@pytest.mark.parametrize("extension", ["jpg", "png", "webp", "tiff"])
def test_icc_profiles_are_applied(tmp_path, extension):
    path = tmp_path / f"a.{extension}"
    Image.new("RGB", (32, 32), (200, 100, 50)).save(path, icc_profile=SWAPPED_RGB, lossless=True)
    for size in (None, 4):
        np.testing.assert_allclose(
            rf.read_image(path, size, size)[:, 2, 2], srgb_from_linear([50, 100, 200]), atol=2
        )


def test_a_grey_profile_is_applied(tmp_path):
    profile = icc_profile(b"GRAY", b"mntr", {b"kTRC": LINEAR})
    Image.new("L", (16, 16), 50).save(tmp_path / "a.jpg", icc_profile=profile)
    np.testing.assert_allclose(rf.read_image(tmp_path / "a.jpg"), srgb_from_linear(50), atol=2)


@pytest.mark.parametrize(
    "profile",
    [ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes(), b"junk", SWAPPED_RGB[:140]],
)
def test_srgb_and_broken_profiles_change_nothing(tmp_path, profile):
    Image.fromarray(PICTURE).save(tmp_path / "a.png", icc_profile=profile)
    np.testing.assert_array_equal(rf.read_image(tmp_path / "a.png"), PICTURE.transpose(2, 0, 1))


@pytest.mark.parametrize("extension", ["jpg", "tiff"])
def test_cmyk_follows_its_profile(tmp_path, extension):
    # A press on which cyan ink prints a grey of L* = 50.
    corners = b"".join(
        bytes([0 if corner & 1 else 128 if corner >> 3 else 255, 128, 128]) for corner in range(16)
    )
    identity, ramp = struct.pack(">9i", *(65536 * np.eye(3, dtype=int)).ravel()), bytes(range(256))
    table = b"mft1\0\0\0\0" + bytes([4, 3, 2, 0]) + identity + 4 * ramp + corners + 3 * ramp
    cyan, path = Image.new("CMYK", (16, 16), (255, 0, 0, 0)), tmp_path / f"a.{extension}"
    cyan.save(path, icc_profile=icc_profile(b"CMYK", b"prtr", {b"A2B0": table}))
    np.testing.assert_allclose(rf.read_image(path)[:, 0, 0], 119, atol=3)
    cyan.save(path)
    np.testing.assert_allclose(rf.read_image(path)[:, 0, 0], (0, 255, 255), atol=2)


@pytest.mark.parametrize(
    ("name", "dtype"), [("a.png", "<u2"), ("a.tiff", "<u2"), ("a.tiff", ">u2"), ("a.tiff", "<f4")]
)
def test_deep_greys_are_scaled_and_not_clipped(tmp_path, name, dtype):
    ramp = np.tile(np.arange(256), (4, 1))
    Image.fromarray((ramp / 255 if dtype == "<f4" else ramp * 257).astype(dtype)).save(tmp_path / name)
    np.testing.assert_array_equal(rf.read_image(tmp_path / name), [ramp] * 3)


def test_ten_bit_heic(tmp_path):
    levels = np.full((64, 64, 3), (51400, 25700, 12850), "<u2")
    pillow_heif.from_bytes("RGB;16", (64, 64), levels.tobytes()).save(tmp_path / "a.heic", quality=90)
    np.testing.assert_allclose(rf.read_image(tmp_path / "a.heic")[:, 9, 9], (200, 100, 50), atol=3)


def half_transparent(mode):
    """The left half is transparent over a colour that must never show, and the right half is black."""
    is_left = np.tile(np.arange(16) < 8, (16, 1))
    if mode == "P":
        image = Image.fromarray(is_left.astype(np.uint8)).convert("P")
        image.putpalette([0, 0, 0, 0, 200, 0])
        return image, {"transparency": 1}
    hidden = {"RGB": (0, 200, 0), "RGBA": (0, 200, 0, 0), "LA": (200, 0), "L": (200,), "I;16": (51400,)}[mode]
    shown = [0] * len(hidden) if "A" not in mode else [0] * (len(hidden) - 1) + [255]
    pixels = np.where(is_left[..., None], hidden, shown).astype(np.uint16 if mode == "I;16" else np.uint8)
    return Image.fromarray(pixels.squeeze()), {} if "A" in mode else {
        "transparency": hidden if mode == "RGB" else hidden[0]
    }


@pytest.mark.parametrize(
    ("mode", "extension"),
    [
        *((mode, "png") for mode in ("RGBA", "LA", "P", "RGB", "L", "I;16")),
        ("P", "gif"),
        ("RGBA", "webp"),
        ("RGBA", "tiff"),
    ],
)
def test_transparency_shows_the_background(tmp_path, mode, extension):
    (image, options), path = half_transparent(mode), tmp_path / f"a.{extension}"
    image.save(path, lossless=True, exact=True, **options)
    assert rf.probe(path).kind == "image"
    assert rf.read_image(path)[:, 0, [0, 15]].T.tolist() == [[255, 255, 255], [0, 0, 0]]
    small = rf.read_image(path, 5, 5, background=(90, 0, 30))
    np.testing.assert_allclose(small[:, 0, 0], (90, 0, 30), atol=2)
    assert small[1].max() == 0


@pytest.mark.parametrize(
    ("mode", "extension"), [("1", "png"), ("L", "jpg"), ("P", "bmp"), ("YCbCr", "tiff"), ("LAB", "tiff")]
)
def test_other_modes(tmp_path, mode, extension):
    image = Image.fromarray(PICTURE).convert(mode)
    image.save(
        tmp_path / f"a.{extension}",
        **({"quality": 98} if extension == "jpg" else {}),
        **({"compression": "tiff_lzw"} if mode == "YCbCr" else {}),
    )
    assert psnr(rf.read_image(tmp_path / f"a.{extension}"), planes(image)) > 40


def test_mpo_and_multi_page_tiff_are_their_first_picture(tmp_path):
    for name, format_name in (("a.jpg", "MPO"), ("a.tiff", "TIFF")):
        first, second = Image.fromarray(PICTURE), Image.new("RGB", (64, 48))
        first.save(tmp_path / name, format_name, save_all=True, append_images=[second])
        assert rf.probe(tmp_path / name).kind == "image"
        assert psnr(rf.read_image(tmp_path / name), planes(first)) > 28


@pytest.mark.parametrize(
    "quirk",
    [
        lambda data: data + b"an appended video" * 9,
        lambda data: data[:-2] + bytes(99) + data[-2:],
        lambda data: data.replace(b"\xff\xdb", b"\0\0\0\xff\xdb", 1),
        lambda data: data[:2] + b"\xff\xe1\0\x10Exif\0\0broken!!" + data[2:],
    ],
    ids=["trailer", "padding", "stray bytes", "broken EXIF"],
)
def test_irregular_jpegs_that_viewers_show(tmp_path, quirk):
    buffer = io.BytesIO()
    Image.fromarray(PICTURE).save(buffer, "JPEG", quality=95)
    path = tmp_path / "named wrongly.png"
    path.write_bytes(quirk(buffer.getvalue()))
    verify(path)
    np.testing.assert_array_equal(rf.read_image(path), planes(Image.open(buffer)))
