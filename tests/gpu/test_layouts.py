"""Several GPUs train as one does, under every layout."""

import pytest
import torch

from support import gpu
from support.training import losses, run, run_each, trained_weights, write_footage

# Three batches a step: one rank accumulates, and the other runs a filler.
STEPS = {"batches_per_step": 3, "balance_ranks": 1, "learning_rate": 1e-3, "adam_epsilon": 1e-3}
IMAGES = {"data": "synthetic:1x64x64,1x64x96"}
FULL = {"method": "full"}
# Each has the options of the run, and those that lay it out.
CASES = {
    "DDP": ({"fp8_base": True, "offload_blocks": 0.5}, {}),
    "FSDP2": (FULL | {"pack": True}, {"sharding": "full"}),
    "FSDP2 in fp16": ({"precision": "fp16", "model": "tiny:qwen-image"} | IMAGES, {"sharding": "full"}),
    "hybrid, sharded": ({}, {"sharding": "hybrid"}),
    "hybrid, replicated": (FULL, {"sharding": "hybrid", "shard_ranks": 1}),
    "Ulysses and DDP": ({"model": "tiny:flux-dev"} | IMAGES, {"sequence_ranks": 2}),
    "Ulysses and FSDP2": ({}, {"sequence_ranks": 2, "sharding": "full", "keep_attention": True}),
}


@pytest.mark.parametrize(("options", "layout"), CASES.values(), ids=CASES)
def test_two_ranks_train_and_resume_as_one_does(tmp_path, options, layout):
    runs = [STEPS | options | layout | {"output": tmp_path / "two", "steps": steps} for steps in (2, 3)]
    assert gpu.on_ranks(2, run_each, runs) == [None, None]
    run(tmp_path / "one", steps=3, **STEPS | options)
    for key in ("loss", "grad_norm"):
        assert losses(tmp_path / "two", key) == pytest.approx(losses(tmp_path / "one", key), rel=0.02), key
    torch.testing.assert_close(*map(trained_weights, (tmp_path / "two", tmp_path / "one")), rtol=0, atol=1e-3)


def test_two_ranks_go_from_footage_to_a_sample(tmp_path):
    options = {"resolution": 32, "frames": (1, 5), "eval_samples": 2, "prompt": "a kite", "sample_steps": 1}
    options |= {"data": write_footage(tmp_path / "footage"), "steps": 1, **STEPS}
    assert (
        gpu.on_ranks(2, run_each, [options | {"output": tmp_path / "two", "sharding": "full"}]) == [None] * 2
    )
    run(tmp_path / "one", **options)
    one, two = (losses(tmp_path / name, "fixed_noise_loss") for name in ("one", "two"))
    assert two == pytest.approx(one, rel=0.02)
    assert len(list((tmp_path / "two" / "samples").iterdir())) == 2
