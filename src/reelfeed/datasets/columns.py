"""Which column of a table means what, and the records that follow."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from reelfeed.datasets.dataset import ParsedRows, RawDataset, resolve
from reelfeed.datasets.files import MEDIA_ENDING, BadFile
from reelfeed.datasets.filters import IS_TESTED, Filter, apply_filter
from reelfeed.datasets.listed import Found, find_listed
from reelfeed.datasets.records import Contents, as_lists, join_records, make_records, with_columns
from reelfeed.datasets.rows import (
    Rows,
    are_numbered,
    check_labels,
    column_key,
    read_captions,
    read_labels,
    read_seconds,
    trimmed,
)
from reelfeed.datasets.splits import (
    OWN_NUMBERING,
    choose_rows,
    choose_split,
    names_given_split,
    seems_held_out,
    sibling_splits,
    split_of,
)
from reelfeed.datasets.tables import column_keys, is_kinetics, path_keys, read_columns
from reelfeed.datasets.trusting import trusted_columns
from reelfeed.datasets.usage import MOST_NAMED, list_some
from reelfeed.datasets.values import from_rows
from reelfeed.errors import SettingsError
from reelfeed.tables import chain, map_chunks

# Each in order of preference.
CAPTION_KEYS = (
    "caption",
    "captions",
    "text",
    "prompt",
    "prompts",
    "description",
    "cap",
    "long_caption",
    "short_caption",
)
LABEL_KEYS = ("label", "class", "label_id", "class_id")
_START_KEYS = ("start_seconds", "start", "start_time", "start_sec", "start_s", "time_start")
_END_KEYS = ("end_seconds", "end", "end_time", "end_sec", "end_s", "time_end")
_TIMES = {"start_seconds": _START_KEYS, "end_seconds": _END_KEYS}
_MASK_KEYS = ("mask_file_name", "mask_path")
# The words by which a column or a tar's member names its part in an editing sample.
TARGET_WORDS = "target|tgt|edited|output|after|result"
SOURCE_WORDS = "source|src|input|control|condition|conditioning|reference|ref"
PAIRED_SOURCE_WORDS = f"{SOURCE_WORDS}|before|original"  # where a target is named too
REFERENCE_WORDS = "reference|ref"


class TableReader:
    """Turns the tables of one dataset into records. Labels are numbered over all its splits."""

    def __init__(self, dataset: RawDataset) -> None:
        self._dataset = dataset
        self._parts: list[pa.Table] = []
        self._labels: list[tuple[str, pa.Array]] = []  # with the name of their table
        self._splits: list[pa.Array] | None = None
        self._other_tables = [] if dataset.is_folder else sibling_splits(dataset)
        self._doubts: list[str] = []
        self.has_parsed_rows = False  # whether the dataset's `row_parser` took any table
        self.has_tested_all = True  # whether every table had all the columns that `where` names

    def choose(self, locations: Sequence[str]) -> tuple[list[str], list[str]]:
        """As `choose_split`. From here on, a `split` column chooses among the rows too."""
        self._splits = []
        try:
            wanted, others = choose_split(self._dataset, locations)
        except SettingsError:
            if "split" not in column_keys(self._dataset, locations[0]):
                raise
            wanted, others = list(locations), []
        self._other_tables += others
        return wanted, others

    def add(self, rows: Rows, folder: str, found: Found | None = None, **columns: Any) -> None:
        """Adds a table whose paths start from `folder`, or whose media are `found` already.

        `columns` are given to all its records.
        """
        if len(rows):
            self._add_rows(rows, folder, found, columns)
        self._doubts += [f"lines {first} to {last} of {rows.name}" for first, last in rows.doubtful_lines]
        self._parts.append(with_columns(problem_records(self._dataset, rows), **columns))
        self._labels.append((rows.name, pa.nulls(len(rows.problems), pa.string())))
        if self._splits is not None:
            self._splits.append(pa.nulls(len(rows.problems), pa.string()))

    def contents(
        self, *others: pa.Table, read: Callable[[str], Rows] | None = None, **fields: Any
    ) -> Contents:
        """The records of all the tables, and then `others`. `fields` are those of `Contents`.

        `read` opens the list of another split, if that is no ordinary table.
        """
        if self._doubts:
            self._dataset.warn(
                f"A quote opens on one line and closes on a later one, so these are each read as one row: "
                f"{list_some(self._doubts)}. If they are several, put each value that has a quote in double "
                "quotes, and write the quote inside it twice."
            )
        labels, names = self._number_labels(
            read or (lambda each: read_columns(self._dataset, each, LABEL_KEYS))
        )
        records = with_columns(join_records(self._parts), label=labels)
        if self._splits and (cells := chain(self._splits, pa.string())).null_count < len(cells):
            is_chosen = any(names_given_split(self._dataset, name) for name, _ in self._labels)
            reasons = choose_rows(self._dataset, cells, is_chosen)
            reasons = map_chunks(
                lambda cell, own, new: pc.if_else(
                    cell.is_null(), pc.coalesce(own, new), pc.coalesce(new, own)
                ),
                *(cells, records["reason"], reasons),
            )
            records = with_columns(records, reason=reasons)
        return Contents(join_records([records, *others]), names, **fields)

    def _number_labels(self, read: Callable[[str], Rows]) -> tuple[pa.Array, list[str]]:
        tables = list(self._labels)
        texts = chain((labels for _, labels in tables), pa.string())
        for location in [] if are_numbered(pc.unique(texts)) else self._other_tables:
            with contextlib.suppress(BadFile):  # Whoever reads that split is told.
                rows = read(location)
                tables.append((rows.name, pc.unique(_label_texts(rows)[0])))
        of_training = [labels for name, labels in tables if split_of(name) in ("train", None)]
        of_all = [labels for _, labels in tables]
        numbers, names = read_labels(texts, *(chain(each, pa.string()) for each in (of_training, of_all)))
        labelled = {name for name, labels in tables if labels.null_count < len(labels)}
        if names and all(seems_held_out(resolve(self._dataset.root, name)) for name in labelled):
            self._dataset.warn(OWN_NUMBERING)
        return numbers, names

    def _add_rows(self, rows: Rows, folder: str, found: Found | None, given: dict[str, Any]) -> None:
        dataset, where = self._dataset, self._dataset.settings.where
        dataset.honour("path_column")
        parsed = None if found else dataset.row_parser.parse(dataset, rows, folder)
        tested = Filter(where, rows.table.column_names, rows.name).keys if where else []
        is_tested = rows.present(tested) == tested  # Or else the test waits for sidecars, or for the probes.
        reasons = [apply_filter(rows, where)] if where and is_tested else []
        wanted = [*dataset.settings.column_keys.values(), *([] if is_tested else tested)]
        given = given | from_rows(rows, dict.fromkeys(wanted)) | ({IS_TESTED: is_tested} if where else {})
        self.has_tested_all &= is_tested
        if self._splits is not None:
            # A filter on that column is the user's own choice of a split.
            has_splits = rows.flat(["split"]) and ("split" not in tested or dataset.settings.split)
            cells = rows.text("split") if has_splits else rows.no_texts()
            self._splits.append(cells)
        if parsed:
            self.has_parsed_rows = True
            rows.used.update(parsed.used_keys)
            rows = dataclasses.replace(rows, table=rows.table.drop_columns(parsed.used_keys))
            reasons.append(parsed.reasons)
        columns, unreadable = _times_and_masks(dataset, rows, folder)
        found = found or _find_clips(
            dataset, rows, parsed.paths if parsed else _paths(dataset, rows), folder, columns
        )
        labels, bad_labels = _label_texts(rows)
        columns |= given | (parsed.columns if parsed else {})
        columns["reason"] = map_chunks(pc.coalesce, *reasons, *unreadable, found.reason, bad_labels)
        if dataset.settings.trust_table:
            sizes, absurd = trusted_columns(dataset, rows, found.location, columns)
            columns |= sizes | {"reason": map_chunks(pc.coalesce, columns["reason"], absurd)}
        captions = _captions(dataset, rows, parsed)
        self._parts.append(make_records(found.path, location=found.location, captions=captions, **columns))
        self._labels.append((rows.name, labels))


def _find_clips(
    dataset: RawDataset, rows: Rows, paths: pa.Array, folder: str, columns: dict[str, Any]
) -> Found:
    """A file named after its row's times, as `id_000030_000032.mp4`, is cut already, so it loses them."""
    found = find_listed(dataset, rows, paths, folder)
    if not all(name in columns for name in _TIMES):
        return found
    times = map_chunks(_as_suffix, *(columns[name] for name in _TIMES))
    if found.reason.null_count < len(rows):
        longer = map_chunks(lambda *parts: pc.binary_join_element_wise(*parts, ""), paths, times)
        cut = find_listed(dataset, rows, longer, folder)
        is_better = pc.and_(found.reason.is_valid(), cut.reason.is_null())
        found = Found(
            *(map_chunks(pc.if_else, is_better, new, old) for new, old in zip(cut, found, strict=True))
        )
    if not found.reason.null_count and folder != dataset.root and is_kinetics(rows.table.column_names):
        return _find_clips(dataset, rows, paths, dataset.root, columns)  # Its lists have their own folder.
    ending = pc.extract_regex(found.path, rf"(?P<times>_\d{{6}}_\d{{6}})(?:{MEDIA_ENDING})?$")
    is_cut = pc.fill_null(pc.equal(pc.struct_field(ending, 0), times), False)
    columns |= {name: pc.if_else(is_cut, None, columns[name]) for name in _TIMES}
    return found


