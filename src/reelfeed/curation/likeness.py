"""How unlike small pictures are, with and without allowance for motion and lighting.

Pictures are int16 (h, w, N). With many side by side in the last axis, each NumPy call runs through long rows.
"""

import itertools

import numpy as np
from numpy.typing import NDArray

Pictures = NDArray[np.int16]
Floats = NDArray[np.float32]
Flags = NDArray[np.bool_]
Places = NDArray[np.intp]

UNLIKE, UNRELATED = 0.33, 0.39  # Above these mismatches, pictures may be, or seem to be, of two shots.
PAN_LIKENESS = 0.6

_BLOCK_PIXELS = 6
_REACH_PIXELS = 4
_BATCH = 128  # So many pictures stay in the CPU's cache through a search.
_DETAIL_UNIT = 64
_NOISE_LEVELS = 0.7
_TRACKED = 0.12  # Below this mismatch, a wider search would change no decision.


class Reel:
    """A run of frames, in the forms that are compared. Its measures take two arrays of places in it."""

    def __init__(
        self, luma: NDArray[np.uint8], chroma: NDArray[np.uint8], seconds: NDArray[np.float64]
    ) -> None:
        """`luma` is (T, h, w), `chroma` is about (T, 2, h / 2, w / 2), and `seconds` is when each appears."""
        self.seconds = seconds
        batches = [
            _prepare(luma[start : start + _BATCH], chroma[start : start + _BATCH])
            for start in range(0, len(seconds), _BATCH)
        ]
        # Frames lie in the first axis here, so that picking some is quick.
        self._levels, self._fine, self._coarse, colours = map(np.concatenate, zip(*batches, strict=True))
        self.colour_shape: tuple[int, ...] = colours.shape[2:]  # a quarter of the size each way
        self.colours: NDArray[np.int16] = colours.reshape(len(seconds), 3, -1)  # luma and chroma
        self._palettes = np.sort(self.colours[..., ::2])
        pixels = self._levels.reshape(len(seconds), -1).astype(np.float32)
        self.brightness: Floats = pixels.mean(axis=1)
        pixels -= self.brightness[:, None]
        self.contrast: Floats = np.sqrt(np.einsum("tp,tp->t", pixels, pixels) / pixels.shape[1])

    def __len__(self) -> int:
        return len(self.seconds)

    def mismatch(self, these: Places, those: Places) -> Floats:
        """The share of the detail that no shift of up to a sixth of the longer side explains."""
        result = _mismatch(self._fine, these, those, 1)
        for details, handicap in ((self._fine, 0.0), (self._coarse, 0.05)):
            lost = np.flatnonzero(result > _TRACKED)
            wider = _mismatch(details, these[lost], those[lost], _REACH_PIXELS) + handicap
            result[lost] = np.minimum(result[lost], wider)
        return result

    def pan_likeness(self, these: Places, those: Places) -> Floats:
        """How well the pictures match, up to 1, if one is shifted as a whole. 0 if no shift helps."""
        height, width = self._fine.shape[1:]
        size = (height + height // 2, width + width // 2)
        ones, others = self._fine[these].astype(np.float32), self._fine[those].astype(np.float32)
        products = np.fft.irfft2(np.fft.rfft2(ones, size) * np.fft.rfft2(others, size).conj(), size)
        down, across = np.ix_(*(np.minimum(np.arange(side), side - np.arange(side)) for side in size))
        overlap = (1 - down / height) * (1 - across / width)
        energy = np.sqrt((ones**2).sum(axis=(1, 2)) * (others**2).sum(axis=(1, 2)))
        likeness = products / np.maximum(overlap, 0.5) / (energy[:, None, None] + 1)
        best = likeness.max(axis=(1, 2))
        return np.asarray(best * (best > likeness[:, 0, 0] + 0.15), np.float32)

    def is_pan(self, places: Places) -> bool:
        """Whether the picture moves as a whole through a run of frames, or in its largest steps."""
        quarters = places[np.rint(np.linspace(0, len(places) - 1, 5)).astype(np.intp)]
        steps = np.argsort(self.difference(places[:-1], places[1:]))[-5:]
        pairs = (quarters[:-1], quarters[1:]), (places[steps], places[steps + 1])
        return any(np.median(self.pan_likeness(*pair)) >= PAN_LIKENESS for pair in pairs)

    def difference(self, these: Places, those: Places) -> Floats:
        """The mean change of a pixel in levels, summed over luma and chroma."""
        return _distance(self.colours, these, those)

    def tint_change(self, these: Places, those: Places) -> Floats:
        """The part of `difference` that is in the chroma."""
        return _distance(self.colours[:, 1:], these, those)

    def palette_change(self, these: Places, those: Places) -> Floats:
        """The part of `difference` that no rearranging of pixels would remove."""
        return _distance(self._palettes, these, those)

    def edges(self, places: Places) -> Floats:
        """(h, w, N): each pixel's level above its surroundings."""
        levels = _side_by_side(self._levels[places]) * 4
        return np.asarray((levels - _blur(levels)) / 4, np.float32)


def _prepare(luma: NDArray[np.uint8], chroma: NDArray[np.uint8]) -> list[NDArray[np.int16]]:
    fine = _halve(_side_by_side(luma).astype(np.int16))
    coarse = _halve(fine)
    planes = [
        coarse >> 4,
        *(_halve(_side_by_side(chroma[:, plane]).astype(np.int16)) >> 2 for plane in (0, 1)),
    ]
    # Cropping may have left luma and chroma a pixel apart in size.
    height, width = (min(plane.shape[axis] for plane in planes) for axis in (0, 1))
    colours = np.stack([plane[:height, :width] for plane in planes])
    forms = (fine >> 2, _detail(fine), _detail(coarse >> 2), colours)
    return [np.ascontiguousarray(np.moveaxis(form, -1, 0)) for form in forms]


def _side_by_side(frames: NDArray[np.integer]) -> Pictures:
    return np.ascontiguousarray(frames.transpose(1, 2, 0))


def _halve(pictures: Pictures) -> Pictures:
    """Sums, so that dark pictures lose nothing to rounding. A side of one pixel is repeated."""
    for axis in (0, 1):
        if pictures.shape[axis] == 1:
            pictures = pictures.repeat(2, axis)
    rows = pictures[:-1:2] + pictures[1::2]
    return rows[:, :-1:2] + rows[:, 1::2]


def _distance(values: NDArray[np.int16], these: Places, those: Places) -> Floats:
    changes = values[these]
    changes -= values[those]
    return np.asarray(
        np.abs(changes, out=changes).sum(axis=(1, 2), dtype=np.int32) / values.shape[2], np.float32
    )


def _blur(pictures: Pictures) -> Pictures:
    """A tent of 7 pixels, for levels up to 1,020. As a matrix product, it would wake BLAS's threads."""
    for axis in (0, 1):
        lines = pictures.take(np.arange(-3, pictures.shape[axis] + 3), axis, mode="clip").swapaxes(0, axis)
        for step in (1, 1, 2, 2):
            lines = lines[step:] + lines[:-step]
        lines += 8
        lines >>= 4
        pictures = lines.swapaxes(0, axis)
    return pictures


def _detail(pictures: Pictures) -> Pictures:
    """Each pixel against its surroundings, in units of their contrast. Light changes this little."""
    edges = pictures - _blur(pictures)
    contrast = _blur(np.abs(edges)).astype(np.float32)
    contrast += 0.5 * contrast.mean(axis=(0, 1)) + 4 * _NOISE_LEVELS
    contrast /= _DETAIL_UNIT
    return np.asarray(np.divide(edges, contrast, out=contrast), np.int16)


def _mismatch(details: NDArray[np.int16], these: Places, those: Places, reach: int) -> Floats:
    """Gives each block of a picture the most like one within reach in the other."""
    result, (height, width) = np.empty(len(these), np.float32), details.shape[1:]
    tall, wide = min(height, _BLOCK_PIXELS), min(width, _BLOCK_PIXELS)
    top, left = height % tall // 2, width % wide // 2
    rows, columns = height // tall * tall, width // wide * wide

    def block_sums(levels: Pictures) -> Pictures:
        strips = np.add.reduce(levels.reshape(rows // tall, tall, columns // wide, wide, -1), 1, np.int16)
        return np.asarray(np.add.reduce(strips, 2, np.int16))

    for start in range(0, len(these), _BATCH):
        batch = slice(start, start + _BATCH)
        ones = _side_by_side(details[these[batch], top : top + rows, left : left + columns])
        down, across = np.arange(-reach, rows + reach) + top, np.arange(-reach, columns + reach) + left
        others = _side_by_side(details[those[batch]]).take(down, 0, mode="clip").take(across, 1, mode="clip")
        energy = block_sums(np.abs(ones)) + block_sums(np.abs(others[reach:-reach, reach:-reach]))
        best, work = np.full_like(energy, np.iinfo(np.int16).max), np.empty_like(ones)
        for y, x in itertools.product(range(2 * reach + 1), repeat=2):
            np.subtract(ones, others[y : y + rows, x : x + columns], out=work)
            np.minimum(best, block_sums(np.abs(work, out=work)), out=best)
        result[batch] = best.mean(axis=(0, 1)) / (energy.mean(axis=(0, 1)) + 4 * tall * wide)
    return result
