"""The single files of both versions of HunyuanVideo."""

from typing import Any

from reelfeed.families.formats.denoisers import (
    DenoiserFormat,
    Fit,
    Sizes,
    guided_block_sizes,
    joint_block_sizes,
    unsupported,
)
from reelfeed.families.formats.parts import Part
from reelfeed.families.formats.renaming import Rows, Rules, at_stock_width, renamed
from reelfeed.families.formats.slots import HasSlots, Slot, field_width, text_slot, vae_slot

# ComfyUI spells HunyuanVideo's layers as FLUX's. These give the original names back.
_HUNYUAN: Rules = {
    r"c_embedder\.in_layer": "c_embedder.linear_1",
    r"c_embedder\.out_layer": "c_embedder.linear_2",
    r"(t_embedder|time_in|guidance_in)\.in_layer": r"\1.mlp.0",
    r"(t_embedder|time_in|guidance_in)\.out_layer": r"\1.mlp.2",
    r"(_mod|modulation)\.lin\.": r"\1.linear.",
    r"_attn\.(qkv|proj)\.": r"_attn_\1.",
    r"_attn\.norm\.(q|k)(uery|ey)_norm\.(scale|weight)": r"_attn_\1_norm.weight",
    r"\.norm\.(q|k)(uery|ey)_norm\.(scale|weight)": r".\1_norm.weight",
    r"(blocks\.\d+\.\w*mlp)\.0\.": r"\1.fc1.",
    r"(blocks\.\d+\.\w*mlp)\.2\.": r"\1.fc2.",
}
# What version 1.5 has beside the layers that the first version's converter knows.
_HUNYUAN15: Rules = {
    r"^time_text_embed\.": "time_embed.",
    r"^cond_type_embedding": "cond_type_embed",
    r"^byt5_in\.layernorm": "context_embedder_2.norm",
    r"^byt5_in\.net\.0\.proj": "context_embedder_2.linear_1",
    r"^byt5_in\.net\.2": "context_embedder_2.linear_2",
    r"^byt5_in\.fc3": "context_embedder_2.linear_3",
    r"^vision_in\.proj\.0": "image_embedder.norm_in",
    r"^vision_in\.proj\.1": "image_embedder.linear_1",
    r"^vision_in\.proj\.3": "image_embedder.linear_2",
    r"^vision_in\.proj\.4": "image_embedder.norm_out",
    r"img_attn_([qkv])\.": r"attn.to_\1.",
    r"txt_attn_([qkv])\.": r"attn.add_\1_proj.",
}


def _shared_sizes(part: Part, channels: int) -> Sizes:
    width, in_channels, *patch = part.shape("img_in.proj.weight", "x_embedder.proj.weight")
    if in_channels != channels or len(patch) != 3:
        raise unsupported(part, f"a relative of {part.kind} that takes {in_channels} channels")
    refiner = r"txt_in\.individual_token_refiner\.blocks|context_embedder\.token_refiner\.refiner_blocks"
    return joint_block_sizes(part, width) | {
        "num_refiner_layers": part.count(refiner),
        "text_embed_dim": part.shape("txt_in.input_embedder.weight", "context_embedder.proj_in.weight")[1],
    }


def _read_sizes(part: Part) -> Fit:
    return ("hunyuan-video",), _shared_sizes(part, 16) | guided_block_sizes(part, "an unguided HunyuanVideo")


def _read_sizes15(part: Part) -> Fit:
    return ("hunyuan-video-1.5",), _shared_sizes(part, 65) | {
        "text_embed_2_dim": part.shape("byt5_in.layernorm.weight", "context_embedder_2.norm.weight")[0],
        "image_embed_dim": part.shape("vision_in.proj.0.weight", "image_embedder.norm_in.weight")[0],
    }


def _slots(model: HasSlots) -> dict[str, Slot]:
    return {
        "vae": vae_slot("HunyuanVideo", "AutoencoderKLHunyuanVideo", model.spec.latent_channels),
        "text_encoder": text_slot("Llama", "LlamaModel", field_width(model)),
        "text_encoder_2": text_slot("CLIP", "CLIPTextModel", field_width(model, "pooled_embeds")),
    }


def _slots15(model: HasSlots) -> dict[str, Slot]:
    return {
        "vae": vae_slot("HunyuanVideo 1.5", "AutoencoderKLHunyuanVideo15", model.spec.latent_channels),
        "text_encoder": text_slot("Qwen2.5-VL", "Qwen2_5_VLTextModel", field_width(model)),
        "text_encoder_2": text_slot("T5", "T5EncoderModel", field_width(model, "glyph_embeds")),
    }


def _convert(rows: Rows, config: Any) -> Rows:
    return at_stock_width("HunyuanVideoTransformer3DModel", renamed(rows, _HUNYUAN), config)


FILE_FORMAT = DenoiserFormat(
    kind="HunyuanVideo",
    marks=(
        "txt_in.input_embedder.weight !cond_type_embedding.weight",
        "context_embedder.proj_in.weight !cond_type_embed.weight",
    ),
    read_sizes=_read_sizes,
    slots=_slots,
    convert=_convert,
)
FILE_FORMAT_15 = DenoiserFormat(
    kind="HunyuanVideo 1.5",
    marks=("cond_type_embedding.weight", "cond_type_embed.weight"),
    read_sizes=_read_sizes15,
    slots=_slots15,
    convert=lambda rows, config: renamed(_convert(rows, config), _HUNYUAN15),
)
