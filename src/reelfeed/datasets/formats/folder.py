"""A tree of media files with caption files beside them, or one media file. Subfolders give labels."""

import posixpath
from collections import Counter
from collections.abc import Sequence

from reelfeed.datasets.dataset import RawDataset
from reelfeed.datasets.files import is_media
from reelfeed.datasets.formats.kohya import warn_of_unread_concepts
from reelfeed.datasets.records import Contents, join_records, with_columns
from reelfeed.datasets.sidecars import Item, list_items, read_sidecars
from reelfeed.datasets.splits import choose_split, is_split_name, set_aside, split_of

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
    """Numbers the names of the folders that hold the items of any split, in sorted order.

    `train/cat` and `val/cat` are one class. `cats/web` and `dogs/web` are two, and go by those paths.
    """
    homes = {item.folder.location for item in items}
    for folder in dataset.folders if dataset.settings.split else []:
        homes.update(item.folder.location for item in list_items(dataset, [folder])[:1])
    paths = {}
    for home in homes:
        if len(home) > len(dataset.root):
            *above, name = dataset.show(home).split("/")
            paths[home] = (*(part for part in above if not split_of(part)), name)
    num_alike = Counter(path[-1] for path in set(paths.values()))
    names = {home: "/".join(path) if num_alike[path[-1]] > 1 else path[-1] for home, path in paths.items()}
    label_names = sorted(set(names.values()))
    numbers = {name: number for number, name in enumerate(label_names)}
    labels = {home: numbers[name] for home, name in names.items()}
    return [labels.get(item.folder.location) for item in items], label_names
