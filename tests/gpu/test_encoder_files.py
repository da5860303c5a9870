"""Encoders from single files reach the device as those from folders do."""

import pytest
import torch

import reelfeed as rf
from support import gpu
from support.comfyui import write_comfyui_files

CUDA = torch.device("cuda", 0)


@gpu.simulated_only
@pytest.mark.parametrize("family", ["wan2.1-t2v", "qwen-image"])
def test_a_text_encoder_that_is_too_large_stays_on_the_host(family, tmp_path, monkeypatch):
    model = rf.families.load(**write_comfyui_files(tmp_path, family))
    with gpu.counting() as whole:
        encoder = model.text_encoder(CUDA)
    expected = encoder(["a kite"])
    assert expected[0]["text_embeds"].is_cuda and expected[0]["text_embeds"].dtype == torch.bfloat16
    for share in (0, 0.5):
        capacity_bytes = (share * whole.peak_bytes + torch.cuda.memory_allocated()) / 0.8
        monkeypatch.setattr(
            "reelfeed.families.runtime.components.capacity_bytes", lambda _, size=capacity_bytes: size
        )
        with gpu.counting() as counted:
            encoder = model.text_encoder(CUDA)
        assert counted.peak_bytes < whole.peak_bytes * (0.9 if share else 0.2)
        torch.testing.assert_close(encoder(["a kite"]), expected)
