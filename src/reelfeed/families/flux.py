"""FLUX.1-dev: images from T5 tokens and a pooled CLIP vector, with guidance as an input."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from reelfeed.families import joint_attention as joint
from reelfeed.families.base import Batch
from reelfeed.families.formats.denoisers import (
    DenoiserFormat,
    Fit,
    guided_block_sizes,
    joint_block_sizes,
    unsupported,
)
from reelfeed.families.formats.parts import Part
from reelfeed.families.formats.renaming import Rows, at_stock_width, renamed
from reelfeed.families.formats.slots import HasSlots, Slot, field_width, text_slot, vae_slot
from reelfeed.families.runtime import tiny_parts
from reelfeed.families.runtime.tiny import tiny_tokenizer
from reelfeed.families.spec import Config, Fields, LoraLayers, ModelSpec, image_spec

if TYPE_CHECKING:
    import torch
    from torch import Tensor, nn

TEXT_TOKENS = 512
_SCHEDULER = {
    "shift": 3.0,
    "use_dynamic_shifting": True,
    "base_shift": 0.5,
    "max_shift": 1.15,
    "base_image_seq_len": 256,
    "max_image_seq_len": 4096,
}
_LATENTS = {"latent_channels": 16, "scaling_factor": 0.3611, "shift_factor": 0.1159}


def _read_sizes(part: Part) -> Fit:
    width, in_channels = part.shape("img_in.weight", "x_embedder.weight")
    if in_channels != 64:
        raise unsupported(part, "FLUX.1 Fill, Canny or Depth")
    sizes = joint_block_sizes(part, width) | guided_block_sizes(part, "FLUX.1-schnell")
    return ("flux-dev",), sizes | {
        "joint_attention_dim": part.shape("txt_in.weight", "context_embedder.weight")[1]
    }


def _slots(model: HasSlots) -> dict[str, Slot]:
    return {
        "vae": vae_slot("SDXL or FLUX.1", "AutoencoderKL", model.spec.latent_channels),
        "text_encoder": text_slot("CLIP", "CLIPTextModel", field_width(model, "pooled_embeds")),
        "text_encoder_2": text_slot("T5", "T5EncoderModel", field_width(model)),
    }


def _convert(rows: Rows, config: Any) -> Rows:
    return at_stock_width("FluxTransformer2DModel", renamed(rows, {r"_norm\.weight$": "_norm.scale"}), config)


_FILE_FORMAT = DenoiserFormat(
    kind="FLUX.1",
    marks=(
        "double_blocks.0.img_mod.lin.weight img_in.weight",
        "single_transformer_blocks.0.proj_mlp.weight time_text_embed.text_embedder.linear_1.weight",
    ),
    read_sizes=_read_sizes,
    slots=_slots,
    convert=_convert,
)


class Flux(joint.JointAttentionModel):
    """FLUX.1-dev text-to-image, with guidance as an input. The family `flux-dev`."""

    family = "flux-dev"
    default_checkpoint = "black-forest-labs/FLUX.1-dev"
    pipeline_class = "FluxPipeline"
    denoiser_class = "FluxTransformer2DModel"
    _file_format = _FILE_FORMAT
    text_limit = ("tokenizer_2", TEXT_TOKENS)
    block_classes = ("FluxTransformerBlock", "FluxSingleTransformerBlock")
    lora_targets = (*joint.ATTENTION_LAYERS, *joint.FEED_FORWARD_LAYERS, *joint.SINGLE_STREAM_LAYERS)
    text_components = ("tokenizer", "text_encoder", "tokenizer_2", "text_encoder_2")
    vae_has_time_axis = False
    sampling_steps = 28
    sampling_guidance = 3.5
    has_embedded_guidance = True

    real_configs: ClassVar[Mapping[str, Config]] = {
        "model_index": {},
        "scheduler": _SCHEDULER,
        "vae": {**_LATENTS, "block_out_channels": (128, 256, 512, 512)},
        "transformer": {
            "in_channels": 64,
            "num_layers": 19,
            "num_single_layers": 38,
            "num_attention_heads": 24,
            "attention_head_dim": 128,
            "joint_attention_dim": 4096,
            "pooled_projection_dim": 768,
            "guidance_embeds": True,
        },
    }
    tiny_configs: ClassVar[Mapping[str, Config]] = {
        **real_configs,
        "vae": {**_LATENTS, "block_out_channels": (4, 4, 8, 8)},
        "transformer": {
            **real_configs["transformer"],
            "num_layers": 1,
            "num_single_layers": 1,
            "num_attention_heads": 2,
            "attention_head_dim": 16,
            "axes_dims_rope": (4, 6, 6),
            "joint_attention_dim": 16,
            "pooled_projection_dim": 8,
        },
    }

    @classmethod
    def describe(cls, configs: Mapping[str, Config]) -> ModelSpec:
        vae, transformer = configs["vae"], configs["transformer"]
        return image_spec(
            cls.family,
            channels=vae["latent_channels"],
            halvings=len(vae["block_out_channels"]) - 1,
            patch_side=2,
            cost=joint.joint_cost(transformer, TEXT_TOKENS),
            text_shapes={
                "text_embeds": (TEXT_TOKENS, transformer["joint_attention_dim"]),
                "pooled_embeds": (transformer["pooled_projection_dim"],),
            },
            text_padding={},  # T5's padding is not zero and is attended to, so it is stored
        )

    @classmethod
    def build_tiny(cls) -> Any:
        from diffusers import FlowMatchEulerDiscreteScheduler, FluxPipeline, FluxTransformer2DModel
        from transformers import CLIPTextModel

        transformer = cls.tiny_configs["transformer"]
        return FluxPipeline(
            scheduler=FlowMatchEulerDiscreteScheduler(**_SCHEDULER),
            vae=tiny_parts.image_vae(cls.tiny_configs["vae"]),
            tokenizer=tiny_parts.clip_tokenizer(),
            text_encoder=CLIPTextModel(tiny_parts.clip_config(transformer["pooled_projection_dim"])),
            tokenizer_2=tiny_tokenizer(model_max_length=TEXT_TOKENS),
            text_encoder_2=tiny_parts.t5_encoder(transformer["joint_attention_dim"]),
            transformer=FluxTransformer2DModel(**transformer),
        )

    def encode_texts(self, pipeline: Any, prompts: list[str], device: torch.device) -> list[Fields]:
        texts, pooled, _ = pipeline.encode_prompt(
            self._shorten(pipeline, prompts), device=device, max_sequence_length=TEXT_TOKENS
        )
        return [{"text_embeds": text, "pooled_embeds": pooled[i]} for i, text in enumerate(texts)]

    def predict(self, denoiser: nn.Module, noisy: Tensor, sigma: Tensor, batch: Batch) -> Tensor:
        import torch

        from reelfeed.patches import patchify, unpatchify

        text = batch["text_embeds"].to(noisy.dtype)
        grid = [torch.arange(size, device=noisy.device) for size in (1, *(n // 2 for n in noisy.shape[3:]))]
        patches = denoiser(
            hidden_states=patchify(noisy, (1, 2, 2)),
            timestep=sigma,
            guidance=joint.embedded_guidance(batch, sigma),
            encoder_hidden_states=text,
            pooled_projections=batch["pooled_embeds"].to(noisy.dtype),
            img_ids=torch.cartesian_prod(*grid).float(),
            txt_ids=torch.zeros(text.shape[1], 3, device=noisy.device),
            return_dict=False,
        )[0]
        return unpatchify(patches, noisy.shape[2:], (1, 2, 2))

    def comfyui_layers(self, layers: LoraLayers) -> LoraLayers:
        # ComfyUI maps diffusers' names onto slices of its fused weights itself.
        return {f"transformer.{name}": layer for name, layer in layers.items()}
