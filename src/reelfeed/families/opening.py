"""Makes models from single files: tells the family and its size, and finds the files that go together."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from reelfeed.errors import SettingsError
from reelfeed.families.base import Model
from reelfeed.families.formats import denoisers, file_names
from reelfeed.families.formats.kinds import read_parts
from reelfeed.families.formats.parts import OPTIONS, Part
from reelfeed.families.placing import place
from reelfeed.families.runtime.checkpoints import Checkpoint
from reelfeed.families.runtime.files import FileCheckpoint
from reelfeed.families.runtime.hub import HubCheckpoint
from reelfeed.families.runtime.tiny import TinyCheckpoint
from reelfeed.families.settings import EncoderFiles
from reelfeed.families.spec import Config

# The repositories of FLUX.1 and of the larger klein are gated, and these have the same tokenizers.
_OPEN_TOKENIZERS = {
    "flux-dev": {"tokenizer": "sdxl", "tokenizer_2": "mochi-1"},
    "flux2-klein": {"tokenizer": "flux2-klein"},
}


class Release(NamedTuple):
    """A checkpoint on the hub whose configs are known without it."""

    family: type[Model]
    hub_id: str
    configs: Mapping[str, Config]


def open_file(path: Path, named: str | None, find_release: Callable[[str], Release]) -> Model:
    """The model whose denoiser is in this file. `named` is the family or size that the user says it has."""
    parts = read_parts(path, "model", "denoiser")
    denoiser = next(part for part in parts if part.role == "denoiser")
    candidates, sizes = denoisers.read_denoiser(denoiser)
    family, hub_id, configs = _release_of(path, candidates, named, find_release)

    base: Checkpoint = HubCheckpoint(hub_id, configs)
    lenders = {
        name: find_release(each).hub_id for name, each in _OPEN_TOKENIZERS.get(family.family, {}).items()
    }
    borrowed = {
        name: (HubCheckpoint(lender), "tokenizer") for name, lender in lenders.items() if lender != hub_id
    }
    if denoisers.is_miniature(denoiser):
        base, borrowed = TinyCheckpoint(family), {}
        configs = _for_miniature(family, configs)
    first = family.denoiser_components[0]
    changes = {
        **{expert: {**configs[first], **sizes} for expert in family.denoiser_components},
        "scheduler": denoisers.scheduler_marks(denoiser),
        **({} if named else file_names.distillation_marks(path, family.family)),
    }
    own = {**configs, **{name: {**configs.get(name, {}), **each} for name, each in changes.items()}}
    own.pop("transformer_full", None)  # LTX-2.5's repository has two denoisers, and the file is one of them.
    checkpoint = FileCheckpoint(base, own, _experts(path, family), borrowed)
    model = family(f"{named}:{path}" if named else str(path), checkpoint)
    checkpoint.encoders = place(model, [part for part in parts if part.role != "denoiser"], {})
    return model


def with_encoders(model: Model, files: EncoderFiles) -> Model:
    """The same model, with these files in place of its own VAE and encoders."""
    given = files.encoder_files
    if not given:
        return model
    parts: list[Part] = []
    for option, value in given.items():
        role = next(role for role, its_option in OPTIONS.items() if its_option == option)
        for path in map(Path, [value] if isinstance(value, str) else value):
            parts += [part for part in read_parts(path, option, role) if OPTIONS[part.role] == option]
    before = model.checkpoint
    checkpoint = before.copy() if isinstance(before, FileCheckpoint) else FileCheckpoint(before)
    checkpoint.encoders = place(model, [*parts, *_sound_beside(parts)], checkpoint.encoders)
    checkpoint.options = checkpoint.options | given
    return type(model)(model.name, checkpoint)


def _sound_beside(parts: list[Part]) -> list[Part]:
    """`vae_file` names one file, so that of LTX-2's sound is found by the name of its picture's."""
    vaes = [part for part in parts if part.role == "VAE"]
    if len(vaes) == 1 and vaes[0].kind.startswith("LTX-2."):
        twin = vaes[0].path.with_name(file_names.audio_vaes_name(vaes[0].path.name))
        if twin != vaes[0].path and twin.is_file():
            return read_parts(twin, "vae_file", "VAE")
    return []


def _release_of(
    path: Path, fitting: tuple[str, ...], named: str | None, find: Callable[[str], Release]
) -> Release:
    """Of the families and sizes that fit the tensors, the one that the user or else the file's name says."""
    if named is None:
        return find(file_names.choose(path, fitting))
    release = find(named)
    # A user's subclass that keeps its parent's configs has its parent's denoiser.
    own = [each for each in fitting if find(each).family.real_configs is release.family.real_configs]
    sizes = [each for each in own if find(each).family.family != each]
    if sizes and named == find(sizes[0]).family.family:  # The family's name leaves the size open.
        return find(file_names.choose_size(path, sizes))
    is_other_size = named != release.family.family and sizes and named not in sizes
    if not own or is_other_size:
        raise SettingsError(
            f"{path} holds a denoiser of {' or '.join(fitting)}, and not of {named}. Correct `model`."
        )
    return release


def _for_miniature(family: type[Model], released: Mapping[str, Config]) -> Mapping[str, Config]:
    """The tiny model's configs, with the settings in which releases of equal shapes differ."""
    configs = {**family.tiny_configs, "scheduler": released["scheduler"]}
    for component, setting in (("model_index", "is_distilled"), ("transformer", "zero_cond_t")):
        if setting in released.get(component, {}):
            configs[component] = {**configs[component], setting: released[component][setting]}
    return configs


def _experts(path: Path, family: type[Model]) -> dict[str, Path]:
    """Of two, the file is the high-noise one unless its name says low. The other is found by its name."""
    if len(family.denoiser_components) == 1:
        return {family.denoiser_components[0]: path}
    level = file_names.noise_level_in(path.name)
    own, other = family.denoiser_components[:: -1 if level == "low" else 1]
    twin = path.with_name(file_names.other_experts_name(path.name))
    return {own: path, other: twin} if level and twin.is_file() else {own: path}
