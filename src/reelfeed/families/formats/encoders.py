"""The configs of VAEs and encoders, from the shapes of their tensors. Nothing here imports torch.

What shapes cannot tell, such as a VAE's means, is that of the released model.
"""

from collections.abc import Mapping
from typing import Any

from reelfeed.families.formats.language_models import language_model_config
from reelfeed.families.formats.parts import Part
from reelfeed.families.formats.slots import Slot, vocabulary_of, width_of
from reelfeed.families.spec import Config

# fmt: off
_WAN22_MEANS = (
    -0.2289, -0.0052, -0.1323, -0.2339, -0.2799, 0.0174, 0.1838, 0.1557, -0.1382, 0.0542, 0.2813, 0.0891,
    0.1570, -0.0098, 0.0375, -0.1825, -0.2246, -0.1207, -0.0698, 0.5109, 0.2665, -0.2108, -0.2158, 0.2502,
    -0.2055, -0.0322, 0.1109, 0.1567, -0.0729, 0.0899, -0.2799, -0.1230, -0.0313, -0.1649, 0.0117, 0.0723,
    -0.2839, -0.2083, -0.0520, 0.3748, 0.0152, 0.1957, 0.1433, -0.2944, 0.3573, -0.0548, -0.1681, -0.0667,
)
_WAN22_DEVIATIONS = (
    0.4765, 1.0364, 0.4514, 1.1677, 0.5313, 0.4990, 0.4818, 0.5013, 0.8158, 1.0344, 0.5894, 1.0901,
    0.6885, 0.6165, 0.8454, 0.4978, 0.5759, 0.3523, 0.7135, 0.6804, 0.5833, 1.4146, 0.8986, 0.5659,
    0.7069, 0.5338, 0.4889, 0.4917, 0.4069, 0.4999, 0.6866, 0.4093, 0.5709, 0.6065, 0.6415, 0.4944,
    0.5726, 1.2042, 0.5458, 1.6887, 0.3971, 1.0600, 0.3943, 0.5537, 0.5444, 0.4089, 0.7468, 0.7744,
)
# fmt: on
_CLIP_END_OF_TEXT = 49407


def config_of(parts: Mapping[str, Part], slot: Slot, released: Config, tiny: Config) -> dict[str, Any]:
    """The arguments of the slot's class. `released` and `tiny` are what the model states of the component."""
    part = next(iter(parts.values()))
    if part.kind.startswith("LTX"):  # Each version has one size.
        return {name: value for name, value in released.items() if not name.startswith("_")}
    if slot.role == "VAE":
        return _vae(part, released, tiny)
    if slot.kind == "CLIP":
        return _clip(part, slot)
    return _t5(part) if "T5" in slot.kind else language_model_config(parts)


def _vae(part: Part, released: Config, tiny: Config) -> dict[str, Any]:
    if part.kind == "Wan":
        return _wan_vae(part, released)
    first = ("conv_in", "conv_in.conv", "proj_in", "layers.0")
    is_narrow = part.shape(*(f"encoder.{layer}.weight" for layer in first))[0] < 64
    config = dict(tiny if is_narrow else released)  # These have one released size each.
    if part.kind == "SDXL or FLUX.1":
        levels, has_quant_conv = len(config["block_out_channels"]), "quant_conv.weight" in part.shapes
        config |= {
            "down_block_types": ["DownEncoderBlock2D"] * levels,
            "up_block_types": ["UpDecoderBlock2D"] * levels,
            "layers_per_block": part.count(r"encoder\.down\.0\.block|encoder\.down_blocks\.0\.resnets"),
            "norm_num_groups": 2 if is_narrow else 32,
            "sample_size": 1024,
            "use_quant_conv": has_quant_conv,
            "use_post_quant_conv": has_quant_conv,
        }
    if part.kind == "FLUX.2":
        widths = config["block_out_channels"]
        config["norm_num_groups"] = 2 if is_narrow else 32
        if (widest := part.shape("decoder.conv_in.weight")[0]) != widths[-1]:  # the small decoder
            config["decoder_block_out_channels"] = [width * widest // widths[-1] for width in widths]
    return config


def _wan_vae(part: Part, released: Config) -> dict[str, Any]:
    def width(half: str, *layers: str) -> int:
        return part.shape(*(f"{half}.{layer}" for layer in layers))[0]

    base = width("encoder", "conv1.weight", "conv_in.weight")
    residual_blocks = sum(
        name.startswith(("encoder.down", "encoder.mid"))
        and name.endswith(("residual.0.gamma", "norm1.gamma"))
        for name in part.shapes
    )
    config = {**released, "base_dim": base, "num_res_blocks": (residual_blocks - 2) // 4}
    if (decoder_base := width("decoder", "head.0.gamma", "norm_out.gamma")) != base:
        config["decoder_base_dim"] = decoder_base
    if (widest := width("encoder", "head.0.gamma", "norm_out.gamma") // base) != 4:
        config["dim_mult"] = [1, 2, widest, widest]
    if released["z_dim"] == len(_WAN22_MEANS):  # Those of Wan 2.1 and Qwen-Image are diffusers' defaults.
        config |= {"latents_mean": list(_WAN22_MEANS), "latents_std": list(_WAN22_DEVIATIONS)}
    return config


def _t5(part: Part) -> dict[str, Any]:
    attention, dense = "encoder.block.0.layer.0.SelfAttention", "encoder.block.0.layer.1.DenseReluDense"
    buckets, heads = part.shape(f"{attention}.relative_attention_bias.weight")
    return {
        "vocab_size": vocabulary_of(part)[0],
        "d_model": width_of(part),
        "d_kv": part.shape(f"{attention}.q.weight")[0] // heads,
        "d_ff": part.shape(f"{dense}.wo.weight")[1],
        "num_heads": heads,
        "num_layers": part.count(r"encoder\.block"),
        "relative_attention_num_buckets": buckets,
        "relative_attention_max_distance": 128,
        "layer_norm_epsilon": 1e-6,
        "feed_forward_proj": "gated-gelu" if f"{dense}.wi_0.weight" in part.shapes else "relu",
    }


def _clip(part: Part, slot: Slot) -> dict[str, Any]:
    width, layers = width_of(part), ("encoder.layers", "text_model.encoder.layers")
    inner = part.shape(
        *(f"{each}.0.mlp.fc1.weight" for each in layers), "transformer.resblocks.0.mlp.c_fc.weight"
    )
    config = {
        "hidden_size": width,
        "intermediate_size": inner[0],
        "num_hidden_layers": part.count("|".join([*layers, "transformer.resblocks"])),
        "hidden_act": "gelu" if width > 1024 else "quick_gelu",  # OpenCLIP's models, or OpenAI's
        "layer_norm_eps": 1e-5,
    }
    if slot.role == "image encoder":
        patch, cells = (
            part.shape("embeddings.patch_embedding.weight")[-1],
            part.shape("embeddings.position_embedding.weight")[0] - 1,
        )
        sizes = {"patch_size": patch, "image_size": round(cells**0.5) * patch}
        return config | sizes | {"num_attention_heads": 16 if width >= 1024 else 2}
    size = vocabulary_of(part)[0]
    return config | {
        "vocab_size": size,
        "projection_dim": width,
        "num_attention_heads": max(width // 64, 2),
        "bos_token_id": None,
        "eos_token_id": _CLIP_END_OF_TEXT if size > _CLIP_END_OF_TEXT else 1,
    }
