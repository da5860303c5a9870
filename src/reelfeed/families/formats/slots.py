"""A model's places for VAEs and encoders, and what in a file fits them. Nothing here imports torch."""

from collections.abc import Mapping
from typing import ClassVar, NamedTuple, Protocol

from reelfeed.families.formats.parts import Part, Role
from reelfeed.families.spec import Config, ModelSpec


class Network(NamedTuple):
    """`width` is that of an encoder's states or a VAE's latents, and 0 for other roles."""

    role: Role
    kind: str
    width: int = 0

    def __str__(self) -> str:
        size = f" with {self.width} latent channels" if self.role == "VAE" else f" of width {self.width}"
        return f"the {self.kind} {self.role}{size if self.width else ''}"


class Slot(NamedTuple):
    """A component that files can fill. `pieces` are its networks, by the submodule that each one fills."""

    class_name: str
    pieces: Mapping[str, Network]

    def __str__(self) -> str:
        return str(next(iter(self.pieces.values())))

    @property
    def role(self) -> Role:
        return next(iter(self.pieces.values())).role

    @property
    def kind(self) -> str:
        return next(iter(self.pieces.values())).kind

    def piece_for(self, part: Part) -> str | None:
        fitting = [name for name, network in self.pieces.items() if network == network_of(part)]
        if part.role == "connector":  # Only their prefixes tell the picture's from the sound's.
            fitting = [name for name in fitting if name.startswith("audio") == ("audio" in part.prefix)]
        return fitting[0] if fitting else None


class Encoder(NamedTuple):
    """A component in files. `parts` has the keys of `slot.pieces`, or some of them, in that order."""

    parts: Mapping[str, Part]
    slot: Slot
    config: Config

    @property
    def part(self) -> Part:
        return next(iter(self.parts.values()))

    @property
    def is_whole(self) -> bool:
        return len(self.parts) == len(self.slot.pieces)


class _HasConfigs(Protocol):
    @property
    def known_configs(self) -> Mapping[str, Config]: ...


class HasSlots(Protocol):
    """The part of a `Model` that says what it takes."""

    denoiser_class: ClassVar[str]
    pipeline_class: ClassVar[str]
    real_configs: ClassVar[Mapping[str, Config]]

    @property
    def checkpoint(self) -> _HasConfigs: ...

    @property
    def spec(self) -> ModelSpec: ...


def network_of(part: Part) -> Network:
    return Network(part.role, part.kind, width_of(part))


def width_of(part: Part) -> int:
    if part.role == "image encoder":
        return part.shape("embeddings.class_embedding")[-1]
    if part.role == "VAE":
        first = ("conv_in", "conv_in.conv", "conv1", "blocks.0.0")
        return part.shape(*(f"decoder.{layer}.weight" for layer in first))[1]
    return vocabulary_of(part)[1] if part.role == "text encoder" else 0


def vocabulary_of(part: Part) -> tuple[int, ...]:
    tables = ["shared", "encoder.embed_tokens", "embed_tokens", "token_embedding"]
    tables += ["embeddings.token_embedding", "text_model.embeddings.token_embedding"]
    return part.shape(*(f"{table}.weight" for table in tables))


def field_width(model: HasSlots, name: str = "text_embeds") -> int:
    """The last size of one of the model's fields of text or conditions, or 0 if it has no such field."""
    shape = {**model.spec.text_shapes, **model.spec.condition_shapes}.get(name)
    return shape[-1] if shape else 0


def vae_slot(kind: str, class_name: str, channels: int) -> Slot:
    return Slot(class_name, {"": Network("VAE", kind, channels)})


def text_slot(kind: str, class_name: str, width: int) -> Slot:
    return Slot(class_name, {"": Network("text encoder", kind, width)})
