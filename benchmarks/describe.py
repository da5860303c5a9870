"""What `Loader.describe` and `collate="nemo"` add to a batch, on a small cache and on a million samples.

    python benchmarks/describe.py [--folder DIR]

Batches are shuffled image latents of 512x512, with texts of 40 to 120 tokens. Every sample has a path and
a caption of its own, of 250 characters together, and shares its tensors as in benchmarks/scale.py.
"""

import argparse
import dataclasses
import functools
import itertools
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from harness import interleave, print_machine, print_table
from scale import build, status_bytes

import reelfeed as rf
from reelfeed.families import TextPadding

CASES = ((20_000, 16), (1_000_000, 16), (1_000_000, 4))  # samples, batch size
BATCHES, ROUNDS = 30, 11
PLAIN, DESCRIBE, NEMO = "plain", "with describe", 'collate="nemo"'
MOST_RATIO = 1.5


def make_descriptions(count):
    random = np.random.default_rng(0)
    letters = pa.py_buffer(random.integers(ord("a"), ord("z"), 220 * count, np.uint8))
    texts = pa.Array.from_buffers(pa.binary(220), count, [None, letters]).cast(pa.string())
    numbers, sides = pa.array(np.arange(count)).cast(pa.string()), random.integers(512, 4000, count)
    return pa.table(
        {
            "path": pc.binary_join_element_wise("photos/some-collection/", numbers, ".jpg", ""),
            "start_seconds": pa.nulls(count, pa.float64()),
            "end_seconds": pa.nulls(count, pa.float64()),
            "captions": pa.ListArray.from_arrays(np.arange(count + 1), texts),
            "width": sides,
            "height": sides,
        }
    )


def write_cache(path, count):
    if os.path.exists(path):
        return
    data = rf.synthetic.latents(np.broadcast_to([1, 512, 512], (count, 3)), model="flux-dev")
    data.spec = dataclasses.replace(data.spec, text_padding={"text_embeds": TextPadding(None, "text_mask")})
    build(path, count, data, make_descriptions(count))


def read(loader, batches, describes):
    for batch in itertools.islice(batches, BATCHES):
        if describes:
            loader.describe(batch)


def measure(path, count, batch_size):
    home = tempfile.TemporaryDirectory()
    os.environ["REELFEED_HOME"] = home.name
    cache = rf.Cache(path)
    start, private_bytes = time.process_time(), status_bytes("RssAnon")
    cache.describe(np.arange(0, count, 1000))
    first_seconds, private_bytes = time.process_time() - start, status_bytes("RssAnon") - private_bytes
    contenders = {}
    for name in (PLAIN, DESCRIBE, NEMO):
        loader = rf.Loader(cache, batch_size=batch_size, **({"collate": "nemo"} if name == NEMO else {}))
        contenders[name] = functools.partial(read, loader, iter(loader), name == DESCRIBE)
        contenders[name]()
    seconds = interleave(contenders, ROUNDS, time.process_time)
    verdict = "met" if max(seconds.values()) <= MOST_RATIO * seconds[PLAIN] else "MISSED"
    cells = [f"{1000 * each / BATCHES:.2f} ({each / seconds[PLAIN]:.2f}x)" for each in seconds.values()]
    return [
        f"{count:,}",
        batch_size,
        *cells,
        f"{first_seconds:.2f}",
        f"{private_bytes / 1e6:.0f}",
        f"{MOST_RATIO}x: {verdict}",
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--folder", help="Keeps the caches, 0.4 GB, for the next run.")
    flags = parser.parse_args()
    rows = []
    # A process for each job, so that what one frees does not hide what the next takes.
    pool = ProcessPoolExecutor(1, max_tasks_per_child=1)
    with tempfile.TemporaryDirectory() as temporary, pool:
        for count, batch_size in CASES:
            path = str(Path(flags.folder or temporary, str(count)))
            pool.submit(write_cache, path, count).result()
            rows.append(pool.submit(measure, path, count, batch_size).result())
    print_machine("pyarrow", "torch")
    header = [f"CPU ms a batch, {name}" for name in (PLAIN, DESCRIBE, NEMO)]
    print_table(["Samples", "Batch", *header, "Unpacking once, s", "Private MB", "Target"], rows)


if __name__ == "__main__":
    main()
