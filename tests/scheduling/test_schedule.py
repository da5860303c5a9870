import dataclasses
import hashlib
import itertools
import json
import random
from collections import Counter

import numpy as np
import pytest

from reelfeed import ReelfeedError
from reelfeed.scheduling import (
    SCHEDULE_VERSION,
    Mixture,
    Runs,
    Schedule,
    ScheduleSettings,
    Storage,
    Visits,
    Workload,
    forecast,
    uniform,
)
from support.latents import REPOSITORY, made_up, some_shapes, typical_shapes

BUDGET = 32768


def workload(shapes, **changes):
    return dataclasses.replace(made_up(shapes).workload(), **changes)


def schedule(data, world_size=1, in_buffer=None, stored_order=None, **settings):
    """With `in_buffer`, it is read in runs, through a buffer of so many samples."""
    mixture = data if isinstance(data, Mixture) else Mixture([data])
    runs = in_buffer and Runs(in_buffer << 20, [Storage(1 << 20, stored_order)] * len(mixture.workloads))
    return Schedule(mixture, ScheduleSettings(**settings), world_size, runs)


def steps_of(epoch):
    """For each step, the visits of each batch."""
    return [[epoch.batch(number)[1] for number in epoch.batches_of(step)] for step in range(epoch.num_steps)]


def ids_of(epoch):
    return [[batch.sample_ids.tolist() for batch in step] for step in steps_of(epoch)]


def flat(epoch):
    return Visits.join([visits for _, visits in epoch.cells()])


def idle_and_fill(data, steps, num_ranks):
    groups = [step[start : start + num_ranks] for step in steps for start in range(0, len(step), num_ranks)]
    cost, tokens = data.cost[data.bucket_ids], data.tokens[data.bucket_ids]
    busy = sum(num_ranks * max(cost[batch].sum() for batch in group) for group in groups)
    return 1 - cost.sum() / busy, tokens.sum() / (len(groups) * num_ranks * BUDGET)


@pytest.mark.parametrize("seed", range(150))
def test_any_schedule_visits_everything_as_often_as_it_is_due(seed, monkeypatch):
    monkeypatch.setattr("reelfeed.scheduling.schedule._LEAST_CELL_SLOTS", 16)
    draw = random.Random(seed)
    count = draw.choice([1, 2, 7, 40, 300])
    repeats = np.array([1] + [draw.choice([0, 1, 1, 3]) for _ in range(count - 1)]) if seed % 2 else None
    data = workload(typical_shapes(count, seed), repeats=repeats)
    size = draw.choice(
        [{"batch_size": draw.randint(1, 9)}, {"batch_tokens": draw.randint(BUDGET, 3 * BUDGET)}]
    )
    pack = draw.random() < 0.4
    planned = schedule(
        data,
        draw.randint(1, 9),
        pack=pack,
        shuffle=draw.random() < 0.8,
        batches_per_step=draw.choice([None, 1, 5, 8, 12]),
        balance_ranks=draw.choice([None, 1, 3, 4]),
        seed=seed,
        in_buffer=draw.choice([None, None, None, 3, 100]),
        stored_order=draw.choice([None, np.random.default_rng(seed).permutation(count)]),
        **size,
    )
    seeds = []
    for number in range(2):
        epoch = planned.epoch(number)
        steps = ids_of(epoch)
        batches = [batch for step in steps for batch in step]
        visited = np.bincount(np.concatenate(batches), minlength=count)
        assert visited.tolist() == ([1] * count if repeats is None else repeats.tolist())
        assert all(len(step) == planned.batches_per_step for step in steps[:-1])
        assert len(steps) == planned.count_steps(range(5, 6))
        for batch in batches:
            assert 0 < len(batch) <= size.get("batch_size", len(batch))
            assert data.tokens[data.bucket_ids[batch]].sum() <= size.get("batch_tokens", np.inf)
            assert pack or len(set(data.bucket_ids[batch])) == 1
        seeds += flat(epoch).seeds.tolist()
    assert len(set(seeds)) == len(seeds) and min(seeds) >= 0


@pytest.mark.parametrize(
    ("count", "num_ranks", "pack", "most_idle", "least_fill"),
    [(100_000, 64, False, 0.01, 0.8), (100_000, 64, True, 0.015, 0.99), (500, 8, False, 0.08, 0.6)],
)
def test_ranks_hardly_wait_and_the_forecast_knows_it(count, num_ranks, pack, most_idle, least_fill):
    data, settings = workload(typical_shapes(count)), ScheduleSettings(batch_tokens=BUDGET, pack=pack)
    epoch = Schedule(Mixture([data]), settings, num_ranks).epoch(0)
    idle, fill = idle_and_fill(data, [epoch.sample_ids(step) for step in range(epoch.num_steps)], num_ranks)
    assert idle < most_idle and fill > least_fill
    outlook = forecast(data, settings, num_ranks)
    assert (outlook.idle_share, outlook.fill) == pytest.approx((idle, fill))
    assert (outlook.steps_per_epoch, outlook.num_dropped) == (epoch.num_steps, 0)


