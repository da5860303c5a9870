"""From a box in the displayed picture to the stored pixels that fill it."""

from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

Box = tuple[float, float, float, float]  # left, top, width, height
PixelBox = tuple[int, int, int, int]


class Orientation(NamedTuple):
    """What turns the stored picture into the displayed one, in this order."""

    transpose: bool = False
    flip_x: bool = False
    flip_y: bool = False

    def mirrored(self, flip: bool) -> "Orientation":
        return self._replace(flip_x=not self.flip_x) if flip else self


EXIF_ORIENTATIONS = {
    2: Orientation(flip_x=True),
    3: Orientation(flip_x=True, flip_y=True),
    4: Orientation(flip_y=True),
    5: Orientation(transpose=True),
    6: Orientation(transpose=True, flip_x=True),
    7: Orientation(transpose=True, flip_x=True, flip_y=True),
    8: Orientation(transpose=True, flip_y=True),
}


class Geometry(NamedTuple):
    """A stored picture, and how it is displayed."""

    width: int
    height: int
    orientation: Orientation = Orientation()
    pixel_aspect: Fraction | int = 1

    @property
    def displayed_size(self) -> tuple[int, int]:
        width = max(1, round(self.width * self.pixel_aspect))
        return (self.height, width) if self.orientation.transpose else (width, self.height)

    def stored_box(self, box: Box, canvas: tuple[int, int]) -> PixelBox:
        """The stored pixels behind `box`, which lies on a canvas that this picture covers, centred.

        The canvas is the displayed size of the file's first frame. Later frames may have another size.
        """
        full_width, full_height = self.displayed_size
        seen_left, seen_top, seen_width, seen_height = cover_box(full_width, full_height, *canvas)
        zoom_x, zoom_y = seen_width / canvas[0], seen_height / canvas[1]
        left, width = (seen_left + box[0] * zoom_x) / full_width, box[2] * zoom_x / full_width
        top, height = (seen_top + box[1] * zoom_y) / full_height, box[3] * zoom_y / full_height
        if self.orientation.flip_x:
            left = 1 - left - width
        if self.orientation.flip_y:
            top = 1 - top - height
        if self.orientation.transpose:
            left, top, width, height = top, left, height, width
        x, num_columns = _span(left, width, self.width)
        y, num_rows = _span(top, height, self.height)
        return x, y, num_columns, num_rows


def cover_box(width: int, height: int, out_width: int, out_height: int) -> PixelBox:
    """The largest central box of a picture that has the output's aspect: left, top, width, height."""
    kept_width = min(width, max(1, round(height * out_width / out_height)))
    kept_height = min(height, max(1, round(width * out_height / out_width)))
    return (width - kept_width) // 2, (height - kept_height) // 2, kept_width, kept_height


def cover_within(picture: Sequence[int], out_width: int, out_height: int) -> PixelBox:
    """`cover_box` of the part of a frame that lies in the box `picture`."""
    left, top, width, height = cover_box(picture[2], picture[3], out_width, out_height)
    return int(picture[0] + left), int(picture[1] + top), int(width), int(height)


def _span(start_share: float, length_share: float, num_pixels: int) -> tuple[int, int]:
    length = min(num_pixels, max(1, round(length_share * num_pixels)))
    return min(max(0, round(start_share * num_pixels)), num_pixels - length), length
