"""`shuffle="shards"`: the same samples as ever, in few requests and bounded memory."""

import io
import json
import shutil
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import reelfeed as rf
from reelfeed import storage
from reelfeed.loading.read_plan import Uses, plan_reads
from reelfeed.loading.shuffle_buffer import ShuffleBuffer
from reelfeed.loading.state import Position
from reelfeed.loading.stats import Stats
from reelfeed.loading.tasks import Replica, assign_batches, remaining_steps
from reelfeed.scheduling import Mixture, Runs, Schedule, ScheduleSettings, Storage
from support.datasets import make_tar
from support.latents import made_up, random_samples, some_shapes, write_cache
from support.media import frame_indices, make_frame, write_video
from support.s3 import running_s3

NUM_SAMPLES = 600


@pytest.fixture(scope="module")
def s3():
    with running_s3() as server:
        yield server


@pytest.fixture(scope="module")
def remote_cache(s3, tmp_path_factory):
    """Its URL, and its latents by sample."""
    shapes, folder = some_shapes(NUM_SAMPLES), tmp_path_factory.mktemp("shards") / "cache"
    samples = random_samples(shapes)
    write_cache(folder, shapes, samples)
    return s3.upload(folder, "s3://shards/cache"), [sample["latents"][0]["latents"] for sample in samples]


def on_ranks(data, world_size, state=None, **options):
    loaders = [
        rf.Loader(data, 4, shuffle="shards", rank=rank, world_size=world_size, **options)
        for rank in range(world_size)
    ]
    for loader in loaders if state else ():
        loader.load_state_dict(json.loads(json.dumps(state)))
    return loaders


def ids_by_step(batches):
    return Counter((batch["step"], i) for batch in batches for i in batch["sample_id"].tolist() if i >= 0)


def test_a_remote_cache_is_read_in_runs(s3, remote_cache):
    url, latents = remote_cache
    loaders = on_ranks(rf.Cache(url), 2)
    with s3.counting() as traffic:
        batches = [batch for loader in loaders for batch in loader]
    assert sorted(i for _, i in ids_by_step(batches).elements()) == list(range(NUM_SAMPLES))
    for batch in batches:
        for i, found in zip(batch["sample_id"].tolist(), batch["latents"], strict=True):
            assert i < 0 or torch.equal(found, latents[i])
    assert len(traffic) < 0.1 * NUM_SAMPLES
    assert traffic.num_bytes < 1.3 * sum(loader.stats()["bytes_read"] for loader in loaders)


def test_runs_fill_a_local_copy_and_then_use_it(s3, tmp_path):
    url = s3.upload(write_cache(tmp_path / "cache", some_shapes(30)).location, "s3://shards/small")
    [loader] = on_ranks(rf.Cache(url, local_copy=tmp_path / "copy"), 1)
    with s3.counting() as first:
        list(loader)
    with s3.counting() as second:
        assert len(ids_by_step(loader)) == 30
    assert 0 < len(first) < 4 and not second


def test_a_state_resumes_on_other_ranks_and_with_another_buffer(remote_cache, caplog):
    cache = rf.Cache(remote_cache[0])
    before = on_ranks(cache, 4, shuffle_buffer_bytes=2**23)
    expected = Counter((step, i) for step, ids in enumerate(before[0].preview()) for i in np.concatenate(ids))
    seen = [batch for loader in before for _, batch in zip(range(25), loader, strict=False)]
    state = before[0].state_dict()
    assert not caplog.records
    after = on_ranks(cache, 1, state, shuffle_buffer_bytes=2**22)
    assert ids_by_step([*seen, *after[0]]) == expected
    assert f"`shuffle_buffer_bytes={2**25}`" in caplog.text
    with pytest.raises(rf.ReelfeedError, match=r"shuffle was 'shards' and is now True\. "):
        rf.Loader(cache, 4).load_state_dict(state)


def test_a_state_is_refused_where_the_same_samples_lie_in_another_order(tmp_path):
    shapes = some_shapes(12)
    samples = random_samples(shapes)
    first = write_cache(tmp_path / "first", shapes, samples)
    second = rf.Cache(first.location)
    second.arrays = first.arrays | {"entry_offset": first.arrays["entry_offset"][::-1]}
    with pytest.raises(rf.ReelfeedError, match="stored_order"):
        on_ranks(second, 1, on_ranks(first, 1)[0].state_dict())


def test_leaving_the_loop_leaves_no_thread(remote_cache):
    for _ in on_ranks(rf.Cache(remote_cache[0]), 1, shuffle_buffer_bytes=2**20)[0]:
        break
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("reelfeed")]


def test_a_store_that_fails_stops_the_pass(remote_cache, monkeypatch):
    def fail(*place):
        raise rf.ReelfeedError("The store is down.")

    [loader] = on_ranks(rf.Cache(remote_cache[0]), 1)
    monkeypatch.setattr(storage, "open_in_order", fail)
    with pytest.raises(rf.ReelfeedError, match="is down"):
        list(loader)


def write_tars(folder):
    """Two tars of 60 clips. Each clip shows its own number in every frame."""
    folder.mkdir(exist_ok=True)
    for tar in range(2):
        members = {}
        for number in range(60 * tar, 60 * tar + 60):
            frames = [make_frame(number, 32, 24)] * 2
            members[f"{number:03}.mp4"] = write_video(folder / "a.mp4", 2, 32, 24, frames=frames).read_bytes()
            members[f"{number:03}.txt"] = str(number).encode()
        (folder / f"{tar}.tar").write_bytes(make_tar(members))
    (folder / "a.mp4").unlink()
    return folder


def plan_clips(data):
    return rf.plan(rf.scan(data, scan_workers=1), frames=2, frame_step=1, height=24, width=32)


