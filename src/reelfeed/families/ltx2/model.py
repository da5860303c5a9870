"""LTX-2, 2.3 and 2.5: one denoiser with a stream for the picture and a stream for the sound."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from reelfeed.families.base import Batch
from reelfeed.families.connectors import ModelWithConnectors
from reelfeed.families.first_frame import first_frame_conditions, first_frames_given, frames_to_predict
from reelfeed.families.joint_attention import log_shift
from reelfeed.families.ltx2.configs import CONFIGS_2_3, SCHEDULER, TINY_CONFIGS
from reelfeed.families.ltx2.files import FILE_FORMAT
from reelfeed.families.spec import AudioSpec, Config, Cost, Fields, LoraLayers, ModelSpec, TextPadding

if TYPE_CHECKING:
    import torch
    from torch import Tensor, nn

    from reelfeed.families.runtime.streaming import DenoiserStream

_TEXT_TOKENS = 1024
_FPS = 24
_LARGEST_SHIFT = 1e4  # Beyond it, float32 cannot tell the noise levels apart.
_LAYERS = ("to_q", "to_k", "to_v", "to_out.0")
_FEED_FORWARD = ("net.0.proj", "net.2")
# Outside the blocks, ComfyUI has Lightricks' names.
_ORIGINAL_NAMES = {
    "proj_in": "patchify_proj",
    "audio_proj_in": "audio_patchify_proj",
    "time_embed": "adaln_single",
    "audio_time_embed": "audio_adaln_single",
    "prompt_adaln": "prompt_adaln_single",
    "audio_prompt_adaln": "audio_prompt_adaln_single",
    "av_cross_attn_video_scale_shift": "av_ca_video_scale_shift_adaln_single",
    "av_cross_attn_audio_scale_shift": "av_ca_audio_scale_shift_adaln_single",
    "av_cross_attn_video_a2v_gate": "av_ca_a2v_gate_adaln_single",
    "av_cross_attn_audio_v2a_gate": "av_ca_v2a_gate_adaln_single",
}


class Ltx2(ModelWithConnectors):
    """LTX-2, 2.3 and 2.5, which make video with sound from text or a first frame. The family `ltx-2`."""

    family = "ltx-2"
    default_checkpoint = "diffusers/LTX-2.3-Diffusers"
    pipeline_class = "LTX2Pipeline"
    denoiser_class = "LTX2VideoTransformer3DModel"
    _file_format = FILE_FORMAT
    block_classes = ("LTX2VideoTransformerBlock", "LTX2TransformerBlock1d")  # The second is the connectors'.
    lora_targets: ClassVar[tuple[str, ...]] = (*_LAYERS, *_FEED_FORWARD)
    silent_lora_targets = (
        *(f"{attention}.{layer}" for attention in ("attn1", "attn2") for layer in _LAYERS),
        *(f"ff.{layer}" for layer in _FEED_FORWARD),
    )
    text_components = ("tokenizer", "connectors", "text_encoder")  # The last gets the room that is left.
    audio_components = ("audio_vae", "vocoder")
    text_limit: ClassVar[tuple[str, int]] = ("tokenizer", _TEXT_TOKENS)
    real_configs = CONFIGS_2_3
    tiny_configs = TINY_CONFIGS
    uses_every_weight = False
    sampling_steps = 30
    sampling_guidance = 3.0
    _distilled_steps = 8

    @classmethod
    def recognises(cls, configs: Mapping[str, Config]) -> bool:
        pipelines = ("LTX2Pipeline", "LTX2ImageToVideoPipeline", "LTX2ConditionPipeline")
        return configs["model_index"].get("_class_name") in pipelines

    @classmethod
    def describe(cls, configs: Mapping[str, Config]) -> ModelSpec:
        denoiser, connectors = configs["transformer"], configs["connectors"]
        text_width = connectors["caption_channels"]
        if connectors.get("per_modality_projections"):  # The picture's values, and then the sound's.
            text_width = connectors["video_hidden_dim"] + connectors["audio_hidden_dim"]
        time_ratio, space_ratio, _ = denoiser.get("vae_scale_factors", (8, 32, 32))
        sample_rate = denoiser.get("audio_sampling_rate", 16000)
        samples_per_latent = denoiser.get("audio_hop_length", 160) * denoiser.get("audio_scale_factor", 4)
        return ModelSpec(
            family=cls.family,
            latent_channels=denoiser["in_channels"],
            space_ratio=space_ratio,
            time_ratio=time_ratio,
            patch=(1, 1, 1),
            pixel_multiple=space_ratio,
            fps=_FPS,
            default_resolution=640,
            default_frames=(1, 25, 49, 73, 97, 121),
            cost=_cost(denoiser),
            text_shapes={"text_embeds": (-1, text_width)},
            text_padding={"text_embeds": TextPadding(None, "text_mask")},
            audio=AudioSpec(sample_rate, sample_rate / samples_per_latent, denoiser["audio_in_channels"]),
        )

    @classmethod
    def build_tiny(cls) -> Any:
        from reelfeed.families.ltx2.tiny import build_pipeline

        return build_pipeline(cls.tiny_configs)

    @functools.cached_property
    def is_distilled(self) -> bool:
        """Only its scheduler says so. LTX-2.5 has an undistilled denoiser too, which is the one to load."""
        configs = self.checkpoint.known_configs
        is_shifted = configs.get("scheduler", SCHEDULER).get("use_dynamic_shifting")
        return not is_shifted and "transformer_full" not in configs

    @property
    def _release(self) -> str:
        denoiser = self.checkpoint.known_configs["transformer"]
        if not denoiser.get("cross_attn_mod"):
            return "ltx-2.0"
        return "ltx-2.3" if denoiser.get("ff_bias", True) else "ltx-2.5"

    def text_pipeline(self, components: dict[str, Any]) -> Any:
        from reelfeed.families.ltx2.text import TextProjector

        return TextProjector(**components)

    def _clean_text(self, prompt: str) -> str:
        return prompt.strip()

    def encode_texts(self, pipeline: Any, prompts: list[str], device: torch.device) -> list[Fields]:
        texts = [self._clean_text(prompt) for prompt in self._shorten(pipeline, prompts)]
        return [{"text_embeds": each} for each in pipeline(texts, self.text_limit[1], device)]

    def _normalisation(self, vae: Any) -> tuple[Tensor, Tensor]:
        return vae.latents_mean, vae.config.scaling_factor / vae.latents_std.float()

    def audio_encoder(self, device: torch.device | str) -> Callable[[Tensor, int], Tensor]:
        from reelfeed.families.ltx2.audio import AudioEncoder

        return AudioEncoder(self.checkpoint, device)

    def decode_audio(self, audio_latents: Tensor) -> tuple[Tensor, int]:
        from reelfeed.families.ltx2.audio import decode

        return decode(self.checkpoint, audio_latents)

    def _open_connectors(self, dtype: torch.dtype, with_weights: bool) -> DenoiserStream:
        from reelfeed.families.ltx2.text import open_connectors

        return open_connectors(self, dtype, with_weights)

    def _prepare_denoiser(self, denoiser: nn.Module) -> None:
        from reelfeed.families.ltx2.denoiser import prepare

        prepare(denoiser)

    def default_shift(self, num_tokens: int) -> float:
        scheduler = {**SCHEDULER, **self.checkpoint.known_configs.get("scheduler", {})}
        if not scheduler["use_dynamic_shifting"]:  # A distilled model's, whose numbers are not in use.
            scheduler = dict(SCHEDULER)
        return math.exp(min(log_shift(scheduler, num_tokens), math.log(_LARGEST_SHIFT)))

    def loss_mask(self, batch: Batch) -> Tensor | None:
        given = first_frames_given(batch)
        return None if given is None else frames_to_predict(given, batch["latents"])

    def predict(self, denoiser: nn.Module, noisy: Tensor, sigma: Tensor, batch: Batch) -> Tensor:
        return self.predict_with_audio(denoiser, noisy, batch.get("noisy_audio"), sigma, batch)[0]

    def predict_with_audio(
        self, denoiser: nn.Module, noisy: Tensor, noisy_audio: Tensor | None, sigma: Tensor, batch: Batch
    ) -> tuple[Tensor, Tensor]:
        from reelfeed.families.ltx2.denoiser import call

        texts = self._connect(batch, noisy)
        return call(denoiser, self.spec, noisy, noisy_audio, sigma, texts, self.loss_mask(batch), batch)

    def _connect(self, batch: Batch, like: Tensor) -> tuple[Tensor, Tensor]:
        """The text for either stream."""
        import torch

        connectors = self._connectors_for(like)
        with torch.no_grad():
            texts: tuple[Tensor, Tensor] = connectors(
                batch["text_embeds"].to(like.dtype), batch["text_mask"], self.text_limit[1]
            )
        return texts

    def comfyui_layers(self, layers: LoraLayers) -> LoraLayers:
        return super().comfyui_layers(_renamed(layers, _ORIGINAL_NAMES))

    def sampling_sigmas(self, steps: int, num_tokens: int) -> list[float]:
        from diffusers.pipelines.ltx2.utils import DISTILLED_SIGMA_VALUES

        if self.is_distilled and steps == len(DISTILLED_SIGMA_VALUES):
            return list(DISTILLED_SIGMA_VALUES)
        levels = super().sampling_sigmas(steps, num_tokens)
        stretch = (1 - SCHEDULER["shift_terminal"]) / (1 - levels[-1]) if steps > 1 else 1
        return [1 - stretch * (1 - level) for level in levels]

    def sampling_conditions(
        self, size: tuple[int, int, int], image: Tensor | None, device: torch.device
    ) -> Fields:
        return first_frame_conditions(self, size, image, device)

    def _as_first_frame(self, image: Tensor) -> Tensor:
        """The model learnt from frames of compressed video, and animates a clean picture less."""
        import torch
        from diffusers.pipelines.ltx2 import utils

        crf = utils.LTX2_5_IMAGE_CRF if self._release == "ltx-2.5" else utils.DEFAULT_IMAGE_CRF
        compressed = utils.apply_image_conditioning_crf(image.permute(1, 2, 0).contiguous().numpy(), crf)
        return torch.from_numpy(compressed).permute(2, 0, 1)


def _renamed(layers: LoraLayers, first_parts: Mapping[str, str]) -> LoraLayers:
    return {
        re.sub(r"^\w+", lambda part: first_parts.get(part[0], part[0]), name): layer
        for name, layer in layers.items()
    }


def _cost(denoiser: Config) -> Cost:
    """The sound counts as that of five seconds: it is a small share of any clip's cost."""
    layers, width = denoiser["num_layers"], denoiser["num_attention_heads"] * denoiser["attention_head_dim"]
    audio_width = denoiser["audio_num_attention_heads"] * denoiser["audio_attention_head_dim"]
    audio_tokens = 125
    # In multiply-adds. A token meets six square projections, the feed-forward, the text, and the sound.
    per_token = width * (14 * width + 2 * _TEXT_TOKENS) + 4 * audio_width * (width + audio_tokens)
    per_sample = 2 * _TEXT_TOKENS * (width**2 + audio_width**2) + 18 * audio_tokens * audio_width**2
    return Cost(2 * layers * per_sample, 2 * layers * per_token, per_token_squared=4 * layers * width)
