"""A tree of media files with caption files beside them, or one media file. Subfolders give labels."""

import posixpath
from collections.abc import Sequence

from reelfeed.datasets.dataset import RawDataset, choose_split, is_split_name, set_aside
from reelfeed.datasets.files import is_media
from reelfeed.datasets.formats.kohya import warn_of_unread_concepts
from reelfeed.datasets.records import Contents, join_records, with_columns
from reelfeed.datasets.sidecars import Item, list_items, read_sidecars

NAME = "folder"
SUMMARY = "every media file in a folder, with any caption file of the same name"
ORDER = 1000
OPTIONS = ("split", "frame_folders")


def recognise(dataset: RawDataset) -> bool:
    return dataset.is_folder or is_media(dataset.location)


def read(dataset: RawDataset) -> Contents:
    if not dataset.is_folder:
        return Contents(read_sidecars(dataset, [Item(dataset.top, posixpath.basename(dataset.location))]))
    if dataset.settings.layout is None:
        warn_of_unread_concepts(dataset)
    splits = [dataset.top.locate(name) for name in dataset.top.subfolders if is_split_name(name)]
    others = choose_split(dataset, splits)[1] if dataset.settings.split else []
    if len(splits) > 1 and not dataset.settings.split:
        names = " and ".join(map(dataset.show, splits))
        dataset.warn(f"The folders {names} are all read. To keep to one, pass `split`.")
    apart = tuple(f"{location}/" for location in others)
    items = list_items(
        dataset, [each for each in dataset.folders if not f"{each.location}/".startswith(apart)]
    )
    labels, label_names = _labels(dataset, items)
    records = with_columns(read_sidecars(dataset, items), label=labels)
    return Contents(join_records([records, set_aside(dataset, others)]), label_names)


def _labels(dataset: RawDataset, items: Sequence[Item]) -> tuple[list[int | None], list[str]]:
    """Numbers the names of the folders that hold the items, in sorted order."""
    folders = {item.folder.location: item.folder for item in items}
    names = {
        location: folder.name for location, folder in folders.items() if len(location) > len(dataset.root)
    }
    label_names = sorted(set(names.values()))
    numbers = {name: number for number, name in enumerate(label_names)}
    labels = {location: numbers[name] for location, name in names.items()}
    return [labels.get(item.folder.location) for item in items], label_names
