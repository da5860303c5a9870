"""`rf.Dataset` in the loader. Its worker processes are in test_worker_processes.py."""

import json
import re
import threading
from pathlib import Path

import numpy as np
import pytest
import torch

import reelfeed as rf
from reelfeed.loading import item_buckets

RANDOM = np.random.default_rng(0)
LENGTHS = np.clip(RANDOM.lognormal(5.5, 0.8, 1500), 1, 2001).astype(int)
COST = RANDOM.lognormal(0, 1, 1500)
SHAPES = np.array([[1, 64, 64], [1, 64, 100], [9, 32, 32]])[RANDOM.integers(3, size=1500)]


def dataset(**options):
    return rf.Dataset(range(1500), **options)


def real_items(batches):
    return [
        item
        for batch in batches
        for item, i in zip(batch["items"], batch["sample_id"], strict=True)
        if i >= 0
    ]


@pytest.mark.parametrize(
    "sizes", [{}, {"lengths": LENGTHS}, {"cost": COST}, {"lengths": LENGTHS, "cost": COST}]
)
def test_batch_size_gives_full_batches_and_each_item_once(sizes):
    batches = list(rf.Loader(dataset(**sizes), 50))
    assert sorted(real_items(batches)) == list(range(1500)) != real_items(batches)
    for batch in batches:
        assert batch["items"] == batch["sample_id"].tolist() and len(batch["items"]) == 50
        assert "cu_seqlens" not in batch


