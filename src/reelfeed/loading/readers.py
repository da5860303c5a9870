"""Which reader serves which kind of dataset."""

import os
import pkgutil
from collections.abc import Sequence
from typing import Any

from reelfeed.cache import Cache
from reelfeed.errors import SettingsError
from reelfeed.loading.reader import Reader
from reelfeed.planning import BaseDataset, Plan
from reelfeed.synthetic.latent_samples import SyntheticLatents

_CONTEXT = "editing.reader:EditingReader"


def choose_reader(datasets: Sequence[Any]) -> type[Reader]:
    names = [_reader_name(dataset) for dataset in datasets]
    if all(isinstance(dataset, Cache) for dataset in datasets):
        names = [_CONTEXT] if _CONTEXT in names else names  # It reads plain samples too.
    for index, name in enumerate(names):
        if name != names[0]:
            raise SettingsError(
                f"Datasets 0 and {index} of the mix, {datasets[0]!r} and {datasets[index]!r}, give different "
                "kinds of batch. Mix caches with caches, and plans with plans."
            )
    reader: type[Reader] = pkgutil.resolve_name(f"reelfeed.{names[0]}")
    return reader


def _reader_name(dataset: Any) -> str:
    if isinstance(dataset, Cache) and "context" in dataset.extras:
        return _CONTEXT
    if isinstance(dataset, Cache | SyntheticLatents):
        return "loading.latents:LatentReader"
    if isinstance(dataset, Plan):
        if dataset.catalog.conversations is not None:
            raise SettingsError("Samples with sources load from a cache. Encode the plan first.")
        return "loading.pixels.reader:PixelReader"
    if isinstance(dataset, BaseDataset):
        return "loading.items:ItemReader"
    if isinstance(dataset, str | os.PathLike):
        raise SettingsError(
            f"A Loader takes a dataset, not the path {os.fspath(dataset)!r}. Open a cache with "
            "rf.Cache(path), or plan footage with rf.plan(rf.scan(path))."
        )
    raise SettingsError(
        f"A Loader cannot read a {type(dataset).__name__}. Give it a Cache, a Plan, synthetic data, "
        "or several of them through rf.mix."
    )
