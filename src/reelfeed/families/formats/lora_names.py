"""Other trainers' LoRAs name layers as the original model does, so they go through a denoiser's converter."""

import re
from typing import Any

from reelfeed.families.formats.denoiser_names import CONVERTERS
from reelfeed.families.formats.renaming import numbered, origins
from reelfeed.families.spec import LoraLayers

TOOLS_PREFIX = re.compile(r"^(diffusion_model\.|transformer\.|unet\.|lora_unet_|lycoris_)")

# By class: its converter, and the original names of modules that have underscores in them. The converters
# of other classes need a whole model.
_ARCHITECTURES = {
    "Flux2Transformer2DModel": (
        "FLUX.2",
        r"(double|single)_blocks|(img|txt)_(attn|mlp|in)|(time|guidance)_in|(in|out|final)_layer|adaLN_modulation",
    ),
    "ZImageTransformer2DModel": ("Z-Image", "x_embedder|final_layer"),
    "Krea2Transformer2DModel": ("Krea 2", "(layerwise|refiner)_blocks"),
    "LTX2VideoTransformer3DModel": ("LTX-2", r"(audio_)?patchify_proj|\w*adaln_single"),
}


def from_original_names(denoiser: Any, layers: LoraLayers) -> LoraLayers | None:
    """Under the denoiser's module names, with fused layers split. None if one is not known."""
    classes = [each.__name__ for each in type(denoiser).__mro__ if each.__name__ in _ARCHITECTURES]
    if not classes:
        return None
    kind, original_words = _ARCHITECTURES[classes[0]]
    modules = {name.replace(".", "_"): name for name, _ in denoiser.named_modules()}
    words = {word for name in modules.values() for word in name.split(".") if "_" in word}
    # kohya's scripts write the dots as underscores too.
    word = re.compile(rf"({original_words}|{'|'.join(sorted(words, key=len, reverse=True))}|[^_]+)(?=_|$)")

    found: LoraLayers = {}
    for key, (down, up) in layers.items():
        name = TOOLS_PREFIX.sub("", key)
        if own := modules.get(name.replace(".", "_")):
            found[own] = down, up
            continue
        name = name if "." in name else ".".join(match[0] for match in word.finditer(name))
        counts = {f"{name}.weight": len(up)}
        try:
            converted = origins(CONVERTERS[kind](numbered(counts), denoiser.config), counts)
        except KeyError:
            return None
        parts = {new.removesuffix(".weight"): (down, up[rows]) for new, (_, rows) in converted.items()}
        if not parts or not parts.keys() <= set(modules.values()):
            return None
        found |= parts
    return found
