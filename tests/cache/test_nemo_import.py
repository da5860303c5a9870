import argparse

import pytest
import torch

import reelfeed as rf
from support.footage import MODEL, contents, run_json
from support.nemo import video_sample, write_nemo


def imported(capsys, tmp_path, samples, kind, *flags):
    source = write_nemo(tmp_path / "nemo", samples, kind)
    run_json(capsys, "cache", "import", source, "--cache", tmp_path / "cache", *flags)
    return rf.Cache(tmp_path / "cache")


def test_videos_come_back_under_nemos_keys(tmp_path, capsys):
    optional = {"text_mask": torch.arange(226)[None] < 3, "image_embeds": torch.ones(1, 5, 6)}
    samples = [video_sample(seed, **optional) for seed in range(3)]
    [batch] = rf.Loader(imported(capsys, tmp_path, samples, "video"), batch_size=3, collate="nemo")
    assert batch["data_type"] == "video"
    for key in samples[0]:
        assert torch.equal(batch[key], torch.cat([samples[number][key] for number in batch["sample_id"]]))


def test_images_come_back_under_nemos_keys(tmp_path, capsys):
    sample = {
        "latent": torch.rand(16, 4, 8),
        "prompt_embeds": torch.rand(1, 16, 4),
        "pooled_prompt_embeds": torch.rand(1, 6),
    }
    [batch] = rf.Loader(imported(capsys, tmp_path, [sample], "image"), collate="nemo")
    assert torch.equal(batch["image_latents"][0], sample["latent"])
    assert torch.equal(batch["text_embeddings"], sample["prompt_embeds"])
    assert torch.equal(batch["pooled_prompt_embeds"], sample["pooled_prompt_embeds"])
    assert batch["metadata"]["prompts"] == ["prompt 0"]
    assert batch["metadata"]["original_resolution"].tolist() == [[640, 300]]


def test_with_a_model_text_is_padded_its_way_and_misfits_are_listed(tmp_path, capsys):
    spec = rf.families.load(MODEL).spec
    shape = {"channels": spec.latent_channels, "text_width": spec.text_shapes["text_embeds"][1]}
    good, not_finite = video_sample(0, **shape), video_sample(1, **shape)
    not_finite["video_latents"][0, 0] = torch.nan
    samples = [
        good,
        not_finite,
        video_sample(2, channels=3),
        video_sample(3, **shape, code=argparse.Namespace()),
    ]
    cache = imported(capsys, tmp_path, samples, "video", "--model", MODEL)
    for failure, words in zip(
        cache.failed, ("not finite", "Name the model", "other than tensors"), strict=True
    ):
        assert words in failure["reason"]
    [batch] = contents(cache).values()
    assert torch.equal(
        batch["text_embeds"], torch.nn.functional.pad(good["text_embeddings"], (0, 0, 0, 512 - 226))
    )


def test_a_field_that_only_some_samples_have_is_an_error_that_names_them(tmp_path, capsys):
    cache = imported(
        capsys, tmp_path, [video_sample(0, image_embeds=torch.ones(1, 5, 6)), video_sample(1)], "video"
    )
    with pytest.raises(rf.ReelfeedError, match=r"image_embeds.* missing from 1\."):
        rf.Loader(cache)
