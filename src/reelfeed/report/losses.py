"""How a plan's samples fall into buckets, and how much of the data that cuts off."""

import itertools
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from reelfeed.planning import Plan
from reelfeed.report.statuses import crops
from reelfeed.scheduling import Forecast

MAX_BUCKETS = 60
_LOSS_EDGES = (0.02, 0.05, 0.1, 0.2, 0.5)


def describe_buckets(plan: Plan, forecast: Forecast) -> list[dict[str, Any]]:
    """The largest buckets, longest clips first."""
    counts = np.bincount(plan.bucket_ids)
    largest = np.argsort(-counts, kind="stable")[:MAX_BUCKETS]
    return [
        dict(zip(("frames", "height", "width"), plan.buckets[bucket].tolist(), strict=True))
        | {"count": int(counts[bucket]), "loss_share": float(forecast.buckets.loss_weight[bucket])}
        for bucket in largest[np.argsort(-plan.buckets[largest, 0], kind="stable")]
    ]


def describe_losses(plan: Plan, statuses: pa.Table) -> dict[str, Any]:
    crop_shares = crops(plan)[0]
    seconds, used = (statuses[name].fill_null(0).to_numpy() for name in ("seconds", "used_seconds"))
    is_cut = statuses["reason"].is_null().to_numpy() & (seconds > 0)
    return {
        "crop_share": float(crop_shares.mean()),
        "crop_counts": _histogram(crop_shares),
        "seconds": float(seconds[is_cut].sum()),
        "used_seconds": float(used[is_cut].sum()),
        "skipped_seconds": float(seconds[~is_cut].sum()),
        "trim_counts": _histogram(1 - used[is_cut] / seconds[is_cut]),
        "num_with_room": _count_with_room(plan),
    }


def _count_with_room(plan: Plan) -> int:
    """The clips beside which `clips='chunks'` would cut another."""
    clips, settings = plan.clips, plan.settings
    if settings.clips not in ("head", "middle") or settings.is_drawn_per_visit:
        return 0
    steps = np.asarray(clips.step_ticks)
    frames, ticks_left = np.asarray(clips.frames), np.subtract(clips.end_ticks, clips.start_ticks)
    frames_after = ticks_left // np.maximum(1, steps) - frames
    spare = frames_after if settings.clips == "head" else 2 * frames_after - 1
    return int(((steps > 0) & (spare >= frames)).sum())


def _histogram(shares: NDArray[np.float64]) -> dict[str, int]:
    labels = [
        f"{100 * low:.0f}\u2013{100 * high:.0f}" for low, high in itertools.pairwise((0, *_LOSS_EDGES, 1))
    ]
    counts = np.bincount(np.searchsorted(_LOSS_EDGES, shares, side="right"), minlength=len(labels))
    return dict(zip(labels, counts.tolist(), strict=True))
