"""The files of a LoRA: what their headers say, and the copies in `loras/` that outlast their checkpoints."""

import hashlib
import json
import logging
import re
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from reelfeed import storage
from reelfeed.denoisers.adapters import EXPERT_KEY, expert_label
from reelfeed.denoisers.loading import lora_path
from reelfeed.errors import ReelfeedError, StorageError
from reelfeed.families import Model
from reelfeed.training.experts import TrainedDenoiser
from reelfeed.training.options import Options

# What kohya's scripts and musubi-tuner call a family, where that is not our name for it.
_ARCHITECTURES = {
    "sdxl": "stable-diffusion-xl-v1-base",
    "flux-dev": "flux-1-dev",
    "flux2-dev": "Flux.2-dev",
    "flux2-klein": "Flux.2-klein",
    "krea-2": "Krea-2",
    "qwen-image": "Qwen-Image",
    "qwen-image-edit": "Qwen-Image-Edit",
    "z-image": "Z-Image",
}
_BASE_VERSIONS = {"sdxl": "sdxl_base_v1-0", "flux-dev": "flux1"}
_KEPT_NAME = re.compile(r"(?s).*step-(\d{9})(-high|-low)?(\.safetensors)?")
_HUB_ID = r"\w[\w.-]*/[\w.@-]+"
_MOST_NAME_BYTES = 150

_log = logging.getLogger(__name__)


def save_lora(
    folder: Path,
    model: Model,
    expert: TrainedDenoiser,
    weights: dict[str, Tensor],
    options: Options,
    step: int,
    data: Mapping[str, Any],
) -> list[Path]:
    """Writes one file for diffusers and one for ComfyUI, and returns them. `data` is as in `RunState`."""
    files = {"diffusers": lora_path(folder, model, expert.name)}
    model.save_lora(expert.denoiser, files["diffusers"], weights=weights)
    try:
        path = _comfyui_path(folder, expert.name)
        model.save_lora(expert.denoiser, path, names="comfyui", weights=weights)
        files["comfyui"] = path
    except StorageError:
        raise
    except ReelfeedError as error:  # Some layers have no name there, which is no reason to lose a run.
        _log.warning("The LoRA has no copy for ComfyUI: %s", error)
    metadata = _describe(model, expert, options, step, _triggers(options, data))
    for tool, path in files.items():
        _finish(
            path, getattr(torch, options.output.save_dtype), metadata | {"modelspec.implementation": tool}
        )
    return list(files.values())


def keep_loras(checkpoint: Path, output: Path, name: str, model: Model, step: int) -> None:
    """Copies a checkpoint's LoRAs to `loras/`. Those for ComfyUI get file names that begin with `name`."""
    stem = f"{name.encode(errors='replace')[:_MOST_NAME_BYTES].decode(errors='ignore')}-step-{step:09}"
    copies = {}
    for expert in model.experts:
        label = expert_label(model, expert)
        file_name = f"{stem}-{label}.safetensors" if label else f"{stem}.safetensors"
        copies[_comfyui_path(checkpoint, expert)] = output / "loras" / file_name
    folder = diffusers_folder(output, step)
    copies |= {lora_path(checkpoint, model, each): lora_path(folder, model, each) for each in model.experts}
    if any(map(Path.is_file, copies)):
        copies[checkpoint / storage.CHECKSUMS_FILE] = folder / storage.CHECKSUMS_FILE
    for source in filter(Path.is_file, copies):
        storage.write_bytes(str(copies[source]), [source.read_bytes()])


def diffusers_folder(output: Path, step: int) -> Path:
    """Laid out as a run's folder is, for `load_lora_weights`, `init_lora` and `sample`."""
    return output / "loras" / "diffusers" / f"step-{step:09}"


