"""Tiny stand-ins for the files that ComfyUI's workflow templates name, written from the tiny models.

The names follow ComfyUI's own modules, from diffusers' to theirs. Nothing here uses reelfeed's readers.

    python -m support.comfyui FOLDER [FAMILY]
"""

import base64
import io
import json
import re
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

import reelfeed as rf

PREFIX = "model.diffusion_model."
# By family: its denoisers, its VAE, and its encoders.
_UMT5 = "umt5_xxl_fp8_e4m3fn_scaled"
FILES = {
    "wan2.1-t2v": ("wan2.1_t2v_1.3B_fp16", "wan_2.1_vae", _UMT5),
    "wan2.1-i2v": ("wan2.1_i2v_480p_14B_fp16", "wan_2.1_vae", f"{_UMT5} clip_vision_h"),
    "wan2.2-t2v": (
        "wan2.2_t2v_high_noise_14B_fp8_scaled wan2.2_t2v_low_noise_14B_fp8_scaled",
        "wan_2.1_vae",
        _UMT5,
    ),
    "wan2.2-i2v": (
        "wan2.2_i2v_high_noise_14B_fp8_scaled wan2.2_i2v_low_noise_14B_fp8_scaled",
        "wan_2.1_vae",
        _UMT5,
    ),
    "wan2.2-ti2v": ("wan2.2_ti2v_5B_fp16", "wan2.2_vae", _UMT5),
    "hunyuan-video": (
        "hunyuan_video_t2v_720p_bf16",
        "hunyuan_video_vae_bf16",
        "llava_llama3_fp8_scaled clip_l",
    ),
    "hunyuan-video-1.5": (
        "hunyuanvideo1.5_720p_t2v_fp16",
        "hunyuanvideo15_vae_fp16",
        "qwen_2.5_vl_7b_fp8_scaled byt5_small_glyphxl_fp16",
    ),
    "mochi-1": ("mochi_preview_bf16", "mochi_vae", "t5xxl_fp16"),
    "flux-dev": ("flux1-dev", "ae", "clip_l t5xxl_fp16"),
    "qwen-image": ("qwen_image_fp8_e4m3fn", "qwen_image_vae", "qwen_2.5_vl_7b_fp8_scaled"),
    "flux2-klein": ("flux-2-klein-base-4b", "flux2-vae", "qwen_3_4b"),
    "flux2-dev": ("flux2_dev_fp8mixed", "ae", "mistral_3_small_flux2_bf16"),
    "z-image": ("z_image_bf16", "ae", "qwen_3_4b"),
    "krea-2": ("krea2_raw_fp8_scaled", "qwen_image_vae", "qwen3vl_4b_fp8_scaled"),
    "qwen-image-edit": ("qwen_image_edit_2511_bf16", "qwen_image_vae", "qwen_2.5_vl_7b_fp8_scaled"),
    "ltx-2": ("ltx-2.3-22b-dev-fp8", "", "gemma_3_12B_it_fp8_scaled"),
    "sdxl": ("sdxl_unet", "sdxl_vae", "clip_l clip_g"),
}


def write_comfyui_files(folder, family="wan2.2-t2v", source=None, exact=False):
    """Writes `diffusion_models/`, `vae/` and `text_encoders/`, and returns the options that name the files.

    Each file has the type that its name says, unless it is `exact`. `source` is a diffusers folder.
    """
    model = rf.families.load(source or f"tiny:{family}")
    denoisers, vae, encoders = (names.split() for names in FILES[family])
    components = [name for name in (*model.text_components, "image_encoder") if "encoder" in name]

    def write(subfolder, name, component):
        is_whole = not vae and component in model.experts
        weights = all_in_one(model) if is_whole else comfyui_weights(model, component)
        path = Path(folder) / subfolder / f"{name}.safetensors"
        return save(weights if exact else _in_type_of(name, weights), path)

    experts = [write("diffusion_models", *pair) for pair in zip(denoisers, model.experts, strict=True)]
    options = {"model": experts[0], "text_encoder_file": []}
    options |= {"vae_file": write("vae", vae[0], "vae")} if vae else {}
    for name, component in zip(encoders, components, strict=False):
        if component == "image_encoder":
            options["image_encoder_file"] = write("clip_vision", name, component)
        else:
            options["text_encoder_file"].append(write("text_encoders", name, component))
    return options


