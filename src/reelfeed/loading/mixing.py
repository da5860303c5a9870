"""Several datasets as one."""

import dataclasses
import math
from collections.abc import Iterable

from reelfeed.errors import SettingsError
from reelfeed.planning import BaseDataset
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


def mix(
    datasets: Iterable[BaseDataset],
    weights: Iterable[float] | None = None,
    samples_per_epoch: int | None = None,
    *,
    repeats: Iterable[int] | None = None,
) -> Mix:
    """Joins datasets of one kind. Each is cycled through whole before any of its samples returns.

    `weights` are shares of samples, in any unit. `repeats` instead count cycles through each dataset in an
    epoch; the default is one. An epoch has `samples_per_epoch` samples, by default as many as the datasets
    hold, and the next one goes on where it stopped.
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
        raise SettingsError("weights and repeats both set the datasets' shares. Give only one.")
    for name, values in (("weights", given.weights), ("repeats", given.repeats)):
        if values is not None and len(values) != len(datasets):
            raise SettingsError(
                f"There are {len(datasets)} datasets and {len(values)} {name}. Give one each."
            )
        if values is not None and not 0 < sum(values) < math.inf:
            raise SettingsError(f"{name} must be finite and not all 0, not {list(values)}.")
    return Mix(datasets, given.weights, given.repeats, given.samples_per_epoch)
