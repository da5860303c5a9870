"""Sampling a trained model outside a run."""

import itertools
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import nn

from reelfeed.devices import choose_device, release_memory
from reelfeed.errors import SettingsError
from reelfeed.families import Model
from reelfeed.training import denoisers
from reelfeed.training.faults import explaining_faults
from reelfeed.training.precision import compute_dtype
from reelfeed.training.samples import Sampler
from reelfeed.training.settings import DenoiserSettings, SampleSettings


def generate(
    model: Model,
    weights: Path | None,
    output: Path,
    sample: SampleSettings,
    settings: DenoiserSettings,
    device_name: str | None,
) -> Iterator[Path]:
    """Yields each file as it is written. `output` is a folder, or the file of a single prompt."""
    spec, device = model.spec, choose_device(device_name)
    trained = _find_weights(model, weights) if weights else {}
    side = spec.default_resolution // spec.pixel_multiple * spec.pixel_multiple
    frames = 1 if output.suffix == ".png" else max(spec.default_frames)
    with explaining_faults():
        sampler = Sampler(model, sample, (frames, side, side), device)
        paths = _choose_paths(output, sampler)
        dtype = compute_dtype(settings.precision, device)
        loaded = {
            name: load_frozen(model, name, settings, device, trained.get(name)) for name in model.experts
        }
        all_latents = list(sampler.generate(loaded, dtype))
        del loaded  # The VAE gets the room.
        release_memory(device)
        for latents, path in zip(all_latents, paths, strict=False):
            sampler.write(latents, path)
            yield path


def load_frozen(
    model: Model, expert: str, settings: DenoiserSettings, device: torch.device, trained: Path | None = None
) -> nn.Module:
    """`trained` is a LoRA's file, or a denoiser's folder."""
    dtype = compute_dtype(settings.precision, device)
    denoiser = denoisers.load(
        model, expert, settings, device, dtype, trained if trained and trained.is_dir() else None
    )
    denoiser.requires_grad_(False)  # Before the LoRA is added, so that `place` leaves that as it is.
    if trained and trained.is_file():
        model.load_lora(denoiser, trained)
    denoisers.place(model, denoiser, settings, device)
    return denoiser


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


def _choose_paths(output: Path, sampler: Sampler) -> Iterator[Path]:
    if output.suffix not in (".png", ".mp4"):
        numbered = (output / f"sample-{number:03}{sampler.suffix}" for number in itertools.count())
        return itertools.filterfalse(Path.exists, numbered)
    if output.suffix != sampler.suffix or len(sampler.prompts) > 1:
        raise SettingsError(
            f"{output} cannot hold {len(sampler.prompts)} of {sampler.suffix}. Name a folder instead."
        )
    return iter([output])
