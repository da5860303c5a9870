"""The files of a run's denoisers: checked from their headers, and found again from the run's folder."""

import json
import logging
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from reelfeed.denoisers.adapters import expert_label
from reelfeed.denoisers.loading import can_stream, single_file
from reelfeed.denoisers.settings import FILE_OPTIONS, DenoiserSettings
from reelfeed.errors import SettingsError
from reelfeed.families import Model
from reelfeed.families.formats.denoisers import has_clean_sources, scheduler_marks, slots_of
from reelfeed.families.formats.file_names import is_named_distilled, noise_level_in
from reelfeed.families.formats.kinds import read_parts
from reelfeed.families.opening import with_encoders
from reelfeed.families.registry import load_again
from reelfeed.families.runtime.checkpoints import FolderCheckpoint
from reelfeed.families.runtime.files import FileCheckpoint
from reelfeed.families.runtime.weights import find_weights
from reelfeed.families.settings import EncoderFiles
from reelfeed.settings import names_of, warn_on_rank0

_DEEPEST = 4  # A LoRA's file lies at most so many folders below its run's.

_log = logging.getLogger(__name__)


def check_denoisers(model: Model, settings: DenoiserSettings, experts: Iterable[str]) -> None:
    """Reads the headers of the weights that the user keeps. Those on the hub are checked as they arrive."""
    checkpoint = model.checkpoint
    if isinstance(checkpoint, FileCheckpoint) and not checkpoint.denoisers:
        checkpoint = checkpoint.base
    for expert in experts:
        source = file = single_file(model, expert, settings)
        if not source and isinstance(checkpoint, FolderCheckpoint | FileCheckpoint):
            source = checkpoint.denoiser_path(expert)
        if source and source.is_file() and len(model.experts) > 1:
            _log.info("The %s-noise expert is %s.", expert_label(model, expert), source)
        if source and can_stream(model):
            find_weights(model.load_denoiser(expert, device="meta"), source, model.name)
        if file and can_stream(model) and slots_of(model):
            _check_replacement(model, expert, file)


def model_of_run(
    model: str | os.PathLike[str] | None, weights: Iterable[Path], given: Mapping[str, Any]
) -> tuple[Model, dict[str, Any]]:
    """The model to sample `weights` with, and the options, both with the files that their run had.

    Files that are given win. With another model than the run's, only those that it lacks are taken.
    """
    weights = [path.expanduser() for path in weights]
    recorded = next(filter(None, map(_read_state, weights)), {})
    name, options = recorded.get("model", ""), recorded.get("options", {})
    if model is None and not name:
        raise SettingsError(
            "Name the `model`. It can be left out only if `weights` names a run with a checkpoint."
        )
    loaded = load_again(name if model is None else model, name)
    names: list[str] = []
    if _without_commit(loaded.name) == _without_commit(name):
        names = names_of(EncoderFiles)
        for option, expert in zip(FILE_OPTIONS, loaded.experts, strict=False):
            if not any((path / expert / "config.json").is_file() for path in weights):  # trained in full
                names.append(option)
    elif loaded.family == recorded.get("family") and isinstance(files := loaded.checkpoint, FileCheckpoint):
        names = [each for each in names_of(EncoderFiles) if each.removesuffix("_file") not in files.encoders]
    if given.get("denoiser_file") and not options.get("denoiser_file") and "second_denoiser_file" in names:
        names.remove("second_denoiser_file")  # A lone file is the trained expert's.
    if options.get("experts") == "low" and not options.get("second_denoiser_file"):
        options.pop("denoiser_file", None)  # It was the other expert's, and would now pass for this one's.
    taken = {each: options[each] for each in names if options.get(each) and not given.get(each)}
    options = {**given, **taken}
    return with_encoders(loaded, EncoderFiles.pick(options)), options


def options_of_run(weights: Iterable[Path]) -> dict[str, Any]:
    """Those that these weights were trained with. Empty if they lie in no run."""
    return dict(next(filter(None, map(_read_state, weights)), {}).get("options", {}))


def _without_commit(name: str) -> str:
    return re.sub("@[0-9a-f]{40}$", "", name)


def _read_state(weights: Path) -> dict[str, Any]:
    """Of the checkpoint that holds these weights, or else of their run's newest. Empty if there is none."""
    path = weights.absolute()
    for folder in [path, *path.parents[:_DEEPEST]] if path.is_file() else [path, *path.parents[:3]]:
        for state in [folder / "state.json", *sorted(folder.glob("checkpoints/step-*/state.json"))[::-1]]:
            try:
                stored = json.loads(state.read_bytes())
                return {
                    "model": str(stored["model"]),
                    "family": stored["family"],
                    "options": {**stored["options"]},
                }
            except (OSError, ValueError, KeyError, TypeError, RecursionError):
                continue
    return {}


def _check_replacement(model: Model, expert: str, file: Path) -> None:
    """A file that only replaces the denoiser may bring more, which the model would not honour."""
    parts = read_parts(file, "denoiser_file", "denoiser")
    denoiser = next(part for part in parts if part.role == "denoiser")
    is_2511 = bool(model.checkpoint.known_configs[model.denoiser_components[0]].get("zero_cond_t"))
    if has_clean_sources(denoiser) != is_2511 and (not is_2511 or "2509" in file.name):
        stated = "named as Qwen-Image-Edit 2509" if is_2511 else "marked as Qwen-Image-Edit 2511"
        raise SettingsError(
            f"{file} is {stated}, which {model.name} is not. Name the file itself as `model`, and leave "
            "`denoiser_file` out."
        )
    if marks := scheduler_marks(denoiser):
        scheduler = model.checkpoint.configs["scheduler"]
        if any(scheduler.get(name, False) != value for name, value in marks.items()):
            raise SettingsError(
                f"{file} is marked for v-prediction, and {model.name} has another noise schedule. Name the "
                "file itself as `model`, and leave `denoiser_file` out."
            )
    if is_named_distilled(file, model.family) and not model.is_distilled:
        warn_on_rank0(
            f"By its name, {file} is distilled, and {model.name} is not. Training undoes a distillation, and "
            "samples would get too many steps and too much guidance. To sample the file on its own "
            "schedule, name it as `model`."
        )
    if len(parts) > 1:
        warn_on_rank0(
            f"{file} also holds its own encoders, and those of {model.name} are used instead. To use its "
            "own, name the file itself as `model`."
        )
    level = expert_label(model, expert)
    if level and noise_level_in(file.name) not in (None, level):
        warn_on_rank0(
            f"{file} is taken as the {level}-noise expert, though its name says otherwise. `denoiser_file` "
            "is the high-noise one, and `second_denoiser_file` the low-noise one."
        )
