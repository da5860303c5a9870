"""A denoiser's family and size, from the shapes of its tensors. Nothing here imports torch.

Each tensor is looked for under its original name and under diffusers'.
"""

import statistics
from collections.abc import Callable
from typing import Any

from reelfeed.errors import ReelfeedError
from reelfeed.families.formats.header import read_config
from reelfeed.families.formats.parts import Part

Sizes = dict[str, Any]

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
# Settings in the header of an LTX-2 file that no shape tells, with diffusers' names for them.
_LTX2_SETTINGS = {
    "norm_eps": "norm_eps",
    "rope_type": "rope_type",
    "positional_embedding_theta": "rope_theta",
    "timestep_scale_multiplier": "timestep_scale_multiplier",
    "av_ca_timestep_scale_multiplier": "cross_attn_timestep_scale_multiplier",
}


def read_denoiser(part: Part) -> tuple[tuple[str, ...], Sizes]:
    """The families or sizes that have such a denoiser, and the arguments of its class that the file gives."""
    for pattern, relative in _RELATIVES.items():
        if part.has(pattern):
            raise _unsupported(part, relative)
    if part.kind not in _READERS:
        raise _unsupported(part, part.kind)
    try:
        return _READERS[part.kind](part)
    except (ValueError, TypeError, IndexError, ZeroDivisionError):
        raise _unsupported(part, f"a relative of {part.kind} with tensors of other shapes") from None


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


def _unsupported(part: Part, relative: str) -> ReelfeedError:
    return ReelfeedError(
        f"{part.path} holds {relative}, which no family trains. Use the file of a known family."
    )


