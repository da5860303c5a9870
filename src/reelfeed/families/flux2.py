"""FLUX.2: images from three layers of a language model, with any source images after them in the sequence."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from reelfeed.families import joint_attention as joint
from reelfeed.families.base import Batch
from reelfeed.families.flux import Flux
from reelfeed.families.formats.denoisers import DenoiserFormat, Fit, joint_block_sizes
from reelfeed.families.formats.parts import Part
from reelfeed.families.formats.renaming import by_diffusers
from reelfeed.families.formats.slots import HasSlots, Slot, field_width, text_slot, vae_slot
from reelfeed.families.runtime import tiny_parts
from reelfeed.families.spec import Config, Fields, LoraLayers, ModelSpec, image_spec

if TYPE_CHECKING:
    import torch
    from torch import Tensor, nn

    from reelfeed.families.runtime.encoders import VaeEncoder

TEXT_TOKENS = 512
_SYSTEM_TOKENS = 34  # About so many of dev's go to its system message, and to the marks before the caption.
_SOURCE_STRIDE = 10  # between the time positions of the target and each further source
# Training takes its shift from FLUX.1, as other trainers do. Sampling has its own.
_SCHEDULER = Flux.real_configs["scheduler"]
_TINY_TEMPLATE = "{% for turn in messages %}{{ turn.role }}{{ turn.content[0].text }}<|im_end|>{% endfor %}"


def _configs(heads: int, double: int, single: int, text_width: int, guided: bool) -> Mapping[str, Config]:
    return {
        "model_index": {},
        "scheduler": _SCHEDULER,
        "vae": {"latent_channels": 32, "block_out_channels": (128, 256, 512, 512)},
        "transformer": {
            "in_channels": 128,
            "num_layers": double,
            "num_single_layers": single,
            "num_attention_heads": heads,
            "attention_head_dim": 128,
            "joint_attention_dim": 3 * text_width,
            "guidance_embeds": guided,
        },
    }


def _tiny_configs(guided: bool) -> Mapping[str, Config]:
    configs = _configs(heads=2, double=1, single=1, text_width=8, guided=guided)
    return {
        **configs,
        "vae": {**configs["vae"], "block_out_channels": (4, 4, 8, 8), "layers_per_block": 2},
        "transformer": {**configs["transformer"], "attention_head_dim": 16, "axes_dims_rope": (4, 4, 4, 4)},
    }


CONFIGS_9B = _configs(heads=32, double=8, single=24, text_width=4096, guided=False)


def _read_sizes(part: Part) -> Fit:
    width, text_width = part.shape("txt_in.weight", "context_embedder.weight")
    is_guided = part.has(r"guidance_in\.|time_guidance_embed\.guidance_embedder\.")
    klein = "flux2-klein-9b" if width == 4096 else "flux2-klein-4b"
    return ("flux2-dev" if is_guided else klein,), joint_block_sizes(part, width) | {
        "num_single_layers": part.count("single_blocks|single_transformer_blocks"),
        "joint_attention_dim": text_width,
    }


def _slots(model: HasSlots) -> dict[str, Slot]:
    """Its latents are 2x2 cells of the VAE's, and its text is three layers' states."""
    names = ("Qwen3", "Qwen3Model") if "Klein" in model.pipeline_class else ("Mistral 3", "MistralModel")
    return {
        "vae": vae_slot("FLUX.2", "AutoencoderKLFlux2", model.spec.latent_channels // 4),
        "text_encoder": text_slot(*names, field_width(model) // 3),
    }


_FILE_FORMAT = DenoiserFormat(
    kind="FLUX.2",
    marks=("double_stream_modulation_img.lin.weight", "double_stream_modulation_img.linear.weight"),
    read_sizes=_read_sizes,
    slots=_slots,
    convert=functools.partial(by_diffusers, "Flux2Transformer2DModel"),
    lora_words="(double|single)_blocks|(img|txt)_(attn|mlp|in)|(time|guidance)_in|(in|out|final)_layer"
    "|adaLN_modulation",
)


class _Flux2(joint.JointAttentionModel):
    """Its latents are the VAE's with each 2x2 cells as channels, since that is how they are normalised."""

    denoiser_class = "Flux2Transformer2DModel"
    _file_format = _FILE_FORMAT
    block_classes = ("Flux2TransformerBlock", "Flux2SingleTransformerBlock")
    lora_targets = (
        *joint.ATTENTION_LAYERS,
        *(f"{stream}.linear_{end}" for stream in ("ff", "ff_context") for end in ("in", "out")),
        "attn.to_qkv_mlp_proj",
        "attn.to_out",
    )
    vae_has_time_axis = False
    takes_sources = True
    sampling_guidance = 4.0

    @classmethod
    def recognises(cls, configs: Mapping[str, Config]) -> bool:
        """By the pipeline alone, because dev's config is older than the key `guidance_embeds`."""
        return bool(configs["model_index"].get("_class_name") == cls.pipeline_class)

    @classmethod
    def describe(cls, configs: Mapping[str, Config]) -> ModelSpec:
        vae, transformer = configs["vae"], configs["transformer"]
        return image_spec(
            cls.family,
            channels=4 * vae["latent_channels"],
            halvings=len(vae["block_out_channels"]),
            patch_side=1,
            cost=joint.joint_cost(transformer, TEXT_TOKENS, feed_forward_weights=9),
            text_shapes={"text_embeds": (TEXT_TOKENS, transformer["joint_attention_dim"])},
            text_padding={},  # The padding is attended to, so it is stored.
        )

    @classmethod
    def _tiny_pipeline(cls, tokenizer: Any, text_encoder: Any) -> Any:
        import diffusers

        vae = diffusers.AutoencoderKLFlux2(**cls.tiny_configs["vae"], norm_num_groups=2)
        vae.bn.running_mean.normal_(std=0.1)
        vae.bn.running_var.uniform_(0.1, 0.4)
        return getattr(diffusers, cls.pipeline_class)(
            scheduler=diffusers.FlowMatchEulerDiscreteScheduler(**_SCHEDULER),
            vae=vae,
            tokenizer=tokenizer,
            text_encoder=text_encoder,
            transformer=diffusers.Flux2Transformer2DModel(**cls.tiny_configs["transformer"]),
        )

    def encode_texts(self, pipeline: Any, prompts: list[str], device: torch.device) -> list[Fields]:
        texts, _ = pipeline.encode_prompt(
            self._shorten(pipeline, prompts), device=device, max_sequence_length=TEXT_TOKENS
        )
        return [{"text_embeds": text} for text in texts]

    def vae_encoder(self, vae: Any, total_pixels: int) -> VaeEncoder:
        from reelfeed.families.runtime.encoders import FoldingVaeEncoder

        return FoldingVaeEncoder(vae, self.vae_has_time_axis)

    def _normalisation(self, vae: Any) -> tuple[Tensor, Tensor]:
        return vae.bn.running_mean, (vae.bn.running_var.float() + vae.config.batch_norm_eps).rsqrt()

    def _decode_raw(self, vae: Any, raw: Tensor) -> Tensor:
        from torch.nn.functional import pixel_shuffle

        return super()._decode_raw(vae, pixel_shuffle(raw[:, :, 0], 2).unsqueeze(2))

    def predict(self, denoiser: nn.Module, noisy: Tensor, sigma: Tensor, batch: Batch) -> Tensor:
        import torch

        from reelfeed.patches import patchify, unpatchify

        def ids(time: int, *sizes: int) -> Tensor:
            """(1, tokens, 4): the positions along time, height, width and the text."""
            axes = [torch.arange(time, time + 1, device=noisy.device)]
            axes += [torch.arange(size, device=noisy.device) for size in sizes]
            return torch.cartesian_prod(*axes)[None]

        text, images = batch["text_embeds"].to(noisy.dtype), [noisy, *batch.get("source_latents", ())]
        positions = [ids(_SOURCE_STRIDE * place, *each.shape[3:], 1) for place, each in enumerate(images)]
        tokens = denoiser(
            hidden_states=torch.cat([patchify(each, (1, 1, 1)) for each in images], 1).to(noisy.dtype),
            timestep=sigma,
            guidance=joint.embedded_guidance(batch, sigma) if self.has_embedded_guidance else None,
            encoder_hidden_states=text,
            img_ids=torch.cat(positions, 1),
            txt_ids=ids(0, 1, 1, text.shape[1]),
            return_dict=False,
        )[0]
        return unpatchify(tokens[:, : positions[0].shape[1]], noisy.shape[2:], (1, 1, 1))

    def _shift_for_steps(self, steps: int, num_tokens: int) -> float:
        """The shift depends on the number of steps too."""
        from diffusers.pipelines.flux2.pipeline_flux2_klein import compute_empirical_mu

        return math.exp(compute_empirical_mu(num_tokens, steps))

    def comfyui_layers(self, layers: LoraLayers) -> LoraLayers:
        # ComfyUI maps diffusers' names onto slices of its fused weights itself, but for these.
        own = {
            "time_guidance_embed.timestep_embedder.linear_1": "time_in.in_layer",
            "time_guidance_embed.timestep_embedder.linear_2": "time_in.out_layer",
            "time_guidance_embed.guidance_embedder.linear_1": "guidance_in.in_layer",
            "time_guidance_embed.guidance_embedder.linear_2": "guidance_in.out_layer",
            "double_stream_modulation_img.linear": "double_stream_modulation_img.lin",
            "double_stream_modulation_txt.linear": "double_stream_modulation_txt.lin",
            "single_stream_modulation.linear": "single_stream_modulation.lin",
        }
        return {
            f"diffusion_model.{own[name]}" if name in own else f"transformer.{name}": layer
            for name, layer in layers.items()
        }


