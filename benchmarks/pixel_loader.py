"""Photos and clips through the whole loader.

    python benchmarks/pixel_loader.py CORPUS --peers PEERS --workloads photos
    python benchmarks/pixel_loader.py CORPUS --workloads clips

CORPUS comes from benchmarks/decode_corpus.py, and PEERS from benchmarks/install_peers.sh.

photos: the CPU time of all threads and processes for a JPEG of ImageNet's size, cropped at random to 224x224,
in batches of 64, beside other pipelines with as many workers.

clips: clips per second on one thread, on two, and in two processes. A clip is 16 frames at stride 4 from a
random start, with a random crop resized to 256x256. Every contender reads the same visits, in batches of 8.
"""

import argparse
import compileall
import functools
import itertools
import multiprocessing
import random
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pixel_contenders
import psutil
from decode import expose_peers, psnr
from decode_corpus import SMALL_PHOTO
from harness import Figures, Target, interleave, print_findings, print_machine

import reelfeed as rf

OURS, BARE = "reelfeed", "Decoding alone"
PIPELINES = {
    OURS: ("reelfeed", "threads"),
    "reelfeed, in processes": ("reelfeed", "processes"),
    BARE: ("bare", ""),
    "DataLoader with Pillow, bicubic": ("pillow", "bicubic"),
    "DataLoader with Pillow, bilinear": ("pillow", "bilinear"),
    "DataLoader with OpenCV, area": ("opencv", "area"),
    "DataLoader with OpenCV, bilinear": ("opencv", "bilinear"),
    "SPDL, bicubic": ("spdl", "bicubic"),
    "SPDL, bilinear": ("spdl", "bilinear"),
}
NUM_WORKERS, NUM_COMPARED = 2, 32
CLIPS = {"256p": 96, "720p": 24}
LOADERS = {
    "1 thread": {"num_threads": 1},
    "2 threads": {"num_threads": 2},
    "2 processes": {"num_threads": 2, "decode_processes": 2},
}

epochs = {}  # In each library's process: its pipelines.


def cpu_seconds():
    """Of this process and its children, running or ended."""
    own = psutil.Process()
    running = sum(sum(child.cpu_times()[:4]) for child in own.children(recursive=True))
    return time.process_time() + sum(own.cpu_times()[2:4]) + running


def run_epoch(title, paths):
    """CPU seconds. The first call also builds the pipeline."""
    if title not in epochs:
        library, kind = PIPELINES[title]
        epochs[title] = getattr(pixel_contenders, f"{library}_pipeline")(
            paths, SMALL_PHOTO[:2], NUM_WORKERS, kind
        )
    start = cpu_seconds()
    shapes = [tuple(batch.shape) for batch in epochs[title]()]
    assert shapes == [(64, 3, 224, 224)] * (len(paths) // 64), shapes
    return cpu_seconds() - start


def lowest_decibels(title, paths):
    """The worst of some crops, against Pillow's bicubic."""
    library, kind = PIPELINES[title]
    if title == BARE:
        return None
    random.seed(0)
    jobs = [(path, pixel_contenders.draw_box(*SMALL_PHOTO[:2])) for path in paths[:NUM_COMPARED]]
    read = getattr(pixel_contenders, f"{library}_picture")
    return float(min(psnr(read(*job, kind), pixel_contenders.reference_picture(*job)) for job in jobs))


def measure_photos(corpus, num_photos, rounds):
    paths = np.resize(sorted(map(str, (corpus / "small").glob("*.jpg"))), num_photos // 64 * 64).tolist()
    spawn = multiprocessing.get_context("spawn")
    pools = {library: ProcessPoolExecutor(1, spawn) for library, _ in PIPELINES.values()}
    spent = []

    def ask(function, title):
        return pools[PIPELINES[title][0]].submit(function, title, paths).result()

    runs = {title: lambda title=title: spent.append(ask(run_epoch, title)) for title in PIPELINES}
    interleave(runs, 1)
    seconds = interleave(runs, rounds, clock=lambda: sum(spent))
    decibels = {title: ask(lowest_decibels, title) for title in PIPELINES}
    for pool in pools.values():
        pool.shutdown()

    ratios = {title: value / seconds[OURS] for title, value in seconds.items()}
    yield Figures(
        f"{len(paths)} photos in each epoch, with {NUM_WORKERS} workers",
        [
            {
                "pipeline": title,
                "CPU_ms_for_each_photo": 1000 * seconds[title] / len(paths),
                "over_reelfeed": ratios[title],
                "lowest_dB": decibels[title],
            }
            for title in PIPELINES
        ],
    )
    for title, (library, _) in PIPELINES.items():
        if least := {"pillow": 1.8, "opencv": 1, "spdl": 1}.get(library):
            yield Target(f"{title}, over reelfeed", ratios[title], f"{least}", ratios[title] >= least)
    yield Target("reelfeed's lowest dB", decibels[OURS], "40", decibels[OURS] > 40)
    floor = 1 / ratios[BARE]
    yield Target("reelfeed over decoding alone", floor, "", floor <= 1.2, "1.2")


def read_clips(data, options):
    for _ in rf.Loader(data, batch_size=8, crop_scale=(0.3, 1.0), flip=0.5, **options):
        pass


def measure_clips(corpus, rounds):
    rows = []
    for name, num_clips in CLIPS.items():
        plan = rf.plan(rf.scan(corpus / name), height=256, width=256, frames=16, frame_step=4, clips="random")
        data = rf.mix([plan], samples_per_epoch=num_clips)
        list(rf.Loader(plan))  # Imports are not part of the figure; starting threads and processes is.
        runs = {title: functools.partial(read_clips, data, options) for title, options in LOADERS.items()}
        seconds = interleave(runs, rounds)
        rows.append(
            {"source": f"{num_clips} clips at {name}"} | {t: num_clips / s for t, s in seconds.items()}
        )
        threads, processes = (seconds[a] / seconds[b] for a, b in itertools.pairwise(LOADERS))
        yield Target(f"{name}: two threads over one", threads, "1.7", threads >= 1.7, "1.95")
        yield Target(f"{name}: two processes over two threads", processes, "0.95", processes >= 0.95)
    yield Figures("Clips per second, including start-up", rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--peers", type=Path, help="needed for photos")
    parser.add_argument("--workloads", nargs="+", choices=["photos", "clips"], default=["clips"])
    parser.add_argument("--photos", type=int, default=1536, help="in each epoch")
    parser.add_argument("--rounds", type=int, default=3)
    flags = parser.parse_args()
    if "photos" in flags.workloads and not flags.peers:
        parser.error("The workload `photos` needs --peers.")
    # pip does this when it installs. Without it, each worker process may compile the source again.
    compileall.compile_dir(Path(rf.__file__).parent, quiet=2)
    print_machine("av", "pillow", "simplejpeg", "torch")
    if "clips" in flags.workloads:
        print_findings(measure_clips(flags.corpus, flags.rounds))
    if "photos" in flags.workloads:
        with tempfile.TemporaryDirectory() as links:
            expose_peers(flags.peers.resolve(), Path(links))
            print_findings(measure_photos(flags.corpus, flags.photos, flags.rounds))


if __name__ == "__main__":
    main()
