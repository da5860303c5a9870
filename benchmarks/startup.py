"""What a user waits for before any work starts: a rescan, a plan, opening a cache, and --help.

    python benchmarks/startup.py [--folder DIR] [--build-only] [--video FILE]
    python benchmarks/startup.py --stills CORPUS/small [--count N]

Each figure is the wall time of a fresh process, imports included, at the stated size and at a tenth of it.
Memory is read from /proc, so this needs Linux.

--stills times the first scan of small JPEGs instead, in the CPU time of all processes, imports included.
"""

import argparse
import dataclasses
import io
import itertools
import os
import resource
import shutil
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

from harness import Target, interleave, print_findings, print_machine, print_table

import reelfeed as rf

ROUNDS = 3
# name: full size, most seconds, most GB
CASES = {
    "rescan": (100_000, 10, None),
    "plan": (1_000_000, 10, 1),
    "open": (1_000_000, 2, None),
}
TITLES = {
    "rescan": "Rescan of unchanged files, each with a sidecar",
    "plan": "`plan` and its forecast, over a catalog",
    "open": "Opening a cache and describing one sample",
}

# The least that a first scan has to do with each file.
BARE_SCAN = """
import io, os, sys, xxhash
from PIL import Image
for entry in os.scandir(sys.argv[1]):
    with open(entry.path, "rb") as file:
        data = file.read()
    xxhash.xxh3_128_digest(data), Image.open(io.BytesIO(data)).size
"""
FIRST_SCAN = """
import sys, reelfeed
catalog = reelfeed.scan(sys.argv[1])
assert (len(catalog), len(catalog.skipped)) == (int(sys.argv[2]), 0)
"""
FILES_IN_TAR = 1000


def build_files(folder, count):
    from PIL import Image

    for number in range(count):
        stem = folder / f"{number // 1000:03d}" / f"{number:06d}"
        if not stem.with_suffix(".txt").exists():
            stem.parent.mkdir(parents=True, exist_ok=True)
            png = io.BytesIO()
            Image.new("RGB", (32, 32), tuple(number.to_bytes(3))).save(png, "PNG")
            stem.with_suffix(".png").write_bytes(png.getvalue())
            stem.with_suffix(".txt").write_text(f"A flat colour, number {number}, on a small square picture.")
    rf.scan(folder)


def build_catalog(path, count, seed_folder):
    """Videos of mixed sizes, rates and lengths, a third of them too short, with captions of 200 bytes."""
    import numpy as np
    import pyarrow as pa
    import pyarrow.compute as pc

    random, table = np.random.default_rng(0), rf.scan(seed_folder).table.take(np.zeros(count, int))
    numbers = pa.array(np.arange(count)).cast(pa.string())
    sizes = np.array([(1080, 1920), (720, 1280), (1920, 1080), (480, 640), (360, 640), (1080, 1080)])
    sizes = sizes[random.integers(len(sizes), size=count)]
    rates, frames = random.choice([24, 25, 30, 60], count), random.integers(10, 200, count)
    captions = pc.binary_join_element_wise(numbers, "word " * 39, " ")
    columns = {
        "path": pc.binary_join_element_wise("clips/", numbers, ".mp4", ""),
        "captions": pa.ListArray.from_arrays(np.arange(count + 1, dtype=np.int32), captions),
        "content_hash": pa.Array.from_buffers(
            pa.binary(16), count, [None, pa.py_buffer(random.bytes(16 * count))]
        ),
        "kind": pa.repeat("video", count),
        "height": sizes[:, 0],
        "width": sizes[:, 1],
        "num_frames": frames,
        "rate_num": rates,
        "duration_num": frames,
        "duration_den": rates,
    }
    table = pa.table({name: columns.get(name, table[name]) for name in table.column_names}, table.schema)
    with pa.ipc.new_file(path, table.schema) as file:
        file.write_table(table)


