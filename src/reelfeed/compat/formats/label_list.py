"""Lists with no header, as V-JEPA and most video classifiers have them: `path label` lines, or an .npy."""

import dataclasses
import io

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from reelfeed import storage
from reelfeed.datasets.columns import TableReader
from reelfeed.datasets.dataset import RawDataset
from reelfeed.datasets.files import MEDIA_ENDING, BadFile, extension, unopened
from reelfeed.datasets.listed import find_listed
from reelfeed.datasets.records import Contents
from reelfeed.datasets.rows import NO_TEXT, NoHeader, Rows, are_numbered, combine_chunks, split_lines, trimmed
from reelfeed.datasets.tables import read_table
from reelfeed.datasets.usage import list_some

NAME = "label-list"
SUMMARY = "a text file of 'path label' lines, or an .npy file of paths"
ORDER = 70
OPTIONS = ("frame_folders",)

_TEXT_EXTENSIONS = (".csv", ".tsv", ".txt", ".list", ".lst")
_GAP = r"[\s\p{Zs},;|]+"
# The first that fits a line counts. Paths may hold spaces, so the label is found from the right.
_FORMS = (
    r"^(?P<path>.*?)::(?P<label>.*)$",
    rf"^(?P<path>.*?{MEDIA_ENDING}['\"]?)(?:{_GAP}(?P<label>\"?[^\s,;|]+\"?))?$",
    rf"^(?P<path>.*?){_GAP}(?P<label>\"?[+-]?\d+(?:\.0)?\"?)$",
)


def recognise(dataset: RawDataset) -> bool:
    if dataset.is_folder or extension(dataset.location) not in _TEXT_EXTENSIONS:
        return not dataset.is_folder and extension(dataset.location) == ".npy"
    try:
        read_table(dataset, dataset.location)
    except NoHeader:
        return not dataset.settings.asks_for_columns
    return False


def read(dataset: RawDataset) -> Contents:
    if dataset.is_folder:
        raise BadFile(f"{dataset.location} is a folder. Pass the list itself.")
    reader = TableReader(dataset)
    if extension(dataset.location) == ".npy":
        reader.add(_read_array(dataset), dataset.root)
    else:
        reader.add(_without_counts(dataset, _read_lines(dataset, dataset.location)), dataset.root)
    return reader.contents(read=lambda other: _read_lines(dataset.peek, other))


def _without_counts(dataset: RawDataset, rows: Rows) -> Rows:
    """`clip 7 3` is the folder `clip` with 7 frames, or the folder `clip 7`. What is on disk decides."""
    if not pc.any(pc.match_substring_regex(rows.text("path"), rf"{_GAP}\d+$")).as_py():
        return rows
    parts = pc.extract_regex(rows.text("path"), rf"^(?P<path>.*?){_GAP}(?P<count>\d+)$")
    paths, counts = (
        pc.coalesce(pc.struct_field(parts, "path"), rows.text("path")),
        pc.struct_field(parts, "count"),
    )
    short, long = (find_listed(dataset, rows, each, dataset.root) for each in (paths, rows.text("path")))
    if short.reason.null_count <= long.reason.null_count:
        return rows
    is_counted = pc.and_(short.reason.is_null(), counts.is_valid())
    folders = dataset.tree.folders(short.location.filter(combine_chunks(is_counted)).to_pylist())
    written = counts.filter(is_counted).to_pylist()
    if odd := [
        dataset.show(each.location)
        for each, count in zip(folders, written, strict=True)
        if str(len(each.media)) != count
    ]:
        dataset.warn(
            f"{rows.name}: the number after each path is not used, and every clip is read whole. It is not "
            f"the number of frames in a folder for {list_some(odd)}."
        )
    return dataclasses.replace(rows, table=rows.table.set_column(0, "path", paths))


def _read_lines(dataset: RawDataset, location: str) -> Rows:
    name = dataset.show(location)
    lines, blank = split_lines(dataset.read_text(location))
    lines = pc.utf8_trim_whitespace(lines.cast(pa.string()))
    keep = ~blank & ~pc.match_substring_regex(lines, r"^(#\s|#$|[,;\"]+$)").to_numpy(zero_copy_only=False)
    lines, numbers = pc.utf8_rtrim(lines.filter(keep), ",;"), np.flatnonzero(keep) + 1
    # A spreadsheet takes each line for one cell, and quotes it.
    lines = pc.replace_substring_regex(lines, '^"([^"]*)"$', r"\1")

    paths = labels = pa.nulls(len(lines), pa.string())
    for form in _FORMS:
        if not (unread := paths.is_null()).true_count:
            break
        match = pc.extract_regex(lines.filter(unread), form)
        paths = pc.replace_with_mask(paths, unread, pc.struct_field(match, "path"))
        labels = pc.replace_with_mask(labels, unread, pc.struct_field(match, "label"))
    # What fits no form is a folder of frames with no label, or else is reported as a missing file.
    if paths.null_count == len(lines) and pc.any(pc.match_substring_regex(lines, r"[,;\t]|\s.*\s")).as_py():
        raise BadFile(
            f"{name} has neither a header that names a column of media files, nor lines of 'path label'; "
            f"line {numbers[0]} is {lines[0].as_py()[:100]!r}. Add a header such as 'file_name,caption', or "
            "name the column with `path_column`."
        )
    paths, labels = (
        trimmed(_unquoted(pc.utf8_trim_whitespace(each))) for each in (pc.coalesce(paths, lines), labels)
    )

    columns = {"path": paths, "label": labels}
    if not are_numbered(labels) and pc.any(pc.match_substring(lines, "::")).as_py():
        columns["caption"] = labels
        if pc.any(pc.match_substring(labels, " ")).as_py():
            columns["label"] = pa.repeat(NO_TEXT, len(lines))
    return Rows(name, pa.table(columns), numbers)


def _unquoted(texts: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(texts, '^"([^"]*)"$', r"\1")


def _read_array(dataset: RawDataset) -> Rows:
    name = dataset.show(dataset.location)
    remedy = "Save the paths as text: np.save(file, np.array(paths, dtype=str))."
    try:
        array = np.lib.format.read_array(io.BytesIO(storage.read_bytes(dataset.location)), allow_pickle=False)
    except OSError as error:
        raise unopened(name, error) from error
    except (ValueError, MemoryError) as error:
        raise BadFile(
            f"{name} is damaged, or holds pickled objects, which are never loaded. {remedy}"
        ) from error
    if array.dtype.kind not in "US" or array.size != max(array.shape, default=1):
        raise BadFile(f"{name} holds {array.dtype} of shape {array.shape}, and not a list of paths. {remedy}")
    # V-JEPA gives every file of such a list the label 0.
    table = pa.table({"path": pa.array(array.ravel()), "label": np.zeros(array.size, np.int64)})
    return Rows(name, table, np.arange(1, array.size + 1), "entry")
