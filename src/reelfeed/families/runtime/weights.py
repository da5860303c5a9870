"""Weights as files hold them: mapped into memory, and checked against a module's shapes."""

import dataclasses
import math
import mmap
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from reelfeed.errors import ReelfeedError
from reelfeed.families.formats.header import SCALES, find_scales, read_header
from reelfeed.families.formats.kinds import read_parts
from reelfeed.families.formats.parts import Part
from reelfeed.families.runtime.checkpoints import weight_files

_FOLDER_STEM = "diffusion_pytorch_model"
_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
}


@dataclasses.dataclass(frozen=True)
class Stored:
    """A weight that is still on the disk: these `rows` of a mapped tensor, times its `scale`."""

    tensor: Tensor
    rows: slice | Tensor | None = None
    scale: Tensor | None = None
    shape: torch.Size | None = None

    def read(self) -> Tensor:
        """Without a scale or reordered rows, it is still a view of the file."""
        values, scale = self.tensor, self.scale
        if self.rows is not None:
            values = values[self.rows]
        if scale is not None:
            scale = scale.float().reshape(-1, *[1] * (values.ndim - 1))
            values = values.to(torch.float32, copy=True).mul_(scale if len(scale) == 1 else scale[self.rows])
        return values if self.shape is None else values.reshape(self.shape)


def is_kept_in_fp32(denoiser: nn.Module, name: str) -> bool:
    """Whether diffusers leaves this parameter or module in float32 when the rest is narrower."""
    return not set(getattr(denoiser, "_keep_in_fp32_modules", None) or ()).isdisjoint(name.split("."))


def map_safetensors(path: Path, what: str) -> dict[str, Tensor]:
    """Tensors that are read from the disk as they are used. They must never be written to.

    The library's own mapping can be written to, so the system refuses it for a file larger than its memory.
    """
    header = read_header(path, what)
    try:
        with path.open("rb") as file:
            memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        raise ReelfeedError(
            f"The {what} {path} cannot be mapped: {error}. Copy it to a local disk."
        ) from None

    tensors, end = {}, len(memory)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given buffer is not writable")
        # The format allows no gaps, and nothing after the last.
        for name, (stored, shape) in reversed(header.items()):
            if (dtype := _DTYPES.get(stored)) is None:
                raise ReelfeedError(
                    f"The {what} {path} holds {name} as {stored}, which cannot be read. "
                    "Use its bf16 or fp16 file."
                )
            count = math.prod(shape)
            if math.prod(filter(None, shape)) >= 2**63:  # The size of an empty tensor does not bound these.
                raise ReelfeedError(
                    f"The {what} {path} gives {name} the shape {list(shape)}. Download it again."
                )
            end -= count * dtype.itemsize
            flat = torch.frombuffer(memory, dtype=dtype, count=count, offset=end) if count else torch.empty(0)
            tensors[name] = flat.view(shape)
    return dict(reversed(tensors.items()))


def find_weights(denoiser: Any, source: Path, model_name: str) -> dict[str, Stored]:
    """The denoiser's state dict, from a diffusers component's folder or a single file. It reads headers."""
    shapes = {name: tensor.shape for name, tensor in denoiser.state_dict().items()}
    mismatch = f"{source} does not fit the denoiser of {model_name}"
    remedy = "Name the file itself as `model`, or else a checkpoint of the same family and size."
    if source.is_dir():
        weights = _map_folder(source)
        mismatch = f"The weights in {source} do not match the config beside them"
        remedy = "Copy or download both again."
    else:
        header = read_header(source, "weights file")
        if not shapes.keys() <= header.keys() or find_scales(header, source):
            parts = read_parts(source, "denoiser_file", "denoiser")
            return match_part(
                next(each for each in parts if each.role == "denoiser"), denoiser, mismatch, remedy
            )
        weights = map_safetensors(source, "weights file")  # A user's family may have any architecture.
    for name, shape in shapes.items():
        _require_shape(name, weights[name].shape if name in weights else None, shape, mismatch, remedy)
    return {name: Stored(weights[name]) for name in shapes}


