"""HunyuanVideo: video from Llama states and a pooled CLIP vector, with guidance as an input."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from reelfeed.families import joint_attention as joint
from reelfeed.families.base import Batch
from reelfeed.families.hunyuan.common import Hunyuan
from reelfeed.families.hunyuan.files import FILE_FORMAT
from reelfeed.families.runtime import tiny_parts
from reelfeed.families.runtime.host import host_mask, mask_arguments
from reelfeed.families.runtime.tiny import tiny_tokenizer
from reelfeed.families.spec import Config, Fields, ModelSpec, TextPadding

if TYPE_CHECKING:
    import torch
    from torch import Tensor, nn

    from reelfeed.families.runtime.encoders import VaeEncoder

_VAE = {
    "latent_channels": 16,
    "scaling_factor": 0.476986,
    "spatial_compression_ratio": 8,
    "temporal_compression_ratio": 4,
}
# The VAE encodes overlapping windows of frames. They shape the latents, so no library default decides them.
_WINDOW_FRAMES = 16
_WINDOW_STRIDE_FRAMES = 12


class HunyuanVideo(Hunyuan):
    """HunyuanVideo text-to-video, with guidance as an input. The family `hunyuan-video`."""

    family = "hunyuan-video"
    default_checkpoint = "hunyuanvideo-community/HunyuanVideo"
    pipeline_class = "HunyuanVideoPipeline"
    denoiser_class = "HunyuanVideoTransformer3DModel"
    _file_format = FILE_FORMAT
    text_limit = ("tokenizer", 256)  # The pipeline's default
    block_classes = ("HunyuanVideoTransformerBlock", "HunyuanVideoSingleTransformerBlock")
    lora_targets = (*joint.ATTENTION_LAYERS, *joint.FEED_FORWARD_LAYERS, *joint.SINGLE_STREAM_LAYERS)
    sampling_guidance = 6.0
    has_embedded_guidance = True
    default_frames = (1, 17, 33, 65, 129)

    real_configs: ClassVar[Mapping[str, Config]] = {
        "model_index": {},
        "scheduler": {"shift": 7.0},
        "vae": _VAE,
        "transformer": {
            "num_layers": 20,
            "num_single_layers": 40,
            "num_attention_heads": 24,
            "attention_head_dim": 128,
            "patch_size": 2,
            "patch_size_t": 1,
            "text_embed_dim": 4096,
            "pooled_projection_dim": 768,
            "guidance_embeds": True,
        },
    }
    tiny_configs: ClassVar[Mapping[str, Config]] = {
        **real_configs,
        "vae": {**_VAE, "block_out_channels": (4, 4, 8, 8), "layers_per_block": 1, "norm_num_groups": 2},
        "transformer": {
            **real_configs["transformer"],
            "num_layers": 1,
            "num_single_layers": 1,
            "num_refiner_layers": 1,
            "num_attention_heads": 2,
            "attention_head_dim": 16,
            "rope_axes_dim": (4, 6, 6),
            "text_embed_dim": 16,
            "pooled_projection_dim": 8,
        },
    }

    @classmethod
    def describe(cls, configs: Mapping[str, Config]) -> ModelSpec:
        transformer = configs["transformer"]
        text_shapes = {
            "text_embeds": (-1, transformer["text_embed_dim"]),
            "pooled_embeds": (transformer["pooled_projection_dim"],),
        }
        return cls._describe(configs, text_shapes, {"text_embeds": TextPadding(None, "text_mask")})

    @classmethod
    def build_tiny(cls) -> Any:
        import diffusers
        from diffusers.pipelines.hunyuan_video.pipeline_hunyuan_video import DEFAULT_PROMPT_TEMPLATE
        from transformers import CLIPTextModel, LlamaConfig, LlamaModel

        transformer = cls.tiny_configs["transformer"]
        tokenizer = tiny_tokenizer()
        prefix = DEFAULT_PROMPT_TEMPLATE["template"].partition("{}")[0]
        tiny_parts.fit_template(tokenizer, prefix, DEFAULT_PROMPT_TEMPLATE["crop_start"])
        llama_config = LlamaConfig(**tiny_parts.language_model_config(transformer["text_embed_dim"]))
        return diffusers.HunyuanVideoPipeline(
            scheduler=diffusers.FlowMatchEulerDiscreteScheduler(**cls.tiny_configs["scheduler"]),
            vae=diffusers.AutoencoderKLHunyuanVideo(**cls.tiny_configs["vae"]),
            tokenizer=tokenizer,
            text_encoder=LlamaModel(llama_config),
            tokenizer_2=tiny_parts.clip_tokenizer(),
            text_encoder_2=CLIPTextModel(tiny_parts.clip_config(transformer["pooled_projection_dim"])),
            transformer=diffusers.HunyuanVideoTransformer3DModel(**transformer),
        )

    def encode_texts(self, pipeline: Any, prompts: list[str], device: torch.device) -> list[Fields]:
        texts, pooled, masks = pipeline.encode_prompt(self._shorten(pipeline, prompts), device=device)
        unpadded = joint.without_padding(texts, masks)
        return [{"text_embeds": text, "pooled_embeds": pooled[i]} for i, text in enumerate(unpadded)]

    def vae_encoder(self, vae: Any, total_pixels: int) -> VaeEncoder:
        from reelfeed.families.runtime.encoders import TiledVaeEncoder

        vae.tile_sample_min_num_frames = _WINDOW_FRAMES
        vae.tile_sample_stride_num_frames = _WINDOW_STRIDE_FRAMES
        return TiledVaeEncoder(vae, window_frames=_WINDOW_FRAMES + 1)

    def predict(self, denoiser: nn.Module, noisy: Tensor, sigma: Tensor, batch: Batch) -> Tensor:
        prediction: Tensor = denoiser(
            hidden_states=noisy,
            timestep=1000 * sigma,
            guidance=1000 * joint.embedded_guidance(batch, sigma),
            encoder_hidden_states=batch["text_embeds"].to(noisy.dtype),
            encoder_attention_mask=batch["text_mask"],
            pooled_projections=batch["pooled_embeds"].to(noisy.dtype),
            return_dict=False,
            **mask_arguments(batch, host_mask(batch, "text_mask")),
        )[0]
        return prediction
