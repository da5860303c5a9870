import collections
import json
import subprocess
import sys

import pytest
import torch

import reelfeed as rf
from reelfeed.cli import main
from reelfeed.training.optimizer import Optimizer, learning_rate
from reelfeed.training.options import SETTINGS_CLASSES, Options, names_of
from reelfeed.training.shapes import synthetic_shapes
from support.latents import write_cache
from support.training import MODEL, SYNTHETIC, losses, run, trained_weights


def test_no_two_settings_share_a_name():
    names = names_of(*SETTINGS_CLASSES)
    assert len(names) == len(set(names))


def test_help_needs_no_torch():
    code = "import sys; from reelfeed.cli import check, sample, train; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_flags_override_a_recipe(tmp_path):
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text(
        f"data: '{SYNTHETIC}'\nmodel: {MODEL}\nsteps: 9\nlearning_rate: 2e-3\neval_samples: 0\nlora_rank: 3\n"
    )
    flags = ["--output", str(tmp_path / "run"), "--steps", "2", "--lora-targets", "attn1.to_q,attn2.to_v"]
    assert main(["train", "--config", str(recipe), *flags]) == 0
    assert losses(tmp_path / "run", "learning_rate") == [2e-3] * 2
    weights = trained_weights(tmp_path / "run")
    assert len(weights) == 8 and len(weights["transformer.blocks.0.attn2.to_v.lora_A.weight"]) == 3


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"lora_rnak": 2}, "Did you mean 'lora_rank'"),
        ({"steps": 2, "epochs": 2}, "Give one"),
        ({"method": "full", "fp8_base": True}, "`method='full'` and `fp8_base=True`"),
        ({"sharding": "full", "offload_blocks": 0.5}, "`sharding='full'` and `offload_blocks=0.5`"),
        ({"sharding": "full", "optimizer": "adamw-8bit"}, "`optimizer='adamw-8bit'` and `sharding='full'`"),
        ({"method": "full", "master_weights": False, "precision": "fp16"}, "precision='fp16'"),
        ({"flip": 0.5}, "`from_pixels=False` and `flip=0.5`"),
        (
            {"image_dropout": 0.1, "timesteps": "by-task"},
            "sources take `image_dropout=0.1`, `timesteps='by-task'`",
        ),
        ({"activation_budget": 0.5}, "needs `compile`"),
        ({"sequence_ranks": 2}, r"must divide the number of processes \(1\)"),
        ({"experts": "low"}, "has one"),
        ({"model": "tiny:wan2.2-t2v", "max_sigma": 0.8}, "nothing for the expert transformer,"),
        ({"model": "tiny:sdxl", "pack": True}, "cannot train on packed"),
        ({"attention": "flsh"}, "Did you mean 'flash'"),
        ({"attention": "cudnn"}, "Use `attention='auto'`"),
        ({"attention": "diffusers:sage"}, "`attention` cannot be 'diffusers:sage'"),
        ({"memory_cap_gb": 24}, "needs a CUDA"),
        ({"denoiser_file": "missing.safetensors"}, "missing.safetensors is not a file"),
        ({"init_lora": "missing.safetensors"}, "missing.safetensors"),
        ({"prompt": "a cat", "sample_frames": 6}, r"`sample_frames`.*4n\+1 frames, not 6"),
        ({"prompt": "a cat", "sample_width": 40}, "multiple of 16"),
        ({"prompt": "a cat", "model": "tiny:wan2.1-i2v"}, "sample_image"),
        ({"prompt_file": "missing.txt"}, "missing.txt cannot be read"),
        ({"data": "synthetic:81x480"}, "frames x height x width"),
        ({"data": "synthetic:missing.json"}, "missing.json cannot be read"),
        ({"from_pixels": True}, "`from_pixels` cannot apply"),
    ],
)
def test_mistakes_are_refused_with_their_remedy(tmp_path, options, words):
    with pytest.raises(rf.ReelfeedError, match=words):
        run(tmp_path / "run", **{"steps": 1} | options)
    assert not (tmp_path / "run" / "checkpoints").exists()


