"""From a file's tensors to a module's: through diffusers' converters, and by rules where it has none.

Converters rename tensors, and split or reorder their rows. So they are given each tensor's row numbers in
place of its values, and no weight is read before it is needed.
"""

import re
from typing import Any

from torch import Tensor

from reelfeed.families.formats import encoder_names
from reelfeed.families.formats.denoisers import format_of
from reelfeed.families.formats.header import INPUT_SCALES, SCALES
from reelfeed.families.formats.parts import Part
from reelfeed.families.formats.renaming import Rows, by_diffusers, numbered, origins

_WRAPPERS = re.compile(r"^(text_model\.|vision_model\.)")


def plain_name(name: str) -> str:
    """Without what differs between the versions and classes of transformers."""
    return _WRAPPERS.sub("", name).replace("encoder.embed_tokens.", "shared.")


def trace_rows(part: Part, module: Any) -> dict[str, tuple[str, Tensor]]:
    """By `plain_name` in the module: the part's tensor that holds it, and which of that tensor's rows."""
    counts = {name: shape[0] for name, shape in part.shapes.items() if shape and 0 not in shape}
    rows = numbered(counts)
    if not set(map(plain_name, weights_of(module))) <= set(map(plain_name, rows)):
        rows = _convert(part, rows, module)
    return {plain_name(name): origin for name, origin in origins(rows, counts).items()}


def weights_of(module: Any) -> dict[str, Tensor]:
    """Its state dict, without a batch norm's count of steps."""
    return {name: each for name, each in module.state_dict().items() if "num_batches_tracked" not in name}


def is_needed(part: Part, stored_name: str) -> bool:
    """A text encoder's file may have layers for other tasks, but these networks need all of their own."""
    ends = (".weight", ".bias") if part.kind == "LTX-2" else ".weight"  # Its versions differ in their biases.
    known = format_of(part)
    is_weight = stored_name.endswith(ends) and not (known and stored_name in known.idle)
    return is_weight and part.role in ("denoiser", "connector")


def is_transposed(stored_name: str) -> bool:
    """OpenCLIP multiplies by its projection from the other side."""
    return stored_name == "text_projection"


def _convert(part: Part, rows: Rows, module: Any) -> Rows:
    # They hold scales and settings of a weight, and would be split like the weight itself.
    extras = (*SCALES, *INPUT_SCALES, "comfy_quant")
    rows = {name: each for name, each in rows.items() if not name.endswith(extras)}
    config = getattr(module, "config", None)
    known = format_of(part)
    if own := known.convert if known else encoder_names.CONVERTERS.get((part.kind, part.role)):
        return own(rows, config)
    return by_diffusers(type(module).__name__, rows, config)
