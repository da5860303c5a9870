"""Finding texts among more texts than memory holds. Arrow's own look-ups copy them all into a hash table."""

import itertools

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from numpy.typing import NDArray

from reelfeed import tables
from reelfeed.tables import TableChunks, in_chunks, map_chunks


def index_in(wanted: pa.Array, keys: pa.Array) -> NDArray[np.int64]:
    """The first place of each wanted text among the keys. -1 if it is null, or not there."""
    if len(wanted) == wanted.null_count or len(keys) == keys.null_count:
        return np.full(len(wanted), -1)
    if len(keys) <= tables.CHUNK_ROWS:
        return np.array(pc.index_in(wanted, keys, skip_nulls=True).fill_null(-1), np.int64)
    # Places are found by 64-bit hashes. If the texts there differ, two hashes were equal by chance.
    tries = (_index_by_hash(wanted, keys, seed) for seed in itertools.count())
    return next(places for places in tries if places is not None)


def is_in(wanted: pa.Array, keys: pa.Array) -> pa.Array:
    return pa.array(index_in(wanted, keys) >= 0)


def distinct_places(texts: pa.Array) -> NDArray[np.int64]:
    """Where each text is first found."""
    return np.flatnonzero(index_in(texts, texts) == np.arange(len(texts)))


def look_up(wanted: pa.Array, keys: pa.Array, values: pa.Array) -> pa.ChunkedArray:
    """The value of each wanted key; null if the key is missing, or is there more than once."""
    places, counts = index_in(wanted, keys), np.bincount(index_in(keys, keys) + 1, minlength=1)
    places[counts[places + 1] > 1] = -1
    source = TableChunks(pa.table({"value": values}))

    def take(some: pa.Array) -> pa.Array:
        is_found = some.to_numpy() >= 0
        found = source.take(some.to_numpy()[is_found])[0]
        return found.take(pa.array(np.cumsum(is_found) - 1, mask=~is_found))

    return map_chunks(take, places)


def _index_by_hash(wanted: pa.Array, keys: pa.Array, seed: int) -> NDArray[np.int64] | None:
    source = TableChunks(table := pa.table({"text": keys}))
    hashes = np.concatenate([_hashes(chunk[0], seed) for chunk in in_chunks(table)])
    order = np.argsort(hashes, kind="stable")
    hashes.sort()
    places, start = np.full(len(wanted), -1), 0
    for chunk in in_chunks(pa.table({"text": wanted})):
        own = _hashes(chunk[0], seed)
        near = np.minimum(hashes.searchsorted(own), len(hashes) - 1)
        hits = np.flatnonzero((hashes[near] == own) & chunk[0].is_valid().to_numpy())
        places[start + hits] = found = order[near[hits]]
        if not pc.all(
            pc.equal(source.take(found)[0], chunk[0].take(hits)).fill_null(False), min_count=0
        ).as_py():
            return None
        start += len(chunk)
    return places


def _hashes(texts: pa.ChunkedArray, seed: int) -> NDArray[np.uint64]:
    data = texts.cast(pa.binary()).fill_null(b"\xff").to_numpy()  # No text has that byte.
    return np.fromiter(map(xxhash.xxh3_64_intdigest, data, itertools.repeat(seed)), np.uint64, len(data))
