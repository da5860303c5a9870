"""Each clip's crop and flip, drawn from the visit's seed. The decoder applies them."""

import numpy as np
from numpy.typing import NDArray

from reelfeed.loading.pixels.settings import PixelSettings
from reelfeed.scheduling import count_seeds, uniform

_ATTEMPTS = 10


def draw_flips(clip_seeds: NDArray[np.int64], settings: PixelSettings) -> NDArray[np.bool_]:
    return uniform(clip_seeds, "flip") < settings.flip


def draw_boxes(
    clip_seeds: NDArray[np.int64], sources: NDArray[np.int64], aspect: float, settings: PixelSettings
) -> NDArray[np.int64] | None:
    """(B, K, 4) of left, top, width and height, for seeds (B, K) and sources (B, 2) of height and width.

    The area is uniform and the aspect log-uniform. None stands for the plain centre crop.
    """
    if settings.crop_scale is None:
        return None
    attempts = count_seeds(clip_seeds[..., None], np.arange(_ATTEMPTS))  # (B, K, attempts)
    limits = sources[:, None, None, ::-1]  # width, height
    areas = np.interp(uniform(attempts, "crop area"), (0, 1), settings.crop_scale) * limits.prod(-1)
    ratios = aspect * np.exp(np.interp(uniform(attempts, "crop ratio"), (0, 1), np.log(settings.crop_ratio)))
    sizes = np.sqrt(np.stack([areas * ratios, areas / ratios], axis=-1))
    excess = (sizes / limits).max(-1, keepdims=True)
    # The first attempt that fits counts. If none does, the first is scaled down until it does.
    chosen = (excess <= 1).argmax(axis=2)[..., None]
    sizes = np.take_along_axis(sizes / np.maximum(1, excess), chosen, axis=2)[:, :, 0]
    sizes = np.maximum(1, np.rint(sizes)).astype(np.int64)
    places = np.stack([uniform(clip_seeds, "crop left"), uniform(clip_seeds, "crop top")], axis=-1)
    return np.concatenate([(places * (limits[:, :, 0] - sizes + 1)).astype(np.int64), sizes], axis=-1)
