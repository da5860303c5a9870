"""The time and memory of the search for copies among many fingerprints.

    python benchmarks/duplicates_scale.py PHOTOS [--items 1000000]

The fingerprints are blends of those of the real photos in PHOTOS, so that each has many near neighbours that
it does not copy.
"""

import argparse
import resource
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
from harness import Figures, Target, print_findings, print_machine
from numpy.typing import NDArray

from reelfeed.curation.duplicates import find_copies
from reelfeed.curation.fingerprints import HEADER, VERSION, Stills, Video
from reelfeed.curation.measuring import measure_file
from reelfeed.curation.tints import NEUTRAL_LEVEL, TINT_SIDE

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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--items", type=int, default=1_000_000)
    arguments = parser.parse_args()
    print_machine("numpy")

    photos = read_photos(arguments.photos)
    fingerprints, subjects = make_fingerprints(photos, arguments.items)
    count, chance = len(subjects), np.random.default_rng(1)

    start_seconds = time.process_time()
    copies = find_copies(
        lambda row: fingerprints[row].as_py(),
        names=pa.array(np.arange(count)).cast(pa.string()),
        has_caption=chance.random(count) < 0.5,
        pixels=chance.integers(10**5, 10**7, count),
        sharpness=chance.random(count),
        size_bytes=chance.integers(10**4, 10**6, count),
    )
    minutes = (time.process_time() - start_seconds) / 60
    peak_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9

    is_right = subjects[copies.group] == subjects
    row = {
        "items": count,
        "photos": len(photos),
        "fingerprints_GB": fingerprints.nbytes / 1e9,
        "copies": count - len(np.unique(subjects)),
        "copies_found": int((is_right & (copies.group != np.arange(count))).sum()),
        "other_blends_joined": int((~is_right).sum()),
    }
    limit_minutes = 10 * count / 1e6
    print_findings(
        [
            Figures("The search", [row]),
            Target("CPU minutes", minutes, f"{limit_minutes:g}", minutes <= limit_minutes),
            Target("Peak memory with the fingerprints, GB", peak_gb, "2", peak_gb <= 2),
        ]
    )


if __name__ == "__main__":
    main()
