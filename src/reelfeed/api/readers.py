"""Which reader a loader needs for its data, and which options that reader takes."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from reelfeed.cache import Cache
from reelfeed.compat.bernini.keys import BerniniReader, BerniniSettings
from reelfeed.editing.reader import EditingReader
from reelfeed.editing.settings import EditingSettings, StreamSettings
from reelfeed.errors import SettingsError
from reelfeed.loading.dataset import Dataset
from reelfeed.loading.items import ItemReader, SyntheticItemReader
from reelfeed.loading.latents import LatentReader
from reelfeed.loading.pixels.reader import PixelReader, Transform
from reelfeed.loading.pixels.settings import PixelSettings, ViewSettings
from reelfeed.loading.processes import WorkerSettings
from reelfeed.loading.reader import Reader, Split
from reelfeed.loading.settings import LatentSettings, LoaderSettings
from reelfeed.planning import BaseDataset, Plan
from reelfeed.scheduling import ScheduleSettings
from reelfeed.settings import names_of
from reelfeed.synthetic.latent_samples import SyntheticLatents

_EDITING_SETTINGS = (LatentSettings, EditingSettings, StreamSettings, BerniniSettings)
READING_SETTINGS = (LoaderSettings, WorkerSettings, PixelSettings, ViewSettings, *_EDITING_SETTINGS)
_FOR_ANY_DATA = ("base_resolution", *names_of(LoaderSettings))
# Each kind of data: its name in messages, and the options that it adds to those above.
_KINDS = {
    "items": ("an rf.Dataset", names_of(WorkerSettings)),
    "synthetic": ("synthetic items", names_of(WorkerSettings)),
    "pixels": (
        "a plan",
        [*names_of(PixelSettings, ViewSettings), "caption_dropout", "shared_transform", "transform"],
    ),
    "latents": ("latents without sources", names_of(LatentSettings)),
    "editing": ("an editing cache", names_of(*_EDITING_SETTINGS)),
}
_ITEM_READERS = {"items": ItemReader, "synthetic": SyntheticItemReader}


def open_reader(
    datasets: Sequence[Any],
    split: Split,
    schedule: ScheduleSettings,
    options: Mapping[str, Any],
    shared_transform: Transform | None,
    transform: Transform | None,
) -> Reader:
    """The reader for this kind of data, with the settings that it takes."""
    kinds = [_kind_of(dataset) for dataset in datasets]
    if "editing" in kinds and all(isinstance(dataset, Cache) for dataset in datasets):
        kinds = ["editing"]  # A plain sample is a target with no source.
    for index, kind in enumerate(kinds):
        if kind != kinds[0]:
            raise SettingsError(
                f"Datasets 0 and {index} of the mix, {datasets[0]!r} and {datasets[index]!r}, give different "
                "kinds of batch. Mix caches with caches, plans with plans, and rf.Datasets with rf.Datasets."
            )
    hooks = {"shared_transform": shared_transform, "transform": transform}
    for name in (*options, *(name for name, hook in hooks.items() if hook is not None)):
        what, names = _KINDS[kind]
        if name not in names and name not in _FOR_ANY_DATA:
            remedy = "It reads on threads, so give `num_threads`" if name == "num_workers" else "Leave it out"
            raise SettingsError(f"A Loader over {what} has no option `{name}`. {remedy}.")

    settings, pack = LatentSettings.pick(options), schedule.pack
    if kind in ("items", "synthetic"):
        reader, num_workers = _ITEM_READERS[kind], WorkerSettings.pick(options).num_workers
        return reader(datasets, split, schedule, LoaderSettings.pick(options), num_workers)
    if kind == "pixels":
        pixels, num_views = PixelSettings.pick(options), ViewSettings.pick(options).num_views
        return PixelReader(
            datasets, split, pack, pixels, settings.caption_dropout, shared_transform, transform, num_views
        )
    if kind == "latents":
        return LatentReader(datasets, split, pack, settings)
    editing, stream = EditingSettings.pick(options), StreamSettings.pick(options)
    if (bernini := BerniniSettings.pick(options)).keys == "bernini":
        return BerniniReader(datasets, split, settings, editing, stream, bernini)
    return EditingReader(datasets, split, settings, editing, stream, pack)


def _kind_of(dataset: Any) -> str:
    if isinstance(dataset, Cache | SyntheticLatents):
        return "editing" if dataset.is_editing else "latents"
    if isinstance(dataset, Dataset):
        return "items"
    if isinstance(dataset, BaseDataset):
        if dataset.is_editing:
            raise SettingsError("Samples with sources load from a cache. Encode the plan first.")
        return "pixels" if isinstance(dataset, Plan) else "synthetic"
    if isinstance(dataset, str | os.PathLike):
        raise SettingsError(
            f"A Loader takes a dataset, not the path {os.fspath(dataset)!r}. Open a cache with "
            "rf.Cache(path), or plan footage with rf.plan(rf.scan(path))."
        )
    raise SettingsError(
        f"A Loader cannot read a {type(dataset).__name__}. Give it a Cache, a Plan, synthetic data, "
        "or several of them through rf.mix. Wrap a dataset of your own in rf.Dataset."
    )
