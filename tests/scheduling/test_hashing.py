import numpy as np

from reelfeed.scheduling import count_seeds, derive_seeds, uniform
from reelfeed.scheduling.hashing import permutation, random_bits


def splitmix64(state, count):
    for _ in range(count):
        state = (state + 0x9E3779B97F4A7C15) % 2**64
        bits = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % 2**64
        yield bits ^ bits >> 31


def test_bits_are_those_of_splitmix64():
    for seed in (0, 1234567, 2**63 + 5, 2**64 - 1):
        assert random_bits(seed, np.arange(40_000)).tolist() == list(splitmix64(seed, 40_000))


def test_a_seed_gives_the_same_alone_as_in_an_array():
    seeds = np.array([[3, 2**62], [0, 77]])
    assert derive_seeds(seeds, "crop")[0, 1] == derive_seeds(2**62, "crop") >= 0
    assert uniform(seeds, "crop")[1, 1] == uniform(77, "crop")
    assert (count_seeds(seeds[..., None], np.arange(3))[1, 1] == count_seeds(77, np.arange(3))).all()


def test_streams_are_uniform_and_unrelated():
    seeds = np.arange(100_000)
    crop, flip = uniform(seeds, "crop"), uniform(seeds, "flip")
    assert crop.min() >= 0 and crop.max() < 1
    assert np.abs(np.histogram2d(crop, flip, bins=5)[0] / 4000 - 1).max() < 0.07
    assert abs(np.corrcoef(crop[1:], crop[:-1])[0, 1]) < 0.015


def test_every_order_is_equally_likely():
    orders = [tuple(permutation(seed, 3)) for seed in range(3000)]
    counts = np.unique(orders, axis=0, return_counts=True)[1]
    assert len(counts) == 6 and np.abs(counts / 500 - 1).max() < 0.15
