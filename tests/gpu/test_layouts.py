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
    "DDP with lists": (FULL | {"model": "tiny:z-image"} | IMAGES, {}),
    "FSDP2": (FULL | {"pack": True}, {"sharding": "full"}),
    "FSDP2 in fp16": ({"precision": "fp16", "model": "tiny:qwen-image"} | IMAGES, {"sharding": "full"}),
    "hybrid, sharded": ({"model": "tiny:krea-2"} | IMAGES, {"sharding": "hybrid"}),
    "hybrid, replicated": (FULL, {"sharding": "hybrid", "shard_ranks": 1}),
    "Ulysses and DDP": ({"model": "tiny:flux2-dev"} | IMAGES, {"sequence_ranks": 2}),
    "Ulysses and FSDP2": ({}, {"sequence_ranks": 2, "sharding": "full", "keep_attention": True}),
}


@pytest.fixture(scope="module")
def on_two_ranks(tmp_path_factory):
    """A folder with each case's run, stopped once. They share a launch, since that takes seconds."""
    folder = tmp_path_factory.mktemp("layouts")
    runs = [
        STEPS | options | layout | {"output": folder / name, "steps": steps}
        for name, (options, layout) in CASES.items()
        for steps in (2, 3)
    ]
    assert gpu.on_ranks(2, run_each, runs) == [None, None]
    return folder


@pytest.mark.parametrize("name", CASES)
def test_two_ranks_train_and_resume_as_one_does(name, on_two_ranks, tmp_path):
    run(tmp_path, steps=3, **STEPS | CASES[name][0])
    for key in ("loss", "grad_norm"):
        assert losses(on_two_ranks / name, key) == pytest.approx(losses(tmp_path, key), rel=0.02), key
    torch.testing.assert_close(*map(trained_weights, (on_two_ranks / name, tmp_path)), rtol=0, atol=1e-3)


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
