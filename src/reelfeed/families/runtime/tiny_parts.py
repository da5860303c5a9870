"""Miniature text encoders and VAEs that several tiny models are built from."""

from typing import Any

from reelfeed.families.runtime.tiny import tiny_tokenizer
from reelfeed.families.spec import Config

VOCABULARY = 384  # ByT5's, which also covers the byte tokenizer and a token added to it
CLIP_TOKENS = 77
_TOKEN_IDS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}
_QWEN3_TEMPLATE = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}{% endif %}"
)


def clip_tokenizer() -> Any:
    return tiny_tokenizer(model_max_length=CLIP_TOKENS)


def clip_config(width: int) -> Any:
    from transformers import CLIPTextConfig

    return CLIPTextConfig(
        hidden_size=width,
        projection_dim=width,
        intermediate_size=2 * width,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=CLIP_TOKENS,
        **_TOKEN_IDS,
    )


def t5_encoder(width: int) -> Any:
    from transformers import T5Config, T5EncoderModel

    sizes = {"d_model": width, "d_kv": 8, "d_ff": 2 * width, "num_layers": 1, "num_heads": 2}
    return T5EncoderModel(T5Config(vocab_size=VOCABULARY, **sizes))


def language_model_config(width: int) -> dict[str, Any]:
    """Arguments of a Llama or Qwen config, with heads 8 wide and a third-to-last state that has context."""
    return {
        "hidden_size": width,
        "intermediate_size": 2 * width,
        "num_hidden_layers": 3,
        "num_attention_heads": width // 8,
        "num_key_value_heads": 1,
        **_TOKEN_IDS,
    }


def qwen_text_config(width: int) -> dict[str, Any]:
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [1, 1, 2]}
    return {**language_model_config(width), "rope_parameters": rope}


def chat_tokenizer(template: str = _QWEN3_TEMPLATE) -> Any:
    """Like Qwen3's, it appends nothing, and has one token for each mark and role of a chat."""
    from tokenizers import processors

    tokenizer = tiny_tokenizer(chat_template=template)
    tokenizer.backend_tokenizer.post_processor = processors.ByteLevel()
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>", "<think>", "</think>", "system", "user", "assistant"])
    return tokenizer


def qwen3_config(width: int, num_layers: int = 3) -> Any:
    from transformers import Qwen3Config

    sizes = language_model_config(width) | {"num_hidden_layers": num_layers, "head_dim": 8}
    return Qwen3Config(**sizes, tie_word_embeddings=True)


def qwen3_vl(width: int) -> Any:
    from transformers import Qwen3VLConfig, Qwen3VLModel

    sizes = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": width}
    vision = {**sizes, "deepstack_visual_indexes": [0], "num_position_embeddings": 16}
    text = qwen_text_config(width) | {"head_dim": 8}
    return Qwen3VLModel(Qwen3VLConfig(text_config=text, vision_config=vision))


def fit_template(tokenizer: Any, prefix: str, num_tokens: int) -> None:
    """Makes the text before the prompt exactly as many tokens long as the pipeline drops.

    At one token per byte, a template would otherwise crowd out the prompt.
    """
    cuts = range(len(prefix) - num_tokens + 1, 0, -1)
    cut = next(each for each in cuts if len(tokenizer.tokenize(prefix[each:])) >= num_tokens - 1)
    tokenizer.add_tokens([prefix[:cut]])


def image_vae(config: Config) -> Any:
    from diffusers import AutoencoderKL

    levels = len(config["block_out_channels"])
    return AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * levels,
        up_block_types=("UpDecoderBlock2D",) * levels,
        norm_num_groups=2,
        sample_size=1024,
        **config,
    )
