"""Tells a subject in another colour, such as a red and a blue shirt, from a copy that was graded.

Grading casts one tint over a picture, and makes its colours stronger or weaker. It turns no hue far.
"""

import numpy as np
from numpy.typing import NDArray

TINT_SIDE = 8
NEUTRAL_LEVEL = 128

Tints = NDArray[np.uint8]  # (P, 2, 8, 8): the blue and the red chroma of P pictures

_MOST_CAST_LEVELS = 20
_VIVID_LEVELS = 10
_MOST_TURN_RADIANS = np.radians(40)
_PALE_SHARE = 0.25
_LEAST_CHANGED_CELLS = 2

_IS_RIM = np.abs(np.arange(TINT_SIDE) - (TINT_SIDE - 1) / 2) > 1
_IS_CORNER = np.outer(_IS_RIM, _IS_RIM).ravel()  # where a logo may be
_CORNERS = [0, TINT_SIDE - 1, -TINT_SIDE, -1]


def differ_in_colour(first: Tints, second: Tints, is_plain: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Pair by pair. On a plain ground without colour, a grey subject and a coloured one differ too."""
    a, b = _as_complex(first), _as_complex(second)  # (P, cells)
    grounds = np.median(np.maximum(np.abs(a), np.abs(b))[:, _CORNERS], axis=1)
    is_cut_out = (is_plain & (grounds < _VIVID_LEVELS / 2))[:, None]
    cast = np.median((b - a).real, axis=1, keepdims=True) + 1j * np.median(
        (b - a).imag, axis=1, keepdims=True
    )
    cast *= ~is_cut_out / np.maximum(1, np.abs(cast) / _MOST_CAST_LEVELS)  # It would tint the ground too.

    is_changed = np.broadcast_to(~_IS_CORNER, a.shape)
    for ours, theirs in ((a, b), (a + cast, b), (a, b - cast)):
        weaker, stronger = np.sort(np.abs([ours, theirs]), axis=0)
        is_turned = (weaker > _VIVID_LEVELS) & (np.abs(np.angle(ours * theirs.conj())) > _MOST_TURN_RADIANS)
        is_paled = (stronger > 2 * _VIVID_LEVELS) & (weaker < _PALE_SHARE * stronger)
        is_changed = is_changed & (is_turned | (is_paled & is_cut_out))
    return np.asarray(is_changed.sum(axis=1) >= _LEAST_CHANGED_CELLS)


def _as_complex(tints: Tints) -> NDArray[np.complex64]:
    """The angle of each is its hue."""
    levels = tints.reshape(-1, 2, TINT_SIDE**2).astype(np.float32) - NEUTRAL_LEVEL
    return np.asarray(levels[:, 0] + 1j * levels[:, 1], np.complex64)
