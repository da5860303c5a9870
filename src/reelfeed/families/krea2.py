"""Krea 2: one stream of text and picture tokens, from twelve layers of Qwen3-VL, over Qwen-Image's VAE."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from reelfeed.families import joint_attention as joint
from reelfeed.families.base import Batch
from reelfeed.families.formats.denoisers import DenoiserFormat, Fit
from reelfeed.families.formats.parts import Part
from reelfeed.families.formats.renaming import by_diffusers
from reelfeed.families.formats.slots import HasSlots, Slot, field_width, text_slot, vae_slot
from reelfeed.families.qwen_image import QwenImage
from reelfeed.families.runtime import tiny_parts
from reelfeed.families.runtime.host import host_mask
from reelfeed.families.spec import Config, Fields, ModelSpec, TextPadding, image_spec

if TYPE_CHECKING:
    import torch
    from torch import Tensor, nn

    from reelfeed.families.runtime.encoders import VaeEncoder

MAX_TEXT_TOKENS = 512
_TURBO_SHIFT = math.exp(1.15)
_TEXT_LAYERS = "text_encoder_select_layers"


def _read_sizes(part: Part) -> Fit:
    """It has one width."""
    return ("krea-2",), {"num_layers": part.count("blocks|transformer_blocks")}


def _slots(model: HasSlots) -> dict[str, Slot]:
    return {
        "vae": vae_slot("Wan", "AutoencoderKLQwenImage", model.spec.latent_channels),
        "text_encoder": text_slot("Qwen3-VL", "Qwen3VLTextModel", field_width(model)),
    }


_FILE_FORMAT = DenoiserFormat(
    kind="Krea 2",
    marks=("txtfusion.projector.weight", "text_fusion.projector.weight"),
    read_sizes=_read_sizes,
    slots=_slots,
    convert=functools.partial(by_diffusers, "Krea2Transformer2DModel"),
    lora_words="(layerwise|refiner)_blocks",
    idle=("last.up.weight", "last.down.weight"),
)


class Krea2(joint.JointAttentionModel):
    """Krea 2 text-to-image: Raw, and the distilled Turbo. The family `krea-2`."""

    family = "krea-2"
    default_checkpoint = "krea/Krea-2-Raw"
    pipeline_class = "Krea2Pipeline"
    denoiser_class = "Krea2Transformer2DModel"
    _file_format = _FILE_FORMAT
    text_limit = ("tokenizer", MAX_TEXT_TOKENS - 5)  # Five tokens of the template follow the caption.
    block_classes = ("Krea2TransformerBlock",)
    lora_targets = (*joint.PICTURE_QKV, "attn.to_gate", "attn.to_out.0", "ff.gate", "ff.up", "ff.down")
    sampling_steps = 28
    sampling_guidance = 5.5  # The pipeline's 4.5, which counts from 0.
    _distilled_steps = 8

    real_configs: ClassVar[Mapping[str, Config]] = {
        "model_index": {_TEXT_LAYERS: list(range(2, 36, 3))},
        "scheduler": {
            "use_dynamic_shifting": True,
            "base_shift": 0.5,
            "max_shift": 1.15,
            "base_image_seq_len": 256,
            "max_image_seq_len": 6400,
        },
        "vae": QwenImage.real_configs["vae"],
        "transformer": {
            "in_channels": 64,
            "num_layers": 28,
            "num_attention_heads": 48,
            "num_key_value_heads": 12,
            "attention_head_dim": 128,
            "intermediate_size": 16384,
            "num_text_layers": 12,
            "text_hidden_dim": 2560,
        },
    }
    tiny_configs: ClassVar[Mapping[str, Config]] = {
        **real_configs,
        "model_index": {_TEXT_LAYERS: [1, 2]},
        "vae": QwenImage.tiny_configs["vae"],
        "transformer": {
            **real_configs["transformer"],
            "num_layers": 2,
            "num_attention_heads": 2,
            "num_key_value_heads": 1,
            "attention_head_dim": 16,
            "axes_dims_rope": (4, 6, 6),
            "intermediate_size": 64,
            "num_text_layers": 2,
            "text_hidden_dim": 16,
            "text_num_attention_heads": 1,
            "text_num_key_value_heads": 1,
            "text_intermediate_size": 32,
            "num_layerwise_text_blocks": 1,
            "num_refiner_text_blocks": 1,
        },
    }

    @classmethod
    def describe(cls, configs: Mapping[str, Config]) -> ModelSpec:
        vae, sizes = configs["vae"], configs["transformer"]
        width = sizes["num_attention_heads"] * sizes["attention_head_dim"]
        key_width = sizes["num_key_value_heads"] * sizes["attention_head_dim"]
        block_weights = width * (3 * width + 2 * key_width + 3 * sizes["intermediate_size"])
        return image_spec(
            cls.family,
            channels=vae["z_dim"],
            halvings=len(vae["temperal_downsample"]),
            patch_side=configs["model_index"].get("patch_size", 2),
            cost=joint.single_stream_cost(width, block_weights, sizes["num_layers"]),
            text_shapes={"text_embeds": (-1, sizes["num_text_layers"], sizes["text_hidden_dim"])},
            text_padding={"text_embeds": TextPadding(None, "text_mask")},
        )

    @classmethod
    def build_tiny(cls) -> Any:
        import diffusers

        from reelfeed.families.wan.tiny import calibrated_vae

        configs = cls.tiny_configs
        pipeline = diffusers.Krea2Pipeline(
            scheduler=diffusers.FlowMatchEulerDiscreteScheduler(**configs["scheduler"]),
            vae=calibrated_vae(diffusers.AutoencoderKLQwenImage(**configs["vae"])),
            tokenizer=tiny_parts.chat_tokenizer(),
            text_encoder=tiny_parts.qwen3_vl(configs["transformer"]["text_hidden_dim"]),
            transformer=diffusers.Krea2Transformer2DModel(**configs["transformer"]),
            **configs["model_index"],
        )
        prefix = pipeline.prompt_template_encode_prefix
        tiny_parts.fit_template(pipeline.tokenizer, prefix, pipeline.prompt_template_encode_start_idx)
        return pipeline

    def _encoding_settings(self, stage: str) -> str:
        if stage != "text":
            return super()._encoding_settings(stage)
        layers = self.checkpoint.configs["model_index"].get(_TEXT_LAYERS)
        return super()._encoding_settings(stage) + repr(
            layers or self.real_configs["model_index"][_TEXT_LAYERS]
        )

    def encode_texts(self, pipeline: Any, prompts: list[str], device: torch.device) -> list[Fields]:
        texts, masks = pipeline.encode_prompt(
            self._shorten(pipeline, prompts), device=device, max_sequence_length=MAX_TEXT_TOKENS
        )
        # The padding lies before the template's end. Text has no positions in the denoiser, so it can go.
        return [{"text_embeds": text} for text in joint.without_padding(texts, masks)]

    def vae_encoder(self, vae: Any, total_pixels: int) -> VaeEncoder:
        from reelfeed.families.wan.vae import FastWanEncoder

        return FastWanEncoder(vae, total_pixels)

    def default_shift(self, num_tokens: int) -> float:
        return _TURBO_SHIFT if self.is_distilled else super().default_shift(num_tokens)

    def predict(self, denoiser: nn.Module, noisy: Tensor, sigma: Tensor, batch: Batch) -> Tensor:
        import torch

        from reelfeed.patches import patchify, unpatchify

        patch, text = self.spec.patch, batch["text_embeds"].to(noisy.dtype)
        sizes = zip(noisy.shape[2:], patch, strict=True)
        grid = torch.cartesian_prod(*(torch.arange(n // side, device=noisy.device) for n, side in sizes))
        patches = denoiser(
            hidden_states=patchify(noisy, patch),
            timestep=sigma,
            encoder_hidden_states=text,
            # Flash attention takes no mask.
            encoder_attention_mask=None if host_mask(batch, "text_mask").all() else batch["text_mask"],
            position_ids=torch.cat([grid.new_zeros(text.shape[1], 3), grid]).float(),
            return_dict=False,
        )[0]
        return unpatchify(patches, noisy.shape[2:], patch)
