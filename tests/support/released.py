"""Writes the stored fixtures in tests/golden, and reads them as their tests do.

A fixture is written once, by the release whose format it pins, and never again:

    PYTHONPATH=RELEASE/src:tests python -m support.released tests/golden checkpoint-v3
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import torch

import reelfeed as rf
from reelfeed.cli import main
from support import edits, footage, sound
from support.planner import save_planner

GOLDEN = Path(__file__).parents[1] / "golden"
SHAPES = "synthetic:1x32x48,1x48x80,5x48x48"
RUNS = {
    "lora": "--lora-rank 2 --batch-size 2 --batches-per-step 2 --timesteps logit-normal",
    "full": "--method full --batch-tokens 40 --pack --loss-weighting bell",
}
# Version 3 added the state of other optimizers, the average of the weights, and the variants of a LoRA.
_FEW = "--lora-rank 2 --lora-targets attn1.to_q"
LATEST_RUNS = {
    "dora": f"{_FEW} --method dora --optimizer prodigy --optimizer-args d0=0.5 --ema-decay 0.5",
    "lokr": f"{_FEW} --method lokr --optimizer schedule-free",
}
STEPS_STORED, STEPS_IN_ALL = 2, 5
EDITING = {"batch_tokens": 400, "image_dropout": 0.5, "caption_dropout": 0.3, "mask_ratio": 0.5, "epochs": 2}
SWEEP = {"data": "synthetic:", "model": edits.MODEL, "resolution": 32, "frames": 1, "steps": 3}
SWEEP |= {"warmup_steps": 1, "axes": {"batch_size": [1, 2]}}


def write_model(folder):
    """Wan with a denoiser of a few kilobytes. Its weights are the same to the bit on every machine."""
    from diffusers import WanTransformer3DModel

    rf.synthetic.save_tiny_model("wan2.1-t2v", folder)
    config = json.loads((folder / "transformer/config.json").read_text())
    sizes = {"attention_head_dim": 12, "num_attention_heads": 1, "num_layers": 1, "ffn_dim": 8, "freq_dim": 8}
    denoiser = WanTransformer3DModel.from_config(config | sizes)
    for number, (_, weight) in enumerate(sorted(denoiser.state_dict().items())):
        weight.copy_(((torch.arange(weight.numel()) + number) ** 2 % 251 - 125).view_as(weight) / 512)
    denoiser.save_pretrained(folder / "transformer")
    return folder


def train(model, output, steps, flags=""):
    """The losses of all steps so far."""
    command = ["train", SHAPES, f"--model={model}", f"--output={output}", f"--steps={steps}"]
    assert main([*command, *flags.split()]) == 0
    return [json.loads(line)["loss"] for line in (output / "metrics.jsonl").read_text().splitlines()]


def mixed_loader(**place):
    sizes = [(1, 32, 32), (1, 48, 32), (5, 32, 32), (9, 32, 48)]
    datasets = [rf.synthetic.latents([*sizes] * count, "tiny:wan2.1-t2v") for count in (5, 2)]
    return rf.Loader(rf.mix(datasets, weights=[1, 2]), batch_tokens=24, seed=3, epochs=2, **place)


def visits(loader):
    keys = ("sample_id", "dataset_id", "seed", "weight")
    return [{key: batch[key].tolist() for key in keys} for batch in loader]


def summarise(batch):
    """Each tensor as its shape and a sum that depends on the order of its values."""
    summary = {}
    for key, value in batch.items():
        if isinstance(value, torch.Tensor) and key != "seed":
            ramp = torch.linspace(1, 2, value.numel(), dtype=torch.float64)
            value = [*value.shape, float(value.flatten().double() @ ramp)]
        summary[key] = value.tolist() if isinstance(value, torch.Tensor) else value
    return summary


def _write_state(folder, scratch):
    loader = mixed_loader(batches_per_step=4, balance_ranks=2)
    for _ in zip(range(2), loader.steps(), strict=False):
        pass
    _write_json(folder / "state.json", loader.state_dict())
    _write_json(folder / "visits-after.json", visits(loader))


def _write_checkpoints(folder, scratch):
    model = write_model(scratch / "model")
    for name, flags in LATEST_RUNS.items():
        flags += " --synthetic-samples 7 --eval-samples 2 --learning-rate 0.01"
        train(model, scratch / name, STEPS_STORED, flags)
        shutil.copytree(scratch / name / "checkpoints", folder / name / "checkpoints")
        shutil.copy(scratch / name / "metrics.jsonl", folder / name)
        _write_json(folder / f"{name}-losses.json", train(model, scratch / name, STEPS_IN_ALL))


def _write_editing_cache(folder, scratch):
    data, planner = edits.write_edits(scratch / "edits"), save_planner(scratch / "planner")
    plan = rf.plan(rf.scan(data), edits.MODEL, **edits.PLAN)
    cache = rf.encode(plan, folder / "cache", planner=planner, vit_resolution=56, decode_workers=1)
    _write_json(folder / "batches.json", [summarise(batch) for batch in rf.Loader(cache, **EDITING)])


def _write_parts(folder, scratch):
    plan = footage.plan_of(footage.write_folder(scratch / "data", 0, 3))
    for part in (2, 0):
        rf.encode(plan, folder / "cache", part=(part, 3))
    cache = rf.Cache(folder / "cache", partial=True)
    batches = [summarise(batch) for batch in rf.Loader(cache)]
    _write_json(
        folder / "partial.json", {"name": cache.name, "fingerprint": cache.fingerprint, "batches": batches}
    )


def own_outputs(pixels):
    """Whole numbers, which are the same on every machine."""
    return {"corner": pixels[:, :, :, 0, 0], "total": pixels.flatten(1).sum(1)}


def _write_own_cache(folder, scratch):
    plan = rf.plan(rf.scan(footage.write_folder(folder / "data", 1, 1)), height=8, width=8, frames=(1, 2))
    cache = rf.encode(plan, folder / "cache", encoder=own_outputs, identity="corner@1")
    _write_json(folder / "batches.json", [summarise(batch) for batch in rf.Loader(cache)])


def _write_sound_cache(folder, scratch):
    sound.write_flash_and_beep(scratch / "data/beep.mp4", 0.2, 1, fps=15)
    sound.write_flash_and_beep(scratch / "data/silent.mp4", 0.2, 1, codec=None)
    catalog = rf.scan(scratch / "data", default_caption="flash")
    plan = rf.plan(catalog, "tiny:ltx-2", height=32, width=32, frames=9, clips="head", frame_step=1)
    cache = rf.encode(plan, folder / "cache")
    _write_json(folder / "batches.json", [summarise(batch) for batch in rf.Loader(cache, 2)])


def _write_sweep(folder, scratch):
    _write_json(scratch / "grid.yaml", SWEEP)
    assert main(["sweep", str(scratch / "grid.yaml"), f"--output={scratch / 'sweep'}"]) == 0
    shutil.copytree(scratch / "sweep", folder, ignore=shutil.ignore_patterns("*lock", "log.txt", "*.svg"))


def _write_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value) + "\n")


_WRITERS = {
    "loader-state": _write_state,
    "checkpoint": _write_checkpoints,
    "editing-cache": _write_editing_cache,
    "own-cache": _write_own_cache,
    "parts": _write_parts,
    "sound-cache": _write_sound_cache,
    "sweep": _write_sweep,
}

if __name__ == "__main__":
    output = Path(sys.argv[1]).absolute()
    with tempfile.TemporaryDirectory() as temporary:
        os.environ["REELFEED_HOME"] = temporary
        for name in sys.argv[2:]:
            _WRITERS[name.rpartition("-v")[0]](output / name, Path(temporary))
