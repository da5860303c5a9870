"""Finds the family and the checkpoint that a model's name stands for."""

import os
import pkgutil
import re
from importlib import metadata
from pathlib import Path
from typing import TypeVar

from reelfeed.errors import ReelfeedError, SettingsError
from reelfeed.families.base import Model
from reelfeed.families.runtime.checkpoints import Checkpoint, FolderCheckpoint, RandomCheckpoint
from reelfeed.families.runtime.hub import HubCheckpoint
from reelfeed.families.runtime.tiny import TinyCheckpoint
from reelfeed.settings import suggest

ENTRY_POINT_GROUP = "reelfeed.families"

_BUILT_IN = {
    "wan2.1-t2v": "wan.t2v:Wan21TextToVideo",
    "wan2.1-i2v": "wan.i2v:Wan21ImageToVideo",
    "wan2.2-t2v": "wan.experts:Wan22TextToVideo",
    "wan2.2-i2v": "wan.experts:Wan22ImageToVideo",
    "wan2.2-ti2v": "wan.ti2v:Wan22TextImageToVideo",
    "hunyuan-video": "hunyuan.video:HunyuanVideo",
    "hunyuan-video-1.5": "hunyuan.video15:HunyuanVideo15",
    "mochi-1": "mochi.model:Mochi",
    "flux-dev": "flux:Flux",
    "qwen-image": "qwen_image:QwenImage",
    "sdxl": "sdxl:Sdxl",
}
# Hub checkpoints besides the defaults whose configs are stated here, so that they are planned offline.
_OTHER_SIZES = {"Wan-AI/Wan2.1-T2V-14B-Diffusers": ("wan2.1-t2v", "wan.t2v:CONFIGS_14B")}
_SMALL_FLOPS_PER_TOKEN = 3e7  # The smallest released denoiser takes ten times as many.
_registered: dict[str, type[Model]] = {}

Family = TypeVar("Family", bound=type[Model])


def register(family: Family) -> Family:
    """Adds a subclass of `Model` under its `family` name. Works as a class decorator."""
    if family.family in _BUILT_IN:
        raise SettingsError(f"{family.family!r} is a built-in family. Give {family.__name__} another name.")
    _registered[family.family] = family
    return family


def names() -> list[str]:
    """Every family's name: built in, registered, or an installed package's entry point."""
    installed = sorted(metadata.entry_points(group=ENTRY_POINT_GROUP).names)
    return list(dict.fromkeys([*_BUILT_IN, *_registered, *installed]))


def load(model: str | os.PathLike[str]) -> Model:
    """The model for a family name, hub id, diffusers folder, `tiny:<family>` or `random:<family>`.

    No weights are read yet.
    """
    name = os.fspath(model)
    prefix, _, rest = name.partition(":")
    if prefix == "tiny":
        family = find_family(rest)
        return family(name, TinyCheckpoint(family))
    if prefix == "random":
        family = find_family(rest)
        return family(name, RandomCheckpoint(family))
    if isinstance(model, str) and (name in _BUILT_IN or name in names()):
        family = find_family(name)
        return family(name, HubCheckpoint(family.default_checkpoint, family.real_configs))

    path = Path(name).expanduser()
    if path.is_dir():
        return _recognise(str(path.resolve()), FolderCheckpoint(path.resolve()))
    if path.is_file():
        raise SettingsError(
            f"The model {name!r} is a file. Name its family or a diffusers folder as the model, and give a "
            "single-file checkpoint as the denoiser's weights."
        )
    if isinstance(model, str) and name in _OTHER_SIZES and names() == list(_BUILT_IN):
        family_name, configs = _OTHER_SIZES[name]
        declared = pkgutil.resolve_name(f"reelfeed.families.{configs}")
        return find_family(family_name)(name, HubCheckpoint(name, declared))
    if isinstance(model, str) and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name):
        return _recognise(name, HubCheckpoint(name))
    raise SettingsError(f"The model {name!r} is not a family, a folder or a hub id. {suggest(name, names())}")


def is_full_size(model: Model) -> bool:
    """False for a tiny twin, and for any model that is as quick on a CPU."""
    return not model.name.startswith("tiny:") and model.spec.cost.per_token > _SMALL_FLOPS_PER_TOKEN


def find_family(name: str) -> type[Model]:
    family: type[Model]
    if name in _BUILT_IN:
        family = pkgutil.resolve_name(f"reelfeed.families.{_BUILT_IN[name]}")
    elif name in _registered:
        family = _registered[name]
    elif name in names():
        family = metadata.entry_points(group=ENTRY_POINT_GROUP)[name].load()
    else:
        raise SettingsError(f"There is no model family {name!r}. {suggest(name, names())}")
    return family


def _recognise(name: str, checkpoint: Checkpoint) -> Model:
    # A user's family may narrow a built-in one, so it is asked first.
    for family_name in sorted(names(), key=lambda candidate: candidate in _BUILT_IN):
        family = find_family(family_name)
        try:
            if family.recognises(checkpoint.configs):
                family.describe(checkpoint.configs)
                return family(name, checkpoint)
        except KeyError as missing:
            raise ReelfeedError(
                f"The configs of {name} lack {missing}, which {family_name} needs. "
                "Copy or download the checkpoint again."
            ) from None
    pipeline_class = checkpoint.configs["model_index"].get("_class_name")
    raise ReelfeedError(
        f"{name} holds a {pipeline_class} that belongs to no known family. "
        f"Use a checkpoint of one of these, or register your own family: {', '.join(names())}."
    )
