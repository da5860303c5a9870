"""What packed Wan asks of a GPU."""

import contextlib
import itertools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode

import reelfeed as rf
from reelfeed.families.wan import segment_attention
from reelfeed.families.wan.segment_attention import Spans, attend
from support import gpu

DEVICE = torch.device("cuda", 0)


def spans_of(lengths):
    return Spans.of(torch.tensor([0, *itertools.accumulate(lengths)]), DEVICE)


def packed_wan(dtype=torch.bfloat16):
    model = rf.families.load("tiny:wan2.1-t2v")
    denoiser = model.load_denoiser(device=DEVICE, dtype=dtype)
    model.enable_packing(denoiser)
    return model, denoiser


def first_batch(model, shapes, pack=True):
    data = rf.synthetic.latents(shapes, model.name)
    with contextlib.closing(rf.Loader(data, batch_size=len(shapes), pack=pack, device=DEVICE)) as loader:
        return next(iter(loader))


def forward_and_backward(model, denoiser, batch):
    sigma = torch.full_like(batch["weight"], 0.5)
    predict, key = (model.predict_packed, "tokens") if "tokens" in batch else (model.predict, "latents")
    with torch.autocast("cuda", torch.bfloat16):
        predicted = predict(denoiser, batch[key].bfloat16(), sigma, batch)
    predicted.float().square().mean().backward()


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.names.add(operator.overloadpacket.__name__)
        return operator(*args, **kwargs or {})


def test_a_pack_runs_no_gather_no_atomic_add_and_no_convolution():
    model, denoiser = packed_wan()
    batch = first_batch(model, [(1, 32, 48), (5, 32, 32)])
    with Operators() as seen:
        forward_and_backward(model, denoiser, batch)

    assert "native_layer_norm_backward" in seen.names
    assert not [
        name for name in seen.names if any(word in name for word in ("index", "gather", "scatter", "conv"))
    ]


@gpu.simulated_only
def test_a_pack_moves_and_holds_no_more_than_stock_diffusers_on_the_same_clips():
    model, denoiser = packed_wan()
    counted = []
    for pack in (True, False):
        batch = first_batch(model, [(9, 128, 256)] * 2, pack)
        denoiser.zero_grad()
        with gpu.counting() as counts:
            forward_and_backward(model, denoiser, batch)
        counted.append(counts)

    assert counted[0].moved_bytes <= counted[1].moved_bytes
    assert counted[0].peak_bytes <= counted[1].peak_bytes


@gpu.simulated_only
def test_varlen_attn_is_told_the_longest_span():
    query, key = (torch.randn(n, 2, 16, device=DEVICE, dtype=torch.bfloat16) for n in (15, 24))
    with mock.patch.object(segment_attention, "varlen_attn", wraps=segment_attention.varlen_attn) as call:
        attend(query, key, key, spans_of([3, 7, 5]), spans_of([8, 8, 8]), "varlen")
    assert call.call_args.args[5:] == (7, 8)


@gpu.simulated_only
def test_the_longest_span_needs_no_new_graph():
    torch.compiler.reset()
    backend, compilations = CompileCounterWithBackend("aot_eager"), []
    compiled = torch.compile(
        lambda x, spans: attend(x, x, x, spans, spans, "flash"), backend=backend, dynamic=True, fullgraph=True
    )
    with torch.fx.experimental._config.patch(use_duck_shape=False), gpu.counting() as counts:
        for lengths in ([6, 8], [18], [1, 1, 1]):
            x = torch.randn(sum(lengths), 2, 16, device=DEVICE, dtype=torch.bfloat16, requires_grad=True)
            compiled(x, spans_of(lengths)).sum().backward()
            compilations.append(backend.frame_count)

    assert compilations[-1] == compilations[0] > 0
    assert {call.kernel for call in counts.attention_calls} == {"varlen"}


@pytest.mark.parametrize("lengths", [[24, 1], [24, 1, 9]])
def test_the_compiled_operator_attends_to_short_spans_as_pytorch_does(lengths):
    if segment_attention.choose_kernel(16, torch.bfloat16, DEVICE) != "fused":
        pytest.skip("cuDNN is not PyTorch's choice on this card.")
    generator, bounds = torch.Generator().manual_seed(0), spans_of(lengths).on_cpu
    *exact, weights = torch.randn(4, sum(lengths), 2, 16, generator=generator).bfloat16().float()
    ours = [x.to(DEVICE, torch.bfloat16).requires_grad_() for x in exact]
    exact = [x.requires_grad_() for x in exact]
    mask = torch.block_diag(*(torch.ones(n, n, dtype=torch.bool) for n in lengths))

    expected = F.scaled_dot_product_attention(*(x.transpose(0, 1) for x in exact), mask).transpose(0, 1)
    output = torch.ops.reelfeed.segment_attention(*ours, bounds, bounds)[0].float().cpu()
    for result in (expected, output):
        (result * weights).sum().backward()

    torch.testing.assert_close(
        [output, *(x.grad.float().cpu() for x in ours)],
        [expected, *(x.grad for x in exact)],
        atol=0.03,
        rtol=0.02,
    )
