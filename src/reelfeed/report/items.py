"""What the page says of each clip and file that it shows."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from reelfeed.catalog.filtering import COLUMN
from reelfeed.datasets.filters import SCORES
from reelfeed.report.choosing import Ints
from reelfeed.report.edits import as_typed, is_unticked, target_of
from reelfeed.report.findings import Finding
from reelfeed.report.statuses import crops
from reelfeed.report.survey import Survey
from reelfeed.report.timelines import draw_timeline

Item = dict[str, Any]

MAX_CLIPS_LEFT_OUT = 1000
_MOST_SCORE_CHARACTERS = 60
_MOST_EDITED_CHARACTERS = 20_000
_SORTABLE = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean)
_TEXT = (pa.types.is_string, pa.types.is_large_string)


def clip_scores(survey: Survey) -> dict[str, pa.ChunkedArray]:
    """All that clips can be sorted by, with a row for each. A user's column goes before a measured one."""
    plan = survey.plan
    measured = {name: survey.clip_values(name) for name in SCORES if len(survey.sample_ids)}
    scores = {name: pa.chunked_array([pa.array(each, from_pandas=True)]) for name, each in measured.items()}
    return scores | {
        name: plan.column(COLUMN + name)
        for name, kind in plan.column_types.items()
        if any(test(kind) for test in (*_SORTABLE, *_TEXT))
    }


def describe_statuses(statuses: pa.Table, rows: Ints, findings: Sequence[Finding]) -> Iterator[Item]:
    """Each row of the table, with the `state` that the page shows, and the `tags` that it is filtered by."""
    for row, file in zip(rows.tolist(), statuses.take(rows).to_pylist(), strict=True):
        state = "failed" if file["decode_error"] else file["status"]
        tags = [state, *(finding.tag for finding in findings if finding.rows[row])]
        yield file | {"row": row, "state": state, "tags": tags}


@dataclasses.dataclass(frozen=True)
class Items:
    survey: Survey
    statuses: pa.Table
    keepers: Ints
    scores: dict[str, pa.ChunkedArray]
    concerns: Sequence[Finding]
    causes: Sequence[Finding]

    def files(self, rows: Ints) -> Iterator[Item]:
        plan, catalog = self.survey.plan, self.survey.plan.catalog.chunks
        columns = [COLUMN + name for name in self.scores if COLUMN + name in catalog.names]
        records = catalog.take(rows, "start_seconds", "end_seconds", "reason", *columns).to_pylist()
        described = describe_statuses(self.statuses, rows, [*self.concerns, *self.causes])
        for file, record in zip(described, records, strict=True):
            own = {name.removeprefix(COLUMN): record[name] for name in columns}
            is_out = is_unticked(plan, record["reason"])
            times = () if is_out else (record["start_seconds"], record["end_seconds"])
            # A source for editing is no sample, and an edits table cannot name it.
            can_tick = is_out or len(self.survey.samples_of(file["row"]))
            keeper = self.keepers[file["row"]]
            yield (
                file
                | self._captions_of_clips(file["row"])
                | {
                    "copy_of": None
                    if keeper == file["row"] or file["reason"]
                    else self.statuses["path"][keeper].as_py(),
                    "concerns": [each for each in self.concerns if each.rows[file["row"]]],
                    "scores": _shown(self.survey.file_scores(file["row"]) | own),
                    "timeline": draw_timeline(self.survey, file["row"]),
                    "target": target_of(file["path"], *times) if can_tick else None,
                }
            )

    def clips(self, sample_ids: Ints) -> Iterator[Item]:
        plan, crop_shares = self.survey.plan, crops(self.survey.plan)[0]
        files = describe_statuses(self.statuses, plan.clips.row[sample_ids], [])
        has_captions = plan.files(sample_ids, "has_caption")[0].to_pylist()
        described = zip(sample_ids.tolist(), plan.describe(sample_ids), files, has_captions, strict=True)
        for sample_id, clip, file, has_caption in described:
            concerns = [
                each
                for each in self.concerns
                if (each.rows[file["row"]] if each.clips is None else each.clips[sample_id])
            ]
            typed = as_typed(plan, clip["captions"][0]) if has_caption else ""
            yield clip | {
                "sample_id": sample_id,
                "row": file["row"],
                "tags": [file["state"], *(each.tag for each in concerns)],
                "concerns": concerns,
                "held_out": plan.held_out[sample_id],
                "shape": plan.buckets[plan.bucket_ids[sample_id]].tolist(),
                "crop_share": crop_shares[sample_id],
                "scores": _shown({name: values[sample_id].as_py() for name, values in self.scores.items()}),
                "target": target_of(clip["path"], clip["start_seconds"], clip["end_seconds"]),
                "typed": typed if len(typed) <= _MOST_EDITED_CHARACTERS else None,
            }

    def clips_left_out(self) -> Iterator[Item]:
        """Those that the user unticked come first, as they can be ticked again."""
        plan = self.survey.plan
        reasons = plan.skipped_clips["reason"].combine_chunks().dictionary_encode()
        are_unticked = np.array([is_unticked(plan, each) for each in reasons.dictionary.to_pylist()], bool)
        is_own = are_unticked[reasons.indices.to_numpy()]
        for place in np.argsort(~is_own, kind="stable")[:MAX_CLIPS_LEFT_OUT]:
            clip = plan.skipped_clips.slice(place, 1).to_pylist()[0]
            target = target_of(clip["path"], clip["start_seconds"], clip["end_seconds"])
            yield clip | {"target": target if is_own[place] else None}

    def _captions_of_clips(self, row: int) -> Item:
        """In place of the file's own, where an edits table describes its clips."""
        plan, ids = self.survey.plan, self.survey.samples_of(row)
        if not (len(ids) and plan.clip_columns.is_own("captions")):
            return {}
        clips = plan.files(ids, "captions", "has_caption")
        captions = pc.unique(pc.list_flatten(clips["captions"])).to_pylist()
        return {"captions": captions, "has_caption": pc.any(clips["has_caption"]).as_py()}


def _shown(scores: dict[str, Any]) -> dict[str, Any]:
    """As JSON can hold them, and short."""
    return {
        name: value[:_MOST_SCORE_CHARACTERS] if isinstance(value, str) else value
        for name, value in scores.items()
        if isinstance(value, str) or (value is not None and math.isfinite(value))
    }
