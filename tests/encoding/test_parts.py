"""`encode` in independent parts."""

import os
import re
import shutil
import signal
import subprocess
import sys
import tarfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import reelfeed as rf
from reelfeed.cache import joining, manifest, upkeep
from reelfeed.cache.index import Index
from reelfeed.cli import main
from reelfeed.encoding import parts
from support import edits
from support.footage import MODEL, PLAN, contents, plan_of, run_json, write_folder
from support.jobs import wait_until
from support.media import write_image, write_video
from support.parts import encode_on_two_ranks, no_decode_processes, quick_encoders
from support.planner import save_planner
from support.s3 import running_s3
from support.training import losses, on_ranks, run

SCRIPT = Path(__file__).parents[2] / "examples/encode_parts.sbatch"


@pytest.fixture(scope="module", autouse=True)
def stand_ins():
    with no_decode_processes(), quick_encoders():
        yield


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    """Two images and three videos of two clips. Only the first has a mask, and the last two captions."""
    root = tmp_path_factory.mktemp("footage")
    data = write_folder(root / "data")
    write_image(root / "masks/image0.png", 48, 48)
    (data / "video2.txt").write_text("one\nimage number 0")
    catalog = rf.scan(data, masks=root / "masks", caption_lines="variants")
    return rf.plan(catalog, MODEL, **PLAN, clips="chunks", holdout=0.3)


@pytest.fixture(scope="module")
def whole(plan, tmp_path_factory):
    return rf.encode(plan, tmp_path_factory.mktemp("whole"))


def encode_parts(plan, cache, numbers, num_parts, **options):
    return [rf.encode(plan, cache, part=(number, num_parts), **options) for number in numbers][-1]


def assert_same(cache, expected):
    assert cache.fingerprint == expected.fingerprint
    assert cache.describe(range(len(cache))) == expected.describe(range(len(expected)))
    for batch, other in zip(*(rf.Loader(each, shuffle=False) for each in (cache, expected)), strict=True):
        assert batch.keys() == other.keys()
        for name in batch.keys() & {"latents", "tokens", "text_embeds", "loss_mask"}:
            assert batch[name].equal(other[name])


@pytest.mark.parametrize(
    "order", [[2, 0, 0, 1], [8, 7, 6, 5, 4, 3, 2, 1, 0]], ids=["one twice", "some empty"]
)
def test_parts_make_the_cache_that_one_encode_makes(plan, whole, tmp_path, order):
    num_parts = max(order) + 1
    assert encode_parts(plan, tmp_path, order[:-1], num_parts) is None
    with pytest.raises(
        rf.ReelfeedError, match=f"in {num_parts} parts, and these are not finished: {order[-1]}\\."
    ):
        rf.Cache(tmp_path)
    joined = encode_parts(plan, tmp_path, order[-1:], num_parts)
    assert_same(rf.Cache(tmp_path), whole)
    shards = sorted(tmp_path.glob("shards/*"))
    assert encode_parts(plan, tmp_path, order[:1], num_parts).name == joined.name
    assert rf.encode(plan, tmp_path).fingerprint == whole.fingerprint
    assert sorted(tmp_path.glob("shards/*")) == shards


def test_parts_are_stretches_of_about_equal_cost(plan, monkeypatch):
    monkeypatch.setattr(parts, "_SAMPLES_AT_ONCE", 3)
    frames = plan.buckets[plan.bucket_ids, 0]
    assert frames.tolist() == [1, 1, 5, 5, 5, 5, 5, 5]
    assert [parts.bounds_of(plan, part, 3) for part in range(3)] == [(0, 4), (4, 6), (6, 8)]
    for wrong in ((3, 3), (-1, 3), (0, 0), 3, (0.5, 2)):
        with pytest.raises(rf.SettingsError, match="`part`"):
            rf.encode(plan, "unused", part=wrong)


def test_parts_of_an_editing_plan(tmp_path):
    plan = rf.plan(rf.scan(edits.write_edits(tmp_path / "edits")), edits.MODEL, **edits.PLAN)
    options = {"planner": save_planner(tmp_path / "planner"), **edits.ENCODE}
    expected = rf.encode(plan, tmp_path / "whole", **options)
    plan.save(tmp_path / "plan")
    assert_same(
        encode_parts(rf.Plan.open(tmp_path / "plan"), tmp_path / "parts", [1, 2, 0], 3, **options), expected
    )


