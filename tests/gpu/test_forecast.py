"""What --dry-run and --fit say, against what the device counts at real widths."""

import json
import sys
from pathlib import Path

import pytest
import torch

import reelfeed as rf
from reelfeed.cli import main
from reelfeed.denoisers.loading import load_frozen
from reelfeed.denoisers.precision import autocast
from reelfeed.denoisers.settings import DenoiserSettings
from reelfeed.devices import HostMemory
from reelfeed.generation import sampling
from reelfeed.training.forecast import forecaster as forecasting
from reelfeed.training.launching import dry_run, train
from reelfeed.training.steps import TrainStep
from reelfeed.training.texts import with_host_masks
from support import gpu
from support.real_widths import LEAN, MEMORY_FLAGS, SHAPES, shallow
from support.training import MODEL, losses, run, write_footage

RECIPES = Path(__file__).parents[2] / "recipes" / "finetune"
# Each family meets one set of flags, and each set a family. benchmarks/forecast.py has all the pairs.
PAIRS = [
    ("wan2.1-t2v", "packed"),
    ("wan2.1-i2v", "all offloaded"),
    ("wan2.2-t2v", "fp8, half offloaded"),
    ("wan2.2-i2v", "full"),
    ("wan2.2-ti2v", "half recomputed, attention kept"),
    ("hunyuan-video", "default"),
    ("hunyuan-video-1.5", "fp16, batch of two"),
    ("mochi-1", "no recomputation"),
    ("flux-dev", "full in bf16, accumulating"),
    ("qwen-image", "all offloaded"),
    ("z-image", "fp8, half offloaded"),
    ("krea-2", "full"),
    ("sdxl", "fp8, half offloaded"),
    ("flux2-klein", "no recomputation"),
    ("flux2-dev", "all offloaded"),
    ("qwen-image-edit", "full in bf16, accumulating"),
    ("ltx-2", "fp8, half offloaded"),
]


def test_the_pairs_cover_all_families_and_flags():
    assert tuple(map(set, zip(*PAIRS, strict=True))) == (set(rf.families.names()), set(MEMORY_FLAGS))


def forecast_and_count(output, family, world_size=1, **options):
    arguments = (f"synthetic:{SHAPES[family]}", f"random:{family}", str(output))
    with shallow(family, 4):
        forecast = dry_run(*arguments, world_size=world_size, **LEAN, **options)
        with gpu.shapes_only(), gpu.counting() as counted:
            train(*arguments, steps=1, **LEAN, **options)
    return forecast.gpu_bytes / counted.peak_bytes


@gpu.simulated_only
@pytest.mark.parametrize(("family", "flags"), PAIRS)
def test_the_forecast_is_near_the_counted_peak(family, flags, tmp_path):
    assert 0.97 <= forecast_and_count(tmp_path, family, **MEMORY_FLAGS[flags]) <= 1.1


def forecast_and_count_layouts(output):
    layouts = [{}, {"sharding": "full"}, {"sharding": "full", "sequence_ranks": 2}]
    return [forecast_and_count(output, "wan2.1-t2v", 2, method="full", **layout) for layout in layouts]


@gpu.simulated_only
def test_so_is_the_forecast_for_two_ranks(tmp_path):
    for ratios in gpu.on_ranks(2, forecast_and_count_layouts, tmp_path):
        assert all(0.97 <= ratio <= 1.1 for ratio in ratios), ratios


@gpu.simulated_only
@pytest.mark.parametrize("recipe", sorted(RECIPES.glob("*gb.yaml")), ids=lambda path: path.stem)
def test_each_recipe_keeps_to_its_size(recipe, tmp_path, monkeypatch):
    monkeypatch.setattr(forecasting, "host_memory", lambda: HostMemory(32 * 2**30, 32 * 2**30))
    card_gb = int(recipe.stem.rpartition("-")[2].removesuffix("gb"))
    # Each expert of Wan 2.2 is the denoiser of Wan 2.1 14B.
    wan = [f"synthetic:{81 if card_gb == 48 else 33}x480x832", "--model=random:wan2.2-t2v", "--experts=low"]
    flux = ["synthetic:1x1024x1024", "--model=random:flux-dev"]
    flags = [f"--config={recipe}", f"--output={tmp_path}", "--steps=1", "--no-save", "--eval-samples=0"]
    # The rehearsal has the step's peak, and the optimizer's state besides.
    monkeypatch.setattr("reelfeed.training.loop.Loop.run", lambda loop: sys.exit())
    with gpu.shapes_only(), gpu.counting() as counted, pytest.raises(SystemExit):
        main(["train", *(wan if "wan" in recipe.stem else flux), *flags])
    # The lower bound shows that it gives up no more speed than it must.
    assert 0.8 * card_gb < counted.peak_bytes / 1e9 < 0.9 * card_gb * 1.005
    if recipe.stem == "wan-14b-16gb":
        assert counted.peak_pinned_bytes < 13e9


