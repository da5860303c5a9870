"""Opening CSV, TSV, JSON, JSONL and Parquet files as people and spreadsheets save them.

Arrow reads every line that is one well-formed row. The few others, such as values of several lines,
go through Python, which can say what is wrong with a row and then carry on after it.
"""

import contextlib
import csv
import dataclasses
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.json
import pyarrow.parquet as pq
from numpy.typing import NDArray

from reelfeed import storage
from reelfeed.datasets.dataset import RawDataset
from reelfeed.datasets.files import (
    MAX_NESTING,
    MAX_SAMPLE_TEXT_BYTES,
    BadFile,
    extension,
    is_media,
    parse_json,
    unopened,
)
from reelfeed.datasets.rows import NoHeader, Rows, column_key, join_lines, split_lines, whole_characters
from reelfeed.tables import CHUNK_ROWS, TableChunks, in_chunks, spill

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
_BLOCK_BYTES = 2 * MAX_SAMPLE_TEXT_BYTES
_MAX_COLUMNS = 1000
_MAX_LINES_OF_ROW = 1000
_ROWS_SAMPLED = 2000
_JSON_KEY = re.compile(r'"(?:[^"\\]|\\.)*+"(?=\s*:)|"(?:[^"\\]|\\.)*+("|$)')
_LIST_KEYS = ("items", "data")  # under which one JSON object may hold all the rows


def path_keys(dataset: RawDataset) -> Sequence[str]:
    """The columns that may name the media."""
    given = dataset.settings.path_column
    return _PATH_KEYS if given is None else [column_key(given)]


def is_kinetics(keys: Collection[str]) -> bool:
    """Kinetics' lists name no files. Their clips are named after a video's id and the times."""
    return "youtube_id" in keys and "time_start" in keys


def column_keys(dataset: RawDataset, location: str) -> list[str]:
    if extension(location) != ".parquet":
        return list(read_table(dataset.peek, location).table.column_names)
    with open_parquet(dataset.peek, location) as file:
        return list(map(column_key, file.schema_arrow.names))


def read_columns(dataset: RawDataset, location: str, keys: Collection[str]) -> Rows:
    """A look at a table that is not itself used. Of a Parquet file, only these columns are fetched."""
    if extension(location) != ".parquet":
        return read_table(dataset.peek, location)
    with open_parquet(dataset.peek, location) as file:
        table = _read_parquet(file, [name for name in file.schema_arrow.names if column_key(name) in keys])
    return _parquet_rows(dataset.show(location), table)


def _read_parquet(file: pq.ParquetFile, columns: list[str] | None = None) -> pa.Table:
    if not file.metadata.num_rows or columns == []:
        return file.read(columns)
    return spill(pa.table(batch) for batch in file.iter_batches(CHUNK_ROWS, columns=columns))


def _parquet_rows(name: str, table: pa.Table) -> Rows:
    keys = [column_key(key) for key in table.column_names]
    return Rows(name, table.rename_columns(keys), np.arange(1, len(table) + 1), "row")


def read_table(dataset: RawDataset, location: str) -> Rows:
    if location not in dataset.tables:
        rows = _read(dataset, location)
        if extension(location) != ".parquet" and len(rows) > CHUNK_ROWS:
            rows = dataclasses.replace(rows, table=spill(in_chunks(rows.table)))
        dataset.tables[location] = rows
    dataset.mark_used([location])
    dataset.honour(*([] if extension(location) == ".parquet" else ["encoding"]))
    return tracked(dataset, dataset.tables[location])


def tracked(dataset: RawDataset, rows: Rows) -> Rows:
    """The same rows. Columns that are never taken from them get a warning."""
    names = []
    for position, (key, column) in enumerate(zip(rows.table.column_names, rows.table.columns, strict=True)):
        if key:
            names.append(key)
        # pandas writes its index with no name, and spreadsheets add empty columns.
        elif column.type == pa.string() and pc.any(pc.match_substring_regex(column, r"[^\s\d]")).as_py():
            names.append(f"column {position + 1} (no name)")
    return dataclasses.replace(rows, used=dataset.track_columns(names if len(rows) else ()).used)


