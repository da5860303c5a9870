"""`encode` with a user's function."""

import dataclasses
import json
import runpy
import shutil
from pathlib import Path
from unittest import mock

import huggingface_hub
import numpy as np
import pytest
import torch

import reelfeed as rf
from reelfeed.cli import main
from reelfeed.encoding import latents
from support import released
from support.footage import MODEL, plan_of, run_json, write_folder
from support.media import write_image
from support.parts import no_decode_processes, quick_encoders
from support.training import run

SIZES = {"height": 10, "width": 14, "frames": (1, 6), "clips": "chunks"}  # No family takes these.


@pytest.fixture(scope="module", autouse=True)
def stand_ins():
    with no_decode_processes(), quick_encoders():
        yield


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="module")
def plan(data):
    """Two images and three videos of two clips."""
    return rf.plan(rf.scan(data), **SIZES)


@pytest.fixture(scope="module")
def cache(plan, tmp_path_factory):
    return encode(plan, tmp_path_factory.mktemp("cache"))


def features(pixels):
    """Two of its names have a meaning in a model's cache."""
    values = pixels.float()
    return {
        "latents": values.mean((3, 4)),
        "latent_std": values.std((3, 4)).double(),
        "sum/all": pixels.flatten(1).sum(1),
        "is_bright": pixels[:, 0, 0] > 128,
    }


class Counting:
    def __init__(self, most=99):
        self.count, self.most = 0, most

    def __call__(self, pixels):
        if self.count + len(pixels) > self.most:
            raise KeyboardInterrupt
        self.count += len(pixels)
        return features(pixels)


def encode(plan, folder, encoder=features, identity="means@1", **options):
    return rf.encode(plan, folder, encoder=encoder, identity=identity, **options)


def assert_gives_outputs_of(cache, plan, **options):
    """The pixels come from the plan's own loader, which shares no code with encoding but the decoder."""
    for batch, source in zip(rf.Loader(cache, **options), rf.Loader(plan, **options), strict=True):
        assert batch["sample_id"].equal(source["sample_id"])
        for name, expected in features(source["pixels"]).items():
            torch.testing.assert_close(batch[name], expected, rtol=1e-6, atol=0)


def test_batches_hold_what_the_function_gives(plan, cache):
    assert len(cache) == 8 and cache.spec is None
    assert cache.describe(range(8)) == plan.describe(range(8))
    assert_gives_outputs_of(cache, plan, batch_size=4)
    assert_gives_outputs_of(rf.Cache(cache.location), plan, batch_tokens=13, rank=1, world_size=3)
    assert sum(len(batch["latents"]) for batch in rf.Loader(cache, 3, shuffle="shards")) == 8


def test_only_what_changed_is_encoded(data, tmp_path, monkeypatch):
    monkeypatch.setattr(latents, "_CPU_BATCH_PIXELS", 1)
    data = shutil.copytree(data, tmp_path / "data")

    def count(sizes=SIZES, **options):
        encode(rf.plan(rf.scan(data), **sizes), tmp_path / "cache", counting := Counting(), **options)
        return counting.count

    with pytest.raises(KeyboardInterrupt):
        encode(rf.plan(rf.scan(data), **SIZES), tmp_path / "cache", Counting(most=3))
    assert [count(), count()] == [5, 0]
    (data / "image0.txt").write_text("another caption")
    write_image(data / "image1.png", 48, 48, tint=9)
    assert count() == 1
    assert_gives_outputs_of(rf.Cache(tmp_path / "cache"), rf.plan(rf.scan(data), **SIZES))
    assert [count(identity="means@2"), count(SIZES | {"width": 12}), count(cache_dtype="bfloat16")] == [8] * 3
    batch = next(iter(rf.Loader(rf.Cache(tmp_path / "cache"))))
    assert (batch["latent_std"].dtype, batch["sum/all"].dtype) == (torch.bfloat16, torch.int64)


