"""From the original names of VAEs and encoders, and ComfyUI's, to those of diffusers and transformers."""

import re
import types
from typing import Any

from diffusers.loaders import single_file_utils as stock

from reelfeed.families.formats.renaming import Converter, Rows, Rules, by_diffusers, renamed

_LTX_STATISTICS: Rules = {
    r"^per_channel_statistics\.mean-of-means": "latents_mean",
    r"^per_channel_statistics\.std-of-means": "latents_std",
}
_LTX_VOCODER: Rules = {
    r"\bups\.": "upsamplers.",
    "resblocks": "resnets",
    "conv_pre": "conv_in",
    r"(conv|act)_post": r"\1_out",
    r"\.lowpass\.": ".",
}
_LTX_CONNECTOR: Rules = {"transformer_1d_blocks": "transformer_blocks", r"\.([qk])_norm\.": r".norm_\1."}
_LTX_PROJECTION: Rules = {"aggregate_embed": "text_proj_in"}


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
    return renamed(stock.convert_wan_vae_to_diffusers(renamed(rows, levels)), inside)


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
    return renamed(renamed(rows, rules), of_first if is_first else {})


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
    rows = renamed(rows, rules)
    for name in [name for name in rows if ".qkv." in name]:
        thirds = zip("qkv", rows.pop(name).chunk(3), strict=True)
        rows |= {name.replace("qkv", f"to_{letter}"): third for letter, third in thirds}
    return rows


def _flux2_vae(rows: Rows, config: Any) -> Rows:
    """Stable Diffusion's, with statistics. The original has each of the last two layers within its half."""
    rows = renamed(rows, {r"^(en|de)coder\.(?=(post_)?quant_conv)": ""})
    statistics = {name: each for name, each in rows.items() if name.startswith("bn.")}
    return by_diffusers("AutoencoderKL", rows, config) | statistics


def _ltx_vae(rows: Rows, config: Any) -> Rows:
    """Each half has one list, where blocks and changes of scale alternate. diffusers knows only 2.0's."""

    def in_encoder(match: re.Match[str]) -> str:
        level, is_sampler = divmod(int(match[1]), 2)
        is_last = level == len(config.block_out_channels)
        return "mid_block." if is_last else f"down_blocks.{level}." + "downsamplers.0." * is_sampler

    def in_decoder(match: re.Match[str]) -> str:
        level, is_block = divmod(int(match[1]) - 1, 2)
        return "mid_block." if level < 0 else f"up_blocks.{level}." + "upsamplers.0." * (not is_block)

    levels: Rules = {r"down_blocks\.(\d+)\.": in_encoder, r"up_blocks\.(\d+)\.": in_decoder}
    return renamed(rows, {**levels, "res_blocks": "resnets", **_LTX_STATISTICS})


def _by_rules(rules: Rules) -> Converter:
    return lambda rows, _: renamed(rows, rules)


CONVERTERS: dict[tuple[str, str], Converter] = {
    ("CLIP", "text encoder"): _clip,
    ("FLUX.2", "VAE"): _flux2_vae,
    ("HunyuanVideo", "VAE"): _hunyuan_vae,
    ("HunyuanVideo 1.5", "VAE"): _hunyuan_vae,
    ("LTX-2", "connector"): _by_rules(_LTX_CONNECTOR),
    ("LTX-2 audio", "VAE"): _by_rules(_LTX_STATISTICS),
    **{
        (kind, role): convert
        for kind in ("LTX-2.0", "LTX-2.3")
        for role, convert in [
            ("VAE", _ltx_vae),
            ("vocoder", _by_rules(_LTX_VOCODER)),
            ("projection", _by_rules(_LTX_PROJECTION)),
        ]
    },
    ("Mochi", "VAE"): _mochi_vae,
    ("Wan", "VAE"): _wan_vae,
}
