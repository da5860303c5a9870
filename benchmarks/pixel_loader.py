"""Clips per second through the whole loader, on one thread and on two.

    python benchmarks/pixel_loader.py CORPUS

CORPUS comes from benchmarks/decode_corpus.py. A clip is 16 frames at stride 4 from a random start, with a
random crop resized to 256x256. Every contender reads the same visits, in batches of 8.
"""

import argparse
import functools
from pathlib import Path

from harness import interleave, print_machine, print_table

import reelfeed as rf

CLIPS = {"256p": 96, "720p": 24}
CONTENDERS = {
    "1 thread": {"num_threads": 1},
    "2 threads": {"num_threads": 2},
    "2 threads in 2 processes": {"num_threads": 2, "decode_processes": 2},
}
LEAST_RATIO, AIM_RATIO = 1.7, 1.95


def read_all(data, options):
    for _ in rf.Loader(data, batch_size=8, crop_scale=(0.3, 1.0), flip=0.5, **options):
        pass


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    flags = parser.parse_args()
    rows = []
    for name, num_clips in CLIPS.items():
        plan = rf.plan(
            rf.scan(flags.corpus / name), height=256, width=256, frames=16, frame_step=4, clips="random"
        )
        data = rf.mix([plan], samples_per_epoch=num_clips)
        list(rf.Loader(plan))  # Imports are not part of the figure; starting threads and processes is.
        seconds = interleave(
            {title: functools.partial(read_all, data, options) for title, options in CONTENDERS.items()},
            flags.rounds,
        )
        ratio = seconds["1 thread"] / seconds["2 threads"]
        verdict = "aim met" if ratio >= AIM_RATIO else "met" if ratio >= LEAST_RATIO else "MISSED"
        rates = [f"{num_clips / value:.1f}" for value in seconds.values()]
        rows.append([name, *rates, f"{ratio:.2f}x", f"{LEAST_RATIO}x, aim {AIM_RATIO}x: {verdict}"])
    print_machine("av", "torch")
    print_table(["Source", *CONTENDERS, "2 threads over 1", "Target"], rows)


if __name__ == "__main__":
    main()
