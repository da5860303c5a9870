"""The VAE and encoders that each family takes, and their configs from shapes. Nothing here imports torch.

What shapes cannot tell, such as a VAE's means, is that of the released model.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from reelfeed.families.formats.parts import Part, Role
from reelfeed.families.spec import Config, ModelSpec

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


class Slot(NamedTuple):
    """A component that a file can fill. `width` is that of an encoder's states, or a VAE's latents."""

    role: Role
    kind: str
    class_name: str
    width: int

    def __str__(self) -> str:
        return f"the {self.kind} {self.role} {_sized(self.role, self.width)}"

    def takes(self, part: Part) -> bool:
        return (part.role, part.kind) == (self.role, self.kind) and width_of(part) == self.width


class Encoder(NamedTuple):
    """A VAE or an encoder in a file."""

    part: Part
    slot: Slot
    config: Config


def describe(part: Part) -> str:
    return f"{part} {_sized(part.role, width_of(part))}"


def slots_of(denoiser_class: str, spec: ModelSpec) -> dict[str, Slot]:
    """By component. It is empty for an architecture that is not built in."""
    widths = {
        name: shape[-1] for name, shape in {**spec.text_shapes, **spec.condition_shapes}.items() if shape
    }
    states, pooled = widths.get("text_embeds", 0), widths.get("pooled_embeds", 0)

    def vae(kind: str, suffix: str) -> Slot:
        return Slot("VAE", kind, f"AutoencoderKL{suffix}", spec.latent_channels)

    def text(kind: str, class_name: str, width: int = states) -> Slot:
        return Slot("text encoder", kind, class_name, width)

    t5, clip = text("T5", "T5EncoderModel"), text("CLIP", "CLIPTextModel", pooled)
    qwen, image_vae = text("Qwen2.5-VL", "Qwen2_5_VLTextModel"), vae("SDXL or FLUX.1", "")
    in_order = {
        "WanTransformer3DModel": [vae("Wan", "Wan"), text("UMT5", "UMT5EncoderModel")],
        "HunyuanVideoTransformer3DModel": [
            vae("HunyuanVideo", "HunyuanVideo"),
            text("Llama", "LlamaModel"),
            clip,
        ],
        "HunyuanVideo15Transformer3DModel": [
            vae("HunyuanVideo 1.5", "HunyuanVideo15"),
            qwen,
            t5._replace(width=widths.get("glyph_embeds", 0)),
        ],
        "MochiTransformer3DModel": [vae("Mochi", "Mochi"), t5],
        "FluxTransformer2DModel": [image_vae, clip, t5],
        "QwenImageTransformer2DModel": [vae("Wan", "QwenImage"), qwen],
        "UNet2DConditionModel": [
            image_vae,
            clip._replace(width=states - pooled),
            clip._replace(class_name="CLIPTextModelWithProjection"),
        ],
    }.get(denoiser_class, [])
    slots = dict(zip(("vae", "text_encoder", "text_encoder_2"), in_order, strict=False))
    if slots and "image_embeds" in widths:
        slots["image_encoder"] = Slot("image encoder", "CLIP", "CLIPVisionModel", widths["image_embeds"])
    return slots


def width_of(part: Part) -> int:
    if part.role == "image encoder":
        return part.shape("embeddings.class_embedding")[-1]
    if part.role == "VAE":
        first = ("conv_in", "conv_in.conv", "conv1", "blocks.0.0")
        return part.shape(*(f"decoder.{layer}.weight" for layer in first))[1]
    return _vocabulary(part)[1]


def config_of(part: Part, slot: Slot, released: Config, tiny: Config) -> dict[str, Any]:
    """The arguments of the slot's class. `released` and `tiny` are what the family states of its VAE."""
    if slot.role == "VAE":
        return _vae(part, released, tiny)
    if slot.kind == "CLIP":
        return _clip(part, slot)
    return _t5(part) if "T5" in slot.kind else _language_model(part)


def _sized(role: Role, width: int) -> str:
    return f"with {width} latent channels" if role == "VAE" else f"of width {width}"


def _vocabulary(part: Part) -> tuple[int, ...]:
    tables = ["shared", "encoder.embed_tokens", "embed_tokens", "token_embedding"]
    tables += ["embeddings.token_embedding", "text_model.embeddings.token_embedding"]
    return part.shape(*(f"{table}.weight" for table in tables))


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
        "vocab_size": _vocabulary(part)[0],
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
    layers = ("encoder.layers", "text_model.encoder.layers")
    inner = part.shape(
        *(f"{each}.0.mlp.fc1.weight" for each in layers), "transformer.resblocks.0.mlp.c_fc.weight"
    )
    config = {
        "hidden_size": slot.width,
        "intermediate_size": inner[0],
        "num_hidden_layers": part.count("|".join([*layers, "transformer.resblocks"])),
        "hidden_act": "gelu" if slot.width > 1024 else "quick_gelu",  # OpenCLIP's models, or OpenAI's
        "layer_norm_eps": 1e-5,
    }
    if slot.role == "image encoder":
        patch, cells = (
            part.shape("embeddings.patch_embedding.weight")[-1],
            part.shape("embeddings.position_embedding.weight")[0] - 1,
        )
        sizes = {"patch_size": patch, "image_size": round(cells**0.5) * patch}
        return config | sizes | {"num_attention_heads": 16 if slot.width >= 1024 else 2}
    size = _vocabulary(part)[0]
    return config | {
        "vocab_size": size,
        "projection_dim": slot.width,
        "num_attention_heads": max(slot.width // 64, 2),
        "bos_token_id": None,
        "eos_token_id": _CLIP_END_OF_TEXT if size > _CLIP_END_OF_TEXT else 1,
    }


def _language_model(part: Part) -> dict[str, Any]:
    size, width = _vocabulary(part)
    head_width = 128 if width % 128 == 0 else 8
    rope: Mapping[str, Any] = {"rope_theta": 5e5}
    if part.kind == "Qwen2.5-VL":
        rope = {"rope_theta": 1e6, "mrope_section": [16, 24, 24] if head_width == 128 else [1, 1, 2]}
    return {
        "vocab_size": size,
        "hidden_size": width,
        "intermediate_size": part.shape("layers.0.mlp.up_proj.weight")[0],
        "num_hidden_layers": part.count("layers"),
        "num_attention_heads": width // head_width,
        "num_key_value_heads": part.shape("layers.0.self_attn.k_proj.weight")[0] // head_width,
        "rms_norm_eps": 1e-6 if part.kind == "Qwen2.5-VL" else 1e-5,
        "rope_parameters": {"rope_type": "default", **rope},
        "bos_token_id": None,
        "eos_token_id": None,
    }
