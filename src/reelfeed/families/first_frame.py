"""For a denoiser that starts from text alone, or from a clean first latent frame at time 0.

Training keeps both skills: a clip's first frame is given on visits whose seed is odd. A batch may decide
instead, with the key `first_frame_given`, bool (B,). An image is never given, or nothing would be left.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from reelfeed.families.base import Batch, Model
from reelfeed.families.runtime.host import upload
from reelfeed.families.spec import Fields

if TYPE_CHECKING:
    import torch
    from torch import Tensor


def first_frames_given(batch: Batch) -> Tensor | None:
    """Bool (B,), or None for a batch that gives none."""
    given: Tensor | None = batch.get("first_frame_given")
    if given is None and "seed" in batch and ("tokens" if "cu_seqlens" in batch else "latents") in batch:
        given = batch["seed"] % 2 == 1
    return given


def frames_to_predict(given: Tensor, latents: Tensor) -> Tensor:
    """Bool (B, 1, T, 1, 1): False at the frames that are given."""
    import torch

    mask = latents.new_ones(len(latents), 1, latents.shape[2], 1, 1, dtype=torch.bool)
    if latents.shape[2] > 1:
        mask[:, 0, 0, 0, 0] = upload(~given, latents.device)
    return mask


def first_frame_conditions(
    model: Model, size: tuple[int, int, int], image: Tensor | None, device: torch.device
) -> Fields:
    """The `sampling_conditions` of such a model."""
    import torch

    if image is None:
        return {}
    first_frame = model.latent_encoder(device)(image[None, None])["latents"]
    latents = first_frame.expand(1, *model.spec.latent_shape(*size))
    return {"latents": latents, "first_frame_given": torch.tensor([True])}
