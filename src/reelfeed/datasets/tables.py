"""Opening CSV, TSV, JSON, JSONL and Parquet files as people and spreadsheets save them.

Arrow reads every line that is one well-formed row. The few others, such as values of several lines,
go through Python, which can say what is wrong with a row and then carry on after it.
"""

import contextlib
import csv
import json
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.json
import pyarrow.parquet as pq

from reelfeed import storage
from reelfeed.datasets.dataset import RawDataset
from reelfeed.datasets.files import BadFile, extension, parse_json, unopened
from reelfeed.datasets.rows import NoHeader, Rows, column_key, join_lines, split_lines

JSON_EXTENSIONS = (".jsonl", ".ndjson", ".json")
TABLE_EXTENSIONS = (".csv", ".tsv", ".parquet", *JSON_EXTENSIONS)

_PARQUET_BUFFER_BYTES = 1 << 22  # Without one, a whole column of embedded videos is read at once.

# In order of preference.
_PATH_KEYS = (
    *("file_name", "filename", "path", "file_path", "filepath", "media_path"),
    *("video_path", "video_file_name", "video", "image_path", "image_file_name", "image", "file"),
)

HEADER_SEARCH_LINES = 30
_DELIMITERS = ",;\t|"
_BLOCK_BYTES = 1 << 24


def path_keys(dataset: RawDataset) -> Sequence[str]:
    """The columns that may name the media."""
    given = dataset.settings.path_column
    return _PATH_KEYS if given is None else [column_key(given)]


def read_table(dataset: RawDataset, location: str) -> Rows:
    if location not in dataset.tables:
        dataset.tables[location] = _read(dataset, location)
    dataset.mark_used([location])
    return dataset.tables[location]


def _read(dataset: RawDataset, location: str) -> Rows:
    name = dataset.show(location)
    if extension(location) == ".parquet":
        with open_parquet(dataset, location) as file:
            table = file.read()
        keys = [column_key(key) for key in table.column_names]
        return Rows(name, table.rename_columns(keys), np.arange(1, len(table) + 1), "row")

    text = dataset.read_text(location)
    if not text or text.isspace():
        raise BadFile(f"{name} is empty. Write or download it again.")
    if extension(location) in JSON_EXTENSIONS:
        return read_json_rows(text, name)
    header_keys = path_keys(dataset)
    header = find_header(text, lambda key: key in header_keys or dataset.row_parser.knows_column(key))
    if header is None:
        first_line = text.lstrip().partition("\n")[0][:100]
        raise NoHeader(
            f"{name} has no header with a column such as {header_keys[0]!r} in its first "
            f"{HEADER_SEARCH_LINES} lines; it starts with {first_line!r}. Add a header such as "
            "'file_name,caption', or name the column of media files with `path_column`."
        )
    return read_delimited(text, name, header)


@contextlib.contextmanager
def open_parquet(dataset: RawDataset, location: str) -> Iterator[pq.ParquetFile]:
    dataset.mark_used([location])
    try:
        stream = storage.open_file(location)
    except OSError as error:
        raise unopened(dataset.show(location), error) from error
    try:
        with stream:
            yield pq.ParquetFile(stream, pre_buffer=False, buffer_size=_PARQUET_BUFFER_BYTES)
    except (pa.ArrowException, OSError) as error:
        raise BadFile(
            f"{dataset.show(location)} is not a whole Parquet file ({error}). Download or export it again."
        ) from error


class Header(NamedTuple):
    line_index: int
    delimiter: str
    keys: list[str]


