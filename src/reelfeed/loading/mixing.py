"""Several datasets as one."""

import dataclasses
import math
import posixpath
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from reelfeed.errors import SettingsError
from reelfeed.planning import BaseDataset
from reelfeed.scheduling import Mixture, Workload
from reelfeed.scheduling.workload import BatchSizes
from reelfeed.settings import Settings, setting


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Proportions(Settings):
    weights: tuple[float, ...] | None = setting(None, "Each dataset's share of the samples.", minimum=0)
    repeats: tuple[int, ...] | None = setting(None, "Cycles through each dataset in an epoch.", minimum=0)
    samples_per_epoch: int | None = setting(None, "Samples in an epoch.", minimum=1)


@dataclasses.dataclass(frozen=True)
class Mix:
    """What `mix` returns, for a `Loader` to read."""

    datasets: tuple[BaseDataset, ...]
    weights: tuple[float, ...] | None = None
    repeats: tuple[int, ...] | None = None
    samples_per_epoch: int | None = None
    batch_sizes: tuple[BatchSizes, ...] | None = None  # Only samples with equal ones share a batch.
    names: tuple[str, ...] | None = None  # They go before the paths of files, which may be alike.

    @property
    def is_editing(self) -> bool:
        return any(each.is_editing for each in self.datasets)

    def scheduled(self, workloads: Sequence[Workload]) -> Mixture:
        """The datasets' workloads in these proportions and batch sizes."""
        sizes = self.batch_sizes or [None] * len(workloads)
        sized = [each.with_batch_sizes(own) for each, own in zip(workloads, sizes, strict=True)]
        return Mixture(sized, self.weights, self.repeats, self.samples_per_epoch)


def mix(
    datasets: Iterable[BaseDataset],
    weights: Iterable[float] | None = None,
    samples_per_epoch: int | None = None,
    *,
    repeats: Iterable[int] | None = None,
) -> Mix:
    """Joins several datasets into one that a `Loader` reads, such as videos with a share of images.

    Each dataset is cycled through whole before any of its samples returns, and an epoch goes on where the
    last one stopped. A batch's `dataset_id` says which dataset each row came from.

    Args:
        datasets: Datasets of one kind: caches that one model encoded, or plans, or synthetic data.
        weights: Each dataset's share of the samples, in any unit. `[3, 1]` takes three quarters from the
            first, whatever the datasets' sizes.
        samples_per_epoch: The length of an epoch. The default is as many samples as the datasets hold, their
            repeats included.
        repeats: In place of `weights`, how many times an epoch goes through each dataset. The default is 1.

    Returns:
        The mix, to pass to `Loader` as its `data`.
    """
    if not isinstance(datasets, Iterable) or isinstance(datasets, str):
        raise SettingsError(f"mix takes a list of datasets, not {datasets!r}.")
    datasets = tuple(datasets)
    if not datasets or any(isinstance(dataset, Mix) for dataset in datasets):
        raise SettingsError("A mix needs at least one dataset, and holds no other mix. List them all in one.")
    given = _Proportions.from_options(
        {"weights": weights, "repeats": repeats, "samples_per_epoch": samples_per_epoch}
    )
    if given.weights is not None and given.repeats is not None:
        raise SettingsError("`weights` and `repeats` both set the datasets' shares. Give only one.")
    for name, values in (("weights", given.weights), ("repeats", given.repeats)):
        if values is not None and len(values) != len(datasets):
            raise SettingsError(
                f"There are {len(datasets)} datasets and {len(values)} {name}. Give one each."
            )
        if values is not None and not 0 < sum(values) < math.inf:
            raise SettingsError(f"`{name}` must be finite and not all 0, not {list(values)}.")
    return Mix(datasets, given.weights, given.repeats, given.samples_per_epoch)


def describe_rows(mix: Mix, batch: Mapping[str, Any]) -> list[dict[str, Any]]:
    """From the ids in a batch back to files and captions."""
    owners, ids = (np.array(batch[key].tolist(), np.int64) for key in ("dataset_id", "sample_id"))
    rows: list[dict[str, Any]] = [
        {"path": None, "start_seconds": None, "end_seconds": None, "captions": []} for _ in ids
    ]
    for owner in set(owners[ids >= 0].tolist()):
        mine = np.flatnonzero((owners == owner) & (ids >= 0))
        for row, description in zip(mine, mix.datasets[owner].describe(ids[mine]), strict=True):
            rows[row] = description
            if mix.names and description["path"]:
                rows[row] = description | {"path": posixpath.join(mix.names[owner], description["path"])}
    return rows
