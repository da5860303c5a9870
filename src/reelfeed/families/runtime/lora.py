"""Adds, loads and saves LoRAs, through peft. Their variants, DoRA and LoKr, load and save here too."""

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
from reelfeed.families.formats.lora_names import TOOLS_PREFIX, from_original_names
from reelfeed.families.runtime import dora, lokr
from reelfeed.families.runtime.components import building_modules
from reelfeed.families.runtime.dora import ADAPTER
from reelfeed.families.runtime.rows import gather_rows
from reelfeed.families.runtime.weights import map_safetensors
from reelfeed.families.spec import LoraLayers
from reelfeed.storage import write_bytes

_DEFAULT_FILE = "pytorch_lora_weights.safetensors"
_SUFFIXES = {".lora_A.weight": ".lora_B.weight", ".lora_down.weight": ".lora_up.weight"}
# Without this entry in a file's header, diffusers takes alpha to equal the rank.
_METADATA_KEY = "lora_adapter_metadata"
_METADATA_FIELDS = ("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "target_modules")
_TRAINED = (".lora_A.", ".lora_B.", ".lora_magnitude_vector.", ".lokr_")


def add_lora(
    denoiser: Any,
    scope: Sequence[Any],
    targets: Sequence[str],
    rank: int,
    alpha: float,
    seed: int,
    use_dora: bool = False,
) -> None:
    """Adapts the layers within the modules of `scope` whose names end in one of `targets`."""
    from peft import LoraConfig

    allowed = {layer for module in scope for layer in module.modules()}
    names = [name for name, layer in denoiser.named_modules() if layer in allowed and ends_in(name, targets)]
    # FLUX.2's to_out is a layer in some blocks, and in others the list that holds to_out.0.
    holders = {name.rpartition(".")[0] for name in names if name.endswith(".0")}
    names = [name for name in names if name not in holders]
    # A family's own targets, which apply within its blocks, may name layers that some of its models lack.
    if (unmatched := unmatched_targets(denoiser, targets) if denoiser in scope else []) or not names:
        raise SettingsError(
            f"The LoRA targets {', '.join(unmatched or targets)} match no layer. "
            "Give ends of names, such as to_q."
        )
    config = LoraConfig(r=rank, lora_alpha=alpha, target_modules=_exactly(names), use_dora=use_dora)
    with building_modules(seed):
        try:
            denoiser.add_adapter(config, ADAPTER)
        except ValueError as error:
            cause = str(error).partition("\n")[0].removesuffix("(")  # The rest prints the whole module.
            raise SettingsError(
                f"A LoRA cannot be added to {', '.join(targets)}: {cause}. Name single layers, such as to_q."
            ) from error
    train_only_adapter(denoiser)


def unmatched_targets(denoiser: Any, targets: Sequence[str]) -> list[str]:
    names = [name for name, _ in denoiser.named_modules()]
    return [target for target in targets if not any(ends_in(name, [target]) for name in names)]


def method_of(denoiser: Any) -> str:
    """Of the adapter that it has."""
    return "lokr" if lokr.layers_of(denoiser) else "dora" if any(dora.layers_of(denoiser)) else "lora"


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
    remedy = "Use a LoRA, DoRA or LoKr of the denoiser alone, trained on a model of this family and size."

    def known_names(layers: LoraLayers) -> LoraLayers | None:
        return rename(layers) or from_original_names(denoiser, layers)

    def to_own_names(layers: LoraLayers) -> LoraLayers:
        return known_names(layers) or _match_names(denoiser, layers)

    # peft makes the new layers in the base's dtype, which would round the weights as they are copied in.
    hook = denoiser.register_load_state_dict_pre_hook(lambda module, *_: train_only_adapter(module))
    options = {"adapter_name": ADAPTER, "low_cpu_mem_usage": False}
    # The pipelines warn that their text encoders get no LoRA; what matters is counted below.
    verbosity = diffusers.logging.get_verbosity()
    diffusers.logging.set_verbosity(logging.CRITICAL)
    try:
        with building_modules():
            if any(".lokr_" in name for name in stored):
                lokr.load(denoiser, lokr.renamed(lokr.from_file(stored), to_own_names))
            elif metadata:
                denoiser.load_lora_adapter(stored, prefix, metadata=json.loads(metadata), **options)
                dora.adopt(denoiser, holds="lengths")
            elif scales := _dora_scales(stored):
                magnitudes = gather_rows(scales, to_own_names)
                _load_layers(denoiser, _own_layers(stored, prefix, to_own_names) or {}, options, magnitudes)
                dora.adopt(denoiser, holds="dora_scale")
            elif layers := _own_layers(stored, prefix, known_names):
                _load_layers(denoiser, layers, options)
            else:  # other tools' key names, which the pipelines convert
                make_pipeline().load_lora_weights(stored, **options)
    except (ValueError, KeyError, IndexError, TypeError, AttributeError, RuntimeError) as error:
        raise ReelfeedError(f"{mismatch}: {' '.join(str(error).split())[:300]}. {remedy}") from error
    finally:
        hook.remove()
        diffusers.logging.set_verbosity(verbosity)

    counted = (".lora_B.", ".lora_magnitude_vector.")
    num_loaded = sum(
        each.numel() for name, each in denoiser.named_parameters() if any(map(name.count, counted))
    )
    if num_loaded < max(num_stored, 1) and method_of(denoiser) != "lokr":  # That has checked every key.
        raise ReelfeedError(f"{mismatch}: some of its tensors belong to no layer. {remedy}")
    train_only_adapter(denoiser)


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
        name: layer for name, layer in denoiser.named_modules() if ADAPTER in getattr(layer, "lora_A", ())
    }
    method = method_of(denoiser)
    if not layers and method != "lokr":
        raise ReelfeedError("The denoiser has no LoRA to save. Call add_lora or load_lora first.")
    state = denoiser.state_dict() if weights is None else weights

    def matrix(name: str, which: str) -> Tensor:
        weight: Tensor = state[f"{name}.lora_{which}.{ADAPTER}.weight"]
        return weight.detach().cpu()

    tensors: dict[str, Tensor] = {}
    metadata = {"format": "pt"}
    if method == "lokr":
        factors = lokr.to_store(denoiser, state)
        is_own = names == "diffusers"
        for name, parts in (factors if is_own else lokr.renamed(factors, to_comfyui)).items():
            tensors |= {f"{prefix}." * is_own + f"{name}.{part}": each for part, each in parts.items()}
    elif names == "diffusers":
        for name in layers:
            tensors |= {f"{prefix}.{name}.lora_{which}.weight": matrix(name, which) for which in "AB"}
        config = {f"{prefix}.{key}": getattr(denoiser.peft_config[ADAPTER], key) for key in _METADATA_FIELDS}
        for name, _, _ in dora.layers_of(denoiser):
            magnitude = state[f"{name}.lora_magnitude_vector.{ADAPTER}.weight"]
            tensors[f"{prefix}.{name}.lora_magnitude_vector"] = magnitude.detach().cpu()
            config[f"{prefix}.use_dora"] = True
        metadata[_METADATA_KEY] = json.dumps(config, default=sorted)
    else:
        scaled = {
            name: (matrix(name, "A"), matrix(name, "B") * layer.scaling[ADAPTER])
            for name, layer in layers.items()
        }
        for name, (down, up) in to_comfyui(scaled).items():
            tensors[f"{name}.lora_down.weight"] = down
            tensors[f"{name}.lora_up.weight"] = up
            tensors[f"{name}.alpha"] = torch.tensor(float(len(down)))
        if method == "dora":
            is_gathered = f"{next(iter(layers))}.dora_scale" in state
            scales = _dora_scales(state if is_gathered else dora.comfyui_scales(denoiser))
            # ComfyUI tells rows from columns by this shape.
            tensors |= {
                f"{name}.dora_scale": each[:, None] for name, each in gather_rows(scales, to_comfyui).items()
            }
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


