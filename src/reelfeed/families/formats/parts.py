"""Which networks a file holds, told from the names of its tensors. Nothing here imports torch."""

import dataclasses
import re
from pathlib import Path
from typing import Literal

from reelfeed.errors import ReelfeedError
from reelfeed.families.formats.header import find_scales, read_header

Role = Literal["denoiser", "VAE", "text encoder", "image encoder"]

TOKENIZER = "spiece_model"  # ComfyUI keeps UMT5's SentencePiece model among its weights.
OPTIONS: dict[Role, str] = {
    "denoiser": "model",
    "VAE": "vae_file",
    "text encoder": "text_encoder_file",
    "image encoder": "image_encoder_file",
}

# An architecture, its role, and for each spelling of its names a few tensors that tell it from those below.
_KINDS: tuple[tuple[str, Role, tuple[str, ...]], ...] = (
    ("Wan", "denoiser", ("head.modulation", "condition_embedder.time_proj.weight")),
    ("HunyuanVideo 1.5", "denoiser", ("cond_type_embedding.weight", "cond_type_embed.weight")),
    ("HunyuanVideo", "denoiser", ("txt_in.input_embedder.weight", "context_embedder.proj_in.weight")),
    ("Qwen-Image", "denoiser", ("transformer_blocks.0.img_mod.1.weight",)),
    (
        "FLUX.1",
        "denoiser",
        (
            "double_blocks.0.img_mod.lin.weight img_in.weight",
            "single_transformer_blocks.0.proj_mlp.weight time_text_embed.text_embedder.linear_1.weight",
        ),
    ),
    ("Mochi", "denoiser", ("t5_yproj.weight", "time_embed.caption_proj.weight")),
    (
        "Stable Diffusion",
        "denoiser",
        ("input_blocks.0.0.weight out.2.weight", "time_embedding.linear_1.weight conv_out.weight"),
    ),
    ("Wan", "VAE", ("decoder.middle.0.residual.0.gamma", "decoder.mid_block.attentions.0.to_qkv.weight")),
    ("HunyuanVideo 1.5", "VAE", ("decoder.conv_in.conv.weight decoder.norm_out.gamma",)),
    ("HunyuanVideo", "VAE", ("decoder.conv_in.conv.weight quant_conv.weight",)),
    ("Mochi", "VAE", ("decoder.output_proj.weight", "decoder.proj_out.weight encoder.proj_in.weight")),
    ("SDXL or FLUX.1", "VAE", ("decoder.conv_in.weight encoder.conv_in.weight",)),
    (
        "UMT5",
        "text encoder",
        (
            "encoder.block.1.layer.0.SelfAttention.relative_attention_bias.weight",
            f"encoder.final_layer_norm.weight {TOKENIZER}",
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
    ("Qwen3 or Gemma", "text encoder", ("layers.0.self_attn.q_norm.weight embed_tokens.weight",)),
    ("Llama", "text encoder", ("layers.0.input_layernorm.weight embed_tokens.weight",)),
    ("CLIP", "image encoder", ("embeddings.class_embedding",)),
)
_ADAPTER = re.compile(r"[._](lora[._](A|down)|lokr_w1|hada_w1)")


@dataclasses.dataclass(frozen=True)
class Part:
    """One network in a file. Its names are without the `prefix` that they have there."""

    path: Path
    kind: str
    role: Role
    prefix: str
    shapes: dict[str, tuple[int, ...]]
    scales: dict[str, str]
    """The whole name of the scale of each weight that has one."""
    marks: frozenset[str]
    """The file's tensors that belong to no module, such as `v_pred`."""

    def __str__(self) -> str:
        return f"the {self.kind} {self.role}"

    def shape(self, *spellings: str) -> tuple[int, ...]:
        """Of the first of these tensors that it has."""
        if found := [self.shapes[name] for name in spellings if name in self.shapes]:
            return found[0]
        raise ReelfeedError(
            f"{self.path} holds {self}, but it lacks {spellings[0]}. Use the whole model's file."
        )

    def has(self, pattern: str) -> bool:
        return any(re.match(pattern, name) for name in self.shapes)

    def count(self, pattern: str) -> int:
        """How many numbered modules follow this start of a name."""
        found = (re.match(rf"(?:{pattern})\.(\d+)\.", name) for name in self.shapes)
        return len({match[1] for match in found if match})


def read_parts(path: Path, option: str, role: Role) -> list[Part]:
    """All that a file holds. One without a network in this `role` is refused, and named for what it is."""
    header = read_header(path, f"`{option}`")
    if any(map(_ADAPTER.search, header)):
        raise ReelfeedError(
            f"The `{option}` {path} is a LoRA, and not a whole {role}. Name the {role} that it was made for. "
            "A LoRA goes in `init_lora` to train on from it, or in `weights` to sample it."
        )
    scales = find_scales(header, path)
    found: dict[str, tuple[str, Role]] = {}
    for kind, its_role, spellings in _KINDS:
        for first, *others in map(str.split, spellings):
            for prefix in [name.removesuffix(first) for name in header if name.endswith(first)]:
                is_whole_name = prefix[-1:] in ("", ".")
                is_same = any(prefix == f"{each}text_model." for each in found)
                if is_whole_name and not is_same and all(prefix + other in header for other in others):
                    found.setdefault(prefix, (kind, its_role))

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
        parts.append(Part(path, kind, its_role, prefix, shapes, own_scales, marks))
    if not parts:
        raise ReelfeedError(
            f"The `{option}` {path} holds no {role} of a known family. Its first tensor is "
            f"{min(header, default='missing')}. If it is one of several numbered files, name the diffusers "
            "folder that holds them all as `model`."
        )
    if all(part.role != role for part in parts):
        raise ReelfeedError(
            f"The `{option}` {path} holds {parts[0]}, and no {role}. Give it as `{OPTIONS[parts[0].role]}`."
        )
    return parts
