"""Compares a model from single files with the diffusers folder that they were written from."""

import json
import math
import re

import diffusers
import torch
from diffusers.pipelines import ltx2
from safetensors.torch import load_file

import reelfeed as rf
from reelfeed.families.runtime.components import load_components
from support import comfyui
from support.comfyui import save

_GEMMA_ROPE = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    "full_attention": {"rope_type": "linear", "rope_theta": 1e6, "factor": 8.0},
}
_QWEN3_VL_ROPE = {
    "rope_type": "default",
    "rope_theta": 5e6,
    "mrope_section": [1, 1, 2],
    "mrope_interleaved": True,
}
# By `model_type`, what the released language models' configs say and no shape does.
_RELEASED = {
    "llama": {"rms_norm_eps": 1e-5, "rope_parameters": {"rope_type": "default", "rope_theta": 5e5}},
    "mistral3": {
        "rms_norm_eps": 1e-5,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e9},
        "sliding_window": None,
    },
    "qwen2_5_vl": {"rms_norm_eps": 1e-6},
    "qwen2_5_vl_text": {"rms_norm_eps": 1e-6},
    "qwen3": {"rms_norm_eps": 1e-6, "rope_parameters": {"rope_type": "default", "rope_theta": 1e6}},
    "qwen3_vl": {"rms_norm_eps": 1e-6, "rope_parameters": _QWEN3_VL_ROPE},
    "gemma3_text": {"sliding_window": 1024, "rope_parameters": _GEMMA_ROPE},
}
PROMPTS = ['a red "kite"', "the cat moves left, 12 times"]


def weights_of(model, component):
    if component in model.experts:
        return dict(model.load_denoiser(component).state_dict())
    return dict(load_components(model.checkpoint, [component], "cpu", torch.float32)[component].state_dict())


def stored_weights(source, component):
    (path,) = (source.checkpoint.folder() / component).glob("*.safetensors")
    return load_file(path)


def assert_equal(weights, expected):
    weights.pop("encoder.embed_tokens.weight", None)  # T5's second name for `shared`, which is not saved
    assert weights.keys() == expected.keys()
    assert not [name for name in expected if not torch.equal(weights[name], expected[name])]


def assert_same_weights(model, source, components):
    for name in components:
        assert_equal(weights_of(model, name), stored_weights(source, name))


def assert_same_texts(model, source, *images):
    texts, expected = (each.text_encoder("cpu")(PROMPTS, *images) for each in (model, source))
    torch.testing.assert_close(texts, expected, rtol=0, atol=1e-6)


def as_released(folder, family):
    """A tiny model's folder, with what only its configs say set to the values of the released models."""
    rf.synthetic.save_tiny_model(family, folder)
    for name, changes in {"vae": ("latents_mean", "latents_std"), "text_encoder": ()}.items():
        config = json.loads((path := folder / name / "config.json").read_text())
        config = {key: value for key, value in config.items() if key not in changes}
        config.get("text_config", config).update(_RELEASED.get(config.get("model_type"), {}))
        path.write_text(json.dumps(config))
    if family == "mochi-1":  # diffusers' converter counts on the released depth.
        (path,) = folder.glob("transformer/*.safetensors")
        weights = {re.sub(r"blocks\.1\.", "blocks.47.", name): each for name, each in load_file(path).items()}
        first = [name for name in weights if "blocks.0." in name]
        weights |= {name.replace("0", str(n), 1): weights[name] for name in first for n in range(1, 47)}
        save({name: torch.randn_like(each) for name, each in weights.items()}, path)
        config = json.loads((path := folder / "transformer/config.json").read_text())
        path.write_text(json.dumps(config | {"num_layers": 48}))
    return rf.families.load(folder)


def header_only(path, shapes):
    """A file of the released size that takes no room, since its tensors are a hole."""
    header, end = {}, 0
    for name, shape in shapes.items():
        header[name] = {
            "dtype": "BF16",
            "shape": shape,
            "data_offsets": [end, end := end + 2 * math.prod(shape)],
        }
    with path.open("wb") as file:
        file.write(len(text := json.dumps(header).encode()).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)
    return path


def released_shapes(model, component):
    """The shapes of a full-size component's tensors, under the names of its single file."""
    config = model.checkpoint.known_configs[component]
    classes = {
        "connectors": "LTX2TextConnectors",
        "vae": "AutoencoderKLLTX2Video",
        "audio_vae": "AutoencoderKLLTX2Audio",
    }
    name = config.get("_class_name") or classes.get(component, model.denoiser_class)
    with torch.device("meta"):
        module = getattr(ltx2 if component == "vocoder" else diffusers, name).from_config(dict(config))
    theirs = comfyui._WRITERS[name](dict(module.state_dict()), module.config)
    return {key: tuple(each.shape) for key, each in theirs.items()}
