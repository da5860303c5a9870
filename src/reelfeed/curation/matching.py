"""Decides whether two stills show the same thing, and makes the short keys by which to find such pairs.

Pictures are compared by their relief: what is left when the local brightness and contrast are taken out. It
survives recolouring. A busy picture may differ in a small part, as under a logo. A plain one, such as text on
white, is told from its like by just such a part, so it may differ only in one corner.
"""

import functools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from reelfeed.curation.fingerprints import VIEW_BYTES, Stills
from reelfeed.curation.tints import differ_in_colour

Pictures = NDArray[np.float32]  # (P, side, side)

KEY_SCALE = 127
_KEY_FREQUENCIES = 8
KEY_SIZE = _KEY_FREQUENCIES**2

FLAT_LEVELS = 5  # A picture whose levels span no more than this shows nothing to be known by.
_NOISE_LEVELS = 0.7
_DETAIL_PIXELS = 1.33
_PLAIN_SHARE = 0.45
_SPARSE_SHARE = 0.85
_LEAST_AGREEMENT = 0.9
_LEAST_MIDDLE_AGREEMENT = 0.8
_MOST_CHANGED_SHARE = 0.12
_COARSE_AGREEMENTS = (0.55, 0.7, 0.75)
_MOST_SHIFT_SHARE = 0.09
_PLAIN_TOLERANCE = 0.04  # of a picture's range of levels
_CLOSE_UP_TOLERANCE = 0.15
_MOVED_SHARE = 0.2
_MOVED_TOLERANCE = 0.22
_CORNER_SHARE = 0.32


def make_keys(pictures: Pictures) -> NDArray[np.int8]:
    """Vectors (P, KEY_SIZE) of length KEY_SCALE, which lie close for copies. A flat picture's is zero."""
    side = pictures.shape[1]
    waves = _waves(side)
    keys = (waves @ relief(pictures, side / 6) @ waves.T).reshape(len(pictures), KEY_SIZE)
    keys *= KEY_SCALE / np.linalg.norm(keys, axis=1, keepdims=True).clip(min=1e-6)
    keys[np.ptp(pictures, axis=(1, 2)) <= FLAT_LEVELS] = 0
    return np.rint(keys).astype(np.int8)


