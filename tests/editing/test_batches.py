import json
import shutil
from pathlib import Path

import pytest
import torch

import reelfeed as rf
from reelfeed.api.encode import encode_with_report
from reelfeed.editing import Dropout, planner_attention_mask
from reelfeed.encoding import EncodeSettings
from support.edits import ENCODE, MODEL, PLAN
from support.media import write_image
from support.planner import WIDTH, planner_model, planner_tokenizer

DROPOUT = {"caption_dropout": 0.3, "image_dropout": 0.4, "video_dropout": 0.5}


def whole_epoch(cache, **options):
    """The four samples in order, as one batch."""
    loader = rf.Loader(cache, batch_size=4, shuffle=False, **options)
    return next(iter(loader))


def repeated(cache):
    return rf.mix([cache], weights=[1], samples_per_epoch=64)


def root_of(plan):
    return Path(plan.catalog.data).parent


def test_tokens_are_each_mediums_own_latents(edit_plan, edit_cache):
    batch = whole_epoch(edit_cache)
    assert batch["task"] == ["rv2v", "i2i", "t2v", "story"]
    assert batch["segment_rows"].tolist() == [0, 0, 0, 1, 1, 2, 3, 3, 3]
    assert batch["segment_is_target"].int().tolist() == [0, 0, 1, 0, 1, 1, 0, 1, 1]
    assert batch["cu_seqlens"].tolist() == [0, 51, 59, 83, 94]
    assert batch["source_ids"][:51].tolist() == [1] * 24 + [2] * 3 + [0] * 24
    assert batch["is_target"][:51].tolist() == [False] * 27 + [True] * 24
    assert batch["positions"][23:28].tolist() == [[2, 1, 3], [0, 0, 0], [0, 1, 0], [0, 2, 0], [0, 0, 0]]

    model, root = rf.families.load(MODEL), root_of(edit_plan)
    clips = [rf.read_frames(root / name, range(9)) for name in ("before.mp4", "after.mp4")]
    clips.insert(1, rf.read_image(root / "hat.png")[None])
    encode, expected = model.latent_encoder("cpu"), []
    for clip in clips:
        latents = encode(torch.from_numpy(clip)[None], torch.tensor([clip.shape[2:]]))["latents"][0]
        expected.append(latents.unfold(2, 2, 2).unfold(3, 2, 2).permute(1, 2, 3, 0, 4, 5).reshape(-1, 64))
    assert torch.allclose(batch["tokens"][:51], torch.cat(expected), atol=1e-4)
    texts = model.spec.pad_texts(
        model.text_encoder("cpu")(["add the hat", "recolour", "stripes", "take twice"])
    )
    assert torch.allclose(batch["text_embeds"], texts["text_embeds"], atol=1e-4)


def test_a_shared_medium_is_stored_once_and_nothing_is_redone(edit_plan, edit_cache, planner):
    for slot in ("latents", "features"):
        assert (len(edit_cache.slots[slot].entries), len(set(edit_cache.slots[slot].entries))) == (9, 7)
    settings = EncodeSettings(planner=planner, **ENCODE)
    again, report = encode_with_report(edit_plan, edit_cache.location, settings, False)
    assert (report.latents_encoded, report.latents_reused, again.name) == (0, 9, edit_cache.name)


