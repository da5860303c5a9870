"""Running a plan's stages, and listing the samples that came through them in a manifest."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from reelfeed.cache.keys import KEY_BYTES, KEY_TYPE, Keys, keys_to_arrow
from reelfeed.cache.manifest import ALWAYS_ON_GRID, Contents
from reelfeed.encoding.fields import Texts
from reelfeed.encoding.long_captions import warn_of_long_captions
from reelfeed.encoding.stage import SampleField, Session, Stage, run_stage
from reelfeed.errors import NoSamplesError
from reelfeed.planning import Plan, PlanSettings
from reelfeed.planning.clock import Ints
from reelfeed.planning.settings import CLEANING
from reelfeed.tables import in_pieces, spill

_SLOT_ORDER = ("media", "sample", "caption")  # A manifest's fingerprint depends on it.
_OTHER_FAILED = "Another of its sample's media could not be encoded. Mend that one."


def encode_plan(session: Session, plan: Plan, fields: Iterable[type[SampleField]]) -> Contents:
    """Stores these fields of the plan's samples, and returns what its manifest says."""
    return encode_fields(session, plan, [field(session, plan) for field in fields])[0]


def encode_fields(
    session: Session, plan: Plan, fields: Iterable[SampleField]
) -> tuple[Contents, NDArray[np.bool_]]:
    """Stores these fields. Returns what the manifest says, and which samples it lists."""
    if session.spec:
        warn_of_long_captions(session.model, plan, session.ranks)
    stages = sorted(map(run_stage, fields), key=lambda stage: _SLOT_ORDER.index(stage.field.per))
    offsets: dict[str, Ints | None] = {stage.field.per: stage.field.offsets() for stage in stages}
    is_kept = _drop_failed(session, plan, stages, offsets)
    by_slot = {stage.field.slot: stage for stage in stages}
    _count(session, by_slot["latents"], by_slot.get("texts"))

    kept = np.flatnonzero(is_kept)
    slots: dict[str, tuple[Keys, Ints | None]] = {}
    for name, stage in by_slot.items():
        if (starts := offsets[stage.field.per]) is None:
            slots[name] = stage.keys[kept], starts
        else:
            counts = np.diff(starts)
            keys = stage.keys[: starts[-1]][np.repeat(is_kept, counts)]
            slots[name] = keys, np.append(0, np.cumsum(counts[kept]))
    used_buckets, bucket_ids = np.unique(plan.bucket_ids[kept], return_inverse=True)
    columns: dict[str, NDArray[Any]] = {
        "bucket_ids": bucket_ids.astype(np.int32),
        "repeats": plan.repeats[kept],
        "held_out": plan.held_out[kept],
    }
    columns |= {name: column[kept] for stage in stages for name, column in stage.field.columns().items()}
    if plan.settings.short == "pad":
        columns["valid_frames"] = plan.clips.valid_frames[kept].astype(np.int32)
    on_grid = sorted({name for stage in stages for name in stage.field.on_grid} - ALWAYS_ON_GRID)
    contents = Contents(
        spec=session.spec,
        buckets=plan.buckets[used_buckets],
        columns=columns,
        slots=slots,
        empty_text=by_slot["texts"].keys[-1:] if "texts" in by_slot else None,
        descriptions=_with_columns(plan.descriptions(kept), plan, kept),
        provenance={
            **session.origin(),
            "plan": _as_recorded(plan.settings),
            **dict(zip(("where", "exclude"), plan.scanned_with(), strict=True)),
            "failed": session.report.failed,
        },
        extras={"on_grid": on_grid} if on_grid else {},
    )
    return contents, is_kept


def _as_recorded(settings: PlanSettings) -> dict[str, Any]:
    """A plan that cleans nothing has the manifest that it had before there were options for that."""
    unused = () if settings.measures else ("clean", *CLEANING)
    return {name: value for name, value in dataclasses.asdict(settings).items() if name not in unused}


def _with_columns(described: pa.Table, plan: Plan, sample_ids: Ints) -> pa.Table:
    columns = spill(map(plan.read_columns, in_pieces(sample_ids) if plan.column_types else ()))
    return pa.table([*described.columns, *columns.columns], [*described.column_names, *columns.column_names])


def no_samples(session: Session) -> Contents:
    """Of a part that is empty, or whose files all failed."""
    return Contents(
        spec=session.spec,
        buckets=np.empty((0, 3), np.int64),
        columns={"bucket_ids": np.empty(0, np.int32)},
        slots={"latents": (np.empty((0, KEY_BYTES), np.uint8), None)},
        empty_text=None,
        descriptions=pa.table({"path": pa.array([], pa.string())}),
        provenance={"failed": session.report.failed},
    )


def _drop_failed(
    session: Session, plan: Plan, stages: Sequence[Stage], offsets: dict[str, Ints | None]
) -> NDArray[np.bool_]:
    """Which samples have all their entries. The report names the failed files, and the others' targets."""
    is_kept, reasons = np.ones(len(plan), bool), dict[str, str]()
    for stage in stages:
        places, starts = _failed_places(stage), offsets[stage.field.per]
        samples = places if starts is None else starts.searchsorted(places, side="right") - 1
        is_kept[samples] = False
        paths = stage.field.table.files(places if stage.field.per == "media" else samples, "path")[0]
        for path, key in zip(paths.to_pylist(), stage.keys[places], strict=True):
            reasons.setdefault(path, stage.failures[key.tobytes()])
    reasons = (
        dict.fromkeys(plan.files(np.flatnonzero(~is_kept), "path")[0].to_pylist(), _OTHER_FAILED) | reasons
    )
    session.report.failed = [{"path": path, "reason": reason} for path, reason in reasons.items()]
    if not is_kept.any():
        raise NoSamplesError("No sample could be encoded", pa.Table.from_pylist(session.report.failed))
    return is_kept


def _failed_places(stage: Stage) -> NDArray[np.intp]:
    return np.flatnonzero(pc.is_in(keys_to_arrow(stage.keys), pa.array(stage.failures.keys(), KEY_TYPE)))


def _count(session: Session, latents: Stage, texts: Stage | None) -> None:
    report = session.report
    if texts:
        assert isinstance(texts.field, Texts)
        report.texts_encoded = int((texts.missing < len(texts.keys) - 1).sum())  # The empty caption is last.
        report.texts_reused = texts.field.num_distinct - report.texts_encoded
    report.latents_encoded = len(latents.missing) - len(latents.failures)
    report.latents_reused = len(latents.keys) - len(_failed_places(latents)) - report.latents_encoded
    report.stage_seconds = latents.field.seconds
    if report.latents_encoded and latents.seconds:
        report.clips_per_second = report.latents_encoded / latents.seconds
