"""ImageNet: `train/<class>/<file>` beside `val/<class>/<file>`."""

import pyarrow as pa

from reelfeed.datasets.records import join_records, with_columns
from reelfeed.datasets.sidecars import has_sidecars, list_items, read_sidecars
from reelfeed.datasets.source import Source
from reelfeed.datasets.splits import choose_split, is_split_name, set_aside, split_of
from reelfeed.datasets.text import BadFile
from reelfeed.datasets.tree import Folder


def recognise(source: Source) -> bool:
    if not source.is_folder:
        return False
    splits = _split_folders(source)
    has_classes = any(
        split_of(each.name) == "train" and each.subfolders and not each.media for each in splits
    )
    return (
        len(splits) > 1 and has_classes and not source.top.media and not has_sidecars(source, source.folders)
    )


def read(source: Source) -> pa.Table:
    if not source.is_folder:
        raise BadFile(f"{source.location} is a file. Pass the folder that holds train/ and val/.")
    splits = _split_folders(source) or [source.top]
    wanted, others = choose_split(source, [each.location for each in splits])
    # Numbered over all splits, so that a class has one label in each.
    classes = [each for each in splits if split_of(each.name) == "train"] or splits
    classes += [each for each in splits if not set(each.subfolders).isdisjoint(classes[0].subfolders)]
    source.label_names = sorted({name for each in classes for name in each.subfolders})
    numbers = {name: number for number, name in enumerate(source.label_names)}

    parts = []
    for split in wanted:
        folders = [each for each in source.folders if f"{each.location}/".startswith(f"{split}/")]
        items = list_items(source, folders)
        labels = [numbers.get(item.folder.location[len(split) + 1 :].partition("/")[0]) for item in items]
        if None in labels:
            source.warn(
                f"Files of {source.show(split)} in no class folder have no label: {labels.count(None)}."
            )
        parts.append(with_columns(read_sidecars(source, items), label=labels))
    return join_records([*parts, set_aside(source, others)])


def _split_folders(source: Source) -> list[Folder]:
    top = source.top
    return source.tree.folders([top.locate(name) for name in top.subfolders if is_split_name(name)])