def test_system_prompts_are_stored_and_redo_only_the_scripts(
    edit_plan, edit_cache, planner, tmp_path, caplog
):
    folder, file = shutil.copytree(edit_cache.location, tmp_path / "cache"), tmp_path / "prompts.json"
    rf.encode(edit_plan, folder, planner=planner, **ENCODE)
    assert caplog.text.count("Bernini's planner") == 1 and "for rv2v, i2i, t2v, story" in caplog.text
    caplog.clear()

    file.write_text(
        json.dumps({"I2I": "Tint it, s'il vous plaît.", "default": "Go."}, ensure_ascii=False), "utf-16"
    )
    cache, report = encode_with_report(
        edit_plan, folder, EncodeSettings(planner=planner, system_prompts=file, **ENCODE), False
    )
    with pytest.raises(rf.SettingsError, match="stores its `system_prompts`"):
        rf.Loader(cache, system_prompts=file)
    file.unlink()
    batch = whole_epoch(cache)
    chats = planner_tokenizer().decode(batch["planner_ids"])
    assert (chats.count("system\nGo."), chats.count("system\nTint it, s'il vous plaît.")) == (3, 1)
    assert batch["planner_cu_seqlens"].diff().tolist() == cache.arrays["planner_tokens"][:, 0].tolist()
    assert "Bernini" not in caplog.text and (report.latents_encoded, report.texts_encoded) == (0, 0)

    def keys(cache, slot):
        return set(map(bytes, cache.arrays["entry_key"][cache.slots[slot].entries]))

    assert not keys(cache, "scripts") & keys(edit_cache, "scripts")
    assert keys(cache, "features") == keys(edit_cache, "features")
    earlier = whole_epoch(rf.Cache(folder, edit_cache.name))
    assert torch.equal(earlier["planner_ids"], whole_epoch(edit_cache)["planner_ids"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{v2v: a}", "not valid JSON.*line 1"),
        ('["a"]', "JSON object"),
        ('{"v2v": 1}', "'v2v' is not text"),
        (None, "cannot be read"),
    ],
)
def test_unusable_system_prompts_are_refused_before_encoding(edit_plan, planner, tmp_path, text, message):
    file = tmp_path / "prompts.json"
    if text:
        file.write_text(text)
    with pytest.raises(rf.SettingsError, match=message):
        rf.encode(edit_plan, tmp_path / "cache", planner=planner, system_prompts=file)
    assert not list(tmp_path.glob("cache/shards/*"))
    with pytest.raises(rf.SettingsError, match="Give `planner` too"):
        rf.encode(edit_plan, tmp_path / "cache", system_prompts=file)


def test_features_are_those_of_transformers_own_processing(edit_plan, edit_cache):
    from PIL import Image
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

    process = Qwen2VLImageProcessorPil(size={"shortest_edge": 56**2, "longest_edge": 84**2})
    root, visual = root_of(edit_plan), planner_model().model.visual
    frames = rf.read_frames(root / "before.mp4", [0, 3, 5, 8]).transpose(0, 2, 3, 1)
    # The processor repeats a still in time. A video's patch has two neighbouring frames there.
    stills = process(list(map(Image.fromarray, frames)), return_tensors="pt")
    patches = stills["pixel_values"].view(2, 2, -1, 3, 2, 14 * 14)[:, :, :, :, 0].permute(0, 2, 3, 1, 4)
    grid = stills["image_grid_thw"][:1] * torch.tensor([2, 1, 1])
    hat = process(Image.open(root / "hat.png"), return_tensors="pt")
    expected = torch.cat(
        [
            visual(patches.flatten(0, 1).flatten(1), grid).pooler_output,
            visual(hat["pixel_values"], hat["image_grid_thw"]).pooler_output,
        ]
    )
    features = whole_epoch(edit_cache)["planner_features"][: len(expected)]
    assert (features - expected).abs().max() < 0.02 * expected.abs().max()


def test_a_tiny_qwen_reads_a_pack_as_it_reads_each_sample(edit_cache):
    model = planner_model()

    def logits(ids, features, is_visual, positions, mask):
        embeds = model.get_input_embeddings()(ids).index_put((is_visual,), features)
        return model(
            inputs_embeds=embeds[None], position_ids=positions[:, None], attention_mask=mask[None]
        ).logits[0]

    batch = whole_epoch(edit_cache)
    is_visual = batch["planner_is_source"] | batch["planner_is_target"]
    inputs = (batch["planner_ids"], batch["planner_features"], is_visual, batch["planner_positions"])
    packed = logits(*inputs, planner_attention_mask(batch)[None])
    assert batch["planner_features"].shape == (is_visual.sum(), WIDTH)
    assert torch.nn.functional.cross_entropy(packed, batch["planner_labels"]).isfinite()
    labels = batch["planner_labels"]
    assert planner_tokenizer().decode(labels[labels >= 0], skip_special_tokens=True) == "assistant\nHere:"

    alone = []
    for _, keys in zip(range(4), rf.Loader(edit_cache, shuffle=False, keys="bernini"), strict=False):
        is_visual = keys["visual_input_token_mask"] | keys["visual_output_token_mask"]
        inputs = (keys["input_ids"], keys["visual_embeds"], is_visual, keys["position_ids"])
        alone.append(logits(*inputs, keys["attention_mask_4d"][0]))
    assert torch.allclose(packed, torch.cat(alone), atol=1e-5)


