"""LoKr: a matrix changes by the Kronecker product of a small factor, w1, and a larger one, w2.

Files follow LyCORIS, as ComfyUI does: w2 is whole, or is `lokr_w2_a @ lokr_w2_b` times alpha / rank.
"""

import collections
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from reelfeed.families.runtime.dora import ADAPTER
from reelfeed.families.runtime.rows import Rename, trace_rows

Layers = dict[str, dict[str, Tensor]]  # by layer, then by the end of the key

_FACTORS = ("lokr_w1", "lokr_w1_a", "lokr_w1_b", "lokr_w2", "lokr_w2_a", "lokr_w2_b")


def add(denoiser: Any, names: list[str], rank: int, alpha: float, factor: int | None) -> None:
    from peft import LoKrConfig

    targets = "|".join(map(re.escape, names))
    options = {"decompose_factor": factor or -1, "init_weights": "lycoris"}
    denoiser.add_adapter(LoKrConfig(r=rank, alpha=alpha, target_modules=targets, **options), ADAPTER)
    for name in names:
        denoiser.get_submodule(name).eval()  # Otherwise peft draws a number in each pass, to drop the layer.


def layers_of(denoiser: nn.Module) -> dict[str, Any]:
    return {name: layer for name, layer in denoiser.named_modules() if hasattr(layer, "lokr_w1")}


def to_store(denoiser: nn.Module, state: Mapping[str, Tensor]) -> Layers:
    layers: Layers = {}
    for name, layer in layers_of(denoiser).items():
        keys = {part: f"{name}.{part}.{ADAPTER}" for part in _FACTORS}
        layers[name] = parts = {part: state[key].detach().cpu() for part, key in keys.items() if key in state}
        if "lokr_w2" in parts:  # Readers apply no alpha to a whole w2.
            parts["lokr_w1"] = parts["lokr_w1"] * layer.scaling[ADAPTER]
        else:
            parts["alpha"] = torch.tensor(float(layer.scaling[ADAPTER] * len(parts["lokr_w2_b"])))
    return layers


def from_file(stored: Mapping[str, Tensor]) -> Layers:
    layers: Layers = collections.defaultdict(dict)
    for key, tensor in stored.items():
        name, _, part = key.rpartition(".")
        if part not in (*_FACTORS, "alpha") or tensor.ndim > 2:
            raise ValueError(f"{key} is no part of a plain LoKr of linear layers")
        layers[name][part] = tensor.float()
    for parts in layers.values():
        ranked = parts.get("lokr_w2_b", parts.get("lokr_w1_b"))
        alpha = parts.pop("alpha", None)
        scale = 1.0 if alpha is None or ranked is None else float(alpha) / len(ranked)
        if "lokr_w1" not in parts:
            parts["lokr_w1"] = parts.pop("lokr_w1_a") @ parts.pop("lokr_w1_b")
        parts["scale"] = torch.tensor(scale, dtype=torch.float64)
    return layers


def renamed(layers: Layers, rename: Rename) -> Layers:
    """Raises ValueError where the result would be no Kronecker product."""
    heights = {name: len(parts.get("lokr_w2", parts.get("lokr_w2_a", ()))) for name, parts in layers.items()}
    num_rows = {name: len(parts["lokr_w1"]) * heights[name] for name, parts in layers.items()}
    result = {}
    for name, sources in trace_rows(num_rows, rename).items():
        source, rows = next((source, rows) for source, rows in sources if source)
        if len(sources) > 1 or len(rows) != num_rows[source]:
            raise ValueError(f"ComfyUI stacks several layers into one, as with {source} and {name}")
        # Each row of w1 makes a run of rows, so whole runs can change places.
        runs = rows.view(-1, heights[source])
        order = runs[:, 0] // heights[source]
        if not torch.equal(runs, torch.arange(len(rows)).view_as(runs)[order]):
            raise ValueError(f"ComfyUI reorders the rows of {source}, which needs an even `lokr_factor`")
        result[name] = layers[source] | {"lokr_w1": layers[source]["lokr_w1"][order]}
    return result


def load(denoiser: Any, layers: Layers) -> None:
    """Each layer has factors of its own shapes, whichever tool chose them."""
    for name, parts in layers.items():
        second = parts["lokr_w2"] if "lokr_w2" in parts else parts["lokr_w2_a"] @ parts["lokr_w2_b"]
        shape = tuple(a * b for a, b in zip(parts["lokr_w1"].shape, second.shape, strict=True))
        if shape != denoiser.get_submodule(name).weight.shape:
            raise ValueError(f"its change to {name} has the shape {shape}")
    add(denoiser, list(layers), 1, 1, None)
    for name, layer in layers_of(denoiser).items():
        layer.scaling[ADAPTER] = float(layers[name]["scale"])
        for part in _FACTORS:
            getattr(layer, part).clear()
            if part in layers[name]:
                getattr(layer, part)[ADAPTER] = nn.Parameter(
                    layers[name][part].to(layer.base_layer.weight.device)
                )
