import itertools
import threading

import fsspec
import numpy as np
import pytest
import torch

import reelfeed as rf
from reelfeed.families import TextPadding
from support.latents import SPEC, random_samples, some_shapes, spec_with, write_cache

RICH = spec_with(
    text_shapes={"text_embeds": (-1, 4), "pooled_embeds": (6,)},
    text_padding={"text_embeds": TextPadding(None, "text_mask")},
    condition_shapes={"condition_latents": None, "image_embeds": (5, 2)},
)


def rows(loader):
    return [(batch, row, index) for batch in loader for row, index in enumerate(batch["sample_id"].tolist())]


def as_tokens(latents, patch):
    """One patch at a time."""
    corners = itertools.product(
        *(range(0, size, side) for size, side in zip(latents.shape[1:], patch, strict=True))
    )
    pt, ph, pw = patch
    return torch.stack([latents[:, t : t + pt, y : y + ph, x : x + pw].flatten() for t, y, x in corners])


def with_masks(samples):
    for sample in samples:
        sample["masks"] = [{"loss_mask": torch.rand(1, 1, *sample["latents"][0]["latents"].shape[2:])}]
    return samples


@pytest.mark.parametrize("num_threads", [0, 3])
def test_a_batch_holds_what_was_stored(tmp_path, num_threads):
    shapes = some_shapes(20)
    samples = with_masks(random_samples(shapes, RICH))
    valid_frames = np.maximum(1, shapes[:, 0] - np.arange(20) % 3).astype(np.int32)
    cache = write_cache(tmp_path, shapes, samples, RICH, valid_frames=valid_frames)
    seen = rows(rf.Loader(cache, batch_size=3, num_threads=num_threads))
    assert sorted(index for *_, index in seen) == list(range(20))
    for batch, row, index in seen:
        stored = {name: value for (entry,) in samples[index].values() for name, value in entry.items()}
        text = stored.pop("text_embeds")
        assert all(torch.equal(batch[name][row], value) for name, value in stored.items())
        assert torch.equal(batch["text_embeds"][row][batch["text_mask"][row]], text)
        assert not batch["text_embeds"][row, len(text) :].any() and batch["text_mask"][:, -1].any()
        assert batch["frame_mask"][row].tolist() == [
            at < valid_frames[index] for at in range(shapes[index, 0])
        ]


@pytest.mark.parametrize("spec", [SPEC, RICH])
def test_texts_are_padded_as_the_family_pads_them(tmp_path, spec):
    shapes = [(1, 32, 32)] * 4
    samples = random_samples(shapes, spec)
    (batch,) = rf.Loader(write_cache(tmp_path, shapes, samples, spec), batch_size=4, shuffle=False)
    padded = spec.pad_texts([sample["texts"][0] for sample in samples])
    assert padded.keys() == {key for key in batch if "text" in key or "pooled" in key}
    assert all(torch.equal(batch[key], value) for key, value in padded.items())
    assert spec is RICH or batch["text_embeds"].shape == (4, 12, 4)


def test_a_text_field_may_be_empty(tmp_path):
    shapes = [(1, 32, 32)] * 2
    samples = random_samples(shapes, RICH)
    for sample in samples:
        sample["texts"][0]["text_embeds"] = torch.zeros(0, 4)
    (batch,) = rf.Loader(write_cache(tmp_path, shapes, samples, RICH), batch_size=2)
    assert not batch["text_mask"].any() and not batch["text_embeds"].any()


