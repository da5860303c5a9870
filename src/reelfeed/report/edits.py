"""What the page needs to write an edits table: the rows of the last one, and captions as typed."""

import json
from typing import Any

import pyarrow as pa
import xxhash
from jinja2.utils import htmlsafe_json_dumps

from reelfeed import storage
from reelfeed.datasets.captions import with_trigger
from reelfeed.datasets.edited import TOLERANCE_SECONDS, why_left_out
from reelfeed.datasets.edits import COLUMNS, VERSION, guard_formula, read_edits
from reelfeed.errors import ReelfeedError
from reelfeed.planning import Plan

MAX_TABLE_BYTES = 6_000_000
_PATHS_IN_KEY = 10_000
_MARK = "\0"


def describe_table(plan: Plan) -> dict[str, Any]:
    """For table.js. `rows` is None if the plan's own table is too large for the page, or cannot be read.

    `key` names the browser's store of unsaved edits, and differs for any other data, plan or table.
    """
    settings = plan.catalog.settings
    own_names, rows = _earlier_rows(settings.edits, settings.encoding) if settings.edits else ([], [])
    paths = plan.catalog.table["path"][:_PATHS_IN_KEY].to_pylist()
    standard_cells = rows and [row[: len(COLUMNS) - 1] for row in rows]
    identity = [storage.absolute(plan.catalog.data), plan.fingerprint, paths, standard_cells]
    return {
        "key": f"reelfeed-edits-{xxhash.xxh3_64_hexdigest(json.dumps(identity).encode())}",
        "columns": COLUMNS,
        "ownColumns": own_names,
        "version": VERSION,
        "toleranceSeconds": TOLERANCE_SECONDS,
        "rows": rows,
    }


def target_of(path: str, start_seconds: float | None = None, end_seconds: float | None = None) -> list[Any]:
    """The first cells of the row that is about a clip, or without times about a whole file."""
    return [path, *(None if each is None else round(each, 4) for each in (start_seconds, end_seconds))]


def is_unticked(plan: Plan, reason: str | None) -> bool:
    """Whether this is the reason of something that the plan's edits table leaves out."""
    name = plan.catalog.settings.edits
    if not (name and reason):
        return False
    return reason.startswith(why_left_out(name, pa.array([""]))[0].as_py().removesuffix("."))


def as_typed(plan: Plan, caption: str) -> str:
    """Without the trigger and prefix that scanning put first, as it will do so again."""
    settings = plan.catalog.settings
    # A caption that holds the trigger gets only the prefix.
    for options in (settings, settings.replace(trigger="")):
        lead = with_trigger(pa.array([_MARK]), options)[0].as_py().removesuffix(_MARK)
        if (caption + " ").startswith(lead):
            return caption[len(lead) :]
    return caption


def _earlier_rows(location: str, encoding: str) -> tuple[list[str], list[list[Any]] | None]:
    """Also the names of the user's own columns, whose cells end each row."""
    try:
        edits = read_edits(location, encoding)
    except ReelfeedError:  # A saved plan may outlive its table.
        return [], None
    standard, own = edits.table.select(COLUMNS[:-1]), edits.own_columns
    if standard.nbytes + own.nbytes > MAX_TABLE_BYTES:
        return [], None
    columns = [column.to_pylist() for column in standard.columns]
    columns += [list(map(guard_formula, column.to_pylist())) for column in own.columns]
    rows = list(map(list, zip(*columns, strict=True)))
    if len(htmlsafe_json_dumps(rows, ensure_ascii=False).encode()) > MAX_TABLE_BYTES:
        return [], None
    return list(map(guard_formula, own.column_names)), rows
