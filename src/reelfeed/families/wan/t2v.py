"""Wan's text-to-video families, and all that the other Wan families share with them."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from reelfeed.errors import ReelfeedError
from reelfeed.families.base import Batch, Model
from reelfeed.families.spec import Config, Cost, Fields, LoraLayers, ModelSpec, TextPadding
from reelfeed.families.wan.files import FILE_FORMAT

if TYPE_CHECKING:
    import torch
    from torch import Tensor, nn

    from reelfeed.families.runtime.encoders import VaeEncoder

# The denoiser attends to the padding too, so its length is part of the conditioning.
TEXT_TOKENS = 512
IMAGE_TOKENS = 257
_FIRST_SIGMA = 0.999  # where Wan's own sampling starts, before the shift

_SHARED = {"patch_size": (1, 2, 2), "in_channels": 16, "out_channels": 16}
_REAL = _SHARED | {"attention_head_dim": 128, "text_dim": 4096}
DENOISER_1_3B = _REAL | {"num_layers": 30, "num_attention_heads": 12, "ffn_dim": 8960}
DENOISER_5B = _REAL | {"num_layers": 30, "num_attention_heads": 24, "ffn_dim": 14336}
DENOISER_14B = _REAL | {"num_layers": 40, "num_attention_heads": 40, "ffn_dim": 13824}
TINY_DENOISER = _SHARED | {
    "attention_head_dim": 24,
    "text_dim": 32,
    "num_layers": 2,
    "num_attention_heads": 4,
    "ffn_dim": 192,
    "freq_dim": 32,
}
VAE = {"z_dim": 16}
TINY_VAE = VAE | {"base_dim": 4, "dim_mult": [1, 2, 4, 4], "num_res_blocks": 1}

_BLOCK_LAYERS = (
    *(f"attn{number}.to_{layer}" for number in (1, 2) for layer in ("q", "k", "v", "out.0")),
    *("attn2.add_k_proj", "attn2.add_v_proj", "ffn.net.0.proj", "ffn.net.2"),
)
_ORIGINAL_NAMES = {
    r"\.attn1\.": ".self_attn.",
    r"\.attn2\.": ".cross_attn.",
    r"\.to_out\.0$": ".o",
    r"\.to_([qkv])$": r".\1",
    r"\.add_([kv])_proj$": r".\1_img",
    r"\.ffn\.net\.(\d)(\.proj)?$": r".ffn.\1",
    r"^condition_embedder\.(text|time)_embedder\.linear_1$": r"\1_embedding.0",
    r"^condition_embedder\.(text|time)_embedder\.linear_2$": r"\1_embedding.2",
    r"^condition_embedder\.time_proj$": "time_projection.1",
    r"^condition_embedder\.image_embedder\.ff\.net\.0\.proj$": "img_emb.proj.1",
    r"^condition_embedder\.image_embedder\.ff\.net\.2$": "img_emb.proj.3",
    r"^proj_out$": "head.head",
}


def wan_configs(denoiser: Config, vae: Config, shift: float, **pipeline: Any) -> dict[str, Config]:
    return {"model_index": pipeline, "transformer": denoiser, "vae": vae, "scheduler": {"flow_shift": shift}}


CONFIGS_14B = wan_configs(DENOISER_14B, VAE, shift=3.0)


class Wan21TextToVideo(Model):
    """Wan 2.1 text-to-video, in its 1.3B and 14B sizes. The family `wan2.1-t2v`."""

    family = "wan2.1-t2v"
    default_checkpoint = "Wan-AI/Wan2.1-T2V-1.3B-Diffusers"
    pipeline_class = "WanPipeline"
    denoiser_class = "WanTransformer3DModel"
    _file_format = FILE_FORMAT
    text_limit = ("tokenizer", TEXT_TOKENS)
    block_classes = ("WanTransformerBlock",)
    lora_targets: ClassVar[tuple[str, ...]] = (
        "to_q",
        "to_k",
        "to_v",
        "to_out.0",
        "ffn.net.0.proj",
        "ffn.net.2",
    )
    real_configs = wan_configs(DENOISER_1_3B, VAE, shift=3.0)
    tiny_configs = wan_configs(TINY_DENOISER, TINY_VAE, shift=3.0)
    vae_dtype = "float16"
    can_pack = True
    _sampling_shift: ClassVar[float | None] = None  # None: that of the checkpoint's scheduler

    @classmethod
    def recognises(cls, configs: Mapping[str, Config]) -> bool:
        # Five families share two pipelines, and differ in these traits.
        def traits(of: Mapping[str, Config]) -> tuple[bool, ...]:
            index, denoiser = of["model_index"], of["transformer"]
            has_condition = denoiser["in_channels"] != denoiser["out_channels"]
            return has_condition, index.get("boundary_ratio") is not None, bool(index.get("expand_timesteps"))

        is_wan = configs["model_index"].get("_class_name") in ("WanPipeline", "WanImageToVideoPipeline")
        return is_wan and traits(configs) == traits(cls.real_configs)

    @classmethod
    def describe(cls, configs: Mapping[str, Config]) -> ModelSpec:
        denoiser, vae = configs["transformer"], configs["vae"]
        # The first checkpoints predate these two keys.
        space_ratio, time_ratio = vae.get("scale_factor_spatial", 8), vae.get("scale_factor_temporal", 4)
        return ModelSpec(
            family=cls.family,
            latent_channels=vae["z_dim"],
            space_ratio=space_ratio,
            time_ratio=time_ratio,
            patch=tuple(denoiser["patch_size"]),
            pixel_multiple=space_ratio * denoiser["patch_size"][1],
            fps=16,
            default_resolution=632,
            default_frames=(1, 17, 33, 49, 65, 81),
            cost=_cost(denoiser),
            text_shapes={"text_embeds": (-1, denoiser["text_dim"])},
            text_padding={"text_embeds": TextPadding(TEXT_TOKENS)},
        )

    @classmethod
    def build_tiny(cls) -> Any:
        from reelfeed.families.wan.tiny import build_pipeline

        return build_pipeline(cls)

    def _clean_text(self, prompt: str) -> str:
        from diffusers.pipelines.wan import pipeline_wan

        if not pipeline_wan.is_ftfy_available():  # diffusers would skip a step, and encode differently.
            raise ReelfeedError("Wan's captions need ftfy, which is not installed. Run: pip install ftfy")
        return str(pipeline_wan.prompt_clean(prompt))

    def encode_texts(self, pipeline: Any, prompts: list[str], device: torch.device) -> list[Fields]:
        # The encoder masks padding, so padding to the longest gives what 512 would, for far less work.
        tokens = pipeline.tokenizer(
            [self._clean_text(prompt) for prompt in self._shorten(pipeline, prompts)],
            padding="longest",
            max_length=TEXT_TOKENS,
            truncation=True,
            return_tensors="pt",
        )
        states = pipeline.text_encoder(tokens.input_ids.to(device), tokens.attention_mask.to(device))[0]
        lengths = tokens.attention_mask.sum(dim=1).tolist()
        return [{"text_embeds": state[:length]} for state, length in zip(states, lengths, strict=True)]

    def vae_encoder(self, vae: Any, total_pixels: int) -> VaeEncoder:
        from reelfeed.families.wan.vae import FastWanEncoder

        return FastWanEncoder(vae, total_pixels)

    def default_shift(self, num_tokens: int) -> float:
        scheduler = self.checkpoint.configs.get("scheduler", {})
        return float(scheduler.get("flow_shift") or scheduler.get("shift") or 3.0)

    def sampling_sigmas(self, steps: int, num_tokens: int) -> list[float]:
        shift = self._sampling_shift or self.default_shift(num_tokens)
        levels = (_FIRST_SIGMA * (1 - step / steps) for step in range(steps))
        return [shift * level / (1 + (shift - 1) * level) for level in levels]

    def _solver(self, levels: list[float]) -> Callable[[int, Tensor, Tensor], Tensor]:
        import diffusers
        import numpy as np

        solver: Any = diffusers.UniPCMultistepScheduler(
            prediction_type="flow_prediction", use_flow_sigmas=True
        )
        solver.set_timesteps(sigmas=np.array(levels))
        solver.set_begin_index(0)  # Under a large shift, several steps may round to one timestep.

        def advance(step: int, noisy: Tensor, prediction: Tensor) -> Tensor:
            # Its earlier predictions then take no room on the device.
            latents: Tensor = solver.step(prediction.cpu(), solver.timesteps[step], noisy.cpu()).prev_sample
            return latents.to(noisy.device)

        return advance

    def predict(self, denoiser: nn.Module, noisy: Tensor, sigma: Tensor, batch: Batch) -> Tensor:
        return self._call(denoiser, noisy, 1000 * sigma, batch)

    def enable_packing(self, denoiser: nn.Module) -> None:
        from reelfeed.families.wan.packed import enable_packing

        enable_packing(denoiser)

    def predict_packed(
        self,
        denoiser: nn.Module,
        noisy: Tensor,
        sigma: Tensor,
        batch: Batch,
        *,
        segment_ids: Tensor | None = None,
        source_ids: Tensor | None = None,
        rotary_phases: Tensor | None = None,
    ) -> Tensor:
        from reelfeed.families.wan.packed import describe_pack

        bounds, segment_ids = describe_pack(batch, noisy, segment_ids)
        tokens, sigma, segment_ids = self._condition_tokens(noisy, sigma, segment_ids, batch)
        pack = {
            "bounds": bounds.numpy(),
            "segment_ids": segment_ids.long().numpy(),
            "positions": batch["positions"] if rotary_phases is None else None,
            "source_ids": source_ids,
            "phases": rotary_phases,
        }
        return self._call(denoiser, tokens, 1000 * sigma, batch, pack=pack)

    def _condition_tokens(
        self, noisy: Tensor, sigma: Tensor, segment_ids: Tensor, batch: Batch
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The packed input, noise levels and segment ids (on the CPU), with an image condition in them."""
        return noisy, sigma, segment_ids

    def _call(
        self, denoiser: nn.Module, inputs: Tensor, timestep: Tensor, batch: Batch, **extra: Any
    ) -> Tensor:
        has_image = "image_embeds" in self.spec.condition_shapes
        output: Tensor = denoiser(
            hidden_states=inputs,
            timestep=timestep,
            encoder_hidden_states=batch["text_embeds"].to(inputs.dtype),
            encoder_hidden_states_image=batch["image_embeds"].to(inputs.dtype) if has_image else None,
            return_dict=False,
            **extra,
        )[0]
        return output

    def comfyui_layers(self, layers: LoraLayers) -> LoraLayers:
        return super().comfyui_layers({_original_name(name): layer for name, layer in layers.items()})

    def diffusers_layers(self, layers: LoraLayers) -> LoraLayers | None:
        """Reads ComfyUI's names and musubi-tuner's; diffusers does so only if every layer has a LoRA."""
        ours = {}
        for block in range(self.checkpoint.configs["transformer"]["num_layers"]):
            for name in (f"blocks.{block}.{layer}" for layer in _BLOCK_LAYERS):
                original = _original_name(name)
                ours[f"diffusion_model.{original}"] = ours[f"lora_unet_{original.replace('.', '_')}"] = name
        return {ours[name]: layer for name, layer in layers.items()} if layers.keys() <= ours.keys() else None


