"""From a file's tensors to a module's: through diffusers' converters, and by rules where it has none.

Converters rename tensors, and split or reorder their rows. So they are given each tensor's row numbers in
place of its values, and no weight is read before it is needed.
"""

import re
import types
from collections.abc import Callable, Mapping
from typing import Any

import torch
from diffusers.loaders import single_file_utils as stock
from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES
from torch import Tensor

from reelfeed.families.formats.header import INPUT_SCALES, SCALES
from reelfeed.families.formats.parts import Part

Rows = dict[str, Tensor]
Rules = Mapping[str, str | Callable[[re.Match[str]], str]]

_STOCK_WIDTH = 3072  # The converters of FLUX and HunyuanVideo split `linear1` as if every model had this.
_WRAPPERS = re.compile(r"^(text_model\.|vision_model\.)")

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


def plain_name(name: str) -> str:
    """Without what differs between the versions and classes of transformers."""
    return _WRAPPERS.sub("", name).replace("encoder.embed_tokens.", "shared.")


def trace_rows(part: Part, module: Any) -> dict[str, tuple[str, Tensor]]:
    """By `plain_name` in the module: the part's tensor that holds it, and which of that tensor's rows."""
    stored = [name for name, shape in part.shapes.items() if shape and 0 not in shape]
    # The high bits say which tensor a row is of.
    rows = {name: torch.arange(part.shapes[name][0]) + (place << 32) for place, name in enumerate(stored)}
    if not set(map(plain_name, module.state_dict())) <= set(map(plain_name, rows)):
        rows = _convert(part, rows, module)
    return {
        plain_name(name): (stored[int(each.flatten()[0]) >> 32], each.flatten() % 2**32)
        for name, each in rows.items()
    }


def is_transposed(stored_name: str) -> bool:
    """OpenCLIP multiplies by its projection from the other side."""
    return stored_name == "text_projection"


def _convert(part: Part, rows: Rows, module: Any) -> Rows:
    # They hold scales and settings of a weight, and would be split like the weight itself.
    extras = (*SCALES, *INPUT_SCALES, "comfy_quant")
    rows = {name: each for name, each in rows.items() if not name.endswith(extras)}
    if own := _CONVERTERS.get((part.kind, part.role)):
        return own(rows, module.config)
    return _stock(type(module).__name__, rows, module.config)


