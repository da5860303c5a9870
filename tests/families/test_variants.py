"""LoKr and DoRA: what is trained, what the files hold, and what is refused."""

import copy
import shutil

import diffusers
import pytest
import torch
from peft.tuners.lora.dora import DoraLinearLayer
from safetensors.torch import load_file, save_file

import reelfeed as rf
from reelfeed.denoisers.adapters import scale_lora
from reelfeed.denoisers.precision import store_in_fp8
from reelfeed.training.experts import choose_trained_weights
from reelfeed.training.options import Options
from support.training import LORA_FILE, losses, run, trained_weights


def adapted(family, method, **given):
    """A model, and its denoiser with an adapter that is far from where it starts."""
    model = rf.families.load(f"tiny:{family}")
    denoiser = model.load_denoiser()
    options = Options.of({"method": method, "lora_rank": 2, "lora_alpha": 3} | given)
    choose_trained_weights(model, "", denoiser, options, None)
    generator = torch.Generator().manual_seed(0)
    for weight in filter(lambda each: each.requires_grad, denoiser.parameters()):
        weight.data += torch.randn(weight.shape, generator=generator) / 10
    return model, denoiser


@torch.no_grad()
def matrix_of(layer):
    """The one that the layer computes with."""
    width = layer.weight.shape[1]
    return (layer(torch.eye(width)) - layer(torch.zeros(1, width))).T


def as_comfyui_patches(file, name, weight):
    part = {key.removeprefix(f"{name}."): each for key, each in file.items() if key.startswith(f"{name}.")}
    if "lokr_w2" in part:
        return weight + torch.kron(part["lokr_w1"], part["lokr_w2"])
    if "lokr_w1" in part:
        second = part["lokr_w2_a"] @ part["lokr_w2_b"] * part["alpha"] / len(part["lokr_w2_b"])
        return weight + torch.kron(part["lokr_w1"], second)
    change = part["lora_up.weight"] @ part["lora_down.weight"] * part["alpha"] / len(part["lora_down.weight"])
    assert part["dora_scale"].shape == (len(weight), 1)
    return (weight + change) * part["dora_scale"] / weight.norm(dim=1, keepdim=True)


QKV = [f"transformer_blocks.0.attn1.to_{each}" for each in "qkv"]
GATED = ["transformer_blocks.0.ff.net.0.proj"]


@pytest.mark.parametrize(
    ("family", "method", "given", "theirs", "ours"),
    [
        (
            "wan2.1-t2v",
            "lokr",
            {"lora_rank": 64, "lora_targets": "ffn.net.0.proj"},
            "blocks.1.ffn.0",
            ["blocks.1.ffn.net.0.proj"],
        ),
        ("wan2.1-t2v", "dora", {}, "blocks.1.ffn.0", ["blocks.1.ffn.net.0.proj"]),
        ("mochi-1", "lokr", {"lokr_factor": 2}, "blocks.0.mlp_x.w1", GATED),
        ("mochi-1", "dora", {}, "blocks.0.attn.qkv_x", QKV),
    ],
)
def test_both_files_hold_the_change_that_was_trained(tmp_path, family, method, given, theirs, ours):
    model, denoiser = adapted(family, method, **given)
    layers = [denoiser.get_submodule(name) for name in ours]
    frozen, trained = (
        torch.cat([matrix_of(get(each)) for each in layers]) for get in (lambda x: x.base_layer, lambda x: x)
    )
    assert (trained - frozen).abs().max() > 1e-3
    for names in ("diffusers", "comfyui"):
        model.save_lora(denoiser, tmp_path / names, names=names)
        model.load_lora(again := model.load_denoiser(), tmp_path / names)
        torch.testing.assert_close(
            torch.cat([matrix_of(again.get_submodule(name)) for name in ours]), trained
        )
    if ours is GATED:
        assert layers[0].lokr_w1["default"].shape == (given["lokr_factor"],) * 2
        frozen, trained = (torch.cat(each.chunk(2)[::-1]) for each in (frozen, trained))
    patched = as_comfyui_patches(load_file(tmp_path / "comfyui"), f"diffusion_model.{theirs}", frozen)
    torch.testing.assert_close(patched, trained)


