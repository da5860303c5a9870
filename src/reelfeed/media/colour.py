"""What a video frame's numbers mean, and the table that maps HDR and wide gamuts to BT.709."""

import functools
from typing import NamedTuple

import numpy as np
from av.video.frame import VideoFrame
from numpy.typing import NDArray

from reelfeed.media.base import Pixels

Floats = NDArray[np.float64]

# Code points of ITU-T H.273.
UNSPECIFIED = 2
MATRIX_RGB, MATRIX_BT709, MATRIX_BT601, MATRIX_BT2020 = 0, 1, 6, 9
RANGE_LIMITED, RANGE_FULL = 1, 2
_MATRICES = {1: 1, 4: 4, 5: 5, 6: 6, 7: 7, 9: 9, 10: 9}
_TRANSFER_PQ, _TRANSFER_HLG = 16, 18
_PRIMARIES_BT709, _PRIMARIES_BT2020 = 1, 9

_D65 = (0.3127, 0.3290)
_BT709 = ((0.640, 0.330), (0.300, 0.600), (0.150, 0.060))
_P3 = ((0.680, 0.320), (0.265, 0.690), (0.150, 0.060))
_WIDE_PRIMARIES = {9: ((0.708, 0.292), (0.170, 0.797), (0.131, 0.046)), 11: _P3, 12: _P3}

_WHITE_NITS, _PEAK_NITS = 203, 1000  # BT.2408
_DISPLAY_GAMMA = 2.4  # BT.1886
_TABLE_LEVEL = 8  # A Hald table of level n has n * n steps for each primary.
# The table holds asinh(light / toe). That is straight through 0, where the edge of the gamut and the
# display's gamma both have kinks that interpolation would round off. `mapped_planes` applies those two.
_TOE, _STEPS_PER_UNIT, _BLACK = 0.1, 10_000, 2**15
_PQ_M1, _PQ_M2, _PQ_C1, _PQ_C2, _PQ_C3 = 2610 / 16384, 2523 / 32, 3424 / 4096, 2413 / 128, 2392 / 128
_HLG_A, _HLG_B, _HLG_C = 0.17883277, 0.28466892, 0.55991073


class ColourTags(NamedTuple):
    matrix: int
    range: int
    transfer: int  # UNSPECIFIED for any SDR curve
    primaries: int

    @staticmethod
    def given(frame: VideoFrame) -> tuple[int, int, int, int]:
        return frame.colorspace, frame.color_range, frame.color_trc, frame.color_primaries

    @classmethod
    def of(cls, frame: VideoFrame) -> "ColourTags":
        """The frame's tags, with the gaps filled as players fill them."""
        is_hdr = frame.color_trc in (_TRANSFER_PQ, _TRANSFER_HLG)
        if frame.format.is_rgb or frame.format.has_palette:
            matrix, levels = MATRIX_RGB, RANGE_FULL
        else:
            is_hd = frame.width >= 1280 or frame.height > 576
            guess = MATRIX_BT2020 if is_hdr else MATRIX_BT709 if is_hd else MATRIX_BT601
            matrix = _MATRICES.get(frame.colorspace, guess)
            levels = frame.color_range or (
                RANGE_FULL if frame.format.name[:4] in ("yuvj", "gray") else RANGE_LIMITED
            )
        primaries = frame.color_primaries
        if primaries == UNSPECIFIED and matrix == MATRIX_BT2020:
            primaries = _PRIMARIES_BT2020
        return cls(
            matrix,
            levels,
            frame.color_trc if is_hdr else UNSPECIFIED,
            primaries if primaries in _WIDE_PRIMARIES else _PRIMARIES_BT709,
        )

    @property
    def needs_table(self) -> bool:
        return self.transfer != UNSPECIFIED or self.primaries != _PRIMARIES_BT709

    def table(self) -> VideoFrame:
        """The mapping to SDR BT.709 light, as the picture that the `haldclut` filter takes."""
        frame = VideoFrame.from_numpy_buffer(_hald_table(self.transfer, self.primaries), "rgb48le")
        frame.pts, frame.colorspace, frame.color_range = 0, MATRIX_RGB, RANGE_FULL
        return frame


