"""What becomes of each file under a plan, as one table."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from reelfeed.catalog.filtering import audio_flags
from reelfeed.editing.plan import EditingPlan
from reelfeed.planning import Plan
from reelfeed.tables import places_in

STATUSES_VERSION = 1

_SCHEMA = pa.schema(
    dict.fromkeys(("path", "status", "reason"), pa.string())
    | {
        "captions": pa.list_(pa.large_string()),
        "has_caption": pa.bool_(),
        "label": pa.int64(),
        "kind": pa.string(),
    }
    | {"width": pa.int32(), "height": pa.int32(), "has_audio": pa.bool_(), "muted": pa.bool_()}
    | {"seconds": pa.float64(), "used_seconds": pa.float64(), "num_samples": pa.int64()}
    | {"repeats": pa.int32(), "held_out": pa.bool_(), "crop_share": pa.float64(), "scale": pa.float64()}
    | {"duplicate_of": pa.string(), "border_share": pa.float64(), "decode_error": pa.string()},
    {"reelfeed_report_version": str(STATUSES_VERSION)},
)

Floats = NDArray[np.float64]


def file_statuses(plan: Plan) -> pa.Table:
    """A row for each row of the catalog. docs/report.md describes the columns."""
    catalog, reasons = plan.catalog.table, plan.reasons
    is_used = reasons.is_null().to_numpy()
    duplicates = _first_copies(catalog, is_used)
    if isinstance(plan, EditingPlan):
        # Editing samples may well share a file, and their sources are cropped and trimmed too.
        is_other_file = pc.not_equal(catalog["location"].take(duplicates), catalog["location"])
        plan, duplicates = plan.media, pc.if_else(is_other_file, duplicates, None)
    rows = plan.clips.row

    def of_used(values: NDArray[np.generic]) -> pa.Array:
        return pa.array(values, mask=~is_used)

    def largest(by_sample: Floats) -> Floats:
        by_file = np.zeros(len(catalog))
        np.maximum.at(by_file, rows, by_sample)
        return by_file

    crop_shares, scales = crops(plan)
    is_muted = plan.sounds(np.arange(len(plan))).is_muted if plan.settings.audio_rate else np.zeros(len(plan))
    duration = _numbers(catalog, "duration_num") / np.maximum(1, _numbers(catalog, "duration_den"))
    is_video = pc.equal(catalog["kind"], "video").fill_null(False).to_numpy()
    offered = np.minimum(duration, _numbers(catalog, "end_seconds", np.inf)) - _numbers(
        catalog, "start_seconds"
    )
    offered = np.maximum(0, offered)
    table = pa.table(
        {
            "path": catalog["path"],
            "status": pa.array(["skipped", "ok"]).take(is_used.astype(np.int8)),
            "reason": reasons,
            **{
                name: catalog[name]
                for name in ("captions", "has_caption", "label", "kind", "width", "height")
            },
            "has_audio": audio_flags(catalog),
            "muted": of_used(largest(is_muted.astype(np.float64)) > 0),
            "seconds": pa.array(offered, mask=~is_video),
            "used_seconds": pa.array(np.minimum(offered, _seconds_in_clips(plan)), mask=~is_video),
            "num_samples": np.bincount(rows, minlength=len(catalog)),
            "repeats": of_used(largest(plan.repeats.astype(np.float64)).astype(np.int32)),
            "held_out": of_used(largest(plan.held_out.astype(np.float64)) > 0),
            "crop_share": of_used(largest(crop_shares)),
            "scale": of_used(largest(scales)),
            "duplicate_of": catalog["path"].take(duplicates),
        }
    )
    return table.replace_schema_metadata(_SCHEMA.metadata)


def with_decoding(statuses: pa.Table, border_shares: Floats, errors: Mapping[int, str]) -> pa.Table:
    """Adds what only decoding shows. `errors` go by row."""
    reasons = pa.array(errors.values(), pa.string()).take(places_in(list(errors), len(statuses)))
    statuses = statuses.append_column("border_share", pa.array(border_shares, from_pandas=True))
    return statuses.append_column("decode_error", reasons)


def skipped_statuses(skipped: pa.Table) -> pa.Table:
    """The same table where there is no plan, so that only each file's `path` and `reason` are known."""
    known = {name: skipped[name] for name in ("path", "reason")}
    known |= {"status": pa.repeat("skipped", len(skipped)), "num_samples": pa.repeat(0, len(skipped))}
    return pa.table([known.get(each.name, pa.nulls(len(skipped), each.type)) for each in _SCHEMA], _SCHEMA)


def crops(plan: Plan) -> tuple[Floats, Floats]:
    """For each sample: the share of its picture that is cut off, and the factor by which it is resized."""
    sources = plan.boxes(np.arange(len(plan)))[:, [3, 2]]
    ratios = plan.buckets[plan.bucket_ids, 1:] / sources  # (N, 2)
    return 1 - ratios.min(axis=1) / ratios.max(axis=1), ratios.max(axis=1)


def _seconds_in_clips(plan: Plan) -> Floats:
    """For each file, the time that lies in at least one clip."""
    times = plan.descriptions(np.arange(len(plan)))
    starts, ends = _numbers(times, "start_seconds"), _numbers(times, "end_seconds")
    # Through a file's starts and ends in order of time, count the clips that are running.
    moments, rows = np.concatenate([starts, ends]), np.tile(plan.clips.row, 2)
    order = np.lexsort((moments, rows))
    running = np.cumsum(np.repeat([1, -1], len(plan))[order])
    covered = np.diff(moments[order]) * (running[:-1] > 0)
    return np.asarray(np.bincount(rows[order][:-1], covered, len(plan.catalog)), np.float64)


def _first_copies(catalog: pa.Table, is_used: NDArray[np.bool_]) -> pa.Array:
    """For each row, the earlier one with the same content and the same start and end; else null."""
    rows = np.flatnonzero(is_used)
    contents = catalog["content_hash"].take(rows).combine_chunks().dictionary_encode().indices.to_numpy()
    keys = np.stack(
        [_numbers(catalog, "end_seconds")[rows], _numbers(catalog, "start_seconds")[rows], contents]
    )
    order = np.lexsort(keys)
    is_first = np.r_[True, (np.diff(keys[:, order]) != 0).any(axis=0)]
    firsts = np.full(len(catalog), -1)
    firsts[rows[order]] = np.where(is_first, -1, rows[order][is_first][np.cumsum(is_first) - 1])
    return pa.array(firsts, mask=firsts < 0)


def _numbers(table: pa.Table, column: str, default: float = 0) -> Floats:
    return np.asarray(table[column].cast(pa.float64(), safe=False).fill_null(default).to_numpy())
