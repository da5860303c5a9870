"""Any CSV, TSV, JSONL or Parquet table with a column of paths, or a folder that one table describes."""

import posixpath
import re

import pyarrow as pa

from reelfeed.datasets.names import extension, stem
from reelfeed.datasets.records import join_records
from reelfeed.datasets.sidecars import has_sidecars
from reelfeed.datasets.source import Source
from reelfeed.datasets.splits import choose_split, set_aside, split_of
from reelfeed.datasets.tables.files import TABLE_EXTENSIONS, open_parquet, path_keys, read_table
from reelfeed.datasets.tables.records import CAPTION_KEYS, LABEL_KEYS, TableReader
from reelfeed.datasets.tables.rows import NoHeader, column_key
from reelfeed.datasets.text import BadFile
from reelfeed.editing.datasets.columns import names_conversations


def recognise(source: Source) -> bool:
    if not source.is_folder:
        return extension(source.location) in (*TABLE_EXTENSIONS, ".txt")
    return bool(
        _candidates(source)
        and (source.settings.asks_for_columns or not has_sidecars(source, source.folders))
        and _find(source)
    )


def read(source: Source) -> pa.Table:
    locations = _find(source) if source.is_folder else [source.location]
    if not locations:
        raise BadFile(f"{source.location} holds no table of paths and captions. Pass the table itself.")
    wanted, others = choose_split(source, locations)
    # `part-0.csv` and `part-1.csv` belong together; `all.csv` and `best.csv` would repeat samples.
    kinds = {(split_of(source.show(each)), re.sub(r"\d+", "", posixpath.basename(each))) for each in wanted}
    if len(kinds) > len({split for split, _ in kinds}):
        names = ", ".join(map(source.show, wanted[:5]))
        raise BadFile(f"{source.location} holds several tables: {names}. Pass one of them as DATA.")
    return read_tables(source, wanted, others)


def read_tables(source: Source, wanted: list[str], others: list[str], folder: str | None = None) -> pa.Table:
    """Paths start from `folder`, or else from each table's own."""
    if wanted:
        name = source.show(wanted[0])
        source.unused_media_reason = f"No row of {name} names it. Add one, or pass --layout folder."
    reader = TableReader(source)
    for location in wanted:
        reader.add(read_table(source, location), folder or posixpath.dirname(location))
    return join_records([reader.records(), set_aside(source, others)])


def _candidates(source: Source) -> list[str]:
    # Below the root, a .json file is far more often the sidecar of one sample.
    top = source.top
    lists = top.files_of_type([".json"])
    if lists:
        sidecar_stems = {*top.media, *map(stem, top.media)}
        lists = [top.locate(name) for name in lists if stem(name) not in sidecar_stems]
    return source.files_of_type(set(TABLE_EXTENSIONS) - {".json"}) + lists


def _find(source: Source) -> list[str]:
    return [location for location in _candidates(source) if _describes_media(source, location)]


def _describes_media(source: Source, location: str) -> bool:
    try:
        if extension(location) == ".parquet":
            with open_parquet(source, location) as file:
                keys = set(map(column_key, file.schema_arrow.names))
        else:
            keys = set(read_table(source, location).table.column_names)
    except NoHeader:
        keys = set()
    except BadFile as error:
        keys = set()
        source.unused_reasons[location] = str(error)
        source.warn(str(error))
    source.used.discard(location)
    is_asked_for = source.settings.asks_for_columns
    has_paths = keys & set(path_keys(source))
    return bool(has_paths and (is_asked_for or keys & {*CAPTION_KEYS, *LABEL_KEYS})) or names_conversations(
        list(keys)
    )
