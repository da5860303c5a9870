"""The objective: from a batch to each sample's loss."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from reelfeed.denoisers.precision import autocast
from reelfeed.diffusion.noise import Floats, Ints, NoiseLevels, draw_noise
from reelfeed.errors import SettingsError
from reelfeed.families import Batch, Model
from reelfeed.families.runtime.host import host_mask
from reelfeed.patches import patchify

Objective = Callable[[nn.Module, Batch], Tensor]
"""A user's loss: from the denoiser and a batch with its noise drawn to float (B,)."""


@dataclass(frozen=True)
class Denoising:
    """Draws noise from each visit's seed, and gives each sample's weighted loss, float32 (B,).

    The loss is that of `objective`, or else the family's own: the mean squared error where it counts. Sound
    is noised to the same level as the picture, and its mean error is added.
    """

    model: Model
    levels: NoiseLevels
    dtype: torch.dtype
    objective: Objective | None = None

    def __call__(self, denoiser: nn.Module, batch: Batch) -> Tensor:
        is_packed = "tokens" in batch
        clean = batch["tokens" if is_packed else "latents"].float()  # (N, C * patch cells) or (B, C, T, H, W)
        drawn = torch.from_numpy(np.stack(self._draw_levels(batch))).float()
        sigma, weight = drawn.to(clean.device, non_blocking=True)
        noise = self._draw_noise(batch, clean)
        rows: Tensor | slice = slice(None)  # the sample of each row of `clean`
        if is_packed:
            rows = torch.repeat_interleave(batch["cu_seqlens"].diff().long(), output_size=len(clean))
        noisy = self._add_noise(batch, clean, noise, sigma[rows]).to(self.dtype)
        audio = self._noise_audio(batch, sigma) if self.model.spec.audio else {}
        if self.objective:
            target = self.model.target(clean, noise, sigma[rows])
            drawn_for_it = {"sigma": sigma, "noise": noise, "noisy": noisy, "target": target, **audio}
            with autocast(clean.device, self.dtype):
                loss = self.objective(denoiser, self._for_objective(batch) | drawn_for_it)
            return torch.mul(weight, _checked(loss, len(sigma)))

        with autocast(clean.device, self.dtype):
            if audio:
                predicted, sound = self.model.predict_with_audio(
                    denoiser, noisy, audio["noisy_audio"], sigma, batch
                )
            else:
                predicted = self._predict(denoiser, noisy, sigma, batch)
        target = self.model.target(clean, noise, sigma[rows])
        counts = torch.ones_like(target)
        for mask in self._masks(batch, rows):
            counts = counts * mask
        error, count = (
            each.flatten(1).sum(1) for each in (counts * (predicted.float() - target) ** 2, counts)
        )
        if isinstance(rows, Tensor):
            error, count = (torch.zeros_like(sigma).index_add(0, rows, each) for each in (error, count))
        loss = self._mean(weight, error, count.clamp(min=1e-6))
        return loss + weight * self._audio_loss(sound, audio["audio_target"], batch) if audio else loss

    def count_tokens(self, batch: Batch) -> Ints:
        """The denoiser's tokens in each sample, read without waiting for the device."""
        if "grids" in batch:
            return np.asarray(batch["grids"].prod(1), np.int64)
        latents = batch["latents"]
        return np.full(len(latents), latents.shape[2:].numel() // math.prod(self.model.spec.patch))

    def noise_levels(self, batch: Batch) -> Floats:
        """The sigma that a call draws for each sample, (B,), likewise without waiting."""
        return self._draw_levels(batch)[0]

    def _draw_levels(self, batch: Batch) -> tuple[Floats, Floats]:
        return self.levels.draw(batch["seed"].numpy(), self.count_tokens(batch))

    def _draw_noise(self, batch: Batch, clean: Tensor) -> Tensor:
        seeds = batch["seed"].numpy()
        if "grids" in batch:
            return torch.cat(self._draw_tokens(seeds, batch["grids"], clean.device))
        return torch.stack(draw_noise(seeds, [clean.shape[1:]] * len(clean), clean.device))

    def _draw_tokens(self, seeds: Ints, grids: Tensor, device: torch.device) -> list[Tensor]:
        """Drawn in the latents' own order, so that a sample gets the same noise packed and unpacked."""
        spec = self.model.spec
        shapes = [(spec.latent_channels, *size) for size in (grids.numpy() * spec.patch).tolist()]
        return [patchify(noise, spec.patch) for noise in draw_noise(seeds, shapes, device)]

    def _noise_audio(self, batch: Batch, sigma: Tensor) -> dict[str, Tensor]:
        clean = batch["audio_latents"].float()  # (B, L, C)
        # Each at its own length, so that a sample gets the same noise in any batch.
        shapes = [(length, clean.shape[2]) for length in host_mask(batch, "audio_mask").sum(1).tolist()]
        drawn = draw_noise(batch["seed"].numpy(), shapes, clean.device, "audio")
        noise = nn.utils.rnn.pad_sequence(drawn, batch_first=True)
        return {
            "audio_noise": noise,
            "noisy_audio": self.model.add_noise(clean, noise, sigma).to(self.dtype),
            "audio_target": self.model.target(clean, noise, sigma),
        }

    def _audio_loss(self, predicted: Tensor, target: Tensor, batch: Batch) -> Tensor:
        """(B,). It is 0 for a sample without sound, and leaves out what goes with a clip's padding."""
        lengths = batch["audio_mask"].sum(1) * batch["has_audio"]
        if "frame_mask" in batch:
            lengths = lengths * batch["frame_mask"].float().mean(1)
        counts = (lengths[:, None] - torch.arange(target.shape[1], device=target.device)).clamp(0, 1)
        errors = ((predicted.float() - target) ** 2).mean(2)
        loss: Tensor = (counts * errors).sum(1) / counts.sum(1).clamp(min=1e-6)
        return loss

    def _for_objective(self, batch: Batch) -> dict[str, Any]:
        return dict(batch)

    def _add_noise(self, batch: Batch, clean: Tensor, noise: Tensor, sigma: Tensor) -> Tensor:
        return self.model.add_noise(clean, noise, sigma)

    def _predict(self, denoiser: nn.Module, noisy: Tensor, sigma: Tensor, batch: Batch) -> Tensor:
        predict = self.model.predict_packed if "tokens" in batch else self.model.predict
        return predict(denoiser, noisy, sigma, batch)

    def _masks(self, batch: Batch, rows: Tensor | slice) -> list[Tensor]:
        """Each broadcasts to the prediction, and says how much a value counts."""
        is_packed, spec = "tokens" in batch, self.model.spec
        masks = [] if (mask := self._model_mask(batch)) is None else [mask]
        if "loss_mask" in batch:
            masks.append(
                batch["loss_mask"].repeat(1, spec.latent_channels) if is_packed else batch["loss_mask"]
            )
        if "frame_mask" in batch:
            real = self._real_shares(batch["frame_mask"])
            if is_packed:
                masks.append(real[rows, batch["positions"][:, 0] * spec.patch[0], None])
            else:
                masks.append(real[:, None, :, None, None])
        return masks

    def _model_mask(self, batch: Batch) -> Tensor | None:
        return self.model.loss_mask(batch)

    def _mean(self, weight: Tensor, error: Tensor, count: Tensor) -> Tensor:
        return weight * (error / count)

    def _real_shares(self, frame_mask: Tensor) -> Tensor:
        """(B, latent frames): the share of each one's pixel frames that are not padding."""
        rule = self.model.spec.frames
        edges = torch.arange(rule.count_latents(frame_mask.shape[1]) + 1, device=frame_mask.device)
        later = rule.first + (edges - rule.first_latents) * rule.step / rule.step_latents
        edges = torch.where(edges > rule.first_latents, later, edges * rule.first / rule.first_latents)
        return ((frame_mask.sum(1, keepdim=True) - edges[:-1]) / edges.diff()).clamp(0, 1)


def _checked(loss: object, num_samples: int) -> Tensor:
    if not isinstance(loss, Tensor) or loss.shape != (num_samples,):
        found = f"one of shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise SettingsError(
            f"objective must return a tensor with one loss for each sample, of shape ({num_samples},), not "
            f"{found}. Average over every other axis, as in loss.flatten(1).mean(1)."
        )
    if torch.is_grad_enabled() and not loss.requires_grad:
        raise SettingsError("objective returned a loss that has no gradient. Compute it from the denoiser.")
    return loss.float()
