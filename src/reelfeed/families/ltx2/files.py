"""The single files of LTX-2, 2.3 and 2.5."""

from typing import Any

from reelfeed.families.formats.denoisers import DenoiserFormat, Fit
from reelfeed.families.formats.header import read_config
from reelfeed.families.formats.parts import Part
from reelfeed.families.formats.renaming import Rows, by_diffusers, renamed
from reelfeed.families.formats.slots import HasSlots, Network, Slot, text_slot, vae_slot

# Settings in the header of an LTX-2 file that no shape tells, with diffusers' names for them.
_SETTINGS = {
    "norm_eps": "norm_eps",
    "rope_type": "rope_type",
    "positional_embedding_theta": "rope_theta",
    "timestep_scale_multiplier": "timestep_scale_multiplier",
    "av_ca_timestep_scale_multiplier": "cross_attn_timestep_scale_multiplier",
}


def _read_sizes(part: Part) -> Fit:
    """It has one width. Version 2.3 took the captions' projection out, and 2.5 a bias."""
    has_bias = "transformer_blocks.0.ff.net.2.bias" in part.shapes
    version = "2.0" if part.has(r"caption_projection\.") else "2.3" if has_bias else "2.5"
    stated = read_config(part.path, "config", "transformer")
    sizes = {ours: stated[theirs] for theirs, ours in _SETTINGS.items() if theirs in stated}
    if "positional_embedding_max_pos" in stated:
        names = ("pos_embed_max_pos", "base_height", "base_width")
        sizes |= zip(names, stated["positional_embedding_max_pos"], strict=True)
    if "frequencies_precision" in stated:
        sizes["rope_double_precision"] = stated["frequencies_precision"] == "float64"
    if version != "2.0":
        sizes["use_prompt_adaln_single"] = part.has("prompt_adaln")
        sizes["use_keyframes_abs_pos_embedding"] = part.has("keyframes_abs_pos_embedding")
    return (f"ltx-{version}",), sizes | {"num_layers": part.count("transformer_blocks"), "ff_bias": has_bias}


def _slots(model: HasSlots) -> dict[str, Slot]:
    """Version 2.5 has the shapes of 2.3 in all but its denoiser and its text encoder."""
    configs = {**model.real_configs, **model.checkpoint.known_configs}
    connectors = configs["connectors"]
    version = "LTX-2.3" if connectors.get("per_modality_projections") else "LTX-2.0"
    has_gemma3 = configs["transformer"].get("ff_bias", True)
    gemma = ("Gemma 3", "Gemma3TextModel") if has_gemma3 else ("Gemma 4", "Gemma4UnifiedTextModel")
    blocks, vocoder = Network("connector", "LTX-2"), configs["vocoder"]["_class_name"]
    return {
        "vae": vae_slot(version, "AutoencoderKLLTX2Video", configs["vae"]["latent_channels"]),
        "audio_vae": vae_slot(
            "LTX-2 audio", "AutoencoderKLLTX2Audio", configs["audio_vae"]["latent_channels"]
        ),
        "vocoder": Slot(vocoder, {"": Network("vocoder", "LTX-2.3" if "BWE" in vocoder else "LTX-2.0")}),
        "text_encoder": text_slot(*gemma, connectors["caption_channels"]),
        "connectors": Slot(
            "LTX2TextConnectors",
            {"video_connector": blocks, "audio_connector": blocks, "": Network("projection", version)},
        ),
    }


def _convert(rows: Rows, config: Any) -> Rows:
    """diffusers' converter lacks what version 2.3 added."""
    rows = renamed(rows, {"prompt_adaln_single": "prompt_adaln"})
    return by_diffusers("LTX2VideoTransformer3DModel", rows, config)


FILE_FORMAT = DenoiserFormat(
    kind="LTX-2",
    marks=("audio_adaln_single.linear.weight", "audio_time_embed.linear.weight"),
    read_sizes=_read_sizes,
    slots=_slots,
    convert=_convert,
    lora_words=r"(audio_)?patchify_proj|\w*adaln_single",
)
