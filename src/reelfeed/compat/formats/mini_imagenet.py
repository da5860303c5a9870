"""mini-ImageNet: one `images` folder with a `filename,label` CSV for each split, or else class folders."""

from reelfeed.datasets.columns import TableReader
from reelfeed.datasets.dataset import RawDataset
from reelfeed.datasets.formats import imagenet
from reelfeed.datasets.formats.table import read_tables
from reelfeed.datasets.records import Contents
from reelfeed.datasets.rows import NoHeader
from reelfeed.datasets.tables import read_table

NAME = "mini-imagenet"
SUMMARY = "an images folder beside a train.csv of filename,label"
ORDER = 80
OPTIONS = ("split", "path_column", "caption_column")

_LISTS = ("train.csv", "val.csv", "test.csv")


def recognise(dataset: RawDataset) -> bool:
    lists = _find_lists(dataset)
    try:
        return bool(lists) and read_table(dataset, lists[0]).table.column_names == ["filename", "label"]
    except NoHeader:
        return False


def read(dataset: RawDataset) -> Contents:
    if not (lists := _find_lists(dataset)):
        return imagenet.read(dataset)
    reader = TableReader(dataset)
    return read_tables(dataset, reader, *reader.choose(lists), folder=dataset.top.locate("images"))


def _find_lists(dataset: RawDataset) -> list[str]:
    if not dataset.is_folder or "images" not in dataset.top.subfolders:
        return []
    return [location for name in _LISTS if (location := dataset.top.find(name))]