def _read(dataset: RawDataset, location: str) -> Rows:
    name = dataset.show(location)
    if extension(location) == ".parquet":
        with open_parquet(dataset, location) as file:
            return _parquet_rows(name, _read_parquet(file))

    text = dataset.read_text(location)
    if not text or text.isspace():
        raise BadFile(f"{name} is empty. Write or download it again.")
    if extension(location) in JSON_EXTENSIONS:
        return read_json_rows(dataset, text, name)
    header_keys = [*path_keys(dataset), "youtube_id"]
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
    names: list[str]  # as they were typed


def find_header(text: str, is_known: Callable[[str], bool]) -> Header | None:
    """The first line that names a known column, and the delimiter that makes it do so."""
    headers = []
    for index, line in enumerate(text[: 1 << 18].split("\n")[:HEADER_SEARCH_LINES]):
        splits = [
            next(csv.reader([line[: 1 << 16]], delimiter=mark, skipinitialspace=True)) for mark in _DELIMITERS
        ]
        candidates = [
            Header(index, mark, [column_key(cell.lstrip("# ").strip("'")) for cell in cells], cells)
            for mark, cells in zip(_DELIMITERS, splits, strict=True)
        ]
        if candidates := [header for header in candidates if any(map(is_known, header.keys))]:
            headers.append(max(candidates, key=lambda header: len(header.keys)))
    # A title of one word, such as "Video", yields to a fuller header below it.
    return min(headers, key=lambda header: sum(map(bool, header.keys)) < 2, default=None)


def read_delimited(text: str, name: str, header: Header) -> Rows:
    """Every column is text."""
    mark, width = re.escape(header.delimiter), len(header.keys)
    if width > _MAX_COLUMNS:
        raise BadFile(f"{name} has more than {_MAX_COLUMNS:,} columns. Remove those that are not needed.")
    lines, blank, problems = _short_lines(text, name)
    cell = f'(?:"(?:[^"]|"")*"|[^"{mark}]*)'
    regular = pc.match_substring_regex(lines, f"^{cell}" + f"{mark}{cell}" * (width - 1) + "$")
    regular = regular.to_numpy(zero_copy_only=False)
    pending = ~blank
    pending[: header.line_index + 1] = False

    cells: list[list[str]] = []
    indices, doubtful = [], []
    for index in np.flatnonzero(pending & ~regular).tolist():
        if not pending[index]:
            continue
        try:
            # Each failure may have read far ahead, so a table that is full of them would take hours.
            most_lines = _MAX_LINES_OF_ROW if len(problems) < 100 else 20
            row, num_lines = _parse_row(lines.slice(index, most_lines), header)
        except csv.Error as error:
            problems.append(f"{name}, line {index + 1}: {error}")
            continue
        pending[index : index + num_lines] = False
        cells.append(row)
        indices.append(index)
        if num_lines > 1 and _seem_rows(lines.slice(index, num_lines).to_pylist(), header):
            doubtful.append((index + 1, index + num_lines))

    schema = pa.schema([(str(position), pa.string()) for position in range(width)])
    table = _read_regular(lines.filter(pending & regular), header.delimiter, schema)
    numbers = np.concatenate([np.flatnonzero(pending & regular), np.array(indices, np.int64)]) + 1
    if cells:
        others = pa.Table.from_arrays(list(zip(*cells, strict=True)), schema=schema)
        order = np.argsort(numbers)
        table, numbers = TableChunks(pa.concat_tables([table, others])).take(order), numbers[order]

    # Spreadsheets write an empty row as delimiters only, and joined files repeat their header.
    empty = pc.match_substring_regex(lines, f'^[\\s"{mark}]*$').to_numpy(zero_copy_only=False)
    repeated = pc.equal(lines, lines[header.line_index]).to_numpy(zero_copy_only=False)
    keep = ~repeated[numbers - 1] & ~(empty & regular)[numbers - 1]
    if cells:
        keep[np.isin(numbers - 1, [i for i, row in zip(indices, cells, strict=True) if not any(row)])] = False
    if not keep.all():
        table, numbers = table.filter(keep), numbers[keep]
    return Rows(name, table.rename_columns(header.keys), numbers, "line", problems, doubtful, header.keys)