class Flux2Klein(_Flux2):
    """FLUX.2 klein, which makes and edits images. The family `flux2-klein`."""

    family = "flux2-klein"
    default_checkpoint = "black-forest-labs/FLUX.2-klein-base-4B"
    pipeline_class = "Flux2KleinPipeline"
    text_limit = ("tokenizer", TEXT_TOKENS - 3)  # The chat's marks come first.
    _distilled_steps = 4
    real_configs: ClassVar[Mapping[str, Config]] = _configs(24, 5, 20, text_width=2560, guided=False)
    tiny_configs: ClassVar[Mapping[str, Config]] = _tiny_configs(guided=False)

    @classmethod
    def build_tiny(cls) -> Any:
        from transformers import Qwen3ForCausalLM

        return cls._tiny_pipeline(
            tiny_parts.chat_tokenizer(), Qwen3ForCausalLM(tiny_parts.qwen3_config(8, 28))
        )


class Flux2Dev(_Flux2):
    """FLUX.2-dev, which makes and edits images, with guidance as an input. The family `flux2-dev`."""

    family = "flux2-dev"
    default_checkpoint = "black-forest-labs/FLUX.2-dev"
    pipeline_class = "Flux2Pipeline"
    text_limit = ("tokenizer", TEXT_TOKENS - _SYSTEM_TOKENS)
    has_embedded_guidance = True
    real_configs: ClassVar[Mapping[str, Config]] = _configs(48, 8, 48, text_width=5120, guided=True)
    tiny_configs: ClassVar[Mapping[str, Config]] = _tiny_configs(guided=True)

    @classmethod
    def build_tiny(cls) -> Any:
        from diffusers.pipelines.flux2.system_messages import SYSTEM_MESSAGE
        from transformers import Mistral3Config, Mistral3ForConditionalGeneration

        text = tiny_parts.language_model_config(8) | {"num_hidden_layers": 31, "head_dim": 8}
        vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
        config = Mistral3Config(text_config=text | {"model_type": "mistral"}, vision_config=vision)
        tokenizer = tiny_parts.chat_tokenizer(_TINY_TEMPLATE)
        tiny_parts.fit_template(tokenizer, SYSTEM_MESSAGE, _SYSTEM_TOKENS - 3)
        tokenizer.padding_side = tokenizer.init_kwargs["padding_side"] = "left"
        return cls._tiny_pipeline(tokenizer, Mistral3ForConditionalGeneration(config))

    def text_pipeline(self, components: dict[str, Any]) -> Any:
        # Mistral's tokenizer pads on the left by its class, and is loaded as a plainer one.
        components["tokenizer"].padding_side = "left"
        return super().text_pipeline(components)
