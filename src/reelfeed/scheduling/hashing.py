"""Counter-based random numbers: each is a pure function of a seed and a name or a counter.

NumPy and torch may change their streams between releases, and a resumed run must not change with them.
"""

import hashlib

import numpy as np
from numpy.typing import ArrayLike, NDArray

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_ROUNDS = ((30, np.uint64(0xBF58476D1CE4E5B9)), (27, np.uint64(0x94D049BB133111EB)))
_BLOCK = 1 << 15  # Small enough that every round works in the CPU's cache.


def random_bits(seeds: ArrayLike, counters: ArrayLike) -> NDArray[np.uint64]:
    """Output number `counter` of the SplitMix64 generator that starts at `seed`. The two broadcast."""
    bits = np.empty(np.broadcast(seeds, counters).shape, np.uint64)
    np.add(counters, 1, out=bits, dtype=np.uint64, casting="unsafe")
    bits *= _GOLDEN
    np.add(bits, np.asarray(seeds), out=bits, dtype=np.uint64, casting="unsafe")
    flat = bits.reshape(-1)
    for start in range(0, len(flat), _BLOCK):
        block = flat[start : start + _BLOCK]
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


def permutation(seed: ArrayLike, count: int) -> NDArray[np.int64]:
    """A random order of `range(count)`."""
    return order_by(random_bits(seed, np.arange(count)))


def order_by(keys: NDArray[np.uint64]) -> NDArray[np.int64]:
    """An argsort along the last axis that ignores the keys' lowest bits, and uses up `keys`.

    With the index in those bits, a plain sort does the job, several times as fast and in place.
    """
    count = keys.shape[-1]
    low_bits = np.uint64((1 << count.bit_length()) - 1)
    keys &= ~low_bits
    keys |= np.arange(count, dtype=np.min_scalar_type(count))
    keys.sort()
    keys &= low_bits
    return keys.view(np.int64)
