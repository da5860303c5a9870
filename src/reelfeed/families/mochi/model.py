"""Mochi 1: video from masked T5 states. Its time runs from noise to clean, against every other family's."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from reelfeed.families import joint_attention as joint
from reelfeed.families.base import Batch, Model
from reelfeed.families.formats.denoisers import DenoiserFormat, Fit, head_sizes
from reelfeed.families.formats.parts import Part
from reelfeed.families.formats.slots import HasSlots, Slot, field_width, text_slot, vae_slot
from reelfeed.families.joint_attention import BlockLayouts, fuse_layers, split_layers
from reelfeed.families.runtime import tiny_parts
from reelfeed.families.runtime.host import host_mask, mask_arguments
from reelfeed.families.runtime.tiny import tiny_tokenizer
from reelfeed.families.spec import Config, Fields, LoraLayers, ModelSpec, TextPadding

if TYPE_CHECKING:
    import torch
    from torch import Tensor, nn

    from reelfeed.families.runtime.encoders import VaeEncoder

MAX_TEXT_TOKENS = 256
_LINEAR_SCHEDULE_SPAN = 0.025  # of sigma, covered by the first half of the sampling steps
_VAE = {"latent_channels": 12, "spatial_expansions": (2, 2, 2), "temporal_expansions": (1, 2, 3)}
_BLOCK_LAYERS = {
    "attn.qkv_x": ("attn1.to_q", "attn1.to_k", "attn1.to_v"),
    "attn.proj_x": ("attn1.to_out.0",),
    "mlp_x.w1": ("ff.net.0.proj",),
    "mlp_x.w2": ("ff.net.2",),
    "attn.qkv_y": ("attn1.add_q_proj", "attn1.add_k_proj", "attn1.add_v_proj"),
    "attn.proj_y": ("attn1.to_add_out",),
    "mlp_y.w1": ("ff_context.net.0.proj",),
    "mlp_y.w2": ("ff_context.net.2",),
}
_MODULATION_LAYERS = {"mod_x": ("norm1.linear",), "mod_y": ("norm1_context.linear",)}
_COMFYUI_BLOCKS: BlockLayouts = {"transformer_blocks": ("blocks", {**_BLOCK_LAYERS, **_MODULATION_LAYERS})}


def _read_sizes(part: Part) -> Fit:
    width = part.shape("x_embedder.proj.weight", "patch_embed.proj.weight")[0]
    (head_width,) = part.shape("blocks.0.attn.q_norm_x.weight", "transformer_blocks.0.attn1.norm_q.weight")
    stream_width, text_width = part.shape("t5_yproj.weight", "time_embed.caption_proj.weight")
    return ("mochi-1",), head_sizes(width, head_width) | {
        "num_layers": part.count("blocks|transformer_blocks"),
        "pooled_projection_dim": stream_width,
        "text_embed_dim": text_width,
    }


def _slots(model: HasSlots) -> dict[str, Slot]:
    return {
        "vae": vae_slot("Mochi", "AutoencoderKLMochi", model.spec.latent_channels),
        "text_encoder": text_slot("T5", "T5EncoderModel", field_width(model)),
    }


_FILE_FORMAT = DenoiserFormat(
    kind="Mochi",
    marks=("t5_yproj.weight", "time_embed.caption_proj.weight"),
    read_sizes=_read_sizes,
    slots=_slots,
)


class Mochi(Model):
    """Mochi 1 text-to-video. The family `mochi-1`."""

    family = "mochi-1"
    default_checkpoint = "genmo/mochi-1-preview"
    pipeline_class = "MochiPipeline"
    denoiser_class = "MochiTransformer3DModel"
    _file_format = _FILE_FORMAT
    text_limit = ("tokenizer", MAX_TEXT_TOKENS)
    block_classes = ("MochiTransformerBlock",)
    lora_targets = tuple(part for parts in _BLOCK_LAYERS.values() for part in parts)
    sampling_steps = 64
    sampling_guidance = 4.5

    real_configs: ClassVar[Mapping[str, Config]] = {
        "model_index": {},
        "scheduler": {"invert_sigmas": True},
        "vae": _VAE,
        "transformer": {
            "num_layers": 48,
            "num_attention_heads": 24,
            "attention_head_dim": 128,
            "pooled_projection_dim": 1536,  # the width of the text stream
            "patch_size": 2,
            "text_embed_dim": 4096,
        },
    }
    tiny_configs: ClassVar[Mapping[str, Config]] = {
        **real_configs,
        "vae": {
            **_VAE,
            "encoder_block_out_channels": (32, 32, 32, 32),  # its norms have 32 groups
            "decoder_block_out_channels": (32, 32, 32, 32),
            "layers_per_block": (0, 1, 1, 1, 0),
        },
        "transformer": {
            **real_configs["transformer"],
            "num_layers": 2,
            "num_attention_heads": 2,
            "attention_head_dim": 16,
            "pooled_projection_dim": 16,
            "text_embed_dim": 16,
        },
    }

    @classmethod
    def describe(cls, configs: Mapping[str, Config]) -> ModelSpec:
        vae, transformer = configs["vae"], configs["transformer"]
        space_ratio, patch_side = math.prod(vae["spatial_expansions"]), transformer["patch_size"]
        return ModelSpec(
            family=cls.family,
            latent_channels=vae["latent_channels"],
            space_ratio=space_ratio,
            time_ratio=math.prod(vae["temporal_expansions"]),
            patch=(1, patch_side, patch_side),
            pixel_multiple=patch_side * space_ratio,  # the pipeline asks for less, and then fails
            fps=30,
            default_resolution=640,
            default_frames=(1, 19, 37, 61, 85, 163),
            cost=joint.joint_cost(
                transformer, joint.TYPICAL_TEXT_TOKENS, transformer["pooled_projection_dim"]
            ),
            text_shapes={"text_embeds": (-1, transformer["text_embed_dim"])},
            text_padding={"text_embeds": TextPadding(None, "text_mask")},
        )

    @classmethod
    def build_tiny(cls) -> Any:
        import diffusers

        transformer = diffusers.MochiTransformer3DModel(**cls.tiny_configs["transformer"])
        transformer.pos_frequencies.normal_(std=0.1)  # they start at zero, which would hide positions
        return diffusers.MochiPipeline(
            scheduler=diffusers.FlowMatchEulerDiscreteScheduler(**cls.tiny_configs["scheduler"]),
            vae=diffusers.AutoencoderKLMochi(**cls.tiny_configs["vae"]),
            tokenizer=tiny_tokenizer(),
            text_encoder=tiny_parts.t5_encoder(transformer.config.text_embed_dim),
            transformer=transformer,
        )

    @property
    def _no_tokens_for_empty_prompt(self) -> bool:
        return bool(self.checkpoint.configs["model_index"].get("force_zeros_for_empty_prompt"))

    def text_identity(self) -> str:
        return super().text_identity() + "0" * self._no_tokens_for_empty_prompt

    def encode_texts(self, pipeline: Any, prompts: list[str], device: torch.device) -> list[Fields]:
        # Under `force_zeros_for_empty_prompt`, the pipeline blanks any batch that ends in an empty prompt.
        tokens = pipeline.tokenizer(
            self._shorten(pipeline, prompts),
            padding=True,
            truncation=True,
            max_length=MAX_TEXT_TOKENS,
            return_tensors="pt",
        ).to(device)
        states = pipeline.text_encoder(tokens.input_ids, attention_mask=tokens.attention_mask)[0]
        return [
            {"text_embeds": text[:0] if self._no_tokens_for_empty_prompt and not prompt else text}
            for prompt, text in zip(
                prompts, joint.without_padding(states, tokens.attention_mask), strict=True
            )
        ]

    def vae_encoder(self, vae: Any, total_pixels: int) -> VaeEncoder:
        from reelfeed.families.runtime.encoders import MochiVaeEncoder

        return MochiVaeEncoder(vae)

    def _prepare_denoiser(self, denoiser: nn.Module) -> None:
        from reelfeed.families.mochi.attention import prepare

        prepare(denoiser)

    def target(self, clean: Tensor, noise: Tensor, sigma: Tensor) -> Tensor:
        return clean - noise

    def predict(self, denoiser: nn.Module, noisy: Tensor, sigma: Tensor, batch: Batch) -> Tensor:
        prediction: Tensor = denoiser(
            hidden_states=noisy,
            timestep=1000 * (1 - sigma),
            encoder_hidden_states=batch["text_embeds"].to(noisy.dtype),
            encoder_attention_mask=batch["text_mask"],
            return_dict=False,
            **mask_arguments(batch, host_mask(batch, "text_mask")),
        )[0]
        return prediction

    def sampling_sigmas(self, steps: int, num_tokens: int) -> list[float]:
        from diffusers.pipelines.mochi.pipeline_mochi import linear_quadratic_schedule

        return list(linear_quadratic_schedule(steps, _LINEAR_SCHEDULE_SPAN)) if steps > 1 else [1.0]

    def comfyui_layers(self, layers: LoraLayers) -> LoraLayers:
        return fuse_layers(self, _swap_gates(layers), _COMFYUI_BLOCKS)

    def diffusers_layers(self, layers: LoraLayers) -> LoraLayers | None:
        split = split_layers(self, layers, _COMFYUI_BLOCKS)
        return split and _swap_gates(split)


def _swap_gates(layers: LoraLayers) -> LoraLayers:
    """ComfyUI keeps the two halves of a gated feed-forward layer in the other order."""
    return {
        name: (down, up.roll(len(up) // 2, dims=0) if name.endswith(".net.0.proj") else up)
        for name, (down, up) in layers.items()
    }
