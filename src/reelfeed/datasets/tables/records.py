"""Which column of a table means what, and the records that follow."""

from collections.abc import Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from reelfeed.datasets.listed import Found, find_listed
from reelfeed.datasets.records import join_records, make_records, with_columns
from reelfeed.datasets.source import Source, resolve
from reelfeed.datasets.tables.files import path_keys
from reelfeed.datasets.tables.filters import apply_filter
from reelfeed.datasets.tables.rows import NO_TEXT, Rows, whole
from reelfeed.datasets.tables.values import check_labels, read_captions, read_labels, read_seconds
from reelfeed.datasets.text import BadFile
from reelfeed.editing.datasets.columns import CONVERSATION_KEY, REASON_KEY, with_conversations

# Each in order of preference.
CAPTION_KEYS = ("caption", "captions", "text", "prompt", "prompts", "description", "cap")
LABEL_KEYS = ("label", "class", "label_id", "class_id")
_START_KEYS = ("start_seconds", "start", "start_time", "start_sec", "start_s", "time_start")
_END_KEYS = ("end_seconds", "end", "end_time", "end_sec", "end_s", "time_end")
_MASK_KEYS = ("mask_file_name", "mask_path")


class TableReader:
    """Turns the tables of one dataset into records. Labels are numbered over all of them."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._parts: list[pa.Table] = []
        self._labels: list[pa.Array] = []

    def add(self, rows: Rows, folder: str, found: Found | None = None) -> None:
        """Adds a table whose paths start from `folder`, or whose media are `found` already."""
        source = self._source
        if len(rows):
            if found is None:
                rows = with_conversations(source, rows, folder, CAPTION_KEYS)
            found = found or find_listed(source, rows, _paths(source, rows), folder)
            columns, reasons = _describe(source, rows, folder)
            labels, bad_labels = _label_texts(rows)
            reason = pc.coalesce(*reasons, found.reason, bad_labels)
            self._parts.append(make_records(found.path, location=found.location, reason=reason, **columns))
            self._labels.append(whole(labels))
        self._parts.append(problem_records(source, rows))
        self._labels.append(pa.nulls(len(rows.problems), pa.string()))

    def records(self) -> pa.Table:
        labels, self._source.label_names = read_labels(pa.chunked_array(self._labels, pa.string()))
        return with_columns(join_records(self._parts), label=labels)


def problem_records(source: Source, rows: Rows) -> pa.Table:
    location = resolve(source.root, rows.name)
    return make_records([rows.name] * len(rows.problems), location=location, reason=list(rows.problems))


def _paths(source: Source, rows: Rows) -> pa.Array:
    """Each row's first path: a table may name its images in one column and its videos in another."""
    if source.settings.path_column is not None:
        return rows.text(rows.require(source.settings.path_column, "path_column"))
    keys = [key for key in rows.present(path_keys(source)) if not pa.types.is_nested(rows.column(key).type)]
    if not keys:
        raise BadFile(
            f"{rows.name} has no column of media files, such as 'file_name' or 'path'. Choose one with "
            f"--path-column from: {', '.join(rows.table.column_names)}."
        )
    columns = [rows.text(key) for key in keys]
    paths = pc.coalesce(*columns)
    if sum(len(rows) - column.null_count for column in columns) > len(rows) - paths.null_count:
        _warn_of_choice(source, rows, keys, "--path-column")
    return paths


def _describe(source: Source, rows: Rows, folder: str) -> tuple[dict[str, Any], list[pa.Array]]:
    """The columns of the records, and for each way in which a row can fail, the rows' reasons."""
    columns: dict[str, Any] = {"captions": _captions(source, rows)}
    reasons = [apply_filter(rows, source.settings.where)] if source.settings.where else []
    if rows.present([CONVERSATION_KEY]):
        columns["conversation"] = rows.column(CONVERSATION_KEY)
        reasons.append(rows.column(REASON_KEY))
    for name, keys in (("start_seconds", _START_KEYS), ("end_seconds", _END_KEYS)):
        for key in rows.present(keys)[:1]:
            columns[name], unreadable = read_seconds(rows, key)
            reasons.append(unreadable)
    _warn_of_unread_times(source, rows, columns)
    if "end_seconds" in columns:
        start = pc.fill_null(columns["start_seconds"], 0.0) if "start_seconds" in columns else 0.0
        backwards = pc.less_equal(columns["end_seconds"], start)
        reasons.append(rows.row_errors(backwards, "the clip does not end after its start. Mend the times."))
    for key in rows.present(_MASK_KEYS)[:1]:
        masks = find_listed(source, rows, rows.text(key), folder)
        columns["mask_location"] = pc.if_else(masks.reason.is_null(), masks.location, NO_TEXT)
        reasons.append(pc.if_else(rows.text(key).is_valid(), masks.reason, NO_TEXT))
    return columns, reasons


def _warn_of_unread_times(source: Source, rows: Rows, columns: dict[str, Any]) -> None:
    """Left unread, they would give each row of a file the same clip."""
    if "end_seconds" in columns:
        return
    beginnings = ("start", "end_", "timestamp", *(["duration"] if "start_seconds" in columns else []))
    if unread := [
        key for key in rows.table.column_names if key.startswith(beginnings) and key not in _START_KEYS
    ]:
        source.warn(
            f"{rows.name}: the columns {', '.join(map(repr, unread))} are not read, so they do not bound the "
            "clips. If they should, give the times in seconds, as 'start' and 'end'."
        )


def _label_texts(rows: Rows) -> tuple[pa.Array, pa.Array]:
    keys = [key for key in rows.present(LABEL_KEYS) if not pa.types.is_nested(rows.column(key).type)]
    return check_labels(rows, keys[0]) if keys else (pa.nulls(len(rows), pa.string()),) * 2


def _captions(source: Source, rows: Rows) -> pa.Array | None:
    if source.settings.caption_column is not None:
        return read_captions(rows, rows.require(source.settings.caption_column, "caption_column"))
    keys = rows.present(CAPTION_KEYS)
    if len(keys) > 1:
        _warn_of_choice(source, rows, keys, "--caption-column")
    if keys:
        return read_captions(rows, keys[0])
    known = {*path_keys(source), *LABEL_KEYS, *_START_KEYS, *_END_KEYS, *_MASK_KEYS}
    known |= {CONVERSATION_KEY, REASON_KEY, ""}
    if others := [key for key in rows.table.column_names if key not in known]:
        source.warn(
            f"No column is named 'caption', 'text' or 'prompt', so captions come from file names. "
            f"If one of these holds them, pass it as --caption-column: {', '.join(others)}."
        )
    return None


def _warn_of_choice(source: Source, rows: Rows, keys: Sequence[str], option: str) -> None:
    source.warn(
        f"{rows.name} has the columns {', '.join(map(repr, keys))}, and {keys[0]!r} is read. "
        f"Choose another with {option}."
    )