def all_in_one(model):
    """The tensors of an SDXL checkpoint from Civitai, a FLUX one from ComfyUI, or LTX-2's own."""
    if model.family == "ltx-2":
        return ltx_checkpoint(lambda component: comfyui_weights(model, component))
    prefixes = {
        "sdxl": (
            "first_stage_model.",
            "conditioner.embedders.0.transformer.",
            "conditioner.embedders.1.model.",
        ),
        "flux-dev": ("vae.", "text_encoders.clip_l.transformer.", "text_encoders.t5xxl.transformer."),
    }[model.family]
    components = (*model.experts, "vae", "text_encoder", "text_encoder_2")
    parts = [comfyui_weights(model, name) for name in components]
    if model.family == "sdxl":
        parts[-1] = _open_clip(parts[-1])
    return {
        prefix + name: each
        for prefix, part in zip((PREFIX, *prefixes), parts, strict=True)
        for name, each in part.items()
    }


def ltx_checkpoint(weights_of):
    prefixes = {
        "transformer": PREFIX,
        "connectors": "",
        **{n: f"{n}." for n in ("vae", "audio_vae", "vocoder")},
    }
    return {
        prefix + name: each for part, prefix in prefixes.items() for name, each in weights_of(part).items()
    }


def save(weights, path, metadata=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file({name: each.contiguous().clone() for name, each in weights.items()}, path, metadata)
    return str(path)


def scaled_fp8(weights, form="scale_weight"):
    """Each matrix of a block as fp8 and one scale. The newer form, `weight_scale`, describes each layer."""
    stored = {"scaled_fp8": torch.zeros(2, dtype=torch.float8_e4m3fn)} if form == "scale_weight" else {}
    for name, weight in weights.items():
        stored[name], layer = weight, name.removesuffix(".weight")
        if weight.ndim == 2 and re.search(r"\.\d+\..*\.weight$", name) and "attention_bias" not in name:
            scale = weight.abs().max() / 448
            stored |= {name: (weight / scale).to(torch.float8_e4m3fn), f"{layer}.{form}": scale}
            if form == "scale_weight":
                stored[f"{layer}.scale_input"] = torch.ones(())
            else:
                stored[f"{layer}.comfy_quant"] = _as_bytes(json.dumps({"format": "float8_e4m3fn"}).encode())
    return stored


def sentencepiece_model():
    """With UMT5's special ids and its fallback to bytes, in 259 pieces or fewer for the tiny encoder."""
    import sentencepiece

    words = "a the of in on and red blue green kite ball square circle cat woman photo video moves left right"
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(
            [words, "abcdefghijklmnopqrstuvwxyz ABCDEFGHIJKLMNOPQRSTUVWXYZ 0123456789 ,."]
        ),
        model_writer=(written := io.BytesIO()),
        vocab_size=100,
        hard_vocab_limit=False,
        normalization_rule_name="identity",
        pad_id=0,
        eos_id=1,
        bos_id=2,
        unk_id=3,
        minloglevel=2,
        num_threads=1,
    )
    return written.getvalue()


def tekken_model():
    """Mistral's marks at their released ids, a token for each byte, and two that are merged."""
    marks = [f"<SPECIAL_{n}>" for n in range(20)]
    marks[:5], marks[11] = ("<unk>", "<s>", "</s>", "[INST]", "[/INST]"), "<pad>"
    marks[17:19] = "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"
    pieces = [*(bytes([n]) for n in range(256)), b"re", b"red"]
    sizes = {"default_vocab_size": len(marks) + len(pieces), "default_num_special_tokens": len(marks)}
    described = {
        "config": {"pattern": ".", **sizes},  # ComfyUI does not follow the pattern.
        "special_tokens": [{"rank": n, "token_str": mark} for n, mark in enumerate(marks)],
        "vocab": [
            {"rank": n, "token_bytes": base64.b64encode(each).decode()} for n, each in enumerate(pieces)
        ],
    }
    return json.dumps(described).encode()


