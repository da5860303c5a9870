"""Rotary position embeddings: Wan's phases, computed from compact positions, and turning heads by them."""

import torch
from torch import Tensor


def rotary_phases(
    positions: Tensor, source_ids: Tensor | None = None, head_dim: int = 128, theta: float = 10_000.0
) -> Tensor:
    """The angle by which each pair of a head's channels turns: (N, head_dim / 2) radians, in float64.

    `positions`, (N, 3), count patches along time, height and width, and each axis turns its own share of the
    pairs. `source_ids`, (N,), turn all of them; an id of 0 leaves Wan's own phases.
    """
    dtype = torch.float32 if positions.device.type == "mps" else torch.float64  # Metal has no float64

    def turn(steps: Tensor, channels: int) -> Tensor:
        exponents = torch.arange(0, channels, 2, dtype=dtype, device=positions.device) / channels
        return steps.to(positions.device, dtype)[:, None] * theta**-exponents

    side = 2 * (head_dim // 6)
    shares = (head_dim - 2 * side, side, side)
    phases = torch.cat([turn(positions[:, axis], channels) for axis, channels in enumerate(shares)], dim=1)
    return phases if source_ids is None else phases + turn(source_ids, head_dim)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turns each pair of neighbouring channels. The tables are float32, with one value for each pair."""
    first, second = x.unflatten(-1, (-1, 2)).unbind(-1)
    turned = [(first * cos - second * sin).type_as(x), (first * sin + second * cos).type_as(x)]
    return torch.stack(turned, dim=-1).flatten(-2)
