"""Lists with no header, as V-JEPA and most video classifiers have them: `path label` lines, or an .npy."""

import io

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from reelfeed import storage
from reelfeed.datasets.columns import TableReader
from reelfeed.datasets.dataset import RawDataset
from reelfeed.datasets.files import MEDIA_ENDING, BadFile, extension, unopened
from reelfeed.datasets.records import Contents
from reelfeed.datasets.rows import NO_TEXT, NoHeader, Rows, are_numbered, split_lines, trimmed
from reelfeed.datasets.tables import read_table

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
    reader.add(
        _read_array(dataset) if extension(dataset.location) == ".npy" else _read_lines(dataset), dataset.root
    )
    return reader.contents()


def _read_lines(dataset: RawDataset) -> Rows:
    name = dataset.show(dataset.location)
    lines, blank = split_lines(dataset.read_text(dataset.location))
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