@gpu.simulated_only
def test_a_run_that_cannot_fit_is_refused_before_encoding(tmp_path):
    footage = write_footage(tmp_path / "footage", [0])
    with pytest.raises(rf.ReelfeedError, match=r"would run out of memory: 1 clip of 5 frames.*`fit='auto'`"):
        run(tmp_path / "run", footage, resolution=48, frames=(1, 5), memory_cap_gb=0.001)
    assert not (tmp_path / "run" / "cache").exists()


def test_the_rehearsal_holds_what_a_later_step_does_and_changes_nothing(tmp_path, monkeypatch):
    peaks, rehearse = [], TrainStep.rehearse

    def measured(stepper, batch):
        torch.cuda.reset_peak_memory_stats()
        rehearse(stepper, batch)
        peaks.append(torch.cuda.max_memory_allocated())

    options = {"data": "synthetic:1x32x32,9x64x64", "method": "full", "batches_per_step": 2, "steps": 4}
    monkeypatch.setattr(TrainStep, "rehearse", measured)
    run(tmp_path / "with", **options)
    monkeypatch.setattr(TrainStep, "rehearse", lambda *_: None)
    run(tmp_path / "without", **options)
    assert peaks == pytest.approx([max(losses(tmp_path / "with", "peak_memory_bytes"))], rel=0.1)
    assert losses(tmp_path / "with") == pytest.approx(losses(tmp_path / "without"), rel=1e-3)


@gpu.simulated_only
def test_the_largest_batch_runs_out_of_memory_before_the_first_step(tmp_path):
    # An epoch in this order starts with small images. A tiny model gets no forecast.
    options = {"data": "synthetic:1x32x32,9x256x256", "shuffle": False, "steps": 1}
    with gpu.card("h100", total_bytes=8_000_000), pytest.raises(rf.ReelfeedError, match="ran out of memory"):
        run(tmp_path, **options)
    assert not (tmp_path / "metrics.jsonl").exists()


@gpu.simulated_only
def test_fit_auto_takes_the_cards_own_size(tmp_path, capsys):
    command = ["train", "synthetic:5x64x64", f"--model={MODEL}", f"--output={tmp_path}", "--fit=auto"]
    with gpu.card("t4"):
        assert main([*command, "--dry-run", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (round(found["gpu_gb"], 1), found["gpu"], found["flags"]) == (14.5, "T4", ["--recompute", "0"])


@gpu.simulated_only
@pytest.mark.parametrize(
    ("model", "size", "card_gb"), [("wan2.2-t2v", (33, 480, 832), 16), ("flux-dev", (1, 1024, 1024), 16)]
)
def test_sampling_with_fit_keeps_to_the_size(model, size, card_gb, monkeypatch):
    monkeypatch.setattr(sampling, "host_memory", lambda: HostMemory(64 * 2**30, 64 * 2**30))
    model, device = rf.families.load(f"random:{model}"), torch.device("cuda", 0)
    settings = sampling._fitted(model, DenoiserSettings(fit=card_gb), model.spec.num_tokens(*size), device)
    [batch] = rf.Loader(rf.synthetic.latents([size], model.name), device=device, collate=with_host_masks)
    with gpu.shapes_only(), gpu.counting() as counted, torch.no_grad(), autocast(device, torch.bfloat16):
        denoiser = load_frozen(model, "transformer", settings, device)
        model.predict(denoiser, batch["latents"].bfloat16(), torch.ones(1, device=device), batch)
    assert not settings.fp8_base
    assert 0.7 * card_gb < counted.peak_bytes / 1e9 < 0.9 * card_gb
