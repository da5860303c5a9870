"""The VAEs and encoders that each family takes, and what in a file fits them. Nothing here imports torch."""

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


def slots_of(model: HasSlots) -> dict[str, Slot]:
    """By component. It is empty for an architecture that is not built in."""
    spec = model.spec
    widths = {
        name: shape[-1] for name, shape in {**spec.text_shapes, **spec.condition_shapes}.items() if shape
    }
    states, pooled, channels = (
        widths.get("text_embeds", 0),
        widths.get("pooled_embeds", 0),
        spec.latent_channels,
    )
    t5, clip = _text("T5", "T5EncoderModel", states), _text("CLIP", "CLIPTextModel", pooled)
    qwen, image_vae = _text("Qwen2.5-VL", "Qwen2_5_VLTextModel", states), _vae("SDXL or FLUX.1", "", channels)
    qwen_vae = _vae("Wan", "QwenImage", channels)

    match model.denoiser_class:
        case "WanTransformer3DModel":
            in_order = [_vae("Wan", "Wan", channels), _text("UMT5", "UMT5EncoderModel", states)]
        case "HunyuanVideoTransformer3DModel":
            in_order = [
                _vae("HunyuanVideo", "HunyuanVideo", channels),
                _text("Llama", "LlamaModel", states),
                clip,
            ]
        case "HunyuanVideo15Transformer3DModel":
            glyphs = _text("T5", "T5EncoderModel", widths.get("glyph_embeds", 0))
            in_order = [_vae("HunyuanVideo 1.5", "HunyuanVideo15", channels), qwen, glyphs]
        case "MochiTransformer3DModel":
            in_order = [_vae("Mochi", "Mochi", channels), t5]
        case "FluxTransformer2DModel":
            in_order = [image_vae, clip, t5]
        case "Flux2Transformer2DModel":  # Its latents are 2x2 cells of the VAE's, and its text three layers.
            names = (
                ("Qwen3", "Qwen3Model") if "Klein" in model.pipeline_class else ("Mistral 3", "MistralModel")
            )
            in_order = [_vae("FLUX.2", "Flux2", channels // 4), _text(*names, states // 3)]
        case "ZImageTransformer2DModel":
            in_order = [image_vae, _text("Qwen3", "Qwen3Model", states)]
        case "Krea2Transformer2DModel":
            in_order = [qwen_vae, _text("Qwen3-VL", "Qwen3VLTextModel", states)]
        case "QwenImageTransformer2DModel" if "Edit" in model.pipeline_class:
            pieces = {"language_model": qwen.pieces[""], "visual": Network("vision tower", "Qwen2.5-VL")}
            in_order = [qwen_vae, Slot("Qwen2_5_VLModel", pieces)]
        case "QwenImageTransformer2DModel":
            in_order = [qwen_vae, qwen]
        case "UNet2DConditionModel":
            larger = _text("CLIP", "CLIPTextModelWithProjection", pooled)
            in_order = [image_vae, _text("CLIP", "CLIPTextModel", states - pooled), larger]
        case "LTX2VideoTransformer3DModel":
            return _ltx2({**model.real_configs, **model.checkpoint.known_configs})
        case _:
            return {}
    slots = dict(zip(("vae", "text_encoder", "text_encoder_2"), in_order, strict=False))
    if "image_embeds" in widths:
        slots["image_encoder"] = Slot(
            "CLIPVisionModel", {"": Network("image encoder", "CLIP", widths["image_embeds"])}
        )
    return slots


def _vae(kind: str, class_suffix: str, channels: int) -> Slot:
    return Slot(f"AutoencoderKL{class_suffix}", {"": Network("VAE", kind, channels)})


def _text(kind: str, class_name: str, width: int) -> Slot:
    return Slot(class_name, {"": Network("text encoder", kind, width)})


def _ltx2(configs: Mapping[str, Config]) -> dict[str, Slot]:
    """Version 2.5 has the shapes of 2.3 in all but its denoiser and its text encoder."""
    connectors = configs["connectors"]
    version = "LTX-2.3" if connectors.get("per_modality_projections") else "LTX-2.0"
    has_gemma3 = configs["transformer"].get("ff_bias", True)
    gemma = ("Gemma 3", "Gemma3TextModel") if has_gemma3 else ("Gemma 4", "Gemma4UnifiedTextModel")
    blocks, vocoder = Network("connector", "LTX-2"), configs["vocoder"]["_class_name"]
    return {
        "vae": _vae(version, "LTX2Video", configs["vae"]["latent_channels"]),
        "audio_vae": _vae("LTX-2 audio", "LTX2Audio", configs["audio_vae"]["latent_channels"]),
        "vocoder": Slot(vocoder, {"": Network("vocoder", "LTX-2.3" if "BWE" in vocoder else "LTX-2.0")}),
        "text_encoder": _text(*gemma, connectors["caption_channels"]),
        "connectors": Slot(
            "LTX2TextConnectors",
            {"video_connector": blocks, "audio_connector": blocks, "": Network("projection", version)},
        ),
    }
