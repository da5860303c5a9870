"""`full_batches`: only real samples, for loops that ignore `weight`."""

import json
from collections import Counter

import pytest
import torch

import reelfeed as rf
from support.latents import made_up, some_shapes, summary
from support.media import write_image

DATA = made_up([*some_shapes(22), (1, 16, 16)])  # The last is alone in its bucket.


def on_ranks(data, world_size, **options):
    return [
        rf.Loader(data, 4, full_batches=True, rank=rank, world_size=world_size, **options)
        for rank in range(world_size)
    ]


@pytest.mark.parametrize("options", [{}, {"pack": True}, {"batches_per_step": 4}, {"shuffle": "shards"}])
def test_every_batch_is_full_and_the_repeats_are_counted(options):
    loaders = on_ranks(DATA, 3, **options)
    batches = [batch for loader in loaders for batch in loader]
    assert {batch["sample_id"].shape for batch in batches} == {(4,)}
    counts = Counter(torch.cat([batch["sample_id"] for batch in batches]).tolist())
    assert sorted(counts) == list(range(23))
    assert len(torch.cat([batch["seed"] for batch in batches]).unique()) == counts.total()
    totals = {
        key: sum(loader.stats()[key] for loader in loaders) for key in ("samples", "repeats", "fillers")
    }
    assert totals == {"samples": 23, "repeats": counts.total() - 23, "fillers": 0}
    assert sum(batch["weight"].sum() for batch in batches if batch["step"] == 0) == pytest.approx(3)
    for batch in batches:
        ids = batch["sample_id"].tolist()
        choices = 23 if "pack" in options else (DATA.bucket_ids == DATA.bucket_ids[ids[0]]).sum()
        assert len(set(ids)) == min(4, choices)


def test_a_resumed_run_repeats_the_same_samples():
    loader, again = (on_ranks(DATA, 3, epochs=2)[2] for _ in range(2))
    batches = iter(loader)
    next(batches)
    again.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    assert list(map(summary, again)) == list(map(summary, batches))


def test_drop_last_leaves_only_a_small_bucket_to_top_up():
    [loader] = on_ranks(made_up([(1, 32, 32)] * 9 + [(1, 16, 16)]), 1, drop_last=True)
    assert [len(batch["latents"]) for batch in loader] == [4, 4, 4]
    assert (loader.stats()["repeats"], loader.stats()["dropped"]) == (3, 1)


@pytest.mark.parametrize("batch_size", [1, 4])
def test_a_real_sample_replaces_one_that_fails(batch_size, tmp_path, caplog):
    files = [write_image(tmp_path / f"{number}.png", 32, 32, tint=number) for number in range(4)]
    plan = rf.plan(rf.scan(tmp_path, scan_workers=1), height=32, width=32)
    expected = {batch["sample_id"].item(): batch["pixels"][0].clone() for batch in rf.Loader(plan)}
    for file in files[:3]:
        file.write_bytes(b"damaged")
    loader = rf.Loader(plan, batch_size, full_batches=True, max_failures=4)
    for batch in loader:
        assert batch["sample_id"].tolist() == [3] * batch_size and batch["weight"].all()
        assert batch["sample_key"].tolist() == [plan.sample_keys[3]] * batch_size
        assert all(torch.equal(pixels, expected[3]) for pixels in batch["pixels"])
    assert [loader.stats()[key] for key in ("samples", "failures", "repeats")] == [1, 3, 3]
    assert caplog.text.count("A repeat stands in") == 3 and "2.png" in caplog.text

    files[3].unlink()
    with pytest.raises(rf.ReelfeedError, match=r"no sound sample.*png"):
        list(loader)


@pytest.mark.parametrize("options", [{"batch_tokens": 99}, {"loss_mean": "token"}, {"pad_multiple": 8}])
def test_what_cannot_be_full_is_refused(options):
    with pytest.raises(rf.SettingsError, match=f"`full_batches` does not go with `{next(iter(options))}`"):
        rf.Loader(DATA, full_batches=True, pack=True, **options)
