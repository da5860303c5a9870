"""Filling in the page, within its limit of size."""

import dataclasses
import os
import posixpath
import re
from collections.abc import Callable, Iterable
from typing import Any

import jinja2
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from markupsafe import Markup

from reelfeed import storage
from reelfeed.errors import NoSamplesError
from reelfeed.planning import Plan
from reelfeed.report.choosing import Ints, choose_files, choose_samples, extremes, spread_samples
from reelfeed.report.copies import choose_groups, find_keepers
from reelfeed.report.edits import describe_table
from reelfeed.report.findings import find_causes, find_concerns, find_failures
from reelfeed.report.items import Item, Items, clip_scores, describe_statuses
from reelfeed.report.losses import describe_buckets, describe_losses
from reelfeed.report.previews import Drawn, draw_previews
from reelfeed.report.statuses import file_statuses, skipped_statuses, with_decoding
from reelfeed.report.survey import Survey
from reelfeed.report.templates import load_templates, style_and_script
from reelfeed.scheduling import Forecast
from reelfeed.tables import parquet_bytes

# The lists and the edits table share this. With the rest, the page stays under 20 MB whatever it shows.
CONTENT_BYTES = 19_000_000
_LISTING_SHARE, _COPIES_SHARE, _LEFT_OUT_SHARE = 0.37, 0.12, 0.03
_LINE_BYTES, _THUMBNAIL_BYTES = 900, 9_000  # They take about so much.

_STYLES = ("page.css", "summary.css", "lists.css", "viewer.css")
_LIST_SCRIPTS = ("search.js", "lists.js", "filter.js")
_EDIT_SCRIPTS = ("table.js", "changes.js", "ticks.js", "timeline.js", "viewer.js")

Spell = Callable[[str], str]


def write_report(plan: Plan, path: str | os.PathLike[str], forecast: Forecast, spell: Spell = str) -> None:
    """Writes the page, and beside it `<name>.files.parquet`, with a row for every file.

    `spell` rewrites each warning and reason on the page, such as to show its options as flags.
    """
    storage.refuse_inside(storage.absolute(path), plan.catalog.data, "report")
    templates, order = load_templates(spell), spread_samples(plan)
    survey, planned = Survey.of(plan, order), file_statuses(plan)
    statuses = with_decoding(planned, survey.border_shares(), survey.errors)
    keepers, scores = find_keepers(survey, statuses), clip_scores(survey)
    concerns = find_concerns(survey, statuses, keepers)

    ends = extremes(scores.values())
    notable = [each.rows[plan.clips.row] if each.clips is None else each.clips for each in concerns]
    sample_ids = choose_samples(order, [*notable, *ends], survey.places[plan.clips.row] >= 0)
    groups, num_groups = choose_groups(keepers)
    members = np.array([row for rows, _ in groups for row in rows], np.int64)
    table = describe_table(plan, plan.files(order[:100], "path")[0].to_pylist())
    table_markup = templates.from_string("{{ table|tojson }}").render(table=table)
    room = _Room(CONTENT_BYTES - len(table_markup.encode()))
    previews, thumbnails = draw_previews(
        plan,
        sample_ids,
        _middle_seconds(plan, statuses, members),
        room.for_previews(len(statuses), len(members)),
    )

    errors = {int(plan.clips.row[key]): drawn["error"] for key, drawn in previews.items() if "error" in drawn}
    statuses = with_decoding(planned, survey.border_shares(), survey.errors | errors)
    items = Items(
        survey, statuses, keepers, scores, [*concerns, find_failures(statuses)], find_causes(statuses)
    )
    lists = _fill_lists(templates, room, items, sample_ids, previews, groups, thumbnails)
    num_failed = len(statuses) - statuses["decode_error"].null_count
    _write(
        path,
        statuses,
        templates.get_template("page.html"),
        _LIST_SCRIPTS + _EDIT_SCRIPTS,
        data=storage.abridged(plan.catalog.data),
        plan=plan,
        forecast=forecast,
        num_visits=int(plan.repeats[~plan.held_out].sum()) - forecast.num_dropped,
        num_used=statuses["reason"].null_count - num_failed,
        num_failed=num_failed,
        num_with_sound=pc.sum(pc.and_(statuses["has_audio"], statuses["reason"].is_null())).as_py(),
        num_planned=np.count_nonzero(np.bincount(plan.clips.row)),
        survey=survey,
        concerns=items.concerns,
        causes=items.causes,
        score_names=list(scores),
        buckets=describe_buckets(plan, forecast),
        losses=describe_losses(plan, statuses),
        num_groups=num_groups,
        table=Markup(table_markup),
        has_earlier_rows=table["rows"] is not None,
        **lists,
    )


