"""Decoding one sample, on a thread or in a worker process. Arguments and results suit JSON."""

import dataclasses
import functools
import json
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from reelfeed import media
from reelfeed.errors import MediaError
from reelfeed.media.base import Colour
from reelfeed.media.claims import held_to_claim
from reelfeed.media.scanned import require_unchanged
from reelfeed.planning.clock import Clock
from reelfeed.planning.visits import FrameChoice, Visit, choose_frames

if TYPE_CHECKING:
    from reelfeed.planning import PlanSettings


def decode_sample(
    location: str, task: dict[str, Any], outputs: Sequence[NDArray[np.uint8]]
) -> dict[str, Any]:
    """Fills pixels (K, T, 3, H, W) and, if the sample has a mask, its pixels (K, 1, 3, h, w)."""
    choice, clock, background = _parse_settings(task["settings"])
    cpu_start, start = time.thread_time(), time.perf_counter()
    with media.open_media(location, background=background) as opened, held_to_claim(opened, task["stamp"]):
        require_unchanged(location, task["stamp"], task["content_hash"])
        open_seconds = time.perf_counter() - start
        indices, valid = choose_frames(Visit(*task["visit"]), choice, clock, opened.timeline)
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


def settings_text(settings: "PlanSettings") -> str:
    """What decoding needs of a plan's settings, whose own class would double a worker's time to start."""
    return json.dumps(
        [FrameChoice.of(settings), dataclasses.astuple(Clock.of(settings)), settings.background]
    )


@functools.lru_cache(maxsize=64)
def _parse_settings(text: str) -> tuple[FrameChoice, Clock, Colour]:
    choice, clock, background = json.loads(text)
    return FrameChoice(*choice), Clock(*clock), tuple(background)
