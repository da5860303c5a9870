"""Any CSV, TSV, JSONL or Parquet table with a column of paths, or a folder that one table describes."""

import posixpath
import re

from reelfeed.datasets.columns import CAPTION_KEYS, LABEL_KEYS, TableReader
from reelfeed.datasets.dataset import RawDataset
from reelfeed.datasets.files import BadFile, extension, stem
from reelfeed.datasets.filters import is_named, nested_keys
from reelfeed.datasets.records import Contents
from reelfeed.datasets.rows import NoHeader
from reelfeed.datasets.sidecars import has_sidecars
from reelfeed.datasets.splits import set_aside, split_of
from reelfeed.datasets.tables import (
    TABLE_EXTENSIONS,
    column_keys,
    is_kinetics,
    path_keys,
    read_table,
)

NAME = "table"
SUMMARY = "a CSV, TSV, JSON, JSONL or Parquet table with a column of paths"
ORDER = 100
OPTIONS = ("split", "path_column", "caption_column", "frame_folders", "trust_table")


def recognise(dataset: RawDataset) -> bool:
    if not dataset.is_folder:
        return extension(dataset.location) in (*TABLE_EXTENSIONS, ".txt")
    if not _candidates(dataset):
        return False
    if dataset.settings.asks_for_columns or not has_sidecars(dataset, dataset.folders):
        return bool(_find(dataset))
    return bool(dataset.settings.where and _find(dataset, only_tested=True))


def read(dataset: RawDataset) -> Contents:
    locations = _find(dataset) if dataset.is_folder else [dataset.location]
    if not locations:
        raise BadFile(f"{dataset.location} holds no table of paths and captions. Pass the table itself.")
    reader = TableReader(dataset)
    wanted, others = reader.choose(locations)
    # `part-0.csv` and `part-1.csv` belong together; `all.csv` and `best.csv` would repeat samples.
    kinds = {(split_of(dataset.show(each)), re.sub(r"\d+", "", posixpath.basename(each))) for each in wanted}
    if len(kinds) > len({split for split, _ in kinds}):
        names = ", ".join(map(dataset.show, wanted[:5]))
        raise BadFile(f"{dataset.location} holds several tables: {names}. Pass one of them as DATA.")
    return read_tables(dataset, reader, wanted, others)


def read_tables(
    dataset: RawDataset, reader: TableReader, wanted: list[str], others: list[str], folder: str | None = None
) -> Contents:
    """Paths start from `folder`, or else from each table's own."""
    for location in wanted:
        reader.add(read_table(dataset, location), folder or posixpath.dirname(location))
    unused = f"No row of {dataset.show(wanted[0])} names it. Add one, or pass `layout='folder'`."
    return reader.contents(set_aside(dataset, others), unused_media_reason=unused)


def _candidates(dataset: RawDataset) -> list[str]:
    # Below the root, a .json file is far more often the sidecar of one sample.
    top = dataset.top
    lists = top.files_of_type([".json"])
    if lists:
        sidecar_stems = {*top.media, *map(stem, top.media)}
        lists = [top.locate(name) for name in lists if stem(name) not in sidecar_stems]
    return dataset.files_of_type(set(TABLE_EXTENSIONS) - {".json"}) + lists


def _find(dataset: RawDataset, only_tested: bool = False) -> list[str]:
    return [each for each in _candidates(dataset) if _describes_media(dataset.peek, each, only_tested)]


def _describes_media(dataset: RawDataset, location: str, only_tested: bool) -> bool:
    try:
        keys = set(column_keys(dataset, location))
    except NoHeader:
        keys = set()
    except BadFile as error:
        keys = set()
        dataset.explain_unused([location], str(error))
        dataset.warn(str(error))
    # A filter on what reelfeed measures must not change which files and captions are read.
    where = dataset.settings.where or ""
    outer = {key.partition(".")[0] for key in nested_keys(where)}
    is_tested = any(is_named(key, where) or key in outer for key in keys)
    if only_tested and not is_tested:
        return False
    has_paths = bool(keys & set(path_keys(dataset))) or is_kinetics(keys)
    has_more = is_tested or dataset.settings.asks_for_columns or bool(keys & {*CAPTION_KEYS, *LABEL_KEYS})
    return (has_paths and has_more) or dataset.row_parser.recognise(keys)
