"""Latents of any shapes as one sequence of tokens."""

import functools
import math
from collections.abc import Sequence

import torch

Grid = tuple[int, int, int]  # time, height, width

_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def patchify(latents: torch.Tensor, patch: Grid, out: torch.Tensor) -> None:
    """Copies contiguous (C, T, H, W) into (T*H*W / patch volume, C * patch volume).

    Tokens run over time, height and width; within a token, the channel is slowest.
    """
    pt, ph, pw = patch
    if (row_bytes := pw * latents.itemsize) in _INTEGERS:  # Moves a row of a patch as one number.
        latents, out, pw = latents.view(_INTEGERS[row_bytes]), out.view(_INTEGERS[row_bytes]), 1
    channels, t, h, w = len(latents), latents.shape[1] // pt, latents.shape[2] // ph, latents.shape[3] // pw
    patches = latents.view(channels, t, pt, h, ph, w, pw).permute(1, 3, 5, 0, 2, 4, 6)
    cells = out.view(patches.shape)
    for row in range(ph):  # Then the copy's inner loop runs over the channels, not over a patch's few rows.
        cells[..., row, :].copy_(patches[..., row, :])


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
