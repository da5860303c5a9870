"""Decoding samples, on a thread or in a worker process. Arguments and results suit JSON."""

import dataclasses
import functools
import json
import time
from collections.abc import Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import numpy as np

from reelfeed import media
from reelfeed.errors import MediaError
from reelfeed.media.base import Colour, Pixels, Samples
from reelfeed.media.claims import held_to_claim
from reelfeed.media.scanned import read_unchanged, require_unchanged
from reelfeed.planning.clock import Clock
from reelfeed.planning.sound import NO_SOUND, SoundRule, read_sound
from reelfeed.planning.visits import FrameChoice, Visit, choose_frames, choose_starts

if TYPE_CHECKING:
    from reelfeed.planning import PlanSettings


def decode_samples(
    location: str, tasks: list[dict[str, Any]], outputs: Sequence[Pixels], data: bytes | None = None
) -> dict[str, Any]:
    """Fills pixels (N, K, T, 3, H, W) and masks (N, K, 0 or 1, 3, h, w). `location` is the first task's.

    K counts each view of each clip. With sound, a third output has the bytes of float32 (N, clips, 2, S).
    `data` holds the files that were fetched already, one after another, each of its task's `fetched_bytes`.
    """
    cpu_start, start = time.thread_time(), time.perf_counter()
    samples: dict[int, dict[str, Any]] = {}
    files: dict[int, media.Media] = {}
    bytes_read = end = 0
    try:
        # All are opened first: Python runs twice as fast while no decoder evicts it from the CPU's cache.
        for row, task in enumerate(tasks):
            begin, end = end, end + task["fetched_bytes"]
            try:
                files[row] = _open_unchanged(task, data[begin:end] if data and end > begin else None)
            except MediaError as error:
                samples[row] = {"failure": [error.path, error.reason]}
        open_seconds = time.perf_counter() - start
        for row in list(files):
            with files.pop(row) as opened:  # Until it is dropped, it holds pictures at their full size.
                try:
                    with held_to_claim(opened, tasks[row]["stamp"]):
                        samples[row] = _decode_sample(opened, tasks[row], *(each[row] for each in outputs))
                except MediaError as error:
                    samples[row] = {"failure": [error.path, error.reason]}
                bytes_read += opened.bytes_read
    finally:
        for opened in files.values():
            opened.close()
    return {
        "samples": [samples[row] for row in range(len(tasks))],
        "bytes_read": bytes_read,
        "cpu_seconds": time.thread_time() - cpu_start,
        "stage_seconds": {"open": open_seconds, "decode": time.perf_counter() - start - open_seconds},
    }


def _open_unchanged(task: dict[str, Any], data: bytes | None) -> media.Media:
    """Opens the sample's file, if it still holds what was scanned."""
    location, background = task["location"], _parse_settings(task["settings"])[2]
    data = read_unchanged(
        location, task["stamp"], task["content_hash"], task["checksum"], task["is_image"], data
    )
    with ExitStack() as on_failure:
        opened = on_failure.enter_context(media.open_media(location, background=background, data=data))
        if data is None:
            require_unchanged(location, task["stamp"], task["content_hash"])
        on_failure.pop_all()
    return opened


def _decode_sample(
    opened: media.Media, task: dict[str, Any], pixels: Pixels, masks: Pixels, audio: Pixels | None = None
) -> dict[str, Any]:
    result, indices = {}, [[0] * pixels.shape[1]] * len(pixels)
    if not task["is_image"]:
        choice, clock, *_ = _parse_settings(task["settings"])
        chosen, valid = choose_frames(Visit(*task["visit"]), choice, clock, opened.timeline)
        result = {"indices": chosen.tolist(), "valid": valid.tolist()}
        indices = chosen.repeat(len(pixels) // len(chosen), axis=0).tolist()
    request = functools.partial(media.FrameRequest, repeats_chroma=task.get("repeats_chroma", False))
    opened.read(list(map(request, indices, pixels, task["boxes"], task["flips"])))
    if audio is not None and task["is_audible"]:
        result["has_audio"] = _decode_sounds(opened, task, audio.view(np.float32))
    if task["mask_location"]:
        _decode_mask(task, opened.info, masks)
    elif masks.size:
        masks[:] = 255
    return result


def _decode_sounds(opened: media.Media, task: dict[str, Any], audio: Samples) -> list[bool]:
    (choice, clock, _, rule), visit = _parse_settings(task["settings"]), Visit(*task["visit"])
    audio[..., task["num_samples"] :] = 0  # A clip's sound must not depend on the others of its batch.
    return [
        read_sound(opened, rule, clock, (start, visit.step_ticks, visit.valid_frames, visit.end_ticks), out)
        for start, out in zip(
            choose_starts(visit, choice, clock, opened.timeline),
            audio[..., : task["num_samples"]],
            strict=True,
        )
    ]


def _decode_mask(task: dict[str, Any], picture: media.MediaInfo, masks: Pixels) -> None:
    try:
        require_unchanged(task["mask_location"], None, task["mask_hash"])
        with media.open_media(task["mask_location"], background=(0, 0, 0)) as mask:
            scale = np.tile([mask.info.width / picture.width, mask.info.height / picture.height], 2)
            boxes = [box and tuple(box * scale) for box in task["boxes"]]
            mask.read(list(map(media.FrameRequest, [[0]] * len(masks), masks, boxes, task["flips"])))
    except MediaError as error:
        raise MediaError(task["location"], f"Its mask {error.path} is unusable. {error.reason}") from error


def settings_text(settings: "PlanSettings", sound: SoundRule = NO_SOUND) -> str:
    """What decoding needs of a plan's settings, whose own class would double a worker's time to start."""
    return json.dumps(
        [FrameChoice.of(settings), dataclasses.astuple(Clock.of(settings)), settings.background, sound]
    )


@functools.lru_cache(maxsize=64)
def _parse_settings(text: str) -> tuple[FrameChoice, Clock, Colour, SoundRule]:
    choice, clock, background, sound = json.loads(text)
    return FrameChoice(*choice), Clock(*clock), tuple(background), SoundRule(*sound)
