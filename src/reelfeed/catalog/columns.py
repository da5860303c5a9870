"""The last step of a scan: each of the user's columns gets one type, from which its form in a batch follows.

A number is a plain column, and arrays of one shape are lists of fixed sizes. Neither has nulls: a missing
value is NaN. Text, lists of text, and arrays that differ in shape (`values.array_type`) may be null.
"""

import functools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from reelfeed.catalog.filtering import COLUMN, measure, sample_rows
from reelfeed.catalog.scoring import PARTS, Parts
from reelfeed.datasets import ScanSettings, values
from reelfeed.datasets.choosing import apply_where
from reelfeed.datasets.files import BadFile
from reelfeed.datasets.filters import IS_TESTED, MEASURED, SCORES
from reelfeed.datasets.records import as_lists, skip_where
from reelfeed.datasets.rows import NO_TEXT, Rows, present_texts, read_lists, read_numbers
from reelfeed.datasets.values import ARRAY, CELL, ERROR, TEXT, TEXTS
from reelfeed.tables import TableChunks, in_chunks, in_pieces, map_chunks, spill
from reelfeed.workers import Ranks

_NUMBER, _ARRAY, _TEXT = "a number", "an array", "text"
_EMPTY = f"bool{ARRAY}"  # The form of [], which has no type of its own.
_WHOLE = r"^-?\d{1,18}$"
_NAME_OF_DIGITS = r"^(0\d+|\d{19,})$"  # As a number, it would lose its zeros or its last digits.
_AMBIGUOUS = r"^[+-]?\d{1,3}[.,]\d{3}$"
_LIST_OF_NUMBERS = r"(?i)^[\[(]([-+\d.,e\s\[\]()]|nan|none|null)*[\])]$"
_EXACT_IN_FLOAT64 = 2**53

Flags = NDArray[np.bool_]
Forms = dict[str, pa.ChunkedArray]


def finish_columns(
    table: pa.Table,
    settings: ScanSettings,
    label_names: Sequence[str],
    messages: pa.Table | None,
    ranks: Ranks,
) -> tuple[pa.Table, list[str]]:
    """The catalog's table with the rest of `where` applied and the columns made, and warnings."""
    is_sample = sample_rows(len(table), messages)

    def usable() -> Flags:
        return np.asarray(is_sample & table["reason"].is_null().to_numpy())

    def measured(name: str) -> pa.ChunkedArray:
        return _measured(table, name, label_names)

    if settings.where:
        table = apply_where(
            table, settings.where, usable(), measure=lambda key: None if key in SCORES else measured(key)
        )
        if IS_TESTED in table.column_names:  # What is still open depends on a score.
            rows = np.flatnonzero(usable() & ~table[IS_TESTED].fill_null(False).to_numpy())
            table = _test_scores(table, settings, label_names, rows, ranks, is_splittable=messages is None)
    own = values.keys_with_values(table)
    scored = {name: key for name, key in settings.column_keys.items() if key in SCORES and key not in own}
    if scored:
        parts = Parts(table, settings, np.flatnonzero(usable()), ranks)
        table = parts.without_failures(table)
    sorted_forms = {}
    for name, key in settings.column_keys.items():
        forms = values.forms_of(table, key)
        if key == "label" and table["label"].null_count < len(table):
            forms = {"int64": table["label"].fill_null(-1)}
        elif name in scored:
            forms = {"float64": pa.chunked_array([parts.whole(key)])}
            table = table.append_column(PARTS + COLUMN + name, parts.listed(key))
        elif key in MEASURED and not forms:
            forms = values.sort_column(measured(key), is_typed=True)
        sorted_forms[name], reasons = _keep_usual_kind(name, forms, usable())
        table = skip_where(table, pc.and_(reasons.is_valid(), is_sample), reasons)

    table = values.without_values(table.select([name for name in table.column_names if name != IS_TESTED]))
    warnings = []
    for name, forms in sorted_forms.items():
        is_missing = usable() & ~_has_any(forms.values(), len(table))
        column = _join_forms(forms, usable(), has_gaps=bool(is_missing.any()))
        table = table.append_column(COLUMN + name, column)
        if is_missing.any():
            warnings.append(
                f"Files with no value for the column {name!r}: {is_missing.sum():,}, such as "
                f"{table['path'][int(is_missing.argmax())].as_py()}. Batches have "
                f"{'None' if column.null_count else 'NaN'} for them."
            )
    return table, warnings


def _measured(table: pa.Table, name: str, label_names: Sequence[str]) -> pa.ChunkedArray:
    return spill(pa.table([measure(chunk, name, label_names)], [name]) for chunk in in_chunks(table))[0]


