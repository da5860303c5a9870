"""Hugging Face datasets: a metadata file that names the media beside it, or Parquet files that embed them."""

import contextlib
import posixpath

import pyarrow as pa
import pyarrow.compute as pc

from reelfeed.datasets.embedded import media_columns, read_embedded
from reelfeed.datasets.records import join_records, make_records
from reelfeed.datasets.sidecars import list_items, read_sidecars
from reelfeed.datasets.source import Source
from reelfeed.datasets.splits import choose_split, set_aside
from reelfeed.datasets.tables.files import read_table
from reelfeed.datasets.tables.records import TableReader
from reelfeed.datasets.text import BadFile
from reelfeed.progress import progress_bar

METADATA_NAMES = ("metadata.jsonl", "metadata.csv", "metadata.parquet")


def find_metadata(source: Source) -> list[str]:
    """The metadata file of each folder that has one."""
    return [location for folder in source.folders if (location := folder.find(*METADATA_NAMES))]


def recognise(source: Source) -> bool:
    return (source.is_folder and bool(find_metadata(source))) or bool(_find_shards(source))


def read(source: Source) -> pa.Table:
    source.is_confined = True
    if source.is_folder and (locations := find_metadata(source)):
        return _read_metadata(source, locations)
    if shards := _find_shards(source):
        return _read_shards(source, shards)
    if source.is_folder:
        raise BadFile(f"{source.location} holds no metadata file, and no Parquet file with media in it.")
    return _read_metadata(source, [source.location])


def _find_shards(source: Source) -> list[str]:
    """The Parquet files, if the first that can be read embeds media."""
    shards = source.files_of_type([".parquet"])
    for shard in shards:
        with contextlib.suppress(BadFile):
            return shards if media_columns(source, shard) else []
    return []


def _read_shards(source: Source, shards: list[str]) -> pa.Table:
    wanted, others = choose_split(source, shards)
    reader = TableReader(source)
    unread = []
    with progress_bar("Extracting", len(wanted)) as advance:
        for shard in wanted:
            try:
                rows, found = read_embedded(source, shard)
            except BadFile as error:
                unread.append(make_records([source.show(shard)], location=shard, reason=str(error)))
            else:
                reader.add(rows, posixpath.dirname(shard), found)
            advance(1)
    return join_records([reader.records(), *unread, set_aside(source, others)])


def _read_metadata(source: Source, locations: list[str]) -> pa.Table:
    source.unused_media_reason = (
        "No row of the metadata names it. Add one, or pass --layout folder to read every file."
    )
    wanted, others = choose_split(source, locations)
    reader = TableReader(source)
    for location in wanted:
        home = posixpath.dirname(location)
        if rivals := [name for name in METADATA_NAMES if source.tree.folder(home).find(name)][1:]:
            source.warn(f"{source.show(location)} is read, and {rivals[0]} beside it is not. Keep only one.")
        reader.add(read_table(source, location), home)
    records = reader.records()
    # A split is a folder, unless its metadata lies at the root.
    aside = [home if (home := posixpath.dirname(other)) != source.root else other for other in others]
    return join_records([records, _without_metadata(source, locations, records), set_aside(source, aside)])


def _without_metadata(source: Source, locations: list[str], listed: pa.Table) -> pa.Table:
    """Media in folders that no metadata covers are read as in a plain folder."""
    if not source.is_folder:
        return join_records([])
    covered = tuple(posixpath.dirname(location) + "/" for location in locations)
    folders = [folder for folder in source.folders if not f"{folder.location}/".startswith(covered)]
    items = list_items(source, folders)
    taken = pa.chunked_array([*listed["location"].chunks, *listed["mask_location"].chunks], pa.string())
    is_listed = pc.is_in(pa.array([item.location for item in items], pa.string()), taken).to_pylist()
    return read_sidecars(source, [item for item, known in zip(items, is_listed, strict=True) if not known])
