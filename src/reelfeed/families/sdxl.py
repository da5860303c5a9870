"""Stable Diffusion XL: a UNet that predicts noise on a discrete schedule, told each image's size and crop."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from reelfeed.families.base import Batch, Model
from reelfeed.families.formats.denoisers import DenoiserFormat, Fit, unsupported
from reelfeed.families.formats.parts import Part
from reelfeed.families.formats.renaming import Rows, by_diffusers, renamed
from reelfeed.families.formats.slots import HasSlots, Slot, field_width, text_slot, vae_slot
from reelfeed.families.runtime import tiny_parts
from reelfeed.families.runtime.host import upload
from reelfeed.families.spec import Config, Cost, Fields, LoraLayers, ModelSpec, image_spec

if TYPE_CHECKING:
    import torch
    from torch import Tensor, nn

    from reelfeed.families.runtime.encoders import LatentEncoder

TEXT_TOKENS = 77
NUM_TIME_IDS = 6
_SCHEDULER = {
    "num_train_timesteps": 1000,
    "beta_schedule": "scaled_linear",
    "beta_start": 0.00085,
    "beta_end": 0.012,
    "prediction_type": "epsilon",
    "timestep_spacing": "leading",
    "steps_offset": 1,
}
_LATENTS = {"latent_channels": 4, "scaling_factor": 0.13025}


def _read_sizes(part: Part) -> Fit:
    """SDXL has one size, so this only tells it from the other UNets."""
    if not part.has(r"label_emb\.|add_embedding\."):
        raise unsupported(part, "Stable Diffusion 1 or 2")
    if part.has(r"input_blocks\.11\.|down_blocks\.3\."):
        raise unsupported(part, "SDXL's refiner")
    if part.shape("input_blocks.0.0.weight", "conv_in.weight")[1] != 4:
        raise unsupported(part, "an inpainting or editing version of SDXL")
    if any(mark.startswith("edm_") for mark in part.marks):
        raise unsupported(part, "an SDXL with an EDM schedule")
    return ("sdxl",), {}


def _slots(model: HasSlots) -> dict[str, Slot]:
    pooled = field_width(model, "pooled_embeds")
    return {
        "vae": vae_slot("SDXL or FLUX.1", "AutoencoderKL", model.spec.latent_channels),
        "text_encoder": text_slot("CLIP", "CLIPTextModel", field_width(model) - pooled),
        "text_encoder_2": text_slot("CLIP", "CLIPTextModelWithProjection", pooled),
    }


def _convert(rows: Rows, config: Any) -> Rows:
    from diffusers.loaders.single_file_utils import LDM_UNET_KEY

    return by_diffusers("UNet2DConditionModel", renamed(rows, {"^": LDM_UNET_KEY}), config)


_FILE_FORMAT = DenoiserFormat(
    kind="Stable Diffusion",
    marks=("input_blocks.0.0.weight out.2.weight", "time_embedding.linear_1.weight conv_out.weight"),
    read_sizes=_read_sizes,
    slots=_slots,
    convert=_convert,
)


class Sdxl(Model):
    """Stable Diffusion XL, a UNet that predicts noise. The family `sdxl`."""

    family = "sdxl"
    default_checkpoint = "stabilityai/stable-diffusion-xl-base-1.0"
    pipeline_class = "StableDiffusionXLPipeline"
    denoiser_class = "UNet2DConditionModel"
    _file_format = _FILE_FORMAT
    text_limit = ("tokenizer", TEXT_TOKENS)
    block_classes = ("BasicTransformerBlock",)
    lora_targets = ("to_q", "to_k", "to_v", "to_out.0", "ff.net.0.proj", "ff.net.2")
    text_components = ("tokenizer", "text_encoder", "tokenizer_2", "text_encoder_2")
    denoiser_components = ("unet",)
    vae_dtype = "float32"  # the released VAE overflows in float16
    vae_has_time_axis = False

    real_configs: ClassVar[Mapping[str, Config]] = {
        "model_index": {},
        "scheduler": _SCHEDULER,
        "vae": {**_LATENTS, "block_out_channels": (128, 256, 512, 512)},
        "unet": {
            "sample_size": 128,
            "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
            "up_block_types": ("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
            "block_out_channels": (320, 640, 1280),
            "layers_per_block": 2,
            "transformer_layers_per_block": (1, 2, 10),
            "attention_head_dim": (5, 10, 20),  # diffusers reads these as numbers of heads
            "cross_attention_dim": 2048,
            "use_linear_projection": True,
            "addition_embed_type": "text_time",
            "addition_time_embed_dim": 256,
            "projection_class_embeddings_input_dim": NUM_TIME_IDS * 256 + 1280,
        },
    }
    tiny_configs: ClassVar[Mapping[str, Config]] = {
        **real_configs,
        "vae": {**_LATENTS, "block_out_channels": (4, 4, 8, 8)},
        "unet": {
            **real_configs["unet"],
            "block_out_channels": (8, 8, 16),
            "norm_num_groups": 2,
            "layers_per_block": 1,
            "transformer_layers_per_block": (1, 1, 1),
            "attention_head_dim": (2, 2, 2),
            "cross_attention_dim": 24,
            "addition_time_embed_dim": 8,
            "projection_class_embeddings_input_dim": NUM_TIME_IDS * 8 + 16,
        },
    }

    @classmethod
    def recognises(cls, configs: Mapping[str, Config]) -> bool:
        # Models with an EDM schedule, and latent consistency models, have the same pipeline.
        return (
            super().recognises(configs)
            and "beta_schedule" in configs["scheduler"]
            and configs["scheduler"].get("prediction_type", "epsilon") in ("epsilon", "v_prediction")
            and configs["unet"].get("time_cond_proj_dim") is None
        )

    @classmethod
    def describe(cls, configs: Mapping[str, Config]) -> ModelSpec:
        vae, unet = configs["vae"], configs["unet"]
        return image_spec(
            cls.family,
            channels=vae["latent_channels"],
            halvings=len(vae["block_out_channels"]) - 1,
            patch_side=1,
            cost=_unet_cost(unet),
            text_shapes={
                "text_embeds": (TEXT_TOKENS, unet["cross_attention_dim"]),
                "pooled_embeds": (_pooled_width(unet),),
            },
            text_padding={},  # CLIP's padding is not zero and is attended to, so it is stored
            condition_shapes={"time_ids": (NUM_TIME_IDS,)},
        )

    @classmethod
    def build_tiny(cls) -> Any:
        from diffusers import EulerDiscreteScheduler, StableDiffusionXLPipeline, UNet2DConditionModel
        from transformers import CLIPTextModel, CLIPTextModelWithProjection

        unet = cls.tiny_configs["unet"]
        pooled_width = _pooled_width(unet)
        return StableDiffusionXLPipeline(
            scheduler=EulerDiscreteScheduler(**_SCHEDULER),
            vae=tiny_parts.image_vae(cls.tiny_configs["vae"]),
            tokenizer=tiny_parts.clip_tokenizer(),
            text_encoder=CLIPTextModel(tiny_parts.clip_config(unet["cross_attention_dim"] - pooled_width)),
            tokenizer_2=tiny_parts.clip_tokenizer(),
            text_encoder_2=CLIPTextModelWithProjection(tiny_parts.clip_config(pooled_width)),
            unet=UNet2DConditionModel(**unet),
        )

    @property
    def _zeros_for_empty_prompt(self) -> bool:
        return bool(self.checkpoint.configs["model_index"].get("force_zeros_for_empty_prompt", True))

    def text_identity(self) -> str:
        return super().text_identity() + "0" * self._zeros_for_empty_prompt

    def encode_texts(self, pipeline: Any, prompts: list[str], device: torch.device) -> list[Fields]:
        texts, _, pooled, _ = pipeline.encode_prompt(
            self._shorten(pipeline, prompts), device=device, do_classifier_free_guidance=False
        )
        if self._zeros_for_empty_prompt:  # what the pipeline guides against when it has no negative prompt
            empty = [i for i, prompt in enumerate(prompts) if not prompt]
            texts[empty], pooled[empty] = 0, 0
        return [{"text_embeds": text, "pooled_embeds": pooled[i]} for i, text in enumerate(texts)]

    def encode_conditions(self, encoder: LatentEncoder, pixels: Tensor, source_sizes: Tensor) -> Fields:
        """The file's size, the corner of the centre crop in the resized image, and the crop's size."""
        import torch

        sources = source_sizes.cpu()
        crops = torch.tensor(pixels.shape[-2:]).expand_as(sources)
        resized = sources * (crops.double() / sources).amax(dim=1, keepdim=True)
        corners = ((resized - crops) / 2).round().long()
        return {"time_ids": torch.cat([sources, corners, crops], dim=1).to(pixels.device)}

    def sampling_conditions(
        self, size: tuple[int, int, int], image: Tensor | None, device: torch.device
    ) -> Fields:
        import torch

        time_ids = torch.tensor([[*size[1:], 0, 0, *size[1:]]], device=device)
        return {**super().sampling_conditions(size, image, device), "time_ids": time_ids}

    @functools.cached_property
    def _signal_shares(self) -> Tensor:
        """The clean latent's share of the variance at each timestep."""
        from diffusers import DDPMScheduler

        shares: Tensor = DDPMScheduler.from_config(self.checkpoint.configs["scheduler"]).alphas_cumprod
        return shares

    def _timesteps(self, sigma: Tensor) -> Tensor:
        """Sigma is read as a position in the schedule, so that uniform sigmas give uniform timesteps."""
        count = len(self._signal_shares)
        return (sigma * count).round().clamp(max=count - 1)

    def _scales(self, sigma: Tensor, ndim: int) -> tuple[Tensor, Tensor]:
        """Of the clean latent and of the noise."""
        self._signal_shares = upload(self._signal_shares, sigma.device)
        share = self._signal_shares[self._timesteps(sigma).long()].view(-1, *[1] * (ndim - 1))
        return share.sqrt(), (1 - share).sqrt()

    def add_noise(self, clean: Tensor, noise: Tensor, sigma: Tensor) -> Tensor:
        clean_scale, noise_scale = self._scales(sigma, clean.ndim)
        return clean_scale * clean + noise_scale * noise

    def target(self, clean: Tensor, noise: Tensor, sigma: Tensor) -> Tensor:
        if self.checkpoint.configs["scheduler"].get("prediction_type") != "v_prediction":
            return noise
        clean_scale, noise_scale = self._scales(sigma, clean.ndim)
        return clean_scale * noise - noise_scale * clean

    def predict(self, denoiser: nn.Module, noisy: Tensor, sigma: Tensor, batch: Batch) -> Tensor:
        added = {"text_embeds": batch["pooled_embeds"].to(noisy.dtype), "time_ids": batch["time_ids"].float()}
        prediction: Tensor = denoiser(
            noisy.squeeze(2),
            self._timesteps(sigma),
            encoder_hidden_states=batch["text_embeds"].to(noisy.dtype),
            added_cond_kwargs=added,
            return_dict=False,
        )[0]
        return prediction.unsqueeze(2)

    def comfyui_layers(self, layers: LoraLayers) -> LoraLayers:
        return {f"lora_unet_{name.replace('.', '_')}": layer for name, layer in layers.items()}


