import pytest
import torch

import reelfeed as rf
from reelfeed.cli import main
from reelfeed.diffusion.noise import NoiseLevels
from reelfeed.diffusion.settings import NoiseSettings
from reelfeed.editing.objective import EditDenoising
from reelfeed.editing.sampling import Sources
from support.edits import ENCODE, MODEL, PLAN, encode_and_train
from support.media import write_image, write_video
from support.training import losses, on_ranks, run, trained_weights

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    root = tmp_path_factory.mktemp("pairs")
    for tint, folder in enumerate(("target", "control")):
        write_video(root / folder / "clip.mp4", 9, 64, 32, fps=16, tint=tint)
        write_image(root / folder / "still.png", 32, 32, tint=tint)
    return root


def train_pairs(pairs, output, **options):
    shared = {"cache": pairs / "cache", "scan_workers": 1, "decode_workers": 1, "batch_size": 2, "steps": 3}
    return run(output, pairs / "target", **PLAN, **shared | options)


def test_with_no_sources_training_equals_plain_training(pairs, tmp_path):
    options = {"learning_rate": 1e-2, "caption_dropout": 0.5, "pack": True}
    train_pairs(pairs, tmp_path / "plain", **options)
    options["control"] = pairs / "control"
    train_pairs(pairs, tmp_path / "dropped", image_dropout=1, video_dropout=1, **options)
    train_pairs(pairs, tmp_path / "edit", **options)

    assert losses(tmp_path / "dropped") == pytest.approx(losses(tmp_path / "plain"), rel=1e-5)
    torch.testing.assert_close(
        *(trained_weights(tmp_path / name) for name in ("dropped", "plain")), atol=1e-3, rtol=0
    )
    assert losses(tmp_path / "edit") != pytest.approx(losses(tmp_path / "plain"), rel=1e-3)
    assert losses(tmp_path / "edit", "tokens") == [
        2 * count for count in losses(tmp_path / "plain", "tokens")
    ]


def test_two_sharded_ranks_encode_and_train_as_one_does(edit_plan, edit_cache, planner, tmp_path):
    data = edit_plan.catalog.data
    encode_and_train(data, tmp_path / "one", planner)
    fingerprints = on_ranks(2, encode_and_train, data, tmp_path / "two", planner, sharding="full")
    assert fingerprints == [edit_cache.fingerprint] * 2
    assert losses(tmp_path / "two") == pytest.approx(losses(tmp_path / "one"), rel=1e-3)


def test_two_experts_train_by_task_and_sample_an_edit(pairs, tmp_path):
    model, source = "tiny:wan2.2-t2v", pairs / "control/clip.mp4"
    train_pairs(pairs, tmp_path, model=model, control=pairs / "control", timesteps="by-task", eval_samples=2)
    assert len(list(tmp_path.glob("**/transformer_2/*.safetensors"))) >= 1

    flags = [
        "--weights",
        str(tmp_path),
        "--prompt",
        "edit",
        "--sample-steps",
        "3",
        "--sample-source",
        str(source),
    ]
    main(["sample", "--model", model, *flags, "--output", str(tmp_path / "edit.mp4")])
    info = rf.probe(tmp_path / "edit.mp4")
    assert (info.num_frames, info.height, info.width) == (9, 32, 64)
    flags[-1] = str(pairs / "target/clip.mp4")
    main(["sample", "--model", model, *flags, "--output", str(tmp_path / "other.mp4")])
    assert (tmp_path / "other.mp4").read_bytes() != (tmp_path / "edit.mp4").read_bytes()


