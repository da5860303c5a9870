"""Finds the family and the checkpoint that a model's name stands for."""

import ast
import functools
import os
import pkgutil
import re
from collections.abc import Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import TypeVar

from reelfeed.errors import ReelfeedError, SettingsError
from reelfeed.families.base import Model
from reelfeed.families.flux2 import CONFIGS_9B
from reelfeed.families.formats.denoisers import DenoiserFormat
from reelfeed.families.ltx2.configs import CONFIGS_2_0, CONFIGS_2_5
from reelfeed.families.opening import Release, open_file, with_encoders
from reelfeed.families.runtime.checkpoints import Checkpoint, FolderCheckpoint, RandomCheckpoint
from reelfeed.families.runtime.hub import HubCheckpoint
from reelfeed.families.runtime.tiny import TinyCheckpoint
from reelfeed.families.settings import EncoderFiles
from reelfeed.families.spec import Config
from reelfeed.families.wan.t2v import CONFIGS_14B
from reelfeed.families.z_image import TURBO_SHIFT
from reelfeed.settings import suggest

ENTRY_POINT_GROUP = "reelfeed.families"

# Released sizes that are not their family's default: the family, the hub id, and what its configs change.
_SIZES: dict[str, tuple[str, str, Mapping[str, Config]]] = {
    "wan2.1-t2v-14b": ("wan2.1-t2v", "Wan-AI/Wan2.1-T2V-14B-Diffusers", CONFIGS_14B),
    "wan2.1-i2v-720p": (
        "wan2.1-i2v",
        "Wan-AI/Wan2.1-I2V-14B-720P-Diffusers",
        {"scheduler": {"flow_shift": 5.0}},
    ),
    "hunyuan-video-1.5-480p": (
        "hunyuan-video-1.5",
        "hunyuanvideo-community/HunyuanVideo-1.5-Diffusers-480p_t2v",
        {"scheduler": {"shift": 5.0}, "transformer": {"target_size": 640}},
    ),
    "ltx-2.0": ("ltx-2", "Lightricks/LTX-2", CONFIGS_2_0),
    "ltx-2.3": ("ltx-2", "diffusers/LTX-2.3-Diffusers", {}),
    "ltx-2.5": ("ltx-2", "Lightricks/LTX-2.5-Diffusers", CONFIGS_2_5),
    "z-image-turbo": ("z-image", "Tongyi-MAI/Z-Image-Turbo", {"scheduler": {"shift": TURBO_SHIFT}}),
    "krea-2-turbo": ("krea-2", "krea/Krea-2-Turbo", {"model_index": {"is_distilled": True}}),
    "flux2-klein-9b": ("flux2-klein", "black-forest-labs/FLUX.2-klein-base-9B", CONFIGS_9B),
    "qwen-image-edit-2509": (
        "qwen-image-edit",
        "Qwen/Qwen-Image-Edit-2509",
        {"transformer": {"zero_cond_t": False}},
    ),
}
_DEFAULT_SIZES = (
    "wan2.1-t2v-1.3b",
    "wan2.1-i2v-480p",
    "hunyuan-video-1.5-720p",
    "flux2-klein-4b",
    "qwen-image-edit-2511",
)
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


def load(
    model: str | os.PathLike[str],
    *,
    vae_file: str | os.PathLike[str] | None = None,
    text_encoder_file: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] = (),
    image_encoder_file: str | os.PathLike[str] | None = None,
) -> Model:
    """Finds a model. No weights are read yet.

    Args:
        model: The name of a family or of one of its sizes, a hub id, a diffusers folder or a safetensors
            file. `<family>:<file>` says which family a file is of. `tiny:<family>` is a miniature with random
            weights, for tests, and `random:<family>` a full-size denoiser with random weights, for timing.
            A family's name or a hub id may end in `@` and a branch, a tag or a commit.
        vae_file: A safetensors file to use in place of the model's own VAE.
        text_encoder_file: The same for one or more of its text encoders, in any order.
        image_encoder_file: The same for the image encoder of wan2.1-i2v.

    Returns:
        An instance of the family's subclass of `Model`.
    """
    files = {
        "vae_file": vae_file,
        "text_encoder_file": text_encoder_file or (),
        "image_encoder_file": image_encoder_file,
    }
    return with_encoders(_find(model), EncoderFiles.pick(files))


def _find(model: str | os.PathLike[str]) -> Model:
    name = os.fspath(model)
    prefix, _, rest = name.partition(":")
    if prefix == "tiny":
        family = find_family(rest)
        return family(name, TinyCheckpoint(family))
    if prefix == "random":
        family = find_family(rest)
        return family(name, RandomCheckpoint(family))
    is_plain = prefix in _built_in() or os.path.isabs(name)  # Listing the installed families is slow.
    releases = [*(_built_in() if is_plain else names()), *_SIZES, *_DEFAULT_SIZES]
    if rest and prefix in releases:
        return open_file(Path(os.path.abspath(os.path.expanduser(rest))), prefix, _find_release)
    base, *revisions = name.split("@")
    revision = revisions[-1] if revisions else ""  # A run adds the commit to the name that it was given.
    if isinstance(model, str) and base in releases and not (revision and os.path.isdir(name)):
        family, hub_id, configs = _find_release(base)
        return family(name, HubCheckpoint(hub_id, configs, revision))

    path = Path(name).expanduser()
    if path.is_dir():
        return _recognise(str(path.resolve()), FolderCheckpoint(path.resolve()))
    if path.is_file() or path.suffix in (".safetensors", ".sft", ".gguf", ".ckpt"):
        # Not resolved, since a link's name may say more than its target's.
        return open_file(Path(os.path.abspath(path)), None, _find_release)
    sizes = {hub_id: size for size, (_, hub_id, _) in _SIZES.items()}
    if isinstance(model, str) and base in sizes and names() == list(_built_in()):
        family, hub_id, configs = _find_release(sizes[base])
        return family(name, HubCheckpoint(hub_id, configs, revision))
    if isinstance(model, str) and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", base):
        return _recognise(name, HubCheckpoint(base, revision=revision))
    raise SettingsError(
        f"The model {name!r} is not a family, a folder or a hub id, and no file. {suggest(name, releases)}"
    )


def _find_release(name: str) -> Release:
    if name in _SIZES and name not in _registered:
        family_name, hub_id, changes = _SIZES[name]
        family = find_family(family_name)
        configs = {part: {**config, **changes.get(part, {})} for part, config in family.real_configs.items()}
        return Release(family, hub_id, {**changes, **configs})
    family = find_family(
        name.rpartition("-")[0] if name in _DEFAULT_SIZES and name not in _registered else name
    )
    return Release(family, family.default_checkpoint, family.real_configs)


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


def file_formats() -> dict[str, DenoiserFormat]:
    """By the class of the denoiser, so that they also serve a user's family that has one of these."""
    return {each.denoiser_class: each._file_format for each in _built_in().values() if each._file_format}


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
    if pipeline_class == "QwenImageEditPipeline":
        raise ReelfeedError(
            f"{name} holds the first Qwen-Image-Edit, which shows its source to the text encoder in another "
            "way than later ones do. No family trains it. Use qwen-image-edit-2511 or qwen-image-edit-2509."
        )
    raise ReelfeedError(
        f"{name} holds a {pipeline_class} that belongs to no known family. "
        f"Use a checkpoint of one of these, or register your own family: {', '.join(names())}."
    )
