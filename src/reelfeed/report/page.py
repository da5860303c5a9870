"""Putting the page together."""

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
from reelfeed.report.choosing import choose_samples, extremes, spread_samples
from reelfeed.report.copies import choose_groups, find_keepers, middle_seconds
from reelfeed.report.edits import describe_table
from reelfeed.report.findings import find_causes, find_concerns, find_failures
from reelfeed.report.items import Items, clip_scores
from reelfeed.report.listing import Listing
from reelfeed.report.losses import describe_buckets, describe_losses
from reelfeed.report.previews import draw_previews
from reelfeed.report.statuses import file_statuses, skipped_statuses, with_decoding
from reelfeed.report.survey import Survey
from reelfeed.report.templates import load_templates, style_and_script
from reelfeed.scheduling import Forecast
from reelfeed.tables import parquet_bytes

_STYLES = ("page.css", "summary.css", "lists.css", "viewer.css")
# They are joined into one script, in which each may use the names of those before it.
_LIST_SCRIPTS = ("search.js", "lists.js", "filter.js")
_EDIT_SCRIPTS = ("table.js", "changes.js", "ticks.js", "timeline.js", "viewer.js")

Spell = Callable[[str], str]


def write_report(
    plan: Plan, path: str | os.PathLike[str], forecast: Forecast, spell: Spell = str, dataset: str = ""
) -> None:
    """Writes the page, and beside it `<name>.files.parquet`, with a row for every file.

    `spell` rewrites each warning and reason on the page, such as to show its options as flags.
    `dataset` names the plan if it is one of several.
    """
    storage.refuse_inside(storage.absolute(path), plan.catalog.data, "report")
    templates, order = load_templates(spell), spread_samples(plan)
    survey, planned = Survey.of(plan, order), file_statuses(plan)
    statuses = with_decoding(planned, survey.border_shares(), survey.errors)
    keepers, scores = find_keepers(survey, statuses), clip_scores(survey)
    concerns = find_concerns(survey, statuses, keepers)

    notable = [each.rows[plan.clips.row] if each.clips is None else each.clips for each in concerns]
    notable += extremes(scores.values())
    sample_ids = choose_samples(order, notable, survey.places[plan.clips.row] >= 0)
    groups, num_groups = choose_groups(keepers)
    moments = middle_seconds(plan, statuses, groups)
    table = describe_table(plan)
    table_markup = Markup(templates.from_string("{{ table|tojson }}").render(table=table))
    listing = Listing(templates, len(table_markup.encode()))
    card_bytes = listing.expected_card_bytes(len(statuses), len(moments))
    previews, thumbnails = draw_previews(plan, sample_ids, moments, card_bytes)

    errors = {int(plan.clips.row[key]): drawn["error"] for key, drawn in previews.items() if "error" in drawn}
    statuses = with_decoding(planned, survey.border_shares(), survey.errors | errors)
    items = Items(
        survey, statuses, keepers, scores, [*concerns, find_failures(statuses)], find_causes(statuses)
    )
    _write(
        path,
        statuses,
        templates.get_template("page.html"),
        _LIST_SCRIPTS + _EDIT_SCRIPTS,
        **_summarize(plan, forecast, statuses),
        survey=survey,
        dataset=dataset,
        concerns=items.concerns,
        causes=items.causes,
        score_names=list(scores),
        table=table_markup,
        has_earlier_rows=table["rows"] is not None,
        num_groups=num_groups,
        lines=listing.files(items, sample_ids),
        groups=listing.copies(items, groups, thumbnails),
        left_out=listing.clips_left_out(items),
        cards=listing.cards(items, sample_ids, previews),
    )


def write_empty_report(error: NoSamplesError, path: str | os.PathLike[str], spell: Spell = str) -> None:
    """The same for data that gives no sample. The caller must know that `path` lies outside that data."""
    templates, statuses = load_templates(spell), skipped_statuses(error.skipped)
    causes = find_causes(statuses)
    lines = Listing(templates).files_without_plan(statuses, causes)
    template = templates.get_template("empty.html")
    _write(path, statuses, template, _LIST_SCRIPTS, data=error.summary, causes=causes, lines=lines)


def _summarize(plan: Plan, forecast: Forecast, statuses: pa.Table) -> dict[str, Any]:
    num_failed = len(statuses) - statuses["decode_error"].null_count
    return {
        "data": storage.abridged(plan.catalog.data),
        "plan": plan,
        "forecast": forecast,
        "num_visits": int(plan.repeats[~plan.held_out].sum()) - forecast.num_dropped,
        "num_planned": np.count_nonzero(np.bincount(plan.clips.row)),
        "num_used": statuses["reason"].null_count - num_failed,
        "num_failed": num_failed,
        "num_with_sound": pc.sum(pc.and_(statuses["has_audio"], statuses["reason"].is_null())).as_py(),
        "buckets": describe_buckets(plan, forecast),
        "losses": describe_losses(plan, statuses),
    }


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
