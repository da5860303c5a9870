"""The objective: from a batch to each sample's loss."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from reelfeed.denoisers.precision import autocast
from reelfeed.diffusion.noise import Ints, NoiseLevels, draw_noise
from reelfeed.families import Batch, Model, ModelSpec

Objective = Callable[[nn.Module, Batch], Tensor]
"""Calls the denoiser once, and returns float32 (B,). It draws from nothing but `batch["seed"]`."""


def count_tokens(batch: Batch, spec: ModelSpec) -> Ints:
    """The denoiser's tokens in each row of a batch, read without waiting for the device."""
    if "segment_grids" in batch:
        return np.bincount(batch["segment_rows"], batch["segment_grids"].prod(1)).astype(np.int64)
    if "grids" in batch:
        return np.asarray(batch["grids"].prod(1), np.int64)
    latents = batch["latents"]
    return np.full(len(latents), latents.shape[2:].numel() // np.prod(spec.patch))


@dataclass(frozen=True)
class Denoising:
    """The family's own objective, flow matching for most: a sample's mean squared error where it counts."""

    model: Model
    levels: NoiseLevels
    dtype: torch.dtype

    def __call__(self, denoiser: nn.Module, batch: Batch) -> Tensor:
        drawn = self.levels.draw(batch["seed"].numpy(), count_tokens(batch, self.model.spec))
        sigma, weight = (
            torch.from_numpy(np.stack(drawn)).float().to(batch["weight"].device, non_blocking=True)
        )
        error, count = (self._packed if "tokens" in batch else self._stacked)(denoiser, batch, sigma)
        return torch.mul(weight, error / count.clamp(min=1e-6))

    def _stacked(self, denoiser: nn.Module, batch: Batch, sigma: Tensor) -> tuple[Tensor, Tensor]:
        clean = batch["latents"].float()  # (B, C, T, H, W)
        noise = torch.stack(draw_noise(batch["seed"].numpy(), [clean.shape[1:]] * len(clean), clean.device))
        masks = [batch.get("loss_mask"), self.model.loss_mask(batch)]
        if "frame_mask" in batch:
            masks.append(self._real_shares(batch["frame_mask"])[:, None, :, None, None])

        noisy = self.model.add_noise(clean, noise, sigma).to(self.dtype)
        with autocast(clean.device, self.dtype):
            predicted = self.model.predict(denoiser, noisy, sigma, batch)
        return masked_sums(predicted, self.model.target(clean, noise, sigma), masks)

    def _packed(self, denoiser: nn.Module, batch: Batch, sigma: Tensor) -> tuple[Tensor, Tensor]:
        clean, spec = batch["tokens"].float(), self.model.spec  # (N, C * patch cells)
        rows = torch.repeat_interleave(batch["cu_seqlens"].diff().long(), output_size=len(clean))
        # Drawn in the latents' own order, so that a sample gets the same noise packed and unpacked.
        pt, ph, pw = spec.patch
        shapes = [(spec.latent_channels, t, pt, h, ph, w, pw) for t, h, w in batch["grids"].tolist()]
        noises = draw_noise(batch["seed"].numpy(), shapes, clean.device)
        noise = torch.cat(
            [cells.permute(1, 3, 5, 0, 2, 4, 6).reshape(-1, clean.shape[1]) for cells in noises]
        )
        masks = [self.model.loss_mask(batch)]
        if "loss_mask" in batch:
            masks.append(batch["loss_mask"].repeat(1, spec.latent_channels))
        if "frame_mask" in batch:
            masks.append(self._real_shares(batch["frame_mask"])[rows, batch["positions"][:, 0] * pt, None])

        noisy = self.model.add_noise(clean, noise, sigma[rows]).to(self.dtype)
        with autocast(clean.device, self.dtype):
            predicted = self.model.predict_packed(denoiser, noisy, sigma, batch)
        error, count = masked_sums(predicted, self.model.target(clean, noise, sigma[rows]), masks)
        zeros = torch.zeros_like(sigma)
        return zeros.index_add(0, rows, error), zeros.index_add(0, rows, count)

    def _real_shares(self, frame_mask: Tensor) -> Tensor:
        """(B, latent frames): the share of each one's pixel frames that are not padding."""
        ratio = self.model.spec.time_ratio
        first_alone = frame_mask[:, :1].expand(-1, ratio - 1)  # The first frame has a latent frame to itself.
        return torch.cat([first_alone, frame_mask], 1).float().view(len(frame_mask), -1, ratio).mean(2)


def masked_sums(predicted: Tensor, target: Tensor, masks: list[Tensor | None]) -> tuple[Tensor, Tensor]:
    """For each row: the sum of the squared errors that count, and how many do."""
    counts = torch.ones_like(target)
    for mask in masks:
        if mask is not None:
            counts = counts * mask
    errors = counts * (predicted.float() - target) ** 2
    return errors.flatten(1).sum(1), counts.flatten(1).sum(1)