def test_parts_and_upkeep(plan, cache, tmp_path, capsys):
    assert encode(plan, tmp_path, part=(0, 2), identity="other") is None
    assert encode(plan, tmp_path, part=(1, 2)) is None
    assert len(list(rf.Loader(rf.Cache(tmp_path, partial=True)))) == 3
    assert encode(plan, tmp_path, part=(0, 2)).fingerprint == cache.fingerprint
    assert main(["cache", "info", str(tmp_path)]) == 0 and "means@1" in capsys.readouterr().out
    jobs = ",".join(job["name"] for job in run_json(capsys, "cache", "info", tmp_path)["parts"])
    assert run_json(capsys, "cache", "gc", tmp_path, "--drop", jobs)["shards_removed"] > 0

    shard = next(tmp_path.glob("shards/*"))
    shard.write_bytes(shard.read_bytes()[:-1] + b"!")
    assert run_json(capsys, "cache", "verify", tmp_path, status=1)["damaged"]
    assert_gives_outputs_of(encode(plan, tmp_path), plan)
    assert run_json(capsys, "cache", "verify", tmp_path)["damaged"] == []


def test_labels_masks_and_padding_come_as_from_the_plan(data, tmp_path):
    shutil.copytree(data, tmp_path / "data")
    write_image(tmp_path / "masks/video0.png", 48, 48)
    for labels, expected in (([4, 0, 4], 3), ([1, 2, 3], 0)):
        rows = "".join(f"\nvideo{number}.mp4,{label}" for number, label in enumerate(labels))
        (tmp_path / "data/list.csv").write_text("path,label" + rows)
        catalog = rf.scan(tmp_path / "data/list.csv", masks=tmp_path / "masks")
        plan = rf.plan(catalog, height=8, width=8, frames=14, short="pad")
        [batch] = rf.Loader(encode(plan, tmp_path / "cache", counting := Counting()), 3)
        [source] = rf.Loader(plan, 3)
        assert counting.count == expected and not source["frame_mask"].all()
        for name in ("label", "frame_mask", "loss_mask"):
            assert batch[name].equal(source[name]), name


def test_columns_and_views(data, tmp_path):
    shutil.copytree(data, tmp_path / "data")
    (tmp_path / "data/list.csv").write_text("path,score\nvideo0.mp4,1\nvideo1.mp4,7\nimage0.png,9")
    plan = rf.plan(rf.scan(tmp_path / "data/list.csv", columns=["score"]), **SIZES)
    view = encode(plan, tmp_path / "cache", part=(0, 1)).filter("score > 5")
    assert sorted(batch["score"].item() for batch in rf.Loader(view)) == [7, 7, 9]
    assert_gives_outputs_of(view, plan.filter("score > 5"))
    with pytest.raises(rf.SettingsError, match="'score', which is a key"):
        encode(plan, tmp_path / "other", lambda pixels: {"score": pixels})


def test_a_mix_needs_one_identity(data, plan, cache, tmp_path):
    small = encode(rf.plan(rf.scan(data), height=4, width=4, frames=1), tmp_path)
    assert sum(len(batch["sum/all"]) for batch in rf.Loader(rf.mix([cache, small]), 4)) == 8 + len(small)
    for other in (encode(plan, tmp_path, identity="other"), rf.encode(plan_of(data), tmp_path)):
        for datasets in ([cache, other], [other, cache]):
            with pytest.raises(rf.SettingsError, match="the same `encoder` and `identity`"):
                rf.Loader(rf.mix(datasets))


def test_what_needs_a_model_refuses_it(cache, tmp_path, capsys):
    for name, value in {"pack": True, "caption_dropout": 0.1, "collate": "nemo"}.items():
        with pytest.raises(rf.SettingsError, match=f"`{name}"):
            rf.Loader(cache, **{name: value})
    with pytest.raises(rf.SettingsError, match="your encoder 'means@1', which only a `Loader` reads"):
        run(tmp_path / "run", cache.location, steps=1)
    assert main(["cache", "preview", cache.location, "--output", str(tmp_path)]) == 1
    assert "cannot turn back into pictures" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"identity": None}, "needs an `identity`"),
        ({"identity": " "}, "needs an `identity`"),
        ({"encoder": None}, "must be a function"),
        ({"posterior": "sample"}, "`posterior` is for a model"),
        ({"encoder": lambda x: x}, "returned a Tensor"),
        ({"encoder": lambda x: {}}, "an empty dict"),
        ({"encoder": lambda x: {0: x}}, "the name 0"),
        ({"encoder": lambda x: {"weight": x}}, "'weight', which is a key that the loader"),
        ({"encoder": lambda x: {"a": np.asarray(x)}}, "a ndarray as 'a'"),
        ({"encoder": lambda x: {"a": x.sum()}}, r"'a' with shape \(\)"),
        ({"encoder": lambda x: {"a": x.repeat(2, 1, 1, 1, 1)}}, "one row for each clip"),
        ({"encoder": lambda x: {"a": x.short()}}, "cannot hold"),
        ({"encoder": lambda x: {"a": x.to_sparse()}}, "cannot hold"),
        ({"encoder": lambda x: {f"a{x.shape[1]}": x}}, "the same names"),
        ({"encoder": lambda x: {"a": torch.ones(len(x), len(x))}}, "could not share a batch"),
    ],
)
def test_mistakes_are_named(plan, tmp_path, monkeypatch, options, message):
    monkeypatch.setattr(latents, "_CPU_BATCH_PIXELS", 4 * 6 * 10 * 14)
    with pytest.raises(rf.SettingsError, match=message):
        encode(plan, tmp_path, **options)