def _match_names(denoiser: Any, layers: LoraLayers) -> LoraLayers:
    """For keys that are the denoiser's module names, after a prefix and perhaps with underscores."""
    known = {name.replace(".", "_"): name for name, _ in denoiser.named_modules()}
    found = {name: known.get(TOOLS_PREFIX.sub("", name).replace(".", "_")) for name in layers}
    if unknown := [name for name, own in found.items() if not own]:
        raise ValueError(f"it has no layer {unknown[0]}")
    return {str(found[name]): layer for name, layer in layers.items()}


def _dora_scales(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    scales = {key.removesuffix(".dora_scale"): each for key, each in tensors.items() if ".dora_scale" in key}
    if any(each.numel() != len(each) for each in scales.values()):
        raise ValueError("it is a DoRA that scales columns, and only those that scale rows can be read")
    return {name: each.flatten().float() for name, each in scales.items()}


def _load_layers(
    denoiser: Any,
    layers: LoraLayers,
    options: Mapping[str, Any],
    magnitudes: Mapping[str, Tensor] | None = None,
) -> None:
    ranks = {name: len(down) for name, (down, _) in layers.items()}
    usual = statistics.mode(ranks.values())
    others = {f"^{name}": rank for name, rank in ranks.items() if rank != usual}
    config = {"r": usual, "lora_alpha": usual, "rank_pattern": others, "alpha_pattern": others}
    tensors = {
        f"{name}.lora_{which}.weight": matrix
        for name, layer in layers.items()
        for which, matrix in zip("AB", layer, strict=True)
    }
    if magnitudes:
        tensors |= {f"{name}.lora_magnitude_vector": magnitudes[name] for name in layers}
        config["use_dora"] = True
    denoiser.load_lora_adapter(
        tensors, None, metadata=config | {"target_modules": _exactly(layers)}, **options
    )


def ends_in(name: str, targets: Sequence[str]) -> bool:
    return f".{name}".endswith(tuple(f".{target}" for target in targets))


def _is_down(name: str) -> bool:
    return any(part in name for part in ("lora_A.", "lora_down.", "lora.down."))


def _exactly(names: Iterable[str]) -> str:
    """peft matches a list by the ends of names, and a string in full."""
    return "|".join(map(re.escape, names))


def train_only_adapter(denoiser: Any) -> None:
    for name, parameter in denoiser.named_parameters():
        is_lora = any(part in name for part in _TRAINED)
        parameter.requires_grad_(is_lora)
        if is_lora:
            parameter.data = parameter.data.float()
