"""Makes models from single files: tells the family, pairs Wan 2.2's experts and places the encoders."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from reelfeed.errors import SettingsError
from reelfeed.families.base import Model
from reelfeed.families.formats import denoisers
from reelfeed.families.formats.encoders import Encoder, config_of, describe, slots_of
from reelfeed.families.formats.parts import OPTIONS, Part, read_parts
from reelfeed.families.runtime.checkpoints import Checkpoint
from reelfeed.families.runtime.files import FileCheckpoint
from reelfeed.families.runtime.hub import HubCheckpoint
from reelfeed.families.runtime.tiny import TinyCheckpoint
from reelfeed.families.settings import EncoderFiles
from reelfeed.families.spec import Config

# Relatives with the very same tensors as a family's, by a word of their files' names.
_LOOKALIKES = {
    "flux-dev": ("kontext", "FLUX.1 Kontext"),
    "qwen-image": ("edit", "Qwen-Image-Edit"),
    "hunyuan-video": ("i2v|image_to_video", "HunyuanVideo's image-to-video model"),
    "hunyuan-video-1.5": ("i2v", "HunyuanVideo 1.5's image-to-video model"),
}
# FLUX's own repository is gated, and these have the same tokenizers.
_OPEN_TOKENIZERS = {"flux-dev": {"tokenizer": "sdxl", "tokenizer_2": "mochi-1"}}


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
    family, hub_id, configs = find_release(named or _choose(path, candidates))
    # A user's subclass that keeps its parent's configs has its parent's denoiser.
    if all(family.real_configs is not find_release(each).family.real_configs for each in candidates):
        raise SettingsError(
            f"{path} holds a denoiser of {' or '.join(candidates)}, and not of {named}. Correct `model`."
        )

    base: Checkpoint = HubCheckpoint(hub_id, configs)
    lenders = _OPEN_TOKENIZERS.get(family.family, {})
    borrowed = {
        name: (HubCheckpoint(find_release(lender).hub_id), "tokenizer") for name, lender in lenders.items()
    }
    if denoisers.is_miniature(denoiser):
        base, borrowed = TinyCheckpoint(family), {}
        configs = {**family.tiny_configs, "scheduler": configs["scheduler"]}
    first = family.denoiser_components[0]
    own = {
        **configs,
        **{expert: {**configs[first], **sizes} for expert in family.denoiser_components},
        "scheduler": {**configs["scheduler"], **denoisers.scheduler_marks(denoiser)},
    }
    checkpoint = FileCheckpoint(base, own, _experts(path, family), borrowed)
    model = family(f"{named}:{path}" if named else str(path), checkpoint)
    checkpoint.encoders = _place(model, [part for part in parts if part.role != "denoiser"])
    return model


def with_encoders(model: Model, files: EncoderFiles) -> Model:
    """The same model, with these files in place of its own VAE and encoders."""
    given = files.encoder_files
    if not given:
        return model
    placed: dict[str, Encoder] = {}
    for role, option in OPTIONS.items():
        paths: Any = given.get(option, ())
        for path in [paths] if isinstance(paths, str) else paths:
            parts = [part for part in read_parts(Path(path), option, role) if part.role == role]
            for name, encoder in _place(model, parts).items():
                if placed.setdefault(name, encoder).part.path != encoder.part.path:
                    raise SettingsError(
                        f"{placed[name].part.path} and {path} both hold {encoder.slot}. Give one."
                    )
    before = model.checkpoint
    checkpoint = before.copy() if isinstance(before, FileCheckpoint) else FileCheckpoint(before)
    checkpoint.encoders, checkpoint.options = checkpoint.encoders | placed, checkpoint.options | given
    return type(model)(model.name, checkpoint)


def _choose(path: Path, candidates: tuple[str, ...]) -> str:
    """The family or size. Where the tensors leave a choice, the file's name may settle it."""
    name, family = path.name.lower(), candidates[0]
    if len(candidates) > 1:
        versions = set(re.findall(r"wan[ _-]?(?:video_?)?2[._-]?([12])(?!\d)", name))
        if not versions and denoisers.noise_level_in(path.name):
            versions = {"2"}
        if len(versions) != 1:
            raise SettingsError(
                f"{path} holds Wan 2.1 or one of Wan 2.2's experts. Their tensors are alike, and its name "
                f"does not say which. Put its family before it in `model`: {candidates[0]}:{path} or "
                f"{candidates[1]}:{path}"
            )
        return candidates[int(versions.pop()) - 1]
    word, relative = _LOOKALIKES.get(family, ("(?!)", ""))
    if re.search(rf"(?<![a-z])({word})(?![a-z])", name):
        raise SettingsError(
            f"By its name, {path} holds {relative}, which no family trains. Its tensors are like those of "
            f"{family}. To train it as that all the same, give `model` as {family}:{path}"
        )
    other_size = {"wan2.1-i2v": "720p", "hunyuan-video-1.5": "480p"}.get(family)
    return f"{family}-{other_size}" if other_size and other_size in name else family


def _experts(path: Path, family: type[Model]) -> dict[str, Path]:
    """Of two, the file is the high-noise one unless its name says low. The other is found by its name."""
    if len(family.denoiser_components) == 1:
        return {family.denoiser_components[0]: path}
    level = denoisers.noise_level_in(path.name)
    own, other = family.denoiser_components[:: -1 if level == "low" else 1]
    twin = path.with_name(denoisers.other_experts_name(path.name))
    return {own: path, other: twin} if level and twin.is_file() else {own: path}


def _place(model: Model, parts: list[Part]) -> dict[str, Encoder]:
    slots, placed = slots_of(model.denoiser_class, model.spec), {}
    for part in parts:
        name = next((name for name, slot in slots.items() if slot.takes(part)), None)
        if name is None:
            wanted = " and ".join(str(slot) for slot in slots.values() if slot.role == part.role)
            remedy = f"It takes {wanted}." if wanted else f"Leave `{OPTIONS[part.role]}` out."
            raise SettingsError(
                f"{part.path} holds {describe(part)}, which {model.family} does not take. {remedy}"
            )
        config = config_of(part, slots[name], model.real_configs["vae"], model.tiny_configs["vae"])
        placed[name] = Encoder(part, slots[name], config)
    return placed
