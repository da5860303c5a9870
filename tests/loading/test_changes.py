"""`allow_changes`: after other data or settings, no sample is lost and none returns before its turn.

For a longer search, set CHANGE_CASES to the number of runs.
"""

import json
import os
import shutil
from collections import Counter
from itertools import chain, islice

import numpy as np
import pytest

import reelfeed as rf
from reelfeed.catalog.filtering import COLUMN
from reelfeed.loading import history
from reelfeed.planning.changing import with_user_column
from reelfeed.scheduling import schedule
from support.latents import SHAPES, made_up, random_samples, some_shapes, summary, write_cache
from support.media import write_image
from support.released import GOLDEN

NUM_CASES, NUM_CHANGES = (int(os.environ["CHANGE_CASES"]), 20) if "CHANGE_CASES" in os.environ else (5, 4)


def copy(state):
    return json.loads(json.dumps(state))


def changed(state, data, **options):
    loader = rf.Loader(data, **options)
    loader.load_state_dict(copy(state), allow_changes=True)
    return loader


def take(loader, num_steps=None, key="sample_key"):
    batches = (batch for step in islice(loader.steps(), num_steps) for batch in step)
    return [each for batch in batches for each in batch[key].tolist() if each >= 0]


def write_versions(folder, prefix, count, sizes, seed):
    """Manifests of one cache, each with more of the same clips, so that their numbers shift."""
    shapes, order = some_shapes(count, seed), np.random.default_rng(seed).permutation(count)
    shapes[order[:4]] = SHAPES  # So that every filter leaves something.
    samples = random_samples(shapes, seed=seed)
    repeats = np.where(np.arange(count) % 7, 1, 1 + seed % 3).astype(np.int32)
    return [
        write_cache(
            folder,
            shapes[ids],
            [samples[i] for i in ids],
            descriptions={"path": [f"{prefix}{i}.mp4" for i in ids]},
            repeats=repeats[ids],
        )
        for ids in (np.sort(order[:size]) for size in sizes)
    ]


@pytest.fixture(scope="module")
def caches(tmp_path_factory):
    """For each of three caches, its manifests as it grows."""
    root = tmp_path_factory.mktemp("changes")
    sizes = {"a": (30, 40, 55, 70), "b": (5, 8, 12), "c": (20, 30)}
    return [
        write_versions(root / name, name, own[-1], own, seed)
        for seed, (name, own) in enumerate(sizes.items())
    ]


@pytest.fixture
def large(monkeypatch):
    """As with millions of samples, whose counts no state can list."""
    monkeypatch.setattr(history, "_MOST_LISTED_SAMPLES", 0)


