"""Loading a denoiser, and fitting its frozen weights on a small GPU: in fp8, or in CPU memory."""

import functools
import os
from pathlib import Path
from typing import Any

import diffusers
import safetensors
import torch
from torch import Tensor, nn

from reelfeed.errors import ReelfeedError
from reelfeed.families import Model
from reelfeed.training.blocks import first_share
from reelfeed.training.extras import import_extra
from reelfeed.training.settings import DenoiserSettings

_LORA_FILE = "pytorch_lora_weights.safetensors"  # The name that diffusers looks for.


def lora_path(folder: Path, model: Model, expert: str) -> Path:
    """diffusers takes one LoRA from a folder, so a second expert's lies in a subfolder."""
    return (folder if expert == next(iter(model.experts)) else folder / expert) / _LORA_FILE


def trained_weights(folder: Path, model: Model, expert: str) -> Path | None:
    """The LoRA's file or the denoiser's folder that a run left for this expert."""
    if (lora := lora_path(folder, model, expert)).is_file():
        return lora
    return folder / expert if (folder / expert / "config.json").is_file() else None


def load(
    model: Model,
    expert: str,
    settings: DenoiserSettings,
    device: torch.device,
    dtype: torch.dtype,
    folder: Path | None = None,
) -> nn.Module:
    """The model's denoiser or that in `folder`, for `place`. It waits on the CPU if it is to shrink."""
    first_device = "cpu" if settings.fp8_base or settings.offload_blocks else device
    if folder:
        cls = getattr(diffusers, model.denoiser_class)
        try:
            trained: nn.Module = cls.from_pretrained(folder, dtype=dtype, use_safetensors=True)
        except (OSError, ValueError) as error:
            raise ReelfeedError(
                f"Cannot load {folder}: {error} Run the training command again to rewrite it."
            ) from error
        return trained.to(first_device)
    weights_file = _single_file(model, expert, settings)
    return model.load_denoiser(expert, device=first_device, dtype=dtype, weights_file=weights_file).eval()


def lossless_dtype(model: Model, expert: str, settings: DenoiserSettings) -> torch.dtype:
    """bf16 if the weights lose nothing by being loaded in it, and otherwise fp32."""
    if file := _single_file(model, expert, settings):
        files = [Path(file)]
    elif model.name.startswith("random:"):
        files = []
    else:
        files = list((model.checkpoint.folder([expert]) / expert).glob("*.safetensors"))
    try:
        opened: list[Any] = [safetensors.safe_open(path, "pt") for path in files]
    except safetensors.SafetensorError:  # Loading says what is wrong with it.
        return torch.float32
    stored = {each.get_slice(name).get_dtype() for each in opened for name in each.offset_keys()}
    return torch.bfloat16 if stored <= {"BF16"} else torch.float32


def place(model: Model, denoiser: nn.Module, settings: DenoiserSettings, device: torch.device) -> None:
    blocks = model.blocks(denoiser)
    offloaded = first_share(blocks, settings.offload_blocks)
    for block in blocks:
        if settings.fp8_base:
            _store_in_fp8(block.to(device))
        if block in offloaded:
            _offload(block, device)
    denoiser.to(device)


def _single_file(model: Model, expert: str, settings: DenoiserSettings) -> str | None:
    file = settings.denoiser_file if expert == next(iter(model.experts)) else settings.second_denoiser_file
    return os.path.expanduser(file) if file else None


def _store_in_fp8(block: nn.Module) -> None:
    """Scales each row of the frozen matrices into fp8. Products are still computed in the original type."""
    torchao = import_extra("torchao.quantization", "fp8_base")
    config = torchao.Float8WeightOnlyConfig(set_inductor_config=False)
    torchao.quantize_(block, config, filter_fn=lambda module, name: _is_frozen_matrix(module))


def _offload(block: nn.Module, device: torch.device) -> None:
    """Moves the frozen matrices to CPU memory. Each call copies them to `device`, and nothing is copied back.

    diffusers' group offloading is made for inference: it also takes away the LoRA and the norms, before the
    backward pass has used them.
    """
    for layer in block.modules():
        if isinstance(layer, nn.Linear) and _is_frozen_matrix(layer):
            stored = layer.weight.detach().to("cpu")
            del layer.weight  # No longer a parameter, it is passed over by `to` and by DDP.
            vars(layer)["weight"] = stored.pin_memory() if device.type == "cuda" else stored
            vars(layer)["forward"] = functools.partial(_offloaded_linear, layer)


def _offloaded_linear(layer: nn.Linear, inputs: Tensor) -> Tensor:
    return nn.functional.linear(inputs, layer.weight.to(inputs.device, non_blocking=True), layer.bias)


def _is_frozen_matrix(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) and not module.weight.requires_grad
