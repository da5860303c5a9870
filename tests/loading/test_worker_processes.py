import collections
import gc
import multiprocessing
import os
import random
import signal
import threading
import time

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import get_worker_info

import reelfeed as rf
from reelfeed.loading import processes, shared_memory

Pair = collections.namedtuple("Pair", "first second")


class Items:
    def __init__(self, read):
        self.read = read

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return self.read(index)


def load(read, batch_size=2, **options):
    return rf.Loader(rf.Dataset(Items(read)), batch_size, **options)


def items_of(batches):
    return [item for batch in batches for item in batch["items"]]


@pytest.fixture(autouse=True)
def nothing_is_left_behind():
    children, threads = set(multiprocessing.active_children()), set(threading.enumerate())
    yield
    if set(multiprocessing.active_children()) - children:
        gc.collect()  # A first import can leave the test's frame in a circle.
    assert set(multiprocessing.active_children()) <= children
    assert not [each for each in set(threading.enumerate()) - threads if each.name.startswith("reelfeed")]


def test_workers_are_torchs_and_last_until_the_loader_ends():
    meeting = multiprocessing.Barrier(2)

    def read(index):
        if not os.environ.get("HAS_MET"):
            os.environ["HAS_MET"] = str(meeting.wait(20))
        return os.getpid(), get_worker_info().id, get_worker_info().num_workers

    loader, random_state = load(read, num_workers=2), torch.get_rng_state()
    workers = set(items_of(loader))
    assert {worker[1:] for worker in workers} == {(0, 2), (1, 2)}
    next(iter(loader))
    loader.set_epoch(5)
    assert set(items_of(loader)) <= workers
    assert torch.equal(torch.get_rng_state(), random_state)
    loader.close()
    assert not {child.pid for child in multiprocessing.active_children()} & {pid for pid, *_ in workers}
    assert not set(items_of(loader)) & workers  # These end when the loader is forgotten.


def test_random_draws_follow_the_visit():
    def read(index):
        return random.random(), np.random.rand(), torch.rand(()).item()

    loader = load(read, num_workers=2, epochs=2)
    batches = iter(loader)
    first = items_of([next(batches), next(batches)])
    resumed = load(read, num_workers=1, epochs=2)
    resumed.load_state_dict(loader.state_dict())
    rest = items_of(batches)
    assert items_of(resumed) == rest
    assert len(np.unique(np.round(first + rest, 6))) == 3 * 24


@pytest.mark.parametrize("fails", [False, True])
def test_collate_runs_in_the_workers_and_gets_the_same_batch(fails):
    def collate(batch):
        return {key: torch.as_tensor(value).tolist() for key, value in batch.items()}, os.getpid()

    def run(**options):
        data = rf.Dataset(Items(lambda index: 1 / (index != 7 or not fails)), lengths=range(100, 112))
        options |= {"batch_tokens": 400, "pack": True, "max_failures": 1, "collate": collate}
        return zip(*rf.Loader(data, **options), strict=True)

    (expected, _), (batches, pids) = run(), run(num_workers=1)
    assert batches == expected and pids.count(os.getpid()) == fails


def test_getitems_gets_whole_batches():
    class Bulk(Items):
        def __getitems__(self, indices):
            return [indices] * len(indices)

    for batch in rf.Loader(rf.Dataset(Bulk(None)), 4, num_workers=2, prefetch=1):
        assert batch["items"] == [batch["sample_id"].tolist()] * 4


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "killed by signal"),
        (lambda: os._exit(0), "exited with the code 0"),
        (threading.Lock, "could not send what it read: .*lock"),
    ],
)
def test_a_worker_that_fails_is_reported_and_no_item_is_lost(fault, message):
    has_failed, seen = multiprocessing.RawValue("b"), []

    def read(index):
        if index == 7 and not has_failed.value:
            has_failed.value = 1
            return fault()
        return index

    loader = load(read, num_workers=2)
    # Once any DataLoader has started workers on the main thread, torch may be the first to tell.
    with pytest.raises((rf.ReelfeedError, RuntimeError), match=f"{message}|DataLoader worker"):
        for batch in loader:
            seen += batch["items"]
    assert sorted(seen + items_of(loader)) == list(range(12))
    loader.close()


def test_a_worker_that_hangs_does_not_hold_up_the_end(monkeypatch):
    monkeypatch.setattr(processes, "_GRACE_SECONDS", 0.1)
    loader = load(lambda index: index and time.sleep(1000), 1, num_workers=1, shuffle=False)
    others = set(multiprocessing.active_children())
    next(iter(loader))
    [worker] = set(multiprocessing.active_children()) - others
    loader.close()
    worker.join(30)
    assert not worker.is_alive()


def test_a_small_tensor_that_is_kept_does_not_hold_its_batch():
    def collate(batch):
        return torch.cat(batch["items"]), batch["sample_id"]

    loader = load(lambda index: torch.zeros(100_000), 1, num_workers=1, collate=collate)
    kept = [ids for _, ids in loader]
    loader.close()
    gc.collect()
    num_open = psutil.Process().num_fds()  # Each block of shared memory has one.
    assert sorted(torch.cat(kept).tolist()) == list(range(12))
    kept.clear()
    assert psutil.Process().num_fds() > num_open - 6


@pytest.mark.parametrize("size", [3, 100_000])
def test_values_cross_unchanged(size):
    tensors = {
        "plain": torch.rand(size, 2),
        "turned": torch.rand(size, 2).T,
        "stepped": torch.arange(4)[::2][:1],
        "bfloat16": torch.rand(size).bfloat16(),
        "scalar": torch.tensor(True),
        "shared": torch.rand(size, 2).share_memory_()[1:],
        "empty": torch.empty(0, 3),
        "conjugate": torch.rand(2, dtype=torch.cfloat).conj(),
        "sparse": torch.eye(2).to_sparse(),
        "trained": torch.rand(2, requires_grad=True),
    }
    arrays = Pair(np.asfortranarray(np.random.rand(size, 2)), np.arange(9)[::3])
    found, found_arrays, text = shared_memory.unpack(shared_memory.pack([tensors, arrays, "é"]))
    for name, tensor in tensors.items():
        assert (found[name].dtype, found[name].layout) == (tensor.dtype, tensor.layout)
        assert torch.equal(found[name].to_dense(), tensor.to_dense())
    np.testing.assert_equal(found_arrays._asdict(), arrays._asdict())
    assert text == "é" and found_arrays.first.flags.writeable and found["trained"].requires_grad
