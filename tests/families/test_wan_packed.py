"""Packed Wan against the stock denoiser, which takes one sample at a time."""

import copy
import functools
import subprocess
import sys

import diffusers
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import reelfeed as rf
from reelfeed.families.wan import segment_attention
from reelfeed.families.wan.rotary import rotary_phases

GRIDS = [(3, 2, 3), (1, 4, 2), (2, 1, 5)]


def to_tokens(latents):
    patches = latents[0].unflatten(3, (-1, 2)).unflatten(2, (-1, 2))  # (C, T, h, 2, w, 2)
    return patches.permute(1, 2, 4, 0, 3, 5).flatten(3).flatten(0, 2)


class Samples:
    """Random samples of different shapes, each alone and all in one pack."""

    def __init__(self, model, grids=GRIDS, padding=0):
        self.model, spec = model, model.spec
        draw = functools.partial(torch.randn, generator=torch.Generator().manual_seed(len(grids)))
        self.sigma = torch.linspace(0.2, 0.9, len(grids))
        self.alone = []
        for t, h, w in grids:
            fields = spec.latent_fields(4 * t - 3, h * spec.pixel_multiple, w * spec.pixel_multiple)
            fields |= {"noisy": fields["latents"], "text_embeds": (512, spec.text_shapes["text_embeds"][1])}
            self.alone.append(
                {name: draw(1, *shape) for name, shape in fields.items()} | {"seed": torch.tensor([1])}
            )

        self.lengths = [t * h * w for t, h, w in grids]
        positions = torch.cat([torch.cartesian_prod(*map(torch.arange, grid)) for grid in grids])
        self.pack = {
            "grids": torch.tensor(grids),
            "cu_seqlens": torch.tensor([0, *self.lengths]).cumsum(0, dtype=torch.int32),
            "positions": F.pad(positions, (0, 0, 0, padding)),
        }
        for name, first in self.alone[0].items():
            rows = [sample[name] for sample in self.alone]
            joined = (
                F.pad(torch.cat([*map(to_tokens, rows)]), (0, 0, 0, padding))
                if first.ndim == 5
                else torch.cat(rows)
            )
            self.pack["tokens" if name == "latents" else name] = joined

    def predict_alone(self, denoiser):
        pairs = zip(self.alone, self.sigma[:, None], strict=True)
        return torch.cat(
            [to_tokens(self.model.predict(denoiser, one["noisy"], sigma, one)) for one, sigma in pairs]
        )

    def predict_packed(self, denoiser, sigma=None, **options):
        sigma = self.sigma if sigma is None else sigma
        return self.model.predict_packed(denoiser, self.pack["noisy"], sigma, self.pack, **options)

    def loss(self, prediction):
        errors = (prediction[: sum(self.lengths)] - self.pack["tokens"][: sum(self.lengths)]).square()
        return torch.stack([part.mean() for part in errors.split(self.lengths)]).mean()


def stock_and_packable(family="wan2.1-t2v"):
    model = rf.families.load(f"tiny:{family}")
    stock = model.load_denoiser()
    packable = copy.deepcopy(stock)
    model.enable_packing(packable)
    return model, stock, packable


def assert_same_gradients(denoiser, stock):
    for (name, weight), expected in zip(denoiser.named_parameters(), stock.parameters(), strict=True):
        grad = weight.grad.full_tensor() if hasattr(weight.grad, "full_tensor") else weight.grad
        torch.testing.assert_close(
            grad, expected.grad, atol=2e-6, rtol=1e-4, msg=lambda text, n=name: f"{n}: {text}"
        )


@pytest.mark.parametrize("padding", [0, 5])
@pytest.mark.parametrize("family", ["wan2.1-t2v", "wan2.1-i2v", "wan2.2-i2v", "wan2.2-ti2v"])
def test_output_and_gradients_equal_unpacked(family, padding):
    model, stock, packable = stock_and_packable(family)
    samples = Samples(model, padding=padding)
    expected, packed = samples.predict_alone(stock), samples.predict_packed(packable)
    samples.loss(expected).backward()
    samples.loss(packed).backward()

    torch.testing.assert_close(packed, F.pad(expected, (0, 0, 0, padding)))
    assert_same_gradients(packable, stock)