@pytest.mark.parametrize("settings", [{"pack": False}, {"pack": True}, {"drop_last": True}])
def test_runs_change_the_samples_of_each_batch_but_not_its_cost(settings):
    data = workload(typical_shapes(20_000))
    plain, in_runs = (
        schedule(data, 4, in_buffer, batch_tokens=BUDGET, batches_per_step=7, **settings).epoch(1)
        for in_buffer in (None, 500)
    )
    ids = [[batch for step in ids_of(epoch) for batch in step] for epoch in (plain, in_runs)]
    assert ids[0] != ids[1]
    assert [data.bucket_ids[batch].tolist() for batch in ids[0]] == [
        data.bucket_ids[batch].tolist() for batch in ids[1]
    ]
    assert sorted([*np.concatenate(ids[1]), *in_runs.dropped().sample_ids]) == list(range(20_000))


def test_a_rank_gets_whole_runs_from_everywhere_and_mixes_them():
    planned = schedule(workload([(1, 32, 32)] * 64_000), 4, in_buffer=1600, batch_size=32)
    first, second = (np.array([step[2] for step in ids_of(planned.epoch(number))]) for number in (0, 1))
    assert (np.diff(np.sort(first, axis=None)) == 1).mean() > 0.97
    assert np.mean([len(set(batch // 400)) for batch in first]) > 9
    assert np.histogram(first, 4, (0, 64_000))[0].min() > 3000
    assert np.isin(first, second).mean() == pytest.approx(0.25, abs=0.08)


def test_a_step_that_groups_do_not_divide_is_balanced_too():
    data = workload(typical_shapes(5000))
    steps = ids_of(schedule(data, 3, batch_tokens=BUDGET, batches_per_step=8).epoch(0))
    cost = data.cost[data.bucket_ids]
    groups = [[cost[batch].sum() for batch in step[at : at + 3]] for step in steps[:-1] for at in (0, 3, 6)]
    assert sum(map(sum, groups)) / sum(len(group) * max(group) for group in groups) > 0.99
    short, whole = np.mean(groups[2::3]), np.mean(groups[0::3])
    assert short / whole == pytest.approx(1, abs=0.1)


def test_every_stretch_of_training_is_close_to_the_mix():
    shapes = typical_shapes(100_000)
    epoch = schedule(workload(shapes), 8, batch_tokens=BUDGET, batches_per_step=64).epoch(0)
    frames = [shapes[np.concatenate(epoch.sample_ids(step)), 0] for step in range(epoch.num_steps)]
    assert np.mean([(step == 1).any() for step in frames]) > 0.45
    for part in np.array_split(np.arange(epoch.num_steps), 5):
        stretch = np.concatenate([frames[step] for step in part])
        for length in (1, 33, 81):
            assert np.mean(stretch == length) == pytest.approx(np.mean(shapes[:, 0] == length), rel=0.15)


def test_balance_ranks_of_one_mixes_fully():
    data = workload(typical_shapes(5000))
    assert forecast(data, ScheduleSettings(batch_tokens=BUDGET, balance_ranks=1), 8).idle_share > 0.25


@pytest.mark.parametrize("settings", [{"batch_size": 4}, {"batch_tokens": 2 * BUDGET, "pack": True}])
def test_mates_and_order_change_with_epoch_and_seed(settings):
    data = workload(typical_shapes(400))
    epochs = [
        schedule(data, 2, seed=seed, **settings).epoch(number) for seed, number in ((0, 0), (0, 1), (1, 0))
    ]
    pairs = [
        {
            pair
            for step in ids_of(epoch)
            for batch in step
            for pair in itertools.combinations(sorted(batch), 2)
        }
        for epoch in epochs
    ]
    for first, second in itertools.combinations(pairs, 2):
        assert len(first & second) < 0.5 * len(first)


def test_samples_of_unique_shapes_change_their_company_too():
    data = workload([(1, 16, 16 * width) for width in range(8, 32)])
    for settings in ({"batches_per_step": 4}, {"batch_tokens": 70, "pack": True}):
        planned = schedule(data, **settings)
        steps = [
            flat_step
            for number in range(20)
            for flat_step in map(np.concatenate, ids_of(planned.epoch(number)))
        ]
        assert len({other for step in steps if 12 in step for other in step}) > 10


def test_without_shuffling_samples_come_in_their_order():
    assert flat(schedule(workload(some_shapes(30)), shuffle=False).epoch(3)).sample_ids.tolist() == list(
        range(30)
    )
    same = schedule(workload([(1, 32, 32)] * 23), 3, batch_size=4, shuffle=False)
    assert flat(same.epoch(0)).sample_ids.tolist() == list(range(23))
    mixed = schedule(workload(some_shapes(30)), 2, batch_size=3, shuffle=False)
    assert ids_of(mixed.epoch(0)) == ids_of(mixed.epoch(1))


@pytest.mark.parametrize("count", [10, 50_001])
def test_repeats_of_a_sample_keep_their_distance(count):
    data = workload([(1, 32, 32)] * count, repeats=np.full(count, 4))
    rounds = flat(schedule(data, batch_size=2).epoch(0)).sample_ids.reshape(4, count)
    assert (np.sort(rounds) == np.arange(count)).all() and len(set(map(bytes, rounds))) == 4


def test_a_mix_follows_its_weights_and_cycles_through_each_dataset():
    sizes = (7, 50)
    mixture = Mixture(
        [workload([(1, 32, 32)] * size) for size in sizes], weights=[3, 1], samples_per_epoch=40
    )
    epochs = [flat(schedule(mixture, 2, batch_size=2).epoch(number)) for number in range(10)]
    for visits in epochs:
        assert (visits.dataset_ids.reshape(5, 8).sum(axis=1) == 2).all()
    for dataset_id, size in enumerate(sizes):
        stream = np.concatenate([visits.sample_ids[visits.dataset_ids == dataset_id] for visits in epochs])
        cycles = stream[: len(stream) // size * size].reshape(-1, size)
        assert (np.sort(cycles) == np.arange(size)).all() and (cycles[0] != cycles[1]).any()
    assert len({seed for visits in epochs for seed in visits.seeds.tolist()}) == 400


def test_a_mix_by_repeats_counts_whole_cycles():
    mixture = Mixture(
        [workload(some_shapes(5)), workload(some_shapes(8, 1)), workload(some_shapes(2))], repeats=[3, 1, 0]
    )
    visits = flat(schedule(mixture, batch_size=3).epoch(1))
    counts = Counter(zip(visits.dataset_ids.tolist(), visits.sample_ids.tolist(), strict=True))
    assert counts == {(0, index): 3 for index in range(5)} | {(1, index): 1 for index in range(8)}


def test_a_bucket_can_be_drawn_at_each_visit():
    def visit_buckets(sample_ids, seeds):
        return (uniform(seeds, "dropout") < 0.5).astype(int)

    tokens = np.array([10, 70])
    data = Workload(np.ones(200, int), tokens, tokens, None, np.ones((2, 3), int), visit_buckets)
    planned = schedule(data, 2, batch_tokens=100, pack=True)
    lengths = []
    for number in range(4):
        batches = [batch for step in steps_of(planned.epoch(number)) for batch in step]
        assert max(tokens[visit_buckets(each.sample_ids, each.seeds)].sum() for each in batches) <= 100
        assert len(batches) < 130
        lengths.append(planned.epoch(number).num_steps)
    assert planned.count_steps(range(4)) == sum(lengths) and len(set(lengths)) > 1


def test_drop_last_gives_full_batches_and_drops_others_each_epoch():
    shapes = [(1, 32, 32)] * 103 + [(5, 32, 32)] * 50
    planned = schedule(workload(shapes), 4, batch_size=4, drop_last=True)
    dropped = []
    for number in range(4):
        epoch = planned.epoch(number)
        assert all([len(batch) for batch in step] == [4] * 4 for step in ids_of(epoch))
        dropped.append(epoch.dropped().sample_ids.tolist())
        assert sorted(dropped[-1] + flat(epoch).sample_ids.tolist()) == list(range(153))
    assert [len(each) for each in dropped] == [9] * 4 and not set.intersection(*map(set, dropped))


def test_drop_last_does_not_starve_a_bucket_smaller_than_a_batch():
    planned = schedule(workload([(1, 32, 32)] * 40 + [(5, 32, 32)] * 3), 2, batch_size=4, drop_last=True)
    assert {40, 41, 42} <= {i for number in range(5) for i in flat(planned.epoch(number)).sample_ids.tolist()}


def test_batch_size_scales_by_area_as_in_nemo_automodel():
    for config in json.loads((REPOSITORY / "tests/golden/nemo_buckets.json").read_text())["configs"]:
        for (width, height), size in zip(config["buckets"], config["dynamic_batch_size"], strict=True):
            shapes, ones = np.array([[1, height, width]]), np.ones(1, int)
            data = Workload(np.zeros(size * (size + 1), int), ones, ones, None, shapes)
            assert set(schedule(data, batch_size=8, base_resolution=512).epoch(0).table.sizes) == {size}


def test_the_forecast_shows_what_a_mean_over_steps_does_to_the_shares():
    # Two steps of 8 images each, and four of one video.
    data, dataset_ids = workload([(1, 32, 32)] * 16 + [(29, 32, 32)] * 4), np.array([0] * 16 + [1] * 4)
    for loss_mean, images in {"step": 2 / 6, "sample": 16 / 20, "token": 16 / 48}.items():
        outlook = forecast(data, ScheduleSettings(batch_tokens=32, loss_mean=loss_mean), 1, dataset_ids)
        for shares in (outlook.buckets, outlook.datasets):
            assert shares.samples == pytest.approx([0.8, 0.2])
            assert shares.loss_weight == pytest.approx([images, 1 - images])


def test_a_sample_over_the_budget_is_refused_unless_it_is_never_visited():
    shapes = [(1, 480, 832), (81, 480, 832)]
    with pytest.raises(ReelfeedError, match=r"`batch_tokens=2000` .* 81 frames of 832x480, has 32760 tokens"):
        schedule(workload(shapes), batch_tokens=2000)
    for pack in (False, True):
        assert ids_of(
            schedule(workload(shapes, repeats=np.array([1, 0])), batch_tokens=2000, pack=pack).epoch(0)
        ) == [[[0]]]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda data: schedule(data, batch_size=2, batch_tokens=99), "only one"),
        (lambda data: schedule(data, base_resolution=(1, 2, 3)), "base_resolution"),
        (lambda data: schedule(data, base_resolution=512, pack=True), "base_resolution"),
        (lambda data: schedule(data, 8, drop_last=True).epoch(0), "leaves nothing"),
        (lambda data: Mixture([data], repeats=[10**10]), "over the limit"),
        (lambda data: Mixture([data, data], weights=[999, 1]), "`samples_per_epoch` to 1000"),
        (lambda data: Mixture([dataclasses.replace(data, repeats=np.zeros(3, int))]), "no sample"),
    ],
)
def test_what_cannot_work_is_refused(make, message):
    with pytest.raises(ReelfeedError, match=message):
        make(workload(some_shapes(3)))


def pinned_case(name):
    ids = np.arange(500)
    shapes = np.column_stack([1 + 4 * (ids % 7 // 3), 32 + 16 * (ids % 5), 32 + 16 * (ids * ids % 3)])
    plain, repeated = workload(shapes), workload(shapes[:60], repeats=ids[:60] % 4)
    return {
        "sizes": lambda: schedule(plain, 4, batch_size=3),
        "tokens": lambda: schedule(plain, 3, batch_tokens=100, batches_per_step=8, seed=7),
        "packs": lambda: schedule(plain, 4, batch_tokens=100, pack=True),
        "mix": lambda: schedule(
            Mixture([plain, repeated], [0.3, 0.7], None, 333), 2, batch_size=4, drop_last=True
        ),
        "unshuffled": lambda: schedule(repeated, 2, batch_size=2, batches_per_step=3, shuffle=False),
        "runs": lambda: schedule(
            Mixture([plain, repeated], repeats=[9, 1]), 2, 200, batch_size=3, batches_per_step=3
        ),
    }[name]()


# Saved runs resume into these orders. To change one, raise SCHEDULE_VERSION.
PINNED = {
    "sizes": "923a725fe785",
    "tokens": "5bf0424f82e0",
    "packs": "e68664f3a6e6",
    "mix": "67cdd20eb90a",
    "unshuffled": "201933cdc343",
    "runs": "9749a6561360",
}


@pytest.mark.parametrize("name", PINNED)
@pytest.mark.parametrize("in_small_blocks", [False, True])
def test_orders_and_seeds_are_pinned(name, in_small_blocks, monkeypatch):
    for constant in ("blocks.BLOCK", "stream.BLOCK", "schedule._WINDOW_SLOTS") if in_small_blocks else ():
        monkeypatch.setattr(f"reelfeed.scheduling.{constant}", 37)
    planned = pinned_case(name)
    epochs = [planned.epoch(number) for number in (0, 3)]
    content = [
        (ids_of(epoch), flat(epoch).dataset_ids.tolist(), flat(epoch).seeds.tolist()) for epoch in epochs
    ]
    assert (SCHEDULE_VERSION, hashlib.sha256(json.dumps(content).encode()).hexdigest()[:12]) == (
        1,
        PINNED[name],
    )
