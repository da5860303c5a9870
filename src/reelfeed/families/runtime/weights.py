"""A denoiser's weights as files hold them: mapped into memory, and checked against its shapes."""

import math
import mmap
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from reelfeed.errors import ReelfeedError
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


def is_kept_in_fp32(denoiser: nn.Module, name: str) -> bool:
    """Whether diffusers leaves this parameter or module in float32 when the rest is narrower."""
    return not set(getattr(denoiser, "_keep_in_fp32_modules", None) or ()).isdisjoint(name.split("."))


def map_safetensors(path: Path, what: str) -> dict[str, Tensor]:
    """Tensors that are read from the disk as they are used. They must never be written to.

    The library's own mapping can be written to, so the system refuses it for a file larger than its memory.
    """
    if not path.is_file():
        raise ReelfeedError(f"The {what} {path} is not a file. Check the path.")
    try:
        header: Any = safetensors.safe_open(path, "np")
        with path.open("rb") as file:
            memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except (safetensors.SafetensorError, OSError) as error:
        raise ReelfeedError(
            f"The {what} {path} is not a whole safetensors file ({error}). Download it again; "
            "pickled checkpoints (.ckpt, .pt, .bin) are never read, so convert those first."
        ) from None

    tensors, end = {}, len(memory)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given buffer is not writable")
        for name in reversed(header.offset_keys()):  # The format allows no gaps, and nothing after the last.
            stored = header.get_slice(name)
            if (dtype := _DTYPES.get(stored.get_dtype())) is None:
                raise ReelfeedError(
                    f"The {what} {path} holds {name} as {stored.get_dtype()}, which cannot be read. "
                    "Use its bf16 or fp16 file."
                )
            count = math.prod(shape := stored.get_shape())
            if math.prod(filter(None, shape)) >= 2**63:  # The size of an empty tensor does not bound these.
                raise ReelfeedError(f"The {what} {path} gives {name} the shape {shape}. Download it again.")
            end -= count * dtype.itemsize
            flat = torch.frombuffer(memory, dtype=dtype, count=count, offset=end) if count else torch.empty(0)
            tensors[name] = flat.view(shape)
    return dict(reversed(tensors.items()))


def find_weights(denoiser: Any, source: Path, model_name: str, *, on_meta: bool = False) -> dict[str, Tensor]:
    """The denoiser's state dict, from a diffusers component's folder or a single file.

    With `on_meta`, only headers are read.
    """
    shapes = {name: tensor.shape for name, tensor in denoiser.state_dict().items()}
    is_folder = source.is_dir()
    weights = _map_folder(source) if is_folder else map_safetensors(source, "weights file")
    if any(name.endswith(("scale_weight", "weight_scale", "scaled_fp8")) for name in weights):
        raise ReelfeedError(
            f"{source} holds scaled fp8 weights, which cannot be read. Use its bf16 or fp16 file."
        )
    if on_meta:
        weights = {name: tensor.to("meta") for name, tensor in weights.items()}

    mismatch = f"{source} does not fit the denoiser of {model_name}"
    remedy = "Name as the model a checkpoint of the same family and size."
    if is_folder:
        mismatch = f"The weights in {source} do not match the config beside them"
        remedy = "Copy or download both again."
    elif not shapes.keys() <= weights.keys():
        try:
            weights = _with_diffusers_names(denoiser, weights)
        except (KeyError, IndexError, RuntimeError) as error:
            raise ReelfeedError(f"{mismatch}: its keys cannot be converted ({error}). {remedy}") from error
    for name, shape in shapes.items():
        if name not in weights:
            raise ReelfeedError(f"{mismatch}: it lacks {name}. {remedy}")
        if weights[name].shape != shape:
            raise ReelfeedError(
                f"{mismatch}: {name} is {tuple(weights[name].shape)}, not {tuple(shape)}. {remedy}"
            )
    return {name: weights[name] for name in shapes}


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
    return weights


def _with_diffusers_names(denoiser: Any, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES

    if loadable := SINGLE_FILE_LOADABLE_CLASSES.get(type(denoiser).__name__):
        with _NoNeedlessCopies():
            weights = loadable["checkpoint_mapping_fn"](checkpoint=weights, config=denoiser.config)
    return weights


class _NoNeedlessCopies(TorchFunctionMode):
    """FLUX's converter passes most of its weights through `torch.cat([weight])`, which would load them."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0][0] if function is torch.cat and len(args[0]) == 1 else function(*args, **kwargs or {})
