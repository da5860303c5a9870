"""How weights reach the device, and what they cost there and on the host."""

import logging
import shutil

import diffusers
import pytest
import torch

import reelfeed as rf
from reelfeed.cli import main
from reelfeed.denoisers import offloading
from reelfeed.denoisers.loading import load_frozen, prepare_layers
from reelfeed.denoisers.precision import autocast
from reelfeed.denoisers.settings import DenoiserSettings
from reelfeed.devices import HostMemory
from reelfeed.families.runtime.streaming import DenoiserStream
from reelfeed.generation.generator import PromptSampler
from support import gpu
from support.real_widths import shallow
from support.training import MODEL, losses, run, write_footage

CUDA = torch.device("cuda", 0)
SAMPLE = {"prompt": "a kite", "sample_steps": 3}
WAN_BLOCK_BYTES = 2 * (8 * 1536**2 + 2 * 1536 * 8960)  # the matrices of a block of Wan 1.3B, in bf16


def real_wan(num_blocks, **settings):
    with shallow("wan2.1-t2v", num_blocks):
        model = rf.families.load("random:wan2.1-t2v")
        return load_frozen(model, "transformer", DenoiserSettings(**settings), CUDA)


def block_inputs(tokens=14040):
    x = torch.zeros(1, tokens, 1536, dtype=torch.bfloat16, device=CUDA, requires_grad=True)
    turns = torch.zeros(1, tokens, 1, 128, device=CUDA)
    return x, x.new_zeros(1, 512, 1536), x.new_zeros(1, 6, 1536), (turns, turns)


@gpu.simulated_only
def test_a_wan_block_moves_no_more_than_stock_diffusers():
    with gpu.shapes_only():
        with shallow("wan2.1-t2v", 1):
            stock = rf.families.load("random:wan2.1-t2v").load_denoiser(device=CUDA, dtype=torch.bfloat16)
        assert type(stock.blocks[0].attn1.norm_q) is torch.nn.RMSNorm
        with gpu.counting() as theirs:
            stock.blocks[0](*block_inputs()).sum().backward()
        stock.zero_grad()
        prepare_layers(stock)
        with gpu.counting() as ours:
            with autocast(CUDA, torch.bfloat16):
                output = stock.blocks[0](*block_inputs())
            output.sum().backward()
    assert 0.99 * theirs.moved_bytes < ours.moved_bytes <= theirs.moved_bytes


def test_wan_computes_under_autocast_what_diffusers_does_without():
    model = rf.families.load(MODEL)
    folder = model.checkpoint.folder() / "transformer"
    stock = diffusers.WanTransformer3DModel.from_pretrained(folder, dtype=torch.bfloat16).to(CUDA)
    ours = load_frozen(model, "transformer", DenoiserSettings(precision="bf16"), CUDA)
    noisy, text = (torch.randn(shape, device=CUDA).bfloat16() for shape in ((1, 16, 1, 4, 4), (1, 512, 32)))
    inputs = (noisy, torch.tensor([0.777], device=CUDA), {"text_embeds": text})
    with torch.no_grad():
        with autocast(CUDA, torch.bfloat16):
            found = model.predict(ours, *inputs)
        assert torch.equal(found, model.predict(stock, *inputs))


@gpu.simulated_only
def test_fp8_widens_one_matrix_at_a_time_and_never_to_fp32():
    with gpu.shapes_only():
        layer = real_wan(1, fp8_base=True).blocks[0].ffn.net[2]
        x = torch.zeros(1, layer.in_features, dtype=torch.bfloat16, device=CUDA, requires_grad=True)
        with gpu.counting() as counted:
            sum(layer(x) for _ in range(3)).sum().backward()
    # For each of six products: fp8 to bf16, the scale, and the product's own read.
    assert counted.moved_bytes < 6 * 11.1 * layer.weight.numel()
    assert counted.peak_bytes < 2.1 * layer.weight.numel()


@gpu.simulated_only
def test_offloaded_blocks_stream_through_the_device_and_pin_their_own_size():
    with gpu.shapes_only(), gpu.counting() as counted:
        denoiser = real_wan(8, offload_blocks=1)
    resident_bytes = sum(weight.nbytes for weight in denoiser.parameters())
    assert counted.peak_bytes < resident_bytes + 2.2 * WAN_BLOCK_BYTES
    assert counted.pinned_bytes == pytest.approx(8 * WAN_BLOCK_BYTES, rel=0.1)


def test_the_host_never_holds_the_denoiser():
    model = rf.families.load(MODEL)
    stream = DenoiserStream.open(model, "transformer", torch.bfloat16, None)

    def host_bytes():
        return sum(each.untyped_storage().nbytes() for each in stream.denoiser.parameters() if each.is_cpu)

    seen = [
        (host_bytes() < 1000, [next(block.parameters()).is_cuda for block in stream.denoiser.blocks])
        for _ in stream.load(CUDA)
    ]
    assert seen == [(True, [True, False]), (True, [True, True])]


