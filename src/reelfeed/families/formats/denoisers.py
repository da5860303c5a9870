"""How a family describes the single files of its denoiser, and what such descriptions share.

Nothing here imports torch.
"""

import functools
import pkgutil
import statistics
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from reelfeed.errors import ReelfeedError
from reelfeed.families.formats.parts import Part
from reelfeed.families.formats.renaming import Converter
from reelfeed.families.formats.slots import HasSlots, Network, Slot, field_width

Sizes = dict[str, Any]
Fit = tuple[tuple[str, ...], Sizes]
"""The families or sizes that have such a denoiser, and the arguments of its class that the file gives."""

# Relatives that no family trains, by a tensor that only they have.
_RELATIVES = {
    r"vace_": "Wan VACE",
    r".*(emb_pos|image_embedder\.pos_embed)$": "Wan's first-and-last-frame model",
    r"face_adapter\.": "Wan Animate",
    r"casual_audio_encoder\.": "Wan S2V",
    r"(ref_conv|control_adapter)\.": "Wan Fun",
    r"time_r_in\.": "a step-distilled or super-resolution HunyuanVideo 1.5",
    r"time_text_embed\.addition_t_embedding\.": "Qwen-Image-Layered",
    r"siglip_embedder\.": "Z-Image Omni",
    r"dec_net\.": "a Z-Image that draws pixels without a VAE",
    r"controlnet_|control_layers\.": "a ControlNet",
}


class DenoiserFormat(NamedTuple):
    """Each tensor is looked for under its original name and under diffusers'.

    Attributes:
        kind: The architecture's name in messages.
        marks: For each spelling of its names, a few tensors that tell it from others, as in `kinds.py`.
        read_sizes: Reads a denoiser of this kind from its shapes, or raises `unsupported`.
        slots: By component, the VAE and the encoders that a model takes.
        convert: From the original names to diffusers'. By default, diffusers' converter for the module.
        lora_words: If `convert` works on single layers, other trainers' LoRAs go through it. This is then a
            pattern for the original names of modules that have underscores in them.
        idle: Weights that some files have and no program reads.
    """

    kind: str
    marks: tuple[str, ...]
    read_sizes: Callable[[Part], Fit]
    slots: Callable[[HasSlots], dict[str, Slot]]
    convert: Converter | None = None
    lora_words: str = ""
    idle: tuple[str, ...] = ()


@functools.cache
def formats_by_class() -> Mapping[str, DenoiserFormat]:
    """By the denoiser's class. The families lie above this package, so the registry is called by name."""
    formats: Mapping[str, DenoiserFormat] = pkgutil.resolve_name("reelfeed.families.registry:file_formats")()
    return formats


def format_of(part: Part) -> DenoiserFormat | None:
    """None unless it is the denoiser of a built-in family."""
    fitting = (each for each in formats_by_class().values() if each.kind == part.kind)
    return next(fitting, None) if part.role == "denoiser" else None


def slots_of(model: HasSlots) -> dict[str, Slot]:
    """By component. It is empty for an architecture that is not built in."""
    if not (known := formats_by_class().get(model.denoiser_class)):
        return {}
    slots = known.slots(model)
    if width := field_width(model, "image_embeds"):
        slots["image_encoder"] = Slot("CLIPVisionModel", {"": Network("image encoder", "CLIP", width)})
    return slots


def read_denoiser(part: Part) -> Fit:
    for pattern, relative in _RELATIVES.items():
        if part.has(pattern):
            raise unsupported(part, relative)
    if not (known := format_of(part)):
        raise unsupported(part, part.kind)
    try:
        return known.read_sizes(part)
    except (ValueError, TypeError, IndexError, ZeroDivisionError):
        raise unsupported(part, f"a relative of {part.kind} with tensors of other shapes") from None


def is_miniature(part: Part) -> bool:
    """Whether it is as narrow as the tiny models, whose settings then fill in what shapes cannot tell."""
    matrices = [shape for name, shape in part.shapes.items() if len(shape) == 2 and name.endswith(".weight")]
    return statistics.median(map(min, matrices)) <= 128


def scheduler_marks(part: Part) -> dict[str, Any]:
    """What an SDXL file says of its noise schedule, in empty tensors that ComfyUI looks for."""
    if "v_pred" not in part.marks:
        return {}
    return {"prediction_type": "v_prediction", "rescale_betas_zero_snr": "ztsnr" in part.marks}


def has_clean_sources(part: Part) -> bool:
    """Whether it has the empty tensor by which ComfyUI knows Qwen-Image-Edit 2511."""
    return "__index_timestep_zero__" in part.shapes


def unsupported(part: Part, relative: str) -> ReelfeedError:
    return ReelfeedError(
        f"{part.path} holds {relative}, which no family trains. Use the file of a known family."
    )


def head_sizes(width: int, head_width: int) -> Sizes:
    return {"num_attention_heads": width // head_width, "attention_head_dim": head_width}


def joint_block_sizes(part: Part, width: int) -> Sizes:
    norms = ("img_attn.norm.query_norm.scale", "img_attn.norm.query_norm.weight", "img_attn_q_norm.weight")
    (head_width,) = part.shape(
        *(f"double_blocks.0.{name}" for name in norms), "transformer_blocks.0.attn.norm_q.weight"
    )
    return {"num_layers": part.count("double_blocks|transformer_blocks"), **head_sizes(width, head_width)}


def guided_block_sizes(part: Part, unguided: str) -> Sizes:
    if not part.has(r"guidance_in\.|time_text_embed\.guidance_embedder\."):
        raise unsupported(part, unguided)
    pooled = part.shape("vector_in.in_layer.weight", "time_text_embed.text_embedder.linear_1.weight")
    return {
        "num_single_layers": part.count("single_blocks|single_transformer_blocks"),
        "pooled_projection_dim": pooled[1],
    }
