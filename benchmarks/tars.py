"""Reads tars of clips from an S3 server on loopback: requests, bytes, and speed beside webdataset.

python benchmarks/tars.py CORPUS --peers PEERS
"""

import argparse
import functools
import io
import os
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from harness import Figures, Finding, Target, interleave, print_findings, print_machine
from s3_server import Store, serving

import reelfeed as rf
from reelfeed import media

NUM_TARS, WORKERS, BATCH_SIZE, SIDE = 4, 2, 8, 256
DELAY_SECONDS = 0.03
CLIPS_IN_BUFFER = 800  # as many as our default of 2 GiB holds


def write_tars(folder: Path, videos: list[Path], clips_per_tar: int) -> int:
    """Returns their bytes."""
    folder.mkdir()
    contents = [video.read_bytes() for video in videos]
    for shard in range(NUM_TARS):
        with tarfile.open(folder / f"shard-{shard}.tar", "w") as tar:
            for key in range(shard * clips_per_tar, (shard + 1) * clips_per_tar):
                for ending, data in ((".mp4", contents[key % len(contents)]), (".txt", b"clip %d" % key)):
                    member = tarfile.TarInfo(f"{key:06}{ending}")
                    member.size = len(data)
                    tar.addfile(member, io.BytesIO(data))
    return sum(path.stat().st_size for path in folder.iterdir())


def plan_clips(catalog: rf.Catalog, frames: int) -> rf.Plan:
    return rf.plan(catalog, frames=frames, clips="head", frame_step=1, height=SIDE, width=SIDE)


def read_epoch(loader: Any, num_clips: int | None = None) -> int:
    count = sum(
        int((batch["weight"] > 0).sum()) if isinstance(batch, dict) else len(batch[0]) for batch in loader
    )
    assert num_clips in (None, count), count
    return count


def count_traffic(store: Store, catalog: rf.Catalog, tar_bytes: int) -> Iterator[Finding]:
    """Called right after the scan."""
    counts, plan = {"The scan": store.take_counts()}, plan_clips(catalog, 2)
    for world_size in (1, 4):
        make = functools.partial(rf.Loader, plan, BATCH_SIZE, world_size=world_size, shuffle="shards")
        assert sum(read_epoch(make(rank=rank)) for rank in range(world_size)) == len(plan)
        counts[f"An epoch in runs, on {world_size} rank(s)"] = store.take_counts()
    for name, (num_requests, num_bytes) in counts.items():
        each, share = num_requests / len(plan), num_bytes / tar_bytes
        yield Target(f"{name}: requests for each clip", each, "under 0.1", each < 0.1)
        yield Target(f"{name}: bytes over the tars'", share, "under 1.2", share < 1.2)


def decode(frames: int, sample: dict[str, Any]) -> tuple[np.ndarray, str]:
    """reelfeed's own decoder, on the same frames."""
    pixels = np.empty((frames, 3, SIDE, SIDE), np.uint8)
    with media.open_media(sample["__key__"], data=sample["mp4"]) as opened:
        opened.read([media.FrameRequest(range(frames), pixels)])
    return pixels, sample["txt"].decode()


def race(store: Store, catalog: rf.Catalog, frames: int, rounds: int) -> Iterator[Finding]:
    import webdataset

    # It streams each tar with one request through curl, shuffles before decoding, and batches in its workers.
    urls = f"{store.url}/clips/shard-{{0..{NUM_TARS - 1}}}.tar"
    stream = webdataset.WebDataset(urls, shardshuffle=NUM_TARS).shuffle(
        CLIPS_IN_BUFFER // WORKERS, initial=10
    )
    stream = stream.map(functools.partial(decode, frames)).batched(BATCH_SIZE)
    plan = plan_clips(catalog, frames)
    loaders = {
        "reelfeed, in runs": rf.Loader(plan, BATCH_SIZE, shuffle="shards", num_threads=WORKERS),
        "webdataset": torch.utils.data.DataLoader(stream, None, num_workers=WORKERS, persistent_workers=True),
    }
    seconds = interleave(
        {name: functools.partial(read_epoch, each, len(plan)) for name, each in loaders.items()}, rounds
    )
    rows: Any = [{"reader": name, "clips_per_second": len(plan) / each} for name, each in seconds.items()]
    yield Figures(
        f"The first {frames} frames of each clip, with {DELAY_SECONDS * 1000:.0f} ms on each request", rows
    )
    ratio = seconds["webdataset"] / seconds["reelfeed, in runs"]
    yield Target(f"{frames} frames: speed over webdataset's", ratio, "1", ratio >= 1)


def measure(folder: Path, args: argparse.Namespace) -> Iterator[Finding]:
    os.environ["REELFEED_HOME"] = str(folder / "home")
    tar_bytes = write_tars(folder / "clips", sorted((args.corpus / "720p").iterdir()), args.clips_per_tar)
    with serving(folder) as store:
        catalog = rf.scan(f"s3://clips/shard-{{0..{NUM_TARS - 1}}}.tar")
        yield from count_traffic(store, catalog, tar_bytes)
        store.delay_seconds.value = DELAY_SECONDS
        for frames in args.frames:
            yield from race(store, catalog, frames, args.rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("corpus", type=Path, help="what decode_corpus.py wrote")
    parser.add_argument("--peers", required=True, help="what install_peers.sh installed")
    parser.add_argument("--clips-per-tar", type=int, default=320, help="more in all than the buffer holds")
    parser.add_argument("--frames", type=int, nargs="+", default=[2, 16], help="a race for each")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    sys.path.append(args.peers)
    torch.set_num_threads(1)
    print_machine("s3fs", "webdataset")
    with tempfile.TemporaryDirectory() as folder:
        print_findings(measure(Path(folder), args))


if __name__ == "__main__":
    main()
