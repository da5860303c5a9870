"""Scanning and planning 10 million rows, and the first batch from a saved plan of 100 million.

    python benchmarks/large_plans.py scan [--rows N] [--folder DIR]
    python benchmarks/large_plans.py open [--rows N] [--folder DIR] [--build-only]

`scan` times `rf.scan(trust_table=True)`, `rf.plan`, the fingerprint and `save` on a Parquet table of made-up
rows, and on a tenth of them. `open` times a saved plan from `Plan.open` to the first batch of pixels of rank
17 of 256. Its rows are made up too, but each names one of a few real videos, which are decoded.
Each run is a fresh process. Memory is read from /proc, so this needs Linux.
"""

import argparse
import dataclasses
import json
import re
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from harness import print_machine, print_table

import reelfeed as rf
from reelfeed.planning.clips import Clips
from reelfeed.planning.stored import is_saved_plan
from reelfeed.tables import CHUNK_ROWS, Chunks, constant

SIZES = np.array([(1080, 1920), (720, 1280), (1920, 1080), (480, 640), (360, 640), (1080, 1080)])
WORDS = "A slow pan over a harbour at dawn, where two people in yellow coats load crates onto a small boat. "
ROWS_PER_FOLDER = 2000
# name: options of the loader, epoch, whether it starts at that epoch's last step
CASES = {
    "The first step": ({"batch_size": 8}, 0, False),
    "The last step of an epoch, `epochs=None`": ({"batch_size": 8, "epochs": None}, 0, True),
    "The last step of epoch 7, `batch_tokens`": ({"batch_tokens": 1024}, 7, True),
    "The same, `shuffle='shards'`": ({"batch_tokens": 1024, "shuffle": "shards"}, 7, True),
}


def status_bytes(name):
    return 1024 * int(re.search(rf"{name}:\s+(\d+) kB", Path("/proc/self/status").read_text())[1])


def folder_bytes(folder):
    return sum(path.stat().st_size for path in Path(folder).iterdir())


class PrivatePeak:
    """Linux keeps no peak of RssAnon, so a thread looks every 10 ms."""

    def __init__(self):
        self.num_bytes = 0
        threading.Thread(target=self._watch, daemon=True).start()

    def _watch(self):
        while True:
            self.num_bytes = max(self.num_bytes, status_bytes("RssAnon"))
            time.sleep(0.01)


def in_new_process(function, *arguments):
    command = [sys.executable, __file__, "call", "--call", json.dumps([function.__name__, *arguments])]
    return json.loads(subprocess.check_output(command))


def join(*parts):
    texts = (part if isinstance(part, str) else pa.array(part).cast(pa.string()) for part in parts)
    return pc.binary_join_element_wise(*texts, "")