def test_only_the_given_first_frames_of_clips_leave_the_loss():
    samples = Samples(rf.families.load("tiny:wan2.2-ti2v"))
    mask = samples.model.loss_mask(samples.pack | {"seed": torch.tensor([7, 7, 4])})
    assert mask[:, 0].tolist() == [False] * 6 + [True] * (12 + 8 + 10)

    clip, image, _ = samples.alone
    assert samples.model.loss_mask(clip).flatten().tolist() == [False, True, True]
    assert samples.model.loss_mask(clip | {"first_frame_given": torch.tensor([False])}).all()
    assert samples.model.loss_mask(image).all()


def test_a_packable_denoiser_is_still_a_stock_one(tmp_path):
    model, stock, packable = stock_and_packable()
    samples = Samples(model)
    packable.save_pretrained(tmp_path)
    reloaded = diffusers.AutoModel.from_pretrained(str(tmp_path))

    assert type(reloaded) is type(stock)
    assert len(model.blocks(packable)) == len(stock.blocks)
    for denoiser in (packable, reloaded):
        assert torch.equal(samples.predict_alone(denoiser), samples.predict_alone(stock))


def test_segments_of_one_sample_see_each_other_at_their_own_noise_levels():
    model, stock, packable = stock_and_packable()
    samples = Samples(model, [(3, 2, 3)])
    segment_ids, sigma = (samples.pack["positions"][:, 0] > 0).long(), torch.tensor([0.0, 0.7])
    (one,) = samples.alone
    expected = stock(one["noisy"], 1000 * sigma[segment_ids][None], one["text_embeds"]).sample

    torch.testing.assert_close(
        samples.predict_packed(packable, sigma, segment_ids=segment_ids), to_tokens(expected)
    )


def test_segments_may_alternate_from_token_to_token():
    model, stock, packable = stock_and_packable()
    samples = Samples(model, [(3, 5, 6)])
    segment_ids, sigma = torch.arange(90) % 3, torch.tensor([0.0, 0.7, 0.4])
    (one,) = samples.alone
    expected = to_tokens(stock(one["noisy"], 1000 * sigma[segment_ids][None], one["text_embeds"]).sample)
    packed = samples.predict_packed(packable, sigma, segment_ids=segment_ids)
    samples.loss(expected).backward()
    samples.loss(packed).backward()

    torch.testing.assert_close(packed, expected)
    assert_same_gradients(packable, stock)


@pytest.mark.parametrize("is_added_first", [True, False])
def test_a_lora_on_the_patch_embedding_takes_effect(is_added_first):
    model, stock, packable = stock_and_packable()
    samples = Samples(model)
    plain = samples.predict_alone(stock)
    packable = copy.deepcopy(stock) if is_added_first else packable
    for denoiser in (stock, packable):
        model.add_lora(denoiser, rank=2, targets=["patch_embedding"])
        torch.nn.init.constant_(denoiser.patch_embedding.lora_B["default"].weight[::2], 0.5)
    model.enable_packing(packable)
    expected, packed = samples.predict_alone(stock), samples.predict_packed(packable)
    samples.loss(expected).backward()
    samples.loss(packed).backward()

    assert (expected - plain).abs().max() > 1e-2
    torch.testing.assert_close(packed, expected)
    assert_same_gradients(packable, stock)