@pytest.mark.parametrize("cost", [None, COST])
def test_packs_are_full_and_say_where_items_lie(cost):
    batches = list(rf.Loader(dataset(lengths=LENGTHS, cost=cost), batch_tokens=8192, pack=True))
    assert sorted(real_items(batches)) == list(range(1500))
    assert len(batches) <= -(-LENGTHS.sum() // 8192) + 1
    for batch in batches:
        assert batch["cu_seqlens"].dtype == torch.int32 and batch["cu_seqlens"][-1] <= 8192
        assert batch["cu_seqlens"].tolist() == [0, *LENGTHS[batch["items"]].cumsum()]


def test_a_budget_holds_after_padding_and_every_token_weighs_the_same():
    batches = list(rf.Loader(dataset(lengths=LENGTHS), batch_tokens=2001, loss_mean="token"))
    assert sorted(real_items(batches)) == list(range(1500))
    padded = [len(batch["items"]) * LENGTHS[batch["items"]].max() for batch in batches]
    assert max(padded) <= 2001 == LENGTHS.max() and sum(padded) < 1.06 * LENGTHS.sum()
    for batch in batches:
        expected = LENGTHS[batch["items"]] * len(batches) / LENGTHS.sum()
        assert batch["weight"].numpy() == pytest.approx(expected, rel=1e-5)


def test_shapes_are_kept_apart_unless_they_are_packed():
    data = dataset(shapes=SHAPES, cost=lambda shapes: shapes.prod(axis=1))
    for batch in rf.Loader(data, 32):
        assert len(np.unique(SHAPES[batch["items"]], axis=0)) == 1
    tokens = {(1, 64, 64): 16, (1, 64, 100): 28, (9, 32, 32): 36}
    for batch in rf.Loader(data, batch_tokens=1000, pack=True):
        assert batch["cu_seqlens"].diff().tolist() == [tokens[tuple(SHAPES[i])] for i in batch["items"]]


@pytest.mark.parametrize(
    "options", [{"batch_size": 1}, {"batch_size": 4}, {"batch_tokens": 2001, "pack": True}]
)
def test_ranks_are_balanced_by_the_given_cost(options):
    def idle_share(data):
        steps = rf.Loader(data, world_size=4, **options).preview()
        costs = [[COST[ids].sum() for ids in step] for step in steps]
        return 1 - COST.sum() / sum(4 * max(step) for step in costs)

    assert (
        idle_share(dataset(lengths=LENGTHS, cost=COST)) < 0.07 < 0.15 < idle_share(dataset(lengths=LENGTHS))
    )


def test_a_mix_resumes_on_another_number_of_ranks():
    def loaders(world_size):
        data = rf.mix([dataset(lengths=LENGTHS), rf.Dataset(range(-90, 0), lengths=[70] * 90)], [2, 1], 270)
        options = {"batch_tokens": 4096, "pack": True, "world_size": world_size}
        return [rf.Loader(data, rank=rank, **options) for rank in range(world_size)]

    def steps(ranks):
        for step in zip(*(loader.steps() for loader in ranks), strict=True):
            yield sorted(real_items(batch for batches in step for batch in batches))

    whole, before, after = list(steps(loaders(2))), loaders(2), loaders(3)
    assert sorted(item for step in whole for item in step if item < 0) == list(range(-90, 0))
    first = next(steps(before))
    for loader in after:
        loader.load_state_dict(json.loads(json.dumps(before[0].state_dict())))
    assert [first, *steps(after)] == whole


@pytest.mark.parametrize(
    "change",
    [{"version": "v2"}, {"version": None}, {"lengths": LENGTHS[::-1]}, {"cost": COST}, {"holdout": 0.1}],
)
def test_other_data_does_not_share_a_state(change):
    options = {"lengths": LENGTHS, "version": "v1"}
    state = rf.Loader(dataset(**options)).state_dict()
    rf.Loader(dataset(lengths=LENGTHS.tolist(), version="v1")).load_state_dict(state)
    with pytest.raises(rf.ReelfeedError, match="other data"):
        rf.Loader(dataset(**options | change)).load_state_dict(state)


def test_the_holdout_stays_as_the_data_grows():
    def load(size, split):
        return set(real_items(rf.Loader(rf.Dataset(range(size), holdout=0.2), 500, split=split)))

    held_out = load(1000, "holdout")
    assert 160 < len(held_out) < 240 and load(1000, "train") == set(range(1000)) - held_out
    assert load(1500, "holdout") & set(range(1000)) == held_out


def test_many_distinct_values_share_few_buckets():
    lengths, cost = RANDOM.permutation(200_000).astype(np.int32) + 1, RANDOM.random(200_000, np.float32)
    bits = item_buckets.choose_precision(lengths, cost)
    rounded = item_buckets.round_lengths(lengths, bits.length), item_buckets.round_cost(cost, bits.cost)
    assert (lengths <= rounded[0]).all() and (rounded[0] < lengths * 1.02).all()
    assert (abs(rounded[1] - cost) <= cost / 8).all()
    columns, ids = item_buckets.number_rows(rounded)
    assert len(columns[0]) == len(set(zip(*(each.tolist() for each in rounded), strict=True))) <= 20_000
    assert all((column[ids] == each).all() for column, each in zip(columns, rounded, strict=True))


class Faulty:
    def __len__(self):
        return 12

    def __getitem__(self, index):
        if index == 7:
            raise KeyError("no such row")
        return index


class FaultyInBulk(Faulty):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


@pytest.mark.parametrize("items", [Faulty(), FaultyInBulk()])
@pytest.mark.parametrize("readers", [{}, {"num_threads": 2}, {"num_workers": 1}])
def test_an_item_that_raises_is_named(items, readers, caplog):
    data = rf.Dataset(items, lengths=range(1, 13))
    loader = rf.Loader(data, 4, **readers)
    with pytest.raises(rf.ReelfeedError, match=r"Item 7 of .* raised KeyError\('no such row'\)") as caught:
        list(loader)
    assert isinstance(caught.value.__cause__, KeyError) or "in __getitem__" in caught.value.__notes__[0]
    loader.close()

    loader = rf.Loader(data, 4, pack=True, max_failures=1, **readers)
    batches = list(loader)
    loader.close()
    assert sorted(real_items(batches)) == [index for index in range(12) if index != 7]
    assert sum((batch["weight"] == 0).sum() for batch in batches) == loader.stats()["failures"] == 1
    assert all(batch["cu_seqlens"].diff().tolist() == [i + 1 for i in batch["items"]] for batch in batches)
    assert "Item 7 of" in caplog.text


def test_items_are_read_on_one_thread_unless_more_are_asked_for():
    class Items(Faulty):
        def __getitem__(self, index):
            meeting.wait(10)
            return threading.get_ident()

    meeting = threading.Barrier(1)
    assert len(set(real_items(rf.Loader(rf.Dataset(Items()), 3)))) == 1
    meeting = threading.Barrier(3)
    assert len(set(real_items(rf.Loader(rf.Dataset(Items()), 3, num_threads=3)))) == 3


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ({"items": iter("abc")}, {}, "got a str_.*iterator"),
        ({"items": "footage/"}, {}, "use rf.scan"),
        ({"items": []}, {}, "got 0"),
        ({"lengths": [1, 2]}, {}, r"3 items need \(3,\)"),
        ({"lengths": [1, 0, 2]}, {}, "item 1 has 0"),
        ({"lengths": [1, 2, 2.5]}, {}, "item 2 has 2.5"),
        ({"lengths": [1, None, 2]}, {}, "a number in every place"),
        ({"lengths": [1, 2, 3], "shapes": SHAPES[:3]}, {}, "only one"),
        ({"shapes": [[1, 8, 8], [1, 8], [1, 8, 8]]}, {}, "must be an array"),
        ({"cost": [1, np.nan, 2]}, {}, "item 1 has nan"),
        ({"cost": len}, {}, "needs `lengths` or `shapes`"),
        ({}, {"batch_tokens": 8}, "`batch_tokens` needs each item's size"),
        ({}, {"pack": True}, "`pack` needs"),
        ({"lengths": [1, 2, 3]}, {"base_resolution": 64}, "each item's area"),
        ({"lengths": [9, 12, 3]}, {"batch_tokens": 8}, "2 of the items .* item 1, has 12 tokens"),
        ({}, {"num_workers": 1, "num_threads": 1}, "only one"),
        ({}, {"caption_dropout": 0.1}, "no option `caption_dropout`"),
    ],
)
def test_what_cannot_work_is_refused(arguments, options, message):
    with pytest.raises(rf.SettingsError, match=message):
        rf.Loader(rf.Dataset(**{"items": list("abc")} | arguments), **options)


def test_a_mix_of_shapes_and_lengths_is_refused_where_its_batches_would_be_short():
    data = rf.mix([dataset(lengths=LENGTHS), dataset(shapes=SHAPES)])
    with pytest.raises(rf.SettingsError, match="same kind of size"):
        rf.Loader(data, 50)
    assert {len(batch["items"]) for batch in rf.Loader(data, 50, pack=True)} == {50}


def test_the_manuals_examples_run(capsys):
    page = (Path(__file__).parents[2] / "docs/own-dataset.md").read_text("utf-8")
    exec("\n".join(re.findall(r"^```python\n(.*?)^```$", page, re.MULTILINE | re.DOTALL)), {})
    assert sum(map(int, re.findall(r"Size\(\[(\d+)", capsys.readouterr().out))) == sum(range(20, 500))
