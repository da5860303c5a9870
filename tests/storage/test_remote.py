import os
import signal
import socket
import subprocess
import sys
import threading
import time

import numpy as np
import psutil
import pytest
import torch

import reelfeed as rf
from reelfeed import storage
from reelfeed.cache import writer
from reelfeed.errors import StorageError
from reelfeed.storage import files, remote
from reelfeed.workers import SupervisedPool
from support.footage import FLAGS, contents, encode_counts, plan_of, run_json, write_folder
from support.media import write_video
from support.s3 import running_s3


@pytest.fixture(scope="module")
def s3():
    with running_s3() as server:
        yield server


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("data"), 6, 2)


@pytest.fixture(scope="module")
def data(s3, folder):
    url = s3.upload(folder, "s3://bucket/data")
    remote._resolve(url)[0].retries = 1
    return url


@pytest.fixture(scope="module")
def expected(folder, tmp_path_factory):
    return contents(rf.encode(plan_of(folder), tmp_path_factory.mktemp("cache")))


@pytest.fixture(scope="module")
def cache(data):
    return rf.encode(plan_of(data), "s3://bucket/cache").location


@pytest.fixture
def fetched(monkeypatch):
    """The sizes of this process's ranged requests."""
    sizes, read_range = [], files.read_range

    def spy(location, offset, num_bytes):
        sizes.extend([num_bytes] * storage.is_remote(location))
        return read_range(location, offset, num_bytes)

    monkeypatch.setattr(files, "read_range", spy)
    monkeypatch.setattr(storage, "read_range", spy)
    return sizes


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for sample, batch in found.items():
        for key in ("latents", "text_embeds"):
            torch.testing.assert_close(batch[key], expected[sample][key])


def test_a_remote_cache_of_remote_data_equals_a_local_one(data, cache, expected, capsys):
    assert_same(contents(rf.Cache(cache)), expected)
    assert encode_counts(capsys, data, cache) == (0, 0)
    assert run_json(capsys, "cache", "verify", cache)["damaged"] == []
    assert run_json(capsys, "cache", "gc", cache)["shards_removed"] == 0


def test_a_remote_file_is_keyed_by_its_etag(s3, tmp_path, capsys):
    data = s3.upload(write_folder(tmp_path / "data", 1, 0), "s3://bucket/first")
    assert encode_counts(capsys, data, tmp_path / "cache") == (1, 1)
    assert encode_counts(capsys, s3.upload(tmp_path / "data", "s3://bucket/second"), tmp_path / "cache") == (
        0,
        0,
    )
    write_video(tmp_path / "data/video0.mp4", 12, 48, 48, 16, tint=5)
    assert encode_counts(capsys, s3.upload(tmp_path / "data", data), tmp_path / "cache") == (1, 0)


def test_a_clip_is_read_by_range(s3, tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (300, 96, 128, 3), np.uint8)
    path = write_video(tmp_path / "long.mp4", frames=list(noise), gop=10)
    url = s3.upload(tmp_path, "s3://bucket/long")
    with s3.counting() as traffic:
        frames = rf.read_frames(f"{url}/long.mp4", [150, 153])
    assert np.array_equal(frames, rf.read_frames(path, [150, 153]))
    assert 0 < traffic.num_bytes < path.stat().st_size / 4


@pytest.mark.parametrize("limit_bytes", [10**9, 3000])
def test_a_local_copy_saves_requests_and_keeps_to_its_limit(cache, expected, tmp_path, fetched, limit_bytes):
    def shard_requests():
        opened = rf.Cache(cache, local_copy=tmp_path, local_copy_bytes=limit_bytes)
        fetched.clear()
        assert len(list(rf.Loader(opened))) == 8
        num_requests = len(fetched)
        assert_same(contents(opened), expected)
        return num_requests

    first, second = shard_requests(), shard_requests()
    assert first == 16
    assert 0 < second < first if limit_bytes == 3000 else second == 0
    assert sum(path.stat().st_size for path in tmp_path.glob("*/*/*")) <= limit_bytes


def test_a_run_rides_out_a_restart_of_the_store(s3, data, expected, monkeypatch):
    restarts, write = [], writer.ShardWriter._write

    def interrupt():
        s3.stop()
        restarts.append(threading.Timer(1.5, s3.start))
        restarts[-1].start()

    def write_into_an_outage(self, tensors):
        if not restarts and any("latents" in name for name in tensors):
            interrupt()
        write(self, tensors)

    monkeypatch.setattr(writer, "SHARD_BYTES", 1)
    monkeypatch.setattr(writer.ShardWriter, "_write", write_into_an_outage)
    cache = rf.encode(plan_of(data), "s3://bucket/restarted")
    assert cache.failed == []
    interrupt()
    assert_same(contents(cache), expected)
    assert len(restarts) == 2


