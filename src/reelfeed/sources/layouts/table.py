"""Any CSV, TSV, JSONL or Parquet table with a column of paths, or a folder that one table describes."""

import posixpath
import re

import pyarrow as pa

from reelfeed.sources.conversations.columns import names_conversations
from reelfeed.sources.names import extension, is_media
from reelfeed.sources.records import join_records
from reelfeed.sources.sidecars import has_sidecars
from reelfeed.sources.source import Source
from reelfeed.sources.splits import choose_split, set_aside, split_of
from reelfeed.sources.tables.files import TABLE_EXTENSIONS, NoHeader, open_parquet, path_keys, read_table
from reelfeed.sources.tables.records import CAPTION_KEYS, LABEL_KEYS, TableReader
from reelfeed.sources.tables.rows import column_key
from reelfeed.sources.text import BadFile


def recognise(source: Source) -> bool:
    if not source.is_folder:
        return extension(source.location) in (*TABLE_EXTENSIONS, ".txt")
    settings = source.settings
    wants_table = settings.where or settings.path_column or settings.caption_column
    return bool(
        _candidates(source) and (wants_table or not has_sidecars(source, source.folders)) and _find(source)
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
    stems = {name.rpartition(".")[0] for name in top.files if is_media(name)}
    lists = [
        name
        for name in top.files
        if extension(name) == ".json" and name[:-5] not in stems and not is_media(name[:-5])
    ]
    return source.files_of_type([each for each in TABLE_EXTENSIONS if each != ".json"]) + list(
        map(top.locate, lists)
    )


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
        if extension(location) != ".json":
            source.warn(str(error))
    source.used.discard(location)
    settings = source.settings
    is_asked_for = settings.path_column or settings.caption_column or settings.where
    has_paths = keys & set(path_keys(source))
    return bool(has_paths and (is_asked_for or keys & {*CAPTION_KEYS, *LABEL_KEYS})) or names_conversations(
        list(keys)
    )
