"""Padding encoded texts as a family's denoiser expects them."""

from collections.abc import Sequence

import torch

from reelfeed.families import TextPadding


def padded_length(padding: TextPadding, lengths: Sequence[int]) -> int:
    return max(padding.length or 1, *lengths)


def prefix_mask(lengths: Sequence[int], width: int) -> torch.Tensor:
    """Bool (B, width): True in the first `length` places of each row."""
    return torch.arange(width) < torch.tensor(lengths)[:, None]
