"""The denoiser's input for editing: sources and targets in one sequence, in which each is a segment."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from reelfeed.editing.messages import NO_DROPOUT, Dropout, Medium, Message
from reelfeed.errors import SettingsError
from reelfeed.families.wan.rotary import rotary_phases as rotary_phases
from reelfeed.patches import Grid, grid_positions, patchify_into
from reelfeed.scheduling import derive_seeds

Allocate = Callable[[str, Sequence[int], torch.dtype], Tensor]


def assign_source_ids(is_target: Sequence[bool], max_id: int, interpolate: bool) -> list[float]:
    """0 for a target. A source has its place among all segments, from 1, unless one would pass `max_id`.

    Then the sources alone are counted and, if they are still too many, spread evenly from 1 to `max_id`.
    """
    ids = [float(place) for place, target in enumerate(is_target, 1) if not target]
    if interpolate and ids and ids[-1] > max_id:
        step = min(1, (max_id - 1) / max(1, len(ids) - 1))
        ids = [min(max_id, 1 + rank * step) for rank in range(len(ids))]
    remaining = iter(ids)
    return [0.0 if target else next(remaining) for target in is_target]


@dataclass(frozen=True, kw_only=True)
class Packer:
    """Joins the media of some samples as one run of clean tokens. `build_sequence` describes the options."""

    patch: Grid
    posterior: Literal["mode", "sample"] = "mode"
    channel_mean: Tensor | Sequence[float] | None = None
    channel_std: Tensor | Sequence[float] | None = None
    max_latent_frames: int | None = None
    max_source_id: int = 5
    interpolate_source_ids: bool = True

    def __post_init__(self) -> None:
        if self.posterior not in ("mode", "sample"):
            raise SettingsError(f"`posterior` cannot be {self.posterior!r}. Choose from: mode, sample.")
        for name in ("max_latent_frames", "max_source_id"):
            if (value := getattr(self, name)) is not None and value < 1:
                raise SettingsError(f"`{name}` must be at least 1, not {value!r}.")

    def pack(
        self, samples: Sequence[Sequence[Medium]], seeds: Sequence[int], dtype: torch.dtype, empty: Allocate
    ) -> dict[str, Tensor]:
        """`empty` gives the memory of what has a row for each token. The `segment_` keys are on the CPU."""
        media = [item for sample in samples for item in sample]
        latents = [
            each for sample, seed in zip(samples, seeds, strict=True) for each in self._draw(sample, seed)
        ]
        grids = [self._grid(each, latents[0]) for each in latents]
        bounds = [0, *itertools.accumulate(map(math.prod, grids))]
        ids = [
            source_id
            for sample in samples
            for source_id in assign_source_ids(
                [item.is_target for item in sample], self.max_source_id, self.interpolate_source_ids
            )
        ]

        width = len(latents[0]) * math.prod(self.patch) if latents else 0
        tokens = empty("tokens", (bounds[-1], width), dtype)
        positions = empty("positions", (bounds[-1], 3), torch.int64)
        source_ids = empty("source_ids", (bounds[-1],), torch.float32)
        is_target = empty("is_target", (bounds[-1],), torch.bool)
        for place, span in enumerate(itertools.starmap(slice, itertools.pairwise(bounds))):
            self._write(latents[place], tokens[span])
            positions[span] = grid_positions(grids[place])
            source_ids[span], is_target[span] = ids[place], media[place].is_target
        self._normalise(tokens)

        sample_ends = itertools.accumulate(map(len, samples), initial=0)
        return {
            "tokens": tokens,
            "positions": positions,
            "source_ids": source_ids,
            "is_target": is_target,
            "cu_seqlens": torch.tensor([bounds[end] for end in sample_ends], dtype=torch.int32).to(
                tokens.device
            ),
            "segment_grids": torch.tensor(grids, dtype=torch.int64).view(-1, 3),
            "segment_rows": torch.tensor(
                [row for row, own in enumerate(samples) for _ in own], dtype=torch.int64
            ),
            "segment_is_target": torch.tensor([each.is_target for each in media], dtype=torch.bool),
            "segment_is_video": torch.tensor([each.kind == "video" for each in media], dtype=torch.bool),
        }

    def _draw(self, media: Sequence[Medium], seed: int) -> list[Tensor]:
        """Each media item's latents, cut to the cap: the posterior's mode, or a sample from it."""
        drawn: dict[int, Tensor] = {}
        generator = None
        # Targets draw first, so that they get the same values with any sources, or none.
        for place, item in sorted(enumerate(media), key=lambda item: not item[1].is_target):
            latents, spread = item.latents, item.latent_std
            if latents is None or latents.ndim != 4 or not latents.is_floating_point():
                found = None if latents is None else f"{latents.dtype} {tuple(latents.shape)}"
                raise SettingsError(
                    f"A media item's latents must be floats of the shape (C, T, H, W), not {found}."
                )
            if self.posterior == "sample":
                if spread is None or spread.shape != latents.shape:
                    raise SettingsError(
                        "To sample the posterior, give each media item a latent_std like its latents."
                    )
                generator = generator or seeded_generator(seed, "posterior", latents.device)
                noise = torch.randn(latents.shape, generator=generator, device=latents.device)
                latents = noise.mul_(spread).add_(latents)
            drawn[place] = latents[:, : self.max_latent_frames]
        return [drawn[place] for place in range(len(media))]

    def _grid(self, latents: Tensor, first: Tensor) -> Grid:
        (channels, t, h, w), (pt, ph, pw) = latents.shape, self.patch
        if t % pt or h % ph or w % pw or not latents.numel():
            raise SettingsError(
                f"Latents of size {t}x{h}x{w} do not divide into patches of {pt}x{ph}x{pw}. "
                "Crop the media item before it is encoded."
            )
        if channels != len(first):
            raise SettingsError(f"Media have {len(first)} and {channels} channels. Encode all with one VAE.")
        return t // pt, h // ph, w // pw

    def _write(self, latents: Tensor, tokens: Tensor) -> None:
        """Reorders first and converts afterwards, which moves fewer bytes out of order."""
        patches = tokens if latents.dtype == tokens.dtype else torch.empty_like(tokens, dtype=latents.dtype)
        patchify_into(latents.contiguous(), self.patch, patches)
        if patches is not tokens:
            tokens.copy_(patches)

    def _normalise(self, tokens: Tensor) -> None:
        for name, apply in (("channel_mean", tokens.sub_), ("channel_std", tokens.div_)):
            if (values := getattr(self, name)) is not None and len(tokens):
                per_value = (
                    torch.as_tensor(values).to(tokens).flatten().repeat_interleave(math.prod(self.patch))
                )
                if len(per_value) != tokens.shape[1]:
                    raise SettingsError(f"`{name}` needs one value for each channel, not {values}.")
                apply(per_value)


def seeded_generator(seed: int, stream: str, device: torch.device) -> torch.Generator:
    return torch.Generator(device).manual_seed(int(derive_seeds(seed, stream)))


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

    Args:
        messages: The sample. Each `Medium` needs its `latents`; texts are passed over.
        sigma: The targets' noise level, from 0 (clean) to 1 (pure noise).
        seed: The seed of the noise and of the posterior's sample.
        sigma_low: A second noise level, for a model with two experts.
        dropout: The kinds of source to leave out.
        posterior: "mode" takes the latents as they are, and "sample" draws them with their `latent_std`.
        channel_mean: A value for each channel, which is subtracted from the latents.
        channel_std: A value for each channel, by which the latents are then divided.
        max_latent_frames: Cuts every media item to this many latent frames.
        max_source_id: The highest source id that the model is trained with. Targets have the id 0.
        interpolate_source_ids: Spreads the ids evenly up to `max_source_id` if there are more sources.
        patch: Latent cells per token, along time, height and width.
        rotary: A function of `positions` and `source_ids`, whose result is returned as `rotary`.

    Returns:
        Tensors on the latents' device, of which the floats are float32.

        - `noisy_tokens` (N, C * patch cells): sources as they are, targets as (1 - sigma) x + sigma noise.
        - `velocity` (target tokens, the same width): noise - x. `is_target`, bool (N,), says where it goes.
        - `positions` (N, 3), `source_ids` (N,), `sigma` (1,) and `cu_seqlens` (2,).
        - For each media item: `segment_grids`, `segment_rows`, `segment_is_target` and `segment_is_video`.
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
        raise SettingsError(f"`sigma{suffix}` must be from 0 (clean) to 1 (pure noise), not {sigma!r}.")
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
