"""The markup of the page's lists, within its limit of size."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jinja2
import numpy as np
import pyarrow as pa
from markupsafe import Markup

from reelfeed.report.choosing import Ints, choose_files, extremes
from reelfeed.report.copies import Group
from reelfeed.report.findings import Finding
from reelfeed.report.items import Item, Items, describe_statuses
from reelfeed.report.previews import Drawn

# The lists and the edits table share this. With the rest, the page stays under 20 MB whatever it shows.
CONTENT_BYTES = 19_000_000
_FILES_SHARE, _COPIES_SHARE, _LEFT_OUT_SHARE = 0.37, 0.12, 0.03
_LINE_BYTES, _THUMBNAIL_BYTES = 900, 9_000  # They take about so much.


class Listing:
    """Each list takes the first of its items that fit in its share. The cards get what the others leave."""

    def __init__(self, templates: jinja2.Environment, taken_bytes: int = 0) -> None:
        self._macros: Any = templates.get_template("items.html").module
        self._total_bytes = self._free_bytes = CONTENT_BYTES - taken_bytes

    def expected_card_bytes(self, num_files: int, num_thumbnails: int) -> int:
        lines = min(num_files * _LINE_BYTES, _FILES_SHARE * self._total_bytes)
        copies = min(num_thumbnails * _THUMBNAIL_BYTES, _COPIES_SHARE * self._total_bytes)
        return int((1 - _LEFT_OUT_SHARE) * self._total_bytes - lines - copies)

    def files(self, items: Items, sample_ids: Ints) -> list[Markup]:
        """Those of the samples that are shown are among them."""
        at_ends = [np.flatnonzero(each) for each in extremes(items.scores.values())]
        first = items.survey.plan.clips.row[np.concatenate([*at_ends, sample_ids])]
        rows = choose_files(
            np.append(first, items.survey.rows),
            [each.rows for each in (*items.concerns, *items.causes)],
            items.statuses["reason"].is_valid().to_numpy(),
        )
        return self._lines(items.files(rows))

    def files_without_plan(self, statuses: pa.Table, causes: Sequence[Finding]) -> list[Markup]:
        rows = choose_files(np.empty(0, int), [each.rows for each in causes], np.ones(len(statuses), bool))
        blank: Item = {"concerns": [], "scores": {}, "timeline": None, "target": None}
        return self._lines(file | blank for file in describe_statuses(statuses, rows, causes))

    def copies(self, items: Items, groups: Sequence[Group], thumbnails: dict[int, Drawn]) -> list[Markup]:
        def describe(group: Group) -> Item:
            files = [file | thumbnails.get(file["row"], {}) for file in items.files(group.rows)]
            return {"size": group.size, "files": files}

        return self._fill(self._macros.copies, map(describe, groups), _COPIES_SHARE)

    def clips_left_out(self, items: Items) -> list[Markup]:
        return self._fill(self._macros.clip_line, items.clips_left_out(), _LEFT_OUT_SHARE)

    def cards(self, items: Items, sample_ids: Ints, previews: dict[int, Drawn]) -> list[Markup]:
        drawn = np.array([each for each in sample_ids.tolist() if "picture" in previews.get(each, {})], int)
        clips = (clip | previews[clip["sample_id"]] for clip in items.clips(drawn))
        return self._fill(self._macros.card, clips, 1, lambda clip: (clip["is_still"], clip["sample_id"]))

    def _lines(self, files: Iterable[Item]) -> list[Markup]:
        def order(file: Item) -> tuple[bool, bool, int]:
            return file["state"] == "ok", not file["concerns"], file["row"]

        return self._fill(self._macros.file_line, files, _FILES_SHARE, order)

    def _fill(
        self,
        render: Callable[[Item], Markup],
        items: Iterable[Item],
        share: float,
        order: Callable[[Item], Any] = lambda _: 0,
    ) -> list[Markup]:
        least_free_bytes, kept = max(0, self._free_bytes - share * self._total_bytes), []
        for item in items:
            markup = render(item)
            if (free_bytes := self._free_bytes - len(markup.encode())) < least_free_bytes:
                break
            self._free_bytes = free_bytes
            kept.append((order(item), markup))
        return [markup for _, markup in sorted(kept, key=lambda pair: pair[0])]
