"""The size at which each file is trained."""

import math
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from reelfeed.errors import SettingsError
from reelfeed.planning.settings import MAX_BUCKET_SIDE, PlanSettings

Ints = NDArray[np.int64]

# Width over height. Each has its portrait twin.
_WIDE_RATIOS = (5 / 4, 4 / 3, 3 / 2, 16 / 9, 2, 21 / 9, 3, 4)
_NEMO_RATIOS = "1/2 9/16 2/3 3/4 4/5 1 5/4 4/3 3/2 16/10 5/3 16/9 2 21/9"


def choose_sizes(sources: Ints, settings: PlanSettings) -> tuple[Ints, Ints]:
    """For sources (N, 2) of height and width: which source each sample shows (M,), and its size (M, 2).

    A source that is too small for any size, or too long to be kept whole, is in no sample.
    """
    if settings.height:
        size = np.array([settings.height, settings.width])
        rows = np.flatnonzero((sources >= size).all(1) | settings.upscale)
        return rows, np.tile(size, (len(rows), 1))

    if settings.short_side is not None:
        zoom = settings.short_side / sources.min(1, keepdims=True) if settings.short_side else 1
        sizes = np.rint(sources * (zoom if settings.upscale else np.minimum(zoom, 1))).astype(np.int64)
        rows = np.flatnonzero((sizes <= MAX_BUCKET_SIDE).all(1))
        return rows, sizes[rows]

    multiple = settings.pixel_multiple or 1
    all_rows, all_sizes = [], []
    previous = np.zeros_like(sources)
    has_pixels_to_spare = np.ones(len(sources), bool)
    for area in sorted(
        {settings.max_pixels} if settings.max_pixels else {side**2 for side in settings.resolution}
    ):
        buckets = _nearest_buckets(sources, area, multiple, settings.buckets)
        fits = np.asarray((sources >= buckets).all(1) | settings.upscale)
        sizes = np.where(fits[:, None], buckets, _shrunk(buckets, sources, multiple))
        # Larger budgets that a source cannot fill would only repeat it.
        rows = np.flatnonzero(has_pixels_to_spare & (sizes > previous).any(1) & (sizes > 0).all(1))
        all_rows.append(rows)
        all_sizes.append(sizes[rows])
        previous, has_pixels_to_spare = sizes, fits
    return np.concatenate(all_rows), np.concatenate(all_sizes)


def why_too_small(height: int, width: int, settings: PlanSettings) -> str:
    if settings.short_side is not None:
        return (
            f"At {width}x{height}, its whole frames would have a side of over {MAX_BUCKET_SIDE:,} pixels. "
            "Give a small `short_side`."
        )
    side = settings.pixel_multiple
    wanted = (
        f"{settings.width}x{settings.height}" if settings.height else f"the smallest bucket, {side}x{side}"
    )
    return f"At {width}x{height} it is smaller than {wanted}. Use `upscale` to enlarge it."


def aspect_table(area: int, multiple: int) -> Ints:
    """(K, 2) of height and width: the square, and landscape and portrait pairs, within the area."""
    wide = [_fit(area, ratio, multiple) for ratio in _WIDE_RATIOS]
    square = math.isqrt(area) // multiple * multiple
    return _sorted_table([(square, square), *wide, *(size[::-1] for size in wide)])


def nemo_table(area: int, multiple: int) -> Ints:
    """NeMo Automodel's buckets, in the order of its bucket ids."""
    sizes = []
    for ratio in (float(Fraction(text)) for text in _NEMO_RATIOS.split()):
        height = multiple * round(int(math.sqrt(area / ratio)) / multiple)
        sizes.append(_within(area, height, multiple * round(int(height * ratio) / multiple), multiple))
    return _sorted_table(sizes)


def _nearest_buckets(sources: Ints, area: int, multiple: int, policy: str) -> Ints:
    if area < multiple**2:
        raise SettingsError(
            f"A `resolution` of {math.isqrt(area)} is below the smallest bucket. Use at least {multiple}."
        )
    # NeMo Automodel compares plain ratios. Logarithms treat portrait and landscape alike.
    if policy == "nemo":
        table = nemo_table(area, multiple)
        shapes, wanted = table[:, 1] / table[:, 0], sources[:, 1] / sources[:, 0]
    else:
        table = aspect_table(area, multiple)
        shapes, wanted = np.diff(np.log(table))[:, 0], np.diff(np.log(sources))[:, 0]
    distinct, places = np.unique(wanted, return_inverse=True)
    nearest: Ints = table[np.abs(distinct[:, None] - shapes).argmin(1)[places]]
    return nearest


def _shrunk(buckets: Ints, sources: Ints, multiple: int) -> Ints:
    """Each bucket scaled down until it lies within its source."""
    scale = (sources / buckets).min(1, keepdims=True)
    steps = np.maximum(1, np.rint(buckets * scale / multiple).astype(np.int64))
    sizes: Ints = np.minimum(steps, sources // multiple) * multiple
    return sizes


def _fit(area: int, ratio: float, multiple: int) -> tuple[int, int]:
    height, width = (multiple * round(math.sqrt(side) / multiple) for side in (area / ratio, area * ratio))
    return _within(area, height, width, multiple)


def _within(area: int, height: int, width: int, multiple: int) -> tuple[int, int]:
    while height * width > area:
        height, width = (height - multiple, width) if height > width else (height, width - multiple)
    return height, width


def _sorted_table(sizes: list[tuple[int, int]]) -> Ints:
    distinct = dict.fromkeys(size for size in sizes if min(size) > 0)
    return np.array(sorted(distinct, key=lambda size: size[1] / size[0]), np.int64)
