"""`rf.Dataset`: reading against a plain DataLoader with the same workers, and scheduling many unlike items.

python benchmarks/own_dataset.py read [--workers 2]
python benchmarks/own_dataset.py schedule [--items 200000 20000000]

Both loaders keep their workers, which are started before the timing, and both collate the same batches.
"""

import argparse
import functools
import io
import itertools
import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import torch
from harness import interleave, print_machine, print_table
from PIL import Image
from torch.utils.data import DataLoader, default_collate

import reelfeed as rf

ROUNDS = 5
RANKS, BUDGET, STEPS_JUDGED = 8, 32768, 500


class Photos:
    """Decodes a JPEG, and crops it at random."""

    name, size, batch_size = "JPEGs of 500x375, cropped to 224", 512, 32

    def __init__(self):
        coarse = np.random.default_rng(0).integers(0, 256, (47, 63, 3), np.uint8)
        Image.fromarray(coarse).resize((500, 375)).save(file := io.BytesIO(), "JPEG", quality=90)
        self.content = file.getvalue()

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        left, top = np.random.randint(75, size=2)
        image = Image.open(io.BytesIO(self.content)).resize(
            (224, 224), box=(left, top, left + 300, top + 300)
        )
        return torch.from_numpy(np.array(image)), index


class Clips(Photos):
    name, size, batch_size = "Clips of 9.6 MB, from memory", 128, 8

    def __getitem__(self, index):
        return torch.full((16, 3, 224, 224), float(index)), index


class Tokens(Photos):
    name, size, batch_size = "512 tokens, from memory", 8192, 64

    def __getitem__(self, index):
        ids = torch.arange(index, index + 512)
        return {"input_ids": ids, "labels": ids + 1}


def collate(batch):
    return default_collate(batch["items"])


def exhaust(loader):
    for _ in loader:
        pass


def read(num_workers):
    rows = []
    for items, workers in itertools.product((Photos(), Clips(), Tokens()), (0, num_workers)):
        loaders = {
            "ours": rf.Loader(rf.Dataset(items), items.batch_size, collate=collate, num_workers=workers),
            "plain": DataLoader(
                items, items.batch_size, shuffle=True, num_workers=workers, persistent_workers=workers > 0
            ),
        }
        for loader in loaders.values():
            next(iter(loader))
        seconds = interleave(
            {name: functools.partial(exhaust, each) for name, each in loaders.items()}, ROUNDS
        )
        rates = [f"{len(items) / seconds[name]:,.0f}" for name in ("plain", "ours")]
        rows.append([items.name, workers, *rates, f"{seconds['plain'] / seconds['ours']:.2f}"])
        loaders["ours"].close()
    print_table(["Items", "Workers", "DataLoader, items/s", "rf.Loader, items/s", "Ratio"], rows)


def schedule_once(count, case):
    random = np.random.default_rng(0)
    lengths = np.clip(random.lognormal(7, 1, count), 1, BUDGET).astype(np.int32)
    if "all different" in case:
        lengths = random.permutation(count).astype(np.int32) + 1
    # Attention's share grows with the length, and no two items cost the same.
    cost = lengths * (1 + lengths / 8192) * random.uniform(0.5, 1.5, count) if "cost" in case else None
    budget = max(BUDGET, 4 * count * ("all different" in case))
    options = {"batch_size": 32} if "batch_size" in case else {"batch_tokens": budget, "pack": "pack" in case}

    start = time.perf_counter()
    loader = rf.Loader(rf.Dataset(range(count), lengths=lengths, cost=cost), world_size=RANKS, **options)
    next(iter(loader))
    seconds, peak_gb = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6

    work = lengths if cost is None else cost
    steps = [[work[ids].sum() for ids in step] for step in itertools.islice(loader.preview(), STEPS_JUDGED)]
    idle = 1 - sum(map(sum, steps)) / (RANKS * sum(map(max, steps)))
    fill = (
        "" if "batch_size" in case else f"{lengths.sum(dtype=np.int64) / (len(loader) * RANKS * budget):.2%}"
    )
    return [f"{count:,}", case, f"{seconds:.1f}", f"{peak_gb:.1f}", fill, f"{idle:.1%}"]


def schedule(counts):
    cases = [
        "pack",
        "pack, cost",
        "pack, cost, lengths all different",
        "batch_tokens, cost",
        "batch_size, cost",
    ]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        print_table(
            ["Items", "Case", "Seconds to the first batch", "Peak GB", "Fill", "Idle"],
            [pool.submit(schedule_once, *each).result() for each in itertools.product(counts, cases)],
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["read", "schedule"])
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--items", type=int, nargs="+", default=[200_000, 20_000_000])
    arguments = parser.parse_args()
    print_machine("torch", "numpy")
    torch.set_num_threads(1)
    read(arguments.workers) if arguments.part == "read" else schedule(arguments.items)
