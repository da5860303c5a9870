"""Measuring files in a supervised process. Arguments and results suit JSON, and pyarrow is not imported."""

import base64
import math
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from reelfeed.curation.measuring import Shot, measure_file
from reelfeed.errors import MediaError
from reelfeed.media import Timeline, open_media
from reelfeed.media.scanned import read_unchanged, require_unchanged
from reelfeed.workers.child import report_progress

RESULT_VERSION = 1  # Raise it with any change to what this module adds to a measurement.
MARGIN_SECONDS = 0.08  # beside each transition, rounded to whole frames, and at least one

_READ_WHOLE_BYTES = 48 << 20


def measure_files(name: str, files: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """For each row of a catalog: its measurement or a `reason`, and whether the result `is_lasting`."""
    results = []
    for file in files:
        began = time.perf_counter()
        try:
            result = _measure_unchanged(**file) | {"is_lasting": True}
        except MediaError as error:
            result = {"reason": error.reason, "is_lasting": False}
        results.append(result | {"work_seconds": time.perf_counter() - began})
        report_progress()
    return results


def _measure_unchanged(
    location: str, stamp: str, content_hash: str, checksum: int | None, kind: str
) -> dict[str, Any]:
    """Damage is a result. A file that has gone or changed raises, as that is no fact of its content."""
    data = read_unchanged(
        location, stamp, content_hash, checksum, kind == "image", most_bytes=_READ_WHOLE_BYTES
    )
    try:
        return _measure(location, data, kind == "video")
    except MediaError as error:
        if type(error.__cause__).__module__ == "builtins" and getattr(error.__cause__, "errno", None):
            raise  # The system could not read it.
        return {"reason": error.reason}
    finally:
        if data is None:
            require_unchanged(location, stamp, content_hash)


def _measure(location: str, data: bytes | None, is_video: bool) -> dict[str, Any]:
    found = measure_file(location, data=data, on_progress=report_progress)
    shots = list(map(_as_row, found.shots))
    if is_video:
        with open_media(location, data=data) as media:
            _add_frames(shots, media.timeline)
    fingerprint = base64.b64encode(found.fingerprint).decode()
    return _as_row(found.whole) | {"shots": shots, "box": found.box, "fingerprint": fingerprint}


def _as_row(shot: Shot) -> dict[str, Any]:
    return {name: None if math.isnan(value) else value for name, value in shot._asdict().items()}


def _add_frames(shots: list[dict[str, Any]], timeline: Timeline) -> None:
    """Each shot in frames, and without its margins. A plan cannot work these out where the rate varies.

    A file's own start and end get no margin, so a clip that was cut to length beforehand stays whole.
    """
    edges, last = timeline.edges * float(timeline.tick), timeline.num_frames
    middles = (edges[:-1] + edges[1:]) / 2
    for shot in shots:
        start, end = middles.searchsorted([shot["start_seconds"], shot["end_seconds"]]).tolist()
        inner = middles.searchsorted([edges[start] + MARGIN_SECONDS, edges[end] - MARGIN_SECONDS])
        inner_start = int(np.clip(inner[0], start + 1, end)) if start else 0
        inner_end = max(inner_start, min(int(inner[1]), end - 1) if end < last else last)
        shot |= {"start_frame": start, "end_frame": end}
        for side, frame in (("start", inner_start), ("end", inner_end)):
            shot |= {f"inner_{side}_frame": frame, f"inner_{side}_seconds": float(timeline.time_of(frame))}
