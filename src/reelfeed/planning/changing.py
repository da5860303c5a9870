"""Changes to single clips of a plan. Clips are left out before any sources are added to its samples."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from reelfeed.catalog.filtering import COLUMN
from reelfeed.planning.columns import OwnColumns
from reelfeed.planning.plan import Plan
from reelfeed.tables import TableChunks


def with_clip_columns(plan: Plan, columns: Mapping[str, Any]) -> Plan:
    """Each has a row for every clip, and goes before the catalog's column of its name."""
    return dataclasses.replace(plan, own_columns=_own_columns(plan, columns))


def with_user_column(plan: Plan, name: str, values: NDArray[np.float64]) -> Plan:
    """The same samples, of any plan, with one more column. What a view leaves out gets NaN."""
    if isinstance(plan.parent, Plan) and plan.parent_ids is not None:
        spread = np.full(len(plan.parent), np.nan)
        spread[plan.parent_ids] = values
        view = with_user_column(plan.parent, name, spread).take(plan.parent_ids, "a filter")
        # Over a column that has been replaced, the filters would no longer lead to this view.
        is_new = name.removeprefix(COLUMN) not in plan.filter_names()
        vars(view).update(_filters=plan._filters if is_new else (), reasons=plan.reasons)
        return view
    result = type(plan).__new__(type(plan))  # `replace` would load the model of a saved plan.
    vars(result).update(vars(plan), location=None, own_columns=_own_columns(plan, {name: values}))
    if plan.location or plan._remake:
        result._remake = with_user_column, (plan, name, values)
    for stale in ("column_types", "columns_digest"):
        vars(result).pop(stale, None)
    return result


def saved_location(plan: Plan) -> str | None:
    """A score changes no sample, so the saved plan that it was added to can stand for the result."""
    while plan._remake:
        plan = plan._remake[1][0]
    return plan.location


def _own_columns(plan: Plan, columns: Mapping[str, Any]) -> OwnColumns:
    earlier = {
        name: plan.column(name) for name in (plan.own_columns.chunks.names if plan.own_columns else ())
    }
    return OwnColumns(TableChunks(pa.table(earlier | dict(columns))), np.arange(len(plan)))


def without_clips(plan: Plan, reasons: pa.Array, is_listed: bool = True) -> Plan:
    """Leaves out each clip whose reason is not null. A file that has none left is skipped for its first's.

    The clips of files that go as a whole need not be listed.
    """
    is_out = np.asarray(reasons.is_valid())
    if not is_out.any():
        return plan
    gone, kept = np.flatnonzero(is_out), np.flatnonzero(~is_out)
    listed = plan.whereabouts(gone).append_column("reason", reasons.take(gone).cast(pa.string()))
    rows, firsts = np.unique(plan.clips.row[gone], return_index=True)
    places = np.full(len(plan.catalog), -1)
    places[rows] = firsts
    places[plan.clips.row[kept]] = -1
    used_buckets, bucket_ids = np.unique(plan.bucket_ids[kept], return_inverse=True)
    listed_all = pa.concat_tables([plan.skipped_clips, listed.cast(plan.skipped_clips.schema)])
    return dataclasses.replace(
        plan,
        clips=plan.clips.take(kept),
        own_columns=plan.own_columns and plan.own_columns.take(kept),
        buckets=plan.buckets[used_buckets],
        bucket_ids=bucket_ids.astype(np.int32),
        repeats=plan.repeats[kept],
        held_out=plan.held_out[kept],
        reasons=pc.coalesce(plan.reasons, listed["reason"].take(pa.array(places, mask=places < 0))),
        skipped_clips=listed_all.combine_chunks() if is_listed else plan.skipped_clips,
    )
