"""LoRAs of the families whose layers ComfyUI and other trainers name otherwise, or stack."""

import re

import pytest
import torch
from safetensors.torch import load_file

import reelfeed as rf
from reelfeed.training.experts import choose_trained_weights
from reelfeed.training.options import Options
from support import comfyui

FAMILIES = ["flux2-dev", "z-image", "krea-2", "ltx-2"]
_FLUX2_BLOCKS = r"(single_)?transformer_blocks\.|x_embedder$|context_embedder$|proj_out$|norm_out\.linear$"
# What ComfyUI's `model_lora_keys_unet` takes of diffusers' names, beside all of its own.
_DIFFUSERS_KEYS = {
    "flux2-dev": rf"transformer\.(?={_FLUX2_BLOCKS})",
    "z-image": r"(diffusion_model|transformer)\.",
    "krea-2": r"(diffusion_model|transformer)\.",
    "ltx-2": "(?!)",
}


def linear_layers(denoiser):
    return {name: each for name, each in denoiser.named_modules() if isinstance(each, torch.nn.Linear)}


@torch.no_grad()
def matrices(denoiser, names):
    """Those that the layers compute with."""
    layers = {name: denoiser.get_submodule(name) for name in names}
    inputs = {name: torch.eye(layer.weight.shape[1]) for name, layer in layers.items()}
    return {
        f"{name}.weight": (layer(inputs[name]) - layer(0 * inputs[name])).T for name, layer in layers.items()
    }


def as_original(model, weights):
    theirs = comfyui._WRITERS[model.denoiser_class](dict(weights), {})
    return {name.removeprefix(comfyui.PREFIX).removesuffix(".weight"): each for name, each in theirs.items()}


def patched(weight, parts):
    """As ComfyUI does it."""
    if "lokr_w2" in parts:
        return weight + torch.kron(parts["lokr_w1"], parts["lokr_w2"])
    if "lokr_w1" in parts:
        second = parts["lokr_w2_a"] @ parts["lokr_w2_b"] * parts["alpha"] / len(parts["lokr_w2_b"])
        return weight + torch.kron(parts["lokr_w1"], second)
    down, up = parts["lora_down.weight"], parts["lora_up.weight"]
    changed = weight + up @ down * parts["alpha"] / len(down)
    return (
        changed * parts["dora_scale"] / weight.norm(dim=1, keepdim=True) if "dora_scale" in parts else changed
    )


@pytest.mark.parametrize("method", ["lora", "dora", "lokr"])
@pytest.mark.parametrize("family", FAMILIES)
def test_comfyui_finds_every_layer_of_an_export_and_it_loads_again(family, method, tmp_path):
    model = rf.families.load(f"tiny:{family}")
    denoiser = model.load_denoiser()
    names = list(linear_layers(denoiser))
    frozen = matrices(denoiser, names)
    # Only a LoRA can reach the layers outside the blocks.
    given = {"method": method, "lora_rank": 2, "lora_alpha": 3} | (
        {"lora_targets": names} if method == "lora" else {}
    )
    choose_trained_weights(model, "", denoiser, Options.of(given), None)
    generator = torch.Generator().manual_seed(0)
    for weight in filter(lambda each: each.requires_grad, denoiser.parameters()):
        weight.data += torch.randn(weight.shape, generator=generator) / 10
    model.save_lora(denoiser, path := tmp_path / "lora.safetensors", names="comfyui")

    layers = {}
    for key, tensor in load_file(path).items():
        name, part = re.fullmatch(r"(.*?)\.(lora_.*|lokr_.*|alpha|dora_scale)", key).groups()
        layers.setdefault(name, {})[part] = tensor
    own = {f"diffusion_model.{name}": name for name in as_original(model, frozen)}
    theirs = dict(frozen)
    for key in layers.keys() - own.keys():
        assert re.match(_DIFFUSERS_KEYS[family], key), f"ComfyUI has no layer {key}"
        name = f"{key.partition('.')[2]}.weight"
        theirs[name] = patched(theirs[name], layers[key])
    theirs = as_original(model, theirs)
    theirs |= {own[key]: patched(theirs[own[key]], layers[key]) for key in layers.keys() & own.keys()}
    trained = matrices(denoiser, names)
    assert max((trained[name] - frozen[name]).abs().max() for name in frozen) > 1e-3
    torch.testing.assert_close(theirs, as_original(model, trained))

    model.load_lora(again := model.load_denoiser(), path)
    torch.testing.assert_close(matrices(again, names), trained)


@pytest.mark.parametrize("trainer", ["musubi-tuner", "ai-toolkit"])
@pytest.mark.parametrize("family", [*FAMILIES, "qwen-image-edit"])
def test_a_lora_on_every_layer_of_the_original_model_loads(family, trainer, tmp_path):
    model = rf.families.load(f"tiny:{family}")
    denoiser = model.load_denoiser()
    names = list(linear_layers(denoiser))
    stored, expected, generator = {}, {}, torch.Generator().manual_seed(0)
    for name, weight in as_original(model, matrices(denoiser, names)).items():
        down, up = (
            torch.randn(shape, generator=generator) for shape in ((2, weight.shape[1]), (len(weight), 2))
        )
        if trainer == "musubi-tuner":
            key, expected[name] = f"lora_unet_{name.replace('.', '_')}", weight + up @ down / 2
            stored |= {
                f"{key}.lora_down.weight": down,
                f"{key}.lora_up.weight": up,
                f"{key}.alpha": torch.ones(()),
            }
        else:  # Lightricks' trainer writes the same.
            key, expected[name] = f"diffusion_model.{name}", weight + up @ down
            stored |= {f"{key}.lora_A.weight": down, f"{key}.lora_B.weight": up}
    model.load_lora(denoiser, comfyui.save(stored, tmp_path / "lora.safetensors"))
    torch.testing.assert_close(as_original(model, matrices(denoiser, names)), expected)


def test_a_layer_that_the_original_model_lacks_is_refused(tmp_path):
    model, stored = rf.families.load("tiny:krea-2"), {}
    for name in ("lora_unet_blocks_0_attn_wq", "lora_unet_blocks_9_attn_wq"):
        stored |= {f"{name}.lora_down.weight": torch.ones(2, 32), f"{name}.lora_up.weight": torch.ones(32, 2)}
    with pytest.raises(rf.ReelfeedError, match="does not fit"):
        model.load_lora(model.load_denoiser(), comfyui.save(stored, tmp_path / "lora.safetensors"))
