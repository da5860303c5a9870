"""Counter-based random numbers: each is a pure function of a seed and a name or a counter.

NumPy and torch may change their streams between releases, and a resumed run must not change with them.
"""

import hashlib

import numpy as np
from numpy.typing import ArrayLike, NDArray

from reelfeed.scheduling.blocks import blocks, order_by

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_ROUNDS = ((30, np.uint64(0xBF58476D1CE4E5B9)), (27, np.uint64(0x94D049BB133111EB)))


def random_bits(seeds: ArrayLike, counters: ArrayLike) -> NDArray[np.uint64]:
    """Output number `counter` of the SplitMix64 generator that starts at `seed`. The two broadcast."""
    bits = np.empty(np.broadcast(seeds, counters).shape, np.uint64)
    np.add(counters, 1, out=bits, dtype=np.uint64, casting="unsafe")
    bits *= _GOLDEN
    np.add(bits, np.asarray(seeds), out=bits, dtype=np.uint64, casting="unsafe")
    flat = bits.reshape(-1)
    for part in blocks(len(flat)):
        block = flat[part]
        for shift, factor in _ROUNDS:
            block ^= block >> shift
            block *= factor
        block ^= block >> 31
    return bits


def count_seeds(seeds: ArrayLike, counters: ArrayLike) -> NDArray[np.int64]:
    """Non-negative seed number `counter` of each seed. The two broadcast."""
    bits = random_bits(seeds, counters)
    bits >>= 1
    return bits.view(np.int64)


def derive_seeds(seeds: ArrayLike, stream: str) -> NDArray[np.int64]:
    """A non-negative seed for each of `seeds`, unrelated to those of any other stream."""
    counter = int.from_bytes(hashlib.blake2b(stream.encode(), digest_size=7).digest(), "little")
    return count_seeds(seeds, counter)


def uniform(seeds: ArrayLike, stream: str) -> NDArray[np.float64]:
    """A number in [0, 1) for each of `seeds`, unrelated to those of any other stream."""
    return np.asarray((derive_seeds(seeds, stream) >> 10) * 2.0**-53)


def permutation(seed: ArrayLike, count: int) -> NDArray[np.int32]:
    """A random order of `range(count)`."""
    return order_by((random_bits(seed, np.arange(part.start, part.stop)) for part in blocks(count)), 1, count)
