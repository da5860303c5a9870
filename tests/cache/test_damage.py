"""Damage to a cache changes no batch in silence, and the remedy in its error repairs it."""

import contextlib
import errno
import os
import random
import shutil
import subprocess
import sys
import time

import filelock
import fsspec
import pytest
import torch
from PIL import Image

import reelfeed as rf
from reelfeed.cache import dataset, leases, reading, upkeep, writer
from reelfeed.cache.folder import CacheFolder
from reelfeed.storage import files
from support.damage import NUM_CASES, damage, follow_remedy
from support.footage import MODEL, plan_of, run_json, write_folder
from support.released import GOLDEN


@pytest.fixture(scope="module")
def encoded(tmp_path_factory):
    """Two manifests that share some of several shards, with their plans and their batches."""
    root = tmp_path_factory.mktemp("damage")
    data = write_folder(root / "data", num_videos=1, num_images=2)
    Image.new("L", (48, 48), 128).save(root / "image0.png")
    (root / "masks").mkdir()
    shutil.move(root / "image0.png", root / "masks")
    plans = [
        plan_of(data, frames=1),
        rf.plan(rf.scan(data, masks=root / "masks"), MODEL, resolution=32, frames=(1, 5)),
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(writer, "_SHARD_ENTRIES", 2)
        patch.setattr(writer, "_FIRST_SHARD_SECONDS", 1000)
        names = [rf.encode(plan, root / "cache", decode_workers=1).name for plan in plans]
    return root / "cache", plans, {name: read(root / "cache", name) for name in [*names, None]}


@pytest.fixture
def cache(encoded, tmp_path):
    return shutil.copytree(encoded[0], tmp_path / "cache")


def read(folder, name=None, **options):
    """All that the loader gives, with the empty caption too."""
    loader = rf.Loader(rf.Cache(folder, name, **options), batch_size=3, caption_dropout=0.3, epochs=3)
    return [
        (loader.describe(batch), {key: as_plain(value) for key, value in batch.items()}) for batch in loader
    ]


def as_plain(value):
    if isinstance(value, torch.Tensor):
        return value.shape, value.dtype, value.contiguous().view(torch.uint8).numpy().tobytes()
    return value


def flip(path, place=-1):
    data = bytearray(path.read_bytes())
    data[place] ^= 1
    path.write_bytes(data)


def latent_shard(folder, name=None):
    cache = rf.Cache(folder, name)
    shard = cache.shards[cache.arrays["entry_shard"][cache.slots["latents"].entries[0]]]
    return folder / f"shards/{shard}.safetensors"


@pytest.mark.timeout(0)
def test_any_damage_gives_the_same_batches_or_an_error_whose_remedy_works(encoded, tmp_path):
    original, plans, expected = encoded
    outcomes = []
    for seed in range(NUM_CASES * 7 // 8):
        folder = shutil.copytree(original, tmp_path / str(seed))
        case = f"Seed {seed}: {damage(folder, random.Random(seed))}"
        errors = []
        for name, batches in expected.items():
            try:
                assert read(folder, name) == batches, case
            except rf.ReelfeedError as error:
                assert str(folder) in str(error), case
                errors.append(error)
        outcomes.append(bool(errors))

        shards = set(folder.glob("shards/*"))  # Every one is in use.
        with contextlib.suppress(rf.ReelfeedError):
            upkeep.collect_garbage(str(folder), None, [], dry_run=False)
        assert set(folder.glob("shards/*")) == shards, case

        if errors and seed % 16 == 0:  # Encoding takes far longer than the rest.
            for error in errors[:1]:
                follow_remedy(error, folder)
            for plan, batches in zip(plans, expected.values(), strict=False):
                for _ in range(3):  # A file that claims to be newer has a remedy of its own.
                    try:
                        repaired = rf.encode(plan, folder, decode_workers=1)
                        found = read(folder, repaired.name)
                        break
                    except rf.ReelfeedError as error:
                        follow_remedy(error, folder)
                assert [rows for rows, _ in found] == [rows for rows, _ in batches], case
                assert repaired.fingerprint == rf.Cache(original, [*expected][plans.index(plan)]).fingerprint
        shutil.rmtree(folder)
    assert 0.6 < sum(outcomes) / len(outcomes) < 0.98  # Damage to the index changes nothing.


def test_checking_can_be_turned_off(encoded, cache):
    flip(shard := latent_shard(cache))
    with pytest.raises(rf.ReelfeedError, match=f"{shard.name} is damaged.*reelfeed cache verify"):
        read(cache)
    assert read(cache, checksums=False) != encoded[2][None]
    options = {"steps": 3, "eval_samples": 0, "save": False}
    with pytest.raises(rf.ReelfeedError, match=shard.name):
        rf.train(cache, MODEL, cache.parent / "checked", **options)
    assert rf.train(cache, MODEL, cache.parent / "not", checksums=False, **options).step == 3


def test_a_changed_shard_name_in_a_manifest_is_noticed_by_all_and_mended_in_place(encoded, cache, capsys):
    name, shard = rf.Cache(cache).name, latent_shard(cache).stem
    path = cache / f"manifests/{name}.json"
    path.write_text(path.read_text().replace(shard, f"{int(shard[0], 16) ^ 1:x}{shard[1:]}"))
    with pytest.raises(rf.ReelfeedError, match=f"{name}.json is damaged"):
        rf.Cache(cache)
    assert run_json(capsys, "cache", "info", cache)["damaged_manifests"] == [name]
    assert (
        run_json(capsys, "cache", "verify", cache, status=1)["damaged"][0]["path"] == f"manifests/{name}.json"
    )
    with pytest.raises(rf.ReelfeedError, match="has removed nothing"):
        upkeep.collect_garbage(str(cache), 1, [], dry_run=False)

    assert rf.encode(encoded[1][1], cache).name == name
    assert read(cache) == encoded[2][name]
    assert run_json(capsys, "cache", "verify", cache)["damaged"] == []


def test_a_manifest_that_a_killed_run_left_unfinished_is_no_damage(encoded, cache, monkeypatch, capsys):
    rename = os.replace

    def killed_before_the_json(source, target):
        if target.endswith(".json"):
            raise KeyboardInterrupt
        rename(source, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "replace", killed_before_the_json)
        rf.encode(encoded[1][0], cache)
    assert list(cache.glob("manifests/000003*"))
    assert read(cache) == encoded[2][None]
    assert run_json(capsys, "cache", "verify", cache)["damaged"] == []
    run_json(capsys, "cache", "gc", cache)
    assert not list(cache.glob("manifests/000003*"))


def test_shards_that_are_restored_are_sound_again(encoded, cache, capsys):
    (cache / "shards").rename(cache / "away")
    assert len(run_json(capsys, "cache", "verify", cache, status=1)["damaged"]) > 3
    (cache / "away").rename(cache / "shards")
    assert read(cache) == encoded[2][None]

    flip(shard := latent_shard(cache))
    run_json(capsys, "cache", "verify", cache, status=1)
    flip(shard)
    assert run_json(capsys, "cache", "verify", cache)["damaged"] == []
    assert read(cache) == encoded[2][None]


@pytest.mark.parametrize("fixture", ["cache-v1", "editing-cache-v1/cache"])
def test_version_1_is_checked_by_whole_shards_and_gains_the_rest_from_verify(
    fixture, tmp_path, monkeypatch, capsys, caplog
):
    def tensors():
        return [as_plain(batch["text_embeds"]) for batch in rf.Loader(rf.Cache(folder))]

    folder = shutil.copytree(GOLDEN / fixture, tmp_path / "cache")
    expected, shard, before = tensors(), latent_shard(folder), rf.Cache(folder)
    place = int(before.arrays["entry_offset"][before.slots["latents"].entries[0]])
    flip(shard, place)
    with pytest.raises(rf.ReelfeedError, match=shard.name):
        tensors()
    flip(shard, place)

    monkeypatch.setattr(dataset, "_MOST_SHARDS_CHECKED_WHOLE", 0)  # as for a large cache
    assert tensors() == expected
    assert caplog.text.count("adds their checksums") == 1
    run_json(capsys, "cache", "verify", folder)
    run_json(capsys, "cache", "gc", folder)
    assert tensors() == expected
    assert (rf.Cache(folder).name, rf.Cache(folder).fingerprint) == (before.name, before.fingerprint)
    assert caplog.text.count("adds their checksums") == 1
    flip(shard, place)
    with pytest.raises(rf.ReelfeedError, match=shard.name):
        tensors()


def test_a_writer_on_another_node_holds_off_gc_until_its_lease_runs_out(cache, monkeypatch):
    def is_writing():
        return upkeep.collect_garbage(str(cache), None, [], dry_run=True)["writer_running"]

    hold = "import os, sys; from reelfeed.cache import leases, folder; leases._host = lambda: 'another'\n"
    hold += "with leases.writing(folder.CacheFolder(sys.argv[1])): os._exit(0)"
    subprocess.run([sys.executable, "-c", hold, cache], check=True)
    assert is_writing()  # Its process is unknown here, and it holds no lock that this node could see.
    monkeypatch.setattr(time, "time", lambda now=time.time: now() + 601)
    assert not is_writing()
    with leases.writing(CacheFolder(str(cache))):
        assert is_writing()


def test_a_complete_cache_serves_although_it_is_read_only(encoded, cache, monkeypatch):
    def refusing(path, chunks, write=files._write_and_rename):
        if path.startswith(str(cache)):
            raise OSError(errno.EROFS, "Read-only file system")
        write(path, chunks)

    monkeypatch.setattr(files, "_write_and_rename", refusing)
    _, (plan, _), batches = encoded
    name = rf.encode(plan, cache).name
    assert name.startswith("000001")
    assert read(cache, name) == batches[name]
    with pytest.raises(rf.StorageError, match="Read-only file system"):
        rf.encode(plan_of(plan.catalog.data, resolution=48), cache)


@pytest.fixture
def in_store(cache, tmp_path):
    """Two copies of the cache at URLs."""
    store = fsspec.filesystem("memory")
    for name in "ab":
        store.put(str(cache), f"/{tmp_path.name}/{name}", recursive=True)
    yield [f"memory://{tmp_path.name}/{name}" for name in "ab"]
    store.rm(f"/{tmp_path.name}", recursive=True)


def kept_tensors(copy):
    return {path: path.stat().st_size for path in copy.glob("*/*/*")}


def test_manifests_and_caches_share_one_local_copy_and_one_limit(encoded, in_store, tmp_path, monkeypatch):
    (first, second, _), copy = encoded[2], tmp_path / "copy"
    read(in_store[0], second, local_copy=copy)
    of_second = kept_tensors(copy)
    read(in_store[0], first, local_copy=copy)
    assert kept_tensors(copy).keys() >= of_second.keys()

    of_both = kept_tensors(copy)
    limited = {"local_copy": copy, "local_copy_bytes": sum(of_both.values())}
    assert read(in_store[1], **limited) == encoded[2][None]
    assert kept_tensors(copy) == of_both

    monkeypatch.setattr(reading, "_IDLE_SECONDS", -1)  # Then all of the first cache has lain unread.
    read(in_store[1], first, **limited)
    assert kept_tensors(copy).keys() - of_both.keys()
    assert sum(kept_tensors(copy).values()) <= limited["local_copy_bytes"]


def test_damaged_local_copies_are_fetched_again(encoded, in_store, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("REELFEED_HOME", str(tmp_path / "home"))
    read(in_store[0], local_copy=tmp_path / "copy")
    copies = [*kept_tensors(tmp_path / "copy"), *tmp_path.glob("home/manifests/*")]
    sound = [path.read_bytes() for path in copies]
    for path in copies:
        flip(path, -20)
    assert read(in_store[0], local_copy=tmp_path / "copy") == encoded[2][None]
    assert [path.read_bytes() for path in copies] == sound

    monkeypatch.setenv("REELFEED_HOME", str(copies[0] / "under-a-file"))
    assert read(in_store[0]) == encoded[2][None]
    assert "Set REELFEED_HOME" in caplog.text


def test_damage_that_was_copied_unchecked_is_not_trusted_later(encoded, cache, in_store, tmp_path):
    store, shard = fsspec.filesystem("memory"), latent_shard(cache)
    sound, url = shard.read_bytes(), f"{in_store[0]}/shards/{shard.name}"
    flip(shard)
    store.pipe_file(url, shard.read_bytes())
    assert read(in_store[0], local_copy=tmp_path / "copy", checksums=False) != encoded[2][None]
    store.pipe_file(url, sound)
    assert read(in_store[0], local_copy=tmp_path / "copy") == encoded[2][None]


def test_a_writer_of_version_1_holds_off_gc(cache):
    with filelock.FileLock(cache / "leases/old.writer"):
        assert upkeep.collect_garbage(str(cache), None, [], dry_run=True)["writer_running"]
    assert not upkeep.collect_garbage(str(cache), None, [], dry_run=True)["writer_running"]
