"""Decoding one sample, on a thread or in a worker process. Arguments and results suit JSON."""

import functools
import json
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from reelfeed import media
from reelfeed.catalog.probing import require_unchanged
from reelfeed.errors import MediaError
from reelfeed.planning import PlanSettings
from reelfeed.planning.clock import Clock
from reelfeed.planning.visits import Visit, choose_frames


def decode_sample(
    location: str, task: dict[str, Any], outputs: Sequence[NDArray[np.uint8]]
) -> dict[str, Any]:
    """Fills pixels (K, T, 3, H, W) and, if the sample has a mask, its pixels (K, 1, 3, h, w)."""
    settings, clock = _parse_settings(task["settings"])
    cpu_start, start = time.thread_time(), time.perf_counter()
    red, green, blue = settings.background
    with media.open_media(location, background=(red, green, blue)) as opened:
        require_unchanged(location, task["stamp"], task["content_hash"])
        open_seconds = time.perf_counter() - start
        indices, valid = choose_frames(Visit(*task["visit"]), settings, clock, opened.timeline)
        boxes = [box and tuple(box) for box in task["boxes"]]
        opened.read(list(map(media.FrameRequest, indices, outputs[0], boxes, task["flips"])))
        info, bytes_read = opened.info, opened.bytes_read

    if task["mask_location"]:
        try:
            require_unchanged(task["mask_location"], None, task["mask_hash"])
            with media.open_media(task["mask_location"], background=(0, 0, 0)) as mask:
                scale = np.tile([mask.info.width / info.width, mask.info.height / info.height], 2)
                boxes = [box and tuple(box * scale) for box in boxes]
                mask.read(list(map(media.FrameRequest, 0 * indices[:, :1], outputs[1], boxes, task["flips"])))
        except MediaError as error:
            raise MediaError(location, f"Its mask {error.path} is unusable. {error.reason}") from error
    return {
        "indices": indices.tolist(),
        "valid": valid.tolist(),
        "bytes_read": bytes_read,
        "cpu_seconds": time.thread_time() - cpu_start,
        "stage_seconds": {"open": open_seconds, "decode": time.perf_counter() - start - open_seconds},
    }


@functools.lru_cache(maxsize=64)
def _parse_settings(text: str) -> tuple[PlanSettings, Clock]:
    settings = PlanSettings(**json.loads(text))
    return settings, Clock.of(settings)
