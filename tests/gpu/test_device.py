"""The device that the other tests rely on refuses and counts what it should."""

import inspect
import math

import accelerate
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.varlen import varlen_attn

from support import gpu
from support.training import losses, run

MIB = 1 << 20


def on_gpu(size_bytes):
    return torch.empty(size_bytes, dtype=torch.uint8, device="cuda")


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: x + torch.ones(4), "same device"),
        (lambda x: torch.cat([x, torch.ones(4)]), "same device"),
        (lambda x: x.numpy(), "convert cuda"),
        (lambda x: x.normal_(generator=torch.Generator()), "device type for generator"),
    ],
)
def test_mixing_host_and_device_is_refused(mistake, message):
    with pytest.raises((RuntimeError, TypeError), match=message):
        mistake(torch.ones(4, device="cuda"))


def test_autocast_follows_cudas_rules():
    x = torch.ones(4, 4, device="cuda")
    with torch.autocast("cuda", torch.float16):
        assert (x @ x).dtype == torch.float16
        assert (x @ x).exp().dtype == torch.float32  # The CPU's autocast leaves `exp` alone.


def test_the_device_has_a_generator_of_its_own():
    torch.manual_seed(3)
    host_state, first = torch.get_rng_state(), torch.rand(5, device="cuda")
    assert torch.equal(torch.get_rng_state(), host_state)
    assert not torch.equal(torch.rand(5, device="cuda"), first)
    torch.manual_seed(3)
    assert torch.equal(torch.rand(5, device="cuda"), first)


def test_the_peak_is_counted_across_resets():
    held_before = on_gpu(8 * MIB)
    with gpu.counting() as counted:
        on_gpu(MIB - 1)
        torch.cuda.reset_peak_memory_stats()
        held_before.untyped_storage().resize_(0)
        on_gpu(8 * MIB)
    on_gpu(32 * MIB)
    assert counted.peak_bytes == MIB


def test_syncs_are_listed_by_line():
    x = torch.ones(4, device="cuda")
    with gpu.counting() as counted:
        line = inspect.currentframe().f_lineno
        (x * 2).sum().item()
        x.cpu()
        x[x > 0]
        torch.ones(4).cuda()
        torch.ones(4).pin_memory().cuda(non_blocking=True)
    assert sorted(set(counted.syncs)) == sorted(f"test_device.py:{line + step}" for step in (1, 2, 3, 4))


@gpu.simulated_only
def test_pinned_memory_is_rounded_up_and_kept_until_the_cache_is_emptied():
    with gpu.counting() as counted:
        torch.ones(3 * MIB, dtype=torch.uint8).pin_memory().cuda().neg()
        assert counted.pinned_bytes == 4 * MIB
        torch._C._host_emptyCache()
    assert (counted.pinned_bytes, counted.peak_pinned_bytes) == (0, 4 * MIB)
    assert (counted.uploaded_bytes, counted.moved_bytes) == (3 * MIB, 4 * 3 * MIB)


@gpu.simulated_only
def test_a_card_has_its_own_size_and_abilities():
    with gpu.card("t4"):
        assert not torch.cuda.is_bf16_supported(including_emulation=False)
        free_bytes, _ = torch.cuda.mem_get_info()
        on_gpu(free_bytes - MIB)
        with pytest.raises(torch.OutOfMemoryError):
            on_gpu(free_bytes + MIB)
    assert torch.cuda.is_bf16_supported(including_emulation=False)
    on_gpu(free_bytes + MIB)


def values_and_gradients(function, tensors, device, dtype):
    tensors = [tensor.to(device, dtype).requires_grad_() for tensor in tensors]
    output = function(*tensors)
    return [x.float().cpu() for x in (output, *torch.autograd.grad(output.float().sin().sum(), tensors))]


def assert_agrees_with_cpu(function, shapes, dtype, reference=None):
    generator = torch.Generator().manual_seed(0)
    tensors = [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]
    expected = values_and_gradients(reference or function, tensors, "cpu", torch.float32)
    tolerance = 1e-4 if dtype == torch.float32 else 4e-2
    torch.testing.assert_close(
        values_and_gradients(function, tensors, "cuda", dtype), expected, atol=tolerance, rtol=tolerance
    )


def test_rms_norm_agrees_with_the_cpu():
    assert_agrees_with_cpu(lambda x, w: F.rms_norm(x, (16,), w, 1e-6), [(2, 5, 16), (16,)], torch.float32)


