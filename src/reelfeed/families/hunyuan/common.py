"""What both versions of HunyuanVideo share: geometry and ComfyUI's layer names."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, ClassVar

from reelfeed.families import joint_attention as joint
from reelfeed.families.joint_attention import BlockLayouts, fuse_layers, split_layers
from reelfeed.families.spec import Config, LoraLayers, ModelSpec, TextPadding

if TYPE_CHECKING:
    from torch import nn

_COMFYUI_BLOCKS: BlockLayouts = {
    "transformer_blocks": (
        "double_blocks",
        {
            "img_mod.linear": ("norm1.linear",),
            "img_attn_qkv": joint.PICTURE_QKV,
            "img_attn_proj": ("attn.to_out.0",),
            "img_mlp.fc1": ("ff.net.0.proj",),
            "img_mlp.fc2": ("ff.net.2",),
            "txt_mod.linear": ("norm1_context.linear",),
            "txt_attn_qkv": joint.TEXT_QKV,
            "txt_attn_proj": ("attn.to_add_out",),
            "txt_mlp.fc1": ("ff_context.net.0.proj",),
            "txt_mlp.fc2": ("ff_context.net.2",),
        },
    ),
    "single_transformer_blocks": (
        "single_blocks",
        {
            "modulation.linear": ("norm.linear",),
            "linear1": (*joint.PICTURE_QKV, "proj_mlp"),
            "linear2": ("proj_out",),
        },
    ),
    "context_embedder.token_refiner.refiner_blocks": (
        "txt_in.individual_token_refiner.blocks",
        {
            "adaLN_modulation.1": ("norm_out.linear",),
            "self_attn_qkv": joint.PICTURE_QKV,
            "self_attn_proj": ("attn.to_out.0",),
            "mlp.fc1": ("ff.net.0.proj",),
            "mlp.fc2": ("ff.net.2",),
        },
    ),
}


class Hunyuan(joint.JointAttentionModel):
    text_components = ("tokenizer", "text_encoder", "tokenizer_2", "text_encoder_2")
    vae_dtype = "float16"
    default_frames: ClassVar[tuple[int, ...]]

    @classmethod
    def _describe(
        cls,
        configs: Mapping[str, Config],
        text_shapes: Mapping[str, tuple[int, ...]],
        text_padding: Mapping[str, TextPadding],
    ) -> ModelSpec:
        vae, transformer = configs["vae"], configs["transformer"]
        patch_side = transformer["patch_size"]
        return ModelSpec(
            family=cls.family,
            latent_channels=vae["latent_channels"],
            space_ratio=vae["spatial_compression_ratio"],
            time_ratio=vae["temporal_compression_ratio"],
            patch=(transformer["patch_size_t"], patch_side, patch_side),
            pixel_multiple=patch_side * vae["spatial_compression_ratio"],
            fps=24,
            default_resolution=transformer.get("target_size", 720),  # only version 1.5 states its own
            default_frames=cls.default_frames,
            cost=joint.joint_cost(transformer, joint.TYPICAL_TEXT_TOKENS),
            text_shapes=text_shapes,
            text_padding=text_padding,
        )

    def _prepare_denoiser(self, denoiser: nn.Module) -> None:
        from reelfeed.families.hunyuan.denoisers import prepare

        prepare(denoiser, self.blocks(denoiser))

    def comfyui_layers(self, layers: LoraLayers) -> LoraLayers:
        return fuse_layers(self, layers, _COMFYUI_BLOCKS)

    def diffusers_layers(self, layers: LoraLayers) -> LoraLayers | None:
        return split_layers(self, layers, _COMFYUI_BLOCKS)
