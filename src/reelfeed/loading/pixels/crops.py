"""Which part of a file's picture each view of a clip shows."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from reelfeed.loading.pixels.settings import PixelSettings
from reelfeed.media.geometry import PixelBox, cover_box
from reelfeed.scheduling import count_seeds, uniform

_CROP_ATTEMPTS = 10


def spread_boxes(source: tuple[int, int], size: tuple[int, int], count: int) -> list[PixelBox]:
    """The largest boxes of a sample's aspect, from one edge of the source to the other. One is centred.

    `source` and `size` are widths and heights.
    """
    centred = cover_box(*source, *size)
    if count == 1:
        return [centred]
    width, height = centred[2:]
    return [
        (
            number * (source[0] - width) // (count - 1),
            number * (source[1] - height) // (count - 1),
            width,
            height,
        )
        for number in range(count)
    ]


def draw_boxes(
    clip_seeds: NDArray[np.int64], sources: NDArray[np.int64], aspects: ArrayLike, settings: PixelSettings
) -> NDArray[np.int64]:
    """(B, K, 4) of left, top, width and height, for seeds (B, K) and sources (B, 2) of height and width.

    The area is uniform. The aspect is log-uniform around `aspects` (B,), the samples' widths over heights.
    """
    assert settings.crop_scale is not None
    attempts = count_seeds(clip_seeds[..., None], np.arange(_CROP_ATTEMPTS))  # (B, K, attempts)
    limits = sources[:, None, None, ::-1]  # width, height
    areas = np.interp(uniform(attempts, "crop area"), (0, 1), settings.crop_scale) * limits.prod(-1)
    stretches = np.exp(np.interp(uniform(attempts, "crop ratio"), (0, 1), np.log(settings.crop_ratio)))
    ratios = np.reshape(aspects, (-1, 1, 1)) * stretches
    sizes = np.sqrt(np.stack([areas * ratios, areas / ratios], axis=-1))
    excess = (sizes / limits).max(-1, keepdims=True)
    # The first attempt that fits counts. If none does, the first is scaled down until it does.
    chosen = (excess <= 1).argmax(axis=2)[..., None]
    sizes = np.take_along_axis(sizes / np.maximum(1, excess), chosen, axis=2)[:, :, 0]
    sizes = np.maximum(1, np.rint(sizes)).astype(np.int64)
    places = np.stack([uniform(clip_seeds, "crop left"), uniform(clip_seeds, "crop top")], axis=-1)
    return np.concatenate([(places * (limits[:, :, 0] - sizes + 1)).astype(np.int64), sizes], axis=-1)