def write_table(path, count):
    """Paths of about 55 bytes and captions of about 210. One video in ten is too short."""

    def chunk(start):
        rows, random = np.arange(start, min(count, start + CHUNK_ROWS)), np.random.default_rng(start)
        sizes, names = (
            SIZES[random.integers(len(SIZES), size=len(rows))],
            random.integers(2**62, size=len(rows)),
        )
        return pa.table(
            {
                "path": join("videos/part_", rows // ROWS_PER_FOLDER, "/", names, "_scene_", rows, ".mp4"),
                "caption": join(WORDS * 2, "Take ", rows),
                "height": sizes[:, 0],
                "width": sizes[:, 1],
                "fps": random.choice([23.976, 25, 29.97, 30], len(rows)),
                "num_frames": random.integers(20, 400, len(rows)),
            }
        )

    if not path.exists():
        with pq.ParquetWriter(path.with_suffix(".partial"), chunk(0).schema) as writer:
            for start in range(0, count, CHUNK_ROWS):
                writer.write_table(chunk(start))
        path.with_suffix(".partial").rename(path)


def scan_and_plan(path):
    private, times = PrivatePeak(), [time.perf_counter()]
    catalog = rf.scan(path, trust_table=True)
    times.append(time.perf_counter())
    plan = rf.plan(catalog, "wan2.1-t2v", frames=[33, 81])
    assert plan.fingerprint
    times.append(time.perf_counter())
    cpu_seconds, written = (
        time.process_time(),
        re.search(r"wchar: (\d+)", Path("/proc/self/io").read_text())[1],
    )
    with tempfile.TemporaryDirectory(dir=Path(path).parent) as folder:
        plan.save(folder)
        times.append(time.perf_counter())
        saved_bytes = folder_bytes(folder)
    return [*np.diff(times).tolist(), cpu_seconds], [
        status_bytes("VmHWM"),
        private.num_bytes,
        int(written),
        saved_bytes,
    ]


def compare_scans(root, count):
    rows, totals = [], []
    for size in (count // 10, count):
        write_table(path := root / f"table-{size}.parquet", size)
        seconds, sizes = in_new_process(scan_and_plan, str(path))
        totals.append([sum(seconds[:2]), seconds[3]])
        rows.append(
            [f"{size:,}", *(f"{each:.1f}" for each in seconds), *(f"{each / 1e9:.2f}" for each in sizes)]
        )
    times = ["Scan, s", "Plan, s", "Save, s", "CPU before saving, s"]
    print_table(["Rows", *times, "Peak resident, GB", "Peak private, GB", "Temporary, GB", "Saved, GB"], rows)
    ratio, cpu_ratio = np.divide(*totals[::-1])
    verdict = "met" if sizes[0] < 3e9 and ratio <= 12 else "MISSED"
    print(
        f"Ten times the rows take {ratio:.1f}x as long, and {cpu_ratio:.1f}x the CPU. 12x and 3 GB: {verdict}"
    )


class MadeUpRows(Chunks):
    """The rows of a small catalog in random order, each with a path and a caption of its own."""

    def __init__(self, table, files):
        self._table, self._files = table, files
        super().__init__(table.column_names, np.diff([*range(0, len(files), CHUNK_ROWS), len(files)]))

    def batch(self, number, names):
        files = self._files[number * CHUNK_ROWS : (number + 1) * CHUNK_ROWS]
        table, rows = self._table.take(files), number * CHUNK_ROWS + np.arange(len(files))
        captions = pa.ListArray.from_arrays(np.arange(len(rows) + 1, dtype=np.int32), join("Take ", rows))
        own = {"path": join(rows, ".mp4"), "captions": captions}
        return pa.table({name: own.get(name, table[name]) for name in names}, table.schema).to_batches()[0]

    def count(self, name):
        return len(self) * (self._table[name].null_count == 0)


def write_plan(root, count):
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from support.media import write_video

    if is_saved_plan(location := str(root / f"plan-{count}")):
        return location
    for number, (height, width) in enumerate((SIZES // 12 * 2).tolist()):
        for num_frames in (9, 17):
            if not (path := root / "videos" / f"{number}-{num_frames}.mp4").exists():
                path.parent.mkdir(exist_ok=True)
                write_video(path, num_frames, width, height)
    small = rf.plan(rf.scan(root / "videos"), resolution=64, frames=[9, 17])
    files = np.random.default_rng(0).integers(len(small), size=count, dtype=np.uint8)
    about = {name: value for name, value in vars(small.catalog).items() if name not in ("table", "chunks")}
    plan = dataclasses.replace(
        small,
        catalog=rf.Catalog.deferring({}, **about, chunks=MadeUpRows(small.catalog.table, files)),
        clips=Clips(
            np.arange(count, dtype=np.int32), *(each.astype(np.int32)[files] for each in small.clips[1:])
        ),
        bucket_ids=small.bucket_ids[files],
        repeats=small.repeats[files],
        held_out=small.held_out[files],
        reasons=constant(pa.scalar(None, pa.string()), count),
    )
    plan.fingerprint = f"{count:016x}"
    plan.save(location)
    return location


def open_loader(plan, options):
    return rf.Loader(plan, rank=17, world_size=256, device="cpu", **options)


def state_at(location, options, epoch):
    loader = open_loader(rf.Plan.open(location), options | {"epochs": 1})
    loader.set_epoch(epoch)
    state, last = loader.state_dict(), len(loader) - 1
    return state | {"step": state["step"] + last, "step_in_epoch": last}


def first_batch(location, options, state):
    import reelfeed.api.saved
    import reelfeed.loading.pixels.reader  # noqa: F401

    private, before, start = PrivatePeak(), status_bytes("RssAnon"), time.perf_counter()
    plan = rf.Plan.open(location)
    opening = [time.perf_counter() - start, status_bytes("RssAnon") - before]
    loader = open_loader(plan, options)
    if state:
        loader.load_state_dict(state)
    assert next(iter(loader))["pixels"].any()
    return [*opening, time.perf_counter() - start, private.num_bytes]


def time_look_ups(location):
    """Median ms of `files` for 64 random samples: when their pieces are new, and once they are checked."""
    plan, seconds = rf.Plan.open(location), []
    batches = np.random.default_rng(0).integers(len(plan), size=(5, 64))
    for ids in [*batches, *batches]:
        start = time.perf_counter()
        plan.files(ids, "location", "stamp", "content_hash", "captions", "label", "mask_location")
        seconds.append(time.perf_counter() - start)
    return (1000 * np.median(np.reshape(seconds, (2, -1)), axis=1)).tolist()


def compare_openings(location):
    rows = []
    for name, (options, epoch, is_resumed) in CASES.items():
        state = is_resumed and in_new_process(state_at, location, options, epoch)
        opening, opened_bytes, seconds, private = in_new_process(first_batch, location, options, state)
        verdict = "met" if seconds <= 30 and private <= 2e9 else "MISSED"
        figures = f"{opening:.2f}", f"{opened_bytes / 1e6:.0f}", f"{seconds:.1f}", f"{private / 1e9:.2f}"
        rows.append([name, *figures, f"30 s, 2 GB: {verdict}"])
    print_table(
        ["Case", "Open, s", "Open, MB", "First batch, s", "Peak private with imports, GB", "Target"], rows
    )
    print(
        "The rows of 64 samples take {:.1f} ms at first, and {:.2f} ms once checked.".format(
            *time_look_ups(location)
        )
    )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("case", choices=["scan", "open", "call"], metavar="{scan,open}")
    parser.add_argument("--rows", type=int, help="Default: 10 million for scan, 100 million for open.")
    parser.add_argument("--folder", help="Keeps the tables or the plan for the next run.")
    parser.add_argument("--build-only", action="store_true")
    parser.add_argument("--call", type=json.loads, help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.call:
        print(json.dumps(globals()[flags.call[0]](*flags.call[1:])))
        return
    print_machine("numpy", "pyarrow")
    with tempfile.TemporaryDirectory() as temporary:
        (root := Path(flags.folder or temporary).absolute()).mkdir(exist_ok=True)
        if flags.case == "scan":
            compare_scans(root, flags.rows or 10_000_000)
            return
        location = write_plan(root, flags.rows or 100_000_000)
        print(f"The plan takes {folder_bytes(location) / 1e9:.2f} GB.")
        if not flags.build_only:
            compare_openings(location)


if __name__ == "__main__":
    main()
