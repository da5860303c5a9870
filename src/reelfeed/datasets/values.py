"""The values that `columns` and `where` ask for, as the formats find them.

Only the whole dataset shows what a column holds. So until the scan ends, a key has a column in the records
for each form in which its values came, such as `int64` or `text`, and a row has a value in at most one.
"""

import collections
import io
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from reelfeed.datasets.files import BadFile, decode, extension, fold, is_media, parse_json
from reelfeed.datasets.filters import is_named, nested_keys
from reelfeed.datasets.rows import Rows, column_key, is_list_of_texts, whole_characters
from reelfeed.datasets.settings import ScanSettings
from reelfeed.tables import in_chunks, map_chunks, spill

# The forms, beside NumPy's names of types for numbers, and those with ARRAY after them.
TEXT, TEXTS, ERROR, ARRAY = "text", "texts", "error", "[]"
CELL = "cell"  # text that may spell a number or a list, as in a CSV file
MAX_VALUE_BYTES = 1 << 20

_PREFIX = "value:"
_EXTENSIONS = (".npy", ".json", ".cls", ".txt", ".text")
_TYPES = {TEXT: pa.string(), CELL: pa.string(), ERROR: pa.string(), TEXTS: pa.list_(pa.string())}


class Cell(str):
    """The content of a text file."""


def array_type(dtype: Any) -> pa.DataType:
    """Of arrays that may differ in shape."""
    return pa.struct({"shape": pa.list_(pa.int64()), "values": pa.large_list(pa.from_numpy_dtype(dtype))})


def forms_of(records: pa.Table, key: str) -> dict[str, pa.ChunkedArray]:
    parts = (name.split(":", 2) for name in records.column_names if name.startswith(_PREFIX))
    return {form: records[f"{_PREFIX}{form}:{key}"] for _, form, own in parts if own == key}


def keys_with_values(records: pa.Table) -> set[str]:
    return {name.split(":", 2)[2] for name in records.column_names if name.startswith(_PREFIX)}


def without_values(records: pa.Table) -> pa.Table:
    return records.select([name for name in records.column_names if not name.startswith(_PREFIX)])


def with_values(records: pa.Table, values: Mapping[str, Any]) -> pa.Table:
    for name, column in values.items():
        records = records.append_column(name, column)
    return records


def from_rows(rows: Rows, keys: Iterable[str]) -> dict[str, pa.ChunkedArray]:
    """Further columns for the records of a table, for those of the keys that it has."""
    columns: dict[str, pa.ChunkedArray] = {}
    for key in keys:
        if (column := _find_column(rows, key)) is not None:
            forms = sort_column(column, is_typed=key not in rows.untyped)
            is_cells = key in rows.untyped and column.type == pa.string()
            if is_cells and (doubts := _doubtful_points(rows, key)):
                forms[ERROR] = doubts
            columns |= {f"{_PREFIX}{form}:{key}": values for form, values in forms.items()}
    return columns


def _doubtful_points(rows: Rows, key: str) -> pa.ChunkedArray | None:
    """In a table whose other columns have decimal commas, `1.250` may be a thousand and more."""

    def fits(key: str, pattern: str) -> pa.ChunkedArray:
        return map_chunks(lambda some: pc.match_substring_regex(some, pattern), rows.table[key])

    is_doubtful = fits(key, r"^\s*[+-]?[1-9]\d{0,2}\.\d{3}\s*$")
    if not pc.any(is_doubtful).as_py() or pc.any(pc.and_not(fits(key, r"\."), is_doubtful)).as_py():
        return None
    kinds = dict(zip(rows.table.column_names, rows.table.schema.types, strict=True))
    others = (
        each for each in kinds if kinds[each] == pa.string() and rows.table.column_names.count(each) == 1
    )
    if not any(pc.any(fits(each, r"^\s*[+-]?[\d.]+,(\d\d?|\d{4,})\s*$")).as_py() for each in others):
        return None
    remedy = "' is unclear beside decimal commas. Write it with no thousands separator."
    return rows.row_errors(is_doubtful, "'", rows.text(key), remedy)


