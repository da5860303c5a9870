"""Opening an image with Pillow, and bringing any of its modes to opaque 8-bit sRGB."""

import functools
import importlib
import io
import struct
from typing import IO

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageFile

from reelfeed.media.base import Colour
from reelfeed.media.files import check_frame_size
from reelfeed.media.geometry import EXIF_ORIENTATIONS, Geometry, Orientation

# Named one by one, so that no other parser sees the file and Pillow's global settings stay as they are.
_PLUGINS = {
    "jpeg": ("PIL.JpegImagePlugin", "JpegImageFile"),
    "png": ("PIL.PngImagePlugin", "PngImageFile"),
    "gif": ("PIL.GifImagePlugin", "GifImageFile"),
    "webp": ("PIL.WebPImagePlugin", "WebPImageFile"),
    "tiff": ("PIL.TiffImagePlugin", "TiffImageFile"),
    "bmp": ("PIL.BmpImagePlugin", "BmpImageFile"),
    "avif": ("PIL.AvifImagePlugin", "AvifImageFile"),
    "heif": ("pillow_heif.as_plugin", "HeifImageFile"),
}
_PROFILE_SPACES = {"RGB": b"RGB ", "L": b"GRAY", "CMYK": b"CMYK"}


def open_header(file: IO[bytes], format_name: str) -> ImageFile.ImageFile:
    module, name = _PLUGINS[format_name]
    plugin = importlib.import_module(module)
    if not getattr(plugin, "SUPPORTED", True):  # It would call every such file unreadable.
        raise ImportError(f"Pillow's decoder for {format_name} is missing")
    file.seek(0)
    image: ImageFile.ImageFile = getattr(plugin, name)(file)
    check_frame_size(*image.size)
    return image


def geometry_of(image: ImageFile.ImageFile) -> Geometry:
    if image.format in ("TIFF", "HEIF"):  # Their plugins hand over a picture that is already upright.
        return Geometry(*image.size)
    try:
        # PNG's own method would decode the whole picture, to look behind it.
        tag = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    except (SyntaxError, ValueError, struct.error):  # Viewers show a picture whose EXIF is broken.
        tag = None
    return Geometry(*image.size, EXIF_ORIENTATIONS.get(tag or 1, Orientation()))


def to_srgb(image: Image.Image, profile: bytes | None, background: Colour) -> Image.Image:
    alpha = None
    if image.mode == "F" or image.mode.startswith("I"):
        image, alpha = _to_8_bits(image)
    elif image.has_transparency_data:
        image = image.convert("LA" if image.mode in ("1", "L", "LA", "La") else "RGBA")
        image, alpha = image.convert(image.mode[:-1]), image.getchannel("A")
    if image.mode == "LAB":
        image, profile = ImageCms.applyTransform(image, _lab_transform()) or image, None
    elif image.mode not in _PROFILE_SPACES:
        image = image.convert("RGB")

    transform = profile_transform(profile, image.mode) if profile else None
    if transform:
        image = transform.apply(image)
    elif image.mode != "RGB":
        image = image.convert("RGB")
    if alpha is None:
        return image
    canvas = Image.new("RGB", image.size, background)
    canvas.paste(image, mask=alpha)
    return canvas


@functools.lru_cache(maxsize=16)
def profile_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """From an ICC profile to sRGB. None if that changes nothing, or if viewers would ignore the profile."""
    if profile[16:20] != _PROFILE_SPACES[mode]:
        return None
    try:
        transform = ImageCms.buildTransform(
            io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB", flags=ImageCms.Flags.NOCACHE
        )
    except ImageCms.PyCMSError:
        return None
    if mode == "RGB":
        levels = np.arange(0, 256, 17, dtype=np.uint8)
        colours = np.stack(np.meshgrid(levels, levels, levels), axis=-1).reshape(1, -1, 3)
        if np.abs(np.asarray(transform.apply(Image.fromarray(colours)), np.int16) - colours).max() <= 1:
            return None
    return transform


@functools.cache
def _lab_transform() -> ImageCms.ImageCmsTransform:
    return ImageCms.buildTransform(
        ImageCms.createProfile("LAB"), ImageCms.createProfile("sRGB"), "LAB", "RGB"
    )


def _to_8_bits(image: Image.Image) -> tuple[Image.Image, Image.Image | None]:
    """Scales deep greys, which Pillow would clip. Gives the alpha too, if one level is transparent."""
    levels = np.asarray(image)
    bits = image.tag_v2[ExifTags.Base.BitsPerSample][0] if hasattr(image, "tag_v2") else 16
    white = 1 if image.mode == "F" else 2 ** min(bits, 16) - 1
    grey = Image.fromarray(
        np.rint(np.clip(np.nan_to_num(levels * np.float32(255 / white)), 0, 255)).astype(np.uint8)
    )
    if not isinstance(image.info.get("transparency"), int):
        return grey, None
    return grey, Image.fromarray((levels != image.info["transparency"]).astype(np.uint8) * 255)
