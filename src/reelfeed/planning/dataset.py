"""What a plan, a cache and synthetic data have in common."""

import abc
from typing import Any, cast

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike, NDArray

from reelfeed.errors import SettingsError
from reelfeed.families import ModelSpec
from reelfeed.planning.arrays import Computed
from reelfeed.scheduling import Storage, Workload
from reelfeed.scheduling.blocks import Integers

_PATCH_PIXELS = 16  # Without a model, a token is a square of this side in one frame.


class BaseDataset(abc.ABC):
    """Numbered samples, each of a known shape."""

    spec: ModelSpec | None
    buckets: NDArray[np.int64]
    """(K, 3) of frames, height and width, in pixels."""
    bucket_ids: NDArray[np.int32]
    """(N,): each sample's row in `buckets`."""
    repeats: NDArray[np.int32]
    """(N,): how often an epoch visits each sample."""
    held_out: NDArray[np.bool_]
    """(N,): whether `holdout` keeps each sample out of training."""
    parent: "BaseDataset | None" = None
    """Of a view: the whole dataset, which is no view itself. None for any other."""
    parent_ids: NDArray[np.int32] | None = None
    """Of a view: (N,), its samples' numbers in `parent`, which rise."""

    @property
    def sample_keys(self) -> NDArray[np.int64]:
        """(N,): a number that a clip has in every plan and cache. Indexing it costs only those samples."""
        return cast(NDArray[np.int64], Computed(len(self)))  # Without files, only its place names a sample.

    @property
    def column_types(self) -> dict[str, pa.DataType]:
        """The user's columns, by their names in a batch."""
        return {}

    def read_columns(self, sample_ids: NDArray[np.int64]) -> pa.Table:
        """Those columns, in that order, for some samples."""
        raise NotImplementedError

    @property
    def is_editing(self) -> bool:
        """Whether samples have source media beside their targets. Such samples are always packed."""
        return False

    def __len__(self) -> int:
        return len(self.bucket_ids)

    @property
    @abc.abstractmethod
    def fingerprint(self) -> str:
        """Changes whenever the samples do."""

    @abc.abstractmethod
    def describe(self, sample_ids: ArrayLike) -> list[dict[str, Any]]:
        """Each sample's `path`, `start_seconds`, `end_seconds` and `captions`."""

    def checked_ids(self, sample_ids: ArrayLike) -> NDArray[np.int64]:
        ids = np.asarray(sample_ids, np.int64).reshape(-1)
        for wrong in ids[(ids < 0) | (ids >= len(self))]:
            raise SettingsError(
                f"There is no sample {wrong}: ids run from 0 to {len(self) - 1}, and -1 is a filler's."
            )
        return ids

    def describe_storage(self) -> Storage:
        """How the samples lie in their files, for `shuffle="shards"`."""
        return Storage(sample_bytes=0)

    def workload(self, split: str = "train") -> Workload:
        """What the schedule needs to know. A held-out sample is visited once, whatever its repeats."""
        frames, height, width = self.buckets.T
        if self.spec is None:
            tokens = frames * -(-height // _PATCH_PIXELS) * -(-width // _PATCH_PIXELS)
        else:
            tokens = self.spec.num_tokens(frames, height, width)
        repeats: Integers = self.held_out.view(np.uint8)
        if split == "train":  # In as few bytes as will do, since there may be 100 million.
            repeats = self.repeats.astype(np.min_scalar_type(self.repeats.max(initial=0)))
            repeats[self.held_out] = 0
        return Workload(
            bucket_ids=self.bucket_ids,
            tokens=tokens,
            cost=self.spec.flops(tokens) if self.spec else tokens.astype(np.float64),
            repeats=repeats,
            shapes=self.buckets,
        )
