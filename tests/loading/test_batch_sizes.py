"""A batch size for each dataset of a mix."""

import itertools

import pytest

import reelfeed as rf
from reelfeed.loading.mixing import Mix

MODEL = "tiny:wan2.1-t2v"


def datasets(*counts):
    return tuple(
        rf.synthetic.latents([(1, 32, 32)] * count, MODEL, seed=seed) for seed, count in enumerate(counts)
    )


def rows(batches):
    return [
        list(zip(each["dataset_id"].tolist(), each["sample_id"].tolist(), strict=True)) for each in batches
    ]


@pytest.mark.parametrize("own", [{"batch_size": 2}, {"batch_tokens": 8}])
def test_each_has_its_size_though_their_shapes_are_the_same(own):
    batches = rows(rf.Loader(Mix(datasets(8, 6, 4), batch_sizes=(4, 3, None)), **own))
    assert (
        sorted([owner for owner, _ in batch] for batch in batches)
        == [[0] * 4] * 2 + [[1] * 3] * 2 + [[2] * 2] * 2
    )
    assert len({row for batch in batches for row in batch}) == 18


def test_other_sizes_in_mid_epoch_neither_lose_nor_repeat_a_sample():
    first = rf.Loader(Mix(datasets(12, 9), batch_sizes=(4, 2)))
    seen = rows(itertools.islice(first, 3))
    second = rf.Loader(Mix(datasets(12, 9), batch_sizes=(1, 3)))
    with pytest.raises(rf.ReelfeedError, match="batch_sizes was '4, 2'"):
        second.load_state_dict(first.state_dict())
    second.load_state_dict(first.state_dict(), allow_changes=True)
    every = sorted(row for batch in seen + rows(second) for row in batch)
    assert every == [(owner, number) for owner, count in enumerate((12, 9)) for number in range(count)]


def test_packing_is_refused():
    with pytest.raises(rf.SettingsError, match="none can have a batch size"):
        rf.Loader(Mix(datasets(2, 2), batch_sizes=(2, 1)), pack=True)
