"""The media of some samples as one run of clean tokens. Each medium is a segment of it."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from reelfeed.editing.messages import Medium
from reelfeed.errors import SettingsError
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
    """`build_sequence` describes these options."""

    patch: Grid
    posterior: Literal["mode", "sample"] = "mode"
    channel_mean: Tensor | Sequence[float] | None = None
    channel_std: Tensor | Sequence[float] | None = None
    max_latent_frames: int | None = None
    max_source_id: int = 5
    interpolate_source_ids: bool = True

    def __post_init__(self) -> None:
        if self.posterior not in ("mode", "sample"):
            raise SettingsError(f"posterior cannot be {self.posterior!r}. Choose from: mode, sample.")
        for name in ("max_latent_frames", "max_source_id"):
            if (value := getattr(self, name)) is not None and value < 1:
                raise SettingsError(f"{name} must be at least 1, not {value!r}.")

    def pack(
        self, samples: Sequence[Sequence[Medium]], seeds: Sequence[int], dtype: torch.dtype, empty: Allocate
    ) -> dict[str, Tensor]:
        """`empty` gives the memory of what has a row for each token. The `segment_` keys are on the CPU."""
        media = [medium for sample in samples for medium in sample]
        latents = [
            each for sample, seed in zip(samples, seeds, strict=True) for each in self._draw(sample, seed)
        ]
        grids = [self._grid(each, latents[0]) for each in latents]
        bounds = [0, *itertools.accumulate(map(math.prod, grids))]
        ids = [
            source_id
            for sample in samples
            for source_id in assign_source_ids(
                [medium.is_target for medium in sample], self.max_source_id, self.interpolate_source_ids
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
        """Each medium's latents, cut to the cap: the posterior's mode, or a sample from it."""
        drawn: dict[int, Tensor] = {}
        generator = None
        # Targets draw first, so that they get the same values with any sources, or none.
        for place, medium in sorted(enumerate(media), key=lambda item: not item[1].is_target):
            latents, spread = medium.latents, medium.latent_std
            if latents is None or latents.ndim != 4 or not latents.is_floating_point():
                found = None if latents is None else f"{latents.dtype} {tuple(latents.shape)}"
                raise SettingsError(
                    f"A medium's latents must be floats of the shape (C, T, H, W), not {found}."
                )
            if self.posterior == "sample":
                if spread is None or spread.shape != latents.shape:
                    raise SettingsError(
                        "To sample the posterior, give each medium a latent_std like its latents."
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
                "Crop the medium before it is encoded."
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
                    raise SettingsError(f"{name} needs one value for each channel, not {values}.")
                apply(per_value)


def seeded_generator(seed: int, stream: str, device: torch.device) -> torch.Generator:
    return torch.Generator(device).manual_seed(int(derive_seeds(seed, stream)))
