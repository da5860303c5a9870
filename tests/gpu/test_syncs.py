"""From a step's first batch to its update, the host never waits for the device. The first step counts too."""

import pytest

import reelfeed as rf
from reelfeed.training.steps import TrainStep
from support import gpu
from support.edits import PLAN
from support.media import write_image, write_video
from support.training import losses, run

# One step: a batch of two unequal captions, and a batch of one.
ONE_STEP = {"steps": 1, "batch_size": 2, "batches_per_step": 2, "save": False}


@pytest.fixture
def syncs(monkeypatch):
    """For each step, where its batches waited."""
    found, accumulate = [], TrainStep.accumulate

    def counted(*args):
        with gpu.counting() as counts:
            batch_losses = accumulate(*args)
        found.append(counts.syncs)
        return batch_losses

    monkeypatch.setattr(TrainStep, "accumulate", counted)
    return found


def train_one_step(output, family, **options):
    spec = rf.families.load(f"tiny:{family}").spec
    frames = 1 + spec.time_ratio if spec.fps else 1
    run(output, f"synthetic:{frames}x32x32", f"tiny:{family}", synthetic_samples=3, **ONE_STEP | options)
    assert losses(output, "samples") == [3]


@pytest.mark.parametrize("family", rf.families.names())
def test_no_family_waits(family, syncs, tmp_path):
    train_one_step(tmp_path, family, lora_targets="to_v")
    assert syncs == [[]]


@pytest.mark.parametrize("family", ["qwen-image", "hunyuan-video-1.5", "mochi-1"])
def test_text_that_is_not_rounded_does_not_wait(family, syncs, tmp_path):
    train_one_step(tmp_path, family, attention="efficient", lora_targets="to_v")
    assert syncs == [[]]


@pytest.mark.parametrize("family", ["wan2.1-i2v", "wan2.2-ti2v"])
def test_packs_do_not_wait(family, syncs, tmp_path):
    train_one_step(tmp_path, family, pack=True, pad_multiple=7, method="full")
    assert syncs == [[]]


def test_editing_does_not_wait(syncs, tmp_path):
    for tint, folder in enumerate(("target", "control")):
        write_video(tmp_path / folder / "clip.mp4", 9, 64, 32, fps=16, tint=tint)
        write_image(tmp_path / folder / "still.png", 32, 32, tint=tint)
    data = {"control": tmp_path / "control", "cache": tmp_path / "cache", "scan_workers": 1}
    run(tmp_path / "run", tmp_path / "target", decode_workers=1, **data, **PLAN, **ONE_STEP)
    assert syncs == [[]]