def kept_loras(output: Path) -> dict[int, list[Path]]:
    """By step, in order: the files for ComfyUI, high noise first, and then the folder for diffusers."""
    found: dict[int, list[Path]] = {}
    for path in (*sorted(output.glob("loras/*.safetensors")), *output.glob("loras/diffusers/step-*")):
        if match := _KEPT_NAME.fullmatch(path.name):
            found.setdefault(int(match[1]), []).append(path)
    return dict(sorted(found.items()))


def _comfyui_path(folder: Path, expert: str) -> Path:
    return folder / "comfyui" / f"{expert}.safetensors"


def _triggers(options: Options, data: Mapping[str, Any]) -> list[str]:
    """Each dataset may have its own."""
    entries = (each.get("entry", {}) for each in data.get("datasets") or [data])
    found = (each.get("trigger", options.scan.trigger) for each in entries if not each.get("regularization"))
    return list(dict.fromkeys(filter(None, found)))


def _describe(
    model: Model, expert: TrainedDenoiser, options: Options, step: int, triggers: list[str]
) -> dict[str, str]:
    """In the keys of kohya's scripts and of Stability's ModelSpec. People share these files: no paths."""
    trigger, label = ", ".join(triggers), expert_label(model, expert.name)
    base = (
        options.denoiser.second_denoiser_file if label == "low" else options.denoiser.denoiser_file
    ) or model.name
    if not re.fullmatch(_HUB_ID, base) or Path(base).exists():
        base = PurePath(base).name
    title = f"{trigger or model.family}, step {step}" + f", {label} noise" * bool(label)
    low, high = expert.sigma_range
    metadata = {
        "modelspec.sai_model_spec": "1.0.0",
        "modelspec.architecture": f"{_ARCHITECTURES.get(model.family, model.family)}/lora",
        "modelspec.title": title,
        "modelspec.timestep_range": f"{1000 * low:.0f},{1000 * high:.0f}" if high - low < 1 else "",
        "modelspec.trigger_phrase": trigger,
        "ss_base_model_version": _BASE_VERSIONS.get(model.family, model.family),
        "ss_sd_model_name": base,
        "ss_steps": str(step),
        "ss_network_dim": "" if options.train.init_lora else str(options.train.lora_rank),
        # Many LoRA browsers look for trigger words only here, among the commonest tags of each folder.
        "ss_tag_frequency": json.dumps({f"1_{each}": {each: 1} for each in triggers}) if trigger else "",
        EXPERT_KEY: label,
    }
    return {key: value for key, value in metadata.items() if value}


def _finish(path: Path, dtype: torch.dtype, metadata: Mapping[str, str]) -> None:
    """Gives a file its type and metadata. This comes afterwards, since a family may save in its own way."""
    with safetensors.safe_open(path, "pt") as file:
        own = file.metadata() or {}
    tensors = safetensors.torch.load(path.read_bytes())
    # An alpha has no axes, and bfloat16 would round one above 256.
    # A DoRA's lengths scale whole rows, so rounding them could outweigh what was trained.
    exact = (".dora_scale", ".lora_magnitude_vector")
    narrowed = {
        name: tensor.to(dtype) if tensor.ndim and not name.endswith(exact) else tensor
        for name, tensor in tensors.items()
    }
    if all(tensor.isfinite().all() for tensor in narrowed.values()):
        tensors = narrowed
    else:
        _log.warning("Warning: the LoRA has values too large for `save_dtype`, so it is saved in float32.")
    plain = memoryview(safetensors.torch.save(tensors))
    end = 8 + int.from_bytes(plain[:8], "little")
    digest = {"modelspec.hash_sha256": f"0x{hashlib.sha256(plain[end:]).hexdigest()}"}
    # safetensors would write the metadata in a random order, and sites know a LoRA by its file's hash.
    entries = {"__metadata__": dict(sorted({**own, **metadata, **digest}.items()))}
    header = json.dumps(entries | json.loads(bytes(plain[8:end])), separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    storage.write_bytes(str(path), [len(header).to_bytes(8, "little"), header, plain[end:]])
