"""Sampling a model outside a run. One expert at a time is on the device."""

import functools
import itertools
import logging
import math
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np
import safetensors
import torch
from torch import nn

from reelfeed.denoisers import loading as denoisers
from reelfeed.denoisers.adapters import EXPERT_KEY, expert_label, scale_lora
from reelfeed.denoisers.connectors import ConnectorSizes, place_connectors
from reelfeed.denoisers.files import check_denoisers, model_of_run, options_of_run
from reelfeed.denoisers.offloading import count_share
from reelfeed.denoisers.precision import compute_dtype
from reelfeed.denoisers.settings import FILE_OPTIONS, DenoiserSettings
from reelfeed.devices import (
    HOST_SHARE,
    capacity_bytes,
    choose_device,
    describe_device,
    explaining_faults,
    host_memory,
    release_memory,
    room_bytes,
)
from reelfeed.errors import SettingsError
from reelfeed.families import Model
from reelfeed.families.connectors import use_connectors
from reelfeed.families.formats.file_names import noise_level_in
from reelfeed.families.registry import is_full_size
from reelfeed.families.runtime.streaming import empty_denoiser
from reelfeed.families.runtime.weights import map_safetensors
from reelfeed.families.settings import EncoderFiles
from reelfeed.generation.generator import PromptSampler, Request, read_requests
from reelfeed.generation.settings import SampleSettings
from reelfeed.progress import showing_messages
from reelfeed.settings import names_of, refuse_unknown, takes_options, warn_of_unused

_MOST_STRENGTH = 100
_WIDEST_ACTIVATIONS = 8  # Without gradients, a block holds less than so many outputs of its widest layer.

_log = logging.getLogger(__name__)


if TYPE_CHECKING:
    from reelfeed._options import SampleOptions


@takes_options(SampleSettings, DenoiserSettings, EncoderFiles)
def sample(
    model: str | os.PathLike[str] | None,
    *,
    weights: str | os.PathLike[str] | None = None,
    second_weights: str | os.PathLike[str] | None = None,
    lora_strength: float = 1.0,
    output: str | os.PathLike[str] = "samples",
    device: str | None = None,
    **options: "Unpack[SampleOptions]",
) -> list[Path]:
    """Generates an image or a video for each prompt, as `reelfeed sample` does, and returns the files.

    Args:
        model: A family's name, a hub id, a diffusers folder, a safetensors file or `tiny:<family>`.
            None stands for that of the run in `weights`. A run's own model gets that run's files.
        weights: What was trained: a run's folder, a checkpoint of a LoRA, or a LoRA's file.
        second_weights: The low-noise expert's, in a model with two. `weights` is then the other's alone.
        lora_strength: What the LoRA's change to the weights is multiplied by, as in ComfyUI.
        output: A folder, or the .mp4 or .png file of a single prompt.
        device: Such as cpu or cuda:1. Default: a GPU, if there is one.
    """
    refuse_unknown(options, names_of(SampleSettings, DenoiserSettings, EncoderFiles))
    loaded, chosen = model_of_run(model, [Path(each) for each in (weights, second_weights) if each], options)
    picked = SampleSettings.pick(chosen), DenoiserSettings.pick(chosen)
    if not isinstance(lora_strength, int | float) or not abs(lora_strength) <= _MOST_STRENGTH:
        raise SettingsError(
            f"`lora_strength` must be from -{_MOST_STRENGTH} to {_MOST_STRENGTH}, not {lora_strength!r}."
        )
    with showing_messages():
        trained = _find_pair(loaded, weights, second_weights)
        if lora_strength != 1 and not any(map(Path.is_file, trained.values())):
            raise SettingsError("`lora_strength` needs a LoRA. Name one with `weights`.")
        return _generate(loaded, trained, lora_strength, Path(output).expanduser(), *picked, device)


