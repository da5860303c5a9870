"""Which networks a file holds, told from the names of its tensors. Nothing here imports torch."""

import re
from collections.abc import Collection
from pathlib import Path

from reelfeed.errors import ReelfeedError
from reelfeed.families.formats.denoisers import formats_by_class
from reelfeed.families.formats.header import find_scales, read_header
from reelfeed.families.formats.parts import OPTIONS, Part, Role

_LANGUAGE_MODEL = "embed_tokens.weight layers.0.input_layernorm.weight"
_LTX_VAE = "decoder.up_blocks.0.res_blocks.0.conv1.conv.weight encoder.conv_in.conv.weight"
_LTX_VAE_OF_DIFFUSERS = "decoder.mid_block.resnets.0.conv1.conv.weight latents_mean"

# An architecture, its role, and for each spelling of its names a few tensors that tell it from those below.
# One that follows * may be anywhere in the file, and one that follows ! must be absent. The families'
# own denoisers come before these. Some are listed only to be named in errors.
_Kind = tuple[str, Role, tuple[str, ...]]
_KINDS: tuple[_Kind, ...] = (
    ("Lumina 2", "denoiser", ("cap_embedder.1.weight",)),
    ("LTX-Video", "denoiser", ("patchify_proj.weight adaln_single.linear.weight",)),
    ("MiniMax H3", "denoiser", ("video_patch_proj.weight audio_patch_proj.weight",)),
    ("Wan", "VAE", ("decoder.middle.0.residual.0.gamma", "decoder.mid_block.attentions.0.to_qkv.weight")),
    ("HunyuanVideo 1.5", "VAE", ("decoder.conv_in.conv.weight decoder.norm_out.gamma",)),
    ("HunyuanVideo", "VAE", ("decoder.conv_in.conv.weight quant_conv.weight",)),
    ("Mochi", "VAE", ("decoder.output_proj.weight", "decoder.proj_out.weight encoder.proj_in.weight")),
    ("LTX-Video", "VAE", (f"{_LTX_VAE} decoder.last_scale_shift_table",)),
    ("LTX-2.5 diffusion-decoder", "VAE", ("decoder.conv_in_x_t.weight",)),
    (
        "LTX-2.3",
        "VAE",
        (
            f"{_LTX_VAE} decoder.up_blocks.7.conv.conv.weight",
            f"{_LTX_VAE_OF_DIFFUSERS} decoder.up_blocks.3.upsamplers.0.conv.conv.weight",
        ),
    ),
    ("LTX-2.0", "VAE", (_LTX_VAE, _LTX_VAE_OF_DIFFUSERS)),
    (
        "LTX-2 audio",
        "VAE",
        (
            "encoder.mid.block_1.conv1.conv.weight per_channel_statistics.std-of-means",
            "encoder.mid.block_1.conv1.conv.weight latents_std",
        ),
    ),
    ("FLUX.2", "VAE", ("bn.running_mean decoder.conv_in.weight",)),
    ("SDXL or FLUX.1", "VAE", ("decoder.conv_in.weight encoder.conv_in.weight",)),
    ("LTX-2.3", "vocoder", ("bwe_generator.conv_pre.weight",)),
    ("LTX-2.0", "vocoder", ("conv_pre.weight conv_post.weight ups.0.weight",)),
    (
        "UMT5",
        "text encoder",
        (
            "encoder.block.1.layer.0.SelfAttention.relative_attention_bias.weight",
            "encoder.final_layer_norm.weight spiece_model",
        ),
    ),
    ("T5", "text encoder", ("encoder.final_layer_norm.weight",)),
    (
        "CLIP",
        "text encoder",
        (
            "text_model.embeddings.token_embedding.weight",
            "embeddings.token_embedding.weight",
            "ln_final.weight token_embedding.weight",
        ),
    ),
    ("Qwen2.5-VL", "text encoder", ("layers.0.self_attn.k_proj.bias embed_tokens.weight",)),
    ("Gemma 4", "text encoder", (f"{_LANGUAGE_MODEL} layers.0.layer_scalar",)),
    (
        "Gemma 3",
        "text encoder",
        (f"{_LANGUAGE_MODEL} layers.0.pre_feedforward_layernorm.weight layers.0.self_attn.q_norm.weight",),
    ),
    ("Gemma 2", "text encoder", (f"{_LANGUAGE_MODEL} layers.0.pre_feedforward_layernorm.weight",)),
    ("Qwen3-VL", "text encoder", (f"{_LANGUAGE_MODEL} *deepstack_merger_list.0.norm.weight",)),
    ("Qwen3", "text encoder", (f"{_LANGUAGE_MODEL} layers.0.self_attn.q_norm.weight",)),
    (
        "Mistral 3",
        "text encoder",
        (f"{_LANGUAGE_MODEL} *tekken_model", f"{_LANGUAGE_MODEL} *patch_merger.merging_layer.weight"),
    ),
    ("Llama", "text encoder", (_LANGUAGE_MODEL,)),
    ("Qwen2.5-VL", "vision tower", ("merger.ln_q.weight patch_embed.proj.weight",)),
    ("LTX-2", "connector", ("transformer_1d_blocks.0.attn1.to_q.weight",)),
    ("LTX-2.3", "projection", ("video_aggregate_embed.weight",)),
    ("LTX-2.0", "projection", ("aggregate_embed.weight",)),
    ("CLIP", "image encoder", ("embeddings.class_embedding",)),
)
# Within a network, these hold more of the same, though it looks like another.
_HALVES = ("text_model.", "vocoder.", "bwe_generator.")
# By text encoder, the tensor in which ComfyUI keeps its tokenizer.
_TOKENIZERS = {"UMT5": "spiece_model", "Mistral 3": "tekken_model", "Gemma 4": "tokenizer_json"}
_ADAPTER = re.compile(r"[._](lora[._](A|down)|lokr_w1|hada_w1)")


