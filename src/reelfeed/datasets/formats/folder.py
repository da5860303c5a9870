"""A tree of media files with caption files beside them, or one media file. Subfolders give labels."""

import posixpath
from collections.abc import Sequence

import pyarrow as pa

from reelfeed.datasets.formats.kohya import warn_of_unread_concepts
from reelfeed.datasets.names import is_media
from reelfeed.datasets.records import join_records, with_columns
from reelfeed.datasets.sidecars import Item, list_items, read_sidecars
from reelfeed.datasets.source import Source
from reelfeed.datasets.splits import choose_split, is_split_name, set_aside


def recognise(source: Source) -> bool:
    return source.is_folder or is_media(source.location)


def read(source: Source) -> pa.Table:
    if not source.is_folder:
        return read_sidecars(source, [Item(source.top, posixpath.basename(source.location))])
    if source.settings.layout is None:
        warn_of_unread_concepts(source)
    splits = [source.top.locate(name) for name in source.top.subfolders if is_split_name(name)]
    others = choose_split(source, splits)[1] if source.settings.split else []
    if len(splits) > 1 and not source.settings.split:
        names = " and ".join(map(source.show, splits))
        source.warn(f"The folders {names} are all read. To keep to one, pass --split.")
    apart = tuple(f"{location}/" for location in others)
    items = list_items(source, [each for each in source.folders if not f"{each.location}/".startswith(apart)])
    records = with_columns(read_sidecars(source, items), label=_labels(source, items))
    return join_records([records, set_aside(source, others)])


def _labels(source: Source, items: Sequence[Item]) -> list[int | None]:
    """Numbers the names of the folders that hold the items, in sorted order."""
    folders = {item.folder.location: item.folder for item in items}
    names = {
        location: folder.name for location, folder in folders.items() if len(location) > len(source.root)
    }
    source.label_names = sorted(set(names.values()))
    numbers = {name: number for number, name in enumerate(source.label_names)}
    labels = {location: numbers[name] for location, name in names.items()}
    return [labels.get(item.folder.location) for item in items]
