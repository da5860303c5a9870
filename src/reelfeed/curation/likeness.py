"""How unlike small pictures are, once motion and lighting are allowed for.

Pictures are int16 (h, w, N). With many side by side in the last axis, each NumPy call runs through long rows.
"""

import itertools

import numpy as np
from numpy.typing import NDArray

Pictures = NDArray[np.int16]
Floats = NDArray[np.float32]
Flags = NDArray[np.bool_]
Places = NDArray[np.intp]

_BLOCK_PIXELS = 6
_BATCH = 128  # So many pictures stay in the CPU's cache through a search.
_DETAIL_LEVELS = 64
_NOISE_LEVELS = 0.7
_REACH = 4


def halve(pictures: Pictures) -> Pictures:
    """Sums, so that dark pictures lose nothing to rounding. A side of one pixel is repeated."""
    for axis in (0, 1):
        if pictures.shape[axis] == 1:
            pictures = pictures.repeat(2, axis)
    rows = pictures[:-1:2] + pictures[1::2]
    return rows[:, :-1:2] + rows[:, 1::2]


def _blur(pictures: Floats) -> Floats:
    height, width, count = pictures.shape
    rows = (_smoother(height) @ pictures.reshape(height, -1)).reshape(height, width, count)
    return _smoother(width) @ rows


def _smoother(length: int) -> Floats:
    places = np.arange(length, dtype=np.float32)
    weights = np.maximum(0, 4 - np.abs(places - places[:, None]))
    return weights / weights.sum(axis=1, keepdims=True)


def detail(pictures: Pictures, noise: float) -> Pictures:
    """Each pixel against its surroundings, in units of their contrast. Light changes this little."""
    levels = pictures.astype(np.float32)
    levels -= _blur(levels)
    contrast = _blur(np.abs(levels))
    contrast += 0.5 * contrast.mean(axis=(0, 1)) + noise
    levels *= _DETAIL_LEVELS
    levels /= contrast
    return levels.astype(np.int16)


def block_sums(pictures: Pictures) -> Pictures:
    rows, columns = (max(1, side // _BLOCK_PIXELS) for side in pictures.shape[:2])
    tall, wide = (min(side, _BLOCK_PIXELS) for side in pictures.shape[:2])
    top, left = (pictures.shape[0] - rows * tall) // 2, (pictures.shape[1] - columns * wide) // 2
    pictures = pictures[top : top + rows * tall, left : left + columns * wide]
    strips = pictures.reshape(rows, tall, columns, wide, pictures.shape[2]).sum(axis=1, dtype=np.int16)
    return strips.sum(axis=2, dtype=np.int16)


def search(pictures: Pictures, others: Pictures, reach: int) -> Pictures:
    """(block rows, block columns, N): each block's summed difference from the most like one within reach."""
    height, width, count = pictures.shape
    results = []
    for start in range(0, max(count, 1), _BATCH):
        batch = np.ascontiguousarray(pictures[..., start : start + _BATCH])
        padded = np.pad(others[..., start : start + _BATCH], [(reach, reach)] * 2 + [(0, 0)], "edge")
        padded = np.ascontiguousarray(padded)
        best, work = None, np.empty_like(batch)
        for top, left in itertools.product(range(2 * reach + 1), repeat=2):
            np.subtract(batch, padded[top : top + height, left : left + width], out=work)
            sums = block_sums(np.abs(work, out=work))
            best = sums if best is None else np.minimum(best, sums, out=best)
        results.append(best)
    return np.concatenate(results, axis=-1)


def mismatch(details: Pictures, others: Pictures, reach: int) -> Floats:
    """(N,): the share of the detail that no motion explains. Unrelated pictures give about 0.5."""
    unexplained = search(details, others, reach).mean(axis=(0, 1))
    energy = (block_sums(np.abs(details)) + block_sums(np.abs(others))).mean(axis=(0, 1))
    return (unexplained / (energy + 4 * _BLOCK_PIXELS**2)).astype(np.float32)


class Reel:
    """A run of frames, in the forms that are compared. Methods take two arrays of places in it."""

    def __init__(
        self, luma: NDArray[np.uint8], chroma: NDArray[np.uint8], seconds: NDArray[np.float64]
    ) -> None:
        """`luma` is (T, h, w), and `chroma` (T, 2, h / 2, w / 2)."""
        self.seconds = seconds
        fine = halve(_side_by_side(luma))
        coarse = halve(fine)
        self.fine, self.coarse = (fine + 2) >> 2, (coarse + 8) >> 4
        self.details = _in_batches(fine, 4 * _NOISE_LEVELS)
        self.coarse_details = _in_batches(coarse, 16 * _NOISE_LEVELS)
        tints = [halve(_side_by_side(chroma[:, plane])) >> 2 for plane in range(2)]
        # (T, values): chroma spans about half as many levels as luma.
        self.colours = np.concatenate(
            [each.reshape(-1, len(seconds)) for each in (self.coarse, *tints)]
        ).T.copy()
        levels = self.fine.reshape(-1, len(seconds)).astype(np.float32)
        self.brightness: Floats = levels.mean(axis=0)
        self.contrast: Floats = levels.std(axis=0)
        self._num_coarse_pixels = self.coarse[..., 0].size

    def __len__(self) -> int:
        return len(self.seconds)

    def mismatch(self, firsts: Places, seconds: Places) -> Floats:
        """Finds shifts of up to a sixth of the picture's longer side."""
        if not len(firsts):
            return np.zeros(0, np.float32)
        return np.minimum(
            mismatch(self.details.take(firsts, -1), self.details.take(seconds, -1), _REACH),
            mismatch(self.coarse_details.take(firsts, -1), self.coarse_details.take(seconds, -1), _REACH)
            + 0.05,
        )

    def difference(self, firsts: Places, seconds: Places) -> Floats:
        """The mean change of a pixel in levels, summed over luma and chroma, with no allowance for motion."""
        changes = np.abs(self.colours[firsts] - self.colours[seconds]).sum(axis=-1, dtype=np.int32)
        return (changes / self._num_coarse_pixels).astype(np.float32)

    def tint_change(self, firsts: Places, seconds: Places) -> Floats:
        """The part of `difference` that is in the chroma."""
        changes = (self.colours[firsts] - self.colours[seconds])[:, self._num_coarse_pixels :]
        return (np.abs(changes).sum(axis=-1, dtype=np.int32) / self._num_coarse_pixels).astype(np.float32)


def _side_by_side(frames: NDArray[np.uint8]) -> Pictures:
    return np.ascontiguousarray(frames.transpose(1, 2, 0)).astype(np.int16)


def _in_batches(pictures: Pictures, noise: float) -> Pictures:
    starts = range(0, pictures.shape[-1], _BATCH)
    return np.concatenate([detail(pictures[..., start : start + _BATCH], noise) for start in starts], axis=-1)