def count_right_clips(batches):
    shown = [
        (frame_indices(pixels), int(caption))
        for batch in batches
        for pixels, caption, weight in zip(batch["pixels"], batch["caption"], batch["weight"], strict=True)
        if weight
    ]
    assert all(indices == [number] * 2 for indices, number in shown)
    assert len({number for _, number in shown}) == len(shown)
    return len(shown)


@pytest.fixture(scope="module")
def tars(tmp_path_factory):
    return write_tars(tmp_path_factory.mktemp("tars"))


def test_tars_in_a_store_cost_few_requests_and_never_give_a_changed_clip(s3, tars, caplog):
    plan = plan_clips(s3.upload(tars, "s3://shards/tars"))
    with s3.counting() as traffic:
        assert count_right_clips(batch for loader in on_ranks(plan, 2) for batch in loader) == 120
    assert len(traffic) < 12 and traffic.num_bytes < sum(tar.stat().st_size for tar in tars.iterdir())
    with s3.counting() as traffic:
        assert count_right_clips(rf.Loader(rf.mix([plan], samples_per_epoch=12), 12)) == 12
    assert len(traffic) == 12

    second = (tars / "1.tar").read_bytes()
    storage.write_bytes("s3://shards/tars/0.tar", [second[: second.index(b"117.mp4")]])
    assert count_right_clips(on_ranks(plan, 1, max_failures=60, decode_processes=1)[0]) == 60
    assert "It changed after it was scanned" in caplog.text and "shorter than it was" in caplog.text


@pytest.mark.parametrize("fault", ["gone", "cut"])
def test_a_local_tar_that_is_gone_or_cut_short_costs_only_its_own_clips(tars, tmp_path, fault):
    plan = plan_clips(shutil.copytree(tars, tmp_path / "tars"))
    tar = tmp_path / "tars" / "1.tar"
    if fault == "gone":
        tar.unlink()
    else:
        tar.write_bytes(tar.read_bytes()[: tar.read_bytes().index(b"100.mp4")])
    assert count_right_clips(on_ranks(plan, 1, max_failures=60)[0]) == {"gone": 60, "cut": 100}[fault]


@pytest.mark.parametrize("seed", range(40))
def test_planned_reads_fit_the_buffer(seed):
    draw = np.random.default_rng(seed)
    sizes = draw.integers(1, draw.choice([100, 100_000]), 500)
    ends = np.cumsum(sizes + draw.choice([0, 512, 10**7], 500, p=[0.5, 0.45, 0.05]))
    wanted = draw.integers(500, size=800)  # Some are used twice, and some never.
    wanted = wanted[np.argsort(wanted + draw.random(800) * draw.choice([10, 200, 5000]))]
    asked = -(-sizes[wanted] // draw.choice([1, draw.choice([1, 50])], 800))  # Some ranges only begin alike.
    uses = Uses(np.arange(800) // draw.choice([1, 8]), wanted // 100, (ends - sizes)[wanted], asked)
    limit = int(sizes.sum() * draw.choice([0.1, 0.3, 3]))

    reads, held = plan_reads(uses, limit), np.zeros(800)
    assert sorted(np.concatenate(reads)) == list(range(800))
    firsts = [uses.batches[read].min() for read in reads]
    assert firsts == sorted(firsts)
    for first, read in zip(firsts, reads, strict=True):
        assert len(set(uses.files[read])) == 1 and (np.diff(uses.offsets[read]) >= 0).all()
        for item, size in set(zip(wanted[read], asked[read], strict=True)):
            own = read[(wanted[read] == item) & (asked[read] == size)]
            held[first : uses.batches[own].max() + 1] += size
    assert held.max() <= limit


@pytest.fixture
def buffered(monkeypatch):
    """A buffer of a third of a made-up file, its threads, and the tasks of two epochs."""
    content = np.random.default_rng(0).bytes(201_000)
    monkeypatch.setattr(storage, "open_in_order", lambda location, end, start: io.BytesIO(content[:end]))

    def find_extents(visits):  # Each sample has two ranges that begin alike.
        return [
            [storage.Extent("a", 1000 * i, size) for size in (1, 999)] for i in visits.sample_ids.tolist()
        ]

    mixture, settings = Mixture([made_up(some_shapes(200)).workload()]), ScheduleSettings(batch_size=4)
    schedule = Schedule(mixture, settings, 1, Runs(2**23, [Storage(0)]))
    tasks = remaining_steps(schedule, Position(), 2, lambda *step: assign_batches(*step, Replica(0, 1)))
    with ThreadPoolExecutor(4) as fetching, ThreadPoolExecutor(8) as reading:
        buffer = ShuffleBuffer(SimpleNamespace(find_extents=find_extents), 64_000, fetching, Stats())

        def read(task):
            with buffer.serving(task) as found:
                assert all(data == content[offset:][:size] for (_, offset, size), data in found.items())
                assert sum(len(data) for data in found.values()) <= buffer._held_bytes <= 64_000
                return len(found)

        yield (reading.submit(read, task) for task in buffer.look_ahead(tasks)), fetching
        buffer.close()


def test_a_small_buffer_serves_every_range_within_its_limit(buffered):
    assert sum(future.result(20) for future in list(buffered[0])) == 2 * 2 * 200


@pytest.mark.parametrize("cause", ["exit", "store"])
def test_no_thread_waits_for_a_read_that_will_never_start(buffered, monkeypatch, cause):
    futures, fetching = buffered
    next(futures).result(20)
    if cause == "exit":  # As Python does before it joins the threads.
        fetching.shutdown()
    else:
        monkeypatch.setattr(storage, "open_in_order", None)
    errors = [future.exception(20) for future in list(islice(futures, 40))]
    assert isinstance(errors[-1], {"exit": RuntimeError, "store": TypeError}[cause])