def test_the_output_stays_out_of_the_data(tmp_path):
    with pytest.raises(rf.ReelfeedError, match="inside the data folder"):
        run(tmp_path / "run", tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_cache_of_another_model_is_refused(tmp_path):
    with pytest.raises(rf.ReelfeedError, match=r"encoded for made-up with latent_channels 3.*needs 16"):
        run(tmp_path / "run", write_cache(tmp_path / "cache", [(1, 32, 32)]).location)


def test_synthetic_shapes_by_share_or_by_plan_flags(tmp_path):
    def counted(data, **plan_options):
        shapes = synthetic_shapes(data, 8, plan_options, rf.families.load(MODEL).spec)
        return collections.Counter(map(tuple, shapes.tolist()))

    (tmp_path / "mix.json").write_text(json.dumps({"shapes": [[1, 32, 48, 0.3], [5, 32, 32, 0.1]]}))
    assert counted(f"synthetic:{tmp_path / 'mix.json'}") == {(1, 32, 48): 6, (5, 32, 32): 2}
    assert counted("synthetic:", frames=[1, 9], resolution=70) == {(1, 64, 64): 4, (9, 64, 64): 4}
    assert counted("synthetic:", frames=5, height=32, width=48) == {(5, 32, 48): 8}
    for text in ("[]", '{"shapes": []}', '{"shapes": [[1, 32, 32]]}', '{"shapes": [[1, 32, 32, 0]]}', "{"):
        (tmp_path / "mix.json").write_text(text)
        with pytest.raises(rf.ReelfeedError, match="is no mix of shapes"):
            counted(f"synthetic:{tmp_path / 'mix.json'}")


@pytest.mark.parametrize("schedule", ["linear", "cosine"])
def test_schedules_decay_as_in_diffusers_after_the_warm_up(schedule):
    from diffusers.optimization import get_scheduler

    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    share = get_scheduler(schedule, optimizer, num_warmup_steps=4, num_training_steps=20).lr_lambdas[0]
    options = Options.of({"lr_schedule": schedule, "lr_warmup_steps": 4, "learning_rate": 2.0})
    rates = [learning_rate(options, step, 20) for step in range(1, 21)]
    assert rates == pytest.approx([0.5, 1, 1.5, 2] + [2 * share(done) for done in range(4, 20)])


def test_the_learning_rate_scales_with_the_step():
    sizes = {"batch_size": 4, "batches_per_step": 4, "method": "full"}
    rates = [
        learning_rate(Options.of(sizes | {"lr_scaling": rule}), 1, 9) for rule in ("none", "sqrt", "linear")
    ]
    assert rates == pytest.approx([1e-5, 4e-5, 16e-5])


def test_a_step_is_clipped_adamw():
    ours, theirs = (torch.nn.Parameter(torch.tensor([1.0, -2.0])) for _ in range(2))
    given = {
        "adam_beta1": 0.8,
        "adam_beta2": 0.9,
        "adam_epsilon": 0.1,
        "weight_decay": 0.5,
        "max_grad_norm": 2,
    }
    optimizer = Optimizer({"weight": ours}, Options.of(given).optimizer)
    reference = torch.optim.AdamW([theirs], 0.1, (0.8, 0.9), 0.1, 0.5)
    for gradient, clipped in (([3.0, 4.0], [1.2, 1.6]), ([0.6, -0.8], [0.6, -0.8])):
        ours.grad, theirs.grad = torch.tensor(gradient), torch.tensor(clipped)
        norm = optimizer.step(0.1, torch.amp.GradScaler("cpu", enabled=False))
        reference.step()
        assert norm == pytest.approx(torch.tensor(gradient).norm().item())
    torch.testing.assert_close(ours, theirs)


def test_in_fp16_a_step_that_overflows_is_skipped_and_the_scale_falls():
    weight, scaler = torch.nn.Parameter(torch.ones(2)), torch.amp.GradScaler("cpu", init_scale=2.0**20)
    scaler.scale(weight.half().float().sum()).backward()
    assert not Optimizer({"weight": weight}, Options.of({}).optimizer).step(0.1, scaler).isfinite()
    scaler.update()
    assert weight.tolist() == [1, 1] and scaler.get_scale() == 2.0**19