def read_parts(path: Path, option: str, role: Role) -> list[Part]:
    """All that a file holds. One without a network in this `role` is refused, and named for what it is."""
    header = read_header(path, f"`{option}`")
    if any(map(_ADAPTER.search, header)):
        raise ReelfeedError(
            f"The `{option}` {path} is a LoRA, and not a whole {role}. Name the {role} that it was made for. "
            "A LoRA goes in `init_lora` to train on from it, or in `weights` to sample it."
        )
    scales = find_scales(header, path)
    found = _find_networks(header)
    parts, marks = [], frozenset(name for name in header if "." not in name or name.startswith("edm_"))
    for prefix, (kind, its_role) in found.items():
        inner = tuple(other for other in found if other != prefix and other.startswith(prefix))
        own = {
            name[len(prefix) :]: name
            for name in header
            if name.startswith(prefix) and not name.startswith(inner)
        }
        shapes = {name: header[whole].shape for name, whole in own.items()}
        own_scales = {name: scales[whole] for name, whole in own.items() if whole in scales}
        tokenizer = next((name for name in header if name.rpartition(".")[2] == _TOKENIZERS.get(kind)), None)
        parts.append(Part(path, kind, its_role, prefix, shapes, own_scales, marks, tokenizer))
    if not parts:
        raise ReelfeedError(
            f"The `{option}` {path} holds no {role} of a known family. Its first tensor is "
            f"{min(header, default='missing')}. If it is one of several numbered files, name the diffusers "
            "folder that holds them all as `model`."
        )
    if all(OPTIONS[part.role] != OPTIONS[role] for part in parts):
        raise ReelfeedError(
            f"The `{option}` {path} holds {parts[0]}, and no {role}. Give it as `{OPTIONS[parts[0].role]}`."
        )
    return parts


def _find_networks(names: Collection[str]) -> dict[str, tuple[str, Role]]:
    """By the prefix of its names, each network's kind and role."""

    def has(prefix: str, name: str) -> bool:
        if name[0] == "!":
            return not has(prefix, name[1:])
        return any(each.endswith(name[1:]) for each in names) if name[0] == "*" else prefix + name in names

    found: dict[str, tuple[str, Role]] = {}
    denoisers: list[_Kind] = [(each.kind, "denoiser", each.marks) for each in formats_by_class().values()]
    for kind, role, spellings in (*denoisers, *_KINDS):
        for first, *others in map(str.split, spellings):
            for prefix in [name.removesuffix(first) for name in names if name.endswith(first)]:
                is_whole_name = prefix[-1:] in ("", ".")
                wholes = [each for each, (_, its_role) in found.items() if its_role == role]
                is_half = any(prefix == whole + half for whole in wholes for half in _HALVES)
                if is_whole_name and not is_half and all(has(prefix, other) for other in others):
                    found.setdefault(prefix, (kind, role))
    return found