def test_a_partial_name_keeps_its_samples(tmp_path, capsys, caplog):
    data, cache = write_folder(tmp_path / "data", 0, 6), tmp_path / "cache"
    plan = plan_of(data)
    (data / "image4.png").rename(tmp_path / "away.png")
    encode_parts(plan, cache, [2, 0], 3)
    early = rf.Cache(cache, partial=True)
    assert sorted(path for path, _ in contents(early)) == ["image0.png", "image1.png", "image5.png"]
    assert [each["path"] for each in early.failed] == ["image4.png"]
    rf.Loader(early, rank=0, world_size=2)
    assert "is still growing" in caplog.text and "(1). Run these parts again to retry them: 2." in caplog.text
    assert main(["cache", "info", str(cache)]) == 0
    assert "These are not: 1. These left out files that failed: 2." in capsys.readouterr().out
    run(tmp_path / "run", cache, steps=1, partial=True)

    (tmp_path / "away.png").rename(data / "image4.png")
    assert len(encode_parts(plan, cache, [2, 1], 3)) == len(rf.Cache(cache, partial=True)) == 6
    rf.encode(plan_of(data, resolution=16), cache)
    assert run_json(capsys, "cache", "gc", cache, "--keep", "1")["shards_removed"] == 0
    with mock.patch.dict(os.environ, REELFEED_HOME=str(tmp_path / "other machine")):
        assert_same(rf.Cache(shutil.copytree(cache, tmp_path / "copy"), early.name), early)
    caplog.set_level("INFO", "reelfeed")
    run(tmp_path / "run", cache, steps=2)
    assert len(losses(tmp_path / "run")) == 2 and early.name in caplog.text

    (job,) = run_json(capsys, "cache", "info", cache)["parts"]
    assert run_json(capsys, "cache", "gc", cache, "--drop", job["name"])["shards_removed"] > 0
    with pytest.raises(rf.SettingsError, match="lacks the parts"):
        rf.Cache(cache, early.name)
    assert len(contents(rf.Cache(cache))) == 6 and not list(cache.glob("parts/*"))


def test_jobs_in_one_folder_are_kept_apart(plan, whole, tmp_path):
    cache = shutil.copytree(whole.location, tmp_path / "cache")
    shards = sorted(cache.glob("shards/*"))
    encode_parts(plan, cache, [0], 2)
    encode_parts(plan, cache, [1], 3)
    assert sorted(cache.glob("shards/*")) == shards
    assert encode_parts(plan, cache, [1], 2, posterior="sample") is None
    with pytest.raises(rf.ReelfeedError, match=f"not finished: 0\\..*other.* settings.*name='{whole.name}'"):
        rf.Cache(cache)
    assert sorted(job["missing"] for job in upkeep.summarize(str(cache))["parts"]) == [[0], [0, 2], [1]]
    assert encode_parts(plan, cache, [1], 2).fingerprint == rf.Cache(cache).fingerprint == whole.fingerprint


def test_a_job_begun_by_mistake_is_dropped_and_a_part_without_footage_is_named(tmp_path, capsys, caplog):
    data, cache = write_folder(tmp_path / "data", 0, 4), tmp_path / "cache"
    plan = plan_of(data)
    encode_parts(plan, cache, [0], 2)
    encode_parts(plan, cache, [0], 20)
    with pytest.raises(rf.ReelfeedError, match="begun by mistake") as error:
        rf.Cache(cache)
    run_json(capsys, *str(error.value).split("`")[-2].split()[1:])
    assert len(run_json(capsys, "cache", "preview", cache, "--output", tmp_path / "seen")["pictures"]) == 2

    data.rename(tmp_path / "away")
    assert len(encode_parts(plan, cache, [1], 2)) == 2
    assert "(2). Run these parts again to retry them: 1." in caplog.text
    (tmp_path / "away").rename(data)
    assert len(encode_parts(plan, cache, [1], 2)) == 4


