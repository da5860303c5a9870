"""The one pass over each tar, judged by what a store on loopback is asked for."""

import io
import json

import numpy as np
import pytest
import xxhash
from PIL import Image

import reelfeed as rf
from reelfeed import storage
from reelfeed.datasets import probes
from reelfeed.storage import streams
from support import faults
from support.datasets import make_tar, write
from support.media import write_video
from support.s3 import running_s3

NUM_TARS, NUM_SAMPLES = 3, 60


def jpeg(seed, side=64):
    pixels = np.random.default_rng(seed).integers(0, 256, (48, side, 3), np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


def rows_of(catalog):
    return {row["path"]: row for row in catalog.table.to_pylist()}


def reasons(catalog):
    return {row["path"]: row["reason"] for row in catalog.skipped.to_pylist()}


@pytest.fixture(autouse=True)
def new_home(tmp_path, monkeypatch):
    monkeypatch.setenv("REELFEED_HOME", str(tmp_path / "home"))


@pytest.fixture(scope="module")
def s3():
    with running_s3() as server:
        yield server


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Clips, pictures with masks, sources for editing, a member that is no picture, and an unread key."""
    clip = write_video(tmp_path_factory.mktemp("clip") / "a.mp4").read_bytes()
    folder = tmp_path_factory.mktemp("tars")
    for tar in range(NUM_TARS):
        members = {"bad.jpg": b"<html>"}
        for key in range(NUM_SAMPLES):
            members[f"{key}.json"] = json.dumps({"caption": str(key), f"key{tar}": 1}).encode()
            members |= {f"{key}.jpg": jpeg(key)} if key % 4 else {f"{key}.mp4": clip}
            members |= {f"{key}.mask.jpg": jpeg(0)} if key % 4 == 1 else {}
            members |= {f"{key}.source.jpg": jpeg(0)} if key % 4 == 2 else {}
        write(folder, {f"s-{tar}.tar": make_tar(members)})
    return folder


@pytest.fixture(scope="module")
def pattern(s3, folder):
    return s3.upload(folder, "s3://bucket/tars") + "/s-{0..3}.tar"


def size_of(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


def downloads(traffic):
    return sorted(each.path[-7:] for each in traffic if each.method == "GET" and each.path.endswith(".tar"))


@pytest.mark.parametrize("verify", [False, True])
def test_each_tar_is_read_once_and_then_never(s3, folder, pattern, verify):
    with s3.counting() as first:
        catalog = rf.scan(pattern, verify=verify, scan_workers=1)
    assert downloads(first) == ["s-0.tar", "s-1.tar", "s-2.tar"]
    assert len(first) < 0.05 * NUM_TARS * NUM_SAMPLES and first.num_bytes < 1.01 * size_of(folder)
    assert reasons(catalog).keys() == {"s-3.tar", *(f"s-{tar}.tar/bad.jpg" for tar in range(NUM_TARS))}
    with s3.counting() as second:
        assert rf.scan(pattern, verify=verify).table.equals(catalog.table)
    assert downloads(second) == []

    for path in ("s-1.tar/0.mp4", "s-2.tar/1.jpg", "s-0.tar/2.source.jpg"):
        row = rows_of(catalog)[path]
        info, stamp = rf.probe(row["location"]), storage.file_version(row["location"])
        assert (row["kind"], row["width"], row["num_frames"]) == (info.kind, info.width, info.num_frames)
        assert (row["stamp"], row["content_hash"]) == (stamp, xxhash.xxh3_128_digest(stamp.encode()))
        assert row["checksum"] == xxhash.xxh3_64_intdigest(storage.read_bytes(row["location"]))
        assert row["is_verified"] == verify


def test_local_members_are_named_by_their_bytes(folder):
    row = rows_of(rf.scan(folder, scan_workers=1))["s-2.tar/1.jpg"]
    assert (row["content_hash"], row["mask_hash"]) == tuple(map(xxhash.xxh3_128_digest, [jpeg(1), jpeg(0)]))
    assert (row["stamp"], row["checksum"]) == (storage.file_version(row["location"]), None)


def test_a_broken_download_goes_on_where_it_broke(s3, folder, pattern, monkeypatch):
    monkeypatch.setattr(s3, "alter", lambda request, body: body[:100_000] if request.range else body)
    location, content = pattern.replace("{0..3}", "0"), (folder / "s-0.tar").read_bytes()
    with s3.counting() as traffic, storage.open_in_order(location, len(content)) as file:
        assert file.read() == content
    assert len(traffic) > 2 and traffic.num_bytes < 1.2 * len(content)


def test_a_scan_that_fails_keeps_the_tars_that_it_finished(s3, pattern, monkeypatch):
    monkeypatch.setenv("REELFEED_RETRY_SECONDS", "0")
    with monkeypatch.context() as patch, pytest.raises(rf.ReelfeedError, match=r"s-2\.tar still fails"):
        patch.setattr(s3, "alter", lambda request, body: b"" if request.path.endswith("s-2.tar") else body)
        rf.scan(pattern, scan_workers=1)
    with s3.counting() as traffic:
        rf.scan(pattern, scan_workers=1)
    assert downloads(traffic) == ["s-2.tar"]


def test_large_members_are_read_by_range_and_small_files_whole(s3, tmp_path, monkeypatch):
    for module in (storage, streams):
        monkeypatch.setattr(module, "JUMP_BYTES", 1 << 20)
    clip = (
        write_video(tmp_path / "a.mp4", 12).read_bytes()
        + (4 << 20).to_bytes(4)
        + b"free"
        + bytes((4 << 20) - 8)
    )
    files = {"big.tar": make_tar({f"{key}.mp4": clip for key in range(4)})}
    url = s3.upload(
        write(tmp_path / "data", files | {f"loose/{n}.jpg": jpeg(n) for n in range(9)}), "s3://bucket/x"
    )
    with s3.counting() as traffic, storage.open_in_order(f"{url}/big.tar", len(files["big.tar"])) as file:
        for start in range(0, 4 * len(clip), len(clip)):
            file.seek(start)
            assert file.read(600) == files["big.tar"][start : start + 600]
    assert len(traffic) == 4 and sum(sorted(each.num_bytes for each in traffic)[:3]) < 1 << 20
    assert rf.scan(f"{url}/big.tar", scan_workers=1).table["num_frames"].to_pylist() == [12] * 4

    with s3.counting() as traffic:
        table = rf.scan(f"{url}/loose", scan_workers=1).table
    assert [each.method for each in traffic if each.path.endswith(".jpg")] == ["GET"] * 9
    assert table["checksum"].to_pylist() == [xxhash.xxh3_64_intdigest(jpeg(n)) for n in range(9)]
    assert table["stamp"][0].as_py() == storage.file_version(f"{url}/loose/0.jpg")


def test_a_member_that_hangs_or_crashes_costs_only_itself(tmp_path, monkeypatch):
    members = {"a.jpg": jpeg(0), "b.jpg": jpeg(1) + b"please crash", "c.jpg": jpeg(2) + b"please hang"}
    data = write(tmp_path, {"0.tar": make_tar(members | {"d.jpg": jpeg(3)})}) / "0.tar"
    with monkeypatch.context() as patch:
        patch.setattr(probes, "measure_all", faults.measure_all)
        found = reasons(rf.scan(data, time_limit_seconds=4, scan_workers=1))
    assert found.keys() == {"0.tar/b.jpg", "0.tar/c.jpg"}
    assert "crashed" in found["0.tar/b.jpg"] and "`time_limit_seconds`" in found["0.tar/c.jpg"]
    assert reasons(rf.scan(data, scan_workers=1)) == {}


def test_verify_reads_a_tar_again_and_later_scans_remember_its_damage(tmp_path):
    damaged = jpeg(1)[:1000] + b"\xff\xd9"
    data = write(tmp_path, {"0.tar": make_tar({"a.jpg": jpeg(0), "b.jpg": damaged})}) / "0.tar"
    found = [list(reasons(rf.scan(data, verify=verify))) for verify in (False, True, False)]
    assert found == [[], ["0.tar/b.jpg"], ["0.tar/b.jpg"]]


def test_ranks_divide_the_tars_and_get_what_one_process_does(s3, pattern, tmp_path):
    from support.forked_ranks import run_ranks, scan_on_a_rank

    with s3.counting() as traffic:
        run_ranks(2, scan_on_a_rank, pattern, s3.environment, tmp_path)
    assert downloads(traffic) == ["s-0.tar", "s-1.tar", "s-2.tar"]
    alone = rf.scan(pattern, scan_workers=1)
    assert "key0, key1, key2" in alone.warnings[0]
    for rank in range(2):
        result = json.loads((tmp_path / f"{rank}.json").read_text())
        assert result == {"rows": str(alone.table.to_pylist()), "warnings": list(alone.warnings)}


def test_a_range_of_a_file_on_the_hub_is_all_that_is_fetched(monkeypatch):
    from huggingface_hub import hf_file_system as hub

    ranges = []
    path = hub.HfFileSystemResolvedRepositoryPath("dataset", "a/b", "main", "0.tar")
    monkeypatch.setattr(hub.HfFileSystem, "resolve_path", lambda *_, **__: path)
    monkeypatch.setattr(hub.HfFileSystem, "info", lambda *_, **__: {"size": 10**9, "type": "file"})
    monkeypatch.setattr(
        hub.HfFileSystemFile, "_fetch_range", lambda _, *ends: ranges.append(ends) or b"12345"
    )
    assert storage.read_range("hf://datasets/a/b/0.tar", 100, 5) == b"12345"
    assert ranges == [(100, 105)]
