"""How many altered copies of real media are found, and whether anything different is joined.

    python benchmarks/duplicates.py MEDIA WORK

MEDIA is a folder of pictures and videos that are all different. Copies are written to WORK and kept.
A copy is settled if one file is kept for both it and its original.
"""

import argparse
import collections
import itertools
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
from duplicates_copies import PICTURE_KINDS, VIDEO_KINDS, copy_picture, copy_video, lookalikes, write_video
from harness import Figures, Target, print_findings, print_machine
from PIL import Image

from reelfeed.curation.duplicates import find_copies
from reelfeed.curation.measuring import Measurement, measure_file

COPIERS = dict.fromkeys((".jpg", ".jpeg", ".png", ".webp"), copy_picture)
COPIERS |= dict.fromkeys((".mp4", ".mkv", ".mov", ".avi", ".webm"), copy_video)


def prepare(media: Path, work: Path) -> list[Path]:
    """The files to search. Those in one folder are copies of each other, and no others are."""
    folders = []
    for source in sorted(path for path in media.rglob("*") if path.suffix.lower() in COPIERS):
        folders.append(work / "copies" / "_".join(source.relative_to(media).parts))
        if not any(folders[-1].glob("mixed.*")):
            folders[-1].mkdir(parents=True, exist_ok=True)
            COPIERS[source.suffix.lower()](source, folders[-1])
    paths = [path for folder in folders for path in sorted(folder.iterdir())]

    def place(name: str, suffix: str) -> Path:
        paths.append(work / "lookalikes" / name / f"lookalike{suffix}")
        paths[-1].parent.mkdir(parents=True, exist_ok=True)
        return paths[-1]

    for name, picture in lookalikes():
        picture.save(place(name, ".jpg"), quality=90)
    # Three seconds of intro, and one and a half of a video's own, mirrored so that they copy nothing.
    videos = [path for path in paths if path.name == "original.mp4"]
    for video in videos[1:]:
        if not (path := place(video.parent.name, ".mp4")).exists():
            write_video(path, mirrored(videos[0], 72) + mirrored(video, 36), 24, crf=23)
    return paths


def mirrored(video: Path, count: int) -> list[Image.Image]:
    with av.open(str(video)) as container:
        frames = itertools.islice(container.decode(video=0), count)
        return [
            frame.to_image(width=256, height=144).transpose(Image.Transpose.FLIP_LEFT_RIGHT)
            for frame in frames
        ]


def box_error_pixels(original: Measurement, barred: Measurement) -> int:
    """How much wider or higher the picture in bars is found than the same without. Less than 0 is a cut."""
    return max((np.subtract(barred.box[2:], original.box[2:])).tolist(), key=abs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("media", type=Path)
    parser.add_argument("work", type=Path)
    arguments = parser.parse_args()
    print_machine("numpy", "av")

    paths = prepare(arguments.media, arguments.work)
    measured = {path: measure_file(path) for path in paths}
    copies = find_copies(
        lambda row: measured[paths[row]].fingerprint,
        names=pa.array(map(str, paths)),
        has_caption=np.zeros(len(paths), bool),
        pixels=[each.box[2] * each.box[3] for each in measured.values()],
        sharpness=[each.whole.sharpness for each in measured.values()],
        size_bytes=[path.stat().st_size for path in paths],
    )
    leader = {path: paths[row] for path, row in zip(paths, copies.group, strict=True)}
    kept = dict(zip(paths, copies.keeper, strict=True))
    found, dropped = collections.defaultdict(list), collections.defaultdict(list)
    for path in paths:
        if path.stem not in ("original", "lookalike"):
            found[path.suffix, path.stem].append(leader[path] == leader[path.with_stem("original")])
            dropped[path.suffix].append(kept[path] == kept[path.with_stem("original")])
    joined = [(path, other) for path, other in leader.items() if path.parent != other.parent]
    for path, other in joined:
        print(f"Joined: {path} and {other}")

    def percent(*hits: list[bool]) -> float | None:
        return 100 * float(np.mean(every)) if (every := [*itertools.chain(*hits)]) else None

    kinds = [
        {
            "copy": kind,
            "stills_found_%": percent(found[".jpg", kind]),
            "videos_found_%": percent(found[".mp4", kind]),
        }
        for kind in dict.fromkeys(PICTURE_KINDS + VIDEO_KINDS)
    ]
    totals, targets = [], []
    for name, suffix in (("stills", ".jpg"), ("videos", ".mp4")):
        originals = [path for path in paths if path.name == f"original{suffix}"]
        if not originals:
            continue
        errors = np.array(
            [box_error_pixels(measured[path], measured[path.with_stem("bars")]) for path in originals]
        )
        totals.append(
            {
                "media": name,
                "originals": len(originals),
                "lookalikes": sum(path.name == f"lookalike{suffix}" for path in paths),
                "copies_settled_%": percent(dropped[suffix]),
                "bars_within_2_pixels": int((np.abs(errors) <= 2).sum()),
                "bars_left": int((errors > 2).sum()),
                "picture_cut": int((errors < -2).sum()),
                "deepest_cut_pixels": int(max(0, -errors.min())),
            }
        )
        share = percent(*(hits for (other, _), hits in found.items() if other == suffix)) or 0
        targets.append(Target(f"Copies of {name} found, %", share, "95", share >= 95))
    targets.append(Target("Different files joined", len(joined), "0", not joined))
    print_findings(
        [Figures("Copies in their original's group", kinds), Figures("Files and bars", totals), *targets]
    )


if __name__ == "__main__":
    main()
