"""Qwen-Image: images from a vision-language model's states, over a VAE of Wan's design."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from reelfeed.families import joint_attention as joint
from reelfeed.families.base import Batch
from reelfeed.families.formats.denoisers import DenoiserFormat, Fit, has_clean_sources, joint_block_sizes
from reelfeed.families.formats.parts import Part
from reelfeed.families.formats.slots import HasSlots, Network, Slot, field_width, text_slot, vae_slot
from reelfeed.families.runtime import tiny_parts
from reelfeed.families.runtime.host import host_mask, upload
from reelfeed.families.runtime.tiny import tiny_tokenizer
from reelfeed.families.spec import Config, Fields, ModelSpec, TextPadding, image_spec

if TYPE_CHECKING:
    import torch
    from torch import Tensor, nn

    from reelfeed.families.runtime.encoders import VaeEncoder

MAX_TEXT_TOKENS = 512  # as in the pipeline's call; `encode_prompt` alone allows 1024
_SCHEDULER = {
    "use_dynamic_shifting": True,
    "base_shift": 0.5,
    "max_shift": 0.9,
    "base_image_seq_len": 256,
    "max_image_seq_len": 8192,
    "shift_terminal": 0.02,
}
_MASK = "encoder_hidden_states_mask"
_VAE = {"z_dim": 16, "temperal_downsample": [False, True, True]}


def _read_sizes(part: Part) -> Fit:
    width, text_width = part.shape("txt_in.weight")
    alike = ("qwen-image", "qwen-image-edit-2509", "qwen-image-edit-2511")
    sizes = joint_block_sizes(part, width) | {"joint_attention_dim": text_width}
    return alike[2:] if has_clean_sources(part) else alike, sizes


def _slots(model: HasSlots) -> dict[str, Slot]:
    text = text_slot("Qwen2.5-VL", "Qwen2_5_VLTextModel", field_width(model))
    if "Edit" in model.pipeline_class:
        pieces = {"language_model": text.pieces[""], "visual": Network("vision tower", "Qwen2.5-VL")}
        text = Slot("Qwen2_5_VLModel", pieces)
    return {
        "vae": vae_slot("Wan", "AutoencoderKLQwenImage", model.spec.latent_channels),
        "text_encoder": text,
    }


_FILE_FORMAT = DenoiserFormat(
    kind="Qwen-Image",
    marks=("transformer_blocks.0.img_mod.1.weight",),
    read_sizes=_read_sizes,
    slots=_slots,
)


class QwenImage(joint.JointAttentionModel):
    """Qwen-Image text-to-image. The family `qwen-image`."""

    family = "qwen-image"
    default_checkpoint = "Qwen/Qwen-Image"
    pipeline_class = "QwenImagePipeline"
    denoiser_class = "QwenImageTransformer2DModel"
    _file_format = _FILE_FORMAT
    text_limit = ("tokenizer", MAX_TEXT_TOKENS)
    block_classes = ("QwenImageTransformerBlock",)
    lora_targets = (
        *joint.ATTENTION_LAYERS,
        *(f"{stream}_mlp.{layer}" for stream in ("img", "txt") for layer in ("net.0.proj", "net.2")),
    )
    uses_every_weight = False  # nothing reads the text that the last block gives
    sampling_guidance = 4.0

    real_configs: ClassVar[Mapping[str, Config]] = {
        "model_index": {},
        "scheduler": _SCHEDULER,
        "vae": _VAE,
        "transformer": {
            "in_channels": 64,
            "out_channels": 16,
            "num_layers": 60,
            "num_attention_heads": 24,
            "attention_head_dim": 128,
            "joint_attention_dim": 3584,
        },
    }
    tiny_configs: ClassVar[Mapping[str, Config]] = {
        **real_configs,
        "vae": {**_VAE, "base_dim": 8, "dim_mult": [1, 2, 2, 2], "num_res_blocks": 1},
        "transformer": {
            **real_configs["transformer"],
            "num_layers": 2,
            "num_attention_heads": 2,
            "attention_head_dim": 16,
            "axes_dims_rope": (4, 6, 6),
            "joint_attention_dim": 16,
        },
    }

    @classmethod
    def describe(cls, configs: Mapping[str, Config]) -> ModelSpec:
        vae, transformer = configs["vae"], configs["transformer"]
        return image_spec(
            cls.family,
            channels=vae["z_dim"],
            halvings=len(vae["temperal_downsample"]),
            patch_side=2,
            cost=joint.joint_cost(transformer, joint.TYPICAL_TEXT_TOKENS),
            text_shapes={"text_embeds": (-1, transformer["joint_attention_dim"])},
            text_padding={"text_embeds": TextPadding(None, "text_mask")},
        )

    @classmethod
    def build_tiny(cls) -> Any:
        import diffusers
        from transformers import Qwen2_5_VLConfig, Qwen2_5_VLForConditionalGeneration

        from reelfeed.families.wan.tiny import calibrated_vae

        transformer = cls.tiny_configs["transformer"]
        width = transformer["joint_attention_dim"]
        vision = {
            "depth": 1,
            "hidden_size": 8,
            "intermediate_size": 8,
            "num_heads": 2,
            "out_hidden_size": width,
        }
        text_config = Qwen2_5_VLConfig(text_config=tiny_parts.qwen_text_config(width), vision_config=vision)
        pipeline = diffusers.QwenImagePipeline(
            scheduler=diffusers.FlowMatchEulerDiscreteScheduler(**_SCHEDULER),
            vae=calibrated_vae(diffusers.AutoencoderKLQwenImage(**cls.tiny_configs["vae"])),
            tokenizer=tiny_tokenizer(),
            text_encoder=Qwen2_5_VLForConditionalGeneration(text_config),
            transformer=diffusers.QwenImageTransformer2DModel(**transformer),
        )
        prefix = pipeline.prompt_template_encode.partition("{}")[0]
        tiny_parts.fit_template(pipeline.tokenizer, prefix, pipeline.prompt_template_encode_start_idx)
        return pipeline

    def encode_texts(self, pipeline: Any, prompts: list[str], device: torch.device) -> list[Fields]:
        texts, masks = pipeline.encode_prompt(
            self._shorten(pipeline, prompts), device=device, max_sequence_length=MAX_TEXT_TOKENS
        )
        unpadded = texts if masks is None else joint.without_padding(texts, masks)
        return [{"text_embeds": text} for text in unpadded]

    def vae_encoder(self, vae: Any, total_pixels: int) -> VaeEncoder:
        from reelfeed.families.wan.vae import FastWanEncoder

        return FastWanEncoder(vae, total_pixels)

    def _prepare_denoiser(self, denoiser: nn.Module) -> None:
        denoiser.register_forward_pre_hook(_carry_mask, with_kwargs=True)
        denoiser.get_submodule("pos_embed").register_forward_pre_hook(_upload_tables, with_kwargs=True)
        for block in self.blocks(denoiser):
            block.register_forward_pre_hook(_deliver_mask, with_kwargs=True)

    def predict(self, denoiser: nn.Module, noisy: Tensor, sigma: Tensor, batch: Batch) -> Tensor:
        import torch

        from reelfeed.patches import patchify, unpatchify

        images = [noisy, *batch.get("source_latents", ())]
        tokens = [patchify(each.to(noisy.dtype), (1, 2, 2)) for each in images]
        mask = None if host_mask(batch, "text_mask").all() else batch["text_mask"]  # flash takes no mask
        patches = denoiser(
            hidden_states=torch.cat(tokens, 1),
            timestep=sigma,
            encoder_hidden_states=batch["text_embeds"].to(noisy.dtype),
            encoder_hidden_states_mask=mask,
            img_shapes=[[(1, each.shape[3] // 2, each.shape[4] // 2) for each in images]] * len(noisy),
            return_dict=False,
        )[0]
        return unpatchify(patches[:, : tokens[0].shape[1]], noisy.shape[2:], (1, 2, 2))

    def sampling_sigmas(self, steps: int, num_tokens: int) -> list[float]:
        """The usual levels, stretched so that the last step starts at the scheduler's `shift_terminal`."""
        sigmas = super().sampling_sigmas(steps, num_tokens)
        terminal = self.checkpoint.configs["scheduler"].get("shift_terminal")
        if not terminal or steps == 1:
            return sigmas
        return [1 - (1 - sigma) * (1 - terminal) / (1 - sigmas[-1]) for sigma in sigmas]


def _carry_mask(denoiser: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Takes the mask past the stock forward pass, which would wait for the device to measure it."""
    if (mask := kwargs.get(_MASK)) is None:
        return None
    carried = {**(kwargs.get("attention_kwargs") or {}), _MASK: mask.bool()}
    return args, kwargs | {_MASK: None, "attention_kwargs": carried}


def _deliver_mask(block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    call = inspect.signature(type(block).forward).bind(block, *args, **kwargs)
    carried = dict(call.arguments.get("joint_attention_kwargs") or {})
    if not (delivered := {name: carried.pop(name) for name in (_MASK, "modulate_index") if name in carried}):
        return None
    named = {name: value for name, value in call.arguments.items() if name != "self"}
    return (), named | delivered | {"joint_attention_kwargs": carried or None}


def _upload_tables(rope: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """They are not buffers, so they stay behind when the denoiser moves."""
    if device := kwargs.get("device"):
        rope.pos_freqs, rope.neg_freqs = upload(rope.pos_freqs, device), upload(rope.neg_freqs, device)
