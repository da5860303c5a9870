"""What the trainer must know of a dataset's sound before it reads a batch."""

import numpy as np

from reelfeed.cache import Cache
from reelfeed.encoding.audio import frame_rates
from reelfeed.planning import BaseDataset, Plan
from reelfeed.tables import in_pieces

__all__ = ["frame_rates", "trains_sound"]


def trains_sound(dataset: BaseDataset) -> bool:
    """Whether any sample that is not held out has sound, in the data of a model with sound."""
    if isinstance(dataset, Cache):
        return bool((np.asarray(dataset.arrays["is_audible"]) & ~np.asarray(dataset.held_out)).any())
    if isinstance(dataset, Plan):
        trained = in_pieces(np.flatnonzero(~np.asarray(dataset.held_out)))
        return any(dataset.sounds(some).is_audible.any() for some in trained)
    return True  # Synthetic latents have it.
