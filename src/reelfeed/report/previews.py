"""Having the chosen samples and files drawn, in supervised processes."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from reelfeed.errors import MediaError
from reelfeed.planning import Plan
from reelfeed.planning.visits import FrameChoice
from reelfeed.progress import progress_bar
from reelfeed.report.choosing import Ints
from reelfeed.report.pictures import draw_file, draw_sample
from reelfeed.workers import SupervisedPool, map_ahead, usable_cores

Drawn = dict[str, Any]
"""What a function of `pictures` gave, or else an `error`."""

_CARD_BYTES = 11_000  # A sample's small picture and its text take about so much.
_LEAST_WHOLE_BYTES, _MOST_WHOLE_BYTES = 8_000, 250_000
_CALLS_AHEAD = 64


def draw_previews(
    plan: Plan, sample_ids: Ints, file_seconds: dict[int, float], max_bytes: int
) -> tuple[dict[int, Drawn], dict[int, Drawn]]:
    """The pictures of these samples, which share `max_bytes`, and of these rows at these times."""
    if plan.catalog.encoded:  # Its rows hold latents, and no pictures.
        return {}, {}
    share_bytes = (max_bytes // max(1, len(sample_ids)) - _CARD_BYTES) * 3 // 4  # before base64
    whole_bytes = int(np.clip(share_bytes, _LEAST_WHOLE_BYTES, _MOST_WHOLE_BYTES))
    background, draws = plan.settings.background, [0.5] * (plan.settings.num_clips or 1)
    shared = dataclasses.astuple(plan.clock), FrameChoice.of(plan.settings), background, whole_bytes
    ids = np.sort(sample_ids)
    samples = zip(
        plan.files(ids, "location")[0].to_pylist(),
        plan.buckets[plan.bucket_ids[ids], 1:].tolist(),
        plan.boxes(ids).tolist(),
        [[*clip, draws] for clip in np.stack(plan.clips.take(ids)[1:], axis=1).tolist()],
        strict=True,
    )
    locations = plan.catalog.chunks.take(np.array(list(file_seconds), np.int64), "location")[0].to_pylist()
    files = zip(locations, file_seconds.values(), strict=True)
    drawn = _draw(
        plan,
        [(draw_sample, [*sample, *shared]) for sample in samples]
        + [(draw_file, [*file, background]) for file in files],
    )
    return (
        dict(zip(ids.tolist(), drawn[: len(ids)], strict=True)),
        dict(zip(file_seconds, drawn[len(ids) :], strict=True)),
    )


def _draw(plan: Plan, calls: Sequence[tuple[Callable[..., Drawn], list[Any]]]) -> list[Drawn]:
    def draw(call: tuple[Callable[..., Drawn], list[Any]]) -> Any:
        try:
            return pool.call(call[0], *call[1])
        except MediaError as error:
            return {"error": error.reason}

    scanning, results = plan.catalog.settings, []
    with (
        SupervisedPool(scanning.scan_workers or usable_cores(), scanning.time_limit_seconds) as pool,
        progress_bar("Drawing", len(calls)) as advance,
    ):
        for drawn in map_ahead(draw, calls, pool.capacity, _CALLS_AHEAD):
            results.append(drawn)
            advance(1)
    return results
