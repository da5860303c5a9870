"""Adds, loads and saves LoRAs, through peft."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from reelfeed.errors import ReelfeedError, SettingsError
from reelfeed.families.base import Model
from reelfeed.families.components import building_modules, partial_pipeline, read_safetensors
from reelfeed.storage import write_bytes

_ADAPTER = "default"
_DEFAULT_FILE = "pytorch_lora_weights.safetensors"
# Without this entry in a file's header, diffusers takes alpha to equal the rank.
_METADATA_KEY = "lora_adapter_metadata"
_METADATA_FIELDS = ("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "target_modules")


def add_lora(denoiser: Any, rank: int, alpha: float, seed: int, targets: Sequence[str]) -> None:
    from peft import LoraConfig

    names = [f".{name}" for name, _ in denoiser.named_modules()]
    if not any(name.endswith(f".{target}") for target in targets for name in names):
        raise SettingsError(
            f"The LoRA targets {', '.join(targets)} match no layer. Give ends of names, such as to_q."
        )
    config = LoraConfig(r=rank, lora_alpha=alpha, target_modules=list(targets))
    with building_modules(seed):
        try:
            denoiser.add_adapter(config, _ADAPTER)
        except ValueError as error:
            raise SettingsError(f"A LoRA cannot be added to {', '.join(targets)}: {error}") from error
    _train_only_lora(denoiser)


def load_lora(model: Model, denoiser: Any, path: Path) -> None:
    path = path / _DEFAULT_FILE if path.is_dir() else path
    stored = read_safetensors(path, "LoRA")
    with safetensors.safe_open(path, "pt") as file:
        metadata = (file.metadata() or {}).get(_METADATA_KEY)
    # Splitting a fused layer copies its down matrix, so only the other numbers can be counted.
    num_stored = sum(
        tensor.numel()
        for name, tensor in stored.items()
        if not any(part in name for part in ("lora_A.", "lora_down.", "lora.down.", ".alpha"))
    )
    mismatch = f"The LoRA {path} does not fit the denoiser of {model.name}"
    remedy = "Use a plain LoRA of the denoiser alone, trained on a model of this family and size."

    prefix = model.denoiser_components[0]
    # peft makes the new layers in the base's dtype, which would round the weights as they are copied in.
    hook = denoiser.register_load_state_dict_pre_hook(lambda module, *_: _train_only_lora(module))
    options = {"adapter_name": _ADAPTER, "low_cpu_mem_usage": False}
    try:
        with building_modules():
            if metadata or all(name.startswith(f"{prefix}.") and ".alpha" not in name for name in stored):
                denoiser.load_lora_adapter(stored, prefix, metadata=json.loads(metadata or "null"), **options)
            else:  # other tools' key names, which the pipelines convert
                partial_pipeline(model, {prefix: denoiser}).load_lora_weights(stored, **options)
    except (ValueError, KeyError, IndexError, TypeError, AttributeError, RuntimeError) as error:
        raise ReelfeedError(f"{mismatch}: {' '.join(str(error).split())[:300]}. {remedy}") from error
    finally:
        hook.remove()

    num_loaded = sum(weight.numel() for name, weight in denoiser.named_parameters() if ".lora_B." in name)
    if num_loaded < max(num_stored, 1):
        raise ReelfeedError(f"{mismatch}: some of its tensors belong to no layer. {remedy}")
    _train_only_lora(denoiser)


def save_lora(
    model: Model, denoiser: Any, path: Path, names: str, weights: Mapping[str, Tensor] | None
) -> None:
    if names not in ("diffusers", "comfyui"):
        raise SettingsError(f"A LoRA's key names cannot be {names!r}. Choose from: diffusers, comfyui.")
    layers = {
        name: layer for name, layer in denoiser.named_modules() if _ADAPTER in getattr(layer, "lora_A", ())
    }
    if not layers:
        raise ReelfeedError("The denoiser has no LoRA to save. Call add_lora or load_lora first.")
    state = denoiser.state_dict() if weights is None else weights

    def matrix(name: str, which: str) -> Tensor:
        weight: Tensor = state[f"{name}.lora_{which}.{_ADAPTER}.weight"]
        return weight.detach().cpu()

    tensors, metadata = {}, {"format": "pt"}
    if names == "diffusers":
        prefix = model.denoiser_components[0]
        for name in layers:
            tensors |= {f"{prefix}.{name}.lora_{which}.weight": matrix(name, which) for which in "AB"}
        config = {f"{prefix}.{key}": getattr(denoiser.peft_config[_ADAPTER], key) for key in _METADATA_FIELDS}
        metadata[_METADATA_KEY] = json.dumps(config, default=sorted)
    else:
        scaled = {
            name: (matrix(name, "A"), matrix(name, "B") * layer.scaling[_ADAPTER])
            for name, layer in layers.items()
        }
        for name, (down, up) in model.comfyui_layers(scaled).items():
            tensors[f"{name}.lora_down.weight"] = down
            tensors[f"{name}.lora_up.weight"] = up
            tensors[f"{name}.alpha"] = torch.tensor(float(len(down)))
    tensors = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
    write_bytes(str(path), [safetensors.torch.save(tensors, metadata)])


def _train_only_lora(denoiser: Any) -> None:
    for name, parameter in denoiser.named_parameters():
        is_lora = ".lora_A." in name or ".lora_B." in name
        parameter.requires_grad_(is_lora)
        if is_lora:
            parameter.data = parameter.data.float()
