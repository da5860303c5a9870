"""Adds, loads and saves LoRAs, through peft."""

import json
import logging
import re
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import diffusers
import safetensors.torch
import torch
from torch import Tensor

from reelfeed.errors import ReelfeedError, SettingsError
from reelfeed.families.runtime.components import building_modules
from reelfeed.families.runtime.weights import map_safetensors
from reelfeed.families.spec import LoraLayers
from reelfeed.storage import write_bytes

_ADAPTER = "default"
_DEFAULT_FILE = "pytorch_lora_weights.safetensors"
_SUFFIXES = {".lora_A.weight": ".lora_B.weight", ".lora_down.weight": ".lora_up.weight"}
# Without this entry in a file's header, diffusers takes alpha to equal the rank.
_METADATA_KEY = "lora_adapter_metadata"
_METADATA_FIELDS = ("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "target_modules")


def add_lora(
    denoiser: Any, scope: Sequence[Any], targets: Sequence[str], rank: int, alpha: float, seed: int
) -> None:
    """Adapts the layers within the modules of `scope` whose names end in one of `targets`."""
    from peft import LoraConfig

    allowed = {layer for module in scope for layer in module.modules()}
    names = [name for name, layer in denoiser.named_modules() if layer in allowed and _ends_in(name, targets)]
    # A family's own targets, which apply within its blocks, may name layers that some of its models lack.
    if (unmatched := unmatched_targets(denoiser, targets) if denoiser in scope else []) or not names:
        raise SettingsError(
            f"The LoRA targets {', '.join(unmatched or targets)} match no layer. "
            "Give ends of names, such as to_q."
        )
    config = LoraConfig(r=rank, lora_alpha=alpha, target_modules=_exactly(names))
    with building_modules(seed):
        try:
            denoiser.add_adapter(config, _ADAPTER)
        except ValueError as error:
            cause = str(error).partition("\n")[0].removesuffix("(")  # The rest prints the whole module.
            raise SettingsError(
                f"A LoRA cannot be added to {', '.join(targets)}: {cause}. Name single layers, such as to_q."
            ) from error
    _train_only_lora(denoiser)


def unmatched_targets(denoiser: Any, targets: Sequence[str]) -> list[str]:
    names = [name for name, _ in denoiser.named_modules()]
    return [target for target in targets if not any(_ends_in(name, [target]) for name in names)]


def stored_ranks(path: Path) -> set[int]:
    return {len(tensor) for name, tensor in map_safetensors(path, "LoRA").items() if _is_down(name)}


def load_lora(
    denoiser: Any,
    path: Path,
    model_name: str,
    prefix: str,
    rename: Callable[[LoraLayers], LoraLayers | None],
    make_pipeline: Callable[[], Any],
) -> None:
    """`prefix` is the denoiser's component name. Keys that `rename` does not know go to a stock pipeline."""
    path = path / _DEFAULT_FILE if path.is_dir() else path
    stored = {name: tensor.clone() for name, tensor in map_safetensors(path, "LoRA").items()}
    with safetensors.safe_open(path, "pt") as file:
        metadata = (file.metadata() or {}).get(_METADATA_KEY)
    # Splitting a fused layer copies its down matrix, so only the other numbers can be counted.
    num_stored = sum(
        each.numel() for name, each in stored.items() if not (_is_down(name) or ".alpha" in name)
    )
    mismatch = f"The LoRA {path} does not fit the denoiser of {model_name}"
    remedy = "Use a plain LoRA of the denoiser alone, trained on a model of this family and size."

    # peft makes the new layers in the base's dtype, which would round the weights as they are copied in.
    hook = denoiser.register_load_state_dict_pre_hook(lambda module, *_: _train_only_lora(module))
    options = {"adapter_name": _ADAPTER, "low_cpu_mem_usage": False}
    # The pipelines warn that their text encoders get no LoRA; what matters is counted below.
    verbosity = diffusers.logging.get_verbosity()
    diffusers.logging.set_verbosity(logging.CRITICAL)
    try:
        with building_modules():
            if metadata:
                denoiser.load_lora_adapter(stored, prefix, metadata=json.loads(metadata), **options)
            elif layers := _own_layers(stored, prefix, rename):
                _load_layers(denoiser, layers, options)
            else:  # other tools' key names, which the pipelines convert
                make_pipeline().load_lora_weights(stored, **options)
    except (ValueError, KeyError, IndexError, TypeError, AttributeError, RuntimeError) as error:
        raise ReelfeedError(f"{mismatch}: {' '.join(str(error).split())[:300]}. {remedy}") from error
    finally:
        hook.remove()
        diffusers.logging.set_verbosity(verbosity)

    num_loaded = sum(weight.numel() for name, weight in denoiser.named_parameters() if ".lora_B." in name)
    if num_loaded < max(num_stored, 1):
        raise ReelfeedError(f"{mismatch}: some of its tensors belong to no layer. {remedy}")
    _train_only_lora(denoiser)


def save_lora(
    denoiser: Any,
    path: Path,
    names: str,
    weights: Mapping[str, Tensor] | None,
    prefix: str,
    to_comfyui: Callable[[LoraLayers], LoraLayers],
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

    tensors: dict[str, Tensor] = {}
    metadata = {"format": "pt"}
    if names == "diffusers":
        for name in layers:
            tensors |= {f"{prefix}.{name}.lora_{which}.weight": matrix(name, which) for which in "AB"}
        config = {f"{prefix}.{key}": getattr(denoiser.peft_config[_ADAPTER], key) for key in _METADATA_FIELDS}
        metadata[_METADATA_KEY] = json.dumps(config, default=sorted)
    else:
        scaled = {
            name: (matrix(name, "A"), matrix(name, "B") * layer.scaling[_ADAPTER])
            for name, layer in layers.items()
        }
        for name, (down, up) in to_comfyui(scaled).items():
            tensors[f"{name}.lora_down.weight"] = down
            tensors[f"{name}.lora_up.weight"] = up
            tensors[f"{name}.alpha"] = torch.tensor(float(len(down)))
    tensors = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise ReelfeedError(f"The LoRA is not finite, so {path} is not written. Lower the learning rate.")
    write_bytes(str(path), [safetensors.torch.save(tensors, metadata)])


def _own_layers(
    stored: Mapping[str, Tensor], prefix: str, rename: Callable[[LoraLayers], LoraLayers | None]
) -> LoraLayers | None:
    """A file's layers under the denoiser's module names, if the family can tell those itself."""
    layers = {}
    for key, down in stored.items():
        for down_suffix, up_suffix in _SUFFIXES.items():
            if (name := key.removesuffix(down_suffix)) != key:
                scale = float(stored.get(f"{name}.alpha", len(down))) / len(down)
                layers[name] = (down.float(), stored[name + up_suffix].float() * scale)
    if renamed := rename(layers):
        return renamed
    if all(name.startswith(f"{prefix}.") for name in layers):
        return {name.removeprefix(f"{prefix}."): layer for name, layer in layers.items()}
    return None


def _load_layers(denoiser: Any, layers: LoraLayers, options: Mapping[str, Any]) -> None:
    ranks = {name: len(down) for name, (down, _) in layers.items()}
    usual = statistics.mode(ranks.values())
    others = {f"^{name}": rank for name, rank in ranks.items() if rank != usual}
    config = {"r": usual, "lora_alpha": usual, "rank_pattern": others, "alpha_pattern": others}
    tensors = {
        f"{name}.lora_{which}.weight": matrix
        for name, layer in layers.items()
        for which, matrix in zip("AB", layer, strict=True)
    }
    denoiser.load_lora_adapter(
        tensors, None, metadata=config | {"target_modules": _exactly(layers)}, **options
    )


def _ends_in(name: str, targets: Sequence[str]) -> bool:
    return f".{name}".endswith(tuple(f".{target}" for target in targets))


def _is_down(name: str) -> bool:
    return any(part in name for part in ("lora_A.", "lora_down.", "lora.down."))


def _exactly(names: Iterable[str]) -> str:
    """peft matches a list by the ends of names, and a string in full."""
    return "|".join(map(re.escape, names))


def _train_only_lora(denoiser: Any) -> None:
    for name, parameter in denoiser.named_parameters():
        is_lora = ".lora_A." in name or ".lora_B." in name
        parameter.requires_grad_(is_lora)
        if is_lora:
            parameter.data = parameter.data.float()
