"""Media stored inside Parquet, as Hugging Face datasets have it. Each is extracted once, named by content."""

import os
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from reelfeed import storage
from reelfeed.datasets.listed import Found, find_listed
from reelfeed.datasets.names import extension, is_media
from reelfeed.datasets.remembered import remembered
from reelfeed.datasets.source import Source, absolute
from reelfeed.datasets.tables.files import open_parquet
from reelfeed.datasets.tables.rows import NO_TEXT, Rows, column_key, trimmed
from reelfeed.datasets.text import BadFile

_BINARY_KEYS = ("image", "video", "img", "jpg", "png", "webp", "mp4", "image_bytes", "video_bytes")
_NAME_KEYS = ("image_path", "video_path", "file_name", "filename", "path")
_BATCH_ROWS = 32
_EXTRACTED_SCHEMA = pa.schema([("file", pa.string()), ("stored_name", pa.string())])


def media_columns(source: Source, location: str) -> list[str]:
    """The columns that embed media, the best first."""
    with open_parquet(source, location) as file:
        schema = file.schema_arrow
    given = source.settings.path_column
    keys = _BINARY_KEYS if given is None else [column_key(given)]
    known = [field.name for field in schema if _holds_bytes(field.type) and column_key(field.name) in keys]
    others = [field.name for field in schema if _is_stored_file(field.type) and field.name not in known]
    return known if given else known + [name for name in others if column_key(name) != "audio"]


def read_embedded(source: Source, location: str) -> tuple[Rows, Found]:
    """The table's other columns, and where each row's medium now lies."""
    name = source.show(location)
    columns = media_columns(source, location)
    if not columns:
        raise BadFile(f"{name} embeds no image or video, as the files beside it do. Move it elsewhere.")
    if len(columns) > 1:
        listing = ", ".join(map(repr, columns))
        source.warn(f"The columns {listing} hold media, and {columns[0]!r} is read. See --path-column.")
    with open_parquet(source, location) as file:
        table = file.read([field.name for field in file.schema_arrow if not _holds_bytes(field.type)])
        numbers = np.arange(1, file.metadata.num_rows + 1)
    rows = Rows(name, table.rename_columns([column_key(key) for key in table.column_names]), numbers, "row")

    extracted = remembered(location, columns[0], lambda: _extract(source, location, columns[0]), _are_there)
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
    listed = find_listed(source, rows, pc.if_else(is_embedded, NO_TEXT, stored), location.rpartition("/")[0])
    return rows, Found(
        pc.if_else(pc.or_(is_embedded, stored.is_null()), paths, listed.path),
        pc.coalesce(locations, listed.location),
        pc.if_else(is_embedded, NO_TEXT, listed.reason),
    )


def _home() -> os.PathLike[str]:
    return storage.user_cache_dir() / "extracted"


def _is_stored_file(kind: pa.DataType) -> bool:
    return bool(pa.types.is_struct(kind) and kind.get_field_index("bytes") >= 0)


def _holds_bytes(kind: pa.DataType) -> bool:
    return bool(pa.types.is_binary(kind) or pa.types.is_large_binary(kind) or _is_stored_file(kind))


def _are_there(extracted: pa.Table) -> bool:
    home = _home()
    return all(os.path.exists(os.path.join(home, file)) for file in extracted["file"].drop_null().to_pylist())


def _extract(source: Source, location: str, column: str) -> pa.Table:
    rows = []
    with open_parquet(source, location) as file:
        for batch in file.iter_batches(_BATCH_ROWS, columns=[column]):
            rows += [_store(cell) for cell in batch[0].to_pylist()]
    return pa.Table.from_pylist(rows, _EXTRACTED_SCHEMA)


def _store(cell: dict[str, Any] | bytes | None) -> dict[str, str | None]:
    data, name = (cell["bytes"], cell.get("path")) if isinstance(cell, dict) else (cell, None)
    if data is None:
        return {"file": None, "stored_name": name}
    digest = xxhash.xxh3_128_hexdigest(data)
    file = f"{digest[:2]}/{digest}{extension(name) if name and is_media(name) else ''}"
    path = os.path.join(_home(), file)
    if not os.path.exists(path):
        storage.write_bytes(path, [data])
    return {"file": file, "stored_name": name}
