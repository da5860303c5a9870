"""From a schedule to tensors: reading ahead, collating, the copy to the device, and the saved state."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from reelfeed.loading.loader import Loader
    from reelfeed.loading.mixing import mix

__all__ = ["Loader", "mix"]

_HOMES = {"Loader": "loader", "mix": "mixing"}


def __getattr__(name: str) -> Any:
    # On first use, so that the command line reads `loading.settings` without waiting for torch.
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
