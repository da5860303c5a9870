"""A checkpoint whose components come from single files, and the rest from another checkpoint."""

import collections
import copy
import functools
import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import xxhash

from reelfeed.errors import SettingsError
from reelfeed.families.formats.parts import Part
from reelfeed.families.formats.slots import Encoder
from reelfeed.families.runtime.checkpoints import Checkpoint
from reelfeed.families.spec import Config
from reelfeed.storage import disk_cached, file_version

if TYPE_CHECKING:
    import torch


class FileCheckpoint(Checkpoint):
    """`base` has the components that no file gives, such as tokenizers.

    Attributes:
        denoisers: By expert, if the model itself is a file. Its denoisers then never come from `base`.
        encoders: By component.
        options: The encoders' files as they were given, by option.
        borrowed: For a component that is taken from another checkpoint than `base`: that, and its name there.
    """

    def __init__(
        self,
        base: Checkpoint,
        own_configs: Mapping[str, Config] | None = None,
        denoisers: Mapping[str, Path] | None = None,
        borrowed: Mapping[str, tuple[Checkpoint, str]] | None = None,
    ) -> None:
        self.base, self._own_configs = base, own_configs
        self.denoisers, self.borrowed = denoisers or {}, borrowed or {}
        self.encoders: dict[str, Encoder] = {}
        self.options: dict[str, Any] = {}
        self.declared_configs = own_configs or base.declared_configs

    @property
    def commit(self) -> str | None:  # type: ignore[override]
        return None if self.denoisers else self.base.commit

    @property
    def configs(self) -> Mapping[str, Config]:
        others = {
            name: each for name, each in (self._own_configs or self.base.configs).items() if name != "vae"
        }
        return _WithVae(others, self._vae_config)

    @property
    def known_configs(self) -> Mapping[str, Config]:
        return self._own_configs or self.base.known_configs

    def copy(self) -> Self:
        return copy.copy(self)

    def folder(self, components: Sequence[str] = ()) -> Path:
        """That of `base`. Components that are borrowed are fetched too, and lie elsewhere."""
        origins = [origin for name in components if (origin := self.origin(name))]
        folders = [lender.folder([name]) for lender, name in origins if lender is not self.base]
        own = [name for lender, name in origins if lender is self.base]
        return folders[0] if folders and not own else self.base.folder(own)

    def origin(self, component: str) -> tuple[Checkpoint, str] | None:
        if component in self.encoders or component in self.denoisers or self.tokenizer_part(component):
            return None
        return self.borrowed.get(component, (self.base, component))

    def tokenizer_part(self, component: str) -> Part | None:
        """The text encoder whose file holds this tokenizer."""
        encoder = self.encoders.get(component.replace("tokenizer", "text_encoder"))
        has_own = "tokenizer" in component and encoder and encoder.part.tokenizer
        return encoder.part if encoder and has_own else None

    def denoiser_path(self, expert: str) -> Path:
        if not self.denoisers:
            return self.base.denoiser_path(expert)
        if expert not in self.denoisers:
            level, option = (
                ("low", "second_denoiser_file") if expert.endswith("_2") else ("high", "denoiser_file")
            )
            (file,) = self.denoisers.values()
            raise SettingsError(
                f"{file} is one of two experts, and no file beside it is named like it for {level} noise. "
                f"Give that one as `{option}`. Without it, you can only train the other, with `experts` and "
                "no prompt."
            )
        return self.denoisers[expert]

    def identity(self, components: Sequence[str], settings: str) -> str:
        if all(self.origin(name) == (self.base, name) for name in components):
            return self.base.identity(components, settings)
        digests = [f"{name}:{self._digest(name)}" for name in components]
        return xxhash.xxh3_128_hexdigest("\n".join([settings, *digests]).encode())

    def load(self, component: str, device: "torch.device", dtype: "torch.dtype") -> Any:
        from reelfeed.families.runtime.components import load_components  # First: it names a missing extra.

        if origin := self.origin(component):
            return load_components(origin[0], [origin[1]], device, dtype)[origin[1]]
        from reelfeed.families.runtime import encoder_files, tokenizer_files

        if part := self.tokenizer_part(component):
            return tokenizer_files.load_tokenizer(part)
        encoder = self.encoders[component]
        rest = None if encoder.is_whole else self.base.folder([component]) / component
        return encoder_files.load_encoder(encoder, device, dtype, rest)

    def _digest(self, component: str) -> str:
        """Of what a component holds. For a file or a tokenizer, it does not depend on how that is stored."""
        if encoder := self.encoders.get(component):
            settings = json.dumps([encoder.slot.class_name, encoder.config], sort_keys=True)
            rest = "" if encoder.is_whole else self.base.identity([component], "")
            return settings + _weights_digest(encoder) + rest
        if part := self.tokenizer_part(component):
            key: object = _version(part)
        else:
            checkpoint, name = self.origin(component) or (self.base, component)
            key = checkpoint.identity([name], "")
            if "tokenizer" not in component:
                return key

        def digest() -> bytes:
            import torch

            tokenizer = self.load(component, torch.device("cpu"), torch.float32)
            from reelfeed.families.runtime.tokenizer_files import tokenizer_digest

            return tokenizer_digest(tokenizer)

        return disk_cached("tokenizer-digests", key, digest).hex()

    def _vae_config(self) -> Config:
        return self.encoders["vae"].config if "vae" in self.encoders else self.base.configs["vae"]


def hold_the_same(first: Checkpoint, second: Checkpoint, component: str) -> bool:
    """Whether a component computes the same in both, be it from a file or from a folder."""
    both = [each if isinstance(each, FileCheckpoint) else FileCheckpoint(each) for each in (first, second)]
    in_folder, in_file = sorted(both, key=lambda each: component in each.encoders)
    if component in in_folder.encoders or component not in in_file.encoders:
        return in_folder._digest(component) == in_file._digest(component)
    from reelfeed.families.runtime.encoder_files import has_config_of, weights_digest

    encoder, folder = in_file.encoders[component], in_folder.folder([component]) / component
    if not encoder.is_whole or not has_config_of(encoder, folder):
        return False
    key = in_folder._digest(component), encoder.slot, encoder.config
    return disk_cached(
        "value-digests", key, lambda: weights_digest(encoder, folder)
    ).hex() == _weights_digest(encoder)


def _version(part: Part) -> tuple[str, ...]:
    return str(part.path.resolve()), file_version(str(part.path)), part.prefix


def _weights_digest(encoder: Encoder) -> str:
    def digest() -> bytes:
        from reelfeed.families.runtime.encoder_files import weights_digest

        return weights_digest(encoder)

    key = [*map(_version, encoder.parts.values())], encoder.slot
    return disk_cached("value-digests", key, digest).hex()


class _WithVae(collections.UserDict[str, Config]):
    """The VAE's config may take a download, so it is found only for those who ask."""

    def __init__(self, others: Mapping[str, Config], find: Callable[[], Config]) -> None:
        super().__init__(others)
        self._find = functools.cache(find)

    def __missing__(self, name: str) -> Config:
        if name != "vae":
            raise KeyError(name)
        return self._find()
