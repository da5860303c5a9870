"""A table as it was read, with the line that each row came from, and the values in its columns.

A value that cannot be read costs its row, and not the table.
"""

import ast
import contextlib
import dataclasses
import functools
import json
import re
import warnings
from collections.abc import Collection, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from reelfeed.datasets.files import BadFile, fold
from reelfeed.datasets.records import as_lists
from reelfeed.errors import SettingsError
from reelfeed.settings import suggest
from reelfeed.tables import constant, join_texts, map_chunks

NO_TEXT = pa.scalar(None, pa.string())

# What spreadsheets, R, pandas and databases write for a missing number.
_MISSING = pa.array(["na", "n/a", "#n/a", "nan", "null", "none", "-", "\\n"])
_PLAIN_NUMBER = r"^[+-]?(\d+(\.\d*)?|\.\d+)([eE][+-]?\d+)?$"
_WHOLE_NUMBER = r"^[+-]?\d{1,15}([.,]0{1,2})?$"
# Numbers whose thousands separator cannot be a decimal mark, each with that separator.
_GROUPINGS = (
    (r"^[+-]?\d{1,3}(,\d{3})+(\.\d+|,\d{3})$", ","),
    (r"^[+-]?\d{1,3}(\.\d{3})+(,\d+|\.\d{3})$", r"\."),
    (r"^[+-]?\d{1,3}([ ']\d{3})+([.,]\d+)?$", "[ ']"),
)
_CLOCK = r"^(?:(?P<hours>\d+):)?(?P<minutes>\d+):(?P<seconds>\d+(?:[.,]\d+)?)$"
_MAX_KEY_CHARACTERS = 500
_MAX_SECONDS = 10**7
# A list of texts in one cell, as pandas, NumPy and JSON write it.
_QUOTED = r"""(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
_ITEM = rf"(?:{_QUOTED}|nan|None|null)"
_LIST = rf"^(?:\[\s*(?:{_ITEM}[\s,]*)*\]|\(\s*{_ITEM},\s*(?:{_ITEM}[\s,]*)*\))$"


class NoHeader(BadFile):
    """A text file may be sound, but it is no table with named columns."""


@dataclasses.dataclass(frozen=True)
class Rows:
    """Columns are named by `column_key`. `problems` has a message for each row that could not be read.

    Without a `name`, the rows are no file's, and messages name no line.
    """

    name: str
    table: pa.Table
    numbers: NDArray[np.int64]
    unit: str = "line"
    problems: Sequence[str] = ()
    doubtful_lines: Sequence[tuple[int, int]] = ()  # the first and last of a value that seems to hold rows
    untyped: Collection[str] = ()  # keys of the columns whose text may stand for numbers, as in a CSV file
    used: set[str] = dataclasses.field(default_factory=set)  # keys of the columns that have been taken

    def __len__(self) -> int:
        return len(self.numbers)

    def present(self, keys: Sequence[str]) -> list[str]:
        return [key for key in keys if key in self.table.column_names]

    def flat(self, keys: Sequence[str]) -> list[str]:
        """Those of the columns that are present, and hold neither lists nor objects."""
        kinds = dict(zip(self.table.column_names, self.table.schema.types, strict=True))
        return [key for key in keys if key in kinds and not pa.types.is_nested(kinds[key])]

    def require(self, name: str, option: str) -> str:
        """The key of the column that the user named."""
        if not self.present([column_key(name)]):
            remedy = suggest(column_key(name), self.table.column_names)
            raise SettingsError(f"{option}: {self.name} has no column {name!r}. {remedy}")
        return column_key(name)

    def column(self, key: str) -> pa.ChunkedArray:
        if self.table.column_names.count(key) > 1:
            raise BadFile(f"{self.name} has several columns named {key!r}. Rename or remove all but one.")
        self.used.add(key)
        column = self.table[key]
        return map_chunks(pc.dictionary_decode, column) if pa.types.is_dictionary(column.type) else column

    def text(self, key: str) -> pa.ChunkedArray:
        """A column as trimmed text, null where it is blank."""
        column = self.column(key)
        try:
            return map_chunks(lambda some: trimmed(some.cast(pa.string())), column)
        except pa.ArrowException:
            of_table = f" of {self.name}" if self.name else ""
            raise BadFile(
                f"Column {key!r}{of_table} holds {column.type}, and not text. Choose another column."
            ) from None

    def row_errors(self, condition: pa.Array, *words: str | pa.Array) -> pa.Array:
        """`<file>, line <n>: <words>` in the rows where `condition` is true, and null in the others."""
        if not pc.any(condition).as_py():
            return self.no_texts()

        def explain(is_wrong: pa.Array, numbers: pa.Array, *parts: pa.Array) -> pa.Array:
            numbers, *parts_left = (each.filter(is_wrong) for each in (numbers, *parts))
            said = (word if isinstance(word, str) else parts_left.pop(0) for word in words)
            place = (f"{self.name}, {self.unit} ", numbers.cast(pa.string()), ": ") if self.name else ()
            messages = pc.binary_join_element_wise(*place, *said, "", null_handling="replace")
            return pc.replace_with_mask(pa.nulls(len(is_wrong), pa.string()), is_wrong, messages)

        columns = (word for word in words if not isinstance(word, str))
        return map_chunks(explain, pc.fill_null(condition, False), self.numbers, *columns)

    def no_texts(self) -> pa.ChunkedArray:
        return constant(NO_TEXT, len(self))


@functools.lru_cache(4096)
def column_key(header: str) -> str:
    """`File Name` and `file-name` give `file_name`."""
    return re.sub(r"[\s_-]+", "_", fold(whole_characters(header[:_MAX_KEY_CHARACTERS])).strip())


def whole_characters(text: str) -> str:
    """JSON can spell half of a surrogate pair, as in a caption cut in mid-emoji. Arrow cannot hold one."""
    return text.encode(errors="ignore").decode()


def trimmed(texts: pa.Array) -> pa.Array:
    texts = pc.utf8_trim_whitespace(texts)
    return pc.if_else(pc.equal(texts, ""), NO_TEXT, texts)


def is_list_of_texts(kind: pa.DataType) -> bool:
    is_list = pa.types.is_list(kind) or pa.types.is_large_list(kind)
    return bool(is_list and kind.value_type in (pa.string(), pa.large_string()))


def join_variants(lists: pa.Array) -> pa.Array:
    """Each list of texts as lines, so that a filter finds a word in any of them."""
    return trimmed(pc.binary_join(lists.cast(pa.list_(pa.string())), "\n"))


def combine_chunks(array: pa.Array | pa.ChunkedArray) -> pa.Array:
    return array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array


def split_lines(text: str) -> tuple[pa.Array, NDArray[np.bool_]]:
    """The lines of a text, and which of them are blank."""
    lines = pc.split_pattern(pa.array([text], pa.large_string()), "\n").values
    return lines, pc.match_substring_regex(lines, r"^[\s\p{Zs}\x1a]*$").to_numpy(zero_copy_only=False)


def join_lines(lines: pa.Array) -> pa.BufferReader:
    return pa.BufferReader(join_texts(lines, "\n"))


def read_numbers(rows: Rows, key: str) -> tuple[pa.Array, pa.Array]:
    """float64 values, and the reason of each row whose value is neither blank nor a number."""
    kind = rows.column(key).type
    if pa.types.is_integer(kind):
        return rows.column(key).cast(pa.float64(), safe=False), rows.no_texts()
    if kind == pa.float64() and not pc.any(pc.is_inf(column := rows.column(key))).as_py():
        return pc.if_else(pc.is_nan(column), None, column), rows.no_texts()
    texts = present_texts(rows, key)  # Through text, a float32 of 5.1 stays 5.1.
    numbers = _parse_numbers(texts)
    unread = pc.and_(texts.is_valid(), numbers.is_null())
    remedy = "' is not a plain number. Write it as 1234.5, with no thousands separator."
    return numbers, rows.row_errors(unread, f"{key} '", texts, remedy)


def read_seconds(rows: Rows, key: str) -> tuple[pa.Array, pa.Array]:
    """As `read_numbers`, and also takes `MM:SS` and `H:MM:SS.fff`."""
    texts = present_texts(rows, key)
    values = _parse_numbers(texts)
    if values.null_count > texts.null_count:
        clock = pc.extract_regex(texts, _CLOCK)
        parts = (pc.replace_substring(pc.struct_field(clock, part), ",", ".") for part in range(3))
        hours, minutes, seconds = map(_parse_numbers, parts)
        minutes = pc.add(pc.multiply(pc.fill_null(hours, 0.0), 60), minutes)
        values = pc.coalesce(values, pc.add(pc.multiply(minutes, 60), seconds))
    is_wild = pc.or_(pc.less(values, 0), pc.greater(values, _MAX_SECONDS))
    unread = pc.and_(texts.is_valid(), pc.fill_null(is_wild, True))
    remedy = "' is not a time. Write seconds from the start of the video, as 83.5 or 0:01:23.5."
    return values, rows.row_errors(unread, f"{key} '", texts, remedy)


def are_numbered(texts: pa.Array) -> bool:
    """Whether most of the labels are whole numbers."""
    share = pc.mean(pc.match_substring_regex(texts, _WHOLE_NUMBER).cast(pa.int8())).as_py()
    return share is None or share >= 0.5


def check_labels(rows: Rows, key: str) -> tuple[pa.Array, pa.Array]:
    """Labels as text, and reasons. One typo among numbers must not turn them all into names."""
    texts = present_texts(rows, key)
    if not are_numbered(texts):
        return rows.text(key), rows.no_texts()
    odd = pc.invert(pc.match_substring_regex(texts, _WHOLE_NUMBER))
    reasons = rows.row_errors(
        odd, "the label '", texts, "' is not a whole number, as the others are. Mend it."
    )
    return pc.if_else(odd, NO_TEXT, texts), reasons


def read_labels(texts: pa.Array, of_training: pa.Array, of_all: pa.Array) -> tuple[pa.Array, list[str]]:
    """Whole numbers stay as they are. Names are numbered in sorted order, and returned too.

    Names that only other splits have come last, and only where needed, so the training split's never change.
    """
    distinct = pc.unique(texts).drop_null()
    if pc.all(pc.match_substring_regex(distinct, _WHOLE_NUMBER), min_count=0).as_py():
        return _parse_numbers(distinct).cast(pa.int64()).take(pc.index_in(texts, distinct)), []
    names = pc.unique(of_training).drop_null().sort()
    if not pc.all(pc.is_in(distinct, names)).as_py():
        names = pc.unique(pa.concat_arrays([names, pc.unique(of_all).drop_null().sort()]))
    return pc.index_in(texts, names).cast(pa.int64()), names.to_pylist()


def read_captions(rows: Rows, key: str) -> pa.Array:
    """A list of variants for each row; null where there is no caption."""
    column = read_lists(rows, key)
    if not (pa.types.is_list(column.type) or pa.types.is_large_list(column.type)):
        return as_lists(rows.text(key))
    try:
        return map_chunks(lambda some: _without_blanks(some.cast(pa.list_(pa.string()))), column)
    except pa.ArrowException:
        raise BadFile(
            f"Column {key!r} of {rows.name} holds {column.type}, and not captions. "
            "Choose another with `caption_column`."
        ) from None


def read_lists(rows: Rows, key: str) -> pa.ChunkedArray:
    """A column as it is, or as lists of text if cells spell out lists such as `['a', 'b']`."""
    column = rows.column(key)
    if column.type not in (pa.string(), pa.large_string()):
        return column
    is_list = map_chunks(lambda some: pc.match_substring_regex(pc.utf8_trim_whitespace(some), _LIST), column)
    return map_chunks(_parse_lists, column, is_list) if pc.any(is_list).as_py() else column


def _parse_lists(texts: pa.Array, is_list: pa.Array) -> pa.Array:
    cells = zip(texts.to_pylist(), is_list.to_pylist(), strict=True)
    find_texts = re.compile(_QUOTED).findall
    with warnings.catch_warnings(action="ignore"):  # about backslashes that escape nothing
        lists = [list(map(_unquote, find_texts(cell))) if many else [cell] for cell, many in cells]
    return pa.array(lists, pa.list_(pa.string()))


def _unquote(quoted: str) -> str:
    for parse in (json.loads, ast.literal_eval) if "\\" in quoted else ():
        with contextlib.suppress(ValueError, SyntaxError):
            return whole_characters(parse(quoted))
    return quoted[1:-1]


def _without_blanks(lists: pa.Array) -> pa.Array:
    texts = trimmed(lists.flatten())
    owners = np.repeat(np.arange(len(lists)), pc.fill_null(lists.value_lengths(), 0).to_numpy())
    counts = np.bincount(
        owners[combine_chunks(texts.is_valid()).to_numpy(zero_copy_only=False)], minlength=len(lists)
    )
    offsets = np.concatenate([[0], np.cumsum(counts)]).astype(np.int32)
    return pa.ListArray.from_arrays(offsets, texts.drop_null(), mask=pa.array(counts == 0))


def present_texts(rows: Rows, key: str) -> pa.Array:
    """As `Rows.text`, and also null where a word such as `n/a` stands for a missing number."""
    return map_chunks(
        lambda texts: pc.if_else(pc.is_in(pc.utf8_lower(texts), _MISSING), NO_TEXT, texts), rows.text(key)
    )


def _parse_numbers(texts: pa.Array) -> pa.Array:
    """Takes decimal commas and thousands separators, but does not guess what a lone `1,234` means."""
    if not pc.all(pc.match_substring_regex(texts, _PLAIN_NUMBER), min_count=0).as_py():
        texts = pc.utf8_normalize(texts, "NFKC")
        for grouped, separator in _GROUPINGS:
            is_grouped = pc.match_substring_regex(texts, grouped)
            texts = pc.if_else(is_grouped, pc.replace_substring_regex(texts, separator, ""), texts)
        with_comma, with_point = (
            pc.match_substring_regex(texts, rf"^[+-]?[1-9]\d{{0,2}}[{mark}]\d{{3}}$") for mark in ",."
        )
        has_decimal_commas = pc.any(
            pc.and_not(pc.match_substring_regex(texts, r"^[+-]?\d*,\d+$"), with_comma)
        )
        texts = pc.if_else(with_point if has_decimal_commas.as_py() else with_comma, NO_TEXT, texts)
        texts = pc.replace_substring(texts, ",", ".")
        texts = pc.if_else(pc.match_substring_regex(texts, _PLAIN_NUMBER), texts, NO_TEXT)
    return texts.cast(pa.float64())
