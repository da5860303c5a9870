"""Which samples and files a page of limited size shows."""

from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from reelfeed.planning import Plan
from reelfeed.scheduling import uniform

MAX_PREVIEWS = 400
MAX_LISTED_FILES = 10_000
_EXTREMES = 4  # at each end of a score

Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]


def spread_samples(plan: Plan) -> Ints:
    """All samples, from every bucket in turn, and one of every file before a second of any."""
    order = in_turns(plan.bucket_ids)
    return order[np.argsort(ranks_within(plan.clips.row[order]), kind="stable")]


def choose_samples(order: Ints, notable: Sequence[Mask], is_measured: Mask) -> Ints:
    """Of those in `order`. Up to half are notable ones, of each kind in turn."""
    order = order[np.argsort(~is_measured[order], kind="stable")]
    kinds = _rarest_kinds(notable, len(order))[order]
    turns = np.argsort(ranks_within(kinds), kind="stable")
    first = order[turns[kinds[turns] > 0][: MAX_PREVIEWS // 2]]
    return without_repeats(np.concatenate([first, order[:MAX_PREVIEWS]]))[:MAX_PREVIEWS]


def choose_files(first: Ints, notable: Sequence[Mask], is_skipped: Mask) -> Ints:
    """Files of every notable kind in turn with the others, so that a rare kind is always listed."""
    kinds = _rarest_kinds(notable, len(is_skipped))
    order = in_turns(np.where(kinds > 0, kinds + 1, is_skipped))[:MAX_LISTED_FILES]
    # The rarest kinds go even before `first`, whose long captions might fill the page.
    return without_repeats(np.concatenate([order[: len(notable) + 2], first, order]))[:MAX_LISTED_FILES]


def extremes(columns: Iterable[pa.ChunkedArray]) -> list[Mask]:
    """Where each column has its least and greatest values, which sorting by it should bring to the top."""
    masks = []
    for values in columns:
        masks.append(np.zeros(len(values), bool))
        ordered = values.cast(pa.float64()) if pa.types.is_floating(values.type) else values
        for select in (pc.bottom_k_unstable, pc.top_k_unstable):
            masks[-1][select(ordered, _EXTREMES).to_numpy()] = True
    return masks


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


def without_repeats(values: NDArray[np.integer]) -> Ints:
    return values[np.sort(np.unique(values, return_index=True)[1])].astype(np.int64)


def _rarest_kinds(masks: Sequence[Mask], length: int) -> Ints:
    """For each position, a number from 1 for the rarest mask that holds it, or else 0."""
    kinds = np.zeros(length, np.int64)
    for number, mask in enumerate(sorted(masks, key=np.count_nonzero, reverse=True), 1):
        kinds[mask] = number
    return kinds
