"""Writing a still picture into the caller's pixels."""

import numpy as np
from PIL import Image

from reelfeed.media.base import Pixels, View


def write_view(picture: Pixels, view: View, out: Pixels) -> None:
    """From `picture` (h, w, 3) to `out` (3, H, W)."""
    left, top, width, height = view.box
    image = Image.fromarray(picture[top : top + height, left : left + width])
    planes = np.asarray(image.resize((view.width, view.height), Image.Resampling.BICUBIC)).transpose(2, 0, 1)
    transpose, flip_x, flip_y = view.orientation
    planes = planes.swapaxes(1, 2) if transpose else planes
    out[:] = planes[:, :: -1 if flip_y else 1, :: -1 if flip_x else 1]