def test_a_join_that_is_killed_or_overtaken(plan, whole, tmp_path):
    store = manifest.Draft.store

    def die(draft, folder, name):
        if folder.root == str(tmp_path):
            (tmp_path / "manifests").mkdir()
            for suffix in ("unfinished", "safetensors"):
                (tmp_path / f"manifests/{name}.{suffix}").touch()
            raise KeyboardInterrupt
        store(draft, folder, name)

    with mock.patch.object(manifest.Draft, "store", die), pytest.raises(KeyboardInterrupt):
        encode_parts(plan, tmp_path, [0, 1], 2)
    (job,) = upkeep.summarize(str(tmp_path))["parts"]
    assert job["awaits_join"]
    with pytest.raises(rf.SettingsError, match="finished but not joined"):
        upkeep.collect_garbage(str(tmp_path), None, [job["name"]], dry_run=False)
    with mock.patch.object(joining.leases, "writing", side_effect=rf.StorageError("read-only")):
        assert_same(rf.Cache(tmp_path), whole)

    def overtake(draft, folder, name):
        with mock.patch.object(manifest.Draft, "store", store):
            assert encode_parts(plan, tmp_path, [0], 2).name == name
        store(draft, folder, name)

    with mock.patch.object(manifest.Draft, "store", overtake):
        assert_same(rf.Cache(tmp_path), whole)
    assert len(list(tmp_path.glob("manifests/*"))) == 4


