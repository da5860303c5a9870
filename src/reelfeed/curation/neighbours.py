"""Finds which vectors lie near each other, without comparing all pairs.

Each of several trees halves the vectors again and again along random directions, and only those in one leaf
are compared. Halving at the median keeps the leaves equal however the vectors are bunched, so the time is
near linear.
"""

import collections
import math

import numpy as np
from numpy.typing import NDArray

from reelfeed.curation.matching import KEY_SCALE

NEIGHBOURS = 4

_LEAST_COSINE = 0.7
_CLOSE_COSINE = 0.95
_LEAST_VOTER_SHARE = 0.25
_LEAF_SIZE = 512
_LEAVES_AT_ONCE = 8
_ROWS_AT_ONCE = 16384


def earlier_neighbours(
    keys: NDArray[np.int8], owners: NDArray[np.int32], count: int, trees: int
) -> NDArray[np.int32]:
    """For each of `count` owners, a few earlier ones whose keys (M, D) lie near its own.

    `owners` is ascending, and the result is (count, NEIGHBOURS), filled up with -1. Looking only backwards
    links a group of any size to its first member.
    """
    near, cosines = (
        np.full((len(keys), NEIGHBOURS), -1, np.int32),
        np.zeros((len(keys), NEIGHBOURS), np.float16),
    )
    _search_trees(keys, owners, trees, near, cosines)
    # A group that fills many leaves has a first member in each. Those are searched again, among themselves.
    are_close, is_followed = cosines >= _CLOSE_COSINE, np.zeros(count, bool)
    is_followed[near[are_close & (near >= 0)]] = True
    firsts = np.flatnonzero(is_followed[owners] & ~are_close[:, 0])
    their_near, their_cosines = near[firsts], cosines[firsts]
    _search_trees(keys[firsts], owners[firsts], trees, their_near, their_cosines)
    near[firsts], cosines[firsts] = their_near, their_cosines

    neighbours = np.full((count, NEIGHBOURS), -1, np.int32)
    ends = np.searchsorted(owners, np.arange(count + 1))
    key_counts = np.diff(ends)
    neighbours[key_counts == 1] = near[ends[:-1][key_counts == 1]]
    voter_counts = np.bincount(owners[near[:, 0] >= 0], minlength=count)
    for owner in np.flatnonzero((key_counts > 1) & (voter_counts >= _LEAST_VOTER_SHARE * key_counts)):
        own = slice(ends[owner], ends[owner + 1])
        elected = _elect(near[own].tolist(), cosines[own].tolist())
        neighbours[owner, : len(elected)] = elected
    return neighbours


def _elect(ballots: list[list[int]], cosines: list[list[float]]) -> list[int]:
    """The neighbours of an owner of several keys. A key of an intro that many videos share has little say."""
    votes: dict[int, float] = collections.defaultdict(float)
    for others, nearness in zip(ballots, cosines, strict=True):
        commonplace = nearness[-1] if others[-1] >= 0 else _LEAST_COSINE
        for other, cosine in zip(others, nearness, strict=True):
            if other >= 0:
                votes[other] += cosine - commonplace + 0.001
    return sorted(votes, key=votes.__getitem__, reverse=True)[:NEIGHBOURS]


def _search_trees(
    keys: NDArray[np.int8],
    owners: NDArray[np.int32],
    trees: int,
    near: NDArray[np.int32],
    cosines: NDArray[np.float16],
) -> None:
    """Improves each key's nearest owners and their cosines, in place."""
    if len(keys) < 2:
        return
    depth = max(0, math.ceil(math.log2(len(keys) / _LEAF_SIZE)))
    for tree in range(trees if depth else 1):
        leaves = _leaves(keys, depth, tree)
        for start in range(0, len(leaves), _LEAVES_AT_ONCE):
            rows, new, new_cosines = _search_leaves(keys, owners, leaves[start : start + _LEAVES_AT_ONCE])
            near[rows], cosines[rows] = _best(
                np.hstack([near[rows], new]), np.hstack([cosines[rows], new_cosines])
            )


def _leaves(keys: NDArray[np.int8], depth: int, tree: int) -> NDArray[np.int32]:
    """The rows in each leaf, ascending. A few rows occur twice, so that all leaves are of one size."""
    size = math.ceil(len(keys) / 2**depth)
    rows = (np.arange(size * 2**depth) % len(keys)).astype(np.int32)
    # Signs, whose sums are exact, so that every machine builds the same trees.
    bits = np.random.PCG64(tree).random_raw(keys.shape[1] * depth) & 1
    directions = bits.reshape(depth, keys.shape[1]).astype(np.float32) * 2 - 1
    heights = np.empty((depth, len(keys)), np.int16)
    for start in range(0, len(keys), _ROWS_AT_ONCE):
        part = slice(start, start + _ROWS_AT_ONCE)
        heights[:, part] = directions @ keys[part].astype(np.float32).T
    for level in range(depth):
        nodes = (heights[level][rows].astype(np.int64) << 32 | rows).reshape(2**level, -1)
        nodes.partition(nodes.shape[1] // 2, axis=1)
        rows = nodes.ravel().astype(np.int32)
    return np.sort(rows.reshape(-1, size), axis=1)


def _search_leaves(
    keys: NDArray[np.int8], owners: NDArray[np.int32], leaves: NDArray[np.int32]
) -> tuple[NDArray[np.int32], NDArray[np.int32], NDArray[np.float16]]:
    """The rows that have neighbours in their leaves, with those neighbours' owners and cosines."""
    vectors, leaf_owners = keys[leaves].astype(np.float32), owners[leaves]
    products = vectors @ np.ascontiguousarray(vectors.transpose(0, 2, 1))  # (leaves, size, size)
    products *= leaf_owners[:, :, None] > leaf_owners[:, None, :]
    least = _LEAST_COSINE * KEY_SCALE**2
    leaf, place = np.nonzero(products.max(axis=2) >= least)
    products, each = products[leaf, place], np.arange(len(leaf))
    near, cosines = np.empty((len(leaf), NEIGHBOURS), np.int32), np.empty((len(leaf), NEIGHBOURS), np.float16)
    for slot in range(NEIGHBOURS):
        nearest = products.argmax(axis=1)
        best = products[each, nearest]
        near[:, slot] = np.where(best >= least, leaf_owners[leaf, nearest], -1)
        cosines[:, slot] = best / KEY_SCALE**2
        products[each, nearest] = 0
    return leaves[leaf, place], near, cosines


def _best(
    found: NDArray[np.int32], cosines: NDArray[np.float16]
) -> tuple[NDArray[np.int32], NDArray[np.float16]]:
    """The nearest few of each row, each owner once."""
    order = np.argsort(-cosines.astype(np.float32), axis=1, kind="stable")
    found, cosines = np.take_along_axis(found, order, 1), np.take_along_axis(cosines, order, 1)
    for slot in range(1, found.shape[1]):
        found[(found[:, :slot] == found[:, slot, None]).any(axis=1), slot] = -1
    order = np.argsort(found < 0, axis=1, kind="stable")[:, :NEIGHBOURS]
    return np.take_along_axis(found, order, 1), np.take_along_axis(cosines, order, 1)
