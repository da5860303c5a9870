"""Lets the same weights share a cache, whether they came as a diffusers folder or as single files.

A folder's cache keys cover its files' bytes, and those of single files their values. So where a cache was
encoded in the other form, the weights are compared once, and its keys are then taken over.
"""

import contextlib
from collections.abc import Iterable, Mapping
from typing import Any

from reelfeed.errors import ReelfeedError
from reelfeed.families.base import Model
from reelfeed.families.registry import load
from reelfeed.families.runtime.files import FileCheckpoint, hold_the_same
from reelfeed.families.runtime.hub import staying_offline
from reelfeed.storage import DiskMemo

_STAGES = ("latent", "text", "audio")
_DIGEST_LENGTH = 32  # A family may add a setting after it.


def audio_identity(model: Model) -> str:
    """A digest of the weights and settings that the latents of sound depend on."""
    return model._identity(_components(model, "audio"), "audio")


def origin_of(model: Model) -> dict[str, Any]:
    """What a manifest says of the model that encoded it."""
    origin: dict[str, Any] = {"model": model.name}
    origin |= {f"{stage}_identity": _identity(model, stage) for stage in _stages(model, _STAGES)}
    if isinstance(model.checkpoint, FileCheckpoint):
        origin["encoder_files"] = model.checkpoint.options
    if model.checkpoint.aliases:
        origin["aliases"] = dict(model.checkpoint.aliases)
    if model._release:
        origin["release"] = model._release
    return origin


def other_release(model: Model, origin: Mapping[str, Any]) -> tuple[str, str | None] | None:
    """A manifest's release and the model's, if they differ. Their shapes alone would not show that."""
    stored = origin.get("release", model._release)
    return None if stored == model._release else (stored, model._release)


def load_origin(origin: Mapping[str, Any]) -> Model:
    model = load(origin["model"], **origin.get("encoder_files", {}))
    model.checkpoint.aliases = origin.get("aliases", {})
    return model


def find_aliases(
    model: Model, origins: Iterable[Mapping[str, Any]], stages: Iterable[str] = _STAGES
) -> dict[str, str]:
    """For `model.checkpoint.aliases`: the identities under which these origins had the model's weights."""
    model.checkpoint.aliases, aliases = {}, {}
    has_files, origins = isinstance(model.checkpoint, FileCheckpoint), list(origins)
    for stage in _stages(model, stages):
        others = {
            each.get(f"{stage}_identity"): each
            for each in origins
            if has_files or "encoder_files" in each or "aliases" in each
        }
        # Even with nothing to compare, this checks the files before anything is encoded.
        own = _identity(model, stage) if others or has_files else ""
        if all(each.get(f"{stage}_identity") != own for each in origins):
            for theirs, origin in others.items():
                if theirs and _is_same(model, stage, own, theirs, origin):
                    aliases[own[:_DIGEST_LENGTH]] = theirs[:_DIGEST_LENGTH]
                    break
    return aliases


def has_vae_of(model: Model, origin: Mapping[str, Any]) -> bool:
    """Whether the model's latents are those of a manifest. True if that does not say."""
    stored = origin.get("latent_identity")
    return stored in (None, model.latent_identity()) or bool(find_aliases(model, [origin], ["latent"]))


def _stages(model: Model, stages: Iterable[str]) -> list[str]:
    return [stage for stage in stages if stage != "audio" or model.audio_components]


def _components(model: Model, stage: str) -> tuple[str, ...]:
    """Of those for sound, only the first encodes."""
    components: tuple[str, ...] = getattr(model, f"{stage}_components")
    return components[:1] if stage == "audio" else components


def _identity(model: Model, stage: str) -> str:
    return audio_identity(model) if stage == "audio" else str(getattr(model, f"{stage}_identity")())


def _is_same(model: Model, stage: str, own: str, theirs: str, origin: Mapping[str, Any]) -> bool:
    """A match is remembered, so that it outlasts the other form's files."""
    memo, pair = DiskMemo("same-weights"), "-".join(sorted([own, theirs]))
    recorded = origin.get("aliases", {}).get(own[:_DIGEST_LENGTH], "") + own[_DIGEST_LENGTH:]
    if recorded == theirs or memo.read(pair):
        return True
    with contextlib.suppress(ReelfeedError), staying_offline():  # Its files may be gone.
        other = load_origin(origin)
        is_alike = (
            own[_DIGEST_LENGTH:] == theirs[_DIGEST_LENGTH:]
            and other.denoiser_class == model.denoiser_class
            and other._encoding_settings(stage) == model._encoding_settings(stage)
            and _identity(other, stage) == theirs
        )
        components = _components(model, stage)
        if is_alike and all(hold_the_same(model.checkpoint, other.checkpoint, name) for name in components):
            memo.write(pair, b"same")
            return True
    return False
