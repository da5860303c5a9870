import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from reelfeed import MediaError, ReelfeedError
from reelfeed.workers import SupervisedPool, map_ahead
from support.faults import act, weigh


def test_outputs_arrive_in_the_callers_arrays():
    large, small = np.zeros((3, 1000, 1000), np.uint8), np.zeros((2, 5), np.uint8)
    with SupervisedPool(1, 30) as pool:
        pool.call(act, "fine", outputs=[large, small])
    assert (large == 1).all()
    assert (small == 2).all()


def test_data_arrives_whole_even_after_a_crash():
    data = b"\n" * 5_000_000
    with SupervisedPool(1, 30) as pool:
        with pytest.raises(MediaError, match="crashed"):
            pool.call(weigh, "crash", data=data)
        assert pool.call(weigh, "fine", data=data) == [5_000_000, 50_000]
        assert pool.call(weigh, "fine", data=b"") == [0, 0]


@pytest.mark.parametrize(("fault", "reason"), [("crash", "crashed"), ("hang", "did not finish")])
def test_a_fault_costs_one_call(fault, reason):
    with SupervisedPool(1, 0.2 if fault == "hang" else 30) as pool:
        pool.call(act, "fine", extra_seconds=30)
        with pytest.raises(MediaError, match=reason) as caught:
            pool.call(act, fault)
        assert caught.value.path == fault
        assert pool.call(act, "fine", extra_seconds=30) > 0


@pytest.mark.parametrize(("fault", "words"), [("raise", "no such frame"), ("killed", "out of memory")])
def test_a_fault_that_is_no_decoders_blames_no_file(fault, words):
    with SupervisedPool(1, 30) as pool, pytest.raises(ReelfeedError, match=words) as caught:
        pool.call(act, fault)
    assert not isinstance(caught.value, MediaError)


def test_a_worker_that_is_killed_once_costs_nothing():
    with SupervisedPool(1, 30) as pool:
        threading.Timer(0.1, psutil.Process(first := pool.call(act, "fine")).terminate).start()
        assert pool.call(act, "slow") != first


def test_a_slow_and_noisy_start_is_not_held_against_the_file(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("import time; print('hello', flush=True); time.sleep(0.6)")
    monkeypatch.syspath_prepend(tmp_path)
    with SupervisedPool(1, 0.5) as pool:
        assert pool.call(act, "fine") > 0


def test_a_crash_does_not_blame_the_other_threads_of_its_process():
    output = np.zeros(4, np.uint8)
    with SupervisedPool(1, 30, threads_per_process=2) as pool, ThreadPoolExecutor(2) as threads:
        first_pid = pool.call(act, "fine")
        innocent = threads.submit(pool.call, act, "slow", outputs=[output])
        guilty = threads.submit(pool.call, act, "crash")
        assert innocent.result() != first_pid
        assert isinstance(guilty.exception(), MediaError)
    assert (output == 1).all()


def test_closing_leaves_no_process_or_thread():
    threads_before = set(threading.enumerate())
    with SupervisedPool(2, 30) as pool:
        pids = set(map_ahead(lambda _: pool.call(act, "slow"), range(2), 2, 2))
    assert len(pids) == 2
    assert not any(map(psutil.pid_exists, pids))
    assert set(threading.enumerate()) <= threads_before


def test_a_script_needs_no_main_guard(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import os\nfrom reelfeed.workers import SupervisedPool\nprint('started')\n"
        "with SupervisedPool(1, 30) as pool:\n    print(pool.call(os.path.basename, 'a/b'))\n"
    )
    assert subprocess.check_output([sys.executable, script], text=True).split() == ["started", "b"]


def test_map_ahead_keeps_order_and_reads_only_so_far_ahead():
    taken = []
    results = map_ahead(lambda n: n * n, (taken.append(n) or n for n in range(100)), 3, 5)
    assert [next(results) for _ in range(4)] == [0, 1, 4, 9]
    assert len(taken) == 9
    results.close()


def test_what_runs_in_workers_imports_neither_torch_nor_pyarrow():
    modules = ["workers.child", "media.scanned", "media.video", "encoding.worker", "loading.pixels.decode"]
    script = "".join(f"import reelfeed.{name}\n" for name in modules) + "import sys; print(*sys.modules)"
    imported = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert not {"torch", "pyarrow", "reelfeed.settings"} & set(imported.stdout.split())