def _stock(class_name: str, rows: Rows, config: Any) -> Rows:
    if not (loadable := SINGLE_FILE_LOADABLE_CLASSES.get(class_name)):
        return rows
    for name in [name for name in rows if re.match(r"single_blocks\.\d+\.linear1\.", name)]:
        width = config.num_attention_heads * config.attention_head_dim
        rows[name] = rows[name].repeat_interleave(_STOCK_WIDTH // width)
    converted = loadable["checkpoint_mapping_fn"](checkpoint=rows, config=config)
    return {name: each.unique_consecutive() for name, each in converted.items() if each is not None}


def _renamed(rows: Rows, rules: Rules) -> Rows:
    compiled = [(re.compile(pattern), replacement) for pattern, replacement in rules.items()]

    def rename(name: str) -> str:
        for pattern, replacement in compiled:
            name = pattern.sub(replacement, name) if pattern.search(name) else name
        return name

    return {rename(name): each for name, each in rows.items()}


def _flux(rows: Rows, config: Any) -> Rows:
    return _stock("FluxTransformer2DModel", _renamed(rows, {r"_norm\.weight$": "_norm.scale"}), config)


def _hunyuan(rows: Rows, config: Any) -> Rows:
    return _stock("HunyuanVideoTransformer3DModel", _renamed(rows, _HUNYUAN), config)


def _unet(rows: Rows, config: Any) -> Rows:
    return _stock("UNet2DConditionModel", _renamed(rows, {"^": stock.LDM_UNET_KEY}), config)


def _clip(rows: Rows, config: Any) -> Rows:
    if "ln_final.weight" not in rows:
        return rows
    # As columns, since this converter indexes two axes. Without the projection, it asks for the width.
    projection = {"text_projection.weight": rows.pop("text_projection")} if "text_projection" in rows else {}
    columns = {name: each[:, None] for name, each in rows.items()}
    converted = stock.convert_open_clip_checkpoint(types.SimpleNamespace(config=config), columns, prefix="")
    return rows | dict(converted) | projection


def _wan_vae(rows: Rows, config: Any) -> Rows:
    """diffusers' converter knows only the first VAE's levels, so those are named here."""
    blocks = config.num_res_blocks

    def in_decoder(match: re.Match[str]) -> str:
        level, place = divmod(int(match[1]), blocks + 2)
        return f"decoder.up_blocks.{level}." + (f"resnets.{place}." if place <= blocks else "upsamplers.0.")

    levels: Rules = {
        r"(down|up)samples\.(\d+)\.\w+samples\.\d+\.(?=resample|time_conv)": r"\1_blocks.\2.\1sampler.",
        r"(down|up)samples\.(\d+)\.\w+samples\.": r"\1_blocks.\2.resnets.",
        r"^encoder\.downsamples\.": "encoder.down_blocks.",
        r"^decoder\.upsamples\.(\d+)\.": in_decoder,
    }
    layers = {"0": "norm1", "2": "conv1", "3": "norm2", "6": "conv2"}
    inside: Rules = {
        r"residual\.([0236])": lambda match: layers[match[1]],
        r"\.shortcut\.": ".conv_shortcut.",
    }
    return _renamed(stock.convert_wan_vae_to_diffusers(_renamed(rows, levels)), inside)


def _hunyuan_vae(rows: Rows, config: Any) -> Rows:
    """ComfyUI's file of the first version has Stable Diffusion's names, which count the way up backwards."""
    is_first = "quant_conv.weight" in rows
    last = len(config.block_out_channels) - 1
    rules: Rules = {
        r"\.up\.(\d+)\.": lambda match: f".up_blocks.{last - int(match[1]) if is_first else match[1]}.",
        r"\.down\.": ".down_blocks.",
        r"\.block\.": ".resnets.",
        r"\.(down|up)sample\.": r".\1samplers.0.",
        r"\.nin_shortcut\.": ".conv_shortcut.",
        r"\.mid\.block_(\d)": lambda match: f".mid_block.resnets.{int(match[1]) - 1}",
        r"\.mid\.attn_1\.": ".mid_block.attentions.0.",
        r"\.([qkv])\.": r".to_\1.",
    }
    of_first = {
        r"\.proj_out\.": ".to_out.0.",
        r"\.norm\.": ".group_norm.",
        r"\.norm_out\.": ".conv_norm_out.",
    }
    return _renamed(_renamed(rows, rules), of_first if is_first else {})


def _mochi_vae(rows: Rows, config: Any) -> Rows:
    counts, levels = config.layers_per_block, len(config.spatial_expansions)

    def in_encoder(match: re.Match[str]) -> str:
        """One list holds the projection, the first blocks, the levels and the last blocks."""
        place = int(match[1]) - 1
        if place < counts[0]:
            return "encoder.proj_in." if place < 0 else f"encoder.block_in.resnets.{place}."
        level = place - counts[0]
        return (
            f"encoder.down_blocks.{level}."
            if level < levels
            else f"encoder.block_out.resnets.{level - levels}."
        )

    layers = {"0": "norm1.norm_layer", "2": "conv1.conv", "3": "norm2.norm_layer", "5": "conv2.conv"}
    rules: Rules = {
        r"^encoder\.layers\.(\d+)\.": in_encoder,
        r"\.layers\.0\.": ".conv_in.conv.",
        r"\.layers\.(\d+)\.": lambda match: f".resnets.{int(match[1]) - 1}.",
        r"^decoder\.blocks\.0\.0\.": "decoder.conv_in.",
        r"^decoder\.blocks\.0\.(\d+)\.": lambda match: f"decoder.block_in.resnets.{int(match[1]) - 1}.",
        rf"^decoder\.blocks\.{levels + 1}\.": "decoder.block_out.resnets.",
        r"^decoder\.blocks\.(\d+)\.": lambda match: f"decoder.up_blocks.{int(match[1]) - 1}.",
        r"\.blocks\.": ".resnets.",
        r"stack\.([0235])": lambda match: layers[match[1]],
        r"resnets\.(\d+)\.attn_block\.norm": r"norms.\1.norm_layer",
        r"resnets\.(\d+)\.attn_block\.attn": r"attentions.\1",
        r"\.out\.": ".to_out.0.",
        r"output_norm": "norm_out.norm_layer",
        r"output_proj": "proj_out",
    }
    rows = _renamed(rows, rules)
    for name in [name for name in rows if ".qkv." in name]:
        thirds = zip("qkv", rows.pop(name).chunk(3), strict=True)
        rows |= {name.replace("qkv", f"to_{letter}"): third for letter, third in thirds}
    return rows


_CONVERTERS: dict[tuple[str, str], Callable[[Rows, Any], Rows]] = {
    ("FLUX.1", "denoiser"): _flux,
    ("HunyuanVideo", "denoiser"): _hunyuan,
    ("HunyuanVideo 1.5", "denoiser"): lambda rows, config: _renamed(_hunyuan(rows, config), _HUNYUAN15),
    ("Stable Diffusion", "denoiser"): _unet,
    ("CLIP", "text encoder"): _clip,
    ("Wan", "VAE"): _wan_vae,
    ("HunyuanVideo", "VAE"): _hunyuan_vae,
    ("HunyuanVideo 1.5", "VAE"): _hunyuan_vae,
    ("Mochi", "VAE"): _mochi_vae,
}
