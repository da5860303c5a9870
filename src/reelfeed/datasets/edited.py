"""An edits table applied to a dataset's records. Rows with times wait in a column until clips are planned."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from reelfeed.datasets.dataset import RawDataset, absolute, resolve
from reelfeed.datasets.edits import name_lines, read_edits
from reelfeed.datasets.listed import fold_all
from reelfeed.datasets.lookups import index_in, look_up
from reelfeed.datasets.records import CLIP_EDITS, SOURCE_OF, as_lists, skip_where, with_columns
from reelfeed.datasets.rows import combine_chunks, join_variants
from reelfeed.settings import warn_on_rank0
from reelfeed.tables import TableChunks

TOLERANCE_SECONDS = 0.006  # A spreadsheet may round times to two decimals.

_KEYS = ["file", "start", "end"]


def set_edits_aside(dataset: RawDataset) -> None:
    """A table that lies in the dataset's folder would otherwise be taken for the list of its files."""
    parent, _, name = absolute(dataset.settings.edits or "").rpartition("/")
    if dataset.settings.edits and dataset.is_folder and f"{parent}/".startswith(f"{dataset.root}/"):
        files = dataset.tree.folder(parent).files
        files[:] = [each for each in files if each != name]


def apply_edits(dataset: RawDataset, records: pa.Table) -> pa.Table:
    if not dataset.settings.edits:
        return records
    given = read_edits(dataset.settings.edits, dataset.settings.encoding)
    name, edits = given.name, given.table
    dataset.honour("encoding")
    for warning in given.warnings:
        dataset.warn(warning)
    paths = records["path"]
    if SOURCE_OF.name in records.column_names:
        paths = pc.if_else(records[SOURCE_OF.name].is_null(), paths, None)
    files = index_in(paths, paths)  # A file is known by the first of its records.
    edits = edits.append_column("file", pa.array(_find_files(dataset, edits["path"], paths, records)))
    if len(unknown := edits.filter(pc.field("file") < 0)):
        dataset.warn(
            f"{name_lines(name, unknown['line'].to_pylist())}: no sample's file has that path, such as "
            f"{unknown['path'][0].as_py()!r}, so nothing is changed. Paths start from {dataset.root or '/'}."
        )
        if len(unknown) == len(edits):  # In Python, a catalog's warnings are not shown unasked.
            warn_on_rank0(f"`edits` has no effect, as no row of {name} names a file of this dataset.")
    edits = _merge_repeats(dataset, name, edits.filter(pc.field("file") >= 0))
    is_whole = pc.and_(edits["start"].is_null(), edits["end"].is_null())
    records = _edit_files(dataset, name, records, files, edits.filter(is_whole))
    timed = edits.filter(pc.invert(is_whole))
    return _attach(dataset, name, records, files, timed) if len(timed) else records


def why_left_out(name: str, lines: pa.Array) -> pa.Array:
    return pc.binary_join_element_wise(f"Left out by {name}, line ", lines.cast(pa.string()), ".", "")


def fit_no_clip(name: str, lines: list[int]) -> str:
    return (
        f"{name_lines(name, lines)}: no planned clip fits those times, so nothing is changed. Plan with the "
        "options that the table was made with, or mend or delete those rows."
    )


def _find_files(
    dataset: RawDataset, written: pa.Array, paths: pa.Array, records: pa.Table
) -> NDArray[np.int64]:
    """The first record of each path, or -1. Another spelling counts if it fits only one file."""
    found = index_in(written, paths)
    if len(others := np.flatnonzero(found < 0)):
        spelt = [path.replace("\\", "/") for path in written.take(others).to_pylist()]
        wanted = fold_all(pa.array([resolve(dataset.root, path) for path in spelt], pa.string()))
        firsts = np.flatnonzero(index_in(paths, paths) == np.arange(len(paths)))
        known = fold_all(TableChunks(records).take(firsts, "location")[0])
        found[others] = look_up(wanted, known, pa.array(firsts)).fill_null(-1)
    return found