@pytest.mark.parametrize("timesteps", ["uniform", "by-task"])
def test_sources_stay_clean_and_only_targets_are_scored(edit_cache, monkeypatch, timesteps):
    model, seen = rf.families.load(MODEL), {}
    [batch] = rf.Loader(edit_cache, batch_size=4, shuffle=False)
    clean, is_target = batch["tokens"], batch["is_target"]

    def oracle(denoiser, noisy, sigma, inputs, source_ids):
        seen.update(noisy=noisy, sigma=sigma, source_ids=source_ids)
        velocity = (noisy - clean) / sigma.repeat_interleave(inputs["cu_seqlens"].diff())[:, None]
        return torch.where(is_target[:, None], velocity + 2, 1000)

    monkeypatch.setattr(model, "predict_packed", oracle)
    levels = NoiseLevels(model, NoiseSettings(timesteps=timesteps), (0.5, 0.9))
    assert EditDenoising(model, levels, torch.float32)(None, batch).tolist() == pytest.approx(
        [4] * 4, rel=1e-4
    )
    assert torch.equal(seen["noisy"][~is_target], clean[~is_target])
    assert seen["source_ids"] is batch["source_ids"]
    first, second = (seen["noisy"] - (1 - seen["sigma"][-1]) * clean)[-8:].chunk(2)
    assert not torch.allclose(first, second, atol=0.1)  # Two targets of one sample get their own noise.
    if timesteps == "by-task":
        samples = zip(batch["seed"].tolist(), batch["task"], [True, False, True, False], strict=True)
        assert seen["sigma"].tolist() == pytest.approx(
            [rf.editing.draw_sigma(*each, 0.5, 0.9) for each in samples]
        )


def test_sampling_shows_the_denoiser_what_training_does(edit_plan, edit_cache):
    model, root = rf.families.load(MODEL), edit_plan.catalog.data.removesuffix("edits.jsonl")
    denoiser = model.load_denoiser().requires_grad_(False)
    model.enable_packing(denoiser)
    batch, sigma = next(iter(rf.Loader(edit_cache, shuffle=False))), torch.tensor([0.5])
    expected = model.predict_packed(denoiser, batch["tokens"], sigma, batch, source_ids=batch["source_ids"])

    def as_latents(tokens):
        return tokens[-24:].view(3, 2, 4, 16, 2, 2).permute(3, 0, 1, 4, 2, 5).reshape(1, 16, 3, 4, 8)

    sources = Sources(model, (f"{root}before.mp4", f"{root}hat.png"), (9, 32, 64), True, CPU)
    predicted = sources.predict(
        denoiser, as_latents(batch["tokens"]), sigma, {"text_embeds": batch["text_embeds"]}
    )
    assert torch.allclose(predicted, as_latents(expected), atol=1e-3)


def test_a_family_that_cannot_take_sources_is_refused_before_encoding(pairs, tmp_path):
    with pytest.raises(rf.ReelfeedError, match="cannot take sources"):
        train_pairs(pairs, tmp_path, model="tiny:wan2.1-i2v", control=pairs / "control", cache=None)
    assert not (tmp_path / "cache").exists()


def test_a_plan_warns_of_a_family_that_cannot_take_sources(pairs, caplog):
    catalog = rf.scan(pairs / "target", control=pairs / "control", scan_workers=1)
    for family, warns in [("wan2.1-t2v", False), ("flux2-klein", False), ("z-image", True), ("ltx-2", True)]:
        rf.plan(catalog, f"tiny:{family}", resolution=32)
        assert (f"{family} cannot take sources" in caplog.text) == warns


def test_a_saved_plan_encodes_to_the_same_cache(edit_plan, edit_cache, planner, tmp_path):
    edit_plan.save(tmp_path / "plan")
    opened, ids = rf.Plan.open(tmp_path / "plan"), range(len(edit_plan))
    assert opened.describe(ids) == edit_plan.describe(ids)
    assert opened.expected_cache_bytes() == edit_plan.expected_cache_bytes()
    assert opened.workload().tokens.tolist() == edit_plan.workload().tokens.tolist()
    again = rf.encode(opened, edit_cache.location, planner=planner, **ENCODE)
    assert again.fingerprint == edit_cache.fingerprint