@gpu.simulated_only
def test_each_offloaded_block_arrives_on_a_side_stream_while_the_one_before_computes(monkeypatch):
    fetch, log = offloading._Slab.fetch, []

    def noted(slab, main, side):
        assert side != torch.accelerator.current_stream()
        log.append("copy")
        return fetch(slab, main, side)

    monkeypatch.setattr(offloading._Slab, "fetch", noted)
    with gpu.shapes_only():
        blocks, (x, *shared) = real_wan(4, offload_blocks=1).blocks, block_inputs(64)
        for number, block in enumerate(blocks):
            block.ffn.register_forward_hook(lambda *_, number=number: log.append(number))
            block.ffn.register_full_backward_hook(lambda *_, number=number: log.append(number))
        with gpu.counting() as counted:
            for block in blocks:
                x = block(x, *shared)
            x.sum().backward()
    assert log == ["copy", "copy", 0, "copy", 1, "copy", 2, 3, 3, "copy", 2, "copy", 1, 0]
    assert counted.uploaded_bytes == pytest.approx(6 * WAN_BLOCK_BYTES, rel=0.01)
    assert counted.syncs == []


@pytest.mark.parametrize("family", ["wan2.1-t2v", "flux-dev", "z-image", "mochi-1", "sdxl"])
def test_offloading_changes_no_loss_over_many_blocks(family, tmp_path):
    options = {"data": "synthetic:1x64x64", "steps": 2, "batches_per_step": 2, "learning_rate": 1e-2}
    options |= {"lora_targets": "to_q", "save": False}
    model = rf.families.load(f"tiny:{family}")
    folder, expert = rf.synthetic.save_tiny_model(family, tmp_path / "model"), model.denoiser_components[0]
    deeper = model.load_denoiser()
    if family != "sdxl":  # It has eleven already, and does not run them in the order in which it lists them.
        depth = {"n_layers": 3} if family == "z-image" else {"num_layers": 5}  # It has two refiners too.
        deeper = type(deeper).from_config({**deeper.config, **depth})
    shutil.rmtree(folder / expert)
    deeper.save_pretrained(folder / expert)
    for share in (0, 0.8):
        run(tmp_path / str(share), model=folder, offload_blocks=share, eval_samples=1, **options)
    for key in ("loss", "grad_norm"):
        assert losses(tmp_path / "0.8", key) == pytest.approx(losses(tmp_path / "0", key), rel=1e-3)


def test_a_host_without_room_for_offloaded_blocks_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(offloading, "host_memory", lambda: HostMemory(16_000_000_000, 1000))
    with pytest.raises(rf.ReelfeedError, match=r"16 GB are out of memory.*`fp8_base=True`"):
        run(tmp_path, steps=1, offload_blocks=1)


@gpu.simulated_only
def test_encoding_leaves_no_pinned_memory(tmp_path):
    plan = rf.plan(rf.scan(write_footage(tmp_path / "footage", [0])), MODEL, resolution=48, frames=(1, 5))
    with gpu.counting() as counted:
        rf.encode(plan, tmp_path / "cache")
    assert counted.pinned_bytes == 0 < counted.peak_pinned_bytes


@gpu.simulated_only
@pytest.mark.parametrize("family", ["wan2.1-t2v", "qwen-image", "flux-dev", "krea-2"])
@pytest.mark.parametrize("share", [0, 0.9])
def test_a_text_encoder_that_is_too_large_stays_on_the_host(family, share, monkeypatch):
    model = rf.families.load(f"tiny:{family}")
    expected = model.text_encoder(CUDA)(["a kite"])
    folder = model.checkpoint.folder()
    size_bytes = sum(file.stat().st_size for file in folder.glob("text_encoder*/*.safetensors")) // 2
    with gpu.counting() as whole:
        model.text_encoder(CUDA)
    capacity_bytes = (share * size_bytes + torch.cuda.memory_allocated()) / 0.8
    monkeypatch.setattr("reelfeed.families.runtime.components.capacity_bytes", lambda device: capacity_bytes)
    with gpu.counting() as counted:
        encoder = model.text_encoder(CUDA)
    assert counted.peak_bytes < whole.peak_bytes * (share or 0.2)
    torch.testing.assert_close(encoder(["a kite"]), expected)