class Wan22TextToVideo(Wan21TextToVideo):
    """Wan 2.2 A14B, with one denoiser for high noise and another for low. The family `wan2.2-t2v`."""

    family = "wan2.2-t2v"
    default_checkpoint = "Wan-AI/Wan2.2-T2V-A14B-Diffusers"
    denoiser_components = ("transformer", "transformer_2")
    real_configs = wan_configs(DENOISER_14B, VAE, shift=3.0, boundary_ratio=0.875)
    tiny_configs = wan_configs(TINY_DENOISER, TINY_VAE, shift=3.0, boundary_ratio=0.875)
    sampling_steps = 40
    sampling_guidance = 4.0
    # As in Wan's own configs. The scheduler of the diffusers checkpoint has a shift of 3.
    _sampling_shift: ClassVar[float | None] = 12.0
    _low_noise_guidance: ClassVar[float] = 3.0

    def _default_guidance(self, expert: str) -> float:
        return self.sampling_guidance if expert == self.denoiser_components[0] else self._low_noise_guidance

    @property
    def experts(self) -> dict[str, tuple[float, float]]:
        boundary = self.checkpoint.known_configs["model_index"]["boundary_ratio"]
        return {"transformer": (boundary, 1.0), "transformer_2": (0.0, boundary)}


def _original_name(name: str) -> str:
    for pattern, original in _ORIGINAL_NAMES.items():
        name = re.sub(pattern, original, name)
    return name


def _cost(denoiser: Config) -> Cost:
    layers, width = denoiser["num_layers"], denoiser["num_attention_heads"] * denoiser["attention_head_dim"]
    context_tokens = TEXT_TOKENS + (IMAGE_TOKENS if denoiser.get("image_dim") else 0)
    patch_values = math.prod(denoiser["patch_size"]) * (denoiser["in_channels"] + denoiser["out_channels"])
    # In multiply-adds. A token meets six square projections, the feed-forward, and the context twice.
    per_token = (
        layers * width * (6 * width + 2 * denoiser["ffn_dim"] + 2 * context_tokens) + patch_values * width
    )
    per_sample = layers * context_tokens * 2 * width**2 + TEXT_TOKENS * width * (denoiser["text_dim"] + width)
    return Cost(per_sample=2 * per_sample, per_token=2 * per_token, per_token_squared=4 * layers * width)
