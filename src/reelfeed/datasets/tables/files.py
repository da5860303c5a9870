"""Opening a table of any format."""

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from reelfeed import storage
from reelfeed.datasets.names import extension
from reelfeed.datasets.source import Source
from reelfeed.datasets.tables.delimited import HEADER_SEARCH_LINES, find_header, read_delimited
from reelfeed.datasets.tables.json_rows import read_json_rows
from reelfeed.datasets.tables.rows import NoHeader, Rows, column_key
from reelfeed.datasets.text import BadFile, unopened

JSON_EXTENSIONS = (".jsonl", ".ndjson", ".json")
TABLE_EXTENSIONS = (".csv", ".tsv", ".parquet", *JSON_EXTENSIONS)

_PARQUET_BUFFER_BYTES = 1 << 22  # Without one, a whole column of embedded videos is read at once.

# In order of preference.
_PATH_KEYS = (
    *("file_name", "filename", "path", "file_path", "filepath", "media_path"),
    *("video_path", "video_file_name", "video", "image_path", "image_file_name", "image", "file"),
)


def path_keys(source: Source) -> Sequence[str]:
    """The columns that may name the media."""
    given = source.settings.path_column
    return _PATH_KEYS if given is None else [column_key(given)]


def read_table(source: Source, location: str) -> Rows:
    if location not in source.tables:
        source.tables[location] = _read(source, location)
    source.used.add(location)
    return source.tables[location]


def _read(source: Source, location: str) -> Rows:
    name = source.show(location)
    if extension(location) == ".parquet":
        with open_parquet(source, location) as file:
            table = file.read()
        keys = [column_key(key) for key in table.column_names]
        return Rows(name, table.rename_columns(keys), np.arange(1, len(table) + 1), "row")

    text = source.read_text(location)
    if not text or text.isspace():
        raise BadFile(f"{name} is empty. Write or download it again.")
    if extension(location) in JSON_EXTENSIONS:
        return read_json_rows(text, name)
    header_keys = path_keys(source)
    header = find_header(text, header_keys)
    if header is None:
        first_line = text.lstrip().partition("\n")[0][:100]
        raise NoHeader(
            f"{name} has no header with a column such as {header_keys[0]!r} in its first "
            f"{HEADER_SEARCH_LINES} lines; it starts with {first_line!r}. Add a header such as "
            "'file_name,caption', or name the column of media files with --path-column."
        )
    return read_delimited(text, name, header)


@contextlib.contextmanager
def open_parquet(source: Source, location: str) -> Iterator[pq.ParquetFile]:
    source.used.add(location)
    try:
        stream = storage.open_file(location)
    except OSError as error:
        raise unopened(source.show(location), error) from error
    try:
        with stream:
            yield pq.ParquetFile(stream, pre_buffer=False, buffer_size=_PARQUET_BUFFER_BYTES)
    except (pa.ArrowException, OSError) as error:
        raise BadFile(
            f"{source.show(location)} is not a whole Parquet file ({error}). Download or export it again."
        ) from error
