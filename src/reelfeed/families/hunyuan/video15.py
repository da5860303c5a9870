"""HunyuanVideo 1.5 from text: Qwen states for the prompt, and ByT5 states for the text that it quotes."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Mapping
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from reelfeed.families import joint_attention as joint
from reelfeed.families.base import Batch
from reelfeed.families.hunyuan.common import Hunyuan
from reelfeed.families.hunyuan.files import FILE_FORMAT_15
from reelfeed.families.runtime import tiny_parts
from reelfeed.families.runtime.host import host_mask, mask_arguments
from reelfeed.families.runtime.tiny import tiny_tokenizer
from reelfeed.families.spec import Config, Fields, ModelSpec, TextPadding

if TYPE_CHECKING:
    import torch
    from torch import Tensor, nn

    from reelfeed.families.runtime.encoders import VaeEncoder

TEMPLATE_TOKENS = 108
MAX_TEXT_TOKENS = 1000
_VAE = {
    "latent_channels": 32,
    "scaling_factor": 1.03682,
    "spatial_compression_ratio": 16,
    "temporal_compression_ratio": 4,
}


class HunyuanVideo15(Hunyuan):
    """HunyuanVideo 1.5 text-to-video. The family `hunyuan-video-1.5`."""

    family = "hunyuan-video-1.5"
    default_checkpoint = "hunyuanvideo-community/HunyuanVideo-1.5-Diffusers-720p_t2v"
    pipeline_class = "HunyuanVideo15Pipeline"
    denoiser_class = "HunyuanVideo15Transformer3DModel"
    _file_format = FILE_FORMAT_15
    text_limit = ("tokenizer", MAX_TEXT_TOKENS)
    block_classes = ("HunyuanVideo15TransformerBlock",)
    lora_targets = (*joint.ATTENTION_LAYERS, *joint.FEED_FORWARD_LAYERS)
    uses_every_weight = False  # nothing reads the text that the last block gives
    sampling_guidance = 6.0
    default_frames = (1, 17, 33, 65, 121)

    real_configs: ClassVar[Mapping[str, Config]] = {
        "model_index": {},
        "scheduler": {"shift": 9.0},
        "vae": _VAE,
        "transformer": {
            "in_channels": 65,
            "out_channels": 32,
            "num_layers": 54,
            "num_attention_heads": 16,
            "attention_head_dim": 128,
            "patch_size": 1,
            "patch_size_t": 1,
            "text_embed_dim": 3584,
            "text_embed_2_dim": 1472,
            "image_embed_dim": 1152,
            "target_size": 960,
            "task_type": "t2v",
        },
    }
    tiny_configs: ClassVar[Mapping[str, Config]] = {
        **real_configs,
        "vae": {**_VAE, "block_out_channels": (4, 8, 16, 32, 64), "layers_per_block": 1},
        "transformer": {
            **real_configs["transformer"],
            "num_layers": 2,
            "num_refiner_layers": 1,
            "num_attention_heads": 2,
            "attention_head_dim": 16,
            "rope_axes_dim": (4, 6, 6),
            "text_embed_dim": 16,
            "text_embed_2_dim": 8,
            "image_embed_dim": 8,
        },
    }

    @classmethod
    def describe(cls, configs: Mapping[str, Config]) -> ModelSpec:
        transformer = configs["transformer"]
        text_shapes = {
            "text_embeds": (-1, transformer["text_embed_dim"]),
            "glyph_embeds": (-1, transformer["text_embed_2_dim"]),  # no tokens if the prompt quotes nothing
        }
        text_padding = {
            "text_embeds": TextPadding(None, "text_mask"),
            "glyph_embeds": TextPadding(None, "glyph_mask"),
        }
        return cls._describe(configs, text_shapes, text_padding)

    @classmethod
    def build_tiny(cls) -> Any:
        import diffusers
        from transformers import ByT5Tokenizer, Qwen2_5_VLTextConfig, Qwen2_5_VLTextModel

        transformer = cls.tiny_configs["transformer"]
        tokenizer = tiny_tokenizer(chat_template="{% for m in messages %}{{ m.content }}|{% endfor %}")
        tiny_parts.fit_template(tokenizer, f"{_system_message()}|", TEMPLATE_TOKENS)
        text_config = Qwen2_5_VLTextConfig(**tiny_parts.qwen_text_config(transformer["text_embed_dim"]))
        return diffusers.HunyuanVideo15Pipeline(
            scheduler=diffusers.FlowMatchEulerDiscreteScheduler(**cls.tiny_configs["scheduler"]),
            guider=diffusers.ClassifierFreeGuidance(guidance_scale=cls.sampling_guidance),
            vae=diffusers.AutoencoderKLHunyuanVideo15(**cls.tiny_configs["vae"]),
            tokenizer=tokenizer,
            text_encoder=Qwen2_5_VLTextModel(text_config),
            tokenizer_2=ByT5Tokenizer(),
            text_encoder_2=tiny_parts.t5_encoder(transformer["text_embed_2_dim"]),
            transformer=diffusers.HunyuanVideo15Transformer3DModel(**transformer),
        )

    def text_pipeline(self, components: dict[str, Any]) -> Any:
        return SimpleNamespace(**components)  # the stock pipeline cannot be built without its VAE

    def encode_texts(self, pipeline: Any, prompts: list[str], device: torch.device) -> list[Fields]:
        from diffusers.pipelines.hunyuan_video1_5 import pipeline_hunyuan_video1_5 as stock

        # The pipeline pads every prompt to 1000 tokens, several times the work for the same states.
        tokens = pipeline.tokenizer.apply_chat_template(
            stock.format_text_input(self._shorten(pipeline, prompts), _system_message()),
            add_generation_prompt=True,
            padding=True,
            truncation=True,
            max_length=TEMPLATE_TOKENS + MAX_TEXT_TOKENS,
            return_dict=True,
            return_tensors="pt",
        ).to(device)
        states = pipeline.text_encoder(
            input_ids=tokens.input_ids, attention_mask=tokens.attention_mask, output_hidden_states=True
        ).hidden_states[-3]
        texts = joint.without_padding(states, tokens.attention_mask)
        # Quotes are drawn from the whole prompt.
        glyphs = joint.without_padding(
            *stock.HunyuanVideo15Pipeline._get_byt5_prompt_embeds(
                pipeline.tokenizer_2, pipeline.text_encoder_2, prompts, device
            )
        )
        return [
            {"text_embeds": text[TEMPLATE_TOKENS:], "glyph_embeds": glyph}
            for text, glyph in zip(texts, glyphs, strict=True)
        ]

    def vae_encoder(self, vae: Any, total_pixels: int) -> VaeEncoder:
        from reelfeed.families.runtime.encoders import TiledVaeEncoder

        vae.enable_slicing()  # its attention fails on a batch of several clips
        return TiledVaeEncoder(vae)

    def predict(self, denoiser: nn.Module, noisy: Tensor, sigma: Tensor, batch: Batch) -> Tensor:
        import torch

        # Text to video leaves the first frame's latents and their mask at zero.
        unconditioned = noisy.new_zeros(len(noisy), noisy.shape[1] + 1, *noisy.shape[2:])
        # The pipeline's 729 image tokens are all masked out, as are its glyphs for most prompts. Without
        # them, a single clip needs no attention mask.
        is_glyph = host_mask(batch, "glyph_mask")
        used_glyphs = slice(None if is_glyph.any() else 0)
        on_host = np.hstack([host_mask(batch, "text_mask"), is_glyph[:, used_glyphs]])
        image_width = self.checkpoint.configs["transformer"]["image_embed_dim"]
        # The time embedding takes the timestep's dtype, so float32 times meet narrower weights.
        is_narrow = noisy.dtype != torch.float32
        with torch.autocast(noisy.device.type, noisy.dtype) if is_narrow else contextlib.nullcontext():
            prediction: Tensor = denoiser(
                hidden_states=torch.cat([noisy, unconditioned], dim=1),
                timestep=1000 * sigma,
                encoder_hidden_states=batch["text_embeds"].to(noisy.dtype),
                encoder_attention_mask=batch["text_mask"],
                encoder_hidden_states_2=batch["glyph_embeds"][:, used_glyphs].to(noisy.dtype),
                encoder_attention_mask_2=batch["glyph_mask"][:, used_glyphs],
                image_embeds=noisy.new_zeros(len(noisy), 0, image_width),
                return_dict=False,
                **mask_arguments(batch, on_host),
            )[0]
        return prediction


def _system_message() -> str:
    """The pipeline's own, which it offers without a VAE only as an argument's default."""
    from diffusers import HunyuanVideo15Pipeline

    parameters = inspect.signature(HunyuanVideo15Pipeline._get_mllm_prompt_embeds).parameters
    return str(parameters["system_message"].default)