def _generate(
    model: Model,
    trained: dict[str, Path],
    lora_strength: float,
    output: Path,
    request: SampleSettings,
    settings: DenoiserSettings,
    device_name: str | None,
) -> list[Path]:
    settings.check_files(model)
    spec, device = model.spec, choose_device(device_name, needs_gpu=is_full_size(model))
    _log.info("Device: %s.", describe_device(device))
    has_only_low_lora = next(iter(model.experts)) not in trained and any(map(Path.is_file, trained.values()))
    if has_only_low_lora and settings.for_low_expert() != settings:
        settings = settings.for_low_expert()
        _log.info(
            "Only the low-noise expert is trained, so `denoiser_file` is taken as that expert's. "
            "If it is the other's, give the low-noise expert's as `second_denoiser_file` too."
        )
    side = spec.default_resolution // spec.pixel_multiple * spec.pixel_multiple
    frames = 1 if output.suffix == ".png" else max(spec.default_frames)
    requests = read_requests(model, request, (frames, side, side))
    paths = _choose_paths(output, requests)
    replaced = [name for name, path in trained.items() if path.is_dir()]
    files_loaded = [
        file for file, name in zip(FILE_OPTIONS, model.experts, strict=False) if name not in replaced
    ]
    warn_of_unused([settings], {"files_loaded": files_loaded, "can_offload": denoisers.can_offload(device)})
    check_denoisers(model, settings, [name for name in model.experts if name not in replaced])
    with explaining_faults():
        sampler = PromptSampler(model, requests, device, options_of_run(trained.values()))
        if settings.fit:
            most_tokens = max(spec.num_tokens(*each.size) for each in requests)
            settings = _fitted(model, settings, most_tokens * (1 + len(request.sample_source)), device)

        def load(expert: str) -> nn.Module:
            frozen = denoisers.load_frozen(
                model, expert, settings, device, sampler.packs, trained.get(expert)
            )
            scale_lora(frozen, lora_strength)
            return frozen

        place_connectors(model, settings, device)
        experts = _OneAtATime(load, device)
        calls = {name: functools.partial(experts.call, name) for name in model.experts}
        finished = []
        try:
            for latents in sampler.generate(calls, compute_dtype(settings.precision, device)):
                finished.append((latents, next(paths)))
        finally:  # An interrupt or a fault keeps what is finished.
            use_connectors(model, None)
            experts.unload()  # The VAE gets the room.
            for latents, path in finished:
                sampler.write(latents, path)
    return [path for _, path in finished]


def _fitted(
    model: Model, settings: DenoiserSettings, num_tokens: int, device: torch.device
) -> DenoiserSettings:
    """Offloads as few blocks as the card allows, and takes fp8 only if the host cannot hold those."""
    card_gb = settings.fit_gb(capacity_bytes(device) / 2**30 if device.type == "cuda" else None)
    denoiser = empty_denoiser(model, model.denoiser_components[0], compute_dtype(settings.precision, device))
    blocks = [denoisers.frozen_matrices(block.requires_grad_(False)) for block in model.blocks(denoiser)]
    widest = max(layer.weight[:, 0].nbytes for layers in blocks for layer in layers)
    needed = (
        sum(weight.nbytes for weight in denoiser.parameters()) + _WIDEST_ACTIVATIONS * num_tokens * widest
    )
    connectors = ConnectorSizes(model, compute_dtype(settings.precision, device))
    shares = np.arange(len(blocks) + 1) / len(blocks)
    for fp8_base in [settings.fp8_base] if "fp8_base" in settings.given else [False, True]:
        sizes = [
            sum(layer.weight.numel() if fp8_base else layer.weight.nbytes for layer in each)
            for each in blocks
        ]
        surplus = (
            needed
            - sum(layer.weight.nbytes for each in blocks for layer in each)
            + sum(sizes)
            - room_bytes(card_gb)
        )
        # Two of the offloaded blocks are on the device at any time.
        saved = np.append(0, np.cumsum(sizes) - 2 * max(sizes))  # by the number of offloaded blocks
        is_enough = saved >= surplus + np.array([connectors.gpu_bytes(fp8_base, share) for share in shares])
        count = int(is_enough.argmax())
        if "offload_blocks" in settings.given:
            count = count_share(len(blocks), settings.offload_blocks)
        on_host = sum(sizes[:count]) + connectors.host_bytes(fp8_base, shares[count])
        if is_enough[count] and on_host <= HOST_SHARE * host_memory().total_bytes:
            break
    else:
        raise SettingsError(
            f"No settings fit this sample into a GPU of {card_gb:g} GB and this host's memory. Lower its "
            "size or its frames, and leave `offload_blocks` and `fp8_base` to `fit`."
        )
    if "offload_blocks" not in settings.given:
        settings = settings.replace(offload_blocks=math.ceil(100 * count / len(blocks)) / 100)
    _log.info(
        "`fit` chose `offload_blocks=%g`%s.", settings.offload_blocks, " and `fp8_base=True`" * fp8_base
    )
    return settings.replace(fp8_base=fp8_base)


