"""Choosing what a page shows, when it cannot show everything."""

import numpy as np
from numpy.typing import NDArray

from reelfeed.scheduling import uniform

Ints = NDArray[np.int64]


def in_turns(groups: NDArray[np.integer]) -> Ints:
    """All positions, in an order that takes one of each group in turn, so that a rare group comes early.

    Within a group the order is random, and the same on every run.
    """
    shuffled = np.argsort(uniform(np.arange(len(groups)), "report"))
    return shuffled[np.argsort(ranks_within(groups[shuffled]), kind="stable")]


def ranks_within(groups: NDArray[np.integer]) -> Ints:
    """For each position, how many earlier ones are of its group."""
    order = np.argsort(groups, kind="stable")
    ranks = np.empty(len(groups), np.int64)
    ranks[order] = np.arange(len(groups)) - np.searchsorted(groups[order], groups[order])
    return ranks