def test_source_ids_and_given_phases_turn_the_keys(monkeypatch):
    model, stock, packable = stock_and_packable()
    samples = Samples(model, [(3, 2, 3)])
    source_ids, head_dim = 1.8 * samples.pack["positions"][:, 0].remainder(2), stock.config.attention_head_dim
    plain = samples.predict_packed(packable)

    cos, sin = (table[0, :, 0, ::2].double() for table in stock.rope(samples.alone[0]["noisy"]))
    phases = torch.atan2(sin, cos) + source_ids[:, None] * 1e4 ** (
        -2 * torch.arange(head_dim // 2) / head_dim
    )
    tables = [
        turn(phases).float().repeat_interleave(2, dim=1)[None, :, None] for turn in (torch.cos, torch.sin)
    ]
    monkeypatch.setattr(stock.rope, "forward", lambda _: tables)
    expected = samples.predict_alone(stock)

    assert (expected - plain).abs().max() > 1e-2
    torch.testing.assert_close(samples.predict_packed(packable, source_ids=source_ids), expected)
    torch.testing.assert_close(samples.predict_packed(packable, rotary_phases=phases), expected)
    assert rotary_phases(samples.pack["positions"], source_ids).shape == (18, 64)


def test_recomputation_sees_its_own_pack_after_another_has_run():
    model, stock, packable = stock_and_packable()
    packable.enable_gradient_checkpointing()
    packs = [Samples(model), Samples(model, [(1, 2, 2), (4, 4, 2)])]
    sum(samples.loss(samples.predict_packed(packable)) for samples in packs).backward()
    sum(samples.loss(samples.predict_alone(stock)) for samples in packs).backward()

    assert_same_gradients(packable, stock)


def test_one_compiled_graph_serves_every_pack():
    model, stock, packable = stock_and_packable("wan2.1-i2v")
    torch.compiler.reset()
    backend, compilations = CompileCounterWithBackend("aot_eager"), []
    for block in model.blocks(packable):
        recomputed = functools.partial(checkpoint, block.forward, use_reentrant=False)
        block.forward = torch.compile(
            lambda *args, run=recomputed: run(*args), backend=backend, dynamic=True, fullgraph=True
        )
    with torch.fx.experimental._config.patch(use_duck_shape=False):
        for grids in (GRIDS, [(2, 3, 3)], [(1, 2, 2)] * 4 + [(1, 1, 1)]):
            samples = Samples(model, grids)
            samples.loss(samples.predict_packed(packable)).backward()
            samples.loss(samples.predict_alone(stock)).backward()
            compilations.append(backend.frame_count)

    assert compilations[-1] == compilations[0] > 0
    assert_same_gradients(packable, stock)


def test_a_lora_trains_under_autocast():
    model, _, packable = stock_and_packable()
    samples = Samples(model)
    expected = samples.predict_packed(packable)
    model.add_lora(packable, rank=2)
    with torch.autocast("cpu", torch.bfloat16):
        packed = samples.predict_packed(packable)
    samples.loss(packed).backward()

    assert (packed - expected).norm() < 0.03 * expected.norm()
    assert all(
        weight.grad.abs().sum() > 0 for name, weight in packable.named_parameters() if "lora_B" in name
    )


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_wrappers_hook_the_packed_pass(wrapper):
    model, stock, packable = stock_and_packable()
    samples = Samples(model)
    samples.loss(samples.predict_alone(stock)).backward()
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        if wrapper == "fsdp":
            mesh = init_device_mesh("cpu", (1,))
            for module in (*model.blocks(packable), packable):
                fully_shard(module, mesh=mesh)
        wrapped = DistributedDataParallel(packable) if wrapper == "ddp" else packable
        samples.loss(samples.predict_packed(wrapped)).backward()
        del wrapped  # If DDP outlives a gloo group, freeing it can deadlock.
        assert_same_gradients(packable, stock)
    finally:
        dist.destroy_process_group()


def test_packing_is_refused_where_it_could_not_take_effect():
    model, stock, _ = stock_and_packable()
    stock.blocks[0].forward = functools.partial(checkpoint, stock.blocks[0].forward)
    with pytest.raises(rf.ReelfeedError, match="before you wrap"):
        model.enable_packing(stock)
    with pytest.raises(rf.ReelfeedError, match="sdxl cannot train on packed"):
        rf.families.load("sdxl").enable_packing(stock)


def test_the_gpu_kernels_are_called_as_their_schemas_ask():
    """Shapes only: the meta device runs no arithmetic."""
    query, key = (torch.empty(n, 4, 128, dtype=torch.bfloat16, device="meta") for n in (10, 512))
    q, k = query[None].transpose(1, 2), key[None].transpose(1, 2)
    output, log_sum = segment_attention.fused_forward(q, k, k)
    grads = segment_attention.fused_backward(output, q, k, k, output, log_sum)
    assert [grad.shape for grad in grads] == [q.shape, k.shape, k.shape]

    spans = [segment_attention.Spans.of(torch.tensor([0, 4, n]), query.device) for n in (10, 512)]
    assert segment_attention.attend(query, key, key, *spans, "varlen").shape == query.shape


def test_varlen_attn_has_a_cost_on_a_torch_that_gives_it_none():
    script = """
import torch
from torch.nn.attention.varlen import varlen_attn
from torch.utils.flop_counter import FlopCounterMode, flop_registry

flop_registry.pop(torch.ops.torch_attn._varlen_attn, None)
import reelfeed.families.wan.segment_attention

x, bounds = torch.empty(20, 4, 8, device="meta"), torch.empty(3, dtype=torch.int32, device="meta")
with FlopCounterMode(display=False) as packed:
    varlen_attn(x, x, x, bounds, bounds, 10, 10)
with FlopCounterMode(display=False) as stacked:
    torch.nn.functional.scaled_dot_product_attention(*[x.view(2, 10, 4, 8).transpose(1, 2)] * 3)
assert packed.get_total_flops() == stacked.get_total_flops() > 0
"""
    subprocess.run([sys.executable, "-c", script], check=True)
