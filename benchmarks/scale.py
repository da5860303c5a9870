"""Time and memory from opening a cache of 10 million samples to the first batch of one of 256 ranks.

python benchmarks/scale.py [--folder DIR] [--build-only]

The index is real: every sample has a latent entry and a text entry of its own. To fit on a disk, the
entries share the bytes of one real latent for each shape and one real text for each length.
Each run is a fresh process. Memory is read from /proc, so this needs Linux.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from balance import BUDGET, typical_shapes
from harness import print_machine, print_table
from large_plans import status_bytes

import reelfeed as rf
import reelfeed.api.loader
import reelfeed.loading.latents
from reelfeed.cache import Stored
from reelfeed.cache.folder import CacheFolder
from reelfeed.cache.index import Index, write_part
from reelfeed.cache.keys import keys_to_arrow, make_keys
from reelfeed.cache.manifest import Contents, manifest_names, write_manifest
from reelfeed.cache.writer import ShardWriter

SMALL, LARGE = 1_000_000, 10_000_000
ROUNDS = 3
# name: options, whether it starts from a saved state, most seconds
CASES = {
    "From the start": ({"batch_tokens": BUDGET}, False, 10),
    "From the last step of epoch 7": ({"batch_tokens": BUDGET}, True, 10),
    "`batch_size=1`": ({"batch_size": 1}, False, 10),
    "Packed": ({"batch_tokens": BUDGET, "pack": True}, False, 30),
}


def build(path, count, data=None, descriptions=None):
    folder = CacheFolder.create(path)
    if manifest_names(folder):
        return
    data = data or rf.synthetic.latents(typical_shapes(count), model="wan2.1-t2v")
    random = np.random.default_rng(0)
    shapes = [("latents", data.spec.latent_shape(*bucket)) for bucket in data.buckets.tolist()]
    shapes += [("text_embeds", (length, 4096)) for length in range(40, 121)]
    stored_keys = make_keys({}, [str(shape).encode() for shape in enumerate(shapes)])
    with ShardWriter(folder, {}) as writer:
        for key, (name, shape) in zip(stored_keys, shapes, strict=True):
            writer.add(key.tobytes(), {name: Stored.of(torch.randn(shape, dtype=torch.bfloat16))})

    sharing = np.concatenate([data.bucket_ids, random.integers(len(data.buckets), len(shapes), count)])
    keys = random.integers(0, 256, (2 * count, 16), np.uint8)
    rows = Index(folder).find(stored_keys).take(sharing)
    write_part(folder, rows.set_column(0, rows.schema.field(0), keys_to_arrow(keys)))
    paths = pc.binary_join_element_wise(pa.array(np.arange(count)).cast(pa.string()), "mp4", ".")
    contents = Contents(
        spec=data.spec,
        buckets=data.buckets,
        columns={"bucket_ids": data.bucket_ids, "repeats": data.repeats, "held_out": data.held_out},
        slots={"latents": (keys[:count], None), "texts": (keys[count:], None)},
        empty_text=None,
        descriptions=descriptions or pa.table({"path": paths}),
    )
    write_manifest(Index(folder), contents)


def open_loader(path, options):
    return rf.Loader(rf.Cache(path), rank=17, world_size=256, **options)


def late_state(path, options):
    loader = open_loader(path, options)
    loader.set_epoch(7)
    state, last = loader.state_dict(), len(loader) - 1
    return state | {"step": state["step"] + last, "step_in_epoch": last}


def first_batch(path, options, state):
    """Runs in a process of its own."""
    imports_bytes, start = status_bytes("VmRSS"), time.perf_counter()
    loader = open_loader(path, options)
    if state:
        loader.load_state_dict(state)
    batches = iter(loader)
    next(batches)
    print(json.dumps([time.perf_counter() - start, status_bytes("VmHWM") - imports_bytes]))


def compare(paths):
    rows = []
    for name, (options, is_resumed, most_seconds) in CASES.items():
        jobs = {
            count: [path, options, is_resumed and late_state(path, options)] for count, path in paths.items()
        }
        runs = {count: [] for count in paths}
        for count in list(paths) * ROUNDS:
            command = [sys.executable, __file__, "--first-batch", json.dumps(jobs[count])]
            runs[count].append(json.loads(subprocess.check_output(command)))
        small, large = (statistics.median(seconds for seconds, _ in runs[count]) for count in paths)
        peak_gb = max(peak for _, peak in runs[LARGE]) / 1e9
        verdict = "met" if large < most_seconds and peak_gb < 1 and large / small <= 12 else "MISSED"
        figures = f"{small:.2f}", f"{large:.2f}", f"{large / small:.1f}", f"{peak_gb:.2f}"
        rows.append([name, *figures, f"{most_seconds} s, 12x, 1 GB: {verdict}"])
    print_machine("numpy", "torch")
    print_table(["Case", "1 million, s", "10 million, s", "Ratio", "Peak above imports, GB", "Target"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", help="Keeps the caches, 2 GB, for the next run.")
    parser.add_argument("--build-only", action="store_true")
    parser.add_argument("--first-batch", type=json.loads, help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.first_batch:
        first_batch(*flags.first_batch)
        return
    with tempfile.TemporaryDirectory() as temporary:
        paths = {count: str(Path(flags.folder or temporary, str(count))) for count in (SMALL, LARGE)}
        for count, path in paths.items():
            build(path, count)
        if not flags.build_only:
            compare(paths)


if __name__ == "__main__":
    main()
