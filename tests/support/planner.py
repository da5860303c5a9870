"""A miniature Qwen2.5-VL with random weights and a byte tokenizer."""

import functools

import torch

from reelfeed.families.runtime.tiny import tiny_tokenizer

WIDTH = 16
_MARKS = [f"<|{name}|>" for name in ("im_start", "vision_start", "vision_end", "image_pad", "video_pad")]


@functools.cache
def planner_tokenizer():
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(_MARKS, special_tokens=True)
    return tokenizer


@functools.cache
def planner_model():
    from transformers import Qwen2_5_VLConfig, Qwen2_5_VLForConditionalGeneration

    from reelfeed.families.runtime.tiny_parts import qwen_text_config

    _, start, end, image, video = planner_tokenizer().convert_tokens_to_ids(_MARKS)
    vision = {
        "depth": 2,
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_heads": 2,
        "fullatt_block_indexes": [1],
    }
    config = Qwen2_5_VLConfig(
        text_config=qwen_text_config(WIDTH),
        vision_config={**vision, "out_hidden_size": WIDTH, "tokens_per_second": 2},
        vision_start_token_id=start,
        vision_end_token_id=end,
        image_token_id=image,
        video_token_id=video,
    )
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return Qwen2_5_VLForConditionalGeneration(config).eval()


def save_planner(folder):
    planner_model().save_pretrained(folder)
    planner_tokenizer().save_pretrained(folder)
    return folder
