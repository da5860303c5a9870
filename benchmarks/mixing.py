"""Calculates how well `shuffle="shards"` mixes, and how many requests it plans. No file is read.

python benchmarks/mixing.py
"""

from collections.abc import Iterator

import numpy as np
from harness import Figures, Finding, print_findings

from reelfeed.loading.read_plan import Uses, plan_reads
from reelfeed.scheduling import Mixture, Runs, Schedule, ScheduleSettings, Storage, Workload

NUM_CLIPS, CLIPS_PER_TAR, CLIP_BYTES, NUM_RANKS = 400_000, 400, 2_500_000, 8
_HEADER_BYTES = 2048
_GIB = 2**30


def lay_out(num_buckets: int, batch_size: int, buffer_bytes: int | None) -> list[list[np.ndarray]]:
    """The batches of each step. Bucket k has a share that goes with 1/k, and each tar holds all of them."""
    sizes = np.arange(1, num_buckets + 1)
    bucket_ids = np.random.default_rng(0).choice(num_buckets, NUM_CLIPS, p=1 / sizes / (1 / sizes).sum())
    mixture = Mixture([Workload(bucket_ids, sizes, sizes, None, np.column_stack([sizes] * 3))])
    runs = Runs(buffer_bytes, [Storage(CLIP_BYTES)]) if buffer_bytes else None
    epoch = Schedule(mixture, ScheduleSettings(batch_size=batch_size), NUM_RANKS, runs).epoch(0)
    return [epoch.sample_ids(step) for step in range(epoch.num_steps - 1)]


def stream_tars(batch_size: int, buffer_clips: int) -> list[list[np.ndarray]]:
    """The usual way: each rank reads one tar after another, and draws at random from a buffer of clips."""
    draw, ranks = np.random.default_rng(0), []
    for tars in draw.permutation(NUM_CLIPS // CLIPS_PER_TAR).reshape(NUM_RANKS, -1):
        clips = (tars[:, None] * CLIPS_PER_TAR + np.arange(CLIPS_PER_TAR)).reshape(-1).tolist()
        held, order = clips[:buffer_clips], []
        for clip, place in zip(
            clips[buffer_clips:], draw.integers(buffer_clips, size=len(clips)), strict=False
        ):
            order.append(held[place])
            held[place] = clip
        ranks.append(np.array(order[: len(order) // batch_size * batch_size]).reshape(-1, batch_size))
    return [list(step) for step in zip(*ranks, strict=True)]


def count_tars(steps: list[list[np.ndarray]]) -> dict[str, float]:
    in_batch = [len(set(step[0] // CLIPS_PER_TAR)) for step in steps]
    in_step = [len(set(np.concatenate(step) // CLIPS_PER_TAR)) for step in steps]
    return {"tars_in_a_batch": float(np.mean(in_batch)), "tars_in_a_step": float(np.mean(in_step))}


def count_reads(steps: list[list[np.ndarray]], buffer_bytes: int) -> dict[str, float]:
    """Of rank 0."""
    batches = [step[0] for step in steps]
    ids, owners = np.concatenate(batches), np.repeat(np.arange(len(batches)), list(map(len, batches)))
    offsets = ids % CLIPS_PER_TAR * (CLIP_BYTES + _HEADER_BYTES)
    reads = plan_reads(
        Uses(owners, ids // CLIPS_PER_TAR, offsets, np.full(len(ids), CLIP_BYTES)), buffer_bytes
    )
    num_bytes = sum(offsets[read[-1]] + CLIP_BYTES - offsets[read[0]] for read in reads)
    return {
        "requests_for_each_clip": len(reads) / len(ids),
        "bytes_over_the_clips'": num_bytes / CLIP_BYTES / len(ids),
    }


def measure() -> Iterator[Finding]:
    orders = {
        "A full shuffle": lay_out(1, 24, None),
        **{f"Runs, with a buffer of {size} GiB": lay_out(1, 24, size * _GIB) for size in (2, 8)},
        "One tar after another, through a buffer of 2 GiB": stream_tars(24, 2 * _GIB // CLIP_BYTES),
    }
    yield Figures("Mixing", [{"order": name, **count_tars(steps)} for name, steps in orders.items()])
    cases = [(1, 24, 2), (5, 24, 2), (20, 4, 2), (20, 24, 2), (20, 24, 8)]
    rows = [
        {"buckets": buckets, "batch_size": batch_size, "buffer_GiB": size}
        | count_reads(lay_out(buckets, batch_size, size * _GIB), size * _GIB)
        for buckets, batch_size, size in cases
    ]
    yield Figures("Planned reads", rows)


if __name__ == "__main__":
    print_findings(measure())
