"""CPU time to read clips and photos, beside other libraries at their best.

    benchmarks/install_peers.sh PEERS
    python benchmarks/decode_corpus.py CORPUS --videos a.mp4 b.mp4 --photos *.jpg
    python benchmarks/decode.py CORPUS --peers PEERS [--workloads a256 a720 keyframes proxies b c]

Each library has a process of its own, and only one works at a time. Every round runs all contenders on
one job, in a new order. A figure is the median over rounds, averaged over jobs, and includes opening.
"""

import argparse
import dataclasses
import importlib.util
import math
import multiprocessing
import os
import random
import re
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import decode_contenders
import numpy as np
from decode_contenders import Job
from decode_corpus import PHOTOS, VIDEOS
from harness import interleave, print_machine, print_table

OURS, FLOOR, VJEPA = "reelfeed", "bare decoding", "V-JEPA 2's way"
PLAIN = "reelfeed, random starts in the originals"
BASE = {OURS: ("reelfeed_read",), FLOOR: ("pyav_bare",)}
PEERS = {
    "decord, torch resize": ("decord_torch",),
    "decord, own resize": ("decord_own",),
    "torchcodec, torch resize": ("torchcodec_torch",),
    "torchcodec, transforms": ("torchcodec_transforms",),
    "SPDL, bilinear": ("spdl_filter",),
    "video-reader-rs, bilinear": ("videoreader_filter",),
    "video-reader-rs, area": ("videoreader_filter", "area"),
    "OpenCV, area": ("opencv_area",),
}
BICUBIC_PEERS = {
    "SPDL, bicubic": ("spdl_filter", "bicubic+full_chroma_int"),
    "video-reader-rs, bicubic": ("videoreader_filter", "bicubic"),
}
LEAST_DB = 40


def work(job: Job, function: str, arguments: tuple, wants_pixels: bool) -> tuple[float, np.ndarray | None]:
    """Runs in a library's process."""
    start = time.process_time()
    frames = getattr(decode_contenders, function)(job, *arguments)
    seconds = time.process_time() - start
    return seconds, np.asarray(frames) if wants_pixels and frames is not None else None


class Libraries:
    """The processes. Their CPU time adds up to a clock, which `interleave` reads."""

    def __init__(self) -> None:
        spawn = multiprocessing.get_context("spawn")
        self.pools = defaultdict(lambda: ProcessPoolExecutor(1, mp_context=spawn))
        self.cpu_seconds = 0.0

    def run(self, job: Job, function: str, *arguments: str, wants_pixels: bool = False) -> np.ndarray | None:
        pool = self.pools[function.partition("_")[0]]
        seconds, frames = pool.submit(work, job, function, arguments, wants_pixels).result()
        self.cpu_seconds += seconds
        return frames

    def measure(self, rows: dict[str, list[tuple]], reference: list[tuple], rounds: int) -> dict[str, tuple]:
        """Milliseconds and PSNR of each row. The first job warms up, and is compared with the reference."""
        decibels, references = {}, {}
        for (name, calls), reference_call in zip(rows.items(), reference, strict=True):
            if reference_call not in references:
                references[reference_call] = self.run(*reference_call, wants_pixels=True)
            frames = self.run(*calls[0], wants_pixels=True)
            decibels[name] = None if frames is None else psnr(frames, references[reference_call])
        medians = [
            interleave(
                {name: lambda call=call: self.run(*call) for name, call in zip(rows, calls, strict=True)},
                rounds,
                clock=lambda: self.cpu_seconds,
            )
            for calls in zip(*rows.values(), strict=True)
        ]
        return {name: (1000 * statistics.mean(job[name] for job in medians), decibels[name]) for name in rows}


def psnr(frames: np.ndarray, reference: np.ndarray) -> float:
    error = np.mean(
        [np.mean((a.astype(np.float32) - b) ** 2) for a, b in zip(frames, reference, strict=True)]
    )
    return 10 * math.log10(255**2 / error) if error else math.inf


def expose_peers(peers: Path, links: Path) -> None:
    """Lets child processes import the peers, and gives torchcodec and SPDL the FFmpeg that PyAV bundles."""
    bundled = Path(importlib.util.find_spec("av").origin).parents[1] / "av.libs"
    for library in bundled.iterdir():
        if match := re.fullmatch(r"(lib(?:av|sw)\w+)-\w+\.so\.(\d+)\..*", library.name):
            (links / f"{match[1]}.so.{match[2]}").symlink_to(library)
    sys.path.append(str(peers))
    os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(
        map(str, [links, bundled, peers / "video_reader_rs.libs"])
    )
    os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"


