"""The random numbers of one synthetic item."""

import math

import numpy as np
import torch
from torch import Tensor

from reelfeed.scheduling import count_seeds, derive_seeds


class Draws:
    """Each tensor is a pure function of seed, index and its name, whatever was drawn before it."""

    def __init__(self, seed: int, index: int) -> None:
        self._item_seed = count_seeds([seed], index)

    def integers(self, name: str, count: int, below: int) -> Tensor:
        return torch.from_numpy(count_seeds(derive_seeds(self._item_seed, name), np.arange(count)) % below)

    def uniform(self, name: str, *shape: int) -> Tensor:
        """float32 in [0, 1)."""
        return self.integers(name, math.prod(shape), 2**24).view(shape) / 2**24

    def normal(self, name: str, *shape: int) -> Tensor:
        """Standard normal float32, by the Box-Muller transform."""
        radius, turn = self.uniform(name, 2, *shape).double()
        return (torch.sqrt(-2 * torch.log1p(-radius)) * torch.cos(math.tau * turn)).float()
