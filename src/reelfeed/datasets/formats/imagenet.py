"""ImageNet: `train/<class>/<file>` beside `val/<class>/<file>`."""

from reelfeed.datasets.dataset import RawDataset
from reelfeed.datasets.files import BadFile, Folder
from reelfeed.datasets.records import Contents, join_records, with_columns
from reelfeed.datasets.sidecars import has_sidecars, list_items, read_sidecars
from reelfeed.datasets.splits import choose_split, is_split_name, set_aside, split_of

NAME = "imagenet"
SUMMARY = "class folders in train/ and val/"
ORDER = 120
OPTIONS = ("split", "frame_folders")


def recognise(dataset: RawDataset) -> bool:
    if not dataset.is_folder:
        return False
    splits = _split_folders(dataset)
    has_classes = any(
        split_of(each.name) == "train" and each.subfolders and not each.media for each in splits
    )
    return (
        len(splits) > 1
        and has_classes
        and not dataset.top.media
        and not has_sidecars(dataset, dataset.folders)
    )


def read(dataset: RawDataset) -> Contents:
    if not dataset.is_folder:
        raise BadFile(f"{dataset.location} is a file. Pass the folder that holds train/ and val/.")
    splits = _split_folders(dataset) or [dataset.top]
    wanted, others = choose_split(dataset, [each.location for each in splits])
    # Numbered over all splits, so that a class has one label in each.
    classes = [each for each in splits if split_of(each.name) == "train"] or splits
    classes += [each for each in splits if not set(each.subfolders).isdisjoint(classes[0].subfolders)]
    label_names = sorted({name for each in classes for name in each.subfolders})
    numbers = {name: number for number, name in enumerate(label_names)}

    parts = []
    for split in wanted:
        folders = [each for each in dataset.folders if f"{each.location}/".startswith(f"{split}/")]
        items = list_items(dataset, folders)
        labels = [numbers.get(item.folder.location[len(split) + 1 :].partition("/")[0]) for item in items]
        if None in labels:
            dataset.warn(
                f"Files of {dataset.show(split)} in no class folder have no label: {labels.count(None)}."
            )
        parts.append(with_columns(read_sidecars(dataset, items), label=labels))
    return Contents(join_records([*parts, set_aside(dataset, others)]), label_names)


def _split_folders(dataset: RawDataset) -> list[Folder]:
    top = dataset.top
    return dataset.tree.folders([top.locate(name) for name in top.subfolders if is_split_name(name)])
