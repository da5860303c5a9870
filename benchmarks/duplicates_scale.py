"""The time and memory of a whole `rf.plan(..., drop_duplicates=True)` on many files that have been measured.

    python benchmarks/duplicates_scale.py PHOTOS FOLDER [--items 1000000]

The files do not exist. Their fingerprints are blends of those of the real photos in PHOTOS, so that each has
many near neighbours that it does not copy. FOLDER gets their catalog and their remembered measurements, and a
later run uses those again. A million take about 1 GB, and more while planning.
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
from harness import Figures, Target, print_findings, print_machine
from numpy.typing import NDArray

import reelfeed as rf
from reelfeed.catalog import measuring
from reelfeed.curation.fingerprints import HEADER, VERSION, Stills, Video
from reelfeed.curation.measuring import measure_file
from reelfeed.curation.tints import NEUTRAL_LEVEL, TINT_SIDE
from reelfeed.tables import CHUNK_ROWS, spill

FPS = 24
PIECE = 1000
VIDEO_STEPS = 17  # eight seconds


def read_photos(folder: Path) -> NDArray[np.float32]:
    paths = sorted(path for path in folder.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg", ".png"))
    return Stills.from_bytes([measure_file(path).fingerprint for path in paths]).pictures


def make_fingerprints(photos: NDArray[np.float32], count: int) -> tuple[pa.ChunkedArray, NDArray[np.int64]]:
    """Fingerprints, and a number for what each shows.

    Of each thousand, 650 are new stills and 200 are noisy and shifted copies of those. Another 100 belong to
    four huge groups, half of them equal to the byte. The last 50 are videos that pan over a picture,
    of which 10 are trimmed copies.
    """
    chance = np.random.default_rng(0)
    photos = np.concatenate(
        [np.rot90(side, turns, (1, 2)) for side in (photos, photos[:, ::-1]) for turns in range(4)]
    )

    def blends(number: int) -> NDArray[np.float32]:
        return photos[chance.integers(len(photos), size=(3, number))].mean(axis=0)

    def disturbed(pictures: NDArray[np.float32]) -> NDArray[np.float32]:
        shifted = np.concatenate([pictures[:, :, :1], pictures[:, :, :-1]], axis=2)
        share = chance.random((len(pictures), 1, 1), np.float32)
        return (
            pictures * (1 - share) + shifted * share + chance.standard_normal(pictures.shape, np.float32) / 2
        )

    def as_bytes(levels: NDArray[np.float32]) -> NDArray[np.uint8]:
        return np.rint(levels).clip(0, 255).astype(np.uint8)

    common, header = blends(4), HEADER.pack(VERSION, 0, 255, 20, 0)
    grey = np.full((VIDEO_STEPS, 2, TINT_SIDE, TINT_SIDE), NEUTRAL_LEVEL, np.uint8)
    pieces, subjects = [], []
    for start in range(0, count, PIECE):
        new, groups = blends(650), np.arange(50) % 4
        stills = as_bytes(
            np.concatenate([new, disturbed(new[:200]), common[groups], disturbed(common[groups])])
        )
        pans = [
            np.stack([wide[8:24, step : step + 16] for step in range(VIDEO_STEPS)])
            for wide in as_bytes(blends(40))
        ]
        videos = [Video(8, pan[None], grey[None]) for pan in pans]
        videos += [Video(5, pan[None, 3:14], grey[None, 3:14]) for pan in pans[:10]]
        piece = [header + still.tobytes() + grey[0].tobytes() for still in stills] + [
            video.to_bytes() for video in videos
        ]
        # From buffers, since Arrow's builder reserves up to twice the room
        ends = np.cumsum([0, *map(len, piece)], dtype=np.int32)
        buffers = [None, pa.py_buffer(ends), pa.py_buffer(b"".join(piece))]
        pieces.append(pa.Array.from_buffers(pa.binary(), len(piece), buffers))
        own = start + 4 + np.arange(690)
        subjects += [own[:650], own[:200], groups, groups, own[650:], own[650:660]]
    return pa.chunked_array(pieces), np.concatenate(subjects)


def catalog_of(photos: Path, table: Path) -> rf.Catalog:
    batches = pq.ParquetFile(table).iter_batches(CHUNK_ROWS)
    return dataclasses.replace(rf.scan(photos), table=spill(map(pa.table, batches)))


def prepare(photos: Path, table: Path, count: int) -> None:
    fingerprints, subjects = make_fingerprints(read_photos(photos), count)
    real, chance = rf.scan(photos).table, np.random.default_rng(1)
    first = next(row for row in real.to_pylist() if not row["reason"])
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

    with pq.ParquetWriter(table, real.schema) as writer:
        for start in range(0, len(subjects), CHUNK_ROWS):
            rows = range(start, min(start + CHUNK_ROWS, len(subjects)))
            writer.write_table(pa.Table.from_pylist(list(map(file, rows)), real.schema))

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
