"""The trainer: the loader's first customer. docs/training.md is its manual."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from reelfeed.training.launching import train

__all__ = ["train"]


def __getattr__(name: str) -> Any:
    if name != "train":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    # On first use, so that flags and sweeps read the settings without waiting for torch.
    from reelfeed.training import launching

    return launching.train