def from_samples(samples: Sequence[Mapping[str, Any]]) -> dict[str, pa.Array]:
    """Further columns for records, from each one's values by key."""
    keys = sorted({key for sample in samples for key in sample})
    return {
        f"{_PREFIX}{form}:{key}": values
        for key in keys
        for form, values in sort_values([sample.get(key) for sample in samples]).items()
    }


def pick(fields: Mapping[str, Any], where: str | None, keys: Iterable[str]) -> dict[str, Any]:
    """What is asked for of one sample's JSON. `a.b` is the key `b` of the object under `a`."""
    values = {key: fields[key] for key in fields if is_named(key, where)} if where else {}
    for key in (*keys, *nested_keys(where or "")):
        first, *others = [key] if key in fields else key.split(".")
        value = fields.get(first)
        for part in others:
            inner = value.items() if isinstance(value, dict) else ()
            value = next((item for name, item in inner if column_key(name) == part), None)
        values |= {} if value is None else {key: value}
    return values


def file_endings(settings: ScanSettings) -> dict[str, list[str]]:
    """For each key, how the name of a file that holds its value may end: `.pose.npy`, or `.cls` for `cls`."""
    return {
        column_key(source): [
            *(f".{fold(source)}{ending}" for ending in _EXTENSIONS if extension(source) not in _EXTENSIONS),
            *([] if is_media(f"a.{source}") else [f".{fold(source)}"]),
        ]
        for source in settings.column_sources.values()
    }