def _test_scores(
    table: pa.Table,
    settings: ScanSettings,
    label_names: Sequence[str],
    rows: NDArray[np.int64],
    ranks: Ranks,
    is_splittable: bool,
) -> pa.Table:
    if not len(rows):
        return table
    files = TableChunks(table)

    def judge(owners: NDArray[np.int64], scores: Mapping[str, pa.Array]) -> pa.Array:
        some = files.take(owners)

        def measured(key: str) -> pa.Array:
            return scores[key] if key in SCORES else _measured(some, key, label_names)

        return apply_where(some, settings.where or "", np.ones(len(some), bool), measure=measured)["reason"]

    return Parts(table, settings, rows, ranks).judged(table, judge, is_splittable)


def _has_any(columns: Any, num_rows: int) -> Flags:
    flags = (pc.invert(pc.is_null(column, nan_is_null=True)).to_numpy() for column in columns)
    return functools.reduce(np.logical_or, flags, np.zeros(num_rows, bool))


def _kind_of(form: str) -> str:
    return _TEXT if form in (TEXT, TEXTS) else _ARRAY if form.endswith(ARRAY) else _NUMBER


def _keep_usual_kind(name: str, forms: Forms, is_usable: Flags) -> tuple[Forms, pa.ChunkedArray]:
    """The forms of the kind that most samples have, and why the other samples cannot be used."""
    forms = dict(forms)
    is_sound = is_usable & forms[ERROR].is_null().to_numpy() if ERROR in forms else is_usable
    for form, column in _read_cells(forms.pop(CELL), is_sound).items() if CELL in forms else ():
        forms[form] = map_chunks(pc.coalesce, forms[form], column) if form in forms else column
    errors = [forms.pop(ERROR)] if ERROR in forms else []
    is_only_array = [form for form in forms if form.endswith(ARRAY)] == [_EMPTY]
    if is_only_array and not pc.sum(pc.list_value_length(pc.struct_field(forms[_EMPTY], "values"))).as_py():
        for form in [form for form in (TEXTS, TEXT) if form in forms][:1]:  # A list of objects is text.
            empty = pa.scalar([] if form == TEXTS else "[]", forms[form].type)
            forms[form] = pc.if_else(forms.pop(_EMPTY).is_valid(), empty, forms[form])
    has = {
        kind: _has_any((each for form, each in forms.items() if _kind_of(form) == kind), len(is_usable))
        for kind in (_NUMBER, _ARRAY, _TEXT)
    }
    usual = max(has, key=lambda kind: (has[kind] & is_usable).sum())

    def explain(code: pa.Array, *own: pa.Array) -> pa.Array:
        odd = pa.array([None, *(f"it is {kind}, and most others are {usual}. Mend it." for kind in has)])
        return pc.binary_join_element_wise(f"Column {name!r}:", pc.coalesce(*own, odd.take(code)), " ")

    codes = sum(flags * np.int8(n) for n, (kind, flags) in enumerate(has.items(), 1) if kind != usual)
    kept = {form: each for form, each in forms.items() if _kind_of(form) == usual}
    return kept, map_chunks(explain, codes, *errors)


def _read_cells(cells: pa.ChunkedArray, is_usable: Flags) -> Forms:
    """Text that has no type, as what most of it spells."""
    rows = Rows("", pa.table({"value": cells}), np.zeros(len(cells), np.int64))
    texts = present_texts(rows, "value")

    def fits(pattern: str) -> pa.ChunkedArray:
        return map_chunks(lambda some: pc.match_substring_regex(some, pattern).fill_null(False), texts)

    def count(flags: pa.Array) -> int:
        return int((np.asarray(flags) & is_usable).sum())

    half = count(texts.is_valid()) / 2
    if count(fits(r"^[^\pL]*\d")) > half and not count(fits(_NAME_OF_DIGITS)):
        numbers, errors = read_numbers(rows, "value")
        if count(pc.or_(numbers.is_valid(), fits(_AMBIGUOUS))) > half:
            if count(is_whole := fits(_WHOLE)) == count(numbers.is_valid()):
                whole = map_chunks(lambda *own: pc.if_else(*own, NO_TEXT).cast(pa.int64()), is_whole, texts)
                return {"int64": whole, ERROR: errors}
            return {"float64": numbers, ERROR: errors}
    if count(is_flag := fits("(?i)^(true|false)$")) > half:
        errors = rows.row_errors(pc.and_not(texts.is_valid(), is_flag), "'", texts, "' is not true or false.")
        return {"bool": pc.if_else(is_flag, fits("(?i)^true$"), None), ERROR: errors}
    if count(fits(_LIST_OF_NUMBERS)) > half and count(fits(r"^[\[(][^\d]*\d")):
        table = spill(
            pa.table({ERROR: pa.nulls(len(chunk), pa.string())} | values.sort_values(_parse_lists(chunk[0])))
            for chunk in in_chunks(pa.table({"text": texts}))
        )
        return dict(zip(table.column_names, table.columns, strict=True))
    if not half:
        return {}
    lists = read_lists(rows, "value") if count(fits(r"^[\[(]")) > half else cells
    if lists.type != cells.type:
        return {TEXTS: map_chunks(lambda *own: pc.if_else(*own, None), texts.is_valid(), lists)}
    return {TEXT: rows.text("value")}


