"""Sound from the plan onwards: in the cache, in the loss, in a LoRA and in samples."""

import shutil

import numpy as np
import pytest
import torch

import reelfeed as rf
from reelfeed.api.audio import trains_sound
from reelfeed.diffusion.noise import NoiseLevels
from reelfeed.diffusion.objective import Denoising
from reelfeed.diffusion.settings import NoiseSettings
from support.media import write_image
from support.sound import CONTAINERS, beep, damage_sound, write_flash_and_beep
from support.training import losses, run, trained_weights

MODEL = "tiny:ltx-2"
SIZE = {"height": 32, "width": 32}
# The files' own frames, so that their rates differ.
MIXED = SIZE | {"frames": (1, 9), "clips": "head", "frame_step": 1, "default_caption": "a flash"}


@pytest.fixture(scope="module", autouse=True)
def short_text():
    """Attention over 1,024 tokens of text would take most of these tests' time."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rf.families.Ltx2, "text_limit", ("tokenizer", 128))
        yield


def encode(folder, cache, default_caption="a clip", **options):
    plan = rf.plan(rf.scan(folder, default_caption=default_caption, scan_workers=1), MODEL, **options)
    return rf.encode(plan, cache, cache_dtype="float32", decode_workers=1)


def by_name(cache):
    """Each file's first sample, as a batch of one."""
    batches = {}
    for batch in rf.Loader(cache, 1):
        batches.setdefault(cache.describe(batch["sample_id"])[0]["path"], batch)
    return batches


def loss_of(model, denoiser, batch, sigma_range=(0.0, 1.0)):
    return Denoising(model, NoiseLevels(model, NoiseSettings(), sigma_range), torch.float32)(denoiser, batch)


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixed")
    write_flash_and_beep(folder / "slow.mp4", 0.2, 1, fps=15)
    write_flash_and_beep(folder / "fast.mp4", 0.1, 0.5, fps=30000 / 1001)
    write_flash_and_beep(folder / "silent.mp4", 0.2, 0.5, fps=24, codec=None)
    write_image(folder / "still.png", 32, 32)
    return folder


@pytest.fixture(scope="module")
def cache(mixed, tmp_path_factory):
    return encode(mixed, tmp_path_factory.mktemp("cache"), **MIXED)


def test_a_flash_and_a_beep_meet_in_the_latents_from_every_container(tmp_path):
    for number, (extension, codec) in enumerate(CONTAINERS):
        write_flash_and_beep(tmp_path / f"data/{number}.{extension}", 1.12, 1.8, 25, 32, 32, codec=codec)
    write_flash_and_beep(tmp_path / "data/dark.mp4", 5, 1.8, 25, 32, 32, codec=None)
    # The clip starts in the middle of the file, and has the flash at its frame 11.
    cache = encode(tmp_path / "data", tmp_path / "cache", frames=17, fps=25, clips="chunks", **SIZE)
    clips = {}
    for batch in rf.Loader(cache, 1):
        (sample,) = cache.describe(batch["sample_id"])
        if sample["start_seconds"] > 0:
            clips[sample["path"]] = batch
    dark = clips.pop("dark.mp4")
    assert len(clips) == len(CONTAINERS)
    rope = rf.families.load(MODEL).load_denoiser(device="meta")
    frame_times = rope.rope.prepare_video_coords(1, 3, 1, 1, "cpu", fps=dark["fps"].item())[0, 0]
    sound_times = rope.audio_rope.prepare_audio_coords(1, 17, "cpu")[0, 0]

    def onset(changes):
        """Both VAEs are causal."""
        return int((changes > 0.5 * changes.max()).int().argmax())

    for path, batch in clips.items():
        flash = frame_times[onset((batch["latents"] - dark["latents"])[0].norm(dim=0).flatten())]
        sound = sound_times[onset((batch["audio_latents"] - dark["audio_latents"])[0].norm(dim=1))]
        # A window of the mel reaches 32 ms ahead.
        assert flash[0] <= 11 / 25 < flash[1] and sound[0] - 0.01 <= 11 / 25 < sound[1] + 0.032, (path, sound)


def test_a_batch_has_each_clips_rate_and_sound(cache):
    found = {
        name: (b["fps"].item(), b["has_audio"].item(), b["audio_latents"].shape[1])
        for name, b in by_name(cache).items()
    }
    assert found == {
        "slow.mp4": (15, True, 15),
        "fast.mp4": (np.float32(30000 / 1001), True, 8),
        "silent.mp4": (24, False, 9),
        "still.png": (24, False, 1),
    }
    silence = rf.families.load(MODEL).audio_encoder("cpu")(torch.zeros(1, 2, 6000), 9)
    torch.testing.assert_close(by_name(cache)["silent.mp4"]["audio_latents"], silence)