def are_same_stills(first: Sequence[bytes], second: Sequence[bytes]) -> NDArray[np.bool_]:
    """Compares two lists of fingerprints pair by pair."""
    a, b = Stills.from_bytes(first), Stills.from_bytes(second)
    same = _match(a, b, np.arange(len(first)), _PLAIN_TOLERANCE)
    view_counts = np.array([[len(views) // VIEW_BYTES for views in side] for side in (first, second)])
    # Only the whole pictures show that both subjects stand on a plain ground.
    is_recoloured = _are_recoloured(a, b, same | (view_counts.min(axis=0) == 2))
    if view_counts.max() < 2:
        return same & ~is_recoloured

    near_a, near_b = Stills.from_bytes(first, close_up=True), Stills.from_bytes(second, close_up=True)
    # Busy pictures are the same whatever margins they have.
    is_busy = np.maximum(near_a.plain_shares, near_b.plain_shares) < _PLAIN_SHARE
    asked = np.flatnonzero(~same & is_busy & (view_counts.max(axis=0) == 2))
    # Small print shows only from close by. A logo spoils a close-up, since it lies in the margin.
    is_sparse = np.minimum(a.plain_shares, b.plain_shares) >= _SPARSE_SHARE
    doubted = np.flatnonzero(same & is_sparse & (view_counts.min(axis=0) == 2))
    doubted = doubted[_compare(a.pictures[doubted], b.pictures[doubted])[1] < 0.01]
    same[asked] = _match(near_a, near_b, asked, _PLAIN_TOLERANCE)
    same[doubted] = _match(near_a, near_b, doubted, _CLOSE_UP_TOLERANCE, is_plain=True)
    is_seen_close = same & np.isin(np.arange(len(same)), [*asked, *doubted])
    return same & ~is_recoloured & ~_are_recoloured(near_a, near_b, is_seen_close)


def _are_recoloured(a: Stills, b: Stills, among: NDArray[np.bool_]) -> NDArray[np.bool_]:
    recoloured = among.copy()
    if among.any():
        is_plain = np.maximum(a.plain_shares, b.plain_shares) >= _PLAIN_SHARE
        recoloured[among] = differ_in_colour(a.tints[among], b.tints[among], is_plain[among])
    return recoloured


def _match(
    first: Stills, second: Stills, pairs: NDArray[np.intp], plain_tolerance: float, is_plain: bool = False
) -> NDArray[np.bool_]:
    """Whether some of the pairs are alike as they are, or after a small move."""
    if not len(pairs):
        return np.zeros(0, bool)
    a, b = first.pictures[pairs], second.pictures[pairs]
    plain_shares = np.maximum(first.plain_shares[pairs], second.plain_shares[pairs]).clip(min=is_plain)
    tolerances = np.where(plain_shares >= _PLAIN_SHARE, plain_tolerance, np.inf)
    same, changed_shares = _are_alike(a, b, tolerances)
    rest = np.flatnonzero(~same)
    if len(rest):
        # Moving is inexact, which is allowed for where much was out of place. A shared template never is.
        tolerances[(changed_shares > _MOVED_SHARE) & (plain_shares < _SPARSE_SHARE)] += _MOVED_TOLERANCE
        near, moved = _align(np.stack([a[rest], b[rest]]))
        same[rest[near]] = _are_alike(moved[0], moved[1], tolerances[rest[near]])[0]
    return same


def _are_alike(
    a: Pictures, b: Pictures, tolerances: NDArray[np.float64]
) -> tuple[NDArray[np.bool_], NDArray[np.float32]]:
    """Also gives the share of each pair that differs. A finite tolerance limits a pair's misfit."""
    agreement, changed_shares, middle_agreement = _compare(a, b)
    alike = (agreement >= _LEAST_AGREEMENT) & (changed_shares <= _MOST_CHANGED_SHARE)
    alike &= middle_agreement >= _LEAST_MIDDLE_AGREEMENT
    doubtful = np.flatnonzero(alike & np.isfinite(tolerances))
    if len(doubtful):
        alike[doubtful] = plain_misfit(a[doubtful], b[doubtful]) <= tolerances[doubtful]
    return alike, changed_shares


def shared_relief(a: Pictures, b: Pictures, noise_levels: float) -> tuple[Pictures, Pictures]:
    """How much relief pairs share around each spot, and how much they have. Equal pictures share it all."""
    a, b = relief(a, _DETAIL_PIXELS, noise_levels), relief(b, _DETAIL_PIXELS, noise_levels)
    return _blur(2 * a * b, _DETAIL_PIXELS), _blur(a * a + b * b, _DETAIL_PIXELS)


def _compare(a: Pictures, b: Pictures) -> tuple[NDArray[np.float32], ...]:
    """How well pairs' reliefs agree where they do, up to 1, and the share of them where they do not.

    Last is how well they agree in the middle, where a change is more likely of the subject than a logo.
    """
    shared, energy = shared_relief(a, b, _NOISE_LEVELS)
    is_changed = energy - shared > 0.5 * energy + 0.1
    total = energy.sum(axis=(1, 2))
    kept = (energy * ~is_changed).sum(axis=(1, 2))
    # The constant keeps pictures without relief, such as two gradients, from agreeing.
    agreement = (shared * ~is_changed).sum(axis=(1, 2)) / (kept + 3)
    middle = np.s_[:, 7:-7, 7:-7]
    middle_agreement = (shared[middle].sum(axis=(1, 2)) + 10) / (energy[middle].sum(axis=(1, 2)) + 10)
    return agreement, 1 - kept / total.clip(min=1e-6), middle_agreement


def plain_misfit(a: Pictures, b: Pictures) -> NDArray[np.float32]:
    """The largest difference outside one corner that no change of tone explains, as a share of the range."""
    count, side = a.shape[:2]
    details = [(pictures - _blur(pictures, 1.0, keeps_slopes=True)).reshape(count, -1) for pictures in (a, b)]
    a, b = a.reshape(count, -1), b.reshape(count, -1)
    corners = _corners(side)  # (4, pixels)
    rough = np.abs(_standard(a) - _standard(b))
    corner = corners[((rough * rough) @ corners.T.astype(np.float32)).argmax(axis=1)]  # (P, pixels)
    # A logo adds to its corner. Where both have as much, as with two page numbers, nothing is excused.
    marks = np.stack([(np.abs(detail) * corner).sum(axis=1) for detail in details])
    outside = ~(corner & (marks.max(axis=0) > 1.15 * marks.min(axis=0) + side / 2)[:, None])

    x = _standard(b, outside)
    x /= (np.abs(x) * outside).max(axis=1, keepdims=True).clip(min=1e-6)
    x = x.clip(-1, 1)
    terms = np.stack([np.ones_like(x), x, x * x, x * x * x], axis=1)  # (P, 4, pixels)
    weighted = terms * outside[:, None]
    curve = np.linalg.solve(weighted @ terms.transpose(0, 2, 1) + 1e-3 * np.eye(4), weighted @ a[:, :, None])
    errors = np.abs((curve.astype(np.float32) * terms).sum(axis=1) - a) - 2 * _NOISE_LEVELS
    span = (np.where(outside, a, -np.inf).max(axis=1) - np.where(outside, a, np.inf).min(axis=1)).clip(
        min=1e-6
    )
    misfit = (errors * outside).max(axis=1) / span
    return np.where(span > FLAT_LEVELS, misfit, 1).astype(np.float32)


def _standard(pixels: NDArray[np.float32], where: NDArray[np.bool_] | None = None) -> NDArray[np.float32]:
    weights = np.ones_like(pixels) if where is None else where.astype(np.float32)
    weights /= weights.sum(axis=1, keepdims=True)
    centred = pixels - (pixels * weights).sum(axis=1, keepdims=True)
    return np.asarray(centred / ((np.abs(centred) * weights).sum(axis=1, keepdims=True) + 1e-3))


def _align(pairs: NDArray[np.float32]) -> tuple[NDArray[np.intp], NDArray[np.float32]]:
    """Which pairs (2, P, side, side) a small move may bring together, and those pairs moved."""
    side = pairs.shape[-1]
    rows = pairs[..., ::2, :] + pairs[..., 1::2, :]
    coarse = relief(np.asarray((rows[..., ::2] + rows[..., 1::2]) / 4, np.float32), side / 12)
    coarse, chosen = _blur(coarse, 0.6), np.arange(pairs.shape[1])
    move = np.zeros((len(chosen), 2, 3), np.float32)
    # Most pairs are not copies, and are given up while that is cheap.
    for least_agreement in _COARSE_AGREEMENTS:
        moved = _warp(coarse[:, chosen], move) if move.any() else coarse[:, chosen]
        shared, energy = (2 * moved[0] * moved[1]).sum(axis=(1, 2)), (moved * moved).sum(axis=(0, 2, 3))
        is_close = shared > least_agreement * energy
        if not is_close.any():
            return chosen[:0], pairs[:, :0]
        chosen, move = chosen[is_close], move[is_close] + _further_move(moved[:, is_close])
    pairs = pairs[:, chosen]
    fine, move = relief(pairs, side / 10), 2 * move
    for _ in range(2):
        move += _further_move(_warp(fine, move))
    is_near = np.abs(move).sum(axis=2).max(axis=1) <= _MOST_SHIFT_SHARE * side
    return chosen[is_near], _warp(pairs, move)[:, is_near]


def _further_move(pairs: NDArray[np.float32]) -> NDArray[np.float32]:
    """One step of Lucas and Kanade's method: pixels (P, 2, 3) down and across, for each of `_basis`."""
    _, count, side, _ = pairs.shape
    error = (pairs[0] - pairs[1]).reshape(count, 1, -1)
    slopes = np.stack(np.gradient((pairs[0] + pairs[1]) / 2, axis=(1, 2)), axis=1).reshape(count, 2, 1, -1)
    jacobian = (slopes * _basis(side)).reshape(count, 6, -1)
    # What differs most, such as a logo, gets the least say.
    weighted = jacobian / (1 + error**2 / (2 * (error**2).mean(axis=2, keepdims=True) + 1e-3))
    normal = weighted @ jacobian.transpose(0, 2, 1) + 0.1 * np.eye(6, dtype=np.float32)
    return (
        np.linalg.solve(normal, weighted @ error.transpose(0, 2, 1)).astype(np.float32).reshape(count, 2, 3)
    )


def _warp(pairs: NDArray[np.float32], move: NDArray[np.float32]) -> NDArray[np.float32]:
    """Moves both pictures of pairs (2, P, side, side) half the way, so that both are blurred alike."""
    _, count, side, _ = pairs.shape
    grid = np.indices((side, side), np.float32).reshape(2, -1)
    half = move @ _basis(side) / 2  # (P, 2, pixels)
    # Where either would leave its picture, both stop at the same spot of the scene.
    room = np.abs(half).clip(max=side / 4)
    middle = np.minimum(np.maximum(grid, room), side - 1.001 - room)
    places = np.stack([middle - half, middle + half]).clip(0, side - 1.001)
    whole = np.floor(places)
    down, across = (places - whole).transpose(2, 0, 1, 3)
    starts = np.arange(2 * count).reshape(2, count, 1) * side**2
    index, flat = (whole[:, :, 0] * side + whole[:, :, 1]).astype(np.intp) + starts, pairs.ravel()
    upper, lower = flat.take(index), flat[side:].take(index)
    upper += (flat[1:].take(index) - upper) * across
    lower += (flat[side + 1 :].take(index) - lower) * across
    return np.asarray(upper + (lower - upper) * down).reshape(pairs.shape)


def relief(pictures: Pictures, radius: float, noise_levels: float = _NOISE_LEVELS) -> Pictures:
    detail = pictures - _blur(pictures, radius, keeps_slopes=True)
    energy = detail * detail
    # Without a floor, the noise of a clear sky would count as much as a face.
    floor = 0.1 * np.abs(detail).mean(axis=(-2, -1), keepdims=True) ** 2 + noise_levels**2
    return np.asarray(detail / np.sqrt(_blur(energy, radius) + floor))


def _blur(pictures: Pictures, radius: float, keeps_slopes: bool = False) -> Pictures:
    if not radius:
        return pictures
    side = pictures.shape[-1]
    matrix = _blurrer(side, radius, keeps_slopes)
    return np.asarray(matrix @ (pictures.reshape(-1, side) @ matrix.T).reshape(pictures.shape))


@functools.cache
def _blurrer(side: int, radius: float, keeps_slopes: bool) -> NDArray[np.float32]:
    distances = (np.arange(side) - np.arange(side)[:, None]) / radius
    weights = np.exp(-(distances**2) / 2) * (np.abs(distances) < 4)
    if keeps_slopes:  # A line is fitted, so that a gradient has no relief even at the rim.
        first, second = ((weights * distances**power).sum(axis=1, keepdims=True) for power in (1, 2))
        weights *= second - first * distances
    return np.asarray(weights / weights.sum(axis=1, keepdims=True), np.float32)


@functools.cache
def _waves(side: int) -> NDArray[np.float32]:
    """The slowest waves (frequencies, side). They fade at the rim, where logos are and crops differ most."""
    places = (np.arange(side) + 0.5) / side
    return np.sin(np.pi * places * np.arange(1, _KEY_FREQUENCIES + 1)[:, None]).astype(np.float32)


@functools.cache
def _basis(side: int) -> NDArray[np.float32]:
    down, across = np.indices((side, side), np.float32).reshape(2, -1) / (side - 1) * 2 - 1
    return np.stack([np.ones_like(down), down, across])


@functools.cache
def _corners(side: int) -> NDArray[np.bool_]:
    near = np.arange(side) < _CORNER_SHARE * side
    ends = (near, near[::-1])
    return np.stack([np.outer(rows, columns).ravel() for rows in ends for columns in ends])
