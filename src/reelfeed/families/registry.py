"""Finds the family and the checkpoint that a model's name stands for."""

import ast
import functools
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

# Hub checkpoints besides the defaults whose configs are stated here, so that they are planned offline.
_OTHER_SIZES = {"Wan-AI/Wan2.1-T2V-14B-Diffusers": ("wan2.1-t2v", "wan.t2v:CONFIGS_14B")}
_SMALL_FLOPS_PER_TOKEN = 3e7  # The smallest released denoiser takes ten times as many.
_registered: dict[str, type[Model]] = {}

Family = TypeVar("Family", bound=type[Model])


def register(family: Family) -> Family:
    """Adds a subclass of `Model` under its `family` name. Works as a class decorator."""
    if family.family in _built_in():
        raise SettingsError(f"{family.family!r} is a built-in family. Give {family.__name__} another name.")
    _registered[family.family] = family
    return family


def names() -> list[str]:
    """Every family's name: built in, registered, or an installed package's entry point."""
    installed = sorted(metadata.entry_points(group=ENTRY_POINT_GROUP).names)
    return list(dict.fromkeys([*_built_in(), *_registered, *installed]))


def load(model: str | os.PathLike[str]) -> Model:
    """Finds a model. No weights are read yet.

    Args:
        model: A family's name, a hub id or a diffusers folder. `tiny:<family>` is a miniature with random
            weights, for tests, and `random:<family>` a full-size denoiser with random weights, for timing.
            A family's name or a hub id may end in `@` and a branch, a tag or a commit.

    Returns:
        An instance of the family's subclass of `Model`.
    """
    name = os.fspath(model)
    prefix, _, rest = name.partition(":")
    if prefix == "tiny":
        family = find_family(rest)
        return family(name, TinyCheckpoint(family))
    if prefix == "random":
        family = find_family(rest)
        return family(name, RandomCheckpoint(family))
    base, *revisions = name.split("@")
    revision = revisions[-1] if revisions else ""  # A run adds the commit to the name that it was given.
    if (
        isinstance(model, str)
        and (base in _built_in() or base in names())
        and not (revision and os.path.isdir(name))
    ):
        family = find_family(base)
        return family(name, HubCheckpoint(family.default_checkpoint, family.real_configs, revision))

    path = Path(name).expanduser()
    if path.is_dir():
        return _recognise(str(path.resolve()), FolderCheckpoint(path.resolve()))
    if path.is_file():
        raise SettingsError(
            f"The model {name!r} is a file. Name its family or a diffusers folder as the model, and give a "
            "single-file checkpoint as `denoiser_file`."
        )
    if isinstance(model, str) and base in _OTHER_SIZES and names() == list(_built_in()):
        family_name, configs = _OTHER_SIZES[base]
        declared = pkgutil.resolve_name(f"reelfeed.families.{configs}")
        return find_family(family_name)(name, HubCheckpoint(base, declared, revision))
    if isinstance(model, str) and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", base):
        return _recognise(name, HubCheckpoint(base, revision=revision))
    raise SettingsError(f"The model {name!r} is not a family, a folder or a hub id. {suggest(name, names())}")


def pinned_name(model: Model) -> str:
    """A name for the very files that the model has read, even after its repository has moved on."""
    commit = model.checkpoint.commit
    return f"{model.name.removesuffix(f'@{commit}')}@{commit}" if commit else model.name


def load_again(model: str | os.PathLike[str], pinned: str) -> Model:
    """`load`, at the commit of an earlier `pinned_name` if that was of this model."""
    is_same = isinstance(model, str) and re.fullmatch(re.escape(model) + "@[0-9a-f]{40}", pinned)
    return load(pinned if is_same else model)


def is_full_size(model: Model) -> bool:
    """False for a tiny model, and for any model that is as quick on a CPU."""
    return not model.name.startswith("tiny:") and model.spec.cost.per_token > _SMALL_FLOPS_PER_TOKEN


def find_family(name: str) -> type[Model]:
    family: type[Model]
    if name in (known := _built_in() | _registered):
        family = known[name]
    elif name in names():
        family = metadata.entry_points(group=ENTRY_POINT_GROUP)[name].load()
    else:
        raise SettingsError(f"There is no model family {name!r}. {suggest(name, names())}")
    return family


@functools.cache
def _built_in() -> dict[str, type[Model]]:
    """The subclasses of `Model` that the package exports, by name."""
    stub = ast.parse(Path(__file__).with_name("__init__.pyi").read_text(encoding="utf-8"))
    exported = [
        pkgutil.resolve_name(f"reelfeed.families.{line.module}:{alias.name}")
        for line in stub.body
        if isinstance(line, ast.ImportFrom)
        for alias in line.names
    ]
    return {each.family: each for each in exported if Model in getattr(each, "__mro__", ())[1:]}


def _recognise(name: str, checkpoint: Checkpoint) -> Model:
    # A user's family may narrow a built-in one, so it is asked first.
    for family_name in sorted(names(), key=lambda candidate: candidate in _built_in()):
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
