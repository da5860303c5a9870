"""The denoiser's input for one sample: clean sources and noised targets in one sequence."""

import itertools
from collections.abc import Callable, Sequence
from typing import Literal

import torch
from torch import Tensor

from reelfeed.editing.messages import NO_DROPOUT, Dropout, Medium, Message
from reelfeed.editing.segments import Packer, seeded_generator
from reelfeed.errors import SettingsError
from reelfeed.families.wan.rotary import rotary_phases as rotary_phases


def build_sequence(
    messages: Sequence[Message],
    sigma: float,
    *,
    seed: int = 0,
    sigma_low: float | None = None,
    dropout: Dropout = NO_DROPOUT,
    posterior: Literal["mode", "sample"] = "mode",
    channel_mean: Tensor | Sequence[float] | None = None,
    channel_std: Tensor | Sequence[float] | None = None,
    max_latent_frames: int | None = None,
    max_source_id: int = 5,
    interpolate_source_ids: bool = True,
    patch: tuple[int, int, int] = (1, 2, 2),
    rotary: Callable[[Tensor, Tensor], Tensor] | None = None,
) -> dict[str, Tensor]:
    """Patchifies a sample's media in order, and noises its targets. All that is random comes from `seed`.

    Latents are normalised as (latents - channel_mean) / channel_std, where those are given, and cut to
    `max_latent_frames`. The result is float32, on the latents' device:

    - `noisy_tokens` (N, C * patch cells): sources as they are, targets as (1 - sigma) x + sigma noise.
    - `velocity` (target tokens, the same width): noise - x. `is_target`, bool (N,), says where it belongs.
    - `positions` (N, 3), `source_ids` (N,), and `rotary`, which is `rotary(positions, source_ids)`.
    - `sigma` (1,), `cu_seqlens` (2,), and for each medium `segment_grids`, `segment_rows`,
      `segment_is_target` and `segment_is_video`, as in a loader's batch.
    - With `sigma_low`: `noisy_tokens_low`, `velocity_low` and `sigma_low`, from fresh noise.
    """
    media = [message for message in dropout.apply(messages) if isinstance(message, Medium)]
    device = next((each.latents.device for each in media if each.latents is not None), torch.device("cpu"))
    packer = Packer(
        patch=patch,
        posterior=posterior,
        channel_mean=channel_mean,
        channel_std=channel_std,
        max_latent_frames=max_latent_frames,
        max_source_id=max_source_id,
        interpolate_source_ids=interpolate_source_ids,
    )
    sequence = packer.pack(
        [media], [seed], torch.float32, lambda _, shape, dtype: torch.empty(shape, dtype=dtype, device=device)
    )
    clean = sequence.pop("tokens")
    if sigma_low is not None:
        sequence |= _noised(clean.clone(), sequence, float(sigma_low), seed, "_low")
    sequence |= _noised(clean, sequence, float(sigma), seed, "")
    if rotary is not None:
        sequence["rotary"] = rotary(sequence["positions"], sequence["source_ids"])
    return sequence


def _noised(
    tokens: Tensor, layout: dict[str, Tensor], sigma: float, seed: int, suffix: str
) -> dict[str, Tensor]:
    """Works in place, in two passes over the targets: x + sigma (noise - x)."""
    if not 0 <= sigma <= 1:
        raise SettingsError(f"sigma{suffix} must be from 0 (clean) to 1 (pure noise), not {sigma!r}.")
    segments = tokens.split(layout["segment_grids"].prod(1).tolist()) if len(tokens) else ()
    targets = list(itertools.compress(segments, layout["segment_is_target"].tolist()))
    lengths = [len(target) for target in targets]
    generator = seeded_generator(seed, f"noise{suffix}", tokens.device)
    velocity = torch.randn(sum(lengths), tokens.shape[1], generator=generator, device=tokens.device)
    for target, own_velocity in zip(targets, velocity.split(lengths) if lengths else (), strict=True):
        target.add_(own_velocity.sub_(target), alpha=sigma)
    return {
        f"noisy_tokens{suffix}": tokens,
        f"velocity{suffix}": velocity,
        f"sigma{suffix}": tokens.new_full((1,), sigma),
    }
