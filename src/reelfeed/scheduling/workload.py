"""All that a schedule knows of its data: each sample's bucket, and how often it is due."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from reelfeed.errors import SettingsError
from reelfeed.scheduling.blocks import Integers, blocks

MAX_VISITS_PER_EPOCH = 2**31 - 1
_LEAST_SAMPLE_BYTES = 32 << 10  # Holding a sample has its own cost, however small it is.

BatchSizes = int | Sequence[Sequence[int]] | None
"""A dataset's own batch size, or pairs of a number of samples and their size. 0 and None are the loader's."""


@dataclass(frozen=True, eq=False)
class Workload:
    """One dataset of N samples in K buckets. Samples of one bucket can be stacked."""

    bucket_ids: Integers  # (N,)
    tokens: Integers  # (K,) of one sample
    cost: NDArray[Any]  # (K,) of one sample, in any unit
    repeats: Integers | None  # (N,) visits in one cycle through the dataset; 0 is never, None is once
    shapes: Integers  # (K, 3) of frames, height, width; further columns keep more buckets apart
    # For samples whose size is drawn anew at each visit: (sample ids, visit seeds) -> bucket ids.
    # `bucket_ids` then holds the largest bucket that each sample can fall in.
    visit_buckets: Callable[[NDArray[np.int64], NDArray[np.int64]], Integers] | None = None

    batch_sizes: Integers | None = None  # (K,) where a bucket has its own, and else 0

    def with_batch_sizes(self, sizes: BatchSizes) -> "Workload":
        """Samples of one bucket get a bucket for each batch size among them."""
        if sizes is None or isinstance(sizes, int):
            return replace(self, batch_sizes=np.full(len(self.tokens), sizes)) if sizes else self
        distinct, places = np.unique(sizes_of_samples(sizes), return_inverse=True)
        rows = np.tile(np.arange(len(self.tokens)), len(distinct))
        draw, count = self.visit_buckets, len(self.tokens)
        return replace(
            self,
            visit_buckets=(lambda ids, seeds: places[ids] * count + draw(ids, seeds)) if draw else None,
            bucket_ids=(places * len(self.tokens) + self.bucket_ids).astype(np.int32),
            tokens=self.tokens[rows],
            cost=self.cost[rows],
            shapes=self.shapes[rows],
            batch_sizes=distinct.repeat(len(self.tokens)),
        )

    @cached_property
    def cycle_length(self) -> int:
        return len(self.bucket_ids) if self.repeats is None else int(self.repeats.sum(dtype=np.int64))


def sizes_of_samples(stretches: Sequence[Sequence[int]]) -> NDArray[np.int64]:
    counts, sizes = np.transpose(stretches)
    return np.asarray(sizes.repeat(counts), np.int64)


class Storage(NamedTuple):
    """How a dataset's samples lie in its files."""

    sample_bytes: float  # the mean; samples that share a file share its bytes
    order: Integers | None = None  # (N,) the samples as they lie; None if that is by their numbers


class Runs(NamedTuple):
    """What `shuffle="shards"` goes by. A run is a stretch of samples that lie side by side."""

    buffer_bytes: int
    storages: Sequence[Storage]  # one for each dataset

    def count_in_buffer(self, weights: ArrayLike) -> float:
        """How many samples fill the buffer, when the datasets come in these proportions."""
        sizes = [max(storage.sample_bytes, _LEAST_SAMPLE_BYTES) for storage in self.storages]
        return self.buffer_bytes / float(np.average(sizes, weights=np.asarray(weights)))


class Mixture:
    """Datasets that are scheduled together. Equal buckets of different datasets become one."""

    def __init__(
        self,
        workloads: Sequence[Workload],
        weights: Sequence[float] | None = None,
        repeats: Sequence[int] | None = None,
        samples_per_epoch: int | None = None,
    ) -> None:
        self.workloads = tuple(workloads)
        self.visits_per_epoch = _share_out(self.workloads, weights, repeats, samples_per_epoch)

        width = max(each.shapes.shape[1] for each in workloads)
        rows = [
            np.column_stack(
                [
                    np.pad(each.shapes, [(0, 0), (0, width - each.shapes.shape[1])]),
                    each.tokens,
                    each.cost,
                    0 * each.tokens if each.batch_sizes is None else each.batch_sizes,
                ]
            ).astype(float)
            for each in workloads
        ]
        buckets, merged_ids = np.unique(np.concatenate(rows), axis=0, return_inverse=True)
        self.shapes = buckets[:, :-3].astype(np.int64)
        self.tokens = buckets[:, -3].astype(np.int64)
        self.cost = buckets[:, -2]
        self.batch_sizes = buckets[:, -1].astype(np.int64)  # 0 where the settings decide
        # NumPy sorts integers of up to 16 bits by radix, in linear time.
        merged_ids = merged_ids.reshape(-1).astype(np.min_scalar_type(len(buckets)))
        self.merged_ids = np.split(merged_ids, np.cumsum([len(each) for each in rows])[:-1])

    @property
    def is_same_every_epoch(self) -> bool:
        """Whether each bucket is visited equally often in all epochs."""
        return all(
            count == 0 or (count % workload.cycle_length == 0 and workload.visit_buckets is None)
            for workload, count in zip(self.workloads, self.visits_per_epoch, strict=True)
        )

    def count_samples(self) -> NDArray[np.int64]:
        """(K,) samples in each bucket that some epoch visits."""
        counts = np.zeros(len(self.tokens), np.int64)
        for workload, merged_ids, due in zip(
            self.workloads, self.merged_ids, self.visits_per_epoch, strict=True
        ):
            if due:
                for block in blocks(len(workload.bucket_ids)):
                    ids = workload.bucket_ids[block]
                    ids = ids if workload.repeats is None else ids[workload.repeats[block] > 0]
                    np.add.at(counts, merged_ids, np.bincount(ids, minlength=len(merged_ids)))
        return counts


def _share_out(
    workloads: Sequence[Workload],
    weights: Sequence[float] | None,
    repeats: Sequence[int] | None,
    samples_per_epoch: int | None,
) -> tuple[int, ...]:
    """Visits to each dataset in one epoch, rounded by largest remainder."""
    lengths = [workload.cycle_length for workload in workloads]
    sizes = [length * count for length, count in zip(lengths, repeats or [1] * len(lengths), strict=True)]
    if not any(sizes):
        raise SettingsError(
            "There is no sample to load: all are held out or have 0 repeats. Change holdout or repeats."
        )
    total = samples_per_epoch or sum(sizes)
    if max(total, *lengths) > MAX_VISITS_PER_EPOCH:
        raise SettingsError(
            f"An epoch or dataset of {max(total, *lengths):,} samples is over the limit of "
            f"{MAX_VISITS_PER_EPOCH:,}. Lower `repeats` or `samples_per_epoch`, and run more epochs."
        )

    shares = [Fraction(share) for share in weights or sizes]
    scale = total / sum(shares)
    counts = [math.floor(share * scale) for share in shares]
    by_remainder = sorted(range(len(shares)), key=lambda index: counts[index] - shares[index] * scale)
    for index in by_remainder[: total - sum(counts)]:
        counts[index] += 1

    for index, share in enumerate(shares):
        if share and not lengths[index]:
            raise SettingsError(f"Dataset {index} of the mix has a weight but no samples. Leave it out.")
        if share and not counts[index]:
            raise SettingsError(
                f"Dataset {index} of the mix gets none of an epoch's {total} samples. Raise its weight, "
                f"or set `samples_per_epoch` to {math.ceil(sum(shares) / share)} or more."
            )
    return tuple(counts)
