"""Several datasets in one command, each with options of its own."""

import dataclasses
import itertools
import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from reelfeed import storage
from reelfeed.cache import Cache
from reelfeed.datasets import ScanSettings
from reelfeed.editing.plan import must_pack
from reelfeed.errors import SettingsError
from reelfeed.loading.mixing import Mix
from reelfeed.planning import BaseDataset, Plan, PlanSettings
from reelfeed.planning.defaults import overlaid
from reelfeed.scheduling.workload import BatchSizes, sizes_of_samples
from reelfeed.settings import (
    Settings,
    holding_unused,
    names_of,
    refuse_unknown,
    setting,
    warn_of_no_effect,
    warn_on_rank0,
)

__all__ = ["BatchSizes", "Datasets", "Entry", "Mix"]

T = TypeVar("T")
Datasets = storage.Data | Sequence[str | os.PathLike[str] | Mapping[str, Any]]

MOST_DATASETS = 100


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Share(Settings):
    weight: float | None = setting(None, "The dataset's share of the samples.", resume="data", above=0)
    batch_size: int | None = setting(
        None, "The most of its samples.", resume="data", minimum=1, maximum=2**31
    )


ENTRY_SETTINGS = (ScanSettings, PlanSettings, _Share)
_OF_A_LAUNCH = {each.name for each in dataclasses.fields(ScanSettings) if each.metadata["resume"] == "launch"}


@dataclasses.dataclass(frozen=True)
class Entry:
    """One dataset, and the options that were given for it alone."""

    data: str
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def over(self, shared: Mapping[str, Any]) -> dict[str, Any]:
        """Its options of scan and plan, with those of all datasets as their defaults."""
        merged = overlaid(shared, self.options)
        if self.options.get("regularization") and "holdout" not in self.options:
            merged.pop("holdout", None)  # The held-out loss is to measure what the run should learn.
        return {name: merged[name] for name in names_of(ScanSettings, PlanSettings) if name in merged}

    def to_remember(self) -> dict[str, Any]:
        """What decides its samples and batches, in JSON's types."""
        kept = {name: value for name, value in self.options.items() if name not in _OF_A_LAUNCH}
        return {name: list(value) if isinstance(value, tuple) else value for name, value in kept.items()}

    def folder(self, taken: Collection[str]) -> str:
        """A name for its own folder in a cache that it shares, which is none of those taken."""
        last = re.split(r"[/\\]", storage.absolute(self.data))[-1]
        name = "dataset-" + re.sub(r"[^\w.]+", "-", last.lower())[:40].strip("-.")
        names = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
        return next(each for each in names if each not in taken)


def read_entries(data: Datasets) -> tuple[Entry, ...]:
    """A list of tars is one dataset. Any other list has a dataset in each item."""
    if not isinstance(data, list | tuple) or all(map(_is_tar, data)):
        return (Entry(storage.as_text(data)),)  # type: ignore[arg-type]
    if len(data) > MOST_DATASETS:
        raise SettingsError(
            f"There are {len(data):,} datasets, and the limit is {MOST_DATASETS}. If the shell expanded a "
            "pattern, pass the folder of those files."
        )
    entries = []
    for number, item in enumerate(data, 1):
        try:
            entries.append(_read_entry(item))
        except SettingsError as error:
            raise SettingsError(f"Dataset {number}: {error}") from error
    places = [(storage.absolute(each.data), each.options) for each in entries]
    for number, entry in enumerate(entries):
        if places[number] in places[:number]:
            raise SettingsError(f"{entry.data} is listed twice. List it once, and give it repeats.")
    unweighted = [each.data for each in entries if "weight" not in each.options]
    if unweighted and len(unweighted) < len(entries):
        raise SettingsError(
            f"A weight is a share of all samples, and {unweighted[0]} has none. Give every dataset a weight, "
            "or use repeats."
        )
    return tuple(entries)


def _is_tar(item: object) -> bool:
    return isinstance(item, str | os.PathLike) and storage.is_tar_name(os.fspath(item))


def _read_entry(item: Any) -> Entry:
    if not isinstance(item, Mapping):
        return Entry(storage.as_text(item))
    options = {name: value for name, value in item.items() if value is not None}
    data = options.pop("data", None)
    refuse_unknown(options, names_of(*ENTRY_SETTINGS))
    if not data:
        raise SettingsError("it has no data. Name its folder or file under that key.")
    if options.keys() >= {"weight", "repeats"}:
        raise SettingsError("weight and repeats both set its share. Give only one.")
    checked = {name: value for cls in ENTRY_SETTINGS for name, value in cls.pick(options).given.items()}
    return Entry(storage.as_text(data), checked)