class Account:
    """The visits that one dataset's samples are owed, kept by brute force from the batches alone."""

    def __init__(self):
        self.seen, self.due, self.used = Counter(), {}, []

    def meet(self, dataset):
        self.settle()
        whole = dataset if dataset.parent is None else dataset.parent
        self.due = dict(zip(np.asarray(whole.sample_keys).tolist(), whole.repeats.tolist(), strict=True))
        self.used = np.asarray(dataset.sample_keys).tolist()
        self.settle()

    def settle(self):
        """Forgets the cycles that are complete, and gives the number of those that have begun."""
        done = min((self.seen[key] // self.due[key] for key in self.used), default=0)
        self.seen -= Counter({key: done * due for key, due in self.due.items()})
        return max((-(-self.seen[key] // self.due[key]) for key in self.used), default=0)


class Run:
    """A job that is stopped at random steps, and comes back with other data, settings and ranks."""

    def __init__(self, seed, caches):
        self.draw = draw = np.random.default_rng(seed)
        self.caches, self.has_files, self.has_one_shape = caches, seed % 3 > 0, seed % 4 == 3
        self.lengths = draw.integers(1, 2 if self.has_one_shape else 40, (3, 200))
        self.sizes, self.members = [0, 0, 0], [0, 1][: draw.integers(1, 3)]
        self.excluded, self.filters = [[], [], []], [None] * 3
        self.accounts = {}
        self.shares, self.options = {}, {"batch_size": 3}
        self.seeds, self.state, self.next_step = set(), None, 0

    def dataset(self, member):
        if not self.has_files:
            count = (30, 5, 20)[member] + 7 * self.sizes[member]
            return rf.Dataset(range(count), lengths=self.lengths[member, :count], version=member)
        cache = self.caches[member][min(self.sizes[member], len(self.caches[member]) - 1)]
        if test := "bucket_height == 64" if self.has_one_shape else self.filters[member]:
            cache = cache.filter(test)
        return cache.exclude([key for key in self.excluded[member] if key in cache.sample_keys[1:]])

    def change(self):
        draw, member = self.draw, int(self.draw.choice(self.members))
        match draw.choice(["size", "order", "shares", "grow", "exclude", "admit", "filter", "members"]):
            case "size":
                self.options = {"pack": bool(draw.integers(2)), "batches_per_step": int(draw.integers(1, 5))}
                self.options |= [
                    {"batch_size": int(draw.integers(1, 6))},
                    {"batch_tokens": int(draw.integers(60, 150))},
                ][draw.integers(2)]
            case "order":
                shuffle = [True, False, True if self.has_one_shape else "shards"][draw.integers(3)]
                self.options |= {"shuffle": shuffle, "seed": int(draw.integers(9))}
            case "shares":
                weights = {"weights": draw.integers(1, 4, 3), "samples_per_epoch": int(draw.integers(20, 90))}
                self.shares = [{}, {"repeats": draw.integers(1, 3, 3)}, weights, weights][draw.integers(4)]
            case "grow":
                self.sizes[member] += 1
            case "exclude" if self.has_files:
                self.excluded[member] += draw.choice(np.asarray(self.dataset(member).sample_keys), 3).tolist()
            case "admit":
                self.excluded[member] = self.excluded[member][::2]
            case "filter":
                self.filters[member] = [None, "frames > 1", "frames == 1"][draw.integers(3)]
            case "members":
                others = [each for each in range(3) if each not in self.members]
                if others and (len(others) > 1 or not self.has_files or draw.integers(2)):
                    self.members.insert(draw.integers(len(self.members) + 1), others[0])
                elif self.has_files:
                    self.members.remove(member)

    def launch(self, allow_changes):
        datasets, world_size = list(map(self.dataset, self.members)), int(self.draw.integers(1, 4))
        shares = {
            name: np.take(value, self.members) if np.ndim(value) else value
            for name, value in self.shares.items()
        }
        options = self.options | {"world_size": world_size, "epochs": None}
        loaders = [rf.Loader(rf.mix(datasets, **shares), rank=rank, **options) for rank in range(world_size)]
        for loader in loaders if self.state else ():
            loader.load_state_dict(copy(self.state), allow_changes=allow_changes)
        self.accounts = {member: self.accounts.get(member, Account()) for member in self.members}
        for member, dataset in zip(self.members, datasets, strict=True):
            self.accounts[member].meet(dataset)
        return loaders

    def go(self, loaders, num_steps):
        allowed = {member: max(1, account.settle()) for member, account in self.accounts.items()}
        for step in islice(zip(*(loader.steps() for loader in loaders), strict=True), num_steps):
            for batch in chain(*step):
                assert batch["step"] == self.next_step
                columns = (batch[name].tolist() for name in ("dataset_id", "sample_key", "seed"))
                for place, key, seed in zip(*columns, strict=True):
                    if key >= 0:
                        account = self.accounts[self.members[place]]
                        assert key in account.used and seed not in self.seeds
                        account.seen[key] += 1
                        self.seeds.add(seed)
            self.next_step += 1
            # Within an epoch, the batches of one shape may run ahead of those of another.
            ends_epoch = not loaders[0].state_dict()["step_in_epoch"]
            for member, account in self.accounts.items() if ends_epoch or self.has_one_shape else ():
                begun = account.settle()
                assert begun <= (0 if ends_epoch and "weights" not in self.shares else allowed[member])
                allowed[member] = max(1, begun)
        (self.state,) = map(json.loads, {json.dumps(loader.state_dict()) for loader in loaders})


@pytest.mark.parametrize("seed", range(NUM_CASES))
def test_random_changes_lose_and_repeat_no_sample(seed, caches, request):
    if seed % 5 != 4:
        request.getfixturevalue("large")
    run = Run(seed, caches)
    run.go(run.launch(False), run.draw.integers(9))
    for _ in range(NUM_CHANGES):
        for _ in range(run.draw.integers(1, 3)):
            run.change()
        loaders = run.launch(True)
        run.go(loaders, run.draw.integers(6))
        expected = [sorted(np.concatenate(step)) for step in islice(loaders[0].preview(), 3)]
        loaders = run.launch(False)  # A plain resume, on other ranks.
        assert [sorted(np.concatenate(step)) for step in islice(loaders[0].preview(), 3)] == expected
        run.go(loaders, run.draw.integers(3))
        assert len(json.dumps(run.state)) < 5000

    # Once the epoch is over, every cycle must be complete.
    run.shares = {}
    loaders = run.launch(True)
    run.go(loaders, loaders[0]._count_steps_to(loaders[0].state_dict()["epoch"] + 1) - run.next_step)
    assert not any(run.accounts[member].settle() for member in run.members)


def test_the_rest_of_an_epoch_holds_the_unseen_and_the_new(caches, large):
    first, grown = caches[0][1], caches[0][3]
    loader = rf.Loader(first, 4)
    seen = take(loader, 5)
    view = grown.exclude([seen[0], take(rf.Loader(first, 4))[-1]])
    after = changed(loader.state_dict(), view, batch_tokens=100)
    length, rest = len(after), take(after)
    assert sorted(seen[1:] + rest) == sorted(np.asarray(view.sample_keys).tolist())
    state = after.state_dict()
    assert (state["version"], state["epoch"], state["step"]) == (2, 1, length)
    assert sorted(take(after)) == sorted(seen[1:] + rest)


def write_sides(folder, count, sides):
    """Each picture at each size, so that keys are not unique."""
    names = [(f"{number}.png", side) for side in sides for number in range(count)]
    described = {"path": [path for path, _ in names], "end_seconds": [0.0] * len(names)}
    return write_cache(folder, [(1, side, side) for _, side in names], descriptions=described), names


def take_names(loader, names, num_steps=None):
    return [names[row] for row in take(loader, num_steps, "sample_id")]


@pytest.mark.parametrize(("before", "after"), [((64,), (32, 64)), ((32, 64), (64,))])
def test_a_clip_at_two_resolutions_is_known_by_its_size(tmp_path, before, after, large):
    (first, old_names), (second, names) = write_sides(tmp_path, 8, before), write_sides(tmp_path, 9, after)
    loader = rf.Loader(first, 2)
    seen = take_names(loader, old_names, 3)
    assert sorted(take_names(changed(loader.state_dict(), second), names)) == sorted(set(names) - set(seen))


def test_views_of_one_cache_go_on_from_the_right_dataset(tmp_path, large):
    (first, old_names), (grown, names) = (
        write_sides(tmp_path, 8, (32, 64)),
        write_sides(tmp_path, 9, (32, 64)),
    )
    loader, tests = rf.Loader(first, 2), ["bucket_width == 32", "bucket_width == 64"]
    seen = take_names(loader, old_names, 4)
    split = changed(loader.state_dict(), rf.mix([first.filter(test) for test in tests]))
    seen += [old_names[8 * int(batch["dataset_id"]) + int(batch["sample_id"])] for batch in islice(split, 5)]
    assert len(set(seen)) == 13
    rest = take_names(changed(split.state_dict(), grown.filter(tests[1])), names[9:])
    assert sorted(rest) == sorted(set(names[9:]) - set(seen))


def test_new_weights_repeat_nothing_while_samples_are_unseen():
    datasets = [rf.Dataset(range(600)), rf.Dataset(range(900))]
    before = rf.Loader(rf.mix(datasets, [1, 1], 400), 8)
    batches = list(before)
    with pytest.raises(rf.ReelfeedError, match="allow_changes=True") as caught:
        rf.Loader(rf.mix(datasets, [3, 1], 400), 8).load_state_dict(before.state_dict())
    assert "set_epoch" not in str(caught.value)
    batches += changed(before.state_dict(), rf.mix(datasets, [3, 1], 400), batch_size=8, epochs=2)
    ids = [i for batch in batches for i in batch["sample_id"][batch["dataset_id"] == 0].tolist()]
    assert len(ids) == 800 and sorted(ids[:600]) == list(range(600))


def test_with_nothing_changed_the_order_is_the_same():
    data = made_up(some_shapes(19))
    loader = rf.Loader(data, 2, batches_per_step=2)
    take(loader, 2)
    again = changed(loader.state_dict(), data, batch_size=2)
    assert again.state_dict() == loader.state_dict() and again.state_dict()["version"] == 1
    assert list(map(summary, again)) == list(map(summary, loader))


def test_a_state_stays_small_and_forgets_stages_once_their_cycles_are_complete(large):
    lengths, state, seen = np.random.default_rng(0).integers(1, 9, 3000), None, []
    for number in range(21):
        data = rf.Dataset(range(1000 + 100 * number), lengths=lengths[: 1000 + 100 * number])
        options = {"batch_tokens": 200 + number, "pack": True}
        loader = changed(state, data, **options) if state else rf.Loader(data, **options)
        seen += take(loader, 1)
        state = loader.state_dict()
    assert len(json.dumps(state)) < 3000 and sorted(seen + take(loader)) == list(range(3000))
    assert len(json.dumps(loader.state_dict())) < 1000


def test_an_earlier_manifest_is_found_after_a_move_and_named_when_it_is_gone(tmp_path, large):
    first, _ = write_versions(tmp_path / "old", "a", 12, (8, 12), 0)
    loader = rf.Loader(first)
    seen, state = take(loader, 3), loader.state_dict()
    take(loader)
    grown = rf.Cache(shutil.move(tmp_path / "old", tmp_path / "new"))
    assert len(set(seen + take(changed(state, grown)))) == 12
    for file in (tmp_path / "new").rglob(f"{first.name}*"):
        file.unlink()
    with pytest.raises(rf.ReelfeedError, match=f"cannot be kept: it lies in the manifest {first.name}"):
        changed(state, grown)
    assert len(take(changed(loader.state_dict(), grown))) == 12  # Between two cycles, it is not needed.


def test_a_plan_keeps_its_place_if_it_was_saved_or_is_narrowed(tmp_path, large):
    def make_plan():
        return rf.plan(rf.scan(tmp_path / "data", scan_workers=1), height=32, width=32)

    files = [write_image(tmp_path / f"data/{number}.png", 32, 32, tint=number) for number in range(6)]
    (plan := make_plan()).save(tmp_path / "plan")
    unsaved, saved = rf.Loader(plan, shuffle=False), rf.Loader(rf.Plan.open(tmp_path / "plan"), shuffle=False)
    keys = np.asarray(plan.sample_keys).tolist()
    assert take(unsaved, 3) == take(saved, 3) == keys[:3]
    scored = with_user_column(rf.Plan.open(tmp_path / "plan"), COLUMN + "score", np.arange(6.0))
    rescored = with_user_column(scored.filter("score > 0"), COLUMN + "score", np.zeros(5))
    assert take(view := rf.Loader(rescored, shuffle=False), 2) == keys[1:3]
    files[0].unlink()
    assert take(changed(view.state_dict(), make_plan(), shuffle=False)) == keys[3:]
    assert take(changed(unsaved.state_dict(), plan.exclude(keys[0]), shuffle=False)) == keys[3:]
    assert take(changed(saved.state_dict(), make_plan(), shuffle=False)) == keys[3:]
    with pytest.raises(rf.ReelfeedError, match="cannot be kept"):
        changed(unsaved.state_dict(), make_plan())


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (rf.Dataset(range(30), version="b"), {}, "under the same `version`"),
        (rf.Dataset(range(10), version="a"), {}, "cannot be kept"),
        (rf.Dataset(range(20), version="a", holdout=0.5), {"split": "holdout"}, "split was 'train'"),
    ],
)
def test_a_place_that_cannot_be_kept_is_refused(data, options, message):
    loader, after = rf.Loader(rf.Dataset(range(20), version="a")), rf.Loader(data, **options)
    take(loader, 3)
    before = after.state_dict()
    with pytest.raises(rf.ReelfeedError, match=message):
        after.load_state_dict(loader.state_dict(), allow_changes=True)
    assert after.state_dict() == before


def test_a_dataset_with_sizes_pauses_at_a_weight_of_0_and_is_dropped_between_epochs(large):
    kept, other = made_up(some_shapes(40)), made_up(some_shapes(30, seed=1))
    loader = rf.Loader(rf.mix([other, kept], [1, 1], 20), 2)
    batches = list(islice(loader, 4))
    with pytest.raises(rf.ReelfeedError, match="weight of 0"):
        changed(loader.state_dict(), kept)
    assert len(take(changed(loader.state_dict(), rf.mix([other, kept], [0, 1], 20)))) == 20 - sum(
        len(batch["seed"]) for batch in batches
    )
    batches += loader
    seen = [i for batch in batches for i in batch["sample_id"][batch["dataset_id"] == 1].tolist()]
    assert sorted(seen + take(changed(loader.state_dict(), kept))) == list(range(40))


def test_under_drop_last_a_rest_that_fills_no_step_opens_the_next_epoch():
    data = rf.Dataset(range(12))
    loader = rf.Loader(data, 4)
    seen = take(loader, 2)
    [first, *_] = changed(loader.state_dict(), data, batch_size=3, batches_per_step=2, drop_last=True).steps()
    assert first[0]["epoch"] == 1
    assert sorted(seen + first[0]["items"] + first[1]["items"][:1]) == list(range(12))


def test_set_epoch_after_a_change_keeps_the_place_or_jumps():
    data = rf.Dataset(range(12))
    loader = rf.Loader(data, 2)
    take(loader, 2)
    after = changed(loader.state_dict(), data, batch_size=4)
    expected = list(map(summary, chain(after, after, after)))
    after = changed(loader.state_dict(), data, batch_size=4)
    for epoch, batches in ((0, expected[:2]), (2, expected[5:])):
        after.set_epoch(epoch)
        assert list(map(summary, after)) == batches
    after.set_epoch(0)
    assert take(after) == take(rf.Loader(data, 4))


@pytest.mark.parametrize("damage", [{"history": "AAAA"}, {"history": None}, {"step_in_epoch": 1}])
def test_a_damaged_history_is_refused(damage):
    data = rf.Dataset(range(12))
    loader = rf.Loader(data)
    take(loader, 2)
    state = changed(loader.state_dict(), data, batch_size=4).state_dict()
    with pytest.raises(rf.ReelfeedError, match="damaged"):
        rf.Loader(data, 4).load_state_dict(state | damage)


def test_a_state_without_a_history_finds_its_manifest(caches):
    loader = rf.Loader(caches[0][0], 3, base_resolution=48)
    seen, state = take(loader, 4), loader.state_dict()
    del state["history"]
    assert sorted(seen + take(changed(state, caches[0][1]))) == sorted(np.asarray(caches[0][1].sample_keys))


@pytest.mark.parametrize("shuffle", [True, "shards"])
def test_the_seen_are_known_in_an_epoch_of_many_windows(shuffle, monkeypatch):
    monkeypatch.setattr(schedule, "_WINDOW_SLOTS", 1000)
    data = rf.Dataset(range(9000), shapes=some_shapes(9000))
    options = {"shuffle_buffer_bytes": 2**20} if shuffle == "shards" else {}
    loader = rf.Loader(data, 16, shuffle=shuffle, batches_per_step=5, balance_ranks=2, **options)
    seen = [ids for step in islice(loader.preview(), 57) for ids in step]
    after = changed(loader.state_dict() | {"step": 57, "step_in_epoch": 57}, data, batch_size=99)
    assert sorted(np.concatenate([*seen, *chain(*after.preview())])) == list(range(9000))


def test_samples_with_sources_keep_their_place(large):
    cache, options = rf.Cache(GOLDEN / "editing-cache-v2/cache"), {"image_dropout": 0.5}
    loader = rf.Loader(cache, 1, **options)
    seen, state = take(loader, 2), loader.state_dict()
    assert sorted(seen + take(changed(state, cache, batch_tokens=400, **options))) == sorted(
        cache.sample_keys[:]
    )
    with pytest.raises(rf.ReelfeedError, match=r"image_dropout was 0\.5.*not even `allow_changes`"):
        changed(state, cache)
