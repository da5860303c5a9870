"""The feature stage: what the planner's ViT makes of every distinct clip, with no need of torchvision."""

import contextlib
from typing import Any

import numpy as np
import torch
from torch import Tensor

from reelfeed import media
from reelfeed.cache.keys import Keys, make_keys
from reelfeed.devices import release_memory
from reelfeed.editing.planner_model import Planner
from reelfeed.encoding.decoding import DecodeGroups, decode_ahead
from reelfeed.encoding.latents import Failures
from reelfeed.encoding.session import Session
from reelfeed.encoding.settings import EncodeSettings
from reelfeed.planning import Plan
from reelfeed.planning.building import assemble
from reelfeed.progress import progress_bar
from reelfeed.tables import byte_rows
from reelfeed.workers import usable_cores

_MIN_PIXELS = 56 * 56
_MOST_DEFAULT_WORKERS = 8
_NOT_FINITE = "Its ViT features are not finite. Check the planner's weights and --cache-dtype."


def encode_features(session: Session, plan: Plan, planner: Planner) -> tuple[Keys, Failures]:
    """Stores `features`, (t, h / 2, w / 2, D), for each of the plan's clips."""
    plan = _thinned(plan, session.settings)
    shared = {
        "entry": "features",
        "encoder": planner.identity(),
        "resolution": session.settings.vit_resolution,
        "dtype": session.settings.cache_dtype,
        "decode_version": media.DECODE_VERSION,
        "background": plan.settings.background,
        "clock": [plan.clock.counts_frames, plan.clock.ticks_per_unit],
    }
    numbers = np.column_stack([plan.buckets[plan.bucket_ids], plan.clips.start_ticks, plan.clips.step_ticks])
    contents = byte_rows(plan.catalog.table["content_hash"])[plan.clips.row]
    keys = make_keys(
        shared, map(bytes, np.hstack([contents, numbers.astype("<i8", order="C").view(np.uint8)]))
    )

    failures: Failures = {}
    if len(missing := session.missing(keys)):
        passes = DecodeGroups.of(plan, missing)
        if len(groups := passes.share(plan, session.ranks.rank, session.ranks.world_size)):
            dtype = torch.float32 if session.device.type == "cpu" else torch.bfloat16
            vit = planner.load_vit(session.device, dtype)
            num_workers = session.settings.decode_workers or min(usable_cores(), _MOST_DEFAULT_WORKERS)
            with (
                session.writer(dtype) as writer,
                progress_bar("Encoding features", int(np.diff(passes.bounds)[groups].sum())) as advance,
                contextlib.closing(decode_ahead(plan, passes, groups, num_workers, False)) as decoded,
            ):
                for clip, pixels, reason in decoded:
                    entry = None
                    if pixels is not None:
                        entry = session.to_stored(
                            {"features": _run(vit, pixels, session.settings.vit_resolution)}
                        )
                    if entry:
                        writer.add(keys[clip].tobytes(), entry)
                    else:
                        failures[keys[clip].tobytes().hex()] = reason or _NOT_FINITE
                    advance(1)
            del vit
            release_memory(session.device)
    return keys, {key: reason for part in session.gather(failures) for key, reason in part.items()}


def _thinned(plan: Plan, settings: EncodeSettings) -> Plan:
    """The same crops, with an even number of frames that run from each clip's first to its last."""
    clips = plan.clips
    files = plan.files(np.arange(len(plan)), "rate_num", "rate_den")
    seconds = clips.frames * clips.step_ticks / plan.clock.ticks_per_second(files)
    pairs = np.clip(seconds * settings.vit_fps // 2, 1, settings.vit_frames // 2).astype(np.int64)
    frames = np.where(clips.frames > 1, 2 * np.minimum(pairs, clips.frames // 2), 1)
    steps = (clips.frames - 1) * clips.step_ticks // np.maximum(1, frames - 1)
    clips = clips._replace(frames=frames, valid_frames=frames, step_ticks=steps)
    sizes = plan.buckets[plan.bucket_ids, 1:]
    return assemble(plan.catalog, plan.model, plan.settings, clips, sizes, plan.reasons)


@torch.no_grad()
def _run(vit: Any, pixels: Tensor, resolution: int) -> Tensor:
    """Prepares uint8 (T, 3, H, W) as Qwen2.5-VL's own processor does."""
    from transformers.image_utils import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

    side, merge, depth = vit.config.patch_size, vit.config.spatial_merge_size, vit.config.temporal_patch_size
    size = smart_resize(*pixels.shape[2:], side * merge, _MIN_PIXELS, resolution**2)
    resized = torch.nn.functional.interpolate(pixels, size, mode="bicubic", antialias=True).to(vit.device)
    mean, std = (
        torch.tensor(each, device=vit.device).view(3, 1, 1) for each in (OPENAI_CLIP_MEAN, OPENAI_CLIP_STD)
    )
    frames = ((resized / 255 - mean) / std).expand(max(depth, len(pixels)), -1, -1, -1)

    t, h, w = len(frames) // depth, size[0] // (side * merge), size[1] // (side * merge)
    patches = frames.reshape(t, depth, 3, h, merge, side, w, merge, side).permute(0, 3, 6, 4, 7, 2, 1, 5, 8)
    grid = torch.tensor([[t, h * merge, w * merge]], device=vit.device)
    features: Tensor = vit(patches.flatten(0, 4).flatten(1).to(vit.dtype), grid_thw=grid).pooler_output
    return features.view(t, h, w, -1)
