"""What columns add to a scan, and what views, keys and columns cost on a saved plan and a cache.

    python benchmarks/views.py [--rows N] [--folder DIR]

The rows are made up. Each has a score and an array of 16 float32 values, and no file is opened.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from harness import print_machine, print_table
from large_plans import write_table
from scale import build

import reelfeed as rf

BATCH_SIZE = 64


def seconds(call):
    start = time.process_time()
    return call(), time.process_time() - start


def add_columns(source, path):
    random, file = np.random.default_rng(0), pq.ParquetFile(source)

    def widened(batch):
        poses = pa.FixedSizeListArray.from_arrays(random.random(16 * len(batch), np.float32), 16)
        return batch.append_column("score", pa.array(10 * random.random(len(batch)))).append_column(
            "pose", poses
        )

    batches = map(widened, file.iter_batches())
    with pq.ParquetWriter(path, (first := next(batches)).schema) as writer:
        for batch in (first, *batches):
            writer.write_batch(batch)


def measure(data):
    """Views come first, so that they find nothing read already."""
    random = np.random.default_rng(0)
    batches = random.integers(len(data), size=(500, BATCH_SIZE))
    view, filtering = seconds(lambda: data.filter("score > 5 and frames > 1"))
    assert 0.45 < len(view) / len(data) < 0.55
    view, excluding = seconds(lambda: data.exclude(data.sample_keys[batches[:16].ravel()]))
    row = [f"{filtering:.2f}", f"{excluding:.2f}"]
    for read in (data.sample_keys.__getitem__, data.read_columns):
        list(map(read, batches))  # Each piece is checked, or unpacked, at its first use.
        row.append(f"{seconds(lambda read=read: list(map(read, batches)))[1] / len(batches) * 1e3:.3f}")
    return row


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--folder")
    args = parser.parse_args()
    print_machine()
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        root = Path(folder)
        write_table(root / "plain.parquet", args.rows)
        add_columns(root / "plain.parquet", table := root / "table.parquet")
        plain = seconds(lambda: rf.scan(table, trust_table=True))[1]
        catalog, wide = seconds(lambda: rf.scan(table, trust_table=True, columns="score,pose"))
        print(
            f"The scan of {args.rows:,} rows takes {plain:.1f} s of CPU, and {wide:.1f} s with the columns."
        )
        rf.plan(catalog, "wan2.1-t2v", frames=[33, 81]).save(root / "plan")
        plan = rf.Plan.open(root / "plan")
        ids = np.arange(len(plan))
        described, columns = plan.descriptions(ids), plan.read_columns(ids)
        for name in columns.column_names:
            described = described.append_column(name, columns[name])
        build(
            root / "cache",
            len(plan),
            rf.synthetic.latents([(5, 32, 32)] * len(plan), "wan2.1-t2v"),
            described,
        )
        opened = {"Saved plan": rf.Plan.open(root / "plan"), "Cache": rf.Cache(root / "cache")}
        opened["Cache of an earlier release"] = older = rf.Cache(root / "cache")
        del older.arrays["sample.keys"]
        print_table(
            ["CPU time", "filter, s", "exclude, s", "A batch's keys, ms", "A batch's columns, ms"],
            [[name, *measure(data)] for name, data in opened.items()],
        )


if __name__ == "__main__":
    main()