@gpu.simulated_only
def test_a_trained_folder_is_sampled_with_the_familys_own_attention(tmp_path, monkeypatch):
    model = "tiny:hunyuan-video-1.5"
    run(tmp_path, "synthetic:1x32x32", model, method="full", steps=1, learning_rate=0)
    command = [
        "sample",
        f"--model={model}",
        f"--weights={tmp_path}",
        f"--output={tmp_path}/a.png",
        "--prompt=a",
    ]
    monkeypatch.setattr(PromptSampler, "write", lambda *_: None)
    with gpu.shapes_only(), gpu.counting() as counted:
        assert main([*command, "--sample-steps=1", "--sample-height=2048", "--sample-width=2048"]) == 0
    # The stock processor builds a mask of tokens x tokens.
    assert counted.peak_bytes < (128 * 128) ** 2


def test_sampling_keeps_one_expert_on_the_device(tmp_path, monkeypatch):
    held, load = [], DenoiserStream.load

    def noted(stream, device):
        held.append(torch.cuda.memory_allocated())
        return load(stream, device)

    monkeypatch.setattr(DenoiserStream, "load", noted)
    size = ["--sample-frames=1", "--sample-height=32", "--sample-width=32", "--sample-steps=4"]
    assert main(["sample", "--model=tiny:wan2.2-t2v", "--prompt=a", f"--output={tmp_path}", *size]) == 0
    expert = rf.families.load("tiny:wan2.2-t2v").load_denoiser(device="meta", dtype=torch.bfloat16)
    assert len(held) == 2 and held[1] - held[0] < sum(weight.nbytes for weight in expert.parameters()) / 4


def test_an_untrained_expert_waits_on_the_host_while_it_samples(tmp_path, monkeypatch):
    generate, on_device = PromptSampler.generate, {}

    def noted(sampler, denoisers, dtype):
        for name, denoiser in denoisers.items():
            on_device[name] = denoiser.blocks[0].ffn.net[2].weight.untyped_storage().nbytes() > 0
        return generate(sampler, denoisers, dtype)

    monkeypatch.setattr(PromptSampler, "generate", noted)
    run(tmp_path, model="tiny:wan2.2-t2v", experts="low", steps=1, **SAMPLE)
    assert on_device == {"transformer": False, "transformer_2": True}
    assert len(list(tmp_path.glob("samples/*"))) == 2


@pytest.mark.parametrize("stage", ["generate", "write"])
def test_a_sample_that_fails_is_a_warning(stage, tmp_path, monkeypatch, caplog):
    def fail(*_):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    monkeypatch.setattr(PromptSampler, stage, fail)
    assert run(tmp_path, steps=2, sample_every=1, **SAMPLE).weights == tmp_path
    assert caplog.text.count("has no sample, and training goes on. OutOfMemoryError") == 3


@gpu.simulated_only
def test_a_card_without_bf16_trains_in_fp16_and_takes_over_a_run(tmp_path, caplog):
    caplog.set_level(logging.INFO, "reelfeed")
    run(tmp_path, steps=1)
    with gpu.card("t4"):
        with gpu.counting() as counted:
            run(tmp_path, steps=2)
        with pytest.raises(rf.ReelfeedError, match="needs `master_weights=True`"):
            run(tmp_path / "pure", method="full", master_weights=False)
    assert {call[0] for call in counted.attention_calls} == {"efficient"}
    assert "Device: cuda:0, Simulated T4" in caplog.text


@gpu.simulated_only
def test_what_cannot_compile_is_refused_before_encoding(tmp_path, monkeypatch):
    def without_triton(function, **_):
        def call(*_):
            raise RuntimeError("Cannot find a working triton installation.")

        return call

    footage = write_footage(tmp_path / "footage", [0])
    options = {"data": footage, "resolution": 48, "frames": (1, 5)}
    monkeypatch.setattr(torch, "__version__", torch.torch_version.TorchVersion("2.11.0"))
    with gpu.card("3090"), pytest.raises(rf.ReelfeedError, match=r"cannot compile fp8.*RTX 3090"):
        run(tmp_path / "run", compile=True, fp8_base=True, **options)
    monkeypatch.setattr(torch, "compile", without_triton)
    with pytest.raises(rf.ReelfeedError, match=r"`compile` needs.*pip install triton"):
        run(tmp_path / "run", compile=True, **options)
    assert not (tmp_path / "run" / "cache").exists()


@pytest.mark.parametrize("options", [{}, {"precision": "fp16", "offload_blocks": 1, "batches_per_step": 2}])
def test_a_whole_step_waits_for_the_device_at_most_twice(options, tmp_path, monkeypatch):
    from reelfeed.training.loop import Loop

    step, syncs = Loop._step, []

    def counted(*args):
        with gpu.counting() as counts:
            result = step(*args)
        syncs.append(len(counts.syncs))
        return result

    monkeypatch.setattr(Loop, "_step", counted)
    run(tmp_path, steps=2, **options)
    assert syncs == [1 + bool(options)] * 2
