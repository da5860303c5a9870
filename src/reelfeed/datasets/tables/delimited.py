"""CSV and TSV as people and spreadsheets save them.

Arrow reads every line that is one well-formed row. The few others, such as values of several lines,
go through Python's `csv`, which can say what is wrong with a row and then carry on after it.
"""

import csv
import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from reelfeed.datasets.tables.rows import Rows, column_key, join_lines, split_lines

HEADER_SEARCH_LINES = 30
_DELIMITERS = ",;\t|"
_BLOCK_BYTES = 1 << 24


class Header(NamedTuple):
    line_index: int
    delimiter: str
    keys: list[str]


def find_header(text: str, known_keys: Collection[str]) -> Header | None:
    """The first line that names a known column, and the delimiter that makes it do so."""

    def is_known(key: str) -> bool:
        return key in known_keys or key == "messages" or key.endswith("_file_name")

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