def _merge_repeats(dataset: RawDataset, name: str, edits: pa.Table) -> pa.Table:
    """One row for each file and times, with the last caption and the last verdict."""
    edits = edits.filter(pc.field("caption").is_valid() | pc.field("keep").is_valid())
    edits = edits.append_column("verdict_line", pc.if_else(edits["keep"].is_valid(), edits["line"], None))
    lasts = [(each, "last") for each in ("caption", "keep", "line", "verdict_line")]
    counts = [("caption", "count_distinct"), ("keep", "count_distinct")]
    merged = edits.group_by(_KEYS, use_threads=False).aggregate(lasts + counts)
    is_disputed = (pc.field("caption_count_distinct") > 1) | (pc.field("keep_count_distinct") > 1)
    if lines := sorted(merged.filter(is_disputed)["line_last"].to_pylist()):
        dataset.warn(f"{name_lines(name, lines)}: an earlier row for the same clip differs. The last counts.")
    lines = pc.if_else(merged["keep_last"].fill_null(True), merged["line_last"], merged["verdict_line_last"])
    columns = {"caption": merged["caption_last"], "keep": merged["keep_last"], "line": lines}
    return pa.table({key: merged[key] for key in _KEYS} | columns)


def _edit_files(
    dataset: RawDataset, name: str, records: pa.Table, files: NDArray[np.int64], edits: pa.Table
) -> pa.Table:
    if not len(edits):
        return records
    own = edits.take(pc.index_in(files, edits["file"]))
    is_new = own["caption"].is_valid()
    before = pa.table({"line": own["line"], "captions": records["captions"]}).filter(is_new)
    before = before.set_column(1, "captions", join_variants(before["captions"]))
    counts = before.group_by("line").aggregate([("captions", "count_distinct")])
    if lines := sorted(counts.filter(pc.field("captions_count_distinct") > 1)["line"].to_pylist()):
        dataset.warn(
            f"{name_lines(name, lines)}: the dataset lists that file with several captions, and this one "
            "replaces them all. To change only one, edit the dataset's own table."
        )
    records = with_columns(
        records,
        captions=pc.coalesce(as_lists(own["caption"]), records["captions"]),
        has_caption=pc.if_else(is_new, True, records["has_caption"]),
    )
    return skip_where(records, pc.invert(own["keep"]), why_left_out(name, own["line"]))


def _attach(
    dataset: RawDataset, name: str, records: pa.Table, files: NDArray[np.int64], edits: pa.Table
) -> pa.Table:
    """Gives each record the rows that touch its part of its file."""
    parts = {"record": np.arange(len(files)), "file": files}
    parts |= {"first": records["start_seconds"], "last": records["end_seconds"]}
    numbered = edits.select(_KEYS).append_column("edit", pa.array(np.arange(len(edits))))
    pairs = pa.table(parts).join(numbered, "file", join_type="inner")
    gaps = (pc.subtract(pairs[late], pairs[early]) for late, early in (("start", "last"), ("first", "end")))
    pairs = pairs.filter(pc.less_equal(pc.max_element_wise(*gaps, 0.0), TOLERANCE_SECONDS))
    pairs = pairs.sort_by([("record", "ascending"), ("edit", "ascending")])
    if lines := np.delete(edits["line"].to_numpy(), pairs["edit"].to_numpy()).tolist():
        dataset.warn(fit_no_clip(name, sorted(lines)))
    edits = edits.take(pairs["edit"])
    edits = edits.append_column("captions", as_lists(edits["caption"]))
    fields = list(CLIP_EDITS.type.value_type)
    rows = pa.StructArray.from_arrays([combine_chunks(edits[each.name]) for each in fields], fields=fields)
    offsets = pairs["record"].to_numpy().searchsorted(np.arange(len(records) + 1)).astype(np.int32)
    lists = pa.ListArray.from_arrays(offsets, rows, mask=pa.array(np.diff(offsets) == 0))
    return records.append_column(CLIP_EDITS, lists)