def parse_file(data: bytes | None, name: str, encoding: str) -> Any:
    """The value in a file, or a `BadFile` that says why it has none. Without `data`, it is too large."""
    try:
        if data is None or len(data) > MAX_VALUE_BYTES:
            raise BadFile(f"{name} is over the limit of {MAX_VALUE_BYTES >> 20} MiB for a value. Shorten it.")
        if extension(name) == ".npy":
            return np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)
        if data.startswith((b"PK\x03\x04", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")):
            raise BadFile(f"{name} is an archive or a pickle, which is never loaded. Save it with np.save.")
        text = decode(data, name, encoding)
        return parse_json(text, name) if extension(name) == ".json" else Cell(text.strip()) or None
    except BadFile as error:
        return error
    except (ValueError, MemoryError, OverflowError, EOFError, TypeError, SyntaxError):
        return BadFile(f"{name} is damaged, or holds pickled objects, which are never loaded. Save it again.")


def sort_values(values: Sequence[Any]) -> dict[str, pa.Array]:
    """Python's values, by form."""
    forms: dict[str, list[Any]] = collections.defaultdict(lambda: [None] * len(values))
    for row, value in enumerate(values):
        if value is not None:
            form, plain = _sort_value(value)
            forms[form][row] = plain
    return {form: _to_arrow(form, column) for form, column in forms.items()}


def _sort_value(value: Any) -> tuple[str, Any]:
    if isinstance(value, BadFile):
        return ERROR, whole_characters(str(value))
    if isinstance(value, str):
        return CELL if isinstance(value, Cell) else TEXT, whole_characters(value)
    if type(value) in (bool, float) or (type(value) is int and abs(value) < 2**63):
        return {bool: "bool", int: "int64", float: "float64"}[type(value)], value
    if isinstance(value, list) and value and all(isinstance(item, str) for item in value):
        return TEXTS, list(map(whole_characters, value))
    if not isinstance(value, list | np.ndarray):
        return TEXT, json.dumps(value, default=str)
    try:
        array = np.asarray(value, bool if isinstance(value, list) and not value else None)
        if array.dtype == object and not any(isinstance(item, str | dict) for item in array.flat):
            array = array.astype(np.float64)  # A null becomes NaN.
    except (ValueError, TypeError, OverflowError):
        return ERROR, "its lists differ in length. Pad them, so that they make an array."
    if isinstance(value, np.ndarray) and array.dtype.kind == "U" and array.ndim < 2:
        return _sort_value(array.tolist())
    if array.dtype.kind not in "biuf" or array.itemsize > 8:
        if isinstance(value, list):
            return TEXT, json.dumps(value, default=str)
        return ERROR, f"it holds {array.dtype}, and not plain numbers. Save it as float32."
    return (array.dtype.name + ARRAY, array) if array.ndim else (array.dtype.name, array[()])


def _to_arrow(form: str, values: list[Any]) -> pa.Array:
    if not form.endswith(ARRAY):
        return pa.array(values, _TYPES.get(form) or pa.from_numpy_dtype(np.dtype(form)))
    dtype = np.dtype(form.removesuffix(ARRAY))
    sizes = [0 if each is None else each.size for each in values]
    flat = np.concatenate([each.ravel() for each in values if each is not None], dtype=dtype)
    shapes = pa.array([() if each is None else each.shape for each in values], pa.list_(pa.int64()))
    return pa.StructArray.from_arrays(
        [shapes, pa.LargeListArray.from_arrays(np.cumsum([0, *sizes]), flat)],
        ["shape", "values"],
        mask=pa.array([each is None for each in values]),
    )


def _find_column(rows: Rows, key: str) -> pa.ChunkedArray | None:
    first, *others = [key] if rows.present([key]) else key.split(".")
    column = rows.column(first) if rows.present([first]) else None
    for part in others:
        if column is None or not pa.types.is_struct(column.type):
            return None
        places = {column_key(field.name): place for place, field in enumerate(column.type)}
        column = pc.struct_field(column, [places[part]]) if part in places else None
    return column


def _is_number(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind))


def sort_column(column: pa.ChunkedArray, is_typed: bool) -> dict[str, pa.ChunkedArray]:
    """The usual types stay in Arrow, and the others go through Python."""
    kind = column.type
    if _is_number(kind):
        return {np.dtype(kind.to_pandas_dtype()).name: column}
    if pa.types.is_decimal(kind):
        return {CELL: map_chunks(lambda some: some.cast(pa.string()), column)}
    if kind in (pa.string(), pa.large_string(), pa.null()) or pa.types.is_temporal(kind):
        return {TEXT if is_typed else CELL: map_chunks(lambda some: some.cast(pa.string()), column)}
    if is_list_of_texts(kind):
        return {TEXTS: map_chunks(lambda some: some.cast(_TYPES[TEXTS]), column)}

    def sort_chunk(some: pa.Array) -> pa.Table:
        is_list = pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)
        if is_list and _is_number(kind.value_type) and not some.flatten().null_count:
            lengths = pc.list_value_length(some).fill_null(0).cast(pa.int64())
            shapes = pa.ListArray.from_arrays(np.arange(len(some) + 1, dtype=np.int32), lengths)
            values = pa.LargeListArray.from_arrays(np.append(0, np.cumsum(lengths)), some.flatten())
            arrays = pa.StructArray.from_arrays([shapes, values], ["shape", "values"], mask=some.is_null())
            return pa.table({np.dtype(kind.value_type.to_pandas_dtype()).name + ARRAY: arrays})
        cells = [_as_stored(cell, kind) for cell in some.to_pylist()]
        return pa.table({ERROR: pa.nulls(len(some), pa.string())} | sort_values(cells))

    table = spill(sort_chunk(chunk[0].combine_chunks()) for chunk in in_chunks(pa.table([column], ["value"])))
    return dict(zip(table.column_names, table.columns, strict=True))


def _as_stored(cell: Any, kind: pa.DataType) -> Any:
    """Lists of lists keep the type of their numbers."""
    if isinstance(cell, bytes):
        return parse_file(cell, "the embedded .npy", "utf-8")
    while hasattr(kind, "value_type"):
        kind = kind.value_type
    if isinstance(cell, list) and pa.types.is_floating(kind):
        try:
            return np.array(cell, kind.to_pandas_dtype())
        except ValueError:
            return cell
    return cell
