"""Putting batches in order: like costs side by side, and unlike groups evenly through the epoch."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from reelfeed.scheduling.blocks import Integers
from reelfeed.scheduling.hashing import count_seeds, derive_seeds, random_bits, uniform


def arrange(
    by_cost: Integers,
    batches_per_step: int,
    group_size: int,
    order_groups: Callable[[Integers], Integers],
    phase: float,
) -> Integers:
    """The batches in the order in which they run.

    `by_cost` lists them, costliest first, and is cut into groups. A step holds whole groups and then, if
    `group_size` does not divide it, one short group. What fills no group comes last in the epoch: these
    batches run beside fillers, so they are the cheapest.

    `order_groups` takes groups of one size, as (G, size) items of `by_cost`, and returns their order.
    `phase`, in [0, 1), shifts where the short groups are cut.
    """
    num_whole_steps, left_over = divmod(len(by_cost), batches_per_step)
    groups_per_step, short_size = divmod(batches_per_step, group_size)
    num_short = num_whole_steps if short_size else 0
    num_groups = num_whole_steps * groups_per_step + left_over // group_size + num_short

    is_short = np.zeros(num_groups, bool)
    is_short[(np.arange(num_short) * num_groups + int(phase * num_groups)) // max(num_short, 1)] = True
    sizes = np.where(is_short, np.int32(short_size), np.int32(group_size))

    def ordered(chosen: NDArray[np.bool_], size: int) -> Integers:
        groups = by_cost[: sizes.sum()][np.repeat(chosen, sizes)].reshape(chosen.sum(), size)
        return groups[order_groups(groups)].reshape(-1) if groups.size else groups.reshape(-1)

    whole, short = ordered(~is_short, group_size), ordered(is_short, short_size)
    in_whole_steps = num_whole_steps * groups_per_step * group_size
    steps = np.hstack(
        [
            whole[:in_whole_steps].reshape(num_whole_steps, groups_per_step * group_size),
            short.reshape(num_whole_steps, short_size),
        ]
    )
    return np.concatenate([steps.reshape(-1), whole[in_whole_steps:], by_cost[sizes.sum() :]])


def interleave(kinds: Integers, seed: NDArray[np.int64]) -> Integers:
    """A random order of groups, listed by cost, that spreads each kind and each range of costs evenly."""
    times = uniform(count_seeds(seed, np.arange(len(kinds))), "time")
    by_kind = np.argsort(kinds, kind="stable")
    for members in np.split(by_kind, np.flatnonzero(np.diff(kinds[by_kind])) + 1):
        members = members[_scatter(len(members), count_seeds(derive_seeds(seed, "kind"), members[0]))]
        times[members] = (times[members] + np.arange(len(members))) / len(members)
    return np.argsort(times, kind="stable")


def _scatter(count: int, seed: NDArray[np.int64]) -> Integers:
    """A random order of `range(count)` in which every run of neighbours lies evenly spread.

    This is a van der Corput sequence under Owen's scrambling: of two neighbours, a coin sends one to
    each half of the order, and so on within the halves.
    """
    order = np.zeros(1, np.int64)
    while len(order) < count:
        heads = (random_bits(seed, len(order) + np.arange(len(order))) & 1).view(np.int64)
        order = np.column_stack([order + heads * len(order), order + (1 - heads) * len(order)]).reshape(-1)
    # The shift gives each item other neighbours in other epochs.
    order = (order + int(uniform(seed, "shift") * len(order))) % len(order)
    return order[order < count]
