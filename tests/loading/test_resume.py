import itertools
import json
import shutil

import pytest

import reelfeed as rf
from support.latents import SPEC, made_up, some_shapes, spec_with, summary, write_cache

DATA = made_up(some_shapes(19))
MIX = rf.mix([DATA, made_up(some_shapes(4, seed=1))], weights=[2, 1], samples_per_epoch=15)


def resumed(state, data=DATA, **options):
    loader = rf.Loader(data, **options)
    loader.load_state_dict(json.loads(json.dumps(state)))
    return loader


def take(loader, count):
    return [summary(batch) for batch in itertools.islice(loader, count)]


def visits(loaders):
    """For each step that is left, all ranks' visits and their weights in the loss."""
    return [
        sorted(
            (seed, dataset_id, index, round(weight / len(loaders), 6))
            for batch in itertools.chain(*step)
            for index, dataset_id, seed, weight in zip(*summary(batch)[3:], strict=True)
            if index >= 0
        )
        for step in zip(*(list(loader.steps()) for loader in loaders), strict=True)
    ]


@pytest.mark.parametrize("data", [DATA, MIX], ids=["one", "mix"])
@pytest.mark.parametrize(
    "options", [{"batch_size": 2}, {"batch_size": 2, "drop_last": True}, {"batch_tokens": 40, "pack": True}]
)
def test_a_state_from_after_any_batch_gives_the_rest_of_the_pass(data, options):
    options = {"batches_per_step": 4, "rank": 1, "world_size": 2, "epochs": 3, **options}
    loader = rf.Loader(data, **options)
    length, states, batches = len(loader), [loader.state_dict()], []
    for batch in loader:
        states.append(loader.state_dict())
        batches.append(summary(batch))
    assert len(batches) == length and [batch[0] for batch in batches] == [at // 2 for at in range(length)]
    for count, state in enumerate(states[:-1]):
        again = resumed(state, data, **options)
        assert len(again) == length and take(again, None) == batches[count - count % 2 :]
        assert again.state_dict() == states[-1]


def test_a_run_resumed_after_every_step_loses_no_epoch():
    state, batches = rf.Loader(DATA, batch_size=3).state_dict(), []
    for _ in range(25):
        loader = resumed(state, batch_size=3)
        batches += take(loader, 1)
        state = loader.state_dict()
    assert batches == take(rf.Loader(DATA, batch_size=3, epochs=None), 25) and batches[-1][1] >= 2


@pytest.mark.parametrize("data", [DATA, MIX], ids=["one", "mix"])
def test_a_state_resumes_on_any_number_of_ranks(data):
    def ranks(world_size):
        return [rf.Loader(data, rank=rank, world_size=world_size, epochs=3) for rank in range(world_size)]

    expected, stopped = visits(ranks(4)), ranks(4)
    for loader in stopped:
        take(loader, 2)
    (state,) = {json.dumps(loader.state_dict()) for loader in stopped}
    for world_size in (1, 2, 3, 8):
        loaders = ranks(world_size)
        for loader in loaders:
            loader.load_state_dict(json.loads(state))
        assert json.dumps(loaders[-1].state_dict()) == state and visits(loaders) == expected[2:]


def test_each_pass_goes_on_from_the_last_complete_step():
    options = {"batch_size": 2, "batches_per_step": 3}
    expected, loader = take(rf.Loader(DATA, epochs=2, **options), None), rf.Loader(DATA, **options)
    length = len(loader)
    assert take(loader, 5) == expected[:5]
    assert take(loader, None) == expected[3:length]
    assert take(loader, None) == expected[length:]
    assert [batch[3] for batch in expected[:length]] != [batch[3] for batch in expected[length:]]


@pytest.mark.parametrize("data", [DATA, MIX], ids=["one", "mix"])
def test_set_epoch_jumps(data):
    expected = [batch for batch in take(rf.Loader(data, batch_size=3, epochs=6), None) if batch[1] >= 4]
    loader = rf.Loader(data, batch_size=3, epochs=2)
    for count in (2, None, None):
        loader.set_epoch(4)
        assert take(loader, count) == expected[:count]
    with pytest.raises(rf.ReelfeedError, match="-1"):
        loader.set_epoch(-1)


def test_set_epoch_does_not_rewind_a_state_just_loaded():
    loader = rf.Loader(DATA)
    take(loader, 7)
    again = resumed(loader.state_dict())
    again.set_epoch(0)
    assert take(again, None) == take(loader, None)


def test_a_loop_that_resumes_with_the_number_of_a_finished_epoch_gets_the_next():
    state, label, batches = rf.Loader(DATA, batch_size=6).state_dict(), 0, []
    while len(batches) < 25:  # It is stopped after each step, before it can count the epoch.
        loader = resumed(state, batch_size=6)
        loader.set_epoch(label)
        batches += take(loader, 1)
        state = loader.state_dict()
    take(loader, None if state["step_in_epoch"] else 0)
    assert batches == take(rf.Loader(DATA, batch_size=6, epochs=None), 25)
    loader.set_epoch(label + 1)
    assert take(loader, 1)[0][1] == batches[-1][1] + 1


@pytest.mark.parametrize("start", [iter, rf.Loader.steps])
def test_an_error_comes_again_and_is_never_taken_for_the_end(start):
    loader = rf.Loader(DATA, collate=lambda batch: 1 / (batch["step"] - 1))
    batches = start(loader)
    next(batches)
    for _ in range(2):
        with pytest.raises(ZeroDivisionError):
            next(batches)
    assert loader.state_dict()["step"] == 1


def test_an_endless_run_can_be_given_an_end():
    endless = rf.Loader(DATA, epochs=None)
    with pytest.raises(TypeError, match="no end"):
        len(endless)
    take(endless, 40)
    assert take(resumed(endless.state_dict(), epochs=4), None) == take(endless, 4 * 19 - 40)


def test_a_state_brings_its_own_step(caplog):
    state = rf.Loader(DATA, world_size=4).state_dict()
    assert len(next(resumed(state, batches_per_step=2).steps())) == 4
    assert "brings `batches_per_step=4`, in place of 2" in caplog.text


def test_a_state_stays_under_a_kilobyte():
    data = rf.mix([DATA] * 300, weights=[1 / 3] * 300)
    assert len(json.dumps(rf.Loader(data, seed=2**64 - 1, batch_tokens=10**9).state_dict(), indent=2)) < 1024


def test_a_state_outlives_a_move_of_its_cache(tmp_path):
    loader = rf.Loader(write_cache(tmp_path / "old", some_shapes(5)))
    take(loader, 2)
    state, rest = loader.state_dict(), take(loader, None)
    shutil.move(tmp_path / "old", tmp_path / "new")
    assert take(resumed(state, rf.Cache(tmp_path / "new"), num_threads=2), None) == rest


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"seed": 1}, "settings: seed was 0 and is now 1\\."),
        ({"batch_size": 2, "shuffle": False}, "batch_size was 1 and is now 2; shuffle was True"),
        ({"loss_mean": "token"}, "loss_mean was 'step'"),
        ({"data": made_up(some_shapes(20))}, "data was '19 samples.* now '20 samples"),
        ({"data": made_up(some_shapes(19, seed=5))}, "data was"),
        ({"data": made_up(some_shapes(19), spec_with(cost=SPEC.cost._replace(per_token=1)))}, "data was"),
        ({"data": rf.mix([DATA], repeats=[2])}, "repeats was None and is now '2'"),
    ],
)
def test_a_state_of_other_data_or_settings_is_refused(changes, message):
    with pytest.raises(rf.ReelfeedError, match=message):
        resumed(rf.Loader(DATA).state_dict(), **changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 3}, "Upgrade reelfeed"),
        ({"version": 2}, "damaged"),
        ({"schedule_version": 2}, "version 2 of the schedule"),
        ({"epoch": -1}, "damaged: its epoch is -1"),
        ({"step": "3"}, "damaged: its step is '3'"),
        ({"balance_ranks": 0}, "damaged"),
        ({"step_in_epoch": 19}, "damaged"),
    ],
)
def test_a_newer_or_damaged_state_is_refused_and_changes_nothing(changes, message):
    loader = rf.Loader(DATA)
    take(loader, 3)
    before = loader.state_dict()
    for state, expected in (
        (rf.Loader(DATA).state_dict() | changes, message),
        ({}, "damaged"),
        ("{}", "not a str"),
    ):
        with pytest.raises(rf.ReelfeedError, match=expected):
            loader.load_state_dict(state)
    assert loader.state_dict() == before
