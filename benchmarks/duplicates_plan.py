"""The time and memory of a whole `rf.plan(..., drop_duplicates=True)` on many files that have been measured.

    python benchmarks/duplicates_plan.py PHOTOS FOLDER [--items 1000000]

The files do not exist. FOLDER gets their catalog and their remembered measurements, with the fingerprints of
duplicates_scale.py, and a later run uses those again. A million take about 1 GB, and more while planning.
"""

import argparse
import dataclasses
import multiprocessing
import os
import resource
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash
from duplicates_scale import make_fingerprints, read_photos
from harness import Figures, Target, print_findings, print_machine

import reelfeed as rf
from reelfeed.catalog import measuring
from reelfeed.curation.fingerprints import HEADER
from reelfeed.tables import CHUNK_ROWS, spill

FPS = 24


def catalog_of(photos: Path, table: Path) -> rf.Catalog:
    batches = pq.ParquetFile(table).iter_batches(CHUNK_ROWS)
    return dataclasses.replace(rf.scan(photos), table=spill(map(pa.table, batches)))


def prepare(photos: Path, table: Path, count: int) -> None:
    fingerprints, subjects = make_fingerprints(read_photos(photos), count)
    real, chance = rf.scan(photos).table.schema, np.random.default_rng(1)
    first = next(row for row in rf.scan(photos).table.to_pylist() if not row["reason"])
    widths = chance.integers(400, 4000, len(subjects)).tolist()

    def file(row: int) -> dict[str, object]:
        _, is_video, _, _, seconds = HEADER.unpack_from(fingerprints[row].as_py())
        path = f"{subjects[row]}/{row}.{'mp4' if is_video else 'jpg'}"
        video = {
            "kind": "video",
            "num_frames": int(seconds * FPS),
            "rate_num": FPS,
            "duration_num": int(seconds),
        }
        return (
            first
            | (video if is_video else {})
            | {
                "path": path,
                "location": f"/data/{path}",
                "width": widths[row],
                "height": widths[row] * 3 // 4,
                "size_bytes": int(chance.integers(10**4, 10**6)),
                "content_hash": xxhash.xxh3_128_digest(path.encode()),
                "has_caption": bool(chance.random() < 0.5),
            }
        )

    with pq.ParquetWriter(table, real) as writer:
        for start in range(0, len(subjects), CHUNK_ROWS):
            rows = range(start, min(start + CHUNK_ROWS, len(subjects)))
            writer.write_table(pa.Table.from_pylist(list(map(file, rows)), real))

    def measure(files, rows, pixels, num_frames, settings, memory):
        """Stands in for the pass that decodes."""
        for row in rows.tolist():
            fingerprint = fingerprints[row].as_py()
            scores = {"motion": 0.0, "sharpness": chance.random(), "brightness": 0.5}
            shot = {"start_seconds": 0.0, "end_seconds": HEADER.unpack_from(fingerprint)[-1]}
            result = scores | {
                "key": hashes[row].as_py(),
                "box": [0, 0, widths[row], widths[row] * 3 // 4],
                "shots": [scores | shot | {"is_black": False, "is_frozen": False}],
                "fingerprint": fingerprint,
            }
            memory.add([result], 0)
            yield result

    catalog = catalog_of(photos, table)
    hashes = catalog.table["content_hash"]
    with mock.patch.object(measuring, "_measure", measure):
        measuring.measure_rows(catalog.chunks, catalog.settings, np.arange(len(catalog)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("photos", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--items", type=int, default=1_000_000)
    arguments = parser.parse_args()
    print_machine("numpy", "pyarrow")

    home = arguments.folder / str(arguments.items)
    os.environ["REELFEED_HOME"], table = str(home), home / "catalog.parquet"
    if not home.exists():
        home.mkdir(parents=True)
        # In a process of its own, whose memory does not count
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            pool.apply(prepare, (arguments.photos, table, arguments.items))
    catalog = catalog_of(arguments.photos, table)

    start_seconds = time.process_time()
    plan = rf.plan(catalog, frames=[1, 17], drop_duplicates=True)
    minutes = (time.process_time() - start_seconds) / 60
    peak_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9

    paths = catalog.table["path"].to_pylist()
    subjects = np.array([int(path.partition("/")[0]) for path in paths])
    kept = subjects[np.unique(plan.clips.row)]
    row = {
        "items": len(paths),
        "copies": len(paths) - len(np.unique(subjects)),
        "copies_kept": len(kept) - len(np.unique(kept)),
        "other_blends_dropped": len(np.setdiff1d(subjects, kept)),
    }
    limit_minutes = 10 * len(paths) / 1e6
    print_findings(
        [
            Figures("The plan", [row]),
            Target("CPU minutes", minutes, f"{limit_minutes:g}", minutes <= limit_minutes),
            Target("Peak memory of the process, GB", peak_gb, "2", peak_gb <= 2),
        ]
    )


if __name__ == "__main__":
    main()