def find_header(text: str, is_known: Callable[[str], bool]) -> Header | None:
    """The first line that names a known column, and the delimiter that makes it do so."""
    headers = []
    for index, line in enumerate(text[: 1 << 18].split("\n")[:HEADER_SEARCH_LINES]):
        splits = [
            next(csv.reader([line[: 1 << 16]], delimiter=mark, skipinitialspace=True)) for mark in _DELIMITERS
        ]
        candidates = [
            Header(index, mark, [column_key(cell.lstrip("# ").strip("'")) for cell in cells])
            for mark, cells in zip(_DELIMITERS, splits, strict=True)
        ]
        if candidates := [header for header in candidates if any(map(is_known, header.keys))]:
            headers.append(max(candidates, key=lambda header: len(header.keys)))
    # A title of one word, such as "Video", yields to a fuller header below it.
    return min(headers, key=lambda header: sum(map(bool, header.keys)) < 2, default=None)


def read_delimited(text: str, name: str, header: Header) -> Rows:
    """Every column is text."""
    lines, blank = split_lines(text)
    mark, width = re.escape(header.delimiter), len(header.keys)
    cell = f'(?:"(?:[^"]|"")*"|[^"{mark}]*)'
    regular = pc.match_substring_regex(lines, f"^{cell}" + f"{mark}{cell}" * (width - 1) + "$")
    regular = regular.to_numpy(zero_copy_only=False)
    pending = ~blank
    pending[: header.line_index + 1] = False

    cells: list[list[str]] = []
    indices, problems = [], []
    for index in np.flatnonzero(pending & ~regular).tolist():
        if not pending[index]:
            continue
        try:
            row, num_lines = _parse_row(lines, index, header)
        except csv.Error as error:
            problems.append(f"{name}, line {index + 1}: {error}")
            continue
        pending[index : index + num_lines] = False
        cells.append(row)
        indices.append(index)

    schema = pa.schema([(str(position), pa.string()) for position in range(width)])
    table = _read_regular(lines.filter(pending & regular), header.delimiter, schema)
    numbers = np.concatenate([np.flatnonzero(pending & regular), np.array(indices, np.int64)]) + 1
    if cells:
        others = pa.Table.from_arrays(list(zip(*cells, strict=True)), schema=schema)
        order = np.argsort(numbers)
        table, numbers = pa.concat_tables([table, others]).take(order), numbers[order]

    # Spreadsheets write an empty row as delimiters only, and joined files repeat their header.
    empty = pc.match_substring_regex(lines, f'^[\\s"{mark}]*$').to_numpy(zero_copy_only=False)
    repeated = pc.equal(lines, lines[header.line_index]).to_numpy(zero_copy_only=False)
    keep = ~repeated[numbers - 1] & ~(empty & regular)[numbers - 1]
    if cells:
        keep[np.isin(numbers - 1, [i for i, row in zip(indices, cells, strict=True) if not any(row)])] = False
    if not keep.all():
        table, numbers = table.filter(keep), numbers[keep]
    return Rows(name, table.rename_columns(header.keys), numbers, problems=problems)


def _read_regular(lines: pa.Array, delimiter: str, schema: pa.Schema) -> pa.Table:
    if len(lines) == 0:
        return schema.empty_table()
    longest_bytes = pc.max(pc.binary_length(lines)).as_py()
    return pyarrow.csv.read_csv(
        join_lines(lines),
        pyarrow.csv.ReadOptions(column_names=schema.names, block_size=max(_BLOCK_BYTES, 2 * longest_bytes)),
        pyarrow.csv.ParseOptions(delimiter=delimiter),
        pyarrow.csv.ConvertOptions(column_types=schema),
    )


def _parse_row(lines: pa.Array, index: int, header: Header) -> tuple[list[str], int]:
    """The cells of the row that starts at a line, and how many lines it takes."""

    def following() -> Iterator[str]:
        for position in range(index, len(lines)):
            yield lines[position].as_py().rstrip(" ") + "\n"

    reader = csv.reader(following(), delimiter=header.delimiter, skipinitialspace=True, strict=True)
    try:
        row, num_lines = next(reader), reader.line_num
    except csv.Error:
        if header.delimiter != "\t":
            raise csv.Error(
                "a value opens with a quote that does not close at its end. Put the whole value in "
                "double quotes, and write each quote inside it twice."
            ) from None
        row, num_lines = lines[index].as_py().split("\t"), 1  # Plain TSV knows no quoting.

    width = len(header.keys)
    named = max(position for position, key in enumerate(header.keys, 1) if key)
    if any(cell.strip() for cell in row[width:]):
        raise csv.Error(
            f"{len(row)} values, where the header names {named}. Put a value that holds "
            f"{header.delimiter!r} in double quotes."
        )
    return (row + [""] * width)[:width], num_lines


