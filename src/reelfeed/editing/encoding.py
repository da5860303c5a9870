"""Encoding samples of several media. Each distinct clip is stored once, however many samples share it."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from reelfeed.cache.keys import Keys
from reelfeed.cache.manifest import Contents
from reelfeed.compat.bernini.copying import copy_features, copy_latents
from reelfeed.editing.layout import FORMAT_VERSION
from reelfeed.editing.plan import EditingPlan
from reelfeed.editing.planner_model import Planner
from reelfeed.editing.scripts import encode_scripts
from reelfeed.editing.vit import encode_features
from reelfeed.encoding.latents import Failures, encode_latents
from reelfeed.encoding.masks import encode_masks
from reelfeed.encoding.plans import drop_failed, provenance
from reelfeed.encoding.session import Session
from reelfeed.encoding.texts import encode_texts
from reelfeed.errors import NoSamplesError

_PARTNER_FAILED = "Another of its sample's media could not be encoded. Mend that one."


def encode_conversations(session: Session, plan: EditingPlan) -> Contents:
    """context/layout.py describes what the manifest holds."""
    is_stored = plan.catalog.layout == "bernini"
    planner = None if session.settings.planner is None else Planner(session.settings.planner, not is_stored)
    captions = plan.files(np.arange(len(plan)), "captions")[0]
    text_keys, empty_text = encode_texts(session, pc.list_flatten(captions))
    stages = {"latents": (copy_latents if is_stored else encode_latents)(session, plan.media)}
    if planner and is_stored:
        stages["features"] = copy_features(session, plan.media)
    elif planner:
        stages["features"] = encode_features(session, plan.media, planner)
    has_masks = pc.any(pc.is_valid(plan.files(np.arange(len(plan)), "mask_location")[0])).as_py()
    masks = encode_masks(session, plan) if has_masks else None

    is_kept = _drop_failed(session, plan, list(stages.values()), masks)
    kept, num_media = np.flatnonzero(is_kept), np.diff(plan.media_offsets)
    num_captions = pc.list_value_length(captions).to_numpy()
    is_medium_kept = np.repeat(is_kept, num_media)
    media_offsets, text_offsets = (np.append(0, np.cumsum(each[kept])) for each in (num_media, num_captions))
    spec = session.model.spec
    used_buckets, bucket_ids = np.unique(plan.bucket_ids[kept], return_inverse=True)
    grids = np.stack(spec.latent_shape(*plan.media.buckets.T)[1:], axis=1) // spec.patch

    slots: dict[str, tuple[Keys, NDArray[np.int64] | None]] = {
        **{name: (keys[is_medium_kept], media_offsets) for name, (keys, _) in stages.items()},
        "texts": (text_keys[np.repeat(is_kept, num_captions)], text_offsets),
    }
    columns: dict[str, NDArray[Any]] = {
        "bucket_ids": bucket_ids.astype(np.int32),
        "repeats": plan.repeats[kept],
        "held_out": plan.held_out[kept],
        "task_ids": plan.task_ids[kept],
        "segment_grids": grids[plan.media.bucket_ids[is_medium_kept]].astype(np.int32),
        "segment_is_target": plan.is_target[is_medium_kept],
        "segment_is_video": plan.is_video[is_medium_kept],
    }
    extras: dict[str, Any] = {"version": FORMAT_VERSION, "tasks": list(plan.tasks)}
    if masks:
        slots["masks"] = (masks[0][kept], None)
    if planner:
        scripts = encode_scripts(session, plan, kept, slots["features"][0], planner)
        slots |= {"scripts": (scripts.keys, text_offsets), "tokenizer": (scripts.tokenizer_key, None)}
        columns["planner_tokens"], extras["tokens_per_second"] = scripts.num_tokens, planner.tokens_per_second
    return Contents(
        spec=spec,
        buckets=plan.buckets[used_buckets],
        columns=columns,
        slots=slots,
        empty_text=empty_text,
        descriptions=plan.descriptions(kept),
        provenance=provenance(session, plan),
        extras={"context": extras},
    )


def _drop_failed(
    session: Session,
    plan: EditingPlan,
    stages: list[tuple[Keys, Failures]],
    masks: tuple[Keys, Failures] | None,
) -> NDArray[np.bool_]:
    """Which samples have all their entries. The report names the failed files, and the others' targets."""
    has_mask = drop_failed(session, plan, [masks] if masks else [])
    failed = session.report.failed
    is_kept: NDArray[np.bool_] = np.logical_and.reduceat(
        drop_failed(session, plan.media, stages), plan.media_offsets[:-1]
    )
    reasons = dict.fromkeys(plan.files(np.flatnonzero(~is_kept), "path")[0].to_pylist(), _PARTNER_FAILED)
    reasons |= {failure["path"]: failure["reason"] for failure in (*failed, *session.report.failed)}
    session.report.failed = [{"path": path, "reason": reason} for path, reason in reasons.items()]
    if not (is_kept & has_mask).any():
        raise NoSamplesError("No sample could be encoded", pa.Table.from_pylist(session.report.failed))
    return is_kept & has_mask
