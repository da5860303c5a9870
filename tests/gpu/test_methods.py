"""Other optimizers, the average of the weights, LoKr and DoRA, on a GPU and on two."""

import pytest
import torch
from safetensors.torch import load_file

from support import gpu
from support.training import losses, run, run_each, trained_weights

SMALL = {"data": "synthetic:1x32x32", "eval_samples": 1, "eval_every": 1, "learning_rate": 1e-2}


def for_comfyui(output):
    return load_file(output / "comfyui" / "transformer.safetensors")


@pytest.mark.parametrize(
    "options",
    [
        {"method": "dora", "optimizer": "muon", "ema_decay": 0.5, "precision": "fp16"},
        {"method": "lokr", "optimizer": "prodigy", "learning_rate": 1},
    ],
    ids=["dora", "lokr"],
)
def test_offloaded_and_resumed_in_fp8_it_exports_the_same(tmp_path, options):
    options = SMALL | options | {"fp8_base": True, "lora_targets": "attn1.to_q,ffn.net.2"}
    run(tmp_path / "whole", steps=2, **options)
    for steps in (1, 2):
        run(tmp_path / "parts", steps=steps, offload_blocks=1, **options)
    torch.testing.assert_close(*map(for_comfyui, (tmp_path / "parts", tmp_path / "whole")), rtol=0, atol=0)


def test_sharded_ranks_evaluate_one_set_of_weights_and_train_another(tmp_path):
    common = SMALL | {"batches_per_step": 2, "balance_ranks": 1, "adam_epsilon": 1e-3, "precision": "fp32"}
    cases = {
        "average": common | {"method": "full", "ema_decay": 0.9},
        "free": common | {"method": "lokr", "optimizer": "schedule-free", "lora_targets": "attn1.to_q"},
    }
    runs = [
        options | {"output": tmp_path / name, "steps": steps, "sharding": "full"}
        for name, options in cases.items()
        for steps in (1, 3)
    ]
    assert gpu.on_ranks(2, run_each, runs) == [None, None]
    for name, options in cases.items():
        run(one := tmp_path / f"{name} alone", steps=3, **options)
        for key in ("loss", "fixed_noise_loss"):
            assert losses(tmp_path / name, key) == pytest.approx(losses(one, key), rel=1e-4)
        torch.testing.assert_close(*map(trained_weights, (tmp_path / name, one)), rtol=0, atol=1e-4)