@pytest.mark.parametrize("planner_stream", [False, True])
def test_dropout_is_drawn_before_packing(edit_cache, planner_stream):
    budget = 520 if planner_stream else 60
    loader = rf.Loader(repeated(edit_cache), batch_tokens=budget, planner_stream=planner_stream, **DROPOUT)
    batches, seen = list(loader), set()
    totals = [int(batch["num_tokens"].sum()) for batch in batches]
    assert max(totals) <= budget and sum(totals) > 0.8 * budget * len(totals)
    for batch in batches:
        lengths = batch["cu_seqlens"].diff() + (batch["planner_cu_seqlens"].diff() if planner_stream else 0)
        assert batch["num_tokens"].tolist() == lengths.tolist()
        for row in (batch["sample_id"] == 0).nonzero()[:, 0]:
            dropout = Dropout.draw(int(batch["seed"][row]), *DROPOUT.values())
            kinds = batch["segment_is_video"][batch["segment_rows"] == row].tolist()
            assert kinds == [True] * (not dropout.videos) + [False] * (not dropout.images) + [True]
            assert (batch["text_embeds"][row].any(1).sum() == 1) == dropout.text
            if planner_stream:
                start, end = batch["planner_cu_seqlens"][row : row + 2]
                assert ("hat" in planner_tokenizer().decode(batch["planner_ids"][start:end])) != dropout.text
            seen.add(dropout)
    assert len(seen) >= 5


def test_steps_are_the_same_after_resuming_on_two_ranks(edit_cache):
    options = {"batch_tokens": 400, "batches_per_step": 2, "balance_ranks": 2, "mask_ratio": 0.5, **DROPOUT}

    def contents(batches):
        real = [batch for batch in batches if (batch["sample_id"] >= 0).any()]
        names = ("seed", "tokens", "source_ids", "planner_ids", "planner_is_masked")
        return sorted([batch[name].tolist() for name in names] for batch in real)

    alone = rf.Loader(repeated(edit_cache), **options)
    steps = alone.steps()
    next(steps)
    state = json.loads(json.dumps(alone.state_dict()))
    ranks = [rf.Loader(repeated(edit_cache), rank=rank, world_size=2, **options) for rank in range(2)]
    for loader in ranks:
        loader.load_state_dict(state)
    resumed = [
        contents(first + second) for first, second in zip(*(each.steps() for each in ranks), strict=True)
    ]
    assert resumed and resumed == list(map(contents, steps))
    with pytest.raises(rf.ReelfeedError, match="image_dropout"):
        rf.Loader(repeated(edit_cache), **{**options, "image_dropout": 0}).load_state_dict(state)


def test_berninis_keys_hold_two_noised_copies_of_the_same_pack(edit_cache):
    clean = whole_epoch(edit_cache, **DROPOUT)
    keys = whole_epoch(edit_cache, keys="bernini", expert_boundary=0.875, head_dim=12, **DROPOUT)
    assert (keys["timesteps"] >= 875).all() and (keys["timesteps_low"] <= 875).all()
    assert not torch.equal(keys["target_velocity"], keys["target_velocity_low"])
    assert torch.equal(keys["num_tokens"], keys["vae_seqlen"] + keys["mllm_seqlen"])
    assert torch.equal(keys["num_tokens"], clean["num_tokens"]) and keys["task_name"] == clean["task"]
    assert [mask.shape[1] for mask in keys["attention_mask_4d"]] == keys["mllm_seqlen"].tolist()
    phases = rf.editing.rotary_phases(clean["positions"], clean["source_ids"], 12)
    for suffix in ("", "_low"):
        is_target = keys[f"vae_latents_mask{suffix}"]
        sigma = (keys[f"timesteps{suffix}"] / 1000).repeat_interleave(keys[f"vae_seqlen{suffix}"])
        tokens = keys[f"input_vae_latents{suffix}"].flatten(1).clone()
        tokens[is_target] -= sigma[is_target, None] * keys[f"target_velocity{suffix}"].flatten(1)
        assert torch.allclose(tokens, clean["tokens"], atol=1e-5)
        assert torch.allclose(keys[f"input_vae_rope{suffix}"][:, 0], torch.exp(1j * phases))


