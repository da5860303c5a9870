"""A tree of media files with caption files beside them, or one media file. Subfolders give labels."""

import posixpath
from collections import Counter
from collections.abc import Collection, Sequence

from reelfeed.datasets.dataset import RawDataset
from reelfeed.datasets.files import is_media
from reelfeed.datasets.formats.kohya import warn_of_unread_concepts
from reelfeed.datasets.records import Contents, join_records, with_columns
from reelfeed.datasets.sidecars import Item, list_items, read_sidecars
from reelfeed.datasets.splits import choose_split, is_only_split, is_split_name, set_aside, split_of
from reelfeed.datasets.usage import list_some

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
    labels, label_names = _labels(dataset, items, splits if others else [])
    records = with_columns(read_sidecars(dataset, items), label=labels)
    return Contents(join_records([records, set_aside(dataset, others)]), label_names)


def _labels(
    dataset: RawDataset, items: Sequence[Item], splits: Sequence[str]
) -> tuple[list[int | None], list[str]]:
    """Numbers the names of the folders that hold the items, in sorted order.

    If one of `splits` was chosen, the training split's names come first, and the others only where needed.
    """
    own = {item.folder.location for item in items}
    homes = set(own)
    others = [each for each in splits if split_of(dataset.show(each)) != "train"]
    for folder in dataset.folders if splits else []:
        homes.update({item.folder.location for item in list_items(dataset, [folder])[:1]} - set(others))
    names = _name_classes(dataset, [home for home in homes if len(home) > len(dataset.root)])
    held_out = tuple(f"{each}/" for each in others)
    label_names = sorted({name for home, name in names.items() if not f"{home}/".startswith(held_out)})
    if not {names[home] for home in own & names.keys()} <= set(label_names):
        label_names += sorted(
            {*names.values()} - {*label_names}, key=lambda name: (is_split_name(name), name)
        )
    numbers = {name: number for number, name in enumerate(label_names)}
    labels = {home: numbers.get(name) for home, name in names.items()}
    return [labels.get(item.folder.location) for item in items], label_names


def _name_classes(dataset: RawDataset, homes: Collection[str]) -> dict[str, str]:
    """`train/cat` and `val/cat` are one class. `cats/web` and `dogs/web` are two, and go by those paths.

    Folders such as `photo` and `sketch`, which have several names in common, hold the same classes.
    """
    paths = {}
    for home in homes:
        *above, name = dataset.show(home).split("/")
        paths[home] = (tuple(part for part in above if not is_only_split(part)), name)
    num_alike = Counter(name for _, name in set(paths.values()))
    alike = {(above, name) for above, name in paths.values() if num_alike[name] > 1}
    num_shared = Counter(above for above, _ in alike)
    num_sharing = Counter(name for above, name in alike if num_shared[above] > 1)
    apart = {name for _, name in alike if num_sharing[name] < 2}
    for is_apart, reading, remedy in (
        (True, "different labels, which go by their paths", "move their files into one folder"),
        (False, "one label", "give them different names"),
    ):
        if shown := sorted((name, above) for above, name in alike if (name in apart) == is_apart):
            examples = list_some(["/".join((*above, name)) for name, above in shown], 4)
            dataset.warn(
                f"Folders of the same name are read as {reading}: {examples}. If you use labels and that is "
                f"wrong, {remedy}, or pass a table with a 'label' column."
            )
    return {
        home: "/".join((*above, name)) if name in apart else name for home, (above, name) in paths.items()
    }