def _short_lines(text: str, name: str) -> tuple[pa.Array, NDArray[np.bool_], list[str]]:
    """As `split_lines`. A line that is too long counts as blank, and gets a message."""
    lines, blank = split_lines(text)
    is_long = pc.binary_length(lines).to_numpy() > MAX_SAMPLE_TEXT_BYTES
    problems = [
        f"{name}, line {index + 1}: it is over the limit of {MAX_SAMPLE_TEXT_BYTES >> 20} MiB. Shorten it."
        for index in np.flatnonzero(is_long)
    ]
    return lines, blank | is_long, problems


def _seem_rows(lines: list[str], header: Header) -> bool:
    """Whether the lines of one quoted value look like rows of their own, which stray quotes have joined."""
    rows = [line.split(header.delimiter) for line in lines]
    num_naming_media = sum(any(is_media(cell.strip(' "')) for cell in row) for row in rows)
    if num_naming_media == 1:  # So has a caption of several lines, but prose has a space after its commas.
        return all(len(row) == len(header.keys) > 1 and not row[1].startswith(" ") for row in rows)
    return num_naming_media > 1 or min(map(len, rows)) >= len(header.keys) > 1


def _read_regular(lines: pa.Array, delimiter: str, schema: pa.Schema) -> pa.Table:
    if len(lines) == 0:
        return schema.empty_table()
    return pyarrow.csv.read_csv(
        join_lines(lines),
        pyarrow.csv.ReadOptions(column_names=schema.names, block_size=_BLOCK_BYTES),
        pyarrow.csv.ParseOptions(delimiter=delimiter),
        pyarrow.csv.ConvertOptions(column_types=schema),
    )


def _parse_row(lines: pa.Array, header: Header) -> tuple[list[str], int]:
    """The cells of the row that starts at the first line, and how many lines it takes."""
    following = (line.as_py().rstrip(" ") + "\n" for line in lines)
    reader = csv.reader(following, delimiter=header.delimiter, skipinitialspace=True, strict=True)
    try:
        row, num_lines = next(reader), reader.line_num
    except csv.Error:
        if header.delimiter != "\t":
            raise csv.Error(
                "a value opens with a quote that does not close at its end, or it is far too long. Put the "
                "whole value in double quotes, and write each quote inside it twice."
            ) from None
        row, num_lines = lines[0].as_py().split("\t"), 1  # Plain TSV knows no quoting.

    width = len(header.keys)
    named = max(position for position, key in enumerate(header.keys, 1) if key)
    if any(cell.strip() for cell in row[width:]):
        raise csv.Error(
            f"{len(row)} values, where the header names {named}. Put a value that holds "
            f"{header.delimiter!r} in double quotes."
        )
    return (row + [""] * width)[:width], num_lines


def read_json_rows(dataset: RawDataset, text: str, name: str) -> Rows:
    """Goes by the content, for either form turns up under either extension."""
    if (entries := _entries(dataset, text, name)) is not None:
        return from_objects(name, "entry", list(enumerate(entries, 1)), [])

    lines, blank, problems = _short_lines(text, name)
    lines, numbers = lines.filter(~blank), np.flatnonzero(~blank) + 1
    # Arrow reads a tidy file; one bad line, or a column of mixed types, sends it through Python.
    with contextlib.suppress(pa.ArrowException, UnicodeError):
        if _are_plain(lines):
            options = pyarrow.json.ReadOptions(block_size=_BLOCK_BYTES)
            table = pyarrow.json.read_json(join_lines(lines), options)
            keys = [column_key(key) for key in table.column_names]
            has_dates = any(pa.types.is_timestamp(kind) for kind in table.schema.types)
            if len(table) == len(lines) and len(set(keys)) == len(keys) and not has_dates:
                return Rows(name, table.rename_columns(keys), numbers, "line", problems)

    objects = []
    for number, line in zip(numbers.tolist(), lines.to_pylist(), strict=True):
        try:
            objects.append((number, parse_json(line.strip().removesuffix(","), name, number)))
        except BadFile as error:
            problems.append(f"{error} Each line must hold one whole object.")
    rows = from_objects(name, "line", objects, problems)
    if problems and not len(rows):
        raise BadFile(problems[0])
    return rows


