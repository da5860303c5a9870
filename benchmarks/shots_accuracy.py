"""How well `rf.find_shots` and PySceneDetect's adaptive detector find labelled transitions.

    benchmarks/install_peers.sh PEERS
    PYTHONPATH=PEERS python benchmarks/shots_accuracy.py FOOTAGE LABELS.json

`shots_labels.py` labels real footage, and `shots_splice.py` makes footage whose labels are exact.
"""

import argparse
import functools
import json
from collections import Counter
from pathlib import Path

import numpy as np
import scenedetect
from harness import print_table

import reelfeed as rf

TOLERANCE_SECONDS = 0.09  # two frames
CLIP_FRAMES, CLIP_FPS = 33, 16

Spans = list[tuple[float, float]]


def adaptive_shots(path: Path, **options: float) -> Spans:
    scenes = scenedetect.detect(str(path), scenedetect.AdaptiveDetector(**options), start_in_scene=True)
    return [(start.seconds, end.seconds) for start, end in scenes]


DETECTORS = {
    "reelfeed": rf.find_shots,
    "Adaptive, defaults": adaptive_shots,
    "Adaptive, its authors' best": functools.partial(
        adaptive_shots, adaptive_threshold=3.5, window_width=3, min_scene_len=0.6
    ),
}


def touches(span: tuple[float, float], others: Spans) -> bool:
    return any(
        span[0] - TOLERANCE_SECONDS <= other[1] and other[0] <= span[1] + TOLERANCE_SECONDS
        for other in others
    )


def gaps_of(shots: Spans, seconds: float) -> Spans:
    """What lies between shots, and whatever is missing at the ends."""
    gaps = list(zip([0, *(end for _, end in shots)], [*(start for start, _ in shots), seconds], strict=True))
    return [
        gap for place, gap in enumerate(gaps) if 0 < place < len(shots) or gap[1] - gap[0] > TOLERANCE_SECONDS
    ]


def count(shots: Spans, labels: dict) -> Counter:
    counts, transitions, gaps = Counter(), labels["transitions"], gaps_of(shots, labels["seconds"])
    for span, kind in zip(transitions, labels.get("kinds", ["transition"] * len(transitions)), strict=True):
        counts[kind] += 1
        counts[kind, "found"] += touches(span, gaps)
    false = [gap for gap in gaps if not touches(gap, transitions + labels["unsure"])]
    for *span, kind in labels.get("traps", []):
        counts[kind] += 1
        counts[kind, "found"] += touches(span, false)
    counts["false"] = len(false)
    counts["seconds"], counts["kept"] = labels["seconds"], sum(end - start for start, end in shots)
    middles = np.array([(start + end) / 2 - 0.001 for start, end in transitions])
    length = CLIP_FRAMES / CLIP_FPS
    for start, end in shots:  # Clips follow each other from the shot's first frame, with no margin.
        for first in start + length * np.arange((end - start) // length):
            counts["clips"] += 1
            counts["crossing"] += bool(np.any((first < middles) & (middles < first + length - 1 / CLIP_FPS)))
    return counts


def describe(counts: Counter) -> dict[str, str]:
    def share(part: float, whole: float) -> str:
        return f"{part} of {whole} ({part / max(whole, 1):.1%})"

    kinds = {"transition": "Transitions found", "cut": "Cuts found", "dissolve": "Dissolves found"}
    kinds |= {
        "fade": "Fades found",
        "wipe": "Wipes found",
        "flash": "Flashes cut at",
        "pan": "Fast pans cut at",
    }
    return {
        title: share(counts[kind, "found"], counts[kind]) for kind, title in kinds.items() if counts[kind]
    } | {
        "False cuts": str(counts["false"]),
        "Time kept": f"{counts['kept'] / counts['seconds']:.1%} of {counts['seconds']:.0f} s",
        "Clips that cross a cut": share(counts["crossing"], counts["clips"]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("footage", type=Path)
    parser.add_argument("labels", type=Path)
    arguments = parser.parse_args()
    labels = {
        name: each
        for name, each in json.loads(arguments.labels.read_text()).items()
        if isinstance(each, dict)
    }
    columns = []
    for detect in DETECTORS.values():
        counts = Counter()
        for name, each in labels.items():
            counts.update(count(detect(arguments.footage / name), each))
        columns.append(describe(counts))
    print_table(["", *DETECTORS], [[title, *(column[title] for column in columns)] for title in columns[0]])


if __name__ == "__main__":
    main()
