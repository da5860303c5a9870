"""A saved plan does all that the original does, and is never trusted blindly."""

import contextlib
import json
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import reelfeed as rf
from reelfeed import storage
from reelfeed.api.saved import open_as_data
from reelfeed.cli import main
from reelfeed.errors import DamagedError
from reelfeed.planning import stored
from support.catalogs import catalog_of, image, video
from support.footage import FLAGS, plan_of, run_json, write_folder
from support.released import GOLDEN
from support.s3 import running_s3


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    for name, value in ("TABLE_PIECE_ROWS", 4), ("ARRAY_PIECE_ROWS", 16), ("FILE_BYTES", 8000):
        monkeypatch.setattr(stored, name, value)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = write_folder(tmp_path_factory.mktemp("data"))
    (folder / "empty.mp4").touch()
    return folder


def made_up_plan():
    """The plan that tests/golden/plan-v1 holds."""
    files = [
        video(3 + 7 * n, width=640 + 64 * (n % 3), label=n, repeats=1 + n % 2) if n % 4 else image(512, 512)
        for n in range(14)
    ]
    catalog = catalog_of(*files, video(9, reason="It is lost."))
    return rf.plan(catalog, "tiny:wan2.1-t2v", frames=(1, 9, 17), clips="chunks", holdout=0.2)


def everything(plan):
    ids = np.random.default_rng(0).permutation(len(plan))
    arrays = (*plan.clips, *plan.clips.take(ids), plan.buckets, plan.bucket_ids, plan.repeats, plan.held_out)
    return (
        [(array.dtype, array.tolist()) for array in arrays],
        (plan.fingerprint, repr(plan), repr(plan.catalog), plan.describe(ids), plan.expected_cache_bytes()),
        (plan.settings, plan.spec, plan.catalog.settings, plan.catalog.groups, plan.catalog.warnings),
        (plan.skipped.to_pylist(), plan.catalog.table.to_pylist(), plan.catalog.table.schema),
    )


def test_an_opened_plan_is_the_same_plan(tmp_path):
    plan = made_up_plan()
    plan.save(tmp_path)
    opened = rf.Plan.open(tmp_path)
    assert everything(opened) == everything(plan)
    assert everything(pickle.loads(pickle.dumps(opened))) == everything(pickle.loads(pickle.dumps(plan)))
    opened.save(tmp_path.with_name("copy"))
    assert everything(rf.Plan.open(tmp_path.with_name("copy"))) == everything(plan)


def test_a_plan_of_version_1_opens():
    opened, plan = rf.Plan.open(GOLDEN / "plan-v1"), made_up_plan()
    assert everything(opened)[:2] == everything(plan)[:2]
    assert opened.skipped == plan.skipped


def test_loaders_agree_and_need_no_model(data, tmp_path, monkeypatch):
    plan = plan_of(data)
    plan.save(tmp_path)
    monkeypatch.delattr(rf.families, "load")
    opened = rf.Plan.open(tmp_path)
    first, second = (rf.Loader(each, 2, device="cpu") for each in (plan, opened))
    batches = iter(first)
    next(batches)
    second.load_state_dict(first.state_dict())
    pairs = list(zip(batches, second, strict=True))
    assert pairs
    for expected, batch in pairs:
        assert torch.equal(batch["pixels"], expected["pixels"])
    assert "table" not in vars(opened.catalog)  # That would have read all of it.


def test_damage_to_any_file_is_found_or_does_no_harm(tmp_path):
    plan = made_up_plan()
    plan.save(tmp_path)
    expected, random, num_found = everything(plan), np.random.default_rng(0), 0
    for path in (paths := list(tmp_path.iterdir())):
        content = path.read_bytes()
        for place in random.integers(len(content), size=3):
            path.write_bytes(content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :])
            try:
                assert everything(rf.Plan.open(tmp_path)) == expected  # as between two pieces
            except DamagedError as error:
                num_found += path.name in str(error)
        path.write_bytes(content[:-1])
        with pytest.raises(DamagedError):
            rf.Plan.open(tmp_path)
        path.write_bytes(content)
    assert num_found > 2 * len(paths)


