"""mini-ImageNet: one `images` folder with a `filename,label` CSV for each split, or else class folders."""

import pyarrow as pa

from reelfeed.datasets.formats import imagenet
from reelfeed.datasets.formats.table import read_tables
from reelfeed.datasets.source import Source
from reelfeed.datasets.splits import choose_split
from reelfeed.datasets.tables.files import read_table
from reelfeed.datasets.tables.rows import NoHeader

_LISTS = ("train.csv", "val.csv", "test.csv")


def recognise(source: Source) -> bool:
    lists = _find_lists(source)
    try:
        return bool(lists) and read_table(source, lists[0]).table.column_names == ["filename", "label"]
    except NoHeader:
        return False


def read(source: Source) -> pa.Table:
    if not (lists := _find_lists(source)):
        return imagenet.read(source)
    return read_tables(source, *choose_split(source, lists), folder=source.top.locate("images"))


def _find_lists(source: Source) -> list[str]:
    if not source.is_folder or "images" not in source.top.subfolders:
        return []
    return [location for name in _LISTS if (location := source.top.find(name))]