def _heads(width: int, head_width: int) -> Sizes:
    return {"num_attention_heads": width // head_width, "attention_head_dim": head_width}


def _wan(part: Part) -> tuple[tuple[str, ...], Sizes]:
    width, in_channels, *_ = part.shape("patch_embedding.weight")
    out_channels = part.shape("head.head.weight", "proj_out.weight")[0] // 4
    embedder = "condition_embedder.{}_embedder.linear_1.weight"
    sizes = {
        "in_channels": in_channels,
        "out_channels": out_channels,
        "num_layers": part.count("blocks"),
        "ffn_dim": part.shape("blocks.0.ffn.0.weight", "blocks.0.ffn.net.0.proj.weight")[0],
        "text_dim": part.shape("text_embedding.0.weight", embedder.format("text"))[1],
        "freq_dim": part.shape("time_embedding.0.weight", embedder.format("time"))[1],
        **_heads(width, 128 if width % 128 == 0 else width // 4),  # Its norms span all heads.
    }
    if part.has(r"img_emb\.|condition_embedder\.image_embedder\.") and in_channels == 36:
        (image_dim,) = part.shape("img_emb.proj.0.weight", "condition_embedder.image_embedder.norm1.weight")
        return ("wan2.1-i2v",), sizes | {"image_dim": image_dim, "added_kv_proj_dim": width}
    families = {
        (16, 16): ("wan2.1-t2v",) if width == 1536 else ("wan2.1-t2v", "wan2.2-t2v"),
        (36, 16): ("wan2.2-i2v",),
        (48, 48): ("wan2.2-ti2v",),
    }
    if (in_channels, out_channels) not in families:
        raise _unsupported(part, f"a Wan that takes {in_channels} channels")
    return families[in_channels, out_channels], sizes


def _joint_blocks(part: Part, width: int) -> Sizes:
    norms = ("img_attn.norm.query_norm.scale", "img_attn.norm.query_norm.weight", "img_attn_q_norm.weight")
    (head_width,) = part.shape(
        *(f"double_blocks.0.{name}" for name in norms), "transformer_blocks.0.attn.norm_q.weight"
    )
    return {"num_layers": part.count("double_blocks|transformer_blocks"), **_heads(width, head_width)}


def _guided_single_blocks(part: Part, unguided: str) -> Sizes:
    if not part.has(r"guidance_in\.|time_text_embed\.guidance_embedder\."):
        raise _unsupported(part, unguided)
    pooled = part.shape("vector_in.in_layer.weight", "time_text_embed.text_embedder.linear_1.weight")
    return {
        "num_single_layers": part.count("single_blocks|single_transformer_blocks"),
        "pooled_projection_dim": pooled[1],
    }


def _flux(part: Part) -> tuple[tuple[str, ...], Sizes]:
    width, in_channels = part.shape("img_in.weight", "x_embedder.weight")
    if in_channels != 64:
        raise _unsupported(part, "FLUX.1 Fill, Canny or Depth")
    sizes = _joint_blocks(part, width) | _guided_single_blocks(part, "FLUX.1-schnell")
    return ("flux-dev",), sizes | {
        "joint_attention_dim": part.shape("txt_in.weight", "context_embedder.weight")[1]
    }


def _qwen_image(part: Part) -> tuple[tuple[str, ...], Sizes]:
    width, text_width = part.shape("txt_in.weight")
    alike = ("qwen-image", "qwen-image-edit-2509", "qwen-image-edit-2511")
    sizes = _joint_blocks(part, width) | {"joint_attention_dim": text_width}
    return alike[2:] if has_clean_sources(part) else alike, sizes


def _flux2(part: Part) -> tuple[tuple[str, ...], Sizes]:
    width, text_width = part.shape("txt_in.weight", "context_embedder.weight")
    is_guided = part.has(r"guidance_in\.|time_guidance_embed\.guidance_embedder\.")
    klein = "flux2-klein-9b" if width == 4096 else "flux2-klein-4b"
    return ("flux2-dev" if is_guided else klein,), _joint_blocks(part, width) | {
        "num_single_layers": part.count("single_blocks|single_transformer_blocks"),
        "joint_attention_dim": text_width,
    }


def _z_image(part: Part) -> tuple[tuple[str, ...], Sizes]:
    width, text_width = part.shape("cap_embedder.1.weight")
    (head_width,) = part.shape("layers.0.attention.q_norm.weight", "layers.0.attention.norm_q.weight")
    return ("z-image",), {
        "dim": width,
        "n_layers": part.count("layers"),
        "n_refiner_layers": part.count("noise_refiner"),
        "n_heads": width // head_width,
        "n_kv_heads": width // head_width,
        "cap_feat_dim": text_width,
    }


def _krea2(part: Part) -> tuple[tuple[str, ...], Sizes]:
    """It has one width."""
    return ("krea-2",), {"num_layers": part.count("blocks|transformer_blocks")}


def _ltx2(part: Part) -> tuple[tuple[str, ...], Sizes]:
    """It has one width. Version 2.3 took the captions' projection out, and 2.5 a bias."""
    has_bias = "transformer_blocks.0.ff.net.2.bias" in part.shapes
    version = "2.0" if part.has(r"caption_projection\.") else "2.3" if has_bias else "2.5"
    stated = read_config(part.path, "config", "transformer")
    sizes = {ours: stated[theirs] for theirs, ours in _LTX2_SETTINGS.items() if theirs in stated}
    if "positional_embedding_max_pos" in stated:
        names = ("pos_embed_max_pos", "base_height", "base_width")
        sizes |= zip(names, stated["positional_embedding_max_pos"], strict=True)
    if "frequencies_precision" in stated:
        sizes["rope_double_precision"] = stated["frequencies_precision"] == "float64"
    if version != "2.0":
        sizes["use_prompt_adaln_single"] = part.has("prompt_adaln")
        sizes["use_keyframes_abs_pos_embedding"] = part.has("keyframes_abs_pos_embedding")
    return (f"ltx-{version}",), sizes | {"num_layers": part.count("transformer_blocks"), "ff_bias": has_bias}


def _hunyuan(part: Part, channels: int) -> Sizes:
    width, in_channels, *patch = part.shape("img_in.proj.weight", "x_embedder.proj.weight")
    if in_channels != channels or len(patch) != 3:
        raise _unsupported(part, f"a relative of {part.kind} that takes {in_channels} channels")
    refiner = r"txt_in\.individual_token_refiner\.blocks|context_embedder\.token_refiner\.refiner_blocks"
    return _joint_blocks(part, width) | {
        "num_refiner_layers": part.count(refiner),
        "text_embed_dim": part.shape("txt_in.input_embedder.weight", "context_embedder.proj_in.weight")[1],
    }


def _hunyuan_video(part: Part) -> tuple[tuple[str, ...], Sizes]:
    return ("hunyuan-video",), _hunyuan(part, 16) | _guided_single_blocks(part, "an unguided HunyuanVideo")


def _hunyuan_video15(part: Part) -> tuple[tuple[str, ...], Sizes]:
    return ("hunyuan-video-1.5",), _hunyuan(part, 65) | {
        "text_embed_2_dim": part.shape("byt5_in.layernorm.weight", "context_embedder_2.norm.weight")[0],
        "image_embed_dim": part.shape("vision_in.proj.0.weight", "image_embedder.norm_in.weight")[0],
    }


def _mochi(part: Part) -> tuple[tuple[str, ...], Sizes]:
    width = part.shape("x_embedder.proj.weight", "patch_embed.proj.weight")[0]
    (head_width,) = part.shape("blocks.0.attn.q_norm_x.weight", "transformer_blocks.0.attn1.norm_q.weight")
    stream_width, text_width = part.shape("t5_yproj.weight", "time_embed.caption_proj.weight")
    return ("mochi-1",), _heads(width, head_width) | {
        "num_layers": part.count("blocks|transformer_blocks"),
        "pooled_projection_dim": stream_width,
        "text_embed_dim": text_width,
    }


def _sdxl(part: Part) -> tuple[tuple[str, ...], Sizes]:
    """SDXL has one size, so this only tells it from the other UNets."""
    if not part.has(r"label_emb\.|add_embedding\."):
        raise _unsupported(part, "Stable Diffusion 1 or 2")
    if part.has(r"input_blocks\.11\.|down_blocks\.3\."):
        raise _unsupported(part, "SDXL's refiner")
    if part.shape("input_blocks.0.0.weight", "conv_in.weight")[1] != 4:
        raise _unsupported(part, "an inpainting or editing version of SDXL")
    if any(mark.startswith("edm_") for mark in part.marks):
        raise _unsupported(part, "an SDXL with an EDM schedule")
    return ("sdxl",), {}


_READERS: dict[str, Callable[[Part], tuple[tuple[str, ...], Sizes]]] = {
    "Wan": _wan,
    "HunyuanVideo": _hunyuan_video,
    "HunyuanVideo 1.5": _hunyuan_video15,
    "Qwen-Image": _qwen_image,
    "FLUX.1": _flux,
    "FLUX.2": _flux2,
    "Z-Image": _z_image,
    "Krea 2": _krea2,
    "LTX-2": _ltx2,
    "Mochi": _mochi,
    "Stable Diffusion": _sdxl,
}
