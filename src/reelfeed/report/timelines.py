"""Each measured video's shots and clips, as shapes on a line from 0 to 1000."""

from typing import Any

import numpy as np

from reelfeed.report.statuses import Floats
from reelfeed.report.survey import Survey

LENGTH = 1000


def draw_timeline(survey: Survey, row: int) -> dict[str, Any] | None:
    """Its `seconds`, its `num_shots`, and an SVG path for each kind of stretch. None for any other file."""
    plan, place = survey.plan, survey.places[row]
    if place < 0:
        return None
    file = plan.catalog.chunks.take([row], "duration_num", "duration_den").to_pylist()[0]
    if not file["duration_num"]:
        return None
    seconds, shots = file["duration_num"] / file["duration_den"], survey.shots
    own = slice(shots.firsts[place], shots.firsts[place] + shots.counts[place])
    edges = np.stack([shots.starts[own], shots.ends[own]], axis=1) / seconds
    ids = survey.samples_of(row)
    times = plan.whereabouts(ids)
    clips = np.stack([times[name].to_numpy() for name in ("start_seconds", "end_seconds")], axis=1) / seconds
    crosses = survey.crosses_cut[ids]
    return {
        "seconds": seconds,
        "num_shots": len(edges),
        "paths": {
            "shot": _path(edges[::2], 0),
            "shot other": _path(edges[1::2], 0),
            "clip": _path(clips[~crosses], 1),
            "clip crossing": _path(clips[crosses], 1),
        },
    }


def _path(stretches: Floats, lane: int) -> str:
    """Of starts and ends (n, 2) from 0 to 1. Those that start within one unit are drawn once."""
    stretches = stretches.clip(0, 1) * LENGTH
    stretches = stretches[np.unique(stretches[:, 0].astype(int), return_index=True)[1]]
    return "".join(
        f"M{start:.1f} {lane}H{max(end, start + 4):.1f}v1H{start:.1f}z" for start, end in stretches.tolist()
    )
