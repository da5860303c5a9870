"""Connectors are frozen blocks that some families run on the text in every step, before the denoiser."""

from __future__ import annotations

from abc import abstractmethod
from typing import TYPE_CHECKING

from reelfeed.families.base import Model

if TYPE_CHECKING:
    import torch
    from torch import Tensor, nn

    from reelfeed.families.runtime.streaming import DenoiserStream


class ModelWithConnectors(Model):
    _placed_connectors: nn.Module | None = None
    _own_connectors: tuple[object, nn.Module] | None = None  # with their device and dtype

    @abstractmethod
    def _open_connectors(self, dtype: torch.dtype, with_weights: bool) -> DenoiserStream: ...

    def _connectors_for(self, like: Tensor) -> nn.Module:
        """Unless a run has placed them, they load here, on the tensor's device and in its dtype."""
        if self._placed_connectors is not None:
            return self._placed_connectors
        if not self._own_connectors or self._own_connectors[0] != (like.device, like.dtype):
            stream = self._open_connectors(like.dtype, with_weights=True)
            list(stream.load(like.device))
            self._own_connectors = (like.device, like.dtype), stream.denoiser
        return self._own_connectors[1]


def open_connectors(model: Model, dtype: torch.dtype, with_weights: bool = True) -> DenoiserStream | None:
    """None in a family that has none."""
    return model._open_connectors(dtype, with_weights) if isinstance(model, ModelWithConnectors) else None


def use_connectors(model: Model, connectors: nn.Module | None) -> None:
    """Has `predict` run these. None lets go of them."""
    if isinstance(model, ModelWithConnectors):
        model._placed_connectors = connectors