def test_a_dora_computes_as_pefts_own_and_reads_fp8():
    ours = adapted("wan2.1-t2v", "dora", lora_targets="attn1.to_q")[1].blocks[0].attn1.to_q
    theirs, narrow = copy.deepcopy(ours), copy.deepcopy(ours)
    theirs.lora_magnitude_vector["default"].__class__ = DoraLinearLayer
    x = torch.randn(3, ours.in_features)
    results = [
        (
            y := each(x),
            torch.autograd.grad(y.square().sum(), [w for w in each.parameters() if w.requires_grad]),
        )
        for each in (ours, theirs)
    ]
    torch.testing.assert_close(*results)
    store_in_fp8(narrow.base_layer)
    torch.testing.assert_close(
        matrix_of(narrow).norm(dim=1), ours.lora_magnitude_vector["default"].weight.abs()
    )


@pytest.mark.parametrize(
    ("family", "method", "targets", "words"),
    [
        ("mochi-1", "lokr", "to_q,to_k,to_v", "stacks several layers.*attn1.to_q"),
        ("mochi-1", "dora", "to_q", "attn1.to_q is only a part of.*qkv_x"),
        ("wan2.1-t2v", "dora", "to_q,patch_embedding", "none ends in patch_embedding"),
    ],
)
def test_what_comfyui_could_not_load_is_refused(family, method, targets, words):
    with pytest.raises(rf.ReelfeedError, match=words):
        adapted(family, method, lora_targets=targets)


def test_files_of_another_kind_are_refused(tmp_path):
    model, denoiser = adapted("wan2.1-t2v", "dora", lora_targets="attn1.to_q")
    model.save_lora(denoiser, path := tmp_path / "dora", names="comfyui")
    with pytest.raises(rf.ReelfeedError, match="trained with `method='dora'`"):
        adapted("wan2.1-t2v", "lora", init_lora=path)
    by_column = {
        key: each.T.contiguous() if "dora_scale" in key else each for key, each in load_file(path).items()
    }
    too_small = {f"transformer.blocks.0.attn1.to_q.lokr_w{each}": torch.ones(2, 2) for each in "12"}
    for tensors, words in ((by_column, "scales columns"), (too_small, r"has the shape \(4, 4\)")):
        save_file(tensors, tmp_path / "other")
        with pytest.raises(rf.ReelfeedError, match=words):
            model.load_lora(model.load_denoiser(), tmp_path / "other")


@pytest.mark.parametrize("method", ["lokr", "dora"])
def test_a_strength_multiplies_the_change(method):
    denoiser = adapted("wan2.1-t2v", method, lora_targets="blocks.0.attn1.to_q")[1]
    layer = denoiser.blocks[0].attn1.to_q
    frozen, whole = matrix_of(layer.base_layer), matrix_of(layer)
    scale_lora(denoiser, 0.25)
    assert (whole - frozen).abs().max() > 1e-3
    torch.testing.assert_close(matrix_of(layer), frozen + 0.25 * (whole - frozen))


def test_a_pipeline_of_diffusers_loads_a_dora(tmp_path):
    model, denoiser = adapted("wan2.1-t2v", "dora", lora_targets="blocks.0.attn1.to_q")
    model.save_lora(denoiser, tmp_path / LORA_FILE)
    pipeline = diffusers.WanPipeline(None, None, None, None, transformer=model.load_denoiser())
    pipeline.load_lora_weights(tmp_path, weight_name=LORA_FILE)
    layers = (each.blocks[0].attn1.to_q for each in (pipeline.transformer, denoiser))
    torch.testing.assert_close(*map(matrix_of, layers))


def test_a_run_starts_from_the_model_itself_and_resumes_exactly(tmp_path):
    given = {"data": "synthetic:1x32x32", "learning_rate": 0.01, "lora_targets": "blocks.1.ffn.net.2"}
    run(tmp_path / "lora", steps=1, save=False, **given)
    for method in ("lokr", "dora"):
        whole, parts = tmp_path / method, tmp_path / f"{method} in parts"
        run(whole, steps=2, method=method, checkpoint_every=1, **given)
        shutil.copytree(whole / "checkpoints/step-000000001", parts / "checkpoints/step-000000001")
        run(parts, steps=2, method=method, **given)
        assert losses(whole)[0] == losses(tmp_path / "lora")[0]
        assert losses(parts) == losses(whole)[1:]
        torch.testing.assert_close(*map(trained_weights, (parts, whole)), rtol=0, atol=0)