@pytest.mark.parametrize(("keys", "name"), [("reelfeed", "tokens"), ("bernini", "input_vae_latents")])
def test_the_cap_on_frames_and_padding(edit_cache, keys, name):
    batch = whole_epoch(edit_cache, max_latent_frames=2, pad_multiple=16, keys=keys)
    assert (len(batch[name]), batch["num_tokens"][-1]) == (80, 10)
    assert batch["sample_id"].tolist() == [0, 1, 2, 3, -1] and len(batch["text_embeds"]) == 5


def test_plain_caches_mix_in_as_samples_with_no_source(edit_plan, edit_cache):
    options = {"cache_dtype": "float32", "decode_workers": 1}
    plain = rf.plan(rf.scan(root_of(edit_plan) / "alone.mp4", scan_workers=1), MODEL, **PLAN)
    caches = [rf.encode(plan, edit_cache.location, **options) for plan in (plain, edit_plan)]
    [batch] = rf.Loader(rf.mix(caches, weights=[1, 4], samples_per_epoch=5), batch_size=5, shuffle=False)
    first, second = (
        tokens
        for tokens, task in zip(
            batch["tokens"].split(batch["num_tokens"].tolist()), batch["task"], strict=True
        )
        if task == "t2v"
    )
    assert torch.equal(first, second)


def test_masks_cover_the_target_and_a_failed_source_costs_its_sample(tmp_path):
    from PIL import Image

    for number, name in enumerate(("data/a", "data/b", "control/a", "control/b")):
        write_image(tmp_path / f"{name}.png", 32, 32, tint=number)
    mask = Image.new("L", (32, 32))
    mask.paste(255, (0, 0, 32, 16))
    (tmp_path / "masks").mkdir()
    mask.save(tmp_path / "masks/a.png")
    catalog = rf.scan(
        tmp_path / "data", control=tmp_path / "control", masks=tmp_path / "masks", scan_workers=1
    )
    (tmp_path / "control/b.png").write_bytes(b"lost")

    cache = rf.encode(
        rf.plan(catalog, MODEL, **PLAN), tmp_path / "cache", posterior="sample", decode_workers=1
    )
    assert sorted(Path(failure["path"]).parts[-2:] for failure in cache.failed) == [
        ("b.png",),
        ("control", "b.png"),
    ]
    first, second = rf.Loader(cache, epochs=2)
    assert first["loss_mask"].float().mean(1).round().tolist() == [1, 1, 1, 1, 1, 1, 0, 0]
    assert not torch.equal(first["tokens"], second["tokens"])

    plain = rf.plan(rf.scan(tmp_path / "data", scan_workers=1), MODEL, **PLAN)
    plain = rf.encode(plain, tmp_path / "plain", posterior="sample", decode_workers=1)
    [mixed] = rf.Loader(rf.mix([plain, cache]), batch_size=8, shuffle=False)
    assert (mixed["loss_mask"].float().mean(1).round() == 0).sum() == 2 < len(mixed["tokens"]) - 6


def test_pixels_and_loose_options_are_refused(edit_plan, edit_cache, tmp_path):
    with pytest.raises(rf.ReelfeedError, match="Encode the plan first"):
        rf.Loader(edit_plan)
    with pytest.raises(rf.ReelfeedError, match="keys='bernini'"):
        rf.Loader(edit_cache, expert_boundary=0.9)
    with pytest.raises(rf.ReelfeedError, match="Qwen2"):
        rf.encode(edit_plan, tmp_path / "cache", planner=tmp_path)
