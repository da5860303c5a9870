"""The options that trade time against memory leave losses and gradients as they are on the device."""

import pytest
import torch
from torch._dynamo.utils import counters

from support.training import losses, run

# A step has batches of several shapes, and from the second on, a LoRA has all its gradients.
STEPS = {"steps": 2, "batches_per_step": 3, "learning_rate": 1e-2, "save": False}
FP8_TOLERANCE = 0.08


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    output = tmp_path_factory.mktemp("plain")
    run(output, precision="fp32", recompute=0, **STEPS)
    return output


def assert_same_course(found, expected, tolerance):
    for key in ("loss", "grad_norm"):
        assert losses(found, key) == pytest.approx(losses(expected, key), rel=tolerance), key


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({"precision": "fp32", "recompute": 0.5, "keep_attention": True}, 1e-3),
        ({"precision": "fp32", "offload_blocks": 1}, 1e-3),
        ({"precision": "fp32", "pack": True}, 1e-3),
        ({"precision": "fp16"}, 5e-3),
        ({"pack": True, "attention": "flash"}, 0.03),
        ({"pack": True, "offload_blocks": 0.5, "keep_attention": True}, 0.03),
        ({"fp8_base": True}, FP8_TOLERANCE),
        ({"fp8_base": True, "offload_blocks": 0.5}, FP8_TOLERANCE),
    ],
    ids=str,
)
def test_eager(plain, tmp_path, options, tolerance):
    run(tmp_path, **STEPS, **options)
    assert_same_course(tmp_path, plain, tolerance)


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [({}, 0.03), ({"pack": True}, 0.03), ({"fp8_base": True, "offload_blocks": 1}, FP8_TOLERANCE)],
    ids=str,
)
def test_compiled(plain, tmp_path, options, tolerance):
    torch.compiler.reset()
    counters.clear()
    run(tmp_path, compile=True, **STEPS, **options)
    assert_same_course(tmp_path, plain, tolerance)
    assert 1 <= counters["stats"]["unique_graphs"] <= 2
