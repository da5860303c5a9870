"""JSONL, and JSON files that hold a list of objects."""

import contextlib
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.json

from reelfeed.datasets.tables.rows import NoHeader, Rows, column_key, join_lines, split_lines
from reelfeed.datasets.text import BadFile, parse_json

_BLOCK_BYTES = 1 << 24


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