def test_every_key_of_the_loader_is_reserved(plan, cache, tmp_path):
    for name in next(iter(rf.Loader(cache))).keys() - features(torch.ones(1, 1, 3, 2, 2)).keys():
        with pytest.raises(rf.SettingsError, match="another name"):
            encode(plan, tmp_path, lambda pixels, name=name: {name: pixels})


def test_values_that_are_not_finite_are_never_stored(plan, tmp_path, caplog):
    cache = encode(plan, tmp_path, lambda x: {"a": torch.ones(len(x)) / (x.shape[1] - 1)})
    assert len(cache) == 6 and [each["path"] for each in cache.failed] == ["image0.png", "image1.png"]
    assert "image0.png is left out: Your `encoder` gives it values that are not finite" in caplog.text
    with pytest.raises(rf.NoSamplesError, match="too large for `cache_dtype`"):
        encode(plan, tmp_path, lambda x: {"a": torch.full((len(x),), 1e6)}, cache_dtype="float16")


def test_a_function_may_reuse_its_memory_and_run_out_of_it(plan, tmp_path):
    memory, scale = torch.empty(2), torch.ones((), requires_grad=True)

    def frugal(pixels):
        if len(pixels) > 2:
            raise torch.OutOfMemoryError
        return {"mean": torch.mul(pixels.flatten(1).float().mean(1), scale, out=memory[: len(pixels)])}

    for batch, source in zip(rf.Loader(encode(plan, tmp_path, frugal)), rf.Loader(plan), strict=True):
        assert batch["mean"].item() == pytest.approx(source["pixels"].float().mean().item())


def test_a_family_without_text_gives_a_cache(data, tmp_path):
    family = type(rf.families.load(MODEL))
    describe = family.describe

    def without_text(configs):
        return dataclasses.replace(describe(configs), text_shapes={}, text_padding={})

    with mock.patch.object(family, "describe", staticmethod(without_text)):
        plan = plan_of(data)
        assert not plan.spec.text_shapes
        whole = rf.encode(plan, tmp_path / "whole")
        assert rf.encode(plan, tmp_path / "part", part=(0, 1)).fingerprint == whole.fingerprint
    batches = list(rf.Loader(whole))
    assert len(batches) == 5 and "latents" in batches[0] and "text_embeds" not in batches[0]


def test_a_stored_cache_gives_the_same_batches_and_keys(tmp_path):
    folder = shutil.copytree(released.GOLDEN / "own-cache-v3", tmp_path / "stored")
    cache, stored = rf.Cache(folder / "cache"), json.loads((folder / "batches.json").read_text())
    for batch, expected in zip(rf.Loader(cache), stored, strict=True):
        assert expected.items() <= released.summarise(batch).items()
    plan = rf.plan(rf.scan(folder / "data"), height=8, width=8, frames=(1, 2))
    assert len(encode(plan, folder / "cache", Counting(most=0), "corner@1")) == 2


def test_the_example_learns_shapes_from_real_features(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    try:
        model = huggingface_hub.snapshot_download(
            "facebook/dinov2-small", allow_patterns=["config.json", "model.safetensors"], etag_timeout=10
        )
    except Exception as error:  # The hub's client has no one type for this.
        pytest.skip(f"the hub is out of reach: {error}")
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/probe_features.py"))
    cache_features = example["cache_features"]
    cache_features.__globals__["MODEL"] = model
    cache = cache_features(example["write_dataset"](tmp_path / "data", 16), tmp_path / "cache", side=56)
    assert example["train_probe"](cache, 4) > 0.6  # Chance is 0.25.