@torch.no_grad()
def test_clips_of_different_rates_have_in_one_batch_the_losses_that_they_have_alone(cache):
    model = rf.families.load(MODEL)
    denoiser, batch = (
        model.load_denoiser(),
        max(rf.Loader(cache, 3), key=lambda each: each["latents"].shape[2]),
    )
    assert sorted(batch["audio_mask"].sum(1).tolist()) == [8, 9, 15]
    together = loss_of(model, denoiser, batch)
    for row, length in enumerate(batch["audio_mask"].sum(1)):
        alone = {name: each[row : row + 1] for name, each in batch.items() if isinstance(each, torch.Tensor)}
        alone |= {name: alone[name][:, :length] for name in ("audio_latents", "audio_mask")}
        torch.testing.assert_close(loss_of(model, denoiser, alone), together[row : row + 1])


def test_only_a_clip_with_sound_has_a_loss_of_sound(cache):
    model = rf.families.load(MODEL)
    for name, batch in by_name(cache).items():
        denoiser = model.load_denoiser()
        loss_of(model, denoiser, batch).sum().backward()
        assert denoiser.proj_out.weight.grad.any()
        assert denoiser.audio_proj_out.weight.grad.any() == (name in ("slow.mp4", "fast.mp4"))


def test_the_sound_of_padding_does_not_count(cache):
    model, batch = rf.families.load(MODEL), by_name(cache)["slow.mp4"]
    denoiser, gradients = model.load_denoiser(), []
    denoiser.audio_proj_out.register_full_backward_hook(lambda _, __, outputs: gradients.append(outputs[0]))
    loss_of(model, denoiser, batch | {"frame_mask": torch.arange(9)[None] < 5}).sum().backward()
    assert gradients[0][0].any(1).tolist() == [True] * 9 + [False] * 6  # 5 frames last 8.3 latents.


def test_sound_is_encoded_again_only_if_it_changes(mixed, cache, tmp_path):
    folder = shutil.copytree(cache.location, tmp_path / "cache")
    shards = set(folder.glob("shards/*"))
    assert encode(mixed, folder, **MIXED).name == cache.name and set(folder.glob("shards/*")) == shards

    muted = encode(mixed, folder, audio_rate=0, **MIXED)
    assert len(set(folder.glob("shards/*")) - shards) == 1  # The pictures are kept.
    assert not any(batch["has_audio"] for batch in by_name(muted).values())


def test_a_cache_of_another_release_is_refused_though_its_shapes_fit(cache, tmp_path):
    folder = shutil.copytree(rf.families.load(MODEL).checkpoint.folder(), tmp_path / "model")
    config = folder / "transformer/config.json"
    config.write_text(config.read_text().replace('"ff_bias": true', '"ff_bias": false'))
    with pytest.raises(rf.ReelfeedError, match=r"encoded for ltx-2\.3, and .* is ltx-2\.5"):
        run(tmp_path / "run", cache.location, folder, steps=1)


def test_sound_that_is_damaged_costs_only_its_own_clip(tmp_path):
    path = write_flash_and_beep(
        tmp_path / "data/bad.mkv", 0.5, 1.2, 24, codec="flac", sound=beep(0, 1.2, 48000, 441, 2)
    )
    damage_sound(path, 0.45)
    cache = encode(tmp_path / "data", tmp_path / "cache", frames=9, clips="chunks", **SIZE)
    (failure,) = cache.failed
    assert failure["path"] == "bad.mkv" and "sound" in failure["reason"]
    assert [sample["start_seconds"] for sample in cache.describe(range(len(cache)))] == [0, 0.75]


