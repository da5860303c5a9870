"""The fast encoder against diffusers' own, on random weights."""

import copy

import diffusers
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from reelfeed.families.runtime.components import building_modules
from reelfeed.families.runtime.encoders import VaeEncoder
from reelfeed.families.wan.vae import FastWanEncoder

SMALL = {"base_dim": 4, "z_dim": 4, "num_res_blocks": 2}
WAN_22 = {"is_residual": True, "patch_size": 2, "in_channels": 12, "out_channels": 12}
BUILDERS = {
    "wan2.1": lambda: diffusers.AutoencoderKLWan(**SMALL),
    "wan2.2": lambda: diffusers.AutoencoderKLWan(**SMALL, **WAN_22),
    "qwen-image": lambda: diffusers.AutoencoderKLQwenImage(**SMALL),
}


def build(name):
    with building_modules(), torch.no_grad():
        vae = BUILDERS[name]().eval()
        for key, weight in vae.named_parameters():
            if key.endswith("gamma"):
                weight.uniform_(0.5, 1.5)
    return vae


def noise(batch_size, frames, height=32, width=48):
    generator = torch.Generator().manual_seed(0)
    return torch.randint(256, (batch_size, frames, 3, height, width), dtype=torch.uint8, generator=generator)


@torch.no_grad()
def stock(vae, pixels):
    return VaeEncoder(vae)(pixels)


@pytest.mark.parametrize(("batch_size", "frames"), [(3, 1), (2, 5), (1, 21)])
@pytest.mark.parametrize("name", BUILDERS)
def test_equals_the_stock_encoder_at_every_chunk_size(name, batch_size, frames):
    vae, pixels = build(name), noise(batch_size, frames)
    expected = stock(vae, pixels)
    encoder, num_sizes = FastWanEncoder(vae), 0
    while num_sizes == 0 or encoder.shrink():
        torch.testing.assert_close(encoder(pixels), expected, atol=1e-5, rtol=0)
        num_sizes += 1

    assert num_sizes == {1: 2, 5: 1, 21: 3}[frames]


def test_activations_are_bounded_by_the_chunk(monkeypatch):
    encoder, frames_seen = FastWanEncoder(build("wan2.1")), []
    encoder.chunk_bytes = 8 * (32 * 48 * 4 * 4)
    conv3d = torch.nn.functional.conv3d
    monkeypatch.setattr(
        "torch.nn.functional.conv3d",
        lambda x, *args, **kwargs: frames_seen.append(x.shape[2]) or conv3d(x, *args, **kwargs),
    )
    encoder(noise(1, 41))

    assert max(frames_seen) == 2 + 1 + 8  # carried frames, the first frame, the chunk


def test_half_precision_is_no_further_from_float32_than_stock_bfloat16():
    vae, pixels = build("wan2.1"), noise(1, 5, 32, 32)
    exact = stock(vae, pixels)
    stock_error = (stock(copy.deepcopy(vae).bfloat16(), pixels) - exact).norm()

    assert (FastWanEncoder(vae.half())(pixels) - exact).norm() < stock_error / 4


def test_new_buckets_compile_nothing():
    vae = build("wan2.1")
    encoder, backend = FastWanEncoder(vae), CompileCounterWithBackend("aot_eager")
    torch.compiler.reset()
    encoder.compile(backend)
    encoder(noise(1, 9))
    num_graphs = backend.frame_count
    for pixels in (noise(2, 5, 48, 64), noise(1, 1, 64, 32), noise(3, 1)):
        torch.testing.assert_close(encoder(pixels), stock(vae, pixels), atol=1e-5, rtol=0)

    assert backend.frame_count == num_graphs == 9  # three kernels for each of three widths
