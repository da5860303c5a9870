"""A tiny captioner of the default's architecture."""

import torch
import transformers

from reelfeed.families.runtime import tiny_parts

TEMPLATE = (
    "{% for part in messages[0].content %}"
    "{{ part.text if part.type == 'text' else '<|vision_start|><|image_pad|><|vision_end|>' }}{% endfor %}"
)


def write_captioner(folder, answer=None):
    """Its weights are random, so it never stops by itself, unless it is steered to an `answer`."""
    tokenizer, config = tiny_parts.chat_tokenizer(TEMPLATE), tiny_parts.qwen3_vl(16).config
    for name in ("image_pad", "vision_start", "vision_end"):
        tokenizer.add_tokens([f"<|{name}|>"], special_tokens=True)
        setattr(config, f"{name.removesuffix('_pad')}_token_id", len(tokenizer) - 1)
    torch.manual_seed(0)
    model = transformers.Qwen3VLForConditionalGeneration(config)
    if answer:
        tokens = [*tokenizer.encode(answer), tokenizer.eos_token_id]
        model.generation_config.sequence_bias = [[tokens[:n], 20.0 * n] for n in range(1, len(tokens) + 1)]
    for part in (tokenizer, transformers.Qwen2VLImageProcessorPil(patch_size=16), model):
        part.save_pretrained(folder)
    return str(folder)
