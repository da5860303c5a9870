"""Passing masks and other small tensors between the host and the device, without waiting for the device."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    import torch
    from torch import Tensor

# Under this key the trainer's batches have their text masks once more, by name, as NumPy arrays.
HOST_MASKS = "_host_masks"


def host_mask(batch: Mapping[str, Any], name: str) -> NDArray[np.bool_]:
    """`batch[name]` as an array. Unless the batch holds a copy, this waits for the device."""
    copies = batch.get(HOST_MASKS, {})
    return np.asarray(copies[name] if name in copies else batch[name].bool().cpu().numpy())


def mask_arguments(batch: Mapping[str, Any], on_host: NDArray[np.bool_]) -> dict[str, Any]:
    """Hands a denoiser the host's copy of its text mask, in an argument that a stock denoiser ignores."""
    can_read_mask = HOST_MASKS not in batch and batch["text_mask"].is_cpu
    return {} if can_read_mask else {"attention_kwargs": {HOST_MASKS: on_host}}


def given_mask(attention_kwargs: Mapping[str, Any] | None, mask: Tensor) -> NDArray[np.bool_]:
    """The copy from `mask_arguments`. If there is none, as in a pipeline, the mask itself is read."""
    copy = (attention_kwargs or {}).get(HOST_MASKS)
    return np.asarray(mask.bool().cpu().numpy() if copy is None else copy)


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor.to(device)`, which would first wait until a GPU has finished all its work."""
    if tensor.is_cpu and device.type == "cuda":
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