def comfyui_weights(model, component):
    folder = model.checkpoint.folder() / component
    (path,) = folder.glob("*.safetensors")
    weights, config = load_file(path), json.loads((folder / "config.json").read_text())
    kind = config.get("_class_name") or config["architectures"][0]
    return _WRITERS[kind](weights, config)


def _as_bytes(data):
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def _in_type_of(name, weights):
    if "scaled" in name:
        return scaled_fp8(weights)
    if re.search("fp8(mixed)?$", name):
        return scaled_fp8(weights, "weight_scale")
    dtype = torch.float8_e4m3fn if "fp8" in name else torch.float16 if "fp16" in name else torch.bfloat16
    return {key: each.to(dtype) if each.is_floating_point() else each for key, each in weights.items()}


def _renamed(weights, table):
    """`table` has lines of a pattern and its replacement."""
    renamed, rules = {}, [(re.compile(old), new) for old, new in map(str.split, table.strip().splitlines())]
    for name, weight in weights.items():
        for pattern, replacement in rules:
            name = pattern.sub(replacement, name) if pattern.search(name) else name
        renamed[name] = weight
    return renamed


def _fused(weights, whole, *parts):
    for name in [name for name in weights if parts[0] in name]:
        weights[name.replace(parts[0], whole)] = torch.cat(
            [weights.pop(name.replace(parts[0], part)) for part in parts]
        )
    return weights


