"""The configs of language models that serve as text encoders, from their files. Nothing here imports torch.

What shapes cannot tell is that of the released model, or of the tiny one if the file is as narrow.
"""

from collections.abc import Mapping
from typing import Any

from reelfeed.errors import ReelfeedError
from reelfeed.families.formats.header import read_config
from reelfeed.families.formats.parts import Part
from reelfeed.families.formats.slots import vocabulary_of

# The epsilon of each kind's norms, and the base of its rotary positions.
_CONSTANTS = {
    "Llama": (1e-5, 5e5),
    "Mistral 3": (1e-5, 1e9),
    "Qwen2.5-VL": (1e-6, 1e6),
    "Qwen3": (1e-6, 1e6),
    "Qwen3-VL": (1e-6, 5e6),
    "Gemma 3": (1e-6, 1e4),
}
_MISTRAL_LAYERS = 30  # FLUX.2 reads no later one, and ComfyUI's file ends there.


def language_model_config(parts: Mapping[str, Part]) -> dict[str, Any]:
    """Of a text model alone, or with its vision tower if that follows it."""
    text, *towers = parts.values()
    config = _stated_config(text) if text.kind == "Gemma 4" else _text_config(text)
    return _with_vision(config, *towers) if towers else config


def _text_config(part: Part) -> dict[str, Any]:
    (size, width), (epsilon, theta) = vocabulary_of(part), _CONSTANTS[part.kind]
    is_released = width % 128 == 0
    (head_width,) = part.shapes.get("layers.0.self_attn.q_norm.weight", (128 if is_released else 8,))
    rope: dict[str, Any] = {"rope_type": "default", "rope_theta": theta}
    config = {
        "vocab_size": size,
        "hidden_size": width,
        "intermediate_size": part.shape("layers.0.mlp.up_proj.weight")[0],
        "num_hidden_layers": part.count("layers"),
        "num_attention_heads": part.shape("layers.0.self_attn.q_proj.weight")[0] // head_width,
        "num_key_value_heads": part.shape("layers.0.self_attn.k_proj.weight")[0] // head_width,
        "rms_norm_eps": epsilon,
        "rope_parameters": rope,
        "bos_token_id": None,
        "eos_token_id": None,
    }
    if part.kind not in ("Llama", "Qwen2.5-VL"):
        config["head_dim"] = head_width
    match part.kind:
        case "Qwen2.5-VL":
            rope["mrope_section"] = [16, 24, 24] if is_released else [1, 1, 2]
        case "Qwen3-VL":
            rope |= {"mrope_section": [24, 20, 20] if is_released else [1, 1, 2], "mrope_interleaved": True}
        case "Mistral 3":
            config |= {"num_hidden_layers": _MISTRAL_LAYERS, "sliding_window": None}
        case "Gemma 3":
            stretched = {"rope_type": "linear", "rope_theta": 1e6, "factor": 8.0}
            config["rope_parameters"] = {"sliding_attention": rope, "full_attention": stretched}
            config |= {"sliding_window": 1024, "query_pre_attn_scalar": head_width}
    return config


def _stated_config(part: Part) -> dict[str, Any]:
    if not (config := read_config(part.path, "gemma_config", "text_config")):
        raise ReelfeedError(
            f"{part.path} holds a Gemma 4 without Lightricks' config in its header. LTX-2.5 needs its own "
            "fine-tune of Gemma 4. Use the file that was released with it, which has with-proj in its name."
        )
    return {name: value for name, value in config.items() if name not in ("dtype", "model_type")}


def _with_vision(text: dict[str, Any], tower: Part) -> dict[str, Any]:
    is_released = text["hidden_size"] % 128 == 0
    vision = {
        "depth": tower.count("blocks"),
        "hidden_size": tower.shape("merger.ln_q.weight")[0],
        "intermediate_size": tower.shape("blocks.0.mlp.up_proj.weight")[0],
        "num_heads": 16 if is_released else 2,
        "out_hidden_size": text["hidden_size"],
        **({"tokens_per_second": 2} if is_released else {}),
    }
    ids = (151655, 151652, 151653) if is_released else (261, 262, 263)
    marks = zip(("image_token_id", "vision_start_token_id", "vision_end_token_id"), ids, strict=True)
    return {"text_config": text, "vision_config": vision, **dict(marks)}
