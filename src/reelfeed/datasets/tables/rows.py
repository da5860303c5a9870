"""A table as it was read, with the line that each row came from."""

import dataclasses
import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from reelfeed.datasets.text import BadFile, fold
from reelfeed.errors import SettingsError
from reelfeed.settings import suggest

NO_TEXT = pa.scalar(None, pa.string())


class NoHeader(BadFile):
    """A text file may be sound, but it is no table with named columns."""


@dataclasses.dataclass(frozen=True)
class Rows:
    """Columns are named by `column_key`. `problems` has a message for each row that could not be read."""

    name: str
    table: pa.Table
    numbers: NDArray[np.int64]
    unit: str = "line"
    problems: Sequence[str] = ()

    def __len__(self) -> int:
        return len(self.numbers)

    def present(self, keys: Sequence[str]) -> list[str]:
        return [key for key in keys if key in self.table.column_names]

    def require(self, name: str, option: str) -> str:
        """The key of the column that the user named."""
        if not self.present([column_key(name)]):
            remedy = suggest(column_key(name), self.table.column_names)
            raise SettingsError(f"{option}: {self.name} has no column {name!r}. {remedy}")
        return column_key(name)

    def column(self, key: str) -> pa.ChunkedArray:
        if self.table.column_names.count(key) > 1:
            raise BadFile(f"{self.name} has several columns named {key!r}. Rename or remove all but one.")
        column = self.table[key]
        return column.cast(column.type.value_type) if pa.types.is_dictionary(column.type) else column

    def text(self, key: str) -> pa.ChunkedArray:
        """A column as trimmed text, null where it is blank."""
        column = self.column(key)
        try:
            return trimmed(column.cast(pa.string()))
        except pa.ArrowException:
            raise BadFile(
                f"Column {key!r} of {self.name} holds {column.type}, and not text. Choose another column."
            ) from None

    def row_errors(self, condition: pa.Array, *words: str | pa.Array) -> pa.Array:
        """`<file>, line <n>: <words>` in the rows where `condition` is true, and null in the others."""
        condition = whole(pc.fill_null(condition, False))
        chosen = [word if isinstance(word, str) else whole(word.filter(condition)) for word in words]
        numbers = pa.array(self.numbers).filter(condition).cast(pa.string())
        messages = pc.binary_join_element_wise(
            f"{self.name}, {self.unit} ", numbers, ": ", *chosen, "", null_handling="replace"
        )
        return pc.replace_with_mask(pa.nulls(len(self), pa.string()), condition, messages)


def column_key(header: str) -> str:
    """`File Name` and `file-name` give `file_name`."""
    return re.sub(r"[\s_-]+", "_", fold(header).strip())


def trimmed(texts: pa.Array) -> pa.Array:
    texts = pc.utf8_trim_whitespace(texts)
    return pc.if_else(pc.equal(texts, ""), NO_TEXT, texts)


def whole(array: pa.Array | pa.ChunkedArray) -> pa.Array:
    return array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array


def split_lines(text: str) -> tuple[pa.Array, NDArray[np.bool_]]:
    """The lines of a text, and which of them are blank."""
    lines = pc.split_pattern(pa.array([text], pa.large_string()), "\n").values
    return lines, pc.match_substring_regex(lines, r"^[\s\p{Zs}\x1a]*$").to_numpy(zero_copy_only=False)


def join_lines(lines: pa.Array) -> pa.BufferReader:
    as_list = pa.LargeListArray.from_arrays([0, len(lines)], lines)
    return pa.BufferReader(pc.binary_join(as_list, pa.scalar("\n", pa.large_string()))[0].as_buffer())
