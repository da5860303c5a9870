"""How the contract test drives the stock pipelines of the families that edit images."""

from unittest import mock

import torch
from transformers import Qwen2VLImageProcessorPil, Qwen2VLProcessor

from support.families import Case
from support.other_families import embedded_guidance, packed, unpacked


def give_qwen_its_processor(pipeline):
    """transformers' own, less the part for videos, which needs torchvision.

    The text encoder also gets the processor's marks of image tokens, which the pipeline drops.
    """
    with mock.patch.object(Qwen2VLProcessor, "check_argument_for_proper_class"):
        pipeline.processor = Qwen2VLProcessor(Qwen2VLImageProcessorPil(), pipeline.tokenizer, None)

    def with_marks(_, args, kwargs):
        marks = pipeline.processor.create_mm_token_type_ids(kwargs["input_ids"].tolist())
        return args, kwargs | {"mm_token_type_ids": torch.tensor(marks)}

    pipeline.text_encoder.register_forward_pre_hook(with_marks, with_kwargs=True)


class NoImages(list):
    """The pipeline insists on an image, but asks it only for a size that the call gives too."""

    def __getitem__(self, place):
        return mock.Mock(size=(1, 1))


def without_sources(pipeline):
    """What a visit gets whose sources are dropped. tests/editing/test_image_editing.py has the rest."""
    give_qwen_its_processor(pipeline)
    encode, prepare = pipeline.encode_prompt, pipeline.prepare_latents
    pipeline.encode_prompt = lambda image, **options: encode(**options)
    pipeline.prepare_latents = lambda images, *args: prepare(None, *args)


FLUX2 = {
    "sigma": lambda timestep: timestep,
    "latents": lambda tokens, shape: tokens.transpose(1, 2).reshape(shape),
    "output": lambda prediction: torch.flatten(prediction, 2).transpose(1, 2),
}
CASES = {
    "flux2-klein": Case(**FLUX2),
    "flux2-dev": Case(**FLUX2, **embedded_guidance(4.0)),
    "qwen-image-edit": Case(
        call={"true_cfg_scale": 1.0, "image": NoImages()},
        prepare=without_sources,
        sigma=lambda timestep: timestep,
        latents=unpacked,
        output=packed,
    ),
}
