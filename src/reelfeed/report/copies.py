"""Files that show the same, and which of them to keep."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from reelfeed.catalog.copies import find_copied_rows
from reelfeed.planning import Plan
from reelfeed.planning.cleaning import kept_paths
from reelfeed.report.choosing import Ints, ranks_within
from reelfeed.report.survey import Survey

MAX_GROUPS = 60
MAX_MEMBERS = 6


class Group(NamedTuple):
    rows: Ints  # The one to keep, and the first of its copies
    size: int


def find_keepers(survey: Survey, statuses: pa.Table) -> Ints:
    """For each row of the catalog, the one that `drop_duplicates` keeps in its place, or else itself.

    Equal bytes are found among all files, and other copies among those that were measured.
    """
    plan, keepers = survey.plan, np.arange(len(statuses))
    if plan.settings.drop_duplicates:
        kept = kept_paths(statuses["reason"])
        return np.asarray(
            pc.coalesce(pc.index_in(kept, statuses["path"].combine_chunks()), keepers), np.int64
        )
    if survey.measured is None:
        return keepers
    firsts = statuses["duplicate_of"]
    is_equal = pc.or_(firsts.is_valid(), pc.is_in(statuses["path"], firsts.drop_null().combine_chunks()))
    rows = np.union1d(survey.rows, np.intersect1d(np.flatnonzero(is_equal.to_numpy()), plan.clips.row))
    places = survey.places[rows]
    measured = survey.measured.drop_columns("shots").take(pa.array(places, mask=places < 0))
    keepers[rows] = find_copied_rows(plan.catalog.chunks, rows, measured, survey.fingerprints).keeper
    return keepers


def choose_groups(keepers: Ints) -> tuple[list[Group], int]:
    """The largest groups, and the number of all."""
    copies = np.flatnonzero(keepers != np.arange(len(keepers)))
    kept, counts = np.unique(keepers[copies], return_counts=True)
    shown = copies[ranks_within(keepers[copies]) < MAX_MEMBERS - 1]
    groups = [
        Group(np.append(kept[place], shown[keepers[shown] == kept[place]]), int(counts[place]) + 1)
        for place in np.argsort(-counts, kind="stable")[:MAX_GROUPS]
    ]
    return groups, len(kept)


def middle_seconds(plan: Plan, statuses: pa.Table, groups: list[Group]) -> dict[int, float]:
    """For each row that is shown, the time of the frame that stands for it."""
    rows = np.array([row for group in groups for row in group.rows], np.int64)
    starts = plan.catalog.chunks.take(rows, "start_seconds")[0].fill_null(0).to_numpy()
    middles = starts + statuses["seconds"].take(rows).fill_null(0).to_numpy() / 2
    return dict(zip(rows.tolist(), middles.tolist(), strict=True))