@gpu.simulated_only
@pytest.mark.parametrize(
    ("card", "dtype", "kernel"),
    [
        ("h100", torch.bfloat16, "cudnn"),
        ("4090", torch.bfloat16, "flash"),
        ("4090", torch.float32, "efficient"),
        ("t4", torch.float16, "efficient"),
        ("t4", torch.bfloat16, "math"),
    ],
)
def test_each_card_takes_its_attention_kernel(card, dtype, kernel):
    shapes = ((1, 2, 5, 8), (1, 2, 7, 8), (1, 2, 7, 8))
    with gpu.card(card), gpu.counting() as counted:
        assert_agrees_with_cpu(F.scaled_dot_product_attention, shapes, dtype)
    assert counted.attention_calls[0] == (kernel, "forward", shapes)


@gpu.simulated_only
def test_attention_follows_a_given_priority():
    x = torch.ones(1, 2, 4, 8, dtype=torch.bfloat16, device="cuda")
    order = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION]
    with gpu.counting() as counted:
        with sdpa_kernel(order, set_priority=True):
            F.scaled_dot_product_attention(x, x, x)
            F.scaled_dot_product_attention(x, x, x, torch.ones(4, 4, dtype=torch.bool, device="cuda"))
        F.scaled_dot_product_attention(x, x, x)
    assert [call.kernel for call in counted.attention_calls] == ["flash", "efficient", "cudnn"]


@gpu.simulated_only
def test_varlen_attention_keeps_to_its_spans():
    bounds, span = torch.tensor([0, 3, 8], dtype=torch.int32, device="cuda"), torch.arange(8) >= 3

    def masked(*qkv):
        heads_first = (x.transpose(0, 1) for x in qkv)
        return F.scaled_dot_product_attention(*heads_first, span[:, None] == span).transpose(0, 1)

    shapes = [(8, 2, 8)] * 3
    assert_agrees_with_cpu(
        lambda *qkv: varlen_attn(*qkv, bounds, bounds, 5, 5), shapes, torch.float16, masked
    )
    with pytest.raises(RuntimeError, match="longer than"):
        varlen_attn(*[torch.ones(8, 2, 8, device="cuda").half()] * 3, bounds, bounds, 4, 5)


@gpu.simulated_only
def test_a_model_of_real_size_runs_without_its_memory(tmp_path):
    import resource  # Windows has none.

    peak_kib_before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    with gpu.shapes_only(), gpu.counting() as counted:
        run(tmp_path, "synthetic:1x256x256", "random:wan2.2-t2v", experts="low", steps=1, save=False)
    assert math.isfinite(*losses(tmp_path))
    assert 28e9 < counted.peak_bytes < 34e9  # 14 billion weights of two bytes each
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - peak_kib_before < 2e6


def test_accelerate_spreads_a_model_over_device_and_host():
    model, x = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)), torch.ones(2, 4)
    expected = model(x)
    accelerate.dispatch_model(model, {"0": 0, "1": "cpu"})
    assert [layer.weight.device.type for layer in model] == ["cuda", "meta"]
    torch.testing.assert_close(model(x.cuda()).cpu(), expected)


def sum_ranks_and_make_mistakes():
    total = torch.tensor([dist.get_rank() + 1], device="cuda")
    dist.all_reduce(total)
    with pytest.raises(RuntimeError, match="device type cpu"):
        dist.all_reduce(torch.ones(1))
    with pytest.raises(ValueError, match="contiguous"):
        dist.all_reduce(torch.ones(4, device="cuda")[::2])
    dist.barrier()
    return str(total.device), total.item()


def test_ranks_have_a_device_each_and_follow_nccls_rules():
    assert gpu.on_ranks(2, sum_ranks_and_make_mistakes) == [["cuda:0", 3], ["cuda:1", 3]]


def test_the_gradient_of_a_complex_product_turns_the_other_way():
    """Z-Image and Qwen-Image apply their rotary tables so."""
    pair = torch.ones(2, device="cuda", requires_grad=True)
    turned = torch.view_as_complex(pair) * torch.tensor(0.6 + 0.8j, device="cuda")
    torch.view_as_real(turned)[0].backward()
    assert pair.grad.tolist() == pytest.approx([0.6, -0.8])
