"""Masked text in the trainer's batches: known to the host, and of few lengths where cuDNN attends to it."""

from typing import Any

import numpy as np
import torch.nn.functional as F

from reelfeed.families import Batch, ModelSpec
from reelfeed.families.runtime.host import HOST_MASKS, host_mask

_MASKS = ("text_mask", "glyph_mask", "audio_mask")
# Lengths double up to the last of these, and then go up by as much.
_ROUND_LENGTHS = (64, 128, 256)


def with_host_masks(batch: dict[str, Any]) -> dict[str, Any]:
    """A loader's `collate`, which runs before the batch leaves for the device."""
    return batch | {HOST_MASKS: {name: host_mask(batch, name) for name in _MASKS if name in batch}}


def with_round_lengths(batch: Batch, spec: ModelSpec) -> Batch:
    """Adds masked padding, which changes no loss: cuDNN builds a plan for every length that is new to it.

    A family with several texts joins them in order, so each rounds up the total so far.
    """
    padded, on_host, total = dict(batch), dict(batch.get(HOST_MASKS, {})), 0
    for name, padding in spec.text_padding.items():
        if not padding.mask:
            continue
        mask = on_host[padding.mask] = host_mask(batch, padding.mask)
        if total and not mask.any():  # The family leaves it out.
            continue
        length = total + mask.shape[1]
        total = _round_up(length)
        padded[name] = F.pad(batch[name], (0, 0) * (batch[name].ndim - 2) + (0, total - length))
        padded[padding.mask] = F.pad(batch[padding.mask], (0, total - length))
        on_host[padding.mask] = np.pad(mask, ((0, 0), (0, total - length)))
    return padded | {HOST_MASKS: on_host}


def _round_up(length: int) -> int:
    return next((each for each in _ROUND_LENGTHS if length <= each), length + -length % _ROUND_LENGTHS[-1])
