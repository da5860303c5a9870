"""The trainer: the loader's first customer. docs/training.md is its manual."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from reelfeed.training.launching import train
    from reelfeed.training.loop import TrainResult

__all__ = ["TrainResult", "train"]

_HOMES = {"TrainResult": "loop", "train": "launching"}


def __getattr__(name: str) -> Any:
    # On first use, so that flags and sweeps read the settings without waiting for torch.
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
