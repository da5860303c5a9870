"""Keeping only the files that a list names, as ImageNet's 1% and 10% subsets do."""

import pyarrow as pa
import pyarrow.compute as pc

from reelfeed.datasets.listed import fold_all
from reelfeed.datasets.records import join_records, make_records, skip_where
from reelfeed.datasets.source import Source, absolute
from reelfeed.datasets.tables.rows import split_lines


def keep_subset(source: Source, records: pa.Table, subset_file: str) -> pa.Table:
    """Each line is a file's name, or its path in the dataset."""
    location = absolute(subset_file)
    name = source.show(location)
    lines, blank = split_lines(source.read_text(location))
    lines = pc.replace_substring(pc.utf8_trim_whitespace(lines.cast(pa.string())), "\\", "/")
    wanted = fold_all(lines)
    paths = fold_all(records["path"])
    names = pc.replace_substring_regex(paths, "(?s)^.*/", "")

    left_out = pc.invert(pc.or_(pc.is_in(names, wanted), pc.is_in(paths, wanted)))
    absent = pc.indices_nonzero(
        pc.invert(pc.or_(pc.or_(pc.is_in(wanted, names), pc.is_in(wanted, paths)), blank))
    )
    reasons = [
        f"{name}, line {index + 1}: the dataset has no such file. Mend the name, or check --split."
        for index in absent.to_pylist()
    ]
    missing = make_records(lines.take(absent), location=lines.take(absent), reason=reasons)
    return join_records([skip_where(records, left_out, f"Left out, as {name} does not name it."), missing])
