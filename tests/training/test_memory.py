"""The options that trade time for memory leave the arithmetic alone, and do save what they claim."""

import pytest
import torch
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode

import reelfeed as rf
from reelfeed.denoisers.loading import load_frozen
from reelfeed.training.experts import load_experts
from reelfeed.training.meters import StepMeter
from reelfeed.training.options import Options
from reelfeed.training.parallel.dims import ParallelDims
from reelfeed.training.steps import TrainStep
from support.training import LORA_FILE, MODEL, losses, run, trained_weights

STEPS = {"steps": 3, "learning_rate": 1e-2}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    output = tmp_path_factory.mktemp("plain")
    run(output, **STEPS)
    return output


def prepared(**given):
    model, options, layout = rf.families.load(MODEL), Options.of(given), ParallelDims(torch.device("cpu"))
    experts = load_experts(model, options, layout)
    return experts[0], TrainStep(model, experts, options, layout)


def run_batch(stepper, shape=(5, 32, 32), batch_size=1):
    loader = rf.Loader(rf.synthetic.latents([shape] * batch_size, MODEL), batch_size=batch_size)
    return stepper.accumulate(iter(list(loader)), StepMeter(ParallelDims(torch.device("cpu"))))[
        0
    ].weighted.item()


class OperatorNames(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.names.append(operator.name())
        return operator(*args, **kwargs or {})


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({"recompute": 0.5, "keep_attention": True}, 1e-6),
        ({"attention": "math"}, 1e-4),
        ({"precision": "bf16"}, 2e-2),
        ({"precision": "fp16"}, 2e-3),
        ({"fp8_base": True, "precision": "bf16"}, 5e-2),
    ],
)
def test_losses_and_gradients_stay_the_same(plain, tmp_path, options, tolerance):
    run(tmp_path, **STEPS, **options)
    for key in ("loss", "grad_norm"):
        assert losses(tmp_path, key) == pytest.approx(losses(plain, key), rel=tolerance)


@pytest.mark.parametrize(
    ("options", "attention_calls"),
    [
        ({}, 4),  # Two blocks, each with two attentions.
        ({"recompute": 0.5}, 6),
        ({"recompute": 1}, 8),
        ({"recompute": 1, "keep_attention": True}, 4),
        ({"attention": "math"}, 0),
    ],
)
def test_what_is_recomputed(options, attention_calls):
    _, stepper = prepared(**options)
    with OperatorNames() as seen:
        run_batch(stepper)
    assert seen.names.count("aten::_scaled_dot_product_flash_attention_for_cpu") == attention_calls


def test_fp8_rounds_as_torchao_does_and_leaves_the_lora_alone():
    from torchao.quantization import Float8WeightOnlyConfig, quantize_

    expert, _ = prepared(fp8_base=True, precision="bf16")
    ours = expert.denoiser.blocks[0].ffn.net[2].base_layer
    theirs = rf.families.load(MODEL).load_denoiser(dtype=torch.bfloat16).blocks[0].ffn.net[2]
    quantize_(theirs.requires_grad_(False), Float8WeightOnlyConfig(set_inductor_config=False))
    assert torch.equal(ours.weight.float(), theirs.weight.qdata.float())
    x = torch.linspace(-1, 1, 3 * ours.in_features).view(3, -1).bfloat16().requires_grad_()
    outputs = ours(x), torch.nn.functional.linear(x, theirs.weight.dequantize(), theirs.bias)
    torch.testing.assert_close(*((y, *torch.autograd.grad(y.square().sum(), x)) for y in outputs))
    assert {weight.dtype for weight in expert.parameters.values()} == {torch.float32}


def test_sampling_shrinks_the_base_and_not_the_lora(plain):
    settings = Options.of({"fp8_base": True}).denoiser
    denoiser = load_frozen(
        rf.families.load(MODEL), "transformer", settings, torch.device("cpu"), trained=plain / LORA_FILE
    )
    stored = trained_weights(plain)["transformer.blocks.0.attn1.to_q.lora_A.weight"]
    assert torch.equal(denoiser.get_parameter("blocks.0.attn1.to_q.lora_A.default.weight"), stored)


def test_a_backend_of_diffusers_gets_queries_in_the_type_of_the_values():
    expert, _ = prepared(attention="diffusers:_native_math", method="full")
    norm = expert.denoiser.blocks[0].attn1.norm_q
    norm.forward = lambda inputs: inputs.float()  # As under autocast on CUDA.
    assert norm(torch.ones(2, dtype=torch.bfloat16)).dtype == torch.bfloat16


def test_the_8_bit_optimizer_is_small_close_and_resumes_exactly(tmp_path):
    options = {"method": "full", "learning_rate": 1e-3}
    run(tmp_path / "adamw", steps=3, **options)
    with torch.compiler.set_stance("force_eager"):  # torchao would compile its step for every shape.
        run(tmp_path / "whole", steps=3, optimizer="adamw-8bit", **options)
        run(tmp_path / "parts", steps=2, optimizer="adamw-8bit", **options)
        run(tmp_path / "parts", steps=3)
    torch.testing.assert_close(
        trained_weights(tmp_path / "parts"), trained_weights(tmp_path / "whole"), rtol=0, atol=0
    )
    assert losses(tmp_path / "whole") == pytest.approx(losses(tmp_path / "adamw"), rel=1e-2)
    stored = load_file(
        tmp_path / "whole/checkpoints/step-000000003/tensors/transformer/rank-00000.safetensors"
    )
    assert stored["blocks.0.attn1.to_q.weight/exp_avg.codes"].dtype == torch.uint8


def test_blocks_compile_once_for_all_shapes(monkeypatch):
    graphs, compile_with = [], torch.compile

    def count(graph, inputs):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(
        torch, "compile", lambda function, **options: compile_with(function, backend=count, **options)
    )
    (_, compiled), (_, eager) = (
        prepared(compile=flag, recompute=1, lora_targets=["attn1.to_q"]) for flag in (True, False)
    )
    # In the first, the batch size equals the number of tokens by chance.
    for shape, batch_size in [((1, 32, 32), 4), ((5, 32, 48), 2), ((9, 48, 48), 3)]:
        assert run_batch(compiled, shape, batch_size) == pytest.approx(run_batch(eager, shape, batch_size))
    assert len(graphs) == 1


def test_running_out_of_memory_is_explained(tmp_path, monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total of")

    monkeypatch.setattr(TrainStep, "update", fail)
    with pytest.raises(rf.ReelfeedError, match=r"out of memory.*2\.00 GiB\).*`offload_blocks`"):
        run(tmp_path, steps=1)


@pytest.mark.parametrize("family", [name for name in rf.families.names() if name != "wan2.1-t2v"])
def test_every_family_trains_in_bf16(tmp_path, family):
    model = f"tiny:{family}"
    options = {"data": "synthetic:1x64x64", "batch_size": 2, "precision": "bf16", "learning_rate": 1e-2}
    run(tmp_path / "full", model=model, method="full", steps=1, save=False, **options)
    run(tmp_path / "lora", model=model, steps=1, **options)
    run(tmp_path / "lora", model=model, steps=2, data=options["data"])
    # A new LoRA changes nothing yet.
    assert losses(tmp_path / "lora")[0] == pytest.approx(losses(tmp_path / "full")[0], rel=3e-2)
    assert min(losses(tmp_path / "lora", "grad_norm")) > 0
