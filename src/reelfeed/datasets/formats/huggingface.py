"""Hugging Face datasets: a metadata file that names the media beside it, or Parquet files that embed them.

Embedded media are extracted once, and named by their content.
"""

import contextlib
import dataclasses
import os
import posixpath
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from reelfeed import storage
from reelfeed.datasets.columns import TableReader
from reelfeed.datasets.dataset import RawDataset, absolute
from reelfeed.datasets.files import BadFile, cached_table, extension, is_media
from reelfeed.datasets.filters import IS_TESTED
from reelfeed.datasets.listed import Found, find_listed
from reelfeed.datasets.records import Contents, join_records, with_columns
from reelfeed.datasets.rows import NO_TEXT, Rows, column_key, trimmed
from reelfeed.datasets.sidecars import list_items, read_sidecars
from reelfeed.datasets.splits import set_aside
from reelfeed.datasets.tables import open_parquet, read_table, tracked
from reelfeed.progress import progress_bar

NAME = "huggingface"
SUMMARY = "a metadata.jsonl, .csv or .parquet beside the media, or Parquet files with media in them"
ORDER = 30
OPTIONS = ("split", "path_column", "caption_column", "frame_folders", "trust_table")

METADATA_NAMES = ("metadata.jsonl", "metadata.csv", "metadata.parquet")

_BINARY_KEYS = ("image", "video", "img", "jpg", "png", "webp", "mp4", "image_bytes", "video_bytes")
_NAME_KEYS = ("image_path", "video_path", "file_name", "filename", "path")
_BATCH_ROWS = 32
_EXTRACTED_SCHEMA = pa.schema([("file", pa.string()), ("version", pa.string()), ("stored_name", pa.string())])


def _find_metadata(dataset: RawDataset) -> list[str]:
    """The metadata file of each folder that has one."""
    return [location for folder in dataset.folders if (location := folder.find(*METADATA_NAMES))]


def recognise(dataset: RawDataset) -> bool:
    return (dataset.is_folder and bool(_find_metadata(dataset))) or bool(_find_shards(dataset))


def read(dataset: RawDataset) -> Contents:
    dataset = dataclasses.replace(dataset, is_confined=True)
    if dataset.is_folder and (locations := _find_metadata(dataset)):
        return _read_metadata(dataset, locations)
    if shards := _find_shards(dataset):
        return _read_shards(dataset, shards)
    if dataset.is_folder:
        raise BadFile(f"{dataset.location} holds no metadata file, and no Parquet file with media in it.")
    return _read_metadata(dataset, [dataset.location])


def _find_shards(dataset: RawDataset) -> list[str]:
    """The Parquet files, if the first that can be read embeds media."""
    shards = dataset.files_of_type([".parquet"])
    for shard in shards:
        with contextlib.suppress(BadFile):
            return shards if _media_columns(dataset, shard) else []
    return []


def _read_shards(dataset: RawDataset, shards: list[str]) -> Contents:
    reader = TableReader(dataset)
    wanted, others = reader.choose(shards)
    unread = []
    with progress_bar("Extracting", len(wanted)) as advance:
        for shard in wanted:
            try:
                rows, found = _read_embedded(dataset, shard)
            except BadFile as error:
                unread.append(dataset.records([shard], reason=str(error)))
            else:
                reader.add(rows, posixpath.dirname(shard), found)
            advance(1)
    return reader.contents(*unread, set_aside(dataset, others))


def _read_metadata(dataset: RawDataset, locations: list[str]) -> Contents:
    reader = TableReader(dataset)
    wanted, others = reader.choose(locations)
    for location in wanted:
        home = posixpath.dirname(location)
        if rivals := [name for name in METADATA_NAMES if dataset.tree.folder(home).find(name)][1:]:
            dataset.warn(
                f"{dataset.show(location)} is read, and {rivals[0]} beside it is not. Keep only one."
            )
        reader.add(read_table(dataset, location), home)
    listed = reader.contents()
    # A split is a folder, unless its metadata lies at the root.
    aside = [home if (home := posixpath.dirname(other)) != dataset.root else other for other in others]
    loose = _without_metadata(dataset, locations, listed.records)
    if dataset.settings.where:  # A test of the metadata's columns says nothing of these.
        loose = with_columns(loose, **{IS_TESTED: reader.has_tested_all})
    parts = [listed.records, loose, set_aside(dataset, aside)]
    unused = "No row of the metadata names it. Add one, or pass `layout='folder'` to read every file."
    return Contents(join_records(parts), listed.label_names, unused_media_reason=unused)


def _without_metadata(dataset: RawDataset, locations: list[str], listed: pa.Table) -> pa.Table:
    """Media in folders that no metadata covers are read as in a plain folder."""
    if not dataset.is_folder:
        return join_records([])
    covered = tuple(posixpath.dirname(location) + "/" for location in locations)
    folders = [folder for folder in dataset.folders if not f"{folder.location}/".startswith(covered)]
    items = list_items(dataset, folders)
    taken = pa.chunked_array([*listed["location"].chunks, *listed["mask_location"].chunks], pa.string())
    is_listed = pc.is_in(pa.array([item.location for item in items], pa.string()), taken).to_pylist()
    return read_sidecars(dataset, [item for item, known in zip(items, is_listed, strict=True) if not known])


