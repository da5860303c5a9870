import json
import shutil

import pytest
import torch
from PIL import Image

import reelfeed as rf
from support.footage import contents, encode_counts, plan_of, run_json, write_folder


@pytest.fixture(scope="module")
def encoded(tmp_path_factory):
    root = tmp_path_factory.mktemp("encoded")
    rf.encode(plan_of(write_folder(root / "data")), root / "cache")
    return root


@pytest.fixture
def data(encoded):
    return encoded / "data"


@pytest.fixture
def cache(encoded, tmp_path):
    return shutil.copytree(encoded / "cache", tmp_path / "cache")


def latent_shard(cache):
    """A shard of latents, and how many it holds."""
    counts = {shard: shard.read_bytes().count(b"/latents") for shard in cache.glob("shards/*")}
    return max(counts.items(), key=lambda item: item[1])


def assert_same(cache, expected):
    found = contents(cache)
    assert found.keys() == expected.keys()
    for sample, batch in found.items():
        for key in ("latents", "text_embeds"):
            torch.testing.assert_close(batch[key], expected[sample][key])


def test_verify_names_a_damaged_shard_and_encode_redoes_only_that(data, cache, capsys):
    pinned, expected = rf.Cache(cache), contents(rf.Cache(cache))
    shard, num_latents = latent_shard(cache)
    damaged = bytearray(shard.read_bytes())
    damaged[-1] ^= 0x40
    shard.write_bytes(damaged)

    for _ in range(2):
        [found] = run_json(capsys, "cache", "verify", cache, status=1)["damaged"]
        assert found["path"] == f"shards/{shard.name}"
    with pytest.raises(rf.ReelfeedError, match=shard.name):
        contents(rf.Cache(cache))

    assert encode_counts(capsys, data, cache) == (num_latents, 0)
    assert run_json(capsys, "cache", "verify", cache)["damaged"] == []
    assert rf.Cache(cache).fingerprint == pinned.fingerprint
    run_json(capsys, "cache", "gc", cache)
    assert_same(rf.Cache(cache), expected)
    assert_same(rf.Cache(cache, name=pinned.name), expected)


@pytest.mark.parametrize(
    "harm", [lambda path: path.unlink(), lambda path: path.write_bytes(path.read_bytes()[:-9])]
)
def test_a_missing_or_short_shard_is_noticed_without_verify(data, cache, capsys, harm):
    shard, num_latents = latent_shard(cache)
    harm(shard)
    with pytest.raises(rf.ReelfeedError, match=shard.name):
        contents(rf.Cache(cache))
    assert encode_counts(capsys, data, cache) == (num_latents, 0)


def test_a_damaged_index_or_manifest_costs_no_encoding(data, cache, capsys):
    expected = contents(rf.Cache(cache))
    for path in (*cache.glob("index/*"), *cache.glob("manifests/*.safetensors")):
        path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(rf.ReelfeedError, match="damaged"):
        rf.Cache(cache)
    assert "manifests/" in run_json(capsys, "cache", "verify", cache, status=1)["damaged"][0]["path"]
    assert encode_counts(capsys, data, cache) == (0, 0)
    assert_same(rf.Cache(cache), expected)


def test_gc_removes_only_what_no_manifest_uses(data, cache, capsys):
    first = rf.Cache(cache).name
    encode_counts(capsys, data, cache, "--resolution", "48")
    expected = contents(rf.Cache(cache))
    own_file = cache / "shards/my_model.safetensors"
    own_file.write_text("not the cache's")
    assert len(run_json(capsys, "cache", "info", cache)["manifests"]) == 2
    assert run_json(capsys, "cache", "gc", cache)["shards_removed"] == 0

    forecast = run_json(capsys, "cache", "gc", cache, "--keep", 1, "--dry-run")
    assert len(contents(rf.Cache(cache, name=first))) == 5
    assert run_json(capsys, "cache", "gc", cache, "--drop", first) == forecast
    assert forecast["manifests_removed"] == [first]
    assert forecast["bytes_freed"] > 0
    assert own_file.exists()
    assert_same(rf.Cache(cache), expected)
    assert encode_counts(capsys, data, cache) == (5, 0)


@pytest.mark.parametrize("pattern", ["*.json", "manifests/*.json"])
def test_a_newer_format_is_refused(cache, pattern):
    [path] = cache.glob(pattern)
    path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 99}))
    with pytest.raises(rf.ReelfeedError, match=r"version 99.*Upgrade"):
        rf.Cache(cache)


def test_opening_names_what_is_wrong(cache, tmp_path):
    with pytest.raises(rf.ReelfeedError, match="no cache at"):
        rf.Cache(tmp_path / "elsewhere")
    with pytest.raises(rf.ReelfeedError, match=rf.Cache(cache).name):
        rf.Cache(cache, name="yesterday")


def test_preview_writes_pictures_and_film_strips(cache, tmp_path, capsys):
    pictures = run_json(capsys, "cache", "preview", cache, "--output", tmp_path / "out", "--samples", 2)[
        "pictures"
    ]
    sizes = {picture["path"]: Image.open(picture["picture"]).size for picture in pictures}
    assert sizes == {"image0.png": (32, 32), "video2.mp4": (5 * 32, 32)}
