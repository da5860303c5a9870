"""A still image as a viewer shows it, written out with the scaler that videos go through."""

import math
import threading
from fractions import Fraction
from typing import IO, cast

import numpy as np
from av.video.frame import VideoFrame
from av.video.reformatter import Interpolation, VideoReformatter
from PIL import Image
from PIL.ImageCms import ImageCmsTransform
from PIL.ImageFile import ImageFile

from reelfeed.media import jpeg, mp4
from reelfeed.media.base import Colour, FrameRequest, Media, Pixels, View, Wanted
from reelfeed.media.files import MediaFile, check_frame_size, truncated
from reelfeed.media.geometry import Geometry
from reelfeed.media.graph import plane_array
from reelfeed.media.pillow import geometry_of, open_header, profile_transform, to_srgb
from reelfeed.media.timeline import Timeline

_LAST_BYTES = {"jpeg": b"\xff\xd9", "png": b"IEND\xaeB`\x82", "gif": b"\0;"}

_BICUBIC = Interpolation.BICUBIC | Interpolation.ACCURATE_RND
_UNNOTICED_SHIFT_PIXELS = 0.03  # of the output
_STRIP_PIXELS = 2**17  # So many stay in the CPU's cache from one channel to the next.
_scratch = threading.local()


class Still(Media):
    timeline = Timeline.constant(1, Fraction(0), np.zeros(1, np.int64))

    def __init__(self, file: MediaFile, format_name: str, background: Colour) -> None:
        self.location, self._file = file.location, file
        self._format_name, self._background = format_name, background
        if format_name == "webp":
            file.require_bytes(8 + int.from_bytes(file.read_at(4, 4), "little"))
        elif format_name in ("avif", "heif"):
            mp4.check_boxes(file)
        self._opened: ImageFile | None = None
        # Pillow's look at the header would add a twentieth to the time for a small JPEG.
        self._plain_size = (
            jpeg.plain_size(file.read_at(0, jpeg.HEAD_BYTES)) if format_name == "jpeg" else None
        )
        self._geometry = Geometry(*self._plain_size) if self._plain_size else geometry_of(self._image)
        check_frame_size(self._geometry.width, self._geometry.height)

    @property
    def _image(self) -> ImageFile:
        if self._opened is None:
            self._opened = self._open()
        return self._opened

    @property
    def bytes_read(self) -> int:
        return self._file.bytes_read

    def check_complete(self) -> None:
        if self._format_name in ("webp", "avif", "heif"):  # They state their size, which opening has checked.
            return
        ending = _LAST_BYTES.get(self._format_name)
        # Phones append videos and depth maps to photos, so only decoding can judge any other ending.
        if ending is None or self._file.read_tail(len(ending)) != ending:
            self.decode_all()

    def decode_all(self) -> None:
        self._decode(allowed_reduction=8)

    def close(self) -> None:
        if self._opened is not None:
            self._opened.close()
        self._file.close()

    def _open(self) -> ImageFile:
        return open_header(cast(IO[bytes], self._file), self._format_name)

    def _displayed_size(self) -> tuple[int, int]:
        return self._geometry.displayed_size

    def _read(self, wanted: Wanted) -> None:
        self.write(wanted[0], self._displayed_size())

    def write(self, targets: dict[FrameRequest, list[int]], canvas: tuple[int, int]) -> None:
        """Fills the given rows of each request, whose boxes lie on a picture of size `canvas`."""
        views = [View.of(request, self._geometry, canvas) for request in targets]
        picture, reduction, transform = self._decode(jpeg.largest_reduction(views))
        for view, (request, rows) in zip(views, targets.items(), strict=True):
            _write_view(picture, reduction, view, transform, request.out[rows[0]])
            for row in rows[1:]:
                request.out[row] = request.out[rows[0]]

    def _decode(self, allowed_reduction: int) -> tuple[jpeg.Planes, int, ImageCmsTransform | None]:
        """The picture, how far it is reduced, and what still has to bring it to sRGB."""
        profile = None if self._plain_size else self._image.info.get("icc_profile")
        profile = profile if isinstance(profile, bytes) else None  # A file's tags may hold any type.
        mode = "RGB" if self._plain_size else self._image.mode
        if self._format_name == "jpeg" and (mode == "RGB" or (mode == "L" and not profile)):
            picture = jpeg.decode(
                self._file.read_at(0, self._file.size_bytes), self._geometry[:2], allowed_reduction
            )
            if picture is not None:
                return picture, allowed_reduction, profile_transform(profile, "RGB") if profile else None
        try:
            self._image.load()
        except OSError as error:
            if "truncated" in str(error).lower():
                raise truncated("it ends inside the picture") from error
            raise
        bands = to_srgb(self._image, profile, self._background).split()
        return [np.asarray(band) for band in bands], 1, None


def _write_view(
    picture: jpeg.Planes, reduction: int, view: View, transform: ImageCmsTransform | None, out: Pixels
) -> None:
    """From `picture`, which is the stored one divided by `reduction`, to `out` (3, H, W)."""
    left, top, width, height = (value / reduction for value in view.box)
    columns, inner_x = _enclose(left, width, view.width)
    rows, inner_y = _enclose(top, height, view.height)
    crop = [plane[rows, columns] for plane in picture]

    # FFmpeg is several times faster, but only Pillow can crop between the pixels of a reduced picture.
    size = (crop[0].shape[1] if inner_x else view.width, crop[0].shape[0] if inner_y else view.height)
    planes = _scale_planes(crop, *size)
    if inner_x or inner_y:
        (x0, x1), (y0, y1) = inner_x or (0, view.width), inner_y or (0, view.height)
        planes = [
            np.asarray(
                Image.fromarray(plane).resize(
                    (view.width, view.height), Image.Resampling.BICUBIC, (x0, y0, x1, y1)
                )
            )
            for plane in planes
        ]
    if transform:
        merged = Image.merge("RGB", [Image.fromarray(plane) for plane in planes])
        planes = [np.asarray(band) for band in transform.apply(merged).split()]

    transpose, flip_x, flip_y = view.orientation
    for channel, plane in enumerate(planes):
        out[channel] = (plane.T if transpose else plane)[:: -1 if flip_y else 1, :: -1 if flip_x else 1]


def _enclose(start: float, length: float, out_length: int) -> tuple[slice, tuple[float, float] | None]:
    """Whole pixels for a span, and where the span lies in them, unless they are close enough to it."""
    end = start + length
    shift = max(abs(start - round(start)), abs(end - round(end))) * out_length / length
    if shift <= _UNNOTICED_SHIFT_PIXELS:
        return slice(round(start), round(end)), None
    first = math.floor(start)
    return slice(first, math.ceil(end)), (start - first, end - first)


def _scale_planes(planes: jpeg.Planes, width: int, height: int) -> list[Pixels]:
    """Passes red, green and blue off as YUV, which FFmpeg scales as it is. RGB it would convert twice."""
    frame = VideoFrame(planes[0].shape[1], planes[0].shape[0], "yuv444p")
    targets, num_rows = list(map(plane_array, frame.planes)), max(1, _STRIP_PIXELS // frame.width)
    for top in range(0, frame.height, num_rows):
        for plane, target in zip(planes, targets, strict=True):
            target[top : top + num_rows] = plane[top : top + num_rows]
    if not hasattr(_scratch, "scaler"):
        _scratch.scaler = VideoReformatter()
    scaled = _scratch.scaler.reformat(frame, width, height, interpolation=_BICUBIC, threads=1)
    return [plane_array(plane) for plane in scaled.planes]
