"""Other trainers' LoRAs name layers as the original model does, so they go through a denoiser's converter."""

import re
from typing import Any

from reelfeed.families.formats.denoisers import formats_by_class
from reelfeed.families.formats.renaming import numbered, origins
from reelfeed.families.spec import LoraLayers

TOOLS_PREFIX = re.compile(r"^(diffusion_model\.|transformer\.|unet\.|lora_unet_|lycoris_)")


def from_original_names(denoiser: Any, layers: LoraLayers) -> LoraLayers | None:
    """Under the denoiser's module names, with fused layers split. None if one is not known."""
    formats = (formats_by_class().get(each.__name__) for each in type(denoiser).__mro__)
    known = next(filter(None, formats), None)
    if not (known and known.convert and known.lora_words):
        return None
    modules = {name.replace(".", "_"): name for name, _ in denoiser.named_modules()}
    words = {word for name in modules.values() for word in name.split(".") if "_" in word}
    # kohya's scripts write the dots as underscores too.
    word = re.compile(rf"({known.lora_words}|{'|'.join(sorted(words, key=len, reverse=True))}|[^_]+)(?=_|$)")

    found: LoraLayers = {}
    for key, (down, up) in layers.items():
        name = TOOLS_PREFIX.sub("", key)
        if own := modules.get(name.replace(".", "_")):
            found[own] = down, up
            continue
        name = name if "." in name else ".".join(match[0] for match in word.finditer(name))
        counts = {f"{name}.weight": len(up)}
        try:
            converted = origins(known.convert(numbered(counts), denoiser.config), counts)
        except KeyError:
            return None
        parts = {new.removesuffix(".weight"): (down, up[rows]) for new, (_, rows) in converted.items()}
        if not parts or not parts.keys() <= set(modules.values()):
            return None
        found |= parts
    return found