def test_pixels_train_as_their_cache_does_and_a_sample_has_sound(mixed, cache, tmp_path):
    options = {"steps": 2, "batch_size": 2, "batches_per_step": 3, "learning_rate": 1e-2, "lora_rank": 2}
    sampling = {"prompt": "a flash", "sample_steps": 1, "sample_frames": 17}
    run(tmp_path / "cached", cache.location, MODEL, **options, **sampling)
    run(tmp_path / "pixels", mixed, MODEL, from_pixels=True, scan_workers=1, save=False, **options, **MIXED)

    assert losses(tmp_path / "pixels") == pytest.approx(losses(tmp_path / "cached"), rel=1e-4)
    assert any("audio_attn1" in name for name in trained_weights(tmp_path / "cached"))
    sampling |= {"sample_height": 32, "sample_width": 32, "sample_image": mixed / "still.png"}
    (later,) = rf.sample(MODEL, weights=tmp_path / "cached", output=tmp_path / "later.mp4", **sampling)
    for file in (*tmp_path.glob("cached/samples/*.mp4"), later):
        assert rf.read_audio(file)[:, : 16000 * 6 // 10].std() > 1e-4


def test_a_lora_on_silent_data_leaves_the_audio_layers_alone_for_good(mixed, cache, tmp_path, caplog):
    silent = encode(mixed, tmp_path / "cache", audio_rate=0, **MIXED)
    run(tmp_path / "run", silent.location, MODEL, steps=1, lora_rank=2)
    before = trained_weights(tmp_path / "run")
    assert len(before) == 2 * 2 * 10 and not any("audio" in name for name in before)

    run(tmp_path / "run", cache.location, MODEL, steps=2, new_data=True)
    assert trained_weights(tmp_path / "run").keys() == before.keys()
    assert "adapts no audio layer" in caplog.text

    run(tmp_path / "named", silent.location, MODEL, steps=1, lora_targets=["to_q"], save=False)
    assert "no clip has sound, which can spoil" in caplog.text


@pytest.mark.parametrize("last_codec", [None, "aac"])
def test_the_files_of_a_trusted_table_decide_whether_there_is_sound(last_codec, tmp_path):
    rows = ["path,caption,width,height,num_frames,fps"]
    for number, codec in enumerate([None, last_codec]):
        write_flash_and_beep(tmp_path / f"data/{number}.mp4", 0.1 * number, 0.5, 24, codec=codec)
        rows.append(f"{number}.mp4,a flash,64,48,12,24")
    (table := tmp_path / "data/metadata.csv").write_text("\n".join(rows))
    plan = rf.plan(rf.scan(table, trust_table=True), MODEL, frames=9, **SIZE)
    assert plan.count_sounds() == (2, 0)
    cache = rf.encode(plan, tmp_path / "cache", decode_workers=1)
    assert trains_sound(plan) == trains_sound(cache) == bool(last_codec)


def test_an_objective_of_ones_own_can_give_the_built_in_loss(tmp_path):
    model = rf.families.load(MODEL)

    def objective(denoiser, batch):
        picture, sound = model.predict_with_audio(
            denoiser, batch["noisy"], batch["noisy_audio"], batch["sigma"], batch
        )
        counts = model.loss_mask(batch).expand_as(picture)
        loss = (counts * (picture - batch["target"]) ** 2).flatten(1).sum(1) / counts.flatten(1).sum(1)
        return loss + batch["has_audio"] * ((sound - batch["audio_target"]) ** 2).mean((1, 2))

    options = {"steps": 2, "batch_size": 2, "batches_per_step": 4, "save": False}
    run(tmp_path / "own", "synthetic:9x32x32,1x32x32", MODEL, objective=objective, **options)
    run(tmp_path / "built-in", "synthetic:9x32x32,1x32x32", MODEL, **options)
    assert losses(tmp_path / "own") == pytest.approx(losses(tmp_path / "built-in"), rel=1e-5)


def test_a_trained_model_expects_the_sound_that_goes_with_the_picture(tmp_path):
    """Each colour has its own pitch. All clips have one caption, so only the picture can tell."""
    colours, random = [(220, 30, 30), (30, 220, 30), (30, 30, 220), (220, 220, 220)], np.random.default_rng(0)
    for number in range(24):
        colour = np.add(colours[number % 4], random.integers(-20, 20, 3)).astype(np.uint8)
        hertz = 300 * 2.5 ** (number % 4) * random.uniform(0.97, 1.03)
        write_flash_and_beep(
            tmp_path / ("held" if number < 8 else "data") / f"{number}.mkv",
            fps=24,
            codec="pcm_s16le",
            sample_rate=16000,
            frames=[np.full((32, 32, 3), colour)] * 9,
            sound=beep(0, 0.4, 16000, hertz, 0.4),
        )
    data, held = (
        encode(tmp_path / name, tmp_path / f"{name}-cache", frames=9, **SIZE) for name in ("data", "held")
    )
    options = {"steps": 60, "batch_size": 16, "learning_rate": 5e-3, "checkpoint_every": 0}
    run(tmp_path / "run", data.location, MODEL, method="full", **options)

    model = rf.families.load(MODEL)
    denoiser = type(model.load_denoiser(device="meta")).from_pretrained(tmp_path / "run/transformer")
    right, wrong = [], []
    with torch.no_grad():
        for batch in rf.Loader(held, 8, epochs=8):
            ids = batch["sample_id"].tolist()  # Each gets the next file's sound, so both see the same sounds.
            others = batch["audio_latents"][[ids.index((each + 1) % 8) for each in ids]]
            right.append(loss_of(model, denoiser, batch))
            wrong.append(loss_of(model, denoiser, batch | {"audio_latents": others}))
    assert torch.cat(right).mean() < 0.9 * torch.cat(wrong).mean()
