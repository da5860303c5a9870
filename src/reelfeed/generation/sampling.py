"""Sampling a model, outside a run and between its steps. One expert at a time is on the device."""

import dataclasses
import functools
import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from reelfeed.denoisers import loading as denoisers
from reelfeed.denoisers.precision import compute_dtype
from reelfeed.devices import choose_device, describe_device, release_memory
from reelfeed.errors import SettingsError
from reelfeed.families import Model
from reelfeed.families.registry import is_full_size
from reelfeed.generation.generator import PromptSampler
from reelfeed.training.experts import TrainedDenoiser
from reelfeed.training.faults import explaining_faults
from reelfeed.training.parallel.dims import ParallelDims
from reelfeed.training.settings import DenoiserSettings, SampleSettings

_log = logging.getLogger(__name__)


def generate(
    model: Model,
    weights: Path | None,
    output: Path,
    sample: SampleSettings,
    settings: DenoiserSettings,
    device_name: str | None,
) -> Iterator[Path]:
    """Yields each file as it is written. `output` is a folder, or the file of a single prompt."""
    spec, device = model.spec, choose_device(device_name, needs_gpu=is_full_size(model))
    _log.info("Device: %s.", describe_device(device))
    trained = _find_weights(model, weights) if weights else {}
    side = spec.default_resolution // spec.pixel_multiple * spec.pixel_multiple
    frames = 1 if output.suffix == ".png" else max(spec.default_frames)
    with explaining_faults():
        sampler = PromptSampler(model, sample, (frames, side, side), device)
        paths = _choose_paths(output, sampler)

        def load(expert: str) -> nn.Module:
            return denoisers.load_frozen(model, expert, settings, device, sampler.packs, trained.get(expert))

        experts = _OneAtATime(load, device)
        calls = {name: functools.partial(experts.call, name) for name in model.experts}
        all_latents = list(sampler.generate(calls, compute_dtype(settings.precision, device)))
        experts.unload()  # The VAE gets the room.
        for latents, path in zip(all_latents, paths, strict=False):
            sampler.write(latents, path)
            yield path


def sample_during_run(
    sampler: PromptSampler,
    experts: Sequence[TrainedDenoiser],
    settings: DenoiserSettings,
    dims: ParallelDims,
    output: Path,
    step: int,
) -> None:
    """Collective. A sample that fails is a warning, unless it fails while the ranks share a denoiser."""
    model, device = sampler.model, dims.device
    is_shared = bool(dims.shard_mesh or dims.sequence_group)
    loaded: dict[str, nn.Module] = {}
    all_latents: list[Tensor] = []

    def load() -> None:
        loaded.update({expert.name: expert.denoiser for expert in experts})
        # An expert that is not trained passes through the device block by block, or is sharded too.
        guest = dataclasses.replace(settings, offload_blocks=float(not dims.shard_mesh))
        for name in model.experts.keys() - loaded.keys():
            loaded[name] = denoisers.load_frozen(
                model, name, guest, device, sampler.packs, shard_mesh=dims.shard_mesh
            )

    def denoise() -> None:
        all_latents.extend(sampler.generate(loaded, compute_dtype(settings.precision, device)))

    def write() -> None:
        for number, latents in enumerate(all_latents):
            sampler.write(latents, output / "samples" / f"step-{step:09}-{number}{sampler.suffix}")

    def attempt(stage: Callable[[], None], is_mine: bool) -> bool:
        cause = ""
        try:
            if is_mine:
                stage()
        except Exception as error:
            if is_shared and stage is denoise:  # The other ranks are in the middle of a collective.
                raise
            cause = f"{type(error).__name__}: {error}"
        if failure := max(dims.ranks.gather(cause.encode(errors="replace"))):
            _log.warning("Warning: step %d has no sample, and training goes on. %s", step, failure.decode())
        return not failure

    takes_part = is_shared or dims.is_first
    is_denoised = attempt(load, takes_part) and attempt(denoise, takes_part)
    loaded.clear()
    release_memory(device)
    if is_denoised and not attempt(write, dims.is_first):
        release_memory(device)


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


def _find_weights(model: Model, weights: Path) -> dict[str, Path]:
    """By expert: what a run's folder, a checkpoint of a LoRA, or one file holds for it."""
    if weights.is_file():
        if len(model.experts) > 1:
            raise SettingsError(
                f"{weights} is one file, and {model.family} has two experts. Name its run's folder."
            )
        return dict.fromkeys(model.experts, weights)
    found = {
        name: path for name in model.experts if (path := denoisers.trained_weights(weights, model, name))
    }
    if not found:
        raise SettingsError(
            f"{weights} holds no trained weights. Name a finished run's folder, a checkpoint of a LoRA, or "
            "its file."
        )
    return found


def _choose_paths(output: Path, sampler: PromptSampler) -> Iterator[Path]:
    if output.suffix not in (".png", ".mp4"):
        numbered = (output / f"sample-{number:03}{sampler.suffix}" for number in itertools.count())
        return itertools.filterfalse(Path.exists, numbered)
    if output.suffix != sampler.suffix or len(sampler.prompts) > 1:
        raise SettingsError(
            f"{output} cannot hold {len(sampler.prompts)} of {sampler.suffix}. Name a folder instead."
        )
    return iter([output])
