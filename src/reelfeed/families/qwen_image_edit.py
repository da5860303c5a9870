"""Qwen-Image-Edit: Qwen-Image with source images, which both its text encoder and its denoiser see."""

from __future__ import annotations

import inspect
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from reelfeed.families.qwen_image import MAX_TEXT_TOKENS, QwenImage
from reelfeed.families.runtime import tiny_parts
from reelfeed.families.spec import Config, Fields

if TYPE_CHECKING:
    import torch
    from torch import Tensor, nn

_IMAGE_TOKEN = "<|image_pad|>"
_SEEN_PIXELS = 384 * 384  # of each source, by the text encoder
_SEEN_MULTIPLE = 32


def _with_clean_sources(configs: Mapping[str, Config]) -> Mapping[str, Config]:
    """From version 2511, the denoiser is told that the sources have no noise."""
    return {**configs, "transformer": {**configs["transformer"], "zero_cond_t": True}}


class QwenImageEdit(QwenImage):
    """Qwen-Image-Edit 2511 and 2509, which edit one image or join several. The family `qwen-image-edit`."""

    family = "qwen-image-edit"
    default_checkpoint = "Qwen/Qwen-Image-Edit-2511"
    pipeline_class = "QwenImageEditPlusPipeline"
    takes_sources = True
    text_tokens_per_source = 208  # 196 for a square, and its label
    real_configs: ClassVar[Mapping[str, Config]] = _with_clean_sources(QwenImage.real_configs)
    tiny_configs: ClassVar[Mapping[str, Config]] = _with_clean_sources(QwenImage.tiny_configs)

    @classmethod
    def build_tiny(cls) -> Any:
        from diffusers import QwenImageEditPlusPipeline
        from transformers import Qwen2VLImageProcessorPil

        # Qwen's whole processor needs torchvision.
        parts = super().build_tiny().components | {"processor": Qwen2VLImageProcessorPil()}
        pipeline = QwenImageEditPlusPipeline(**parts)
        tokenizer, config = pipeline.tokenizer, pipeline.text_encoder.config
        prefix = pipeline.prompt_template_encode.partition("{}")[0]
        tiny_parts.fit_template(tokenizer, prefix, pipeline.prompt_template_encode_start_idx)
        marks = {"image": _IMAGE_TOKEN, "vision_start": "<|vision_start|>", "vision_end": "<|vision_end|>"}
        for name, mark in marks.items():
            tokenizer.add_tokens([mark])
            setattr(config, f"{name}_token_id", tokenizer.convert_tokens_to_ids(mark))
        return pipeline

    def text_pipeline(self, components: dict[str, Any]) -> Any:
        pipeline = super().text_pipeline(components)
        pipeline.processor = _Processor(pipeline.tokenizer)
        pipeline.text_encoder.register_forward_pre_hook(_mark_image_tokens, with_kwargs=True)
        return pipeline

    def encode_texts(
        self, pipeline: Any, prompts: list[str], device: torch.device, sources: Sequence[Tensor] = ()
    ) -> list[Fields]:
        """One prompt at a time, as the pipeline's images belong to one."""
        images, texts = [_as_seen(pipeline, pixels) for pixels in sources] or None, []
        for prompt in map(self._clean_text, self._shorten(pipeline, prompts)):
            ids = pipeline.tokenizer(prompt, verbose=False).input_ids  # The pipeline cuts nothing itself.
            kept = prompt if len(ids) <= MAX_TEXT_TOKENS else pipeline.tokenizer.decode(ids[:MAX_TEXT_TOKENS])
            texts.append({"text_embeds": pipeline.encode_prompt(kept, images, device)[0][0]})
        return texts

    def _clean_text(self, prompt: str) -> str:
        """The encoder would look for one more image."""
        return prompt.replace(_IMAGE_TOKEN, " ")

    def _encoding_settings(self, stage: str) -> str:
        """Qwen-Image has the same text encoder, and another template."""
        return super()._encoding_settings(stage) + " editing" * (stage == "text")

    def _prepare_denoiser(self, denoiser: nn.Module) -> None:
        super()._prepare_denoiser(denoiser)
        if denoiser.zero_cond_t:
            denoiser.register_forward_pre_hook(_mark_sources, with_kwargs=True)
            denoiser.register_forward_hook(
                lambda own, *_: setattr(own, "zero_cond_t", True), always_call=True
            )
            denoiser.get_submodule("norm_out").register_forward_pre_hook(_with_targets_time)


def _mark_image_tokens(encoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """They then get positions by row and column, as in ComfyUI. The pipeline leaves these marks out."""
    return args, kwargs | {"mm_token_type_ids": (kwargs["input_ids"] == encoder.config.image_token_id).int()}


def _mark_sources(denoiser: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Does the work of `zero_cond_t`. The stock pass would upload a list of all tokens, and wait for that."""
    import torch

    call = inspect.signature(type(denoiser).forward).bind(denoiser, *args, **kwargs).arguments
    del call["self"]
    places = torch.arange(call["hidden_states"].shape[1], device=call["timestep"].device)
    is_source = torch.stack([places >= math.prod(shapes[0]) for shapes in call["img_shapes"]])
    denoiser.zero_cond_t = False
    return (), call | {
        "timestep": torch.cat([call["timestep"], 0 * call["timestep"]]),
        "attention_kwargs": {**(call.get("attention_kwargs") or {}), "modulate_index": is_source.int()},
    }


def _with_targets_time(norm: nn.Module, args: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    tokens, times = args
    return tokens, times[: len(tokens)]


def _as_seen(pipeline: Any, pixels: Tensor) -> Any:
    """Uint8 (3, H, W) as the image that the pipeline would show its text encoder."""
    from diffusers.pipelines.qwenimage.pipeline_qwenimage_edit_plus import calculate_dimensions
    from PIL import Image

    image = Image.fromarray(pixels.permute(1, 2, 0).cpu().numpy())
    width, height = calculate_dimensions(_SEEN_PIXELS, image.width / image.height)
    # The processor refuses a strip that is over 200 times as long as it is wide.
    height, width = (min(max(side, _SEEN_MULTIPLE), 200 * _SEEN_MULTIPLE) for side in (height, width))
    return pipeline.image_processor.resize(image, height, width)


class _Processor:
    """What the pipeline asks of Qwen's processor, which cannot be made without torchvision."""

    def __init__(self, tokenizer: Any) -> None:
        from transformers import Qwen2VLImageProcessorPil

        self._tokenizer, self._images = tokenizer, Qwen2VLImageProcessorPil()

    def __call__(self, text: list[str], images: list[Any] | None, **options: Any) -> Any:
        """Repeats each image's placeholder once for every feature that the vision encoder makes of it."""
        from transformers import BatchFeature

        seen = self._images(images, return_tensors="pt") if images else {}
        counts = [int(grid.prod()) // self._images.merge_size**2 for grid in seen.get("image_grid_thw", ())]
        [prompt] = text
        start, *rest = prompt.split(_IMAGE_TOKEN)
        expanded = start + "".join(_IMAGE_TOKEN * n + after for n, after in zip(counts, rest, strict=True))
        return BatchFeature({**self._tokenizer([expanded], verbose=False, **options), **seen})