def read_json_rows(text: str, name: str) -> Rows:
    """Goes by the content, for either form turns up under either extension."""
    if text.lstrip().startswith("["):
        entries = parse_json(text, name)
        return _from_objects(name, "entry", list(enumerate(entries, 1)), [])

    lines, blank = split_lines(text)
    lines, numbers = lines.filter(~blank), np.flatnonzero(~blank) + 1
    # Arrow reads a tidy file; one bad line, or a column of mixed types, sends it through Python.
    with contextlib.suppress(pa.ArrowException):
        table = pyarrow.json.read_json(join_lines(lines), pyarrow.json.ReadOptions(block_size=_BLOCK_BYTES))
        keys = [column_key(key) for key in table.column_names]
        has_dates = any(pa.types.is_timestamp(kind) for kind in table.schema.types)
        if len(table) == len(lines) and len(set(keys)) == len(keys) and not has_dates:
            return Rows(name, table.rename_columns(keys), numbers)

    if len(lines) > 1 and lines[0].as_py().strip() == "{":
        parse_json(text, name)
        raise NoHeader(f"{name} holds one JSON object. Write a list of objects, or one object on each line.")

    objects, problems = [], []
    for number, line in zip(numbers.tolist(), lines.to_pylist(), strict=True):
        try:
            objects.append((number, json.loads(line.strip().removesuffix(","), strict=False)))
        except json.JSONDecodeError as error:
            problems.append(
                f"{name}, line {number}: not valid JSON ({error.msg}, at column {error.colno}). "
                "Write one whole object on each line."
            )
    rows = _from_objects(name, "line", objects, problems)
    if problems and not len(rows):
        raise BadFile(problems[0])
    return rows


def _from_objects(name: str, unit: str, objects: Sequence[tuple[int, Any]], problems: list[str]) -> Rows:
    problems += [
        f'{name}, {unit} {number}: not a JSON object. Write it as {{"file_name": ..., "caption": ...}}.'
        for number, value in objects
        if not isinstance(value, dict)
    ]
    objects = [(number, value) for number, value in objects if isinstance(value, dict)]
    columns: dict[str, list[Any]] = {}
    by_spelling: dict[str, list[Any]] = {}
    for row, (_, value) in enumerate(objects):
        for key, cell in value.items():
            if key not in by_spelling:
                by_spelling[key] = columns.setdefault(column_key(key), [None] * len(objects))
            by_spelling[key][row] = cell
    table = pa.Table.from_arrays([_to_array(cells) for cells in columns.values()], names=list(columns))
    return Rows(name, table, np.array([number for number, _ in objects], np.int64), unit, problems)


def _to_array(cells: list[Any]) -> pa.Array:
    """A column of mixed types becomes text, or lists of text."""
    if len({type(cell) for cell in cells} - {type(None)}) == 1:
        with contextlib.suppress(pa.ArrowException, OverflowError, UnicodeError):
            return pa.array(cells)
    if any(isinstance(cell, list) for cell in cells):
        lists = [cell if isinstance(cell, list) or cell is None else [cell] for cell in cells]
        return pa.array([cell and list(map(as_text, cell)) for cell in lists], pa.list_(pa.string()))
    return pa.array(map(as_text, cells), pa.string())


def as_text(cell: Any) -> str | None:
    """JSON can spell half of a surrogate pair, as in a caption cut in mid-emoji. Arrow cannot hold one."""
    if cell is None:
        return None
    return (cell if isinstance(cell, str) else json.dumps(cell)).encode(errors="ignore").decode()
