"""A captioner that transformers runs in this process."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jinja2
import torch
from safetensors import SafetensorError

from reelfeed.devices import choose_device
from reelfeed.encoding.long_captions import libraries_quiet
from reelfeed.errors import ReelfeedError
from reelfeed.tools.captioning.asking import Answer, Captioner, RequestFailed
from reelfeed.tools.captioning.settings import DEFAULT_CAPTIONER

if TYPE_CHECKING:
    from PIL.Image import Image

# An answer that does not end is most often a small model going round in circles.
_FIRST_TRY = {"max_new_tokens": 300, "do_sample": False}
_RETRY = {"max_new_tokens": 1000, "do_sample": True, "temperature": 0.7, "repetition_penalty": 1.15}


class LocalModel(Captioner):
    def __init__(self, name: str | None, device: str | None) -> None:
        self._device = choose_device(device, needs_gpu=name is None)
        self.name = name or DEFAULT_CAPTIONER
        from transformers import AutoModelForImageTextToText

        try:
            with libraries_quiet():
                self._processor = _load_processor(self.name)
                model, report = AutoModelForImageTextToText.from_pretrained(
                    self.name,
                    dtype=_dtype_for(self._device),
                    device_map=self._device,
                    use_safetensors=True,
                    use_kernels=False,  # On a GPU, it would otherwise fetch code from the hub.
                    trust_remote_code=False,
                    output_loading_info=True,
                )
        except torch.OutOfMemoryError as error:
            raise self._out_of_memory() from error
        except (OSError, ValueError, ImportError, SafetensorError) as error:
            cause = " ".join(str(error).split())[:300]
            raise ReelfeedError(
                f"The captioner {self.name} cannot be loaded: {cause}",
                "Name a vision-language model that transformers has built in, with safetensors weights, by "
                "its hub id or folder. Any other can run behind a `server`.",
            ) from error
        if report["missing_keys"]:
            raise ReelfeedError(
                f"The captioner {self.name} lacks weights, such as {min(report['missing_keys'])}."
                " Fetch it again."
            )
        self._model: Any = model

    def ask(self, frames: Sequence["Image"], prompt: str, is_retry: bool) -> Answer:
        content = [*({"type": "image"} for _ in frames), {"type": "text", "text": prompt}]
        start = self._processor.tokenizer.bos_token
        options: dict[str, Any] = _RETRY if is_retry else _FIRST_TRY
        try:
            with torch.inference_mode(), libraries_quiet():
                text = self._processor.apply_chat_template(
                    [{"role": "user", "content": content}], add_generation_prompt=True, tokenize=False
                )
                inputs = self._processor(
                    text=[text],
                    images=[list(frames)],
                    add_special_tokens=not (start and text.startswith(start)),
                    return_tensors="pt",
                ).to(self._device, self._model.dtype)
                tokens = self._model.generate(**inputs, **options)[0, inputs["input_ids"].shape[1] :]
        except torch.OutOfMemoryError as error:
            raise self._out_of_memory() from error
        except (ValueError, TypeError, jinja2.TemplateError) as error:
            raise RequestFailed(
                f"{self.name} cannot take this clip ({str(error)[:300]}). Lower `caption_frames`, or choose "
                "another `captioner`."
            ) from error
        is_cut_off = len(tokens) >= options["max_new_tokens"]
        return Answer(self._processor.tokenizer.decode(tokens.tolist(), skip_special_tokens=True), is_cut_off)

    def _out_of_memory(self) -> ReelfeedError:
        return ReelfeedError(
            f"{self._device} has too little memory for {self.name}. Choose a smaller `captioner`, or lower "
            "`caption_frames`."
        )


def _dtype_for(device: torch.device) -> torch.dtype:
    if device.type == "cpu":
        return torch.float32
    is_old = device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.float16 if is_old else torch.bfloat16


def _load_processor(name: str) -> Any:
    """Without its video processor, which needs torchvision. Frames go in as images."""
    from transformers import AutoConfig
    from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    from transformers.models.auto.processing_auto import PROCESSOR_MAPPING

    kind = type(config := AutoConfig.from_pretrained(name, trust_remote_code=False))
    if kind not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING or kind not in PROCESSOR_MAPPING:
        raise ValueError(f"a {config.model_type} model does not write about images.")
    whole = PROCESSOR_MAPPING[kind]

    def check(self: Any, part: str, value: Any) -> Any:
        return None if part == "video_processor" else whole.check_argument_for_proper_class(self, part, value)

    lenient: Any = type(whole.__name__, (whole,), {"check_argument_for_proper_class": check})
    stand_in = {"video_processor": False} if "video_processor" in whole.get_attributes() else {}
    processor = lenient.from_pretrained(name, trust_remote_code=False, **stand_in)
    if not processor.chat_template:
        raise ValueError("it has no chat template, so it cannot be given a prompt.")
    if getattr(processor.image_processor, "do_image_splitting", False):
        processor.image_processor.do_image_splitting = False  # It would make 17 tiles of each frame.
    return processor
