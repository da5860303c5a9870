"""The objective for samples with sources: they stay clean, and only targets are noised and scored."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from reelfeed.diffusion.noise import Floats, Ints
from reelfeed.diffusion.objective import Denoising
from reelfeed.editing.noise_levels import draw_sigma, task_shift
from reelfeed.errors import SettingsError
from reelfeed.families import Batch, Model
from reelfeed.patches import patchify, unpatchify
from reelfeed.scheduling import count_seeds


class EditDenoising(Denoising):
    """With no source, a sample has the noise level, the noise and the loss that `Denoising` gives it."""

    def count_tokens(self, batch: Batch) -> Ints:
        return np.bincount(batch["segment_rows"], batch["segment_grids"].prod(1)).astype(np.int64)

    def _draw_levels(self, batch: Batch) -> tuple[Floats, Floats]:
        """They go by a sample's targets alone."""
        seeds, is_target = batch["seed"].numpy(), batch["segment_is_target"].numpy()
        rows = batch["segment_rows"].numpy()[is_target]
        if self.levels.settings.timesteps != "by-task":
            lengths = batch["segment_grids"].prod(1).numpy()[is_target]
            return self.levels.draw(seeds, np.bincount(rows, lengths).astype(np.int64))
        has_video = np.bincount(rows, batch["segment_is_video"].numpy()[is_target]) > 0
        samples = zip(seeds.tolist(), batch["task"], has_video.tolist(), strict=True)
        sigma = np.array([draw_sigma(*sample, *self.levels.sigma_range) for sample in samples])
        return sigma, self.levels.weights(sigma, np.array(list(map(task_shift, batch["task"]))))

    def _draw_noise(self, batch: Batch, clean: Tensor) -> Tensor:
        """Zeros for sources. A sample's first target draws from the visit's own seed."""
        is_target, grids = batch["segment_is_target"], batch["segment_grids"]
        rows = batch["segment_rows"][is_target].numpy()
        seeds, numbers = batch["seed"].numpy()[rows], np.arange(len(rows)) - rows.searchsorted(rows)
        seeds = np.where(numbers == 0, seeds, count_seeds(seeds, numbers))
        noise = torch.zeros_like(clean)
        segments, drawn = (
            noise.split(grids.prod(1).tolist()),
            self._draw_tokens(seeds, grids[is_target], clean.device),
        )
        for place, tokens in zip(is_target.nonzero()[:, 0], drawn, strict=True):
            segments[place].copy_(tokens)
        return noise

    def _for_objective(self, batch: Batch) -> dict[str, Any]:
        return {**batch, "first_frame_given": torch.zeros_like(batch["seed"], dtype=torch.bool)}

    def _add_noise(self, batch: Batch, clean: Tensor, noise: Tensor, sigma: Tensor) -> Tensor:
        return torch.where(batch["is_target"][:, None], self.model.add_noise(clean, noise, sigma), clean)

    def _predict(self, denoiser: nn.Module, noisy: Tensor, sigma: Tensor, batch: Batch) -> Tensor:
        return predict_with_sources(self.model, denoiser, noisy, sigma, batch)

    def _model_mask(self, batch: Batch) -> Tensor:
        is_target: Tensor = batch["is_target"][:, None]
        return is_target

    def _mean(self, weight: Tensor, error: Tensor, count: Tensor) -> Tensor:
        return weight * error / count  # In this order, stored runs go on the same to the bit.


def predict_with_sources(
    model: Model, denoiser: nn.Module, noisy: Tensor, sigma: Tensor, batch: Batch
) -> Tensor:
    """The denoiser's output for a batch of editing samples, shaped like `noisy`. Only the targets' counts.

    Args:
        model: A model that can edit.
        denoiser: Its denoiser. That of a Wan family must have been through `model.enable_packing`.
        noisy: The batch's `tokens`, with noise added where `is_target` is true.
        sigma: Each sample's noise level, float32 (B,).
        batch: What a `Loader` gave for an editing cache.
    """
    if model.takes_sources:
        return _predict_stacked(model, denoiser, noisy, sigma, batch)
    # As in Bernini, sources share their sample's timestep, and only their rotary phases tell them apart.
    lengths = torch.zeros(len(sigma) + 1, dtype=torch.int64)
    lengths.index_add_(0, batch["segment_rows"] + 1, batch["segment_grids"].prod(1))
    # Without seeds, a family that is given first frames now and then is given none. Bounds on the CPU are
    # read without waiting for the device.
    inputs = {name: value for name, value in batch.items() if name != "seed"} | {
        "cu_seqlens": lengths.cumsum(0)
    }
    return model.predict_packed(denoiser, noisy, sigma, inputs, source_ids=batch["source_ids"])


def _predict_stacked(model: Model, denoiser: nn.Module, noisy: Tensor, sigma: Tensor, batch: Batch) -> Tensor:
    """Samples of one layout are one call of the stock denoiser, however many there are."""
    segments = torch.column_stack([batch["segment_grids"], batch["segment_is_target"]])
    layout = segments[batch["segment_rows"] == 0]
    if not torch.equal(segments, layout.repeat(len(sigma), 1)):
        raise SettingsError(f"{model.family} needs sources of equal sizes in a batch. Leave `pack` out.")
    grids, patch, place = layout[:, :3], model.spec.patch, int(layout[:, 3].argmax())
    lengths, sizes = grids.prod(1).tolist(), (grids.numpy() * patch).tolist()
    parts = noisy.view(len(sigma), sum(lengths), -1).split(lengths, 1)
    sources = [unpatchify(part, size, patch) for part, size in zip(parts, sizes, strict=True)]
    target = sources.pop(place)
    predicted = patchify(model.predict(denoiser, target, sigma, {**batch, "source_latents": sources}), patch)
    around = (0, 0, sum(lengths[:place]), sum(lengths[place + 1 :]))
    return nn.functional.pad(predicted, around).flatten(0, 1)