class _OneAtATime:
    """Loads each expert when it is first called, in place of the one before."""

    def __init__(self, load: Callable[[str], nn.Module], device: torch.device) -> None:
        self._load, self._device = load, device
        self._loaded: dict[str, nn.Module] = {}

    def call(self, expert: str, *args: Any, **kwargs: Any) -> Any:
        if expert not in self._loaded:
            self.unload()
            self._loaded[expert] = self._load(expert)
        return self._loaded[expert](*args, **kwargs)

    def unload(self) -> None:
        self._loaded.clear()
        release_memory(self._device)


def _find_pair(
    model: Model, weights: str | os.PathLike[str] | None, second: str | os.PathLike[str] | None
) -> dict[str, Path]:
    """By expert: the LoRA's file, or the denoiser's folder."""
    if not second:
        return _find_weights(model, Path(weights).expanduser()) if weights else {}
    if len(model.experts) < 2:
        raise SettingsError(f"{model.family} has one denoiser. Leave `second_weights` out.")
    trained = {}
    for expert, option, given in zip(
        model.experts, ("weights", "second_weights"), (weights, second), strict=False
    ):
        if given:
            found = _find_weights(model, Path(given).expanduser(), expert)
            if expert not in found:
                raise SettingsError(
                    f"`{option}` names {given}, which is the other expert's. Give the high-noise expert's as "
                    "`weights`, and the low-noise one's as `second_weights`."
                )
            trained[expert] = found[expert]
    return trained


def _expert_of(model: Model, file: Path, presumed: str | None) -> str:
    """By the file's metadata, or else by its place on the command line, or else by its name."""
    experts = {expert_label(model, name): name for name in model.experts}
    if len(experts) == 1:
        return experts[""]
    map_safetensors(file, "LoRA")  # Its errors say what is wrong with a file.
    with safetensors.safe_open(file, "pt") as opened:
        stated = (opened.metadata() or {}).get(EXPERT_KEY, "")
    if expert := experts.get(stated) or presumed or experts.get(noise_level_in(file.name) or ""):
        return expert
    raise SettingsError(
        f"{file} is one file, and {model.family} has two experts. Name its run's folder, or give the "
        "high-noise expert's file as `weights` and the low-noise one's as `second_weights`."
    )


def _find_weights(model: Model, weights: Path, presumed: str | None = None) -> dict[str, Path]:
    """By expert: what a run's folder, a checkpoint of a LoRA, or one file holds for it."""
    if weights.is_file():
        expert = _expert_of(model, weights, presumed)
        if len(model.experts) > 1 and not presumed:
            _log.info(
                "%s is for the %s-noise expert, and the other gets no LoRA.",
                weights,
                expert_label(model, expert),
            )
        return {expert: weights}
    found = {
        name: denoisers.require_sound(weights, path)
        for name in model.experts
        if (path := denoisers.trained_weights(weights, model, name))
    }
    if not found:
        raise SettingsError(
            f"{weights} holds no trained weights. Name a finished run's folder, a checkpoint of a LoRA, or "
            "its file."
        )
    return found


def _choose_paths(output: Path, requests: Sequence[Request]) -> Iterator[Path]:
    if output.suffix not in (".png", ".mp4"):
        numbers = itertools.count()
        return (
            next(path for n in numbers if not (path := output / f"sample-{n:03}{each.suffix}").exists())
            for each in requests
        )
    if output.suffix != requests[0].suffix or len(requests) > 1:
        raise SettingsError(
            f"{output} cannot hold {len(requests)} of {requests[0].suffix}. Name a folder instead."
        )
    return iter([output])
