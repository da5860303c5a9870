"""The CPU time of V-JEPA 2's own `init_data`, beside `reelfeed.compat.vjepa2`'s.

    python benchmarks/vjepa2.py CORPUS --checkout VJEPA2 --peers PEERS [--workloads 256p 720p photos]

CORPUS comes from benchmarks/decode_corpus.py. VJEPA2 is a checkout of facebookresearch/vjepa2, and PEERS are
the folders that hold what it imports: decord, OpenCV, pandas and torchvision.

Both get the same arguments, with V-JEPA 2's own transform and mask collator, and have a process of their own.
A clip is 16 frames at stride 4, cropped at random to 256x256. A photo goes through its validation transform.
The time is that of all threads and workers in an epoch, after a first one that starts the workers.
"""

import argparse
import functools
import importlib
import logging
import multiprocessing
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from harness import Figures, Target, interleave, print_findings, print_machine
from pixel_loader import cpu_seconds

OURS, THEIRS, TUNED = "reelfeed", "V-JEPA 2", "V-JEPA 2, with malloc set as in our workers"
MODULES = {
    OURS: "reelfeed.compat.vjepa2",
    THEIRS: "src.datasets.data_manager",
    TUNED: "src.datasets.data_manager",
}
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1)}
SAMPLES = {"256p": 96, "720p": 48, "photos": 512}
MASKS = [
    {
        "num_blocks": blocks,
        "spatial_scale": (scale, scale),
        "temporal_scale": (1, 1),
        "aspect_ratio": (0.75, 1.5),
    }
    for blocks, scale in ((8, 0.15), (2, 0.7))
]
NUM_WORKERS, LEAST_RATIO = 2, 1.7

loaders = []  # In each contender's process: its loader and its sampler.


def write_data(corpus, workload, folder):
    """Links, so that every sample is a file of its own."""
    sources = sorted(
        (corpus / "small").glob("*.jpg") if workload == "photos" else (corpus / workload).iterdir()
    )
    (files := folder / "train" / "class").mkdir(parents=True)
    for number in range(SAMPLES[workload]):
        source = sources[number % len(sources)]
        (files / f"{number}{source.suffix}").symlink_to(source)
    (folder / "list.csv").write_text("".join(f"{path} 0\n" for path in sorted(files.iterdir())))


def arguments(workload, folder):
    if workload == "photos":
        from torchvision import transforms

        steps = [transforms.Resize(256), transforms.CenterCrop(224), transforms.ToTensor()]
        transform = transforms.Compose([*steps, transforms.Normalize(0.45, 0.225)])
        return {"batch_size": 32, "root_path": str(folder), "image_folder": "", "transform": transform}
    from app.vjepa.transforms import make_transforms
    from src.masks.multiseq_multiblock3d import MaskCollator

    return {
        "batch_size": 8,
        "data": "VideoDataset",
        "root_path": [str(folder / "list.csv")],
        "dataset_fpcs": [16],
        "frame_sample_rate": 4,
        "transform": make_transforms(crop_size=256, random_resize_aspect_ratio=(0.75, 1.35)),
        "collator": MaskCollator(MASKS, [16], crop_size=256, patch_size=16),
    }


def run_epoch(name, workload, folder, epoch):
    if not loaders:
        init_data = importlib.import_module(MODULES[name]).init_data
        logging.disable(logging.INFO)
        options = {"num_workers": NUM_WORKERS, "persistent_workers": True, "pin_mem": False}
        loaders.extend(init_data(**arguments(workload, folder), **options))
    loader, sampler = loaders
    start = cpu_seconds()
    sampler.set_epoch(epoch)
    count = sum(len(batch[1] if workload == "photos" else batch[0][0][1]) for batch in loader)
    assert count == SAMPLES[workload], count
    return cpu_seconds() - start


def start_process(variables):
    """glibc reads its variables as a process starts."""
    os.environ.update(variables)
    pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    pool.submit(os.getpid).result()
    for name in variables:
        del os.environ[name]
    return pool


def measure(corpus, workload, rounds):
    pools = {name: start_process(KEEP_FREED_MEMORY if name == TUNED else {}) for name in MODULES}
    spent = {name: [] for name in MODULES}
    with tempfile.TemporaryDirectory() as temporary:
        write_data(corpus, workload, Path(temporary))

        def run(name):
            epoch = len(spent[name])
            spent[name].append(pools[name].submit(run_epoch, name, workload, Path(temporary), epoch).result())

        runs = {name: functools.partial(run, name) for name in MODULES}
        interleave(runs, 1)
        seconds = interleave(runs, rounds, clock=lambda: sum(map(sum, spent.values())))
        for pool in pools.values():
            pool.submit(end_workers).result()
            pool.shutdown()
    rows = [
        {
            "loader": name,
            "CPU_ms_for_each_sample": 1000 * each / SAMPLES[workload],
            "over_reelfeed": each / seconds[OURS],
        }
        for name, each in seconds.items()
    ]
    yield Figures(f"{workload}: {SAMPLES[workload]} samples in each epoch, with {NUM_WORKERS} workers", rows)
    if workload != "photos":
        ratio = seconds[THEIRS] / seconds[OURS]
        yield Target(f"{workload}: V-JEPA 2 over reelfeed", ratio, f"{LEAST_RATIO}", ratio >= LEAST_RATIO)


def end_workers():
    loaders.clear()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--checkout", type=Path, required=True)
    parser.add_argument("--peers", type=Path, nargs="+", required=True)
    parser.add_argument("--workloads", nargs="+", choices=SAMPLES, default=list(SAMPLES))
    parser.add_argument("--rounds", type=int, default=3)
    flags = parser.parse_args()
    sys.path += [str(path.resolve()) for path in (flags.checkout, *flags.peers)]
    print_machine("av", "torch", "decord", "torchvision")
    for workload in flags.workloads:
        print_findings(measure(flags.corpus.resolve(), workload, flags.rounds))


if __name__ == "__main__":
    main()
