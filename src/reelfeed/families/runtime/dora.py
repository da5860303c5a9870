"""DoRA: a LoRA that sets the direction of each row of a matrix, and a magnitude that sets its length."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import torch
from peft.tuners.lora.dora import DoraLinearLayer
from torch import Tensor, nn

ADAPTER = "default"


class Magnitude(DoraLinearLayer):  # type: ignore[misc]
    """peft's layer, with the lengths of rows taken in fp32, and from a matrix that may be stored in fp8.

    peft would take fp8's codes for the weights, and round the lengths by more than a step changes them.
    """

    holds: Literal["nothing", "dora_scale", "lengths"] = "lengths"
    """What `weight` holds. `settle` turns the first two into the last."""

    def forward(
        self,
        x: Tensor,
        *,
        lora_A: Any,
        lora_B: Any,
        scaling: float,
        base_layer: Any,
        base_result: Tensor,
        **_: Any,
    ) -> Tensor:
        """What is added to the frozen layer's output."""
        gain = self.weight / _lengths(base_layer, lora_A.weight, lora_B.weight, scaling)  # (outputs,)
        dtype, bias = base_result.dtype, base_layer.bias
        unbiased = base_result if bias is None else base_result - bias.to(dtype)
        added: Tensor = (gain - 1).to(dtype) * unbiased + (scaling * gain).to(dtype) * lora_B(lora_A(x))
        return added


def layers_of(module: nn.Module) -> Iterator[tuple[str, Any, Any]]:
    """Each layer that has a DoRA, between its name and its magnitude."""
    for name, layer in module.named_modules():
        if ADAPTER in (magnitudes := getattr(layer, "lora_magnitude_vector", {})):
            yield name, layer, magnitudes[ADAPTER]


def adopt(denoiser: nn.Module, holds: str) -> None:
    """Takes over the magnitudes that peft has added."""
    for name, layer, magnitude in layers_of(denoiser):
        if not isinstance(layer.base_layer, nn.Linear):
            raise ValueError(f"it has a DoRA for {name}, which is no linear layer")
        magnitude.__class__, magnitude.holds = Magnitude, holds
    settle(denoiser)


@torch.no_grad()
def settle(module: nn.Module) -> None:
    """Works out the magnitudes that depend on frozen weights, once those have been read."""
    for _, layer, magnitude in layers_of(module):
        frozen = layer.base_layer.weight
        if magnitude.holds != "lengths" and not frozen.is_meta and any(frozen.stride()):
            is_new = magnitude.holds == "nothing"
            magnitude.weight.copy_(
                _lengths(layer.base_layer) if is_new else magnitude.weight * _growth(layer)
            )
            magnitude.holds = "lengths"


@torch.no_grad()
def comfyui_scales(
    denoiser: nn.Module, blocks: Sequence[nn.Module] = (), fetch: Callable[[nn.Module], None] = lambda _: None
) -> dict[str, Tensor]:
    """`<layer>.dora_scale` of each layer, on the CPU. `fetch` makes a block's frozen weights readable.

    DoRA divides by the lengths of the adapted rows, and ComfyUI by those of the frozen ones.
    """
    scales, block_of = {}, {layer: block for block in blocks for layer in block.modules()}
    for name, layer, magnitude in layers_of(denoiser):
        if layer in block_of:
            fetch(block_of[layer])
        scales[f"{name}.dora_scale"] = (magnitude.weight / _growth(layer)).cpu()
    return scales


def _growth(layer: Any) -> Tensor:
    lora = (layer.lora_A[ADAPTER].weight, layer.lora_B[ADAPTER].weight, layer.scaling[ADAPTER])
    return _lengths(layer.base_layer, *lora) / _lengths(layer.base_layer)


def _lengths(frozen: Any, down: Tensor | None = None, up: Tensor | None = None, scale: float = 1) -> Tensor:
    """Of the rows, with or without the LoRA. As in the DoRA paper, no gradient passes through them."""
    with torch.no_grad(), torch.autocast(frozen.weight.device.type, enabled=False):
        matrix: Tensor = frozen.weight.to(torch.float32, copy=True)
        if hasattr(frozen, "weight_scale"):
            matrix.mul_(frozen.weight_scale)
        if down is not None and up is not None:
            matrix.addmm_(up, down, alpha=scale)
        lengths: Tensor = torch.linalg.vector_norm(matrix, dim=1)
        return lengths.clamp(min=1e-12)  # A row may be all zeros.
