"""Caches of made-up tensors, written with no model, and the mix of shapes that the benchmarks use."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pyarrow as pa

from reelfeed.cache import Cache, Stored
from reelfeed.cache.folder import CacheFolder
from reelfeed.cache.index import Index
from reelfeed.cache.keys import make_keys
from reelfeed.cache.manifest import Contents, write_manifest
from reelfeed.cache.writer import ShardWriter
from reelfeed.families import Cost, ModelSpec, TextPadding
from reelfeed.synthetic.latent_samples import SyntheticLatents

REPOSITORY = Path(__file__).parents[2]
SPEC = ModelSpec(
    family="made-up",
    latent_channels=3,
    space_ratio=8,
    time_ratio=4,
    patch=(1, 2, 2),
    pixel_multiple=16,
    fps=16,
    default_resolution=64,
    cost=Cost(4 * 512 * 1536**2, 2 * (6 * 1536**2 + 2 * 1536 * 8960) + 4 * 512 * 1536, 4 * 1536),
    text_shapes={"text_embeds": (-1, 4)},
    text_padding={"text_embeds": TextPadding(12)},
)
SHAPES = [(1, 32, 48), (1, 64, 32), (5, 32, 32), (9, 48, 64)]


def spec_with(**changes):
    return dataclasses.replace(SPEC, **changes)


def some_shapes(count, seed=0):
    return np.array(SHAPES)[np.random.default_rng(seed).integers(len(SHAPES), size=count)]


def typical_shapes(count, seed=0):
    rows = np.array(json.loads((REPOSITORY / "benchmarks" / "mixed.json").read_text())["shapes"])
    chosen = np.random.default_rng(seed).choice(len(rows), count, p=rows[:, 3] / rows[:, 3].sum())
    return rows[chosen, :3].astype(np.int64)


def made_up(shapes, spec=SPEC):
    return SyntheticLatents(np.array(shapes), spec, seed=0)


def random_samples(shapes, spec=SPEC, variants=1, seed=0):
    """For each shape, its entries by slot. Each slot has a list of {field: tensor}."""
    import torch

    generator = torch.Generator().manual_seed(seed)

    def text():
        length = int(torch.randint(1, 10, (), generator=generator))
        return {
            name: torch.randn([length if size == -1 else size for size in shape], generator=generator)
            for name, shape in spec.text_shapes.items()
        }

    def latents(shape):
        fields = spec.latent_fields(*map(int, shape))
        return {name: torch.randn(size, generator=generator) for name, size in fields.items()}

    return [{"latents": [latents(shape)], "texts": [text() for _ in range(variants)]} for shape in shapes]


def write_cache(folder, shapes, samples=None, spec=SPEC, empty_text=None, descriptions=(), **columns):
    """Sample i is called `clip{i}.mp4`, and its captions `caption {i}.{variant}`."""
    samples = samples or random_samples(shapes, spec)
    folder, count = CacheFolder.create(folder), len(samples)

    def add(writer, entry):
        stored = {name: Stored.of(tensor) for name, tensor in entry.items()}
        content = b"".join(f"{name}{each.shape}".encode() + bytes(each.data) for name, each in stored.items())
        key = make_keys({}, [content])
        if key.tobytes() not in written:
            written.add(key.tobytes())
            writer.add(key.tobytes(), stored)
        return key

    slots, written = {}, set()
    with ShardWriter(folder, {}) as writer:
        for slot in samples[0]:
            keys = np.concatenate([add(writer, entry) for sample in samples for entry in sample[slot]])
            slots[slot] = keys, np.cumsum([0] + [len(sample[slot]) for sample in samples])
        empty_key = None if empty_text is None else add(writer, empty_text)

    buckets, bucket_ids = np.unique(np.array(shapes), axis=0, return_inverse=True)
    columns = {"repeats": np.ones(count, np.int32), "held_out": np.zeros(count, bool), **columns}
    described = {
        "path": [f"clip{index}.mp4" for index in range(count)],
        "start_seconds": [0.0] * count,
        "end_seconds": [float(shape[0]) / 16 for shape in shapes],
        "captions": [
            [f"caption {i}.{k}" for k in range(len(each["texts"]))] for i, each in enumerate(samples)
        ],
        **dict(descriptions),
    }
    contents = Contents(
        spec=spec,
        buckets=buckets,
        columns={"bucket_ids": bucket_ids.reshape(-1).astype(np.int32), **columns},
        slots=slots,
        empty_text=empty_key,
        descriptions=pa.table(described),
    )
    return Cache(folder.root, write_manifest(Index(folder), contents))


def summary(batch):
    """What must be equal after a resume."""
    keys = ("sample_id", "dataset_id", "seed", "weight")
    return (batch["step"], batch["epoch"], batch["is_last_in_step"], *(batch[key].tolist() for key in keys))
