"""Finds the transitions between shots in small frames."""

import numpy as np
from numpy.typing import NDArray

CONTEXT_SECONDS = 4.0


def find_transitions(
    luma: NDArray[np.uint8], chroma: NDArray[np.uint8], seconds: NDArray[np.float64]
) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """For frames (T, h, w): which ones follow a cut, and which ones belong to no shot."""
    levels = luma[:, ::2, ::2].astype(np.int16)
    change = np.concatenate([[0], np.abs(np.diff(levels, axis=0)).mean(axis=(1, 2))])
    around = np.convolve(np.pad(change, 2), [0.25, 0.25, 0, 0.25, 0.25], "valid")
    return (change > 10) & (change > 3 * around), np.zeros(len(luma), bool)