def test_verify_and_gc_know_of_parts(plan, whole, tmp_path, capsys):
    encode_parts(plan, tmp_path, [0, 1], 3)
    with (
        mock.patch.object(manifest.Draft, "store", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        encode_parts(plan, tmp_path, [2], 3)
    early = rf.Cache(tmp_path, partial=True)
    assert run_json(capsys, "cache", "gc", tmp_path)["shards_removed"] == 0
    assert main(["cache", "info", str(tmp_path)]) == 0
    assert "2 of 3 are finished. These are not: 2." in capsys.readouterr().out

    shard = next(tmp_path.glob("shards/*00001-*"))
    shard.write_bytes(shard.read_bytes()[:-1] + b"!")
    next(tmp_path.glob("parts/*/manifests/1000000-*.json")).write_text("{")
    reasons = [each["reason"] for each in run_json(capsys, "cache", "verify", tmp_path, status=1)["damaged"]]
    assert "Run part 0/3 again" in reasons[0] and "Part 1/3 needs it" in reasons[1]
    with pytest.raises(rf.ReelfeedError, match="part 0/3"):
        rf.Cache(tmp_path, partial=True)
    assert_same(encode_parts(plan, tmp_path, [0, 1, 2], 3), whole)
    assert run_json(capsys, "cache", "verify", tmp_path)["damaged"] == []
    assert len(contents(rf.Cache(tmp_path, early.name))) == (~early.held_out).sum()


def test_a_part_in_a_store_fetches_each_clip_once_and_nothing_that_others_wrote(tmp_path):
    def upload(folder):
        with tarfile.open(tmp_path / "tars/0.tar", "w") as tar:
            for file in sorted(folder.iterdir()):
                tar.add(file, file.name)
        return s3.upload(tmp_path / "tars", "s3://bucket/tars")

    (tmp_path / "tars").mkdir()
    with running_s3() as s3:
        plan, cache = plan_of(upload(write_folder(tmp_path / "data", 4, 0))), "s3://bucket/cache"
        encode_parts(plan, cache, [0], 2)
        assert len(rf.Cache(cache, partial=True)) == 2
        write_video(tmp_path / "data/video3.mp4", 12, 48, 48, 16, tint=9)
        upload(tmp_path / "data")
        with s3.counting() as traffic:
            joined = encode_parts(plan, cache, [1], 2)
        assert [each.method for each in traffic if ".tar" in each.path] == ["GET"] * 2
        assert not [each for each in traffic if re.search("/(shards|index)/.{7}00000-", each.path)]
        assert len(contents(joined)) == 3 and "It changed after" in joined.failed[0]["reason"]

        rows = "".join(f"\nvideo{number}.mp4,a,48,48,16,12" for number in (0, 1, 7))
        (tmp_path / "data/list.csv").write_text("path,text,width,height,fps,frames" + rows)
        data = s3.upload(tmp_path / "data", "s3://bucket/data")
        with s3.counting() as traffic:
            plan = rf.plan(rf.scan(f"{data}/list.csv", trust_table=True), MODEL, **PLAN)
        assert [each.method for each in traffic if ".mp4" in each.path] == ["HEAD"]
        joined = encode_parts(plan, tmp_path / "trusted", [0], 1)
        assert len(joined) == 2 and "does not exist" in joined.failed[0]["reason"]


def test_ranks_share_a_part_agree_on_what_is_finished_and_keep_neighbours_together(plan, whole, tmp_path):
    sizes = np.random.default_rng(0).choice([16, 32], (320, 2)).tolist()
    for number, size in enumerate(sizes):
        write_image(tmp_path / f"many/{number}.png", *size, index=number % 200, tint=number / 7)
        (tmp_path / f"many/{number}.txt").write_text(f"{number} " + "a" * (number * 7 % 23))
    plan_of(tmp_path / "many").save(tmp_path / "many-plan")
    plan.save(tmp_path / "plan")
    folders = [tmp_path / name for name in ("plan", "cache", "many-plan", "many-cache", "own")]
    assert [
        "found other parts" in error for error in on_ranks(2, encode_on_two_ranks, *folders) if error
    ] == [True]
    assert_same(rf.Cache(tmp_path / "cache"), whole)

    own = list(rf.Loader(rf.Cache(tmp_path / "own"), shuffle=False))
    assert {batch["rank"].item() for batch in own} == {0, 1}
    for batch, expected in zip(own, rf.Loader(plan, shuffle=False), strict=True):
        assert batch["pixels"].equal(expected["pixels"])

    cache = rf.Cache(tmp_path / "many-cache")
    shards, offsets = cache.arrays["entry_shard"], cache.arrays["entry_offset"]
    places = np.argsort(np.lexsort((offsets, shards)))
    latents, texts = (cache.slots[slot].entries for slot in ("latents", "texts"))
    texts = texts[np.argsort(places[latents])]
    is_near = (np.diff(shards[texts]) == 0) & (np.abs(np.diff(places[texts])) <= 30)
    assert len(cache) == 320 and is_near.mean() > 0.9


# The real command, whose third clip takes for ever. Nothing is due to be stored before that.
_SLOW_COMMAND = """
import pathlib, sys, time
from reelfeed.cache import writer
from reelfeed.cli import main
from reelfeed.encoding import latents
from support.parts import quick_encoders
writer._FIRST_SHARD_SECONDS, latents._CPU_BATCH_PIXELS = 600, 1
encode, count = latents._VaeRunner.encode, iter(range(9))
def slowly(*arguments):
    if next(count) == 2:
        pathlib.Path("midway").touch()
        time.sleep(600)
    return encode(*arguments)
latents._VaeRunner.encode = slowly
with quick_encoders():
    sys.exit(main())
"""


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
def test_the_slurm_example_requeues_and_encodes_nothing_twice(plan, whole, tmp_path, monkeypatch, capsys):
    def stand_in(name, text):
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)

    monkeypatch.chdir(tmp_path)
    plan.save("plan")
    slurm = {"ARRAY_JOB_ID": 77, "ARRAY_TASK_ID": 0, "PROCID": 3, "LOCALID": 3, "NTASKS": 8, "JOB_ID": 78}
    for name, value in slurm.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=os.pathsep)
    stand_in("scontrol", '#!/bin/sh\necho "$@" >> scontrol.log')
    stand_in("reelfeed", f"#!{sys.executable}{_SLOW_COMMAND}")
    command = ["bash", SCRIPT, "plan", "cache", "2", "--decode-workers", "1"]
    with subprocess.Popen(command) as task:
        try:
            wait_until(lambda: Path("midway").exists() or task.poll() is not None)
        finally:
            task.send_signal(signal.SIGUSR1)
    assert task.returncode == 128 + signal.SIGTERM
    assert Path("scontrol.log").read_text() == "requeue 77_0\n"

    # The other tasks run what the script asks for in this process, which saves importing torch.
    stand_in("reelfeed", '#!/bin/sh\necho "$@"')
    counts = []
    for task_id in "01":
        monkeypatch.setenv("SLURM_ARRAY_TASK_ID", task_id)
        result = run_json(capsys, *subprocess.check_output(command, text=True).split())
        counts.append([result[name] for name in ("latents_reused", "latents_encoded", "missing_parts")])
    assert counts == [[2, 3, [1]], [0, 3, []]]
    assert Path("scontrol.log").read_text() == "requeue 77_0\n"
    layouts = Index(rf.Cache("cache")._folder).table["layout"].to_pylist()
    assert sum("latents" in layout for layout in layouts) == 8
    assert_same(rf.Cache("cache"), whole)