def name_folders(entries: Sequence[Entry], known: Sequence[str | None] = ()) -> list[str]:
    """A folder for each dataset. Those that are `known` keep theirs."""
    folders = list(known or [None] * len(entries))
    for number, entry in enumerate(entries):
        if folders[number] is None:
            folders[number] = entry.folder([each for each in folders if each])
    return [each or "" for each in folders]


def for_each(entries: Sequence[Entry], shared: Mapping[str, Any], work: Callable[[int], T]) -> list[T]:
    """`work` of each dataset's number. A shared option is warned of only if no dataset has a use for it."""
    if len(entries) == 1 and not entries[0].options:
        return [work(0)]
    sharing = {storage.absolute(each.data) for each in entries if "edits" not in each.options}
    if shared.get("edits") and len(sharing) > 1:
        warn_on_rank0(
            f"{len(sharing)} datasets share `edits`, so a row applies to the file of its path in each. "
            "To keep them apart, give each dataset edits of its own."
        )
    results, unused = [], []
    for number, entry in enumerate(entries):
        with holding_unused(entry.options) as reasons:
            try:
                results.append(work(number))
            except SettingsError as error:
                if entry.data in str(error):
                    raise
                raise SettingsError(*f"{storage.abridged(entry.data)}: {error}".split("\n")) from error
        for name in sorted(reasons.keys() & entry.options.keys()):
            warn_on_rank0(f"For {storage.abridged(entry.data)}, `{name}` has no effect {reasons.pop(name)}.")
        displaced = shared.keys() - (entry.over(shared).keys() - entry.options.keys())
        unused.append(dict.fromkeys(displaced, "") | reasons)
    for name in sorted(set(unused[0]).intersection(*unused)):
        if reason := next(filter(None, (each[name] for each in unused)), ""):
            warn_of_no_effect([name], reason)
    return results


def warn_of_overruled(entries: Sequence[Entry], asked: Mapping[str, Any]) -> None:
    """Of the options in `asked` that no dataset takes as its default."""
    names = [name for name in names_of(*ENTRY_SETTINGS) if asked.get(name) is not None]
    overruled = [
        name
        for name in names
        if all(name in each.options or name not in overlaid(asked, each.options) for each in entries)
    ]
    warn_of_no_effect(overruled, "because every dataset has its own")


def config_batch_sizes(dataset: BaseDataset, is_packed: bool) -> BatchSizes:
    """Those that a plan's TOML file gives."""
    if not isinstance(dataset, Plan):
        return None
    by_group = np.array([group.get("batch_size", 0) for group in dataset.catalog.groups])
    if not by_group.any():
        return None
    if is_packed or must_pack(dataset):
        warn_on_rank0(
            f"The batch_size in {dataset.catalog.data} is not honoured, because these samples are packed. "
            "Give `batch_size` or `batch_tokens`."
        )
        return None
    return _as_stretches(by_group[dataset.group_ids])


def carry_batch_sizes(sizes: BatchSizes, plan: BaseDataset, cache: BaseDataset) -> BatchSizes:
    """Those of a plan for its cache, which lacks any samples that failed."""
    if sizes is None or isinstance(sizes, int) or not isinstance(cache, Cache) or len(cache) == len(plan):
        return sizes
    from reelfeed.loading.notes import pair_samples  # It imports torch.

    planned, cached = pair_samples(plan, cache)
    return _as_stretches(sizes_of_samples(sizes)[planned[np.argsort(cached)]])


def _as_stretches(sizes: NDArray[Any]) -> BatchSizes:
    starts = np.flatnonzero(np.diff(sizes, prepend=-1))
    if len(starts) == 1:
        return int(sizes[0]) or None
    stretches: BatchSizes = np.column_stack([np.diff(starts, append=len(sizes)), sizes[starts]]).tolist()
    return stretches


def mix_of(entries: Sequence[Entry], datasets: Sequence[BaseDataset], sizes: Sequence[BatchSizes]) -> Mix:
    """`sizes` are the batch sizes that the datasets bring themselves. An entry's wins."""
    sizes = [entry.options.get("batch_size", own) for entry, own in zip(entries, sizes, strict=True)]
    return Mix(
        tuple(datasets),
        weights=tuple(each.options["weight"] for each in entries) if "weight" in entries[0].options else None,
        batch_sizes=tuple(sizes) if any(sizes) else None,
        names=tuple(storage.abridged(each.data) for each in entries) if len(entries) > 1 else None,
    )


def describe_shares(mix: Mix) -> list[str]:
    """A line for each of several datasets."""
    visits = mix.scheduled([each.workload() for each in mix.datasets]).visits_per_epoch
    sizes = mix.batch_sizes or [None] * len(visits)
    return [
        f"{name}: {count:,} of an epoch's {sum(visits):,} samples ({count / sum(visits):.0%})"
        + (f", in batches of up to {size}." if isinstance(size, int) else ".")
        for name, count, size in zip(mix.names or (), visits, sizes, strict=False)
    ]