def _with_halves_swapped(weights, pattern):
    return {
        name: each.roll(len(each) // 2, 0) if re.search(pattern, name) else each
        for name, each in weights.items()
    }


def _under(prefix, weights):
    return {prefix + name.removeprefix(prefix): each for name, each in weights.items()}


def _wan(weights, config):
    return _renamed(weights, r"""
        attn1 self_attn
        attn2 cross_attn
        to_out\.0 o
        to_([qkv]) \1
        add_([kv])_proj \1_img
        norm_added_k norm_k_img
        ffn\.net\.(\d)(\.proj)? ffn.\1
        (blocks\.\d+)\.norm2 \1.norm3
        condition_embedder\.(text|time)_embedder\.linear_1 \1_embedding.0
        condition_embedder\.(text|time)_embedder\.linear_2 \1_embedding.2
        condition_embedder\.time_proj time_projection.1
        condition_embedder\.image_embedder\.norm1 img_emb.proj.0
        condition_embedder\.image_embedder\.ff\.net\.0\.proj img_emb.proj.1
        condition_embedder\.image_embedder\.ff\.net\.2 img_emb.proj.3
        condition_embedder\.image_embedder\.norm2 img_emb.proj.4
        ^proj_out head.head
        ^scale_shift_table head.modulation
        scale_shift_table modulation
    """)  # fmt: skip


def _flux_like(weights, config):
    """ComfyUI builds FLUX and both HunyuanVideos from the same blocks."""
    singles = {name: weights.pop(name) for name in list(weights) if name.startswith("single_")}
    weights |= _fused(singles, "linear1", "attn.to_q", "attn.to_k", "attn.to_v", "proj_mlp")
    _fused(weights, "img_attn.qkv", "attn.to_q", "attn.to_k", "attn.to_v")
    _fused(weights, "txt_attn.qkv", "attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj")
    return _renamed(_with_halves_swapped(weights, r"^norm_out\."), r"""
        ^context_embedder\.token_refiner\.refiner_blocks txt_in.individual_token_refiner.blocks
        (refiner\.blocks\.\d+)\.img_attn\.qkv \1.self_attn.qkv
        (refiner\.blocks\.\d+)\.attn\.to_out\.0 \1.self_attn.proj
        (refiner\.blocks\.\d+)\.norm_out\.linear \1.adaLN_modulation.1
        (refiner\.blocks\.\d+)\.ff\. \1.mlp.
        ^context_embedder\.time_text_embed\.timestep_embedder txt_in.t_embedder
        ^context_embedder\.time_text_embed\.text_embedder txt_in.c_embedder
        ^context_embedder\.proj_in txt_in.input_embedder
        ^context_embedder_2\.norm byt5_in.layernorm
        ^context_embedder_2\.linear_ byt5_in.fc
        ^context_embedder txt_in
        ^image_embedder\.norm_in vision_in.proj.0
        ^image_embedder\.linear_1 vision_in.proj.1
        ^image_embedder\.linear_2 vision_in.proj.3
        ^image_embedder\.norm_out vision_in.proj.4
        ^cond_type_embed cond_type_embedding
        ^x_embedder img_in
        ^time_(text_)?embed\.timestep_embedder time_in
        ^time_text_embed\.guidance_embedder guidance_in
        ^time_text_embed\.text_embedder vector_in
        linear_1 in_layer
        linear_2 out_layer
        ^single_transformer_blocks(\.\d+)\.norm\.linear single_blocks\1.modulation.lin
        ^single_transformer_blocks(\.\d+)\.attn\.norm_q\.weight single_blocks\1.norm.query_norm.scale
        ^single_transformer_blocks(\.\d+)\.attn\.norm_k\.weight single_blocks\1.norm.key_norm.scale
        ^single_transformer_blocks(\.\d+)\.proj_out single_blocks\1.linear2
        ^single_transformer_blocks single_blocks
        ^transformer_blocks double_blocks
        norm1\.linear img_mod.lin
        norm1_context\.linear txt_mod.lin
        attn\.norm_q\.weight img_attn.norm.query_norm.scale
        attn\.norm_k\.weight img_attn.norm.key_norm.scale
        attn\.norm_added_q\.weight txt_attn.norm.query_norm.scale
        attn\.norm_added_k\.weight txt_attn.norm.key_norm.scale
        attn\.to_out\.0 img_attn.proj
        attn\.to_add_out txt_attn.proj
        \.ff\. .img_mlp.
        \.ff_context\. .txt_mlp.
        net\.(\d)(\.proj)? \1
        ^norm_out\.linear final_layer.adaLN_modulation.1
        ^proj_out final_layer.linear
    """)  # fmt: skip


def _flux2(weights, config):
    return _flux_like(_renamed(weights, r"""
        ^time_guidance_embed time_text_embed
        (modulation\w*)\.linear \1.lin
        linear_in net.0.proj
        linear_out net.2
        attn\.to_qkv_mlp_proj linear1
        attn\.to_out\.weight linear2.weight
    """), config)  # fmt: skip


def _z_image(weights, config):
    return _renamed(_fused(weights, "qkv", "to_q", "to_k", "to_v"), r"""
        ^all_(\w+)\.2-1 \1
        to_out\.0 out
        norm_([qk]) \1_norm
    """)  # fmt: skip


def _krea2(weights, config):
    tables = {
        name: each.flatten() for name, each in weights.items() if re.match(r"transformer.*_table", name)
    }
    return _renamed(weights | tables, r"""
        ^img_in first
        ^time_embed\.linear_1 tmlp.0
        ^time_embed\.linear_2 tmlp.2
        ^time_mod_proj tproj.1
        ^txt_in\.norm\.weight txtmlp.0.scale
        ^txt_in\.linear_1 txtmlp.1
        ^txt_in\.linear_2 txtmlp.3
        ^text_fusion txtfusion
        ^transformer_blocks blocks
        ^final_layer\.scale_shift_table last.modulation.lin
        ^final_layer last
        scale_shift_table mod.lin
        to_out\.0 wo
        to_gate gate
        to_([qkv]) w\1
        norm_([qk]) qknorm.\1norm
        norm1 prenorm
        norm2 postnorm
        norm\.weight norm.scale
        \.ff\. .mlp.
    """)  # fmt: skip


def _qwen_image(weights, config):
    mark = {"__index_timestep_zero__": torch.zeros(0)} if config.get("zero_cond_t") else {}
    return _under(PREFIX, weights | mark)


def _ltx2(weights, config):
    return _renamed(weights, r"""
        ^(audio_)?proj_in \1patchify_proj
        ^(audio_)?time_embed \1adaln_single
        prompt_adaln prompt_adaln_single
        av_cross_attn_(\w+_scale_shift) av_ca_\1_adaln_single
        av_cross_attn_\w+_(.2._gate) av_ca_\1_adaln_single
        (video|audio)_a2v_cross_attn_scale_shift_table scale_shift_table_a2v_ca_\1
        norm_([qk]) \1_norm
    """)  # fmt: skip


def _ltx_connectors(weights, config):
    return _renamed(weights, rf"""
        ^(video|audio)_connector {PREFIX}\1_embeddings_connector
        transformer_blocks transformer_1d_blocks
        norm_([qk]) \1_norm
        ^(\w*)text_proj_in text_embedding_projection.\1aggregate_embed
    """)  # fmt: skip


def _ltx_vae(weights, config):
    """For the audio VAE too, which has only its statistics renamed."""
    lines = [r"encoder\.mid_block encoder.DOWN.8", r"decoder\.mid_block decoder.UP.0"]
    for n in range(4):
        lines += [rf"down_blocks\.{n}\.downsamplers\.0 DOWN.{2 * n + 1}", rf"down_blocks\.{n} DOWN.{2 * n}"]
        lines += [rf"up_blocks\.{n}\.upsamplers\.0 UP.{2 * n + 1}", rf"up_blocks\.{n} UP.{2 * n + 2}"]
    return _renamed(weights, "\n".join(lines) + r"""
        DOWN down_blocks
        UP up_blocks
        resnets res_blocks
        latents_(mean|std) per_channel_statistics.\1-of-means
    """)  # fmt: skip


def _ltx_vocoder(weights, config):
    return _renamed(weights, r"""
        upsamplers ups
        resnets resblocks
        conv_in conv_pre
        conv_out conv_post
        act_out act_post
        downsample\.filter downsample.lowpass.filter
    """)  # fmt: skip


def _flux2_vae(weights, config):
    """The original's names. ComfyUI's own file has diffusers'."""
    return _renamed(_ldm_vae(weights, config), r"""
        ^quant_conv encoder.quant_conv
        ^post_quant_conv decoder.post_quant_conv
    """)  # fmt: skip


def _mistral(weights, config):
    """Without the last ten layers, the final norm and the head."""
    weights = _renamed(weights, r"^(model\.language_model|language_model\.model) model")
    kept = {
        name: each
        for name, each in weights.items()
        if not re.search(r"^model\.(layers\.3\d|norm)|lm_head", name)
    }
    return kept | {"tekken_model": _as_bytes(tekken_model())}


def _mochi(weights, config):
    _fused(weights, "attn.qkv_x", "attn1.to_q", "attn1.to_k", "attn1.to_v")
    _fused(weights, "attn.qkv_y", "attn1.add_q_proj", "attn1.add_k_proj", "attn1.add_v_proj")
    return _under(PREFIX, _renamed(_with_halves_swapped(weights, r"^norm_out\.|net\.0\.proj"), r"""
        ^patch_embed x_embedder
        ^time_embed\.timestep_embedder\.linear_1 t_embedder.mlp.0
        ^time_embed\.timestep_embedder\.linear_2 t_embedder.mlp.2
        ^time_embed\.pooler t5_y_embedder
        ^time_embed\.caption_proj t5_yproj
        ^transformer_blocks blocks
        norm1\.linear mod_x
        norm1_context\.linear(_1)? mod_y
        attn1\.norm_([qk]) attn.\1_norm_x
        attn1\.norm_added_([qk]) attn.\1_norm_y
        attn1\.to_out\.0 attn.proj_x
        attn1\.to_add_out attn.proj_y
        \.ff\. .mlp_x.
        \.ff_context\. .mlp_y.
        net\.0\.proj w1
        net\.2 w2
        ^norm_out\.linear final_layer.mod
        ^proj_out final_layer.linear
    """))  # fmt: skip


def _unet(weights, config):
    lines, layers = [], config["layers_per_block"] + 1
    for level in range(len(config["block_out_channels"])):
        for place in range(layers):
            block = level * layers + place
            for ours, theirs in (("resnets", 0), ("attentions", 1)):
                lines += [rf"^down_blocks\.{level}\.{ours}\.{place} input_blocks.{block + 1}.{theirs}"]
                lines += [rf"^up_blocks\.{level}\.{ours}\.{place} output_blocks.{block}.{theirs}"]
        lines += [rf"^down_blocks\.{level}\.downsamplers\.0\.conv input_blocks.{(level + 1) * layers}.0.op"]
        lines += [rf"^up_blocks\.{level}\.upsamplers\.0 output_blocks.{(level + 1) * layers - 1}.2"]
    return _renamed(weights, r"""
        (resnets\.\d)\.norm1 \1.in_layers.0
        (resnets\.\d)\.conv1 \1.in_layers.2
        (resnets\.\d)\.norm2 \1.out_layers.0
        (resnets\.\d)\.conv2 \1.out_layers.3
        time_emb_proj emb_layers.1
        conv_shortcut skip_connection
        ^mid_block\.resnets\.0 middle_block.0
        ^mid_block\.attentions\.0 middle_block.1
        ^mid_block\.resnets\.1 middle_block.2
        ^time_embedding\.linear_1 time_embed.0
        ^time_embedding\.linear_2 time_embed.2
        ^add_embedding\.linear_1 label_emb.0.0
        ^add_embedding\.linear_2 label_emb.0.2
        ^conv_in input_blocks.0.0
        ^conv_norm_out out.0
        ^conv_out out.2
    """ + "\n".join(lines))  # fmt: skip


def _wan_vae(weights, config):
    blocks, lines = config["num_res_blocks"], []
    for level in range(4):
        if config.get("is_residual"):  # Wan 2.2 has a list for each level, and 2.1 one for them all.
            for way, count in (("down", blocks), ("up", blocks + 1)):
                lines += [rf"{way}_blocks\.{level}\.resnets {way}samples.{level}.{way}samples"]
                lines += [rf"{way}_blocks\.{level}\.{way}sampler {way}samples.{level}.{way}samples.{count}"]
        else:
            first = level * (blocks + 2)
            lines += [rf"up_blocks\.{level}\.resnets\.{n} upsamples.{first + n}" for n in range(blocks + 1)]
            lines += [rf"up_blocks\.{level}\.upsamplers\.0 upsamples.{first + blocks + 1}"]
    return _renamed(weights, "\n".join(lines) + r"""
        down_blocks downsamples
        \.norm1 .residual.0
        \.conv1 .residual.2
        \.norm2 .residual.3
        \.conv2 .residual.6
        conv_shortcut shortcut
        mid_block\.resnets\.0 middle.0
        mid_block\.attentions\.0 middle.1
        mid_block\.resnets\.1 middle.2
        conv_in conv1
        norm_out head.0
        conv_out head.2
        ^quant_conv conv1
        ^post_quant_conv conv2
    """)  # fmt: skip


def _ldm_vae(weights, config):
    """Attention is made of convolutions. All but HunyuanVideo 1.5's number the decoder's levels backwards."""
    levels = list(range(len(config["block_out_channels"])))
    theirs = levels if config["_class_name"].endswith("15") else levels[::-1]
    cells = [1] * (3 if "Hunyuan" in config["_class_name"] else 2)
    weights = {
        name: each.view(*each.shape, *cells) if each.ndim == 2 else each for name, each in weights.items()
    }
    return _renamed(weights, "\n".join(rf"up_blocks\.{n} up.{theirs[n]}" for n in levels) + r"""
        down_blocks down
        mid_block\.resnets\.0 mid.block_1
        mid_block\.resnets\.1 mid.block_2
        mid_block\.attentions\.0 mid.attn_1
        resnets block
        samplers\.0 sample
        conv_shortcut nin_shortcut
        group_norm norm
        to_out\.0 proj_out
        to_([qkv]) \1
        conv_norm_out norm_out
    """)  # fmt: skip


def _mochi_vae(weights, config):
    counts, lines = config["layers_per_block"], []
    for n in range(max(counts)):
        lines += [rf"encoder\.block_in\.resnets\.{n} encoder.layers.{n + 1}"]
        lines += [rf"encoder\.block_out\.resnets\.{n} encoder.layers.{counts[0] + 4 + n}"]
        lines += [rf"(down_blocks\.\d)\.resnets\.{n} \1.layers.{n + 1}"]
        lines += [rf"decoder\.block_in\.resnets\.{n} decoder.blocks.0.{n + 1}"]
    for level in range(3):
        lines += [
            rf"down_blocks\.{level} layers.{counts[0] + 1 + level}",
            rf"up_blocks\.{level} blocks.{level + 1}",
        ]
    return _renamed(_fused(weights, "qkv", "to_q", "to_k", "to_v"), r"""
        attentions\.(\d) resnets.\1.attn_block.attn
        norms\.(\d)\.norm_layer resnets.\1.attn_block.norm
    """ + "\n".join(lines) + r"""
        decoder\.block_out\.resnets decoder.blocks.4
        resnets blocks
        conv_in\.conv layers.0
        decoder\.conv_in decoder.blocks.0.0
        proj_in layers.0
        proj_out output_proj
        norm_out\.norm_layer output_norm
        to_out\.0 out
        norm1\.norm_layer stack.0
        conv1\.conv stack.2
        norm2\.norm_layer stack.3
        conv2\.conv stack.5
    """)  # fmt: skip


def _open_clip(weights):
    for kind in ("weight", "bias"):
        _fused(weights, f"attn.in_proj_{kind}", *(f"self_attn.{letter}_proj.{kind}" for letter in "qkv"))
    weights |= {"text_projection": weights.pop("text_projection.weight").T, "logit_scale": torch.ones(())}
    return _renamed(weights, r"""
        text_model\.embeddings\.position_embedding\.weight positional_embedding
        text_model\.embeddings\.token_embedding token_embedding
        text_model\.final_layer_norm ln_final
        text_model\.encoder\.layers transformer.resblocks
        self_attn attn
        layer_norm(\d) ln_\1
        fc1 c_fc
        fc2 c_proj
    """)  # fmt: skip


_WRITERS = {
    "WanTransformer3DModel": _wan,
    "FluxTransformer2DModel": _flux_like,
    "HunyuanVideoTransformer3DModel": lambda *args: _under("model.model.", _flux_like(*args)),
    "HunyuanVideo15Transformer3DModel": _flux_like,
    "MochiTransformer3DModel": _mochi,
    "QwenImageTransformer2DModel": _qwen_image,
    "Flux2Transformer2DModel": _flux2,
    "ZImageTransformer2DModel": _z_image,
    "Krea2Transformer2DModel": _krea2,
    "LTX2VideoTransformer3DModel": _ltx2,
    "LTX2TextConnectors": _ltx_connectors,
    "LTX2Vocoder": _ltx_vocoder,
    "LTX2VocoderWithBWE": _ltx_vocoder,
    "AutoencoderKLLTX2Video": _ltx_vae,
    "AutoencoderKLLTX2Audio": _ltx_vae,
    "AutoencoderKLFlux2": _flux2_vae,
    "UNet2DConditionModel": _unet,
    "AutoencoderKLWan": _wan_vae,
    "AutoencoderKLQwenImage": _wan_vae,
    "AutoencoderKL": _ldm_vae,
    "AutoencoderKLHunyuanVideo": _ldm_vae,
    "AutoencoderKLHunyuanVideo15": _ldm_vae,
    "AutoencoderKLMochi": _mochi_vae,
    "UMT5EncoderModel": lambda weights, _: weights | {"spiece_model": _as_bytes(sentencepiece_model())},
    "T5EncoderModel": lambda weights, _: weights | {"encoder.embed_tokens.weight": weights["shared.weight"]},
    "CLIPTextModel": lambda weights, _: _under("text_model.", weights),
    "CLIPTextModelWithProjection": lambda weights, _: weights,
    "CLIPVisionModel": lambda weights, _: _under("vision_model.", weights),
    "LlamaModel": lambda weights, _: _under("model.", weights),
    "Qwen2_5_VLTextModel": lambda weights, _: _under("model.", weights),
    "Qwen3Model": lambda weights, _: _under("model.", weights),
    "Qwen3ForCausalLM": lambda weights, _: weights,
    "Qwen3VLModel": lambda weights, _: _under("model.", weights),
    "Mistral3ForConditionalGeneration": _mistral,
    "Gemma3ForCausalLM": lambda weights, _: weights | {"spiece_model": _as_bytes(sentencepiece_model())},
    "Qwen2_5_VLForConditionalGeneration": lambda weights, _: weights,
}

if __name__ == "__main__":
    print(json.dumps(write_comfyui_files(*sys.argv[1:]), indent=1))