def _as_suffix(*times: pa.Array) -> pa.Array:
    return pc.binary_join_element_wise(
        "", *(pc.utf8_lpad(each.cast(pa.string()), 6, "0") for each in times), "_"
    )


def problem_records(dataset: RawDataset, rows: Rows) -> pa.Table:
    location = resolve(dataset.root, rows.name)
    return make_records([rows.name] * len(rows.problems), location=location, reason=list(rows.problems))


def _paths(dataset: RawDataset, rows: Rows) -> pa.Array:
    """Each row's first path: a table may name its images in one column and its videos in another."""
    if dataset.settings.path_column is not None:
        return rows.text(rows.require(dataset.settings.path_column, "`path_column`"))
    keys = rows.flat(path_keys(dataset))
    if not keys and is_kinetics(rows.table.column_names):
        return rows.text("youtube_id")
    if not keys:
        raise BadFile(
            f"{rows.name} has no column of media files, such as 'file_name' or 'path'. Choose one with "
            f"`path_column` from: {', '.join(rows.table.column_names)}."
        )
    columns = [rows.text(key) for key in keys]
    paths = map_chunks(pc.coalesce, *columns) if keys[1:] else columns[0]
    if sum(len(rows) - column.null_count for column in columns) > len(rows) - paths.null_count:
        _warn_of_choice(dataset, rows, keys, "`path_column`")
    return paths


