"""Where a model's configs and weights come from. Nothing here imports torch."""

import functools
import json
import types
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Protocol

import xxhash

from reelfeed.errors import ReelfeedError
from reelfeed.families.spec import Config
from reelfeed.storage import content_hash, disk_cached, file_version

INDEX_FILE = "model_index.json"
CONFIG_FILES = ("config.json", "scheduler_config.json")
# They say who saved a config, and nothing about what it computes.
_PROVENANCE_KEYS = {"_diffusers_version", "transformers_version", "_name_or_path"}
# Pickles, other frameworks' weights, and variants such as x.fp16.safetensors, which are a last resort.
UNUSED_FILES = (
    *("*.bin", "*.ckpt", "*.pt", "*.pth", "*.h5", "*.msgpack", "*.onnx*", "*.xml", "*.md", ".*"),
    *("*.*.safetensors", "*.safetensors.index.*.json"),
)
VARIANTS = ("fp16", "bf16", "fp32")


class Family(Protocol):
    """What a checkpoint without files of its own takes from a subclass of `Model`."""

    family: ClassVar[str]
    real_configs: ClassVar[Mapping[str, Config]]
    tiny_configs: ClassVar[Mapping[str, Config]]

    @classmethod
    def build_tiny(cls) -> Any: ...


class Checkpoint(ABC):
    """A pipeline in diffusers' layout: `model_index.json`, and one subfolder per component."""

    # Configs that the family itself states, so that a spec needs no file.
    declared_configs: Mapping[str, Config] | None = None

    commit: str | None = None  # of the hub's repository, once anything was fetched from it

    # For an identity of its components, that which a cache has for the same weights in another form.
    aliases: Mapping[str, str] = types.MappingProxyType({})

    @abstractmethod
    def folder(self, components: Sequence[str] = ()) -> Path:
        """A local folder that holds every config, and all files of these components."""

    @functools.cached_property
    def configs(self) -> Mapping[str, Config]:
        """Each component's config, and the pipeline's under "model_index"."""
        folder = self.folder()
        if not (folder / INDEX_FILE).is_file():
            raise ReelfeedError(
                f"{folder} has no {INDEX_FILE}, so it is not a diffusers pipeline. Name the folder that "
                "holds that file; on the hub, such a checkpoint's name often ends in -Diffusers."
            )
        found = {
            path.parent.name: read_json(path) for name in CONFIG_FILES for path in folder.glob(f"*/{name}")
        }
        return {**found, "model_index": read_json(folder / INDEX_FILE)}

    @property
    def known_configs(self) -> Mapping[str, Config]:
        """Enough of `configs` to build the denoiser, with no download if the family states them."""
        return self.declared_configs or self.configs

    def denoiser_path(self, expert: str) -> Path:
        """The folder or the single file of an expert's weights."""
        name = self.denoiser_folder(expert)
        return self.folder([name]) / name

    def denoiser_folder(self, expert: str) -> str:
        """LTX-2.5 has a distilled denoiser under the usual name, and the one to train beside it."""
        return f"{expert}_full" if f"{expert}_full" in self.known_configs else expert

    def identity(self, components: Sequence[str], settings: str) -> str:
        """A digest of the components' content, which is the same wherever they are copied."""
        folder = self.folder(components)
        digest = xxhash.xxh3_128(settings.encode())
        for component in components:
            for path in used_files(folder / component):
                digest.update(f"{component}/{path.name}:{_file_digest(path)}\n".encode())
        return digest.hexdigest()


class FolderCheckpoint(Checkpoint):
    def __init__(self, path: Path) -> None:
        self._path = path

    def folder(self, components: Sequence[str] = ()) -> Path:
        for component in components:
            if not (self._path / component).is_dir():
                raise ReelfeedError(
                    f"{self._path} has no {component} folder, which this step needs. "
                    "Copy it from the original checkpoint."
                )
        return self._path


class RandomCheckpoint(Checkpoint):
    """Configs with no files: by default, those of the family's default checkpoint."""

    def __init__(self, family: type[Family], configs: Mapping[str, Config] | None = None) -> None:
        self._family = family.family
        self.declared_configs = self.configs = configs or family.real_configs

    def folder(self, components: Sequence[str] = ()) -> Path:
        raise ReelfeedError(
            f"random:{self._family} is only a denoiser, for benchmarks on synthetic latents. "
            f"To encode or decode, use {self._family} or tiny:{self._family}."
        )


def variant_files(variant: str) -> tuple[str, ...]:
    return f"*.{variant}.safetensors", f"*.{variant}-*.safetensors", f"*.safetensors.index.{variant}.json"


def find_variant(component: Path) -> str | None:
    """The variant that stands in for plain weights, if a component's folder has none."""
    weights = list(component.glob("*.safetensors"))
    if not all(any(map(path.match, UNUSED_FILES)) for path in weights):
        return None
    return next(
        (name for name in VARIANTS for path in weights if any(map(path.match, variant_files(name)))), None
    )


def used_files(component: Path) -> list[Path]:
    """The files of a component's folder that loading reads."""
    wanted = variant_files(variant) if (variant := find_variant(component)) else ()
    return [
        path
        for path in sorted(component.iterdir())
        if path.is_file() and (not any(map(path.match, UNUSED_FILES)) or any(map(path.match, wanted)))
    ]


def weight_files(component: Path, stem: str = "*") -> list[Path]:
    """The files that hold a component's weights. Those that its index lists may be missing."""
    files = [path for path in used_files(component) if path.match(f"{stem}.*")]
    for index in (path for path in files if ".safetensors.index." in path.name):
        try:
            return sorted({component / name for name in read_json(index)["weight_map"].values()})
        except (KeyError, TypeError, AttributeError) as error:
            raise ReelfeedError(f"{index} cannot be read ({error}). Copy or download it again.") from None
    return [path for path in files if path.suffix == ".safetensors"]


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise ReelfeedError(f"{path} cannot be read ({error}). Copy or download it again.") from None


def _file_digest(path: Path) -> str:
    if path.name in CONFIG_FILES:
        config = {key: value for key, value in read_json(path).items() if key not in _PROVENANCE_KEYS}
        return xxhash.xxh3_128_hexdigest(json.dumps(config, sort_keys=True).encode())

    # Weights run to tens of gigabytes, so their digests are remembered.
    key = (str(path.resolve()), file_version(str(path)))
    return disk_cached("weight-digests", key, lambda: content_hash(str(path), key[1])).hex()
