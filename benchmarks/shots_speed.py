"""The CPU time of the whole measuring pass, against PySceneDetect's adaptive detector finding shots alone.

    benchmarks/install_peers.sh PEERS
    PYTHONPATH=PEERS python benchmarks/shots_speed.py FOOTAGE [FOOTAGE ...]

Each folder gives a row. Every contender decodes in one thread, which costs the least CPU time.
"""

import argparse
import functools
import os
import time
from collections.abc import Callable
from pathlib import Path

os.environ["OPENCV_FFMPEG_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"

import av
import cv2
import scenedetect
from harness import interleave, print_machine, print_table

from reelfeed.curation.measuring import measure_file
from reelfeed.media import VIDEO_EXTENSIONS


def decode(path: Path) -> None:
    with av.open(str(path)) as container:
        container.streams.video[0].codec_context.thread_count = 1
        for _ in container.decode(video=0):
            pass


def adaptive(path: Path) -> None:
    scenedetect.detect(str(path), scenedetect.AdaptiveDetector())


def on_all(work: Callable[[Path], object], paths: list[Path]) -> None:
    for path in paths:
        work(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("footage", type=Path, nargs="+")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    cv2.setNumThreads(1)
    contenders = {"reelfeed, s": measure_file, "Adaptive, s": adaptive, "Decoding alone, s": decode}
    rows = []
    for folder in arguments.footage:
        paths = [path for path in sorted(folder.iterdir()) if path.suffix.lower() in VIDEO_EXTENSIONS]
        jobs = {name: functools.partial(on_all, work, paths) for name, work in contenders.items()}
        ours, theirs, bare = interleave(jobs, arguments.rounds, time.process_time).values()
        rows.append([folder.name, *(f"{each:.2f}" for each in (ours, theirs, bare)), f"{theirs / ours:.2f}"])
    print_machine("av", "scenedetect")
    print_table(["Footage", *contenders, "Times as fast"], rows)


if __name__ == "__main__":
    main()
