"""Reading cached latents and texts into batches, beside other formats and a plain copy in memory.

pip install ".[bench]"
python benchmarks/cache_read.py [--folder DIR] [--build-only] [--only video|image]

Samples are bf16, with a text of 40 to 120 tokens of width 4096. The page cache is warm. Every reader but
NeMo's has no worker processes and stores its texts unpadded. CPU time is user
and system time of the process with all its threads and worker processes.
"""

import argparse
import dataclasses
import functools
import os
import resource
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import safetensors.torch
import torch
from harness import interleave, print_machine, print_table
from torch.utils.data import DataLoader, Dataset

import reelfeed as rf
from reelfeed.cache import Stored
from reelfeed.cache.folder import CacheFolder
from reelfeed.cache.index import Index
from reelfeed.cache.keys import make_keys
from reelfeed.cache.manifest import Contents, write_manifest
from reelfeed.cache.writer import ShardWriter
from reelfeed.families import TextPadding

os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"
import litdata

# name: latent shape, samples, batch size
WORKLOADS = {"video": ((16, 21, 60, 104), 200, 4), "image": ((16, 1, 64, 64), 400, 16)}
# name: the length that texts are padded to. A denoiser that takes a mask needs only the batch's longest.
PADDINGS = {"512": 512, "longest": None}
PT, SAFETENSORS, LITDATA, MEMCPY = ".pt files", "safetensors files", "litdata", "memcpy of the payload"
NEMO = "NeMo's way: .pt files stored padded, 2 workers"  # The only reader that is not on equal terms.
CHECKED, UNCHECKED = "reelfeed", "reelfeed, checksums off"  # No other reader here checks what it reads.
MOST_COST_OF_CHECKING = 0.4
LEAST_SPEED_UP = 1.3  # over litdata


def make_samples(shape, count):
    generator = torch.Generator().manual_seed(0)

    def noise(*size):  # Any bits will do, and whole numbers are drawn fastest.
        return torch.randint(2**14, size, generator=generator, dtype=torch.int16).view(torch.bfloat16)

    lengths = torch.randint(40, 121, (count,), generator=generator).tolist()
    return [{"latents": noise(*shape), "text_embeds": noise(length, 4096)} for length in lengths]


def collate(samples, length):
    texts = [sample["text_embeds"] for sample in samples]
    padded = texts[0].new_empty(len(texts), length or max(map(len, texts)), 4096)
    for row, text in zip(padded, texts, strict=True):
        row[: len(text)], row[len(text) :] = text, 0
    return {"latents": torch.stack([sample["latents"] for sample in samples]), "text_embeds": padded}


def write_caches(folder, samples):
    """One cache, with a manifest for each padding. Returns their names."""
    cache, count = CacheFolder.create(folder), len(samples)
    keys = {
        name: make_keys({"field": name}, [b"%d" % index for index in range(count)]) for name in samples[0]
    }
    with ShardWriter(cache, {}) as writer:
        for name, field_keys in keys.items():
            for key, sample in zip(field_keys, samples, strict=True):
                writer.add(key.tobytes(), {name: Stored.of(sample[name])})
    _, t, h, w = samples[0]["latents"].shape
    data = rf.synthetic.latents([(4 * t - 3, 8 * h, 8 * w)] * count, model="wan2.1-t2v")
    for length in PADDINGS.values():
        padding = {"text_embeds": TextPadding(length, None if length else "text_mask")}
        contents = Contents(
            spec=dataclasses.replace(data.spec, text_padding=padding),
            buckets=data.buckets,
            columns={"bucket_ids": data.bucket_ids, "repeats": data.repeats, "held_out": data.held_out},
            slots={"latents": (keys["latents"], None), "texts": (keys["text_embeds"], None)},
            empty_text=None,
            descriptions=pa.table({"path": list(map(str, range(count)))}),
        )
        yield write_manifest(Index(cache), contents)


def build(folder, samples):
    names = folder / "manifest-names.txt"
    if not names.exists():
        (folder / "litdata").mkdir(parents=True)
        chunks = litdata.streaming.Cache(str(folder / "litdata"), chunk_bytes="256MB")
        for index, sample in enumerate(samples):
            chunks[index] = {name: tensor.view(torch.int16) for name, tensor in sample.items()}
            safetensors.torch.save_file(sample, folder / f"{index}.safetensors")
            torch.save(sample, folder / f"{index}.pt")
            padded = {name: tensor[0] for name, tensor in collate([sample], 512).items()}
            torch.save(padded, folder / f"{index}.padded")
        chunks.done()
        chunks.merge()
        names.write_text(" ".join(write_caches(folder / "cache", samples)))
        os.sync()
    return dict(zip(PADDINGS, names.read_text().split(), strict=True))


class Files(Dataset):
    def __init__(self, paths, load):
        self.paths, self.load = sorted(paths), load

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return self.load(self.paths[index])


