"""Z-Image: one stream of picture and text tokens, over FLUX.1's VAE. Its time runs from noise to clean."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from reelfeed.families import joint_attention as joint
from reelfeed.families.base import Batch
from reelfeed.families.flux import Flux
from reelfeed.families.formats.denoisers import DenoiserFormat, Fit
from reelfeed.families.formats.parts import Part
from reelfeed.families.formats.renaming import by_diffusers
from reelfeed.families.formats.slots import HasSlots, Slot, field_width, text_slot, vae_slot
from reelfeed.families.runtime import tiny_parts
from reelfeed.families.runtime.host import host_mask, upload
from reelfeed.families.spec import Config, Fields, ModelSpec, TextPadding, image_spec

if TYPE_CHECKING:
    import torch
    from torch import Tensor, nn

MAX_TEXT_TOKENS = 512
TURBO_SHIFT = 3.0


def _read_sizes(part: Part) -> Fit:
    width, text_width = part.shape("cap_embedder.1.weight")
    (head_width,) = part.shape("layers.0.attention.q_norm.weight", "layers.0.attention.norm_q.weight")
    return ("z-image",), {
        "dim": width,
        "n_layers": part.count("layers"),
        "n_refiner_layers": part.count("noise_refiner"),
        "n_heads": width // head_width,
        "n_kv_heads": width // head_width,
        "cap_feat_dim": text_width,
    }


def _slots(model: HasSlots) -> dict[str, Slot]:
    return {
        "vae": vae_slot("SDXL or FLUX.1", "AutoencoderKL", model.spec.latent_channels),
        "text_encoder": text_slot("Qwen3", "Qwen3Model", field_width(model)),
    }


_FILE_FORMAT = DenoiserFormat(
    kind="Z-Image",
    marks=("cap_pad_token cap_embedder.1.weight",),
    read_sizes=_read_sizes,
    slots=_slots,
    convert=functools.partial(by_diffusers, "ZImageTransformer2DModel"),
    lora_words="x_embedder|final_layer",
    idle=("norm_final.weight",),
)


class ZImage(joint.JointAttentionModel):
    """Z-Image text-to-image, and its distilled Turbo. The family `z-image`."""

    family = "z-image"
    default_checkpoint = "Tongyi-MAI/Z-Image"
    pipeline_class = "ZImagePipeline"
    denoiser_class = "ZImageTransformer2DModel"
    _file_format = _FILE_FORMAT
    text_limit = ("tokenizer", MAX_TEXT_TOKENS - 3)  # The chat template puts three before the caption.
    block_classes = ("ZImageTransformerBlock",)
    lora_targets = ("to_q", "to_k", "to_v", "to_out.0", *(f"feed_forward.w{n}" for n in (1, 2, 3)))
    vae_has_time_axis = False
    sampling_guidance = 6.0  # The pipeline's 5, which counts from 0.
    _distilled_steps = 8

    real_configs: ClassVar[Mapping[str, Config]] = {
        "model_index": {},
        "scheduler": {"shift": 6.0},
        "vae": Flux.real_configs["vae"],
        "transformer": {
            "in_channels": 16,
            "dim": 3840,
            "n_layers": 30,
            "n_refiner_layers": 2,
            "n_heads": 30,
            "n_kv_heads": 30,
            "cap_feat_dim": 2560,
            "axes_lens": (1536, 512, 512),
        },
    }
    tiny_configs: ClassVar[Mapping[str, Config]] = {
        **real_configs,
        "vae": Flux.tiny_configs["vae"],
        "transformer": {
            **real_configs["transformer"],
            "dim": 32,
            "n_layers": 1,
            "n_refiner_layers": 1,
            "n_heads": 2,
            "n_kv_heads": 2,
            "axes_dims": (4, 6, 6),
            "cap_feat_dim": 16,
        },
    }

    @classmethod
    def describe(cls, configs: Mapping[str, Config]) -> ModelSpec:
        vae, transformer = configs["vae"], configs["transformer"]
        width, num_refiners = transformer["dim"], transformer["n_refiner_layers"]
        return image_spec(
            cls.family,
            channels=vae["latent_channels"],
            halvings=len(vae["block_out_channels"]) - 1,
            patch_side=2,
            cost=joint.single_stream_cost(width, 12 * width**2, transformer["n_layers"], num_refiners),
            text_shapes={"text_embeds": (-1, transformer["cap_feat_dim"])},
            text_padding={"text_embeds": TextPadding(None, "text_mask")},
        )

    @functools.cached_property
    def is_distilled(self) -> bool:
        """The shift is all that tells Turbo's configs from the base model's."""
        configs = self.checkpoint.known_configs
        has_turbos_shift = configs["scheduler"].get("shift") == TURBO_SHIFT
        return bool(configs["model_index"].get("is_distilled", has_turbos_shift))

    @classmethod
    def build_tiny(cls) -> Any:
        import diffusers
        from transformers import Qwen3Model

        transformer = diffusers.ZImageTransformer2DModel(**cls.tiny_configs["transformer"])
        for token in (transformer.x_pad_token, transformer.cap_pad_token):
            token.normal_()
        return diffusers.ZImagePipeline(
            scheduler=diffusers.FlowMatchEulerDiscreteScheduler(**cls.tiny_configs["scheduler"]),
            vae=tiny_parts.image_vae(cls.tiny_configs["vae"]),
            tokenizer=tiny_parts.chat_tokenizer(),
            text_encoder=Qwen3Model(tiny_parts.qwen3_config(transformer.config.cap_feat_dim)),
            transformer=transformer,
        )

    def encode_texts(self, pipeline: Any, prompts: list[str], device: torch.device) -> list[Fields]:
        prompts = list(self._shorten(pipeline, prompts))  # The pipeline writes its template into the list.
        texts, _ = pipeline.encode_prompt(
            prompts, device, do_classifier_free_guidance=False, max_sequence_length=MAX_TEXT_TOKENS
        )
        return [{"text_embeds": text} for text in texts]

    def _prepare_denoiser(self, denoiser: nn.Module) -> None:
        denoiser.register_forward_pre_hook(_upload_tables, with_kwargs=True)

    def default_shift(self, num_tokens: int) -> float:
        """Turbo and ComfyUI run a LoRA at 3. The base model's 6 would leave few visits for details."""
        return min(super().default_shift(num_tokens), TURBO_SHIFT)

    def _shift_for_steps(self, steps: int, num_tokens: int) -> float:
        return super().default_shift(num_tokens)

    def target(self, clean: Tensor, noise: Tensor, sigma: Tensor) -> Tensor:
        return clean - noise

    def predict(self, denoiser: nn.Module, noisy: Tensor, sigma: Tensor, batch: Batch) -> Tensor:
        import torch

        # The denoiser takes no mask. It pads each text itself, and the picture's positions follow on.
        lengths, texts = host_mask(batch, "text_mask").sum(axis=1), batch["text_embeds"].to(noisy.dtype)
        unpadded = [text[:length] for text, length in zip(texts, lengths, strict=True)]
        return torch.stack(denoiser(x=list(noisy), t=1 - sigma, cap_feats=unpadded, return_dict=False)[0])


def _upload_tables(denoiser: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """They are made on the host at the first call, and the stock copy would wait for the device."""
    rope, latents = denoiser.rope_embedder, args[0] if args else kwargs["x"]
    tables = rope.freqs_cis or rope.precompute_freqs_cis(rope.axes_dims, rope.axes_lens, rope.theta)
    rope.freqs_cis = [upload(table, latents[0].device) for table in tables]