def _entries(dataset: RawDataset, text: str, name: str) -> list[Any] | None:
    """The rows of a text that is one JSON value. None if it has an object on each line."""
    first_line, _, rest = text.lstrip()[: 2 * MAX_SAMPLE_TEXT_BYTES].partition("\n")
    is_whole = first_line.rstrip() == "{" or (not rest.strip() and extension(name) == ".json")
    is_list = first_line.startswith("[") and (rest[:1] != "{" or re.match(r"\[\s*($|\{)", first_line))
    if not is_whole and not is_list:
        return None
    value = parse_json(text, name)
    if isinstance(value, list):
        return value
    if isinstance(value, dict):
        is_row = any(column_key(key) in path_keys(dataset) and is_media(str(value[key])) for key in value)
        for key in () if is_row else _LIST_KEYS:
            if isinstance(value.get(key), list):
                return list(dataset.fields(value, name)[key])
        # sd-scripts describes each file under its name.
        described = [each for each in value.values() if isinstance(each, dict)]
        if 2 * len(described) > len(value) and any("caption" in each or "tags" in each for each in described):
            return [each | {"path": key} if isinstance(each, dict) else each for key, each in value.items()]
    if rest.strip():
        raise NoHeader(f"{name} holds one JSON object. Write a list of objects, or one object on each line.")
    return None


def _are_plain(lines: pa.Array) -> bool:
    """Arrow's reader has no limits: deep nesting overflows its stack, and many keys fill the memory."""
    long = lines.filter(pc.greater(pc.binary_length(lines), _MAX_COLUMNS))
    many_brackets = pc.match_substring_regex(lines, rf"^(?:[^\[{{]*[\[{{]){{{MAX_NESTING + 1}}}")
    if many_brackets.true_count or (pc.count_substring(long, ":").to_numpy() > _MAX_COLUMNS).any():
        return False
    return _have_few_keys(lines[:: len(lines) // _ROWS_SAMPLED + 1].to_pylist())


def _have_few_keys(texts: Iterable[str]) -> bool:
    """Arrow gives every row room for every key, at any depth."""
    keys = {match[0] for text in texts for match in _JSON_KEY.finditer(text) if match[1] is None}
    return len(keys) <= _MAX_COLUMNS // 2


def from_objects(name: str, unit: str, objects: Sequence[tuple[int, Any]], problems: list[str]) -> Rows:
    problems += [
        f'{name}, {unit} {number}: not a JSON object. Write it as {{"file_name": ..., "caption": ...}}.'
        for number, value in objects
        if not isinstance(value, dict)
    ]
    kept, keys = [], set[str]()
    for number, value in objects:
        if isinstance(value, dict):
            if len(keys) + len(new := value.keys() - keys) > _MAX_COLUMNS:
                problems.append(
                    f"{name}, {unit} {number}: its keys would give the table more than {_MAX_COLUMNS:,} "
                    "columns. Give all rows the same keys."
                )
            else:
                keys |= new
                kept.append((number, value))
    objects = kept
    columns: dict[str, list[Any]] = {}
    by_spelling: dict[str, list[Any]] = {}
    for row, (_, value) in enumerate(objects):
        for key, cell in value.items():
            if key not in by_spelling:
                by_spelling[key] = columns.setdefault(column_key(key), [None] * len(objects))
            by_spelling[key][row] = cell
    table = pa.Table.from_arrays([_to_array(cells) for cells in columns.values()], names=list(columns))
    mixed = [key for key, cells in columns.items() if not all(isinstance(cell, str | None) for cell in cells)]
    numbers = np.array([number for number, _ in objects], np.int64)
    return Rows(name, table, numbers, unit, problems, untyped=mixed)


def _to_array(cells: list[Any]) -> pa.Array:
    """A column of mixed types becomes text, or lists of text."""
    kinds = {type(cell) for cell in cells} - {type(None)}
    sampled = (json.dumps(cell) for cell in cells[:: len(cells) // _ROWS_SAMPLED + 1])
    if len(kinds) == 1 and (kinds.isdisjoint([list, dict]) or _have_few_keys(sampled)):
        with contextlib.suppress(pa.ArrowException, OverflowError, UnicodeError):
            return pa.array(cells)
    if any(isinstance(cell, list) for cell in cells):
        lists = [cell if isinstance(cell, list) or cell is None else [cell] for cell in cells]
        return pa.array([cell and list(map(as_text, cell)) for cell in lists], pa.list_(pa.string()))
    return pa.array(map(as_text, cells), pa.string())


def as_text(cell: Any) -> str | None:
    if cell is None:
        return None
    return whole_characters(cell) if isinstance(cell, str) else json.dumps(cell)
