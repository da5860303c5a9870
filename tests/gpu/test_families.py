"""Every family goes from footage to a sample on the device, and each stage agrees with the CPU."""

import shutil

import numpy as np
import pytest
import torch
from torch.nn.utils import parameters_to_vector
from torch.utils._pytree import tree_leaves

import reelfeed as rf
from reelfeed.cli import main
from reelfeed.diffusion import objective
from reelfeed.diffusion.noise import draw_noise
from support import gpu
from support.footage import contents, write_folder
from support.sound import write_flash_and_beep
from support.training import losses, run, trained_weights

TRAINING = {"batch_size": 2, "learning_rate": 1e-2, "lora_rank": 2}
# What a checkpoint holds differs only by these: two experts, a UNet, sources and sound.
RESUMED = ["wan2.1-t2v", "wan2.2-t2v", "sdxl", "qwen-image-edit", "ltx-2"]


@pytest.fixture(scope="module")
def footage(tmp_path_factory):
    """One of its two clips has sound."""
    folder = write_folder(tmp_path_factory.mktemp("footage"), num_videos=1, num_images=2)
    write_flash_and_beep(folder / "beep.mp4", at_seconds=0.1)
    (folder / "beep.txt").write_text("a beep")
    return folder


@pytest.fixture(scope="module", params=rf.families.names())
def model(request):
    return rf.families.load(f"tiny:{request.param}")


@pytest.fixture(scope="module")
def plan(footage, model, tmp_path_factory):
    frames, sources = (1, 1 + model.spec.time_ratio) if model.spec.fps else (1,), {}
    if model.takes_sources:
        footage, sources = write_folder(tmp_path_factory.mktemp("after"), 0, 2), {"control": footage}
    return rf.plan(rf.scan(footage, **sources), model.name, height=32, width=32, frames=frames, clips="head")


@pytest.fixture(scope="module")
def cache(plan, tmp_path_factory):
    with gpu.counting() as counted:
        encoded = rf.encode(plan, tmp_path_factory.mktemp("cache"), decode_workers=1)
    assert counted.peak_bytes > 0
    return encoded


@pytest.fixture(scope="module")
def trained(model, cache, tmp_path_factory):
    """A run of two steps, with a checkpoint of each."""
    output = tmp_path_factory.mktemp("run")
    run(output, cache.location, model.name, steps=2, checkpoint_every=1, **TRAINING)
    return output


@pytest.fixture(scope="module", autouse=True)
def noise_from_the_host():
    """A real GPU draws other numbers than the CPU from the same seed."""

    def draw(seeds, shapes, device, *purpose):
        return [noise.to(device) for noise in draw_noise(seeds, shapes, torch.device("cpu"), *purpose)]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(objective, "draw_noise", draw)
        yield


def relative_error(found, expected):
    return ((found.float() - expected.float()).norm() / expected.float().norm().clamp(min=1e-9)).item()


def test_encoding(plan, cache, tmp_path):
    found = contents(cache)
    expected = contents(rf.encode(plan, tmp_path, device="cpu", decode_workers=1))
    assert expected and found.keys() == expected.keys()
    for sample, batch in expected.items():
        for key, value in batch.items():
            for ours, tensor in zip(tree_leaves(found[sample][key]), tree_leaves(value), strict=True):
                if isinstance(tensor, torch.Tensor):
                    assert relative_error(ours, tensor) < 0.05, (sample, key)


def test_training(model, cache, trained, tmp_path):
    cpu = tmp_path / "cpu"
    run(cpu, cache.location, model.name, steps=2, device="cpu", save=False, **TRAINING)
    assert losses(trained) == pytest.approx(losses(cpu), rel=0.03)
    assert losses(trained, "grad_norm") == pytest.approx(losses(cpu, "grad_norm"), rel=0.1)
    if model.family in RESUMED:
        check_resuming(model, cache, trained, tmp_path)


def check_resuming(model, cache, trained, tmp_path):
    output = shutil.copytree(trained, tmp_path / "run")
    _, last = sorted((output / "checkpoints").iterdir())
    shutil.rmtree(last)
    for weights in output.glob("*.safetensors"):
        weights.unlink()
    run(output, cache.location, model.name, steps=2)
    assert losses(output) == pytest.approx(losses(trained), rel=1e-3)
    # Adam turns the rounding of a real GPU's gradients into whole steps for a few weights.
    found, expected = (parameters_to_vector(trained_weights(each).values()) for each in (output, trained))
    assert relative_error(found, expected) < (1e-6 if gpu.is_simulated else 0.01)


def test_sampling(model, footage, trained, tmp_path):
    flags = ["sample", f"--model={model.name}", f"--weights={trained}", '--prompt=a "kite"']
    frames = 1 + model.spec.time_ratio if model.spec.fps else 1
    flags += ["--sample-steps=2", f"--sample-frames={frames}", "--sample-height=32", "--sample-width=32"]
    if model.family.endswith("-i2v"):
        flags.append(f"--sample-image={footage / 'image0.png'}")
    if model.takes_sources:
        flags.append(f"--sample-source={footage / 'image0.png'}")

    def pixels(device):
        assert main([*flags, f"--device={device}", f"--output={tmp_path / device}"]) == 0
        (file,) = (tmp_path / device).iterdir()
        return (rf.read_clip(file, num_frames=frames).frames if frames > 1 else rf.read_image(file)).astype(
            int
        )

    found, expected = pixels("cuda"), pixels("cpu")
    # Rounding and the video codec give up to 0.2 of the spread, and another seed at least 0.4.
    assert np.abs(found - expected).mean() < 0.33 * expected.std()