def mapped_planes(frame: VideoFrame) -> list[Pixels]:
    """Red, green and blue for display, from a frame that has been through `ColourTags.table`."""
    levels = np.asarray(frame.to_ndarray(), np.uint16)
    return [_display_levels().take(levels[..., channel]) for channel in range(3)]


@functools.cache
def _display_levels() -> Pixels:
    light = _TOE * np.sinh((np.arange(2**16) - _BLACK) / _STEPS_PER_UNIT)
    levels: Pixels = np.rint(255 * np.clip(light, 0, 1) ** (1 / _DISPLAY_GAMMA)).astype(np.uint8)
    return levels


@functools.cache
def _hald_table(transfer: int, primaries: int) -> NDArray[np.uint16]:
    steps = np.linspace(0, 1, _TABLE_LEVEL**2)
    blue, green, red = np.meshgrid(steps, steps, steps, indexing="ij")
    signal = np.stack([red, green, blue], axis=-1).reshape(_TABLE_LEVEL**3, _TABLE_LEVEL**3, 3)
    if transfer == UNSPECIFIED:
        light = signal**_DISPLAY_GAMMA
    else:
        light = _pq_to_nits(signal) if transfer == _TRANSFER_PQ else _hlg_to_nits(signal)
    to_bt709 = np.linalg.solve(_to_xyz(_BT709), _to_xyz(_WIDE_PRIMARIES.get(primaries, _BT709)))
    light = light @ to_bt709.T
    if transfer != UNSPECIFIED:
        brightest = np.maximum(
            light.max(axis=-1, keepdims=True), 1e-6
        )  # One gain for all three keeps the hue.
        light *= _roll_off(brightest) / brightest / _WHITE_NITS
    stored = _BLACK + _STEPS_PER_UNIT * np.arcsinh(np.clip(light, -1, 1.25) / _TOE)
    table: NDArray[np.uint16] = np.rint(stored).astype("<u2")
    return table


def _roll_off(nits: Floats) -> Floats:
    """BT.2390's curve: shadows and mid-tones stay, and the range up to the peak bends to end at white."""
    peak, white = _nits_to_pq(np.array([_PEAK_NITS, _WHITE_NITS], float))
    level, top = np.minimum(_nits_to_pq(nits) / peak, 1), white / peak
    knee = 1.5 * top - 0.5
    t = (level - knee) / (1 - knee)
    bent = (2 * t**3 - 3 * t**2 + 1) * knee + (t**3 - 2 * t**2 + t) * (1 - knee) + (3 * t**2 - 2 * t**3) * top
    return _pq_to_nits(np.where(level < knee, level, bent) * peak)


def _pq_to_nits(signal: Floats) -> Floats:
    power = signal ** (1 / _PQ_M2)
    nits: Floats = 10_000 * (np.maximum(power - _PQ_C1, 0) / (_PQ_C2 - _PQ_C3 * power)) ** (1 / _PQ_M1)
    return nits


def _nits_to_pq(nits: Floats) -> Floats:
    power = (nits / 10_000) ** _PQ_M1
    return ((_PQ_C1 + _PQ_C2 * power) / (1 + _PQ_C3 * power)) ** _PQ_M2


def _hlg_to_nits(signal: Floats) -> Floats:
    scene = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - _HLG_C) / _HLG_A) + _HLG_B) / 12)
    luminance = scene @ _to_xyz(_WIDE_PRIMARIES[_PRIMARIES_BT2020])[1]
    nits: Floats = _PEAK_NITS * luminance[..., None] ** 0.2 * scene
    return nits


def _to_xyz(primaries: tuple[tuple[float, float], ...]) -> Floats:
    columns = np.array([(x / y, 1, (1 - x - y) / y) for x, y in (*primaries, _D65)]).T
    matrix: Floats = columns[:, :3] * np.linalg.solve(columns[:, :3], columns[:, 3])
    return matrix