def test_a_lasting_fault_is_an_error_and_blames_no_file(s3, data, cache, monkeypatch):
    monkeypatch.setenv("REELFEED_RETRY_SECONDS", "0.3")
    datasets = plan_of(data), rf.Cache(cache)
    s3.stop()
    try:
        for dataset in datasets:
            with pytest.raises(rf.ReelfeedError, match=r"s3://bucket/.* still fails") as caught:
                next(iter(rf.Loader(dataset)))
            assert not isinstance(caught.value, rf.MediaError)
    finally:
        s3.start()


def test_every_key_is_used_or_listed(s3, data, folder, tmp_path, capsys):
    keys = ["a.mp4", "a.mp4/b.mp4", "/c.mp4", "sub//d.mp4", "sub///deep/e.mp4", "sub/f.mp4"]
    for key in keys:
        storage.write_bytes(f"s3://bucket/odd/{key}", [(folder / "video0.mp4").read_bytes()])
    storage.write_bytes("s3://bucket/odd", [])  # Some tools mark a folder like this.
    table = rf.scan("s3://bucket/odd").table
    assert sorted(table["path"].to_pylist()) == sorted(keys)
    assert table["reason"].null_count == 3
    result = run_json(capsys, "proxy", "s3://bucket/odd", "--output", tmp_path)
    assert (result["videos_written"], len(result["failed"])) == (2, 4)


def test_missing_credentials_are_an_error_at_once_and_a_public_bucket_needs_none(s3, data, tmp_path):
    remote._resolve(data)[0].chmod(f"{data}/video0.mp4", "public-read")
    nowhere = dict.fromkeys(
        ["HOME", "AWS_SHARED_CREDENTIALS_FILE", "AWS_CONFIG_FILE"], str(tmp_path / "none")
    )
    environment = {name: value for name, value in s3.environment.items() if "KEY" not in name} | nowhere
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    command = [sys.executable, "-c", f"import reelfeed as rf; print(rf.probe('{data}/video0.mp4').width)"]
    refused = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=40)
    assert "is refused: Unable to locate credentials" in refused.stderr
    assert "FSSPEC_S3_ANON=true" in refused.stderr
    assert subprocess.check_output(command, env=environment | {"FSSPEC_S3_ANON": "true"}) == b"48\n"


def test_an_outage_that_outlasts_the_time_limit_blames_no_file(monkeypatch):
    monkeypatch.setenv("REELFEED_RETRY_SECONDS", "1")
    with socket.socket() as reserved, SupervisedPool(1, 0.3) as pool:
        reserved.bind(("127.0.0.1", 0))  # Nothing listens on it.
        with pytest.raises(StorageError, match="still fails"):
            pool.call(rf.probe, f"http://127.0.0.1:{reserved.getsockname()[1]}/a.mp4")


def test_two_nodes_share_the_work_and_a_killed_node_loses_none(data, expected, tmp_path, capsys):
    cache = "s3://bucket/nodes"
    # Node 1 of the first job stands still at its second latent, where it is killed.
    script = tmp_path / "node.py"
    script.write_text(
        "import os, sys, time\nfrom reelfeed.cache import writer\nfrom reelfeed.cli import main\n"
        "writer.SHARD_BYTES, write, count = 1, writer.ShardWriter._write, iter(range(99))\n"
        "def stalling(self, tensors):\n"
        "    if os.environ['RANK'] == '1' and 'latents' in min(tensors) and next(count):\n"
        f"        open({str(tmp_path / 'stalled')!r}, 'w').close(); time.sleep(600)\n"
        "    write(self, tensors)\n"
        "writer.ShardWriter._write = stalling\nsys.exit(main())"
    )

    def launch(*program):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1"]
        arguments = [*program, "encode", data, *FLAGS, "--cache", cache, "--json"]
        return [
            subprocess.Popen(
                [*torchrun, f"--master-port={port}", f"--node-rank={node}", *arguments],
                env=os.environ | {"REELFEED_HOME": str(tmp_path / f"home{node}")},
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
            )
            for node in range(2)
        ]

    survivor, victim = launch(script)
    while not (tmp_path / "stalled").exists():
        assert victim.poll() is None, victim.stderr.read()
        time.sleep(0.1)
    for process in (*psutil.Process(victim.pid).children(), victim):
        process.send_signal(signal.SIGKILL)
    victim.communicate()
    assert "Another rank stopped" in survivor.communicate()[1]

    outputs = [node.communicate() for node in launch("-m", "reelfeed")]
    assert '"latents_encoded": 3, "latents_reused": 5, "texts_encoded": 0' in outputs[0][0], outputs[0][1]
    assert outputs[1][0] == ""
    assert_same(contents(rf.Cache(cache)), expected)
    assert encode_counts(capsys, data, cache) == (0, 0)
