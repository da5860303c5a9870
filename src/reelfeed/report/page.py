"""Filling in the page, within its limit of size."""

import os
import posixpath
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jinja2
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from markupsafe import Markup

from reelfeed import storage
from reelfeed.planning import Plan
from reelfeed.report.findings import Finding, describe_buckets, describe_losses, find_causes, find_concerns
from reelfeed.report.previews import choose_samples, draw_previews, in_turns, with_findings
from reelfeed.report.statuses import file_statuses
from reelfeed.report.templates import load_templates, style_and_script
from reelfeed.scheduling import Forecast
from reelfeed.tables import parquet_bytes

MAX_LISTED_FILES = 10_000
# Together with the rest of the page, these stay under 20 MB whatever the pictures and texts are.
PREVIEW_BYTES = 11_000_000
LISTING_BYTES = 7_000_000


def write_report(
    plan: Plan, path: str | os.PathLike[str], forecast: Forecast, spell: Callable[[str], str] = str
) -> None:
    """Writes the page, and beside it `<name>.files.parquet`, with a row for every file.

    `spell` rewrites each warning and reason on the page, such as to show its options as flags.
    """
    location = storage.absolute(path)
    table_location = re.sub(r"(?i)\.html?$", "", location) + ".files.parquet"
    storage.refuse_inside(location, plan.catalog.data, "report")

    previews = draw_previews(plan, choose_samples(plan))
    statuses = with_findings(file_statuses(plan), previews)
    table_name = posixpath.basename(table_location.replace(os.sep, "/"))
    page = _render(load_templates(spell), plan, forecast, statuses, previews, table_name)
    storage.write_bytes(location, [page.encode()])
    storage.write_bytes(table_location, [parquet_bytes(statuses)])


def _render(
    templates: jinja2.Environment,
    plan: Plan,
    forecast: Forecast,
    statuses: pa.Table,
    previews: list[dict[str, Any]],
    table_name: str,
) -> str:
    concerns, causes = find_concerns(plan, statuses), find_causes(statuses)
    findings = [*concerns, *causes]
    parts: Any = templates.get_template("parts.html").module

    shown = _describe_files(statuses, [preview["row"] for preview in previews], findings, concerns)
    cards = _within(
        PREVIEW_BYTES,
        lambda pair: parts.card(*pair),
        [(preview, file) for preview, file in zip(previews, shown, strict=True) if "picture" in preview],
    )
    cards.sort(key=lambda card: card[0][0]["sample_id"])
    listed = _describe_files(statuses, _choose_files(statuses, findings), findings, concerns)
    lines = _within(LISTING_BYTES, parts.file_line, listed)
    lines.sort(key=lambda line: (line[0]["reason"] is None, not line[0]["concerns"], line[0]["row"]))

    return templates.get_template("page.html").render(
        plan=plan,
        forecast=forecast,
        samples_per_step=(int(plan.repeats[~plan.held_out].sum()) - forecast.num_dropped)
        / forecast.steps_per_epoch,
        num_files=len(statuses),
        num_used=statuses["reason"].null_count,
        num_with_sound=pc.sum(pc.and_(statuses["has_audio"], statuses["reason"].is_null())).as_py(),
        num_looked_at=len(statuses) - statuses["border_share"].null_count,
        concerns=concerns,
        causes=causes,
        buckets=describe_buckets(plan, forecast),
        losses=describe_losses(plan, statuses),
        strips=[markup for (preview, _), markup in cards if not preview["is_still"]],
        stills=[markup for (preview, _), markup in cards if preview["is_still"]],
        lines=[markup for _, markup in lines],
        table_name=table_name,
        **style_and_script(["page.css"], "page.js"),
    )


def _choose_files(statuses: pa.Table, findings: Sequence[Finding]) -> list[int]:
    """Files of every finding in turn with the unremarkable ones, so that a rare one is always listed."""
    groups = statuses["reason"].is_valid().to_numpy().astype(np.int64)
    for number, finding in enumerate(sorted(findings, key=lambda finding: -finding.count), 2):
        groups[finding.rows] = number
    return list(in_turns(groups)[:MAX_LISTED_FILES].tolist())


def _describe_files(
    statuses: pa.Table, rows: list[int], findings: Sequence[Finding], concerns: Sequence[Finding]
) -> list[dict[str, Any]]:
    return [
        file
        | {
            "row": row,
            "tags": [file["status"], *(finding.tag for finding in findings if finding.rows[row])],
            "concerns": [finding for finding in concerns if finding.rows[row]],
        }
        for row, file in zip(rows, statuses.take(np.array(rows, np.int64)).to_pylist(), strict=True)
    ]


def _within(
    max_bytes: int, render: Callable[[Any], Markup], items: Iterable[Any]
) -> list[tuple[Any, Markup]]:
    """The first items, each with its markup, as far as they fit."""
    kept = []
    for item in items:
        markup = render(item)
        max_bytes -= len(markup.encode())
        if max_bytes < 0:
            break
        kept.append((item, markup))
    return kept
