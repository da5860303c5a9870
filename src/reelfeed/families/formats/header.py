"""The header of a weights file, and what a file is if it has none. Nothing here imports torch."""

import json
import math
import re
from pathlib import Path
from typing import Any, NamedTuple

import safetensors

from reelfeed.errors import ReelfeedError

# The older form of ComfyUI's scaled fp8, and the newer.
SCALES = ("scale_weight", "weight_scale")
INPUT_SCALES = ("scale_input", "input_scale")  # They matter only where the inputs are in fp8 too.
_FLOATS = ("F64", "F32", "F16", "BF16", "F8_E4M3", "F8_E5M2")
_READABLE = "Use its fp16, bf16, fp8 or scaled fp8 file, in safetensors."
_AGAIN = "Download it again."
_OTHER_FILES = (
    (rb"GGUF", f"is a GGUF file, which reelfeed cannot train on. {_READABLE}"),
    (
        rb"PK\x03\x04|\x80[\x02-\x05][\x8a\x95}c]",
        "is a pickled checkpoint (.ckpt, .pt, .pth or .bin). Those can run code, so they are never read. "
        "Use its safetensors file.",
    ),
    (rb"version https://git-lfs", "is a Git LFS pointer, and not the weights. Run `git lfs pull`."),
    (rb"(?i)\s*<(!doctype|html)", "is a web page, and not the weights. Sign in, and download it again."),
)
_PACKED = {
    r"\.quant_state\.|\.absmax$": "bitsandbytes' NF4",
    r"\.qweight$": "4-bit integer",
    r"\.weight_scale_2$": "NVFP4",
}


class Entry(NamedTuple):
    dtype: str
    shape: tuple[int, ...]


def read_header(path: Path, what: str) -> dict[str, Entry]:
    """Each tensor of a safetensors file, in the order of their bytes. `what` names the file in errors."""
    if not path.is_file():
        raise ReelfeedError(f"The {what} {path} is not a file. Check the path.")
    try:
        header: Any = safetensors.safe_open(path, "np")
    except (safetensors.SafetensorError, OSError) as error:
        raise ReelfeedError(f"The {what} {path} {_diagnose(path, error)}") from None
    stored = {name: header.get_slice(name) for name in header.offset_keys()}
    return {name: Entry(each.get_dtype(), tuple(each.get_shape())) for name, each in stored.items()}


def read_config(path: Path, key: str, section: str) -> dict[str, Any]:
    """A section of the JSON that a readable file has under this key of its metadata. Empty without it."""
    header: Any = safetensors.safe_open(path, "np")
    try:
        return {**json.loads((header.metadata() or {}).get(key, "{}")).get(section, {})}
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise ReelfeedError(f"The {key} in the header of {path} cannot be read ({error}). {_AGAIN}") from None


def find_scales(header: dict[str, Entry], path: Path) -> dict[str, str]:
    """For each weight that is stored divided by a scale, the scale's name. Refuses other quantisations."""
    for pattern, form in _PACKED.items():
        if any(re.search(pattern, name) for name in header):
            raise ReelfeedError(f"{path} holds {form} weights, which cannot be read. {_READABLE}")
    scales = {}
    for name, scale in header.items():
        layer, _, last = name.rpartition(".")
        if last == "weight" and scale.dtype not in _FLOATS:
            raise ReelfeedError(
                f"{path} holds weights that are quantised to integers, such as {name}. {_READABLE}"
            )
        weight = header.get(f"{layer}.weight")
        if weight and "F8" in weight.dtype and "scale" in last and last not in (*SCALES, *INPUT_SCALES):
            raise ReelfeedError(f"{path} holds fp8 with a scale that cannot be applied, {name}. {_READABLE}")
        if last in SCALES and weight and weight.dtype in _FLOATS:
            rows = weight.shape[:1]
            if scale.dtype not in _FLOATS or (
                math.prod(scale.shape) != 1 and scale.shape not in (rows, (*rows, 1))
            ):
                raise ReelfeedError(
                    f"{path} holds fp8 with a scale for each block, as MXFP8 has. {_READABLE}"
                )
            scales[f"{layer}.weight"] = name
    return scales


def _diagnose(path: Path, error: Exception) -> str:
    try:
        with path.open("rb") as file:
            start = file.read(64)
    except OSError as cause:
        return f"cannot be read: {cause.strerror}. Check its permissions."
    if start[8:10] == b'{"' or len(start) < 10:
        size_mb = path.stat().st_size / 1e6
        return (
            f"is not a whole safetensors file ({error}). It has {size_mb:,.1f} MB, so its download may have "
            f"been cut short. {_AGAIN}"
        )
    found = (words for pattern, words in _OTHER_FILES if re.match(pattern, start))
    return next(found, f"is a file of another kind, and not a whole safetensors file. {_READABLE}")