@pytest.mark.parametrize(
    ("patch", "dtype"), [((1, 2, 2), torch.bfloat16), ((1, 1, 1), torch.float32), ((1, 2, 2), torch.float64)]
)
def test_a_packed_batch_holds_every_sample_as_tokens(tmp_path, patch, dtype):
    spec, shapes = spec_with(patch=patch, condition_shapes=RICH.condition_shapes), some_shapes(14)
    samples = with_masks(random_samples(shapes, spec))
    for sample in samples:
        sample["latents"][0]["latents"] = sample["latents"][0]["latents"].to(dtype)
    budget = 240 // np.prod(patch)
    seen = rows(rf.Loader(write_cache(tmp_path, shapes, samples, spec), batch_tokens=budget, pack=True))
    assert sorted(index for *_, index in seen) == list(range(14))
    assert any(len(batch["grids"].unique(dim=0)) > 1 for batch, *_ in seen)
    for batch, row, index in seen:
        assert "latents" not in batch and batch["cu_seqlens"].dtype == torch.int32
        assert batch["cu_seqlens"][-1] == len(batch["tokens"]) <= budget
        stored, span = samples[index]["latents"][0], slice(*batch["cu_seqlens"][row : row + 2].tolist())
        grid = [size // side for size, side in zip(stored["latents"].shape[1:], patch, strict=True)]
        mask = samples[index]["masks"][0]["loss_mask"].repeat(1, stored["latents"].shape[1], 1, 1)
        assert batch["grids"][row].tolist() == grid
        assert list(map(tuple, batch["positions"][span].tolist())) == list(
            itertools.product(*map(range, grid))
        )
        assert torch.equal(batch["tokens"][span], as_tokens(stored["latents"], patch))
        assert torch.equal(batch["condition_latents"][span], as_tokens(stored["condition_latents"], patch))
        assert torch.equal(batch["loss_mask"][span], as_tokens(mask, patch))
        assert torch.equal(batch["image_embeds"][row], stored["image_embeds"])


def test_a_sequence_is_padded_with_one_filler(tmp_path):
    shapes = some_shapes(14)
    cache = write_cache(tmp_path, shapes, valid_frames=shapes[:, 0].astype(np.int32))
    plain, padded = (list(rf.Loader(cache, batch_tokens=50, pack=True, pad_multiple=each)) for each in (1, 7))
    assert any(len(before["tokens"]) % 7 for before in plain)
    for before, after in zip(plain, padded, strict=True):
        length, extra = len(before["tokens"]), -len(before["tokens"]) % 7
        assert len(after["tokens"]) == len(after["positions"]) == after["cu_seqlens"][-1] == length + extra
        assert torch.equal(after["tokens"][:length], before["tokens"]) and not after["tokens"][length:].any()
        assert after["weight"].tolist() == before["weight"].tolist() + [0] * bool(extra)
        assert after["sample_id"].tolist() == before["sample_id"].tolist() + [-1] * bool(extra)
        assert after["grids"].prod(1).tolist() == after["cu_seqlens"].diff().tolist()
        assert {len(after[key]) for key in ("text_embeds", "seed", "dataset_id", "frame_mask")} == {
            len(after["grids"])
        }


def test_captions_and_dropout_are_drawn_per_visit(tmp_path):
    shapes, empty = [(1, 32, 32)] * 10, {"text_embeds": torch.full((1, 4), 9.0)}
    samples = random_samples(shapes, variants=3)
    del samples[4]["texts"][1:]
    cache = write_cache(tmp_path, shapes, samples, empty_text=empty)

    def draws(**options):
        found = {}
        for batch, row, index in rows(rf.Loader(cache, epochs=100, caption_dropout=0.25, **options)):
            texts = [text["text_embeds"] for text in (empty, *samples[index]["texts"])]
            (match,) = (
                at
                for at, text in enumerate(texts)
                if torch.equal(batch["text_embeds"][row, : len(text)], text)
            )
            found[int(batch["seed"][row])] = index, match
        return found

    found = draws(batch_size=10)
    assert len(found) == 1000 and found == draws(batch_size=5)
    shares = np.bincount([match for index, match in found.values() if index != 4]) / 900
    assert shares == pytest.approx([0.25] * 4, abs=0.05)


def test_latents_with_a_spread_are_drawn_from_the_visits_seed(tmp_path):
    shapes = [(9, 128, 128)] * 2
    samples = random_samples(shapes)
    for sample in samples:
        sample["latents"][0]["latent_std"] = torch.rand_like(sample["latents"][0]["latents"]) + 0.5
    cache = write_cache(tmp_path, shapes, samples)
    first, second = rf.Loader(cache, batch_size=2, epochs=2, shuffle=False)
    stored = samples[0]["latents"][0]
    noises = torch.stack(
        [(each["latents"][0] - stored["latents"]) / stored["latent_std"] for each in (first, second)]
    )
    assert "latent_std" not in first
    assert noises.flatten(1).cov() == pytest.approx(torch.eye(2), abs=0.1)
    packed = next(iter(rf.Loader(cache, pack=True, shuffle=False)))
    assert torch.equal(packed["tokens"], as_tokens(first["latents"][0], SPEC.patch))


def test_entries_of_different_precision_share_a_batch(tmp_path):
    shapes = [(1, 32, 32)] * 2
    samples = random_samples(shapes)
    for (entry,) in samples[1].values():
        entry.update({name: value.bfloat16() for name, value in entry.items()})
    (batch,) = rf.Loader(write_cache(tmp_path, shapes, samples), batch_size=2, shuffle=False)
    assert torch.equal(
        batch["latents"], torch.stack([each["latents"][0]["latents"].float() for each in samples])
    )
    assert torch.equal(
        batch["text_embeds"], SPEC.pad_texts([each["texts"][0] for each in samples])["text_embeds"]
    )


def test_a_field_that_only_some_samples_have_is_refused_by_name(tmp_path):
    shapes = some_shapes(6)
    samples = random_samples(shapes, RICH, variants=2)
    whole = write_cache(tmp_path / "whole", shapes, samples, RICH)
    del samples[3]["texts"][1]["pooled_embeds"]
    with pytest.raises(rf.ReelfeedError, match=r"'pooled_embeds'.* from clip3.mp4\. "):
        rf.Loader(write_cache(tmp_path / "text", shapes, samples, RICH))
    del samples[1]["latents"][0]["image_embeds"], samples[4]["latents"][0]["image_embeds"]
    with pytest.raises(rf.ReelfeedError, match=r"'image_embeds'.* from clip1.mp4, clip4.mp4\. "):
        rf.Loader(write_cache(tmp_path / "latent", shapes, samples, RICH))
    samples = [each | {"poses": [{"pose": torch.zeros(2)}]} for each in random_samples(shapes, RICH)]
    with pytest.raises(rf.ReelfeedError, match=r"'pose'.*whole.* from clip0.mp4.* and 1 more"):
        rf.Loader(rf.mix([write_cache(tmp_path / "posed", shapes, samples, RICH), whole]))


@pytest.mark.parametrize("pack", [False, True])
def test_a_cache_without_masks_counts_whole_in_a_mix_with_masks(tmp_path, pack):
    shapes = [(5, 32, 48)] * 2
    samples = with_masks(random_samples(shapes))
    caches = (
        write_cache(tmp_path / "a", shapes, random_samples(shapes)),
        write_cache(tmp_path / "b", shapes, samples),
    )
    [batch] = rf.Loader(rf.mix(caches), batch_size=4, pack=pack)
    masks = batch["loss_mask"].reshape(4, -1)
    for mask, dataset, index in zip(masks, batch["dataset_id"], batch["sample_id"], strict=True):
        expected = samples[index]["masks"][0]["loss_mask"].mean() if dataset else 1.0
        assert mask.mean().item() == pytest.approx(float(expected))


def test_a_field_of_two_shapes_is_refused_by_name(tmp_path):
    shapes = [(1, 32, 32)] * 2
    samples = random_samples(shapes, RICH)
    samples[1]["latents"][0]["image_embeds"] = torch.zeros(7, 2)
    with pytest.raises(
        rf.ReelfeedError, match=r"'image_embeds' has shape \(5, 2\) for clip0.mp4 and \(7, 2\) for clip1"
    ):
        list(rf.Loader(write_cache(tmp_path, shapes, samples, RICH), batch_size=2, shuffle=False))


def test_a_batch_of_a_mix_reads_each_row_from_its_own_cache(tmp_path):
    shapes = [(1, 32, 32)] * 6
    samples = [random_samples(shapes, seed=seed) for seed in (1, 2)]
    caches = [write_cache(tmp_path / str(at), shapes, each) for at, each in enumerate(samples)]
    seen = rows(rf.Loader(rf.mix(caches), batch_size=4))
    assert all(batch["dataset_id"].unique().tolist() == [0, 1] for batch, *_ in seen)
    for batch, row, index in seen:
        assert torch.equal(
            batch["latents"][row], samples[batch["dataset_id"][row]][index]["latents"][0]["latents"]
        )


def test_a_remote_cache_is_read_on_many_threads(tmp_path, monkeypatch):
    local = write_cache(tmp_path, [(1, 32, 32)] * 8)
    fsspec.filesystem("memory").put(str(tmp_path), f"/{tmp_path.name}", recursive=True)
    remote, together = rf.Cache(f"memory://{tmp_path.name}"), threading.Barrier(16, timeout=30)
    read_into = remote.read_into
    monkeypatch.setattr(remote, "read_into", lambda *arguments: (together.wait(), read_into(*arguments)))
    for here, there in zip(rf.Loader(local, batch_size=2), rf.Loader(remote, batch_size=2), strict=True):
        assert torch.equal(here["latents"], there["latents"])


def test_nemo_video_keys(tmp_path):
    cache = write_cache(tmp_path, [(5, 32, 48)] * 2, spec=RICH)
    (ours,), (nemo,) = rf.Loader(cache, batch_size=2), rf.Loader(cache, batch_size=2, collate="nemo")
    assert nemo["data_type"] == "video" and not {"latents", "text_embeds"} & nemo.keys()
    names = {"video_latents": "latents", "text_embeddings": "text_embeds"}
    for name in ("video_latents", "text_embeddings", "text_mask", "image_embeds", "weight"):
        assert torch.equal(nemo[name], ours[names.get(name, name)])


def test_nemo_image_keys(tmp_path):
    spec, shapes = spec_with(fps=None, text_shapes=RICH.text_shapes), [(1, 384, 640)] * 2
    samples = random_samples(shapes, spec, variants=3)
    sizes = {"width": [1920, 854], "height": [1080, 480]}
    cache = write_cache(tmp_path, shapes, samples, spec, descriptions=sizes)
    (batch,) = rf.Loader(cache, batch_size=2, shuffle=False, collate="nemo")
    assert batch["data_type"] == "image" and batch["image_latents"].shape == (2, 3, 48, 80)
    assert batch["text_embeddings"].shape == (2, 16, 4) and batch["pooled_prompt_embeds"].shape == (2, 6)
    metadata = batch["metadata"]
    assert metadata["image_paths"] == ["clip0.mp4", "clip1.mp4"] and metadata["bucket_ids"] == [0, 0]
    assert (
        metadata["aspect_ratios"] == [640 / 384] * 2
        and metadata["crop_resolution"].tolist() == [[640, 384]] * 2
    )
    assert metadata["original_resolution"].tolist() == [[1920, 1080], [854, 480]]
    assert metadata["crop_offset"].tolist() == [[21, 0], [21, 0]]
    for row, prompt in enumerate(metadata["prompts"]):
        drawn = samples[row]["texts"][int(prompt[-1])]
        assert torch.equal(batch["pooled_prompt_embeds"][row], drawn["pooled_embeds"])