def build(root):
    import scale

    build_files(root / "seed", 1)
    for case, (size, _, _) in CASES.items():
        for count in (size // 10, size):
            path = root / f"{case}-{count}"
            if case == "rescan":
                build_files(path, count)
            elif case == "open":
                scale.build(path, count)
            elif not path.exists():
                build_catalog(path, count, root / "seed")


def work(case, path):
    """Runs in a process of its own, and prints its peak memory."""
    if case == "rescan":
        rf.scan(path)
    elif case == "open":
        cache = rf.Cache(path)
        cache.describe([len(cache) // 2])
    else:
        import pyarrow as pa

        from reelfeed.scheduling import ScheduleSettings, forecast

        table = pa.ipc.open_file(pa.OSFile(path)).read_all()  # read whole, not mapped
        catalog = dataclasses.replace(rf.scan(Path(path).parent / "seed"), table=table)
        plan = rf.plan(catalog, "wan2.1-t2v", resolution=632, frames=[1, 33, 81])
        forecast(plan.workload(), ScheduleSettings(batch_tokens=32768), 64)
        plan.expected_cache_bytes()
    print(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


def timed(*arguments):
    start = time.perf_counter()
    output = subprocess.check_output([sys.executable, *map(str, arguments)])
    return time.perf_counter() - start, output


def compare(root):
    rows = []
    for case, (size, most_seconds, most_gb) in CASES.items():
        runs = {size // 10: [], size: []}
        for count in list(runs) * ROUNDS:
            runs[count].append(timed(__file__, "--work", case, root / f"{case}-{count}"))
        small, large = (statistics.median(seconds for seconds, _ in each) for each in runs.values())
        peak_gb = max(int(kilobytes) for _, kilobytes in runs[size]) * 1024 / 1e9
        is_met = large < most_seconds and large / small <= 12 and peak_gb < (most_gb or float("inf"))
        target = (
            f"{most_seconds} s, 12x{f', {most_gb} GB' if most_gb else ''}: {'met' if is_met else 'MISSED'}"
        )
        rows.append(
            [TITLES[case], f"{size:,}", f"{large:.2f}", f"{large / small:.1f}x", f"{peak_gb:.2f}", target]
        )
    seconds = statistics.median(timed("-m", "reelfeed", "--help")[0] for _ in range(5))
    rows.append(
        ["`reelfeed --help`", "", f"{seconds:.2f}", "", "", f"0.5 s: {'met' if seconds < 0.5 else 'MISSED'}"]
    )
    print_machine("pyarrow", "numpy")
    print_table(["Case", "Size", "Seconds", "Over a tenth of the size", "Peak GB", "Target"], rows)


def time_probe(video):
    """What a first scan spends on one file, in its worker process."""
    from reelfeed import storage

    def probe():
        rf.probe(video)
        storage.content_hash(video, storage.file_version(video))

    seconds = interleave({"probe": probe}, 21, time.process_time)["probe"]
    print(f"First scan of {Path(video).stat().st_size / 1e6:.1f} MB: {1000 * seconds:.1f} CPU ms\n")


def link_repeatedly(files, folder, count):
    """Hard links, so that any number of files fits on the disk and in the page cache."""
    folder.mkdir()
    for number, file in zip(range(count), itertools.cycle(files)):
        os.link(file, folder / f"{number:07d}{file.suffix}")


def compare_first_scans(source, count, root):
    def children_cpu_seconds():
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    def run(script, folder):
        home = tempfile.mkdtemp(dir=root)  # so that nothing is remembered
        command = [sys.executable, "-c", script, root / folder, str(count)]
        subprocess.run(command, env=os.environ | {"REELFEED_HOME": home}, check=True)

    photos = sorted(Path(shutil.copytree(source, root / "photos")).glob("*.jpg"))
    num_tars = max(1, count // FILES_IN_TAR)
    count = num_tars * FILES_IN_TAR
    link_repeatedly(photos, root / "loose", count)
    with tarfile.open(root / "one.tar", "w", format=tarfile.USTAR_FORMAT) as tar:
        for number, photo in zip(range(FILES_IN_TAR), itertools.cycle(photos)):
            tar.add(photo, f"{number:07d}.jpg")
    link_repeatedly([root / "one.tar"], root / "tars", num_tars)

    contenders = {
        "Reading, hashing and Pillow's `open`": lambda: run(BARE_SCAN, "loose"),
        "`rf.scan` of the folder": lambda: run(FIRST_SCAN, "loose"),
        "`rf.scan` of the same files in tars": lambda: run(FIRST_SCAN, "tars"),
    }
    seconds = interleave(contenders, ROUNDS, children_cpu_seconds)
    bare, loose, _ = seconds.values()
    print_machine("pillow", "pyarrow")
    print(f"{count:,} JPEGs of {statistics.mean(photo.stat().st_size for photo in photos) / 1000:.0f} KB\n")
    rows = [[name, f"{1000 * each / count:.3f}", f"{each / bare:.2f}x"] for name, each in seconds.items()]
    print_table(["Case", "CPU ms for each file", "Over the first row"], rows)
    print_findings([Target("The first scan of a folder", loose / bare, "at most 4", loose <= 4 * bare, "2")])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", help="Keeps the generated files, 1 GB, for the next run.")
    parser.add_argument("--build-only", action="store_true")
    parser.add_argument("--video", help="Also times the first scan of this file.")
    parser.add_argument(
        "--stills", metavar="DIR", help="Times only the first scan of the JPEGs in this folder."
    )
    parser.add_argument("--count", type=int, default=50_000, help="The files for --stills, with repeats.")
    parser.add_argument("--work", nargs=2, help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.video:
        time_probe(flags.video)
    if flags.work:
        work(*flags.work)
    elif flags.stills:
        with tempfile.TemporaryDirectory() as temporary:
            compare_first_scans(flags.stills, flags.count, Path(temporary))
    elif flags.folder and not flags.build_only and Path(flags.folder, "built").exists():
        compare(Path(flags.folder))
    else:
        with tempfile.TemporaryDirectory() as temporary:
            root = Path(flags.folder or temporary)
            build(root)
            (root / "built").touch()
            if not flags.build_only:
                compare(root)


if __name__ == "__main__":
    main()
