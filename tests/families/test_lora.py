"""LoRA files of other tools, and files that do not fit. The contract test covers our own round trip."""

import pytest
import torch
from safetensors.torch import load_file, save_file

import reelfeed as rf
from support.families import randomise_lora


@pytest.fixture
def model():
    return rf.families.load("tiny:wan2.1-t2v")


def matrices(rank, width=96):
    down, up = torch.randn(2, rank, width, generator=torch.Generator().manual_seed(rank))
    return down.clone(), up.T.contiguous()


def test_comfyui_keys_are_those_of_wans_own_modules(tmp_path):
    model = rf.families.load("tiny:wan2.1-i2v")
    denoiser = model.load_denoiser()
    model.add_lora(denoiser, rank=2)
    model.save_lora(denoiser, tmp_path / "lora.safetensors", names="comfyui")

    layers = [f"{attention}.{name}" for attention in ("self_attn", "cross_attn") for name in "qkvo"]
    layers += ["cross_attn.k_img", "cross_attn.v_img", "ffn.0", "ffn.2"]
    assert set(load_file(tmp_path / "lora.safetensors")) == {
        f"diffusion_model.blocks.{block}.{layer}.{part}"
        for block in range(2)
        for layer in layers
        for part in ("lora_down.weight", "lora_up.weight", "alpha")
    }


@pytest.mark.parametrize(
    "names",
    [
        ("transformer.blocks.0.attn1.to_q", "transformer.blocks.1.attn2.to_out.0"),
        ("diffusion_model.blocks.0.self_attn.q", "diffusion_model.blocks.1.cross_attn.o"),
        ("lora_unet_blocks_0_self_attn_q", "lora_unet_blocks_1_cross_attn_o"),
    ],
)
def test_other_tools_files_keep_each_layers_rank_and_alpha(model, tmp_path, names):
    tensors, expected = {}, []
    for name, rank, alpha in zip(names, (2, 4), (8.0, 1.0), strict=True):
        down, up = matrices(rank)
        tensors |= {f"{name}.lora_down.weight": down, f"{name}.lora_up.weight": up}
        tensors[f"{name}.alpha"] = torch.tensor(alpha)
        expected.append(alpha / rank * up @ down)
    save_file(tensors, tmp_path / "theirs.safetensors")

    for source in ("theirs", "ours"):
        denoiser = model.load_denoiser()
        model.load_lora(denoiser, tmp_path / f"{source}.safetensors")
        layers = (denoiser.blocks[0].attn1.to_q, denoiser.blocks[1].attn2.to_out[0])
        torch.testing.assert_close([layer.get_delta_weight("default") for layer in layers], expected)
        assert sum(weight.requires_grad for weight in denoiser.parameters()) == 4
        model.save_lora(denoiser, tmp_path / "ours.safetensors")


def test_a_lora_stays_float32_on_a_bfloat16_base(model, tmp_path):
    first, second = (model.load_denoiser(dtype=torch.bfloat16) for _ in range(2))
    model.add_lora(first, rank=2, alpha=3)
    randomise_lora(first)
    trained = {name: weight for name, weight in first.named_parameters() if weight.requires_grad}
    model.save_lora(first, tmp_path / "lora.safetensors", weights=trained)
    model.load_lora(second, tmp_path / "lora.safetensors")
    loaded = {name: weight for name, weight in second.named_parameters() if weight.requires_grad}

    assert {weight.dtype for weight in loaded.values()} == {torch.float32}
    torch.testing.assert_close(loaded, trained, atol=0, rtol=0)


def test_a_new_lora_depends_on_its_seed_and_targets(model):
    def down_matrices(**options):
        denoiser = model.load_denoiser()
        model.add_lora(denoiser, rank=2, **options)
        return {name: weight for name, weight in denoiser.named_parameters() if "lora_A" in name}

    first, again, other = (down_matrices(seed=seed, targets=["proj_out"]) for seed in (0, 0, 1))
    (name,) = first
    assert torch.equal(first[name], again[name])
    assert not torch.equal(first[name], other[name])
    for targets, words in [(["to_z"], "match no layer"), (["attn1"], "cannot be added")]:
        with pytest.raises(rf.ReelfeedError, match=words):
            down_matrices(targets=targets)


@pytest.mark.parametrize(
    ("layer", "width", "extra"),
    [
        ("blocks.0.attn1.to_q", 64, {}),
        ("blocks.7.attn1.to_q", 96, {}),
        ("blocks.0.attn1.to_q", 96, {"transformer.blocks.0.norm2.diff": torch.ones(96)}),
    ],
)
def test_a_lora_that_does_not_fit_is_refused(model, tmp_path, layer, width, extra):
    tensors = dict(extra)
    for name in {layer, "blocks.1.attn1.to_q"}:
        down, up = matrices(2, width)
        tensors |= {f"transformer.{name}.lora_A.weight": down, f"transformer.{name}.lora_B.weight": up}
    save_file(tensors, tmp_path / "lora.safetensors")
    with pytest.raises(rf.ReelfeedError, match="does not fit"):
        model.load_lora(model.load_denoiser(), tmp_path / "lora.safetensors")