def write_empty_report(error: NoSamplesError, path: str | os.PathLike[str], spell: Spell = str) -> None:
    """The same for data that gives no sample. The caller must know that `path` lies outside that data."""
    templates, statuses = load_templates(spell), skipped_statuses(error.skipped)
    causes, parts = find_causes(statuses), _macros(templates)
    rows = choose_files(np.empty(0, np.int64), [cause.rows for cause in causes], np.ones(len(statuses), bool))
    blank: Item = {"concerns": [], "scores": {}, "timeline": None, "target": None}
    files = (file | blank for file in describe_statuses(statuses, rows, causes))
    lines = _Room(CONTENT_BYTES).fill(parts.file_line, files, _LISTING_SHARE, _order_of_lines)
    _write(
        path,
        statuses,
        templates.get_template("empty.html"),
        _LIST_SCRIPTS,
        data=error.summary,
        causes=causes,
        lines=lines,
    )


@dataclasses.dataclass
class _Room:
    total_bytes: int
    used_bytes: int = 0

    def for_previews(self, num_files: int, num_thumbnails: int) -> int:
        """About what the other lists will leave."""
        lines = min(num_files * _LINE_BYTES, _LISTING_SHARE * self.total_bytes)
        copies = min(num_thumbnails * _THUMBNAIL_BYTES, _COPIES_SHARE * self.total_bytes)
        return int((1 - _LEFT_OUT_SHARE) * self.total_bytes - lines - copies)

    def fill(
        self,
        render: Callable[[Item], Markup],
        items: Iterable[Item],
        share: float,
        key: Callable[[Item], Any] = lambda _: 0,
    ) -> list[Markup]:
        """The markup of the first items, as far as they fit in this share of the room, sorted by `key`."""
        limit, kept = min(self.total_bytes, self.used_bytes + share * self.total_bytes), []
        for item in items:
            markup = render(item)
            if self.used_bytes + (size := len(markup.encode())) > limit:
                break
            self.used_bytes += size
            kept.append((key(item), markup))
        return [markup for _, markup in sorted(kept, key=lambda pair: pair[0])]


def _fill_lists(
    templates: jinja2.Environment,
    room: _Room,
    items: Items,
    sample_ids: Ints,
    previews: dict[int, Drawn],
    groups: list[tuple[list[int], int]],
    thumbnails: dict[int, Drawn],
) -> dict[str, list[Markup]]:
    parts, findings = _macros(templates), [*items.concerns, *items.causes]
    drawn_ids = np.array([key for key in sample_ids.tolist() if "picture" in previews.get(key, {})], np.int64)
    at_ends = [np.flatnonzero(each) for each in extremes(items.scores.values())]
    first_rows = np.append(
        items.survey.plan.clips.row[np.concatenate([*at_ends, drawn_ids])], items.survey.rows
    )
    rows = choose_files(
        first_rows, [each.rows for each in findings], items.statuses["reason"].is_valid().to_numpy()
    )
    copies = (
        {
            "size": size,
            "files": [file | thumbnails.get(file["row"], {}) for file in items.files(np.array(some))],
        }
        for some, size in groups
    )
    clips = (clip | previews[clip["sample_id"]] for clip in items.clips(drawn_ids))
    return {
        "lines": room.fill(parts.file_line, items.files(rows), _LISTING_SHARE, _order_of_lines),
        "groups": room.fill(parts.copies, copies, _COPIES_SHARE),
        "left_out": room.fill(parts.clip_line, items.clips_left_out(), _LEFT_OUT_SHARE),
        "cards": room.fill(parts.card, clips, 1, lambda clip: (clip["is_still"], clip["sample_id"])),
    }


def _middle_seconds(plan: Plan, statuses: pa.Table, rows: Ints) -> dict[int, float]:
    starts = plan.catalog.chunks.take(rows, "start_seconds")[0].fill_null(0).to_numpy()
    middles = starts + statuses["seconds"].take(rows).fill_null(0).to_numpy() / 2
    return dict(zip(rows.tolist(), middles.tolist(), strict=True))


def _order_of_lines(file: Item) -> tuple[bool, bool, int]:
    return file["state"] == "ok", not file["concerns"], file["row"]


def _macros(templates: jinja2.Environment) -> Any:
    return templates.get_template("items.html").module


def _write(
    path: str | os.PathLike[str],
    statuses: pa.Table,
    template: jinja2.Template,
    scripts: Iterable[str],
    **values: Any,
) -> None:
    location = storage.absolute(path)
    table_location = re.sub(r"(?i)\.html?$", "", location) + ".files.parquet"
    page = template.render(
        num_files=len(statuses),
        num_skipped=len(statuses) - statuses["reason"].null_count,
        table_name=posixpath.basename(table_location.replace(os.sep, "/")),
        **style_and_script(_STYLES, *scripts),
        **values,
    )
    storage.write_bytes(location, [page.encode()])
    storage.write_bytes(table_location, [parquet_bytes(statuses)])
