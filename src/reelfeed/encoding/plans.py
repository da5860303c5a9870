"""Encoding a plan, stage by stage, and listing it in a manifest."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from reelfeed.cache.keys import KEY_TYPE, Keys, keys_to_arrow
from reelfeed.cache.manifest import Contents
from reelfeed.encoding.latents import Failures, encode_latents
from reelfeed.encoding.masks import encode_masks
from reelfeed.encoding.session import Session
from reelfeed.encoding.texts import encode_texts
from reelfeed.errors import NoSamplesError
from reelfeed.planning import Plan


def encode_stages(session: Session, plan: Plan) -> Contents:
    captions = plan.files(np.arange(len(plan)), "captions")[0]
    text_keys, empty_text = encode_texts(session, pc.list_flatten(captions))
    stages = {"latents": encode_latents(session, plan)}
    if pc.any(pc.is_valid(plan.files(np.arange(len(plan)), "mask_location")[0])).as_py():
        stages["masks"] = encode_masks(session, plan)

    is_kept = drop_failed(session, plan, stages.values())
    kept = np.flatnonzero(is_kept)
    num_captions = pc.list_value_length(captions).to_numpy()
    used_buckets, bucket_ids = np.unique(plan.bucket_ids[kept], return_inverse=True)
    columns = {
        "bucket_ids": bucket_ids.astype(np.int32),
        "repeats": plan.repeats[kept],
        "held_out": plan.held_out[kept],
    }
    if plan.settings.short == "pad":
        columns["valid_frames"] = plan.clips.valid_frames[kept].astype(np.int32)
    return Contents(
        spec=session.model.spec,
        buckets=plan.buckets[used_buckets],
        columns=columns,
        slots={
            **{slot: (keys[kept], None) for slot, (keys, _) in stages.items()},
            "texts": (
                text_keys[np.repeat(is_kept, num_captions)],
                np.append(0, np.cumsum(num_captions[kept])),
            ),
        },
        empty_text=empty_text,
        descriptions=plan.descriptions(kept),
        provenance=provenance(session, plan),
    )


def drop_failed(session: Session, plan: Plan, stages: Iterable[tuple[Keys, Failures]]) -> NDArray[np.bool_]:
    """Which samples have all their entries. The files of the others go into the report."""
    reasons = pa.nulls(len(plan), pa.string())
    for keys, failures in stages:
        places = pc.index_in(keys_to_arrow(keys), pa.array(map(bytes.fromhex, failures), KEY_TYPE))
        reasons = pc.coalesce(reasons, pa.array(failures.values(), pa.string()).take(places))
    is_kept: NDArray[np.bool_] = reasons.is_null().to_numpy(zero_copy_only=False)
    failed = plan.files(np.flatnonzero(~is_kept), "path").append_column("reason", reasons.drop_null())
    failed = failed.group_by("path", use_threads=False).aggregate([("reason", "first")])
    failed = failed.rename_columns(["path", "reason"])
    if not is_kept.any():
        raise NoSamplesError("No file could be encoded", failed)
    session.report.failed = failed.to_pylist()
    session.report.latents_reused = max(0, int(is_kept.sum()) - session.report.latents_encoded)
    return is_kept


def provenance(session: Session, plan: Plan) -> dict[str, Any]:
    return {
        "model": session.model.name,
        "latent_identity": session.model.latent_identity(),
        "text_identity": session.model.text_identity(),
        "plan": dataclasses.asdict(plan.settings),
        "failed": session.report.failed,
    }
