"""Choosing some of a plan's samples and decoding them, to show them and to look for black borders."""

import dataclasses
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from reelfeed.errors import MediaError
from reelfeed.planning import Plan
from reelfeed.progress import progress_bar
from reelfeed.report.pictures import draw_sample
from reelfeed.scheduling import uniform
from reelfeed.workers import SupervisedPool, map_ahead, usable_cores

MAX_PREVIEWS = 400

Ints = NDArray[np.int64]


def choose_samples(plan: Plan) -> Ints:
    """From every bucket in turn, and one sample of every file before a second of any."""
    if plan.catalog.encoded:  # Its rows hold latents, and no pictures.
        return np.empty(0, np.int64)
    order = in_turns(plan.bucket_ids)
    return order[np.argsort(ranks_within(plan.clips.row[order]), kind="stable")][:MAX_PREVIEWS]


def draw_previews(plan: Plan, sample_ids: Ints) -> list[dict[str, Any]]:
    """For each sample, its description and `draw_sample`'s result, or else an `error`."""
    if not len(sample_ids):
        return []
    locations = plan.files(sample_ids, "location")["location"].to_pylist()
    clips = np.stack(plan.clips.take(sample_ids)[1:], axis=1).tolist()
    shapes = plan.buckets[plan.bucket_ids[sample_ids]].tolist()
    draws = [0.5] * (plan.settings.num_clips or 1)
    shared = dataclasses.astuple(plan.clock), dataclasses.asdict(plan.settings)
    scanning = plan.catalog.settings

    def draw(place: int) -> Any:
        try:
            return pool.call(
                draw_sample, locations[place], shapes[place][1:], [*clips[place], draws], *shared
            )
        except MediaError as error:
            return {"error": error.reason}

    previews = plan.describe(sample_ids)
    with (
        SupervisedPool(scanning.scan_workers or usable_cores(), scanning.time_limit_seconds) as pool,
        progress_bar("Drawing", len(sample_ids)) as advance,
    ):
        for place, drawn in enumerate(map_ahead(draw, range(len(sample_ids)), pool.capacity, MAX_PREVIEWS)):
            sample_id = int(sample_ids[place])
            own = {"sample_id": sample_id, "row": int(plan.clips.row[sample_id]), "shape": shapes[place]}
            previews[place] |= drawn | own
            advance(1)
    return previews


def with_findings(statuses: pa.Table, previews: list[dict[str, Any]]) -> pa.Table:
    """Adds what only decoding shows. `border_share` is null for a file that was not looked at."""
    shares = np.full(len(statuses), np.nan)
    errors = {preview["row"]: preview["error"] for preview in previews if "error" in preview}
    for preview in previews:
        shares[preview["row"]] = np.fmax(shares[preview["row"]], preview.get("border_share", np.nan))
    places = np.full(len(statuses), -1)
    places[list(errors)] = np.arange(len(errors))
    return statuses.append_column("border_share", pa.array(shares, mask=np.isnan(shares))).append_column(
        "decode_error", pa.array(errors.values(), pa.string()).take(pa.array(places, mask=places < 0))
    )


def in_turns(groups: NDArray[np.integer]) -> Ints:
    """All positions, in an order that takes one of each group in turn, so that a rare group comes early.

    Within a group the order is random, and the same on every run.
    """
    shuffled = np.argsort(uniform(np.arange(len(groups)), "report"))
    return shuffled[np.argsort(ranks_within(groups[shuffled]), kind="stable")]


def ranks_within(groups: NDArray[np.integer]) -> Ints:
    """For each position, how many earlier ones are of its group."""
    order = np.argsort(groups, kind="stable")
    ranks = np.empty(len(groups), np.int64)
    ranks[order] = np.arange(len(groups)) - np.searchsorted(groups[order], groups[order])
    return ranks