def jobs_a(folder: Path, num_jobs: int, multiple: int = 4) -> list[Job]:
    """16 frames at stride 4, from starts spread over the file, with a crop of random size."""
    (width, height, _), paths, draw = VIDEOS[folder.name], sorted(folder.glob("*.mp4")), random.Random(0)
    jobs = []
    while len(jobs) < num_jobs:
        area, aspect = draw.uniform(0.3, 1) * width * height, math.exp(draw.uniform(*np.log([0.75, 1.35])))
        kept = [int(math.sqrt(square)) // multiple * multiple for square in (area * aspect, area / aspect)]
        if kept[0] <= width and kept[1] <= height:
            start = int((len(jobs) + draw.random()) * 236 / num_jobs)
            box = ((width - kept[0]) // 2, (height - kept[1]) // 2, *kept)
            indices = tuple(range(start, start + 64, 4))
            jobs.append(Job(str(paths[len(jobs) % len(paths)]), (width, height), indices, box, (256, 256)))
    return jobs


def on_keyframe(job: Job) -> Job:
    from reelfeed.media import open_media

    with open_media(job.path) as media:
        start = int(max(key for key in media.timeline.keyframes if key <= job.indices[0]))
    return dataclasses.replace(job, indices=tuple(range(start, start + 64, 4)))


def from_proxy(job: Job) -> Job:
    from reelfeed.cli.proxy import ProxySettings
    from reelfeed.media.transcode import write_proxy

    path, settings = str(Path(job.path).parents[1] / "proxies" / Path(job.path).name), ProxySettings()
    write_proxy(job.path, path, settings.short_side, settings.gop, settings.crf)
    zoom = settings.short_side / job.source_size[1]
    size, box = (tuple(round(value * zoom) for value in values) for values in (job.source_size, job.box))
    return dataclasses.replace(job, path=path, source_size=size, box=box)


def report(
    title: str, results: dict[str, tuple], targets: list[tuple[str, float, float, float | None]]
) -> None:
    """A target is a name, the ratio, the ratio to reach and the one to aim at. Below 0: at most."""
    print(f"### {title}\n")
    rows = [
        (
            name,
            f"{ms:.1f}",
            f"{ms / results[OURS][0]:.2f}",
            "" if db is None else "exact" if db == math.inf else f"{db:.1f}",
        )
        for name, (ms, db) in results.items()
    ]
    print_table(["contender", "CPU ms", "x reelfeed", "PSNR dB"], rows)

    def verdict(value: float, bound: float | None) -> str:
        if bound is None:
            return ""
        is_met = value >= bound if bound > 0 else value <= -bound
        return f"{'at least' if bound > 0 else 'at most'} {abs(bound):g}: {'met' if is_met else 'MISSED'}"

    targets = [*targets, ("PSNR, dB", results[OURS][1], LEAST_DB, None)]
    rows = [
        (name, f"{value:.2f}", verdict(value, must), verdict(value, aim))
        for name, value, must, aim in targets
    ]
    print_table(["target", "measured", "must", "aim"], rows)


def workload_a(libraries: Libraries, folder: Path, num_jobs: int, rounds: int) -> None:
    jobs = jobs_a(folder, num_jobs)
    contenders = BASE | PEERS | {VJEPA: ("decord_vjepa",)}
    rows = {name: [(job, *call) for job in jobs] for name, call in contenders.items()}
    results = libraries.measure(rows, [(jobs[0], "pyav_reference")] * len(rows), rounds)
    ms = {name: result[0] for name, result in results.items()}
    targets = [
        ("speed-up over the fastest peer", min(ms[name] for name in PEERS) / ms[OURS], 1.25, 1.5),
        (f"speed-up over {VJEPA}", ms[VJEPA] / ms[OURS], 2.5, None),
        (f"cost over {FLOOR}", ms[OURS] / ms[FLOOR], None, -1.1),
    ]
    size = "x".join(map(str, jobs[0].source_size))
    report(f"Short clips from {size}: {num_jobs} clips, {rounds} rounds", results, targets)


def shortcut(libraries: Libraries, folder: Path, title: str, take: Callable[[Job], Job], rounds: int) -> None:
    """A way to decode less. Every library takes it, so that its gain is not mistaken for reelfeed's."""
    originals = jobs_a(folder, 6, multiple=8)  # The peers crop at even places only, also in a proxy.
    jobs = list(map(take, originals))
    rows = {name: [(job, *call) for job in jobs] for name, call in (BASE | PEERS).items()}
    reference = [(jobs[0], "pyav_reference")] * len(rows) + [(originals[0], "pyav_reference")]
    rows[PLAIN] = [(job, *BASE[OURS]) for job in originals]
    results = libraries.measure(rows, reference, rounds)
    ms = {name: result[0] for name, result in results.items()}
    targets = [
        (f"speed-up over the fastest peer with {title}", min(map(ms.get, PEERS)) / ms[OURS], 1.25, 1.5),
        (f"what {title} gain for reelfeed", ms[PLAIN] / ms[OURS], None, None),
    ]
    if take is from_proxy:
        frames = libraries.run(*rows[OURS][0], wants_pixels=True)
        decibels = psnr(frames, libraries.run(*reference[-1], wants_pixels=True))
        targets.append(("PSNR against the original, dB", decibels, None, None))
    report(f"Short clips from 720p with {title}: {len(jobs)} clips, {rounds} rounds", results, targets)


def workload_b(libraries: Libraries, folder: Path, rounds: int) -> None:
    """81 frames at 16 fps from 1080p, covering 832x480."""
    indices = tuple(math.floor(30 * i / 16 + 0.5) for i in range(81))
    jobs = [
        Job(str(path), (1920, 1080), indices, (24, 0, 1872, 1080), (832, 480))
        for path in sorted(folder.glob("*.mp4"))
    ]
    contenders = BASE | PEERS | BICUBIC_PEERS
    rows = {name: [(job, *call) for job in jobs] for name, call in contenders.items()}
    results = libraries.measure(rows, [(jobs[0], "pyav_reference")] * len(rows), rounds)
    ms = {name: result[0] for name, result in results.items()}
    fastest = min(ms[name] for name in PEERS | BICUBIC_PEERS)
    targets = [
        ("speed-up over the fastest peer of any quality", fastest / ms[OURS], 1.25, None),
        (f"cost over {FLOOR}", ms[OURS] / ms[FLOOR], None, -1.1),
    ]
    report(f"Long clips from 1920x1080: {len(jobs)} clips, {rounds} rounds", results, targets)


def workload_c(libraries: Libraries, folder: Path, rounds: int) -> None:
    contenders = {OURS: "reelfeed_read", "Pillow": "pillow_photo", "OpenCV": "opencv_photo"}
    table = []
    for name, (width, height, _) in PHOTOS.items():
        for size in ((1152, 864), (300, 224)):
            job = Job(str(folder / f"{name}.jpg"), (width, height), (0,), (0, 0, width, height), size)
            rows = {contender: [(job, function)] for contender, function in contenders.items()}
            results = libraries.measure(rows, [(job, "pillow_reference")] * len(rows), rounds)
            (ours, decibels), (pillow, _), (opencv, _) = results.values()
            checks = ((pillow / ours, 1), (opencv / ours, 1), (decibels, LEAST_DB))
            row = [f"{width}x{height} to {size[0]}x{size[1]}"]
            row += [f"{ms:.1f} / {db:.1f}" for ms, db in results.values()]
            table.append(
                row + [f"{value:.2f}: {'met' if value >= bound else 'MISSED'}" for value, bound in checks]
            )
    print(f"### C, JPEG photos: CPU ms / PSNR dB, {rounds} rounds\n")
    print_table(["job", *contenders, "1x Pillow", "1x OpenCV", f"{LEAST_DB} dB"], table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--peers", type=Path, required=True)
    names = ["a256", "a720", "keyframes", "proxies", "b", "c"]
    parser.add_argument("--workloads", nargs="+", choices=names, default=names)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    corpus, libraries = args.corpus.resolve(), Libraries()
    workloads = {
        "a256": lambda: workload_a(libraries, corpus / "256p", 12, args.rounds),
        "a720": lambda: workload_a(libraries, corpus / "720p", 6, args.rounds),
        "keyframes": lambda: shortcut(
            libraries, corpus / "720p", "keyframe starts", on_keyframe, args.rounds
        ),
        "proxies": lambda: shortcut(libraries, corpus / "720p", "proxies", from_proxy, args.rounds),
        "b": lambda: workload_b(libraries, corpus / "1080p", args.rounds),
        "c": lambda: workload_c(libraries, corpus / "photos", 7 * args.rounds),
    }
    with tempfile.TemporaryDirectory() as links:
        expose_peers(args.peers.resolve(), Path(links))
        print_machine(
            "av",
            "torch",
            "pillow",
            "decord",
            "torchcodec",
            "spdl-io",
            "video-reader-rs",
            "opencv-python-headless",
        )
        for name in args.workloads:
            workloads[name]()
        for pool in libraries.pools.values():
            pool.shutdown()


if __name__ == "__main__":
    main()
