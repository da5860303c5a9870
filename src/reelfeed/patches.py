"""Latents of any shapes as one sequence of tokens."""

import functools
import math
from collections.abc import Sequence

import torch

Grid = tuple[int, int, int]  # time, height, width

_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
# Where the grid's time, height and width lie: each before its patch's axis, or all before the channel.
_LATENT_AXES, _TOKEN_AXES = (-6, -4, -2), (-7, -6, -5)


def patchify(latents: torch.Tensor, patch: Grid) -> torch.Tensor:
    """(..., C, T, H, W) -> (..., T*H*W / patch volume, C * patch volume).

    Tokens run over time, height and width; within a token, the channel is slowest.
    """
    return _cells(latents, patch).flatten(-4).flatten(-4, -2)


def unpatchify(tokens: torch.Tensor, size: Sequence[int], patch: Grid) -> torch.Tensor:
    """Undoes `patchify`, for latents whose T, H and W are `size`."""
    grid = [length // side for length, side in zip(size, patch, strict=True)]
    cells = tokens.reshape(*tokens.shape[:-2], *grid, -1, *patch)
    return cells.movedim(_TOKEN_AXES, _LATENT_AXES).reshape(*tokens.shape[:-2], -1, *size)


def patchify_into(latents: torch.Tensor, patch: Grid, out: torch.Tensor) -> None:
    """A quicker `patchify` for contiguous (C, T, H, W) on the CPU."""
    pt, ph, pw = patch
    if (row_bytes := pw * latents.itemsize) in _INTEGERS:  # Moves a row of a patch as one number.
        latents, out, pw = latents.view(_INTEGERS[row_bytes]), out.view(_INTEGERS[row_bytes]), 1
    source = _cells(latents, (pt, ph, pw))
    target = out.view(source.shape)
    for row in range(ph):  # Then the copy's inner loop runs over the channels, not over a patch's few rows.
        target[..., row, :].copy_(source[..., row, :])


def _cells(latents: torch.Tensor, patch: Grid) -> torch.Tensor:
    """The view (..., t, h, w, C, patch time, patch height, patch width)."""
    (frames, height, width), (pt, ph, pw) = latents.shape[-3:], patch
    split = latents.view(*latents.shape[:-3], frames // pt, pt, height // ph, ph, width // pw, pw)
    return split.movedim(_LATENT_AXES, _TOKEN_AXES)


def describe_sequence(grids: Sequence[Grid], positions: torch.Tensor) -> dict[str, torch.Tensor]:
    """The keys that say where each sample and token lies. Fills `positions`, int64 (N, 3)."""
    torch.cat([grid_positions(grid) for grid in grids], out=positions)
    lengths = torch.tensor([0, *map(math.prod, grids)])
    return {
        "cu_seqlens": lengths.cumsum(0, dtype=torch.int32),
        "grids": torch.tensor(grids),
        "positions": positions,
    }


@functools.lru_cache(maxsize=128)
def grid_positions(grid: Grid) -> torch.Tensor:
    """Int64 (N, 3): the time, row and column of each token. It is shared, so do not write into it."""
    return torch.cartesian_prod(*map(torch.arange, grid))