def test_a_piece_is_checked_when_it_is_first_used(tmp_path):
    plan = rf.plan(catalog_of(*(image(512, 512, path=f"picture {n}") for n in range(12))))
    plan.save(tmp_path)
    for path in tmp_path.glob("*.columns"):
        path.write_bytes(path.read_bytes().replace(b"picture 11", b"picture 12"))
    opened = rf.Plan.open(tmp_path)
    assert opened.describe([0]) == plan.describe([0])
    with pytest.raises(DamagedError, match="save the plan again"):
        opened.describe([11])


def test_saving_is_whole_and_replaces_nothing(data, tmp_path, monkeypatch):
    plan, folder = made_up_plan(), tmp_path / "plan"
    with monkeypatch.context() as patch, contextlib.suppress(AttributeError):
        patch.delattr(stored.Writer, "finish")
        plan.save(folder)
    with pytest.raises(rf.ReelfeedError, match="no saved plan"):
        rf.Plan.open(folder)
    plan.save(folder)
    before = {path: path.stat().st_mtime_ns for path in folder.iterdir()}
    plan.save(folder)
    with pytest.raises(rf.ReelfeedError, match="holds another plan"):
        rf.plan(plan.catalog).save(folder)
    assert {path: path.stat().st_mtime_ns for path in folder.iterdir()} == before
    for taken in (tmp_path, folder / stored.HEADER):
        with pytest.raises(rf.ReelfeedError, match="holds other data"):
            plan.save(taken)
    with pytest.raises(rf.ReelfeedError, match="inside the data folder"):
        plan_of(data).save(data / "plan")
    with pytest.raises(rf.ReelfeedError, match="A saved plan"):
        rf.scan(folder)


def test_a_newer_version_is_refused(tmp_path):
    header = shutil.copytree(GOLDEN / "plan-v1", tmp_path / "plan") / stored.HEADER
    header.write_text(json.dumps(json.loads(header.read_text()) | {"version": 99}))
    with pytest.raises(rf.ReelfeedError, match="Upgrade reelfeed"):
        rf.Plan.open(header.parent)


def test_a_remote_plan_is_fetched_once_and_a_damaged_copy_again(tmp_path, monkeypatch):
    monkeypatch.setenv("REELFEED_HOME", str(tmp_path / "home"))
    plan = rf.plan(catalog_of(image(512, 512), image(640, 480)))
    with running_s3() as s3:
        url = s3.upload(tmp_path, "s3://plans") + "/plan"
        plan.save(url)
        with s3.counting() as traffic, ThreadPoolExecutor(4) as pool:
            opened = list(pool.map(rf.Plan.open, [url] * 4))
        fetched = [each.path for each in traffic if each.method == "GET" and each.path.endswith(".columns")]
        assert len(fetched) == len(set(fetched)) == len(storage.list_folder(url)) - 1
        assert everything(opened[-1]) == everything(plan)
        for path in (tmp_path / "home" / "plans").iterdir():
            storage.write_bytes(str(path), [bytes(path.stat().st_size)])
        assert everything(rf.Plan.open(url)) == everything(plan)


def test_the_commands_take_a_saved_plan(data, tmp_path, capsys):
    saved, cache = tmp_path / "plan", tmp_path / "cache"
    summary = run_json(capsys, "plan", data, *FLAGS, "--save", saved)
    assert run_json(capsys, "plan", saved, "--report", tmp_path / "report.html") == summary
    assert run_json(capsys, "plan", saved, *FLAGS) == summary
    assert open_as_data(str(saved), None, {"time_limit_seconds": 9}).catalog.settings.time_limit_seconds == 9
    for flags, cause in [
        (["--frames", "9", "--trigger", "ohwx"], "--trigger, --frames cannot change it"),
        (["--model", "tiny:flux-dev"], "made for wan2.1-t2v"),
    ]:
        assert main(["plan", str(saved), *flags]) == 1
        assert cause in " ".join(capsys.readouterr().err.split())

    manifest = run_json(capsys, "encode", saved, "--cache", cache)["manifest"]
    assert run_json(capsys, "encode", data, *FLAGS, "--cache", cache)["manifest"] == manifest
    for steps in (1, 2):
        result = rf.train(saved, "tiny:wan2.1-t2v", tmp_path / "run", steps=steps, from_pixels=True)
        assert result.step == steps
