"""Encoding, training and sampling with the files of ComfyUI's templates, offline."""

import json
import os
import shutil

import pytest
from PIL import Image
from safetensors.torch import load_file

import reelfeed as rf
from reelfeed.cli import main
from reelfeed.families.runtime.files import hold_the_same
from reelfeed.families.runtime.hub import HubCheckpoint
from reelfeed.families.runtime.tiny import TinyCheckpoint
from reelfeed.storage import user_cache_dir
from support.comfyui import all_in_one, save, write_comfyui_files

SAMPLE = {
    "prompt": "a red kite",
    "sample_frames": 1,
    "sample_height": 32,
    "sample_width": 32,
    "sample_steps": 3,  # The last is the low-noise expert's.
    "sample_guidance": 1,
}


@pytest.fixture
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkdir("photos")
    Image.effect_noise((32, 32), 50).save("photos/a.png")
    (tmp_path / "photos/a.txt").write_text("a blue ball")
    return "photos"


def flags(options):
    listed = {name: value if isinstance(value, list) else [value] for name, value in options.items()}
    return [f"--{name.replace('_', '-')}={value}" for name, values in listed.items() for value in values]


def encode(capsys, photos, cache, **options):
    """How many latents and texts were new."""
    capsys.readouterr()
    assert main(["encode", photos, f"--cache={cache}", "--resolution=32", "--json", *flags(options)]) == 0
    report = json.loads(capsys.readouterr().out)
    return report["latents_encoded"], report["texts_encoded"]


def test_a_run_needs_only_its_files_and_finds_them_again(photos, tmp_path, monkeypatch):
    files = write_comfyui_files("models")
    # Another low-noise expert than the one that lies beside the first.
    low = load_file(files["model"].replace("high", "low"))
    files["second_denoiser_file"] = save(
        low | {"head.head.bias": low["head.head.bias"] + 1}, tmp_path / "other"
    )
    for checkpoint in (HubCheckpoint, TinyCheckpoint):
        monkeypatch.setattr(checkpoint, "folder", lambda *_: pytest.fail("The files must be enough."))
    assert main(["train", photos, "--output=run", "--resolution=32", "--steps=1", *flags(files)]) == 0

    files = {
        name: [*map(os.path.abspath, each)] if "text" in name else os.path.abspath(each)
        for name, each in files.items()
    }
    monkeypatch.chdir(photos)
    assert rf.train(".", files["model"], "../run", steps=2).step == 2
    [found] = rf.sample(None, weights="../run", output="../found.png", **SAMPLE)
    shutil.rmtree("../run/checkpoints")
    [named] = rf.sample(weights="../run", output="../named.png", **files, **SAMPLE)
    del files["second_denoiser_file"]
    [other] = rf.sample(weights="../run", output="../other.png", **files, **SAMPLE)
    assert found.read_bytes() == named.read_bytes() != other.read_bytes()
    assert main(["cache", "preview", "../run/cache", "--output=../previews"]) == 0


def test_each_command_reads_each_encoder_from_its_file(photos, tmp_path, capsys):
    files = write_comfyui_files("models", "wan2.1-i2v")
    files["model"] = rf.synthetic.save_tiny_model("wan2.1-i2v", tmp_path / "model")
    assert files.keys() == {"model", "vae_file", "text_encoder_file", "image_encoder_file"}
    for name in ("vae", "text_encoder", "image_encoder"):
        next((files["model"] / name).glob("*.safetensors")).unlink()
    assert encode(capsys, photos, "cache", **files) == (1, 1)
    rf.train(photos, output="run", cache="cache", resolution=32, steps=1, save=False, eval_samples=0, **files)
    assert main(["sample", "--sample-image=photos/a.png", "--output=kite.png", *flags(files | SAMPLE)]) == 0
    with pytest.raises(rf.ReelfeedError, match=r"Cannot load .*image_encoder"):
        rf.sample(**files | {"image_encoder_file": None}, sample_image="photos/a.png", **SAMPLE)


def test_a_file_that_lacks_a_tensor_stops_the_run_before_any_encoding(photos, tmp_path):
    files = write_comfyui_files("models")
    for path, name in [
        (files["text_encoder_file"][0], "encoder.block.0.layer.1.layer_norm.weight"),
        (files["model"].replace("high", "low"), "blocks.1.self_attn.o.bias"),
    ]:
        save({key: each.clone() for key, each in load_file(path).items() if key != name}, tmp_path / path)
        with pytest.raises(rf.ReelfeedError, match=f"{path}.*it lacks"):
            rf.train(photos, output="run", resolution=32, **files)
    assert not (tmp_path / "run/cache").exists()


@pytest.fixture
def flux(tmp_path):
    """A diffusers folder, and an all-in-one file of the same weights."""
    folder = rf.synthetic.save_tiny_model("flux-dev", tmp_path / "flux")
    return folder, save(all_in_one(rf.families.load("tiny:flux-dev")), tmp_path / "all.safetensors")


def test_the_same_weights_share_a_cache_in_any_form(flux, photos, tmp_path, capsys):
    folder, single = flux
    separate = write_comfyui_files("models", "flux-dev", exact=True)
    assert encode(capsys, photos, "files-first", model=single) == (1, 1)
    assert encode(capsys, photos, "files-first", model=folder, repeats=2) == (0, 0)
    # It stays shared once the first form is gone, with its manifest and the memory of the comparison.
    for path in [single, *tmp_path.glob("files-first/manifests/000001-*")]:
        os.remove(path)
    shutil.rmtree(user_cache_dir() / "same-weights")
    assert main(["cache", "preview", "files-first", "--output=previews"]) == 0
    assert encode(capsys, photos, "files-first", model=folder, repeats=2) == (0, 0)

    assert encode(capsys, photos, "folder-first", model=folder) == (1, 1)
    assert encode(capsys, photos, "folder-first", **separate) == (0, 0)

    for option, path, new in [
        ("vae_file", separate["vae_file"], (1, 0)),
        ("text_encoder_file", separate["text_encoder_file"][1], (0, 1)),
    ]:
        save({name: each.half() for name, each in load_file(path).items()}, tmp_path / path)  # In its place
        assert encode(capsys, photos, "folder-first", model=folder, **{option: path}) == new
    config = json.loads((path := folder / "vae/config.json").read_text())
    path.write_text(json.dumps(config | {"scaling_factor": 0.5}))
    assert encode(capsys, photos, "files-first", model=folder) == (1, 0)


def test_a_folder_that_runs_the_same_weights_otherwise_shares_nothing(flux):
    checkpoints = [rf.families.load(each).checkpoint for each in flux]
    for name, change in {
        "text_encoder": {"eos_token_id": 0},
        "text_encoder_2": {"dense_act_fn": "gelu"},
    }.items():
        assert hold_the_same(*checkpoints, name)
        path = flux[0] / name / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | change))
        assert not hold_the_same(*checkpoints, name)