def _times_and_masks(dataset: RawDataset, rows: Rows, folder: str) -> tuple[dict[str, Any], list[pa.Array]]:
    """Columns of the records, and for each way in which a row can fail, the rows' reasons."""
    columns: dict[str, Any] = {}
    reasons = []
    for name, keys in _TIMES.items():
        for key in rows.present(keys)[:1]:
            columns[name], unreadable = read_seconds(rows, key)
            reasons.append(unreadable)
    _warn_of_unread_times(dataset, rows, columns)
    if "end_seconds" in columns:
        start = pc.fill_null(columns["start_seconds"], 0.0) if "start_seconds" in columns else 0.0
        backwards = pc.less_equal(columns["end_seconds"], start)
        reasons.append(rows.row_errors(backwards, "the clip does not end after its start. Mend the times."))
    for key in rows.present(_MASK_KEYS)[:1]:
        masks = find_listed(dataset, rows, rows.text(key), folder)
        columns["mask_location"] = map_chunks(
            pc.if_else, masks.reason.is_null(), masks.location, rows.no_texts()
        )
        reasons.append(map_chunks(pc.if_else, rows.text(key).is_valid(), masks.reason, rows.no_texts()))
    return columns, reasons


def _warn_of_unread_times(dataset: RawDataset, rows: Rows, columns: dict[str, Any]) -> None:
    """Left unread, they would give each row of a file the same clip."""
    if "end_seconds" in columns:
        return
    beginnings = ("start", "end_", "timestamp", *(["duration"] if "start_seconds" in columns else []))
    if unread := [
        key for key in rows.table.column_names if key.startswith(beginnings) and key not in _START_KEYS
    ]:
        rows.used.update(unread)
        dataset.warn(
            f"The columns {', '.join(map(repr, unread))} are not read, so they do not bound the "
            "clips. If they should, give the times in seconds, as 'start' and 'end'."
        )


def _label_texts(rows: Rows) -> tuple[pa.Array, pa.Array]:
    keys = rows.flat(LABEL_KEYS)
    return check_labels(rows, keys[0]) if keys else (rows.no_texts(),) * 2


def _captions(dataset: RawDataset, rows: Rows, parsed: ParsedRows | None) -> pa.Array | None:
    given = dataset.settings.caption_column
    keys = rows.present(CAPTION_KEYS if given is None else [column_key(given)])
    has_texts = parsed is not None and parsed.captions.null_count < len(rows)
    if parsed and not parsed.captions.null_count:
        keys = []
    if keys:
        dataset.honour("caption_column")
    if parsed and has_texts:
        return pc.coalesce(
            as_lists(trimmed(parsed.captions)), *(read_captions(rows, key) for key in keys[:1])
        )
    if given is not None:
        return read_captions(rows, rows.require(given, "`caption_column`"))
    if len(keys) > 1:
        _warn_of_choice(dataset, rows, keys, "`caption_column`")
    if keys:
        return read_captions(rows, keys[0])
    if others := [key for key in rows.table.column_names if key and key not in rows.used]:
        rows.used.update(others)
        dataset.warn(
            f"No column is named 'caption', 'text' or 'prompt', so captions come from file names. "
            f"If one of these holds them, pass it as `caption_column`: {list_some(others, MOST_NAMED)}."
        )
    return None


def _warn_of_choice(dataset: RawDataset, rows: Rows, keys: Sequence[str], option: str) -> None:
    rows.used.update(keys)
    listing = ", ".join(map(repr, keys))
    dataset.warn(f"Of the columns {listing}, {keys[0]!r} is read. Choose another with {option}.")
