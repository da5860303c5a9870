"""The edits table: captions, and verdicts on what to keep, that lie outside the dataset.

People edit it in spreadsheets. A row that cannot be read stops the scan, as it may be there to leave
something out.
"""

import re
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from reelfeed.datasets.dataset import absolute
from reelfeed.datasets.files import SPECIAL_FILE, BadFile, is_special, read_text
from reelfeed.datasets.rows import Rows, read_numbers, read_seconds
from reelfeed.datasets.tables import Header, find_header, read_delimited
from reelfeed.datasets.usage import list_some

VERSION = 1
COLUMNS = ("path", "start", "end", "caption", "keep", "version")

_OTHER_NAMES = {"file_name": "path", "file": "path", "start_seconds": "start", "end_seconds": "end"}
# What a spreadsheet would take for a formula, a number, a date or a truth value, or a reader would trim.
_NOT_TEXT = r"'*(?:[=+\-@ ]|[0-9][0-9 .,:/%e+-]*$|(?:true|false)$)"
_FORMULA = re.compile(r"\s*(?:[=@]|[+-](?![0-9 .,%]*(?:[eE][+-]?[0-9]+)?$))")  # and no number with a sign
_FAILED_FORMULA = r"^(#(NAME\?|VALUE!|REF!|DIV/0!|ERROR!|SPILL!)|Err:\d+)$"
_YES, _NO = ("yes", "y", "true", "1", "1.0", "keep"), ("no", "n", "false", "0", "0.0", "drop")
_PROBLEMS_SHOWN = 5


class Edits(NamedTuple):
    name: str
    table: pa.Table
    """`path`, `start`, `end`, `caption`, `keep` and `line`. A blank cell is null."""
    warnings: list[str]
    own_columns: pa.Table
    """Those that the user added, as they were typed. A name may be blank, or be there twice."""


def guard(text: str) -> str:
    """A cell that a spreadsheet leaves as it is. Reading takes the apostrophe off again."""
    return f"'{text}" if re.match(_NOT_TEXT, text, re.IGNORECASE | re.ASCII) else text


def guard_formula(text: str) -> str:
    """For the user's own cells. Numbers stay numbers, and nothing takes this apostrophe off again."""
    return f"'{text}" if _FORMULA.match(text) else text


def read_edits(location: str, encoding: str = "utf-8") -> Edits:
    return parse_edits(read_edits_text(location, encoding), location)


def read_edits_text(location: str, encoding: str) -> str:
    if is_special(absolute(location)):
        raise BadFile(f"{location}: {SPECIAL_FILE}")
    if location.lower().endswith((".xlsx", ".xls", ".ods", ".numbers")):
        raise BadFile(f"{location} is a workbook, and an edits table is text. Save it as CSV UTF-8.")
    return read_text(absolute(location), location, encoding)


def header_of(text: str, name: str) -> Header:
    header = find_header(text, lambda key: _OTHER_NAMES.get(key, key) == "path")
    if header is None or not {"caption", "keep"} & set(header.keys):
        raise BadFile(
            f"{name} is no edits table. It needs a header such as 'path,start,end,caption,keep', with path "
            "and at least one of caption and keep."
        )
    keys = [
        key if _OTHER_NAMES.get(key) in header.keys else _OTHER_NAMES.get(key, key) for key in header.keys
    ]
    return header._replace(keys=keys)


def parse_edits(text: str, name: str) -> Edits:
    rows = read_delimited(text, name, header := header_of(text, name))
    _require_version(rows)
    paths, captions = _texts(rows, "path"), _texts(rows, "caption")
    (starts, bad_starts), (ends, bad_ends) = _seconds(rows, "start"), _seconds(rows, "end")
    words = pc.utf8_lower(_texts(rows, "keep"))
    is_yes, is_no = pc.is_in(words, pa.array(_YES)), pc.is_in(words, pa.array(_NO))
    is_unclear = pc.and_not(words.is_valid(), pc.or_(is_yes, is_no))
    errors = pc.coalesce(
        rows.row_errors(paths.is_null(), "it has no path. Name its file, or delete the row."),
        bad_starts,
        bad_ends,
        rows.row_errors(pc.less(ends, starts), "its end lies before its start. Mend the times."),
        rows.row_errors(is_unclear, "keep is '", words, "'. Write yes or no, or leave it blank."),
        rows.row_errors(
            pc.match_substring_regex(captions, _FAILED_FORMULA),
            "a spreadsheet took the caption for a formula. Type it again, with an apostrophe before it.",
        ),
    )
    if problems := [*rows.problems, *errors.drop_null().to_pylist()]:
        more = [f"So it is with {len(problems) - _PROBLEMS_SHOWN:,} more."] * (
            len(problems) > _PROBLEMS_SHOWN
        )
        raise BadFile(*problems[:_PROBLEMS_SHOWN], *more)
    keeps = pc.if_else(words.is_valid(), is_yes, None)
    table = pa.table([paths, starts, ends, captions, keeps, rows.numbers], [*COLUMNS[:-1], "line"])
    return Edits(name, table, _doubts(rows), _own_columns(header, rows))


def name_lines(name: str, lines: list[int]) -> str:
    return f"{name}, line{'s' * (len(lines) > 1)} {list_some(list(map(str, lines)))}"


def _own_columns(header: Header, rows: Rows) -> pa.Table:
    places = [
        place
        for place, key in enumerate(header.keys)
        if key not in COLUMNS and (key or pc.any(pc.not_equal(rows.table[place], "")).as_py())
    ]
    return rows.table.select(places).rename_columns([header.names[place] for place in places])


def _require_version(rows: Rows) -> None:
    if rows.present(["version"]):
        versions, errors = read_numbers(rows, "version")
        if (newest := pc.max(versions).as_py() or 0) > VERSION:
            raise BadFile(
                f"{rows.name} has the version {newest:g}, and this release reads edits up to {VERSION}. "
                f"Upgrade reelfeed. If a spreadsheet counted the column version up, set it back to {VERSION}."
            )
        for error in errors.drop_null()[:1].to_pylist():
            raise BadFile(error)


def _texts(rows: Rows, key: str) -> pa.ChunkedArray:
    if not rows.present([key]):
        return rows.no_texts()
    return pc.replace_substring_regex(rows.text(key), f"(?i)^'({_NOT_TEXT})", r"\1", max_replacements=1)


def _seconds(rows: Rows, key: str) -> tuple[pa.Array, pa.Array]:
    return (
        read_seconds(rows, key) if rows.present([key]) else (pa.nulls(len(rows), "float64"), rows.no_texts())
    )


def _doubts(rows: Rows) -> list[str]:
    doubts = [
        f"{rows.name}, lines {first} to {last}, are read as one row. If they are several, mend their quotes."
        for first, last in rows.doubtful_lines[:_PROBLEMS_SHOWN]
    ]
    others = [
        key or f"column {place + 1}"
        for place, key in enumerate(rows.table.column_names)
        # pandas writes its index with no name, and spreadsheets add empty columns.
        if key not in COLUMNS
        and pc.any(pc.match_substring_regex(rows.table[place], r"\S" if key else r"[^\s\d]")).as_py()
    ]
    return doubts + [f"These columns of {rows.name} are not read: {list_some(others)}."] * bool(others)