def _parse_lists(texts: pa.ChunkedArray) -> list[Any]:
    """As JSON, Python and NumPy print them."""

    def number(match: re.Match[str]) -> str:
        word = match[0].lower()
        return (
            "NaN"
            if word[0] == "n"
            else str(int(word))
            if word.lstrip("+-").isdecimal()
            else repr(float(word))
        )

    def parse(text: str) -> Any:
        try:
            plain = re.sub(r"(?i)[-+\d.e]*\d[-+\d.e]*|nan|none|null", number, text)
            plain = re.sub(r"(?<=[\dN\])])\s+(?=[-\dN\[(])", ",", plain).replace("(", "[").replace(")", "]")
            if isinstance(value := json.loads(re.sub(r",\s*\]", "]", plain)), list):
                return value
        except (ValueError, RecursionError):
            pass
        return BadFile(f"{text[:40]!r} is not a whole list of numbers. Write it as [1.5, 2, 3].")

    return [text and parse(text) for text in texts.to_pylist()]


def _join_forms(forms: Forms, is_usable: Flags, has_gaps: bool) -> pa.ChunkedArray:
    forms = {form: each for form, each in forms.items() if (each.is_valid().to_numpy() & is_usable).any()}
    if TEXTS in forms:
        lists = [forms[TEXTS], *([as_lists(forms[TEXT])] if TEXT in forms else [])]
        return map_chunks(pc.coalesce, *lists)
    if TEXT in forms:
        return forms[TEXT]
    dtype = np.result_type(*(form.removesuffix(ARRAY) for form in forms), *([] if forms else [np.float64]))
    shapes: set[tuple[int, ...]] = set()
    for chunk, usable in _walk(forms, is_usable):
        for column in chunk:
            shapes |= _shapes(column.filter(usable).drop_null())
    if len(shapes) > 1 or any(0 in shape for shape in shapes):
        kind = values.array_type(dtype)
        return map_chunks(
            lambda usable, *own: pc.coalesce(*(pc.if_else(usable, each, None).cast(kind) for each in own)),
            *(is_usable, *forms.values()),
        )
    if has_gaps and dtype.kind != "f":
        dtype = np.dtype(np.float64)
        if not any(shapes) and any(_largest(each) > _EXACT_IN_FLOAT64 for each in forms.values()):
            return map_chunks(
                lambda *own: pc.coalesce(*(each.cast(pa.string()) for each in own)), *forms.values()
            )
    shape = shapes.pop() if shapes else ()
    stacked = (_stack(chunk, usable, shape, dtype) for chunk, usable in _walk(forms, is_usable))
    return spill(pa.table({"value": some}) for some in stacked)[0]


def _walk(forms: Forms, is_usable: Flags) -> Iterator[tuple[list[pa.Array], Flags]]:
    for chunk, usable in zip(in_chunks(pa.table(forms | {"": is_usable})), in_pieces(is_usable), strict=True):
        yield [column.combine_chunks() for column in chunk.columns[:-1]], usable


def _largest(numbers: pa.ChunkedArray) -> int:
    return max(abs(int(bound)) for bound in pc.min_max(numbers).as_py().values())


def _shapes(arrays: pa.Array) -> set[tuple[int, ...]]:
    if not pa.types.is_struct(arrays.type):
        return set()
    spelt = pc.unique(pc.binary_join(arrays.field("shape").cast(pa.list_(pa.string())), " "))
    return {tuple(map(int, text.split())) for text in spelt[:2].to_pylist()}


def _stack(columns: list[pa.Array], is_usable: Flags, shape: tuple[int, ...], dtype: Any) -> pa.Array:
    stacked = np.full((len(is_usable), *shape), np.nan if dtype.kind == "f" else 0, dtype)
    for column in columns:
        rows = is_usable & column.is_valid().to_numpy(zero_copy_only=False)
        flat = column.filter(rows).field("values").flatten() if shape else column.filter(rows)
        stacked[rows] = flat.to_numpy(zero_copy_only=False).reshape(-1, *shape)
    nested = pa.array(stacked.reshape(-1))
    for size in reversed(shape):
        nested = pa.FixedSizeListArray.from_arrays(nested, size)
    return nested
