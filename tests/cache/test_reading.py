"""Descriptions in any order, and tensors that are checked piece by piece."""

import numpy as np
import psutil
import pyarrow.parquet as pq
import pytest
import torch

import reelfeed as rf
from reelfeed.cache import manifest
from reelfeed.errors import DamagedError
from support.latents import random_samples, write_cache


def test_each_row_group_is_unpacked_once_on_a_machine(tmp_path, monkeypatch):
    monkeypatch.setenv("REELFEED_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(manifest, "ROWS_PER_GROUP", 4)
    location = write_cache(tmp_path / "cache", [(1, 16, 16)] * 38).location
    unpacked, read = [], pq.ParquetFile.read_row_group
    monkeypatch.setattr(
        pq.ParquetFile, "read_row_group", lambda *a, **k: unpacked.append(a[1]) or read(*a, **k)
    )
    batches = np.random.default_rng(0).integers(38, size=(30, 5)).tolist()

    def count_unpacking():
        unpacked.clear()
        cache, open_files = rf.Cache(location), len(psutil.Process().open_files())
        for ids in [*batches, []]:
            assert [row["captions"] for row in cache.describe(ids)] == [[f"caption {i}.0"] for i in ids]
        assert len(psutil.Process().open_files()) == open_files
        return len(unpacked)

    assert count_unpacking() == 10
    assert count_unpacking() == 4  # Those are kept in memory alone.
    for entry in (tmp_path / "home").rglob("*.memo"):
        entry.write_bytes(entry.read_bytes().replace(b"caption 1", b"caption 2").replace(b"clip", b"slip"))
    assert count_unpacking() == 10
    (tmp_path / "file").touch()
    monkeypatch.setenv("REELFEED_HOME", str(tmp_path / "file"))
    assert count_unpacking() > 10


@pytest.mark.parametrize("place", [0.1, 0.5, 0.99])
def test_damage_to_any_piece_of_a_large_tensor_is_found(tmp_path, place):
    samples = random_samples(shapes := [(9, 1600, 1600)])
    (batch,) = rf.Loader(write_cache(tmp_path, shapes, samples))
    assert torch.equal(batch["latents"][0], samples[0]["latents"][0]["latents"])
    (shard,) = (tmp_path / "shards").iterdir()
    data = bytearray(shard.read_bytes())
    data[int(place * len(data))] ^= 1
    shard.write_bytes(data)
    with pytest.raises(DamagedError):
        list(rf.Loader(rf.Cache(tmp_path)))