class PlainCopy:
    """The floor: each sample's bytes, from memory, into a buffer that is used again."""

    def __init__(self, samples, batch_size):
        self.payloads = [
            torch.cat([each.flatten() for each in sample.values()]).view(torch.uint8).numpy()
            for sample in samples
        ]
        self.buffer = np.ones((batch_size, max(map(len, self.payloads))), np.uint8)

    def __iter__(self):
        for count, index in enumerate(np.random.default_rng().permutation(len(self.payloads))):
            self.buffer[count % len(self.buffer), : len(self.payloads[index])] = self.payloads[index]
            yield


def make_loaders(folder, samples, batch_size):
    """By name and padding."""
    manifests = build(folder, samples)
    load = functools.partial(torch.load, weights_only=True)
    loaders = {
        (NEMO, "512"): DataLoader(
            Files(folder.glob("*.padded"), load), batch_size, shuffle=True, num_workers=2
        ),
        (MEMCPY, "none"): PlainCopy(samples, batch_size),
    }
    for padding, length in PADDINGS.items():
        options = {"batch_size": batch_size, "collate_fn": functools.partial(collate, length=length)}
        files = Files(folder.glob("*.safetensors"), safetensors.torch.load_file)
        loaders[SAFETENSORS, padding] = DataLoader(files, shuffle=True, **options)
        files = Files(folder.glob("*.pt"), functools.partial(load, mmap=True))
        loaders[PT, padding] = DataLoader(files, shuffle=True, **options)
        chunks = litdata.StreamingDataset(str(folder / "litdata"), shuffle=True)
        loaders[LITDATA, padding] = litdata.StreamingDataLoader(chunks, **options)
        for name, checksums in ((CHECKED, True), (UNCHECKED, False)):
            cache = rf.Cache(folder / "cache", manifests[padding], checksums=checksums)
            loaders[name, padding] = rf.Loader(cache, batch_size=batch_size)
    return loaders


def cpu_seconds():
    workers = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + workers.ru_utime + workers.ru_stime


def time_pass(loader):
    """CPU and wall seconds of one pass."""
    cpu_start, start = cpu_seconds(), time.perf_counter()
    for _ in loader:
        pass
    return cpu_seconds() - cpu_start, time.perf_counter() - start


def compare(loaders, count, rounds, forking_process):
    runs = {name: [] for name in loaders}

    def read(name):
        if name[0] == NEMO:
            runs[name].append(forking_process.submit(time_pass, loaders[name]).result())
        else:
            runs[name].append(time_pass(loaders[name]))

    interleave({name: functools.partial(read, name) for name in loaders}, 1 + rounds)
    runs = {name: each[1:] for name, each in runs.items()}  # The first epoch warms up.
    cpu_ms = {name: 1000 * statistics.median(cpu for cpu, _ in runs[name]) / count for name in loaders}
    rows = []
    for (name, padding), own_ms in sorted(cpu_ms.items(), key=lambda item: (item[0][1], -item[1])):
        note = ""
        if name in (PT, SAFETENSORS, LITDATA):
            ratio = own_ms / cpu_ms[UNCHECKED, padding]
            note = f"reelfeed is {own_ms / cpu_ms[CHECKED, padding]:.2f}x, and unchecked {ratio:.2f}x"
            if name == LITDATA:
                note += f"; {LEAST_SPEED_UP}x: {'met' if ratio >= LEAST_SPEED_UP else 'MISSED'}"
        elif name == CHECKED:
            cost = own_ms / cpu_ms[UNCHECKED, padding] - 1
            verdict = "met" if cost <= MOST_COST_OF_CHECKING else "MISSED"
            note = f"checking costs {cost:.0%}; {MOST_COST_OF_CHECKING:.0%}: {verdict}"
        elif name == UNCHECKED:
            share = cpu_ms[MEMCPY, "none"] / own_ms
            note = f"{share:.0%} of memcpy; aim of 80%: {'met' if share >= 0.8 else 'not reached'}"
        rate = count / statistics.median(wall for _, wall in runs[name, padding])
        rows.append([name, padding, f"{own_ms:.3f}", f"{rate:,.0f}", note])
    print_table(["Reader", "Text padded to", "CPU ms per sample", "Samples per second", "In CPU time"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", help="Keeps the data, 9 GB, for the next run.")
    parser.add_argument("--build-only", action="store_true")
    parser.add_argument("--only", choices=WORKLOADS)
    parser.add_argument("--rounds", type=int, default=5)
    flags = parser.parse_args()
    torch.set_num_threads(1)  # More threads only add CPU time to the copies of the other readers.
    print_machine("torch", "safetensors", "litdata")
    # A fork makes every buffer of its parent fault once more, which would slow the other readers.
    with tempfile.TemporaryDirectory() as temporary, ProcessPoolExecutor(1) as forking_process:
        forking_process.submit(torch.set_num_threads, 1).result()
        for name in [flags.only] if flags.only else WORKLOADS:
            shape, count, batch_size = WORKLOADS[name]
            loaders = make_loaders(
                Path(flags.folder or temporary, name), make_samples(shape, count), batch_size
            )
            if not flags.build_only:
                print(f"{name.capitalize()}: {count} latents of {shape}, in batches of {batch_size}\n")
                compare(loaders, count, flags.rounds, forking_process)


if __name__ == "__main__":
    main()