def match_part(part: Part, module: Any, mismatch: str, remedy: str) -> dict[str, Stored]:
    """A module's state dict, from one of a file's networks. It reads the header."""
    from reelfeed.families.formats.names import is_needed, is_transposed, plain_name, trace_rows, weights_of

    try:
        traced = trace_rows(part, module)
    except (KeyError, IndexError, RuntimeError, AttributeError, TypeError) as error:
        raise ReelfeedError(
            f"{mismatch}: it holds {part}, and {error} cannot be converted. {remedy}"
        ) from error
    mapped, weights, unused = map_safetensors(part.path, "weights file"), {}, set(part.shapes)
    for name, wanted in weights_of(module).items():
        if plain_name(name) not in traced:
            _require_shape(name, None, wanted.shape, f"{mismatch}, as it holds {part}", remedy)
        stored_name, rows = traced[plain_name(name)]
        tensor = mapped[part.prefix + stored_name]
        tensor = tensor.T if is_transposed(stored_name) else tensor
        shape = (len(rows), *tensor.shape[1:])
        # One library's linear layer is another's convolution of one cell.
        is_alike = [size for size in shape if size != 1] == [size for size in wanted.shape if size != 1]
        is_alike |= shape == (wanted.numel(),) and name.endswith("_table")  # Krea 2 stores those flat.
        _require_shape(name, wanted.shape if is_alike else shape, wanted.shape, mismatch, remedy)
        first, is_in_order = int(rows[0]), bool((rows.diff() == 1).all())
        scale = mapped[part.scales[stored_name]] if stored_name in part.scales else None
        weights[name] = Stored(
            tensor, slice(first, first + len(rows)) if is_in_order else rows, scale, wanted.shape
        )
        unused.discard(stored_name)
    if extra := sorted(name for name in unused if is_needed(part, name)):
        raise ReelfeedError(f"{mismatch}: it also has {extra[0]}, which would be left out. {remedy}")
    return weights


def _require_shape(
    name: str, found: Sequence[int] | None, wanted: Sequence[int], mismatch: str, remedy: str
) -> None:
    if found is None:
        raise ReelfeedError(f"{mismatch}: it lacks {name}. {remedy}")
    if tuple(found) != tuple(wanted):
        raise ReelfeedError(f"{mismatch}: {name} is {tuple(found)}, not {tuple(wanted)}. {remedy}")


def draw_weights(shapes: Mapping[str, Tensor], device: torch.device) -> Callable[[str], Tensor]:
    """A function that gives seeded random weights, when it is asked for them in the order of `shapes`."""
    generator = torch.Generator(device).manual_seed(0)

    def draw(name: str) -> Tensor:
        like = shapes[name]
        if not isinstance(like, nn.Parameter):  # Buffers come with their values.
            return like
        weight = torch.empty(like.shape, device=device, dtype=like.dtype)
        if weight.ndim < 2:
            return weight.fill_(0 if name.endswith("bias") else 1)
        bound = 1 / math.sqrt(weight[0].numel())
        return weight.uniform_(-bound, bound, generator=generator)

    return draw


def _map_folder(folder: Path) -> dict[str, Tensor]:
    weights: dict[str, Tensor] = {}
    for path in weight_files(folder, _FOLDER_STEM) or [folder / f"{_FOLDER_STEM}.safetensors"]:
        if not path.is_file():
            raise ReelfeedError(
                f"Cannot load {folder}: it lacks {path.name}. Copy or download it again, with safetensors "
                "weights."
            )
        weights |= map_safetensors(path, "weights file")
    if any(name.endswith(SCALES) for name in weights):
        raise ReelfeedError(
            f"{folder} holds scaled fp8 weights, which are read only from a single file. Name such a file "
            "as `denoiser_file`, or use a folder in bf16 or fp16."
        )
    return weights
