"""From a denoiser's original names, and ComfyUI's, to diffusers'."""

import functools
import re
from typing import Any

from diffusers.loaders import single_file_utils as stock

from reelfeed.families.formats.renaming import Converter, Rows, Rules, by_diffusers, renamed

_STOCK_WIDTH = 3072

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


def _at_stock_width(class_name: str, rows: Rows, config: Any) -> Rows:
    """The converters of FLUX.1 and HunyuanVideo split `linear1` as if every model had their width."""
    for name in [name for name in rows if re.match(r"single_blocks\.\d+\.linear1\.", name)]:
        width = config.num_attention_heads * config.attention_head_dim
        rows[name] = rows[name].repeat_interleave(_STOCK_WIDTH // width)
    return by_diffusers(class_name, rows, config)


def _flux(rows: Rows, config: Any) -> Rows:
    return _at_stock_width(
        "FluxTransformer2DModel", renamed(rows, {r"_norm\.weight$": "_norm.scale"}), config
    )


def _hunyuan(rows: Rows, config: Any) -> Rows:
    return _at_stock_width("HunyuanVideoTransformer3DModel", renamed(rows, _HUNYUAN), config)


def _unet(rows: Rows, config: Any) -> Rows:
    return by_diffusers("UNet2DConditionModel", renamed(rows, {"^": stock.LDM_UNET_KEY}), config)


def _ltx2(rows: Rows, config: Any) -> Rows:
    """diffusers' converter lacks what version 2.3 added."""
    rows = renamed(rows, {"prompt_adaln_single": "prompt_adaln"})
    return by_diffusers("LTX2VideoTransformer3DModel", rows, config)


CONVERTERS: dict[str, Converter] = {
    "FLUX.1": _flux,
    "FLUX.2": functools.partial(by_diffusers, "Flux2Transformer2DModel"),
    "HunyuanVideo": _hunyuan,
    "HunyuanVideo 1.5": lambda rows, config: renamed(_hunyuan(rows, config), _HUNYUAN15),
    "Krea 2": functools.partial(by_diffusers, "Krea2Transformer2DModel"),
    "LTX-2": _ltx2,
    "Stable Diffusion": _unet,
    "Z-Image": functools.partial(by_diffusers, "ZImageTransformer2DModel"),
}
