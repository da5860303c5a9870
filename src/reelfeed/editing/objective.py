"""The objective for samples with sources: they stay clean, and only targets are noised and scored."""

import numpy as np
import torch
from torch import Tensor, nn

import reelfeed as rf
from reelfeed.denoisers.precision import autocast
from reelfeed.diffusion.noise import Floats, draw_noise
from reelfeed.diffusion.objective import Denoising, masked_sums
from reelfeed.editing.noise_levels import task_shift
from reelfeed.families import Model
from reelfeed.families.base import Batch
from reelfeed.scheduling import count_seeds


class EditDenoising(Denoising):
    """With no source, a sample has the noise level, the noise and the loss that `Denoising` gives it."""

    def __call__(self, denoiser: nn.Module, batch: Batch) -> Tensor:
        clean, spec = batch["tokens"].float(), self.model.spec  # (N, C * patch cells)
        drawn = torch.from_numpy(np.stack(self._draw_levels(batch))).float()
        sigma, weight = drawn.to(clean.device, non_blocking=True)
        rows = torch.repeat_interleave(batch["cu_seqlens"].diff().long(), output_size=len(clean))
        is_target, noise = batch["is_target"][:, None], self._draw_noise(batch, clean)

        noisy = torch.where(is_target, self.model.add_noise(clean, noise, sigma[rows]), clean)
        with autocast(clean.device, self.dtype):
            predicted = predict_with_sources(self.model, denoiser, noisy.to(self.dtype), sigma, batch)
        loss_mask = batch["loss_mask"].repeat(1, spec.latent_channels) if "loss_mask" in batch else None
        sums = masked_sums(predicted, self.model.target(clean, noise, sigma[rows]), [is_target, loss_mask])
        error, count = (torch.zeros_like(sigma).index_add(0, rows, each) for each in sums)
        loss: Tensor = weight * error / count.clamp(min=1e-6)
        return loss

    def _draw_levels(self, batch: Batch) -> tuple[Floats, Floats]:
        """Each sample's sigma and the weight of its loss, which go by its targets alone."""
        seeds, is_target = batch["seed"].numpy(), batch["segment_is_target"].numpy()
        rows = batch["segment_rows"].numpy()[is_target]
        if not self.levels.is_by_task:
            lengths = batch["segment_grids"].prod(1).numpy()[is_target]
            return self.levels.draw(seeds, np.bincount(rows, lengths).astype(np.int64))
        has_video = np.bincount(rows, batch["segment_is_video"].numpy()[is_target]) > 0
        samples = zip(seeds.tolist(), batch["task"], has_video.tolist(), strict=True)
        sigma = np.array([rf.editing.draw_sigma(*sample, *self.levels.sigma_range) for sample in samples])
        return sigma, self.levels.weights(sigma, np.array(list(map(task_shift, batch["task"]))))

    def _draw_noise(self, batch: Batch, clean: Tensor) -> Tensor:
        """Like `clean`, with zeros for sources. A first target draws from the visit's own seed."""
        is_target, (pt, ph, pw) = batch["segment_is_target"], self.model.spec.patch
        rows = batch["segment_rows"][is_target].numpy()
        seeds, ranks = batch["seed"].numpy()[rows], np.arange(len(rows)) - rows.searchsorted(rows)
        seeds = np.where(ranks == 0, seeds, count_seeds(seeds, ranks))
        channels = self.model.spec.latent_channels
        shapes = [(channels, t, pt, h, ph, w, pw) for t, h, w in batch["segment_grids"][is_target].tolist()]

        noise = torch.zeros_like(clean)
        segments = noise.split(batch["segment_grids"].prod(1).tolist())
        for place, cells in zip(
            is_target.nonzero()[:, 0], draw_noise(seeds, shapes, clean.device), strict=True
        ):
            segments[place].copy_(cells.permute(1, 3, 5, 0, 2, 4, 6).reshape(-1, clean.shape[1]))
        return noise


def predict_with_sources(
    model: Model, denoiser: nn.Module, noisy: Tensor, sigma: Tensor, batch: Batch
) -> Tensor:
    """As in Bernini, sources share their sample's timestep, and only their rotary phases tell them apart."""
    lengths = torch.zeros(len(sigma) + 1, dtype=torch.int64)
    lengths.index_add_(0, batch["segment_rows"] + 1, batch["segment_grids"].prod(1))
    # Without seeds, a family that is given first frames now and then is given none. Bounds on the CPU are
    # read without waiting for the device.
    inputs = {name: value for name, value in batch.items() if name != "seed"} | {
        "cu_seqlens": lengths.cumsum(0)
    }
    return model.predict_packed(denoiser, noisy, sigma, inputs, source_ids=batch["source_ids"])