def _media_columns(dataset: RawDataset, location: str) -> list[str]:
    """The columns that embed media, the best first."""
    with open_parquet(dataset, location) as file:
        schema = file.schema_arrow
    given = dataset.settings.path_column
    keys = _BINARY_KEYS if given is None else [column_key(given)]
    known = [field.name for field in schema if _holds_bytes(field.type) and column_key(field.name) in keys]
    others = [field.name for field in schema if _is_stored_file(field.type) and field.name not in known]
    return known if given else known + [name for name in others if column_key(name) != "audio"]


def _read_embedded(dataset: RawDataset, location: str) -> tuple[Rows, Found]:
    """The table's other columns, and where each row's image or video now lies."""
    name = dataset.show(location)
    columns = _media_columns(dataset, location)
    if not columns:
        raise BadFile(f"{name} embeds no image or video, as the files beside it do. Move it elsewhere.")
    if len(columns) > 1:
        listing = ", ".join(map(repr, columns))
        dataset.warn(f"The columns {listing} hold media, and {columns[0]!r} is read. See `path_column`.")
    with open_parquet(dataset, location) as file:
        table = file.read([field.name for field in file.schema_arrow if not _holds_bytes(field.type)])
        numbers = np.arange(1, file.metadata.num_rows + 1)
        dataset.track_columns(column_key(key) for key in file.schema_arrow.names if key not in columns)
    rows = Rows(name, table.rename_columns([column_key(key) for key in table.column_names]), numbers, "row")
    rows = tracked(dataset, rows)

    extracted = cached_table(
        location, f"files of {columns[0]}", lambda: _extract(dataset, location, columns[0]), _are_unchanged
    )
    locations = pc.binary_join_element_wise(absolute(str(_home())), extracted["file"], "/")
    stored = trimmed(extracted["stored_name"])
    row_numbers = pa.array(numbers).cast(pa.string())
    unnamed = pc.binary_join_element_wise(columns[0], row_numbers, "_")
    names = pc.coalesce(stored, *map(rows.text, rows.present(_NAME_KEYS)), unnamed)
    names = pc.replace_substring_regex(names, r"(?s)^.*[/\\]", "")
    paths = pc.binary_join_element_wise(name, row_numbers, names, "/")
    if not locations.null_count:
        return rows, Found(paths, locations, pa.nulls(len(rows), pa.string()))

    # A row with a path but no bytes points at a file of the dataset.
    is_embedded = locations.is_valid()
    listed = find_listed(dataset, rows, pc.if_else(is_embedded, NO_TEXT, stored), location.rpartition("/")[0])
    return rows, Found(
        pc.if_else(pc.or_(is_embedded, stored.is_null()), paths, listed.path),
        pc.coalesce(locations, listed.location),
        pc.if_else(is_embedded, NO_TEXT, listed.reason),
    )


def _home() -> os.PathLike[str]:
    return storage.writable_cache_dir("extracted")


def _is_stored_file(kind: pa.DataType) -> bool:
    return bool(pa.types.is_struct(kind) and kind.get_field_index("bytes") >= 0)


def _holds_bytes(kind: pa.DataType) -> bool:
    return bool(pa.types.is_binary(kind) or pa.types.is_large_binary(kind) or _is_stored_file(kind))


def _are_unchanged(extracted: pa.Table) -> bool:
    home, stored = _home(), extracted.filter(extracted["file"].is_valid())
    paths = [os.path.join(home, file) for file in stored["file"].to_pylist()]
    return bool(storage.file_versions(paths) == stored["version"].to_pylist())


def _extract(dataset: RawDataset, location: str, column: str) -> pa.Table:
    home, rows = _home(), []
    with open_parquet(dataset, location) as file:
        for batch in file.iter_batches(_BATCH_ROWS, columns=[column]):
            rows += [_store(home, cell) for cell in batch[0].to_pylist()]
    return pa.Table.from_pylist(rows, _EXTRACTED_SCHEMA)


def _store(home: os.PathLike[str], cell: dict[str, Any] | bytes | None) -> dict[str, str | None]:
    data, name = (cell["bytes"], cell.get("path")) if isinstance(cell, dict) else (cell, None)
    if data is None:
        return {"file": None, "stored_name": name}
    digest = xxhash.xxh3_128_hexdigest(data)
    file = f"{digest[:2]}/{digest}{extension(name) if name and is_media(name) else ''}"
    path = os.path.join(home, file)
    if not os.path.exists(path) or storage.read_bytes(path) != data:
        storage.write_bytes(path, [data])
    return {"file": file, "version": storage.file_version(path), "stored_name": name}