def _pooled_width(unet: Config) -> int:
    return int(unet["projection_class_embeddings_input_dim"] - NUM_TIME_IDS * unet["addition_time_embed_dim"])


def _unet_cost(unet: Config) -> Cost:
    """A token is one latent cell; each level of the UNet has a quarter of the cells of the one above."""
    widths, resnets = unet["block_out_channels"], unet["layers_per_block"]
    per_sample = per_token = per_token_squared = 0.0
    for level, width in enumerate(widths):
        is_lowest = level == len(widths) - 1
        above, below = widths[max(level - 1, 0)], width if is_lowest else widths[level + 1]
        # Input widths of the resnets on the way down, in the middle, and on the way up with their skips.
        inputs = [above, *[width] * (resnets - 1 + 2 * is_lowest)]
        inputs += [below + width, *[2 * width] * (resnets - 1), width + above]
        weights = sum(9 * (n + width) * width + (n != width) * n * width for n in inputs)
        weights += 9 * above**2 * (level > 0) + 9 * below**2 * (not is_lowest)  # down- and upsampling

        transformers = (2 * resnets + 1) * ("CrossAttn" in unet["down_block_types"][level]) + is_lowest
        blocks = transformers * unet["transformer_layers_per_block"][level]
        weights += (2 * transformers + 18 * blocks) * width**2
        per_sample += 4 * blocks * width * unet["cross_attention_dim"] * TEXT_TOKENS
        per_token += (2 * weights + 4 * blocks * width * TEXT_TOKENS) / 4**level
        per_token_squared += 4 * blocks * width / 16**level
    return Cost(per_sample, per_token, per_token_squared)
