"""Generated data and models, for tests and benchmarks that need no download.

Each name is imported on first use, so that generating footage does not wait for torch.
"""

import pkgutil
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from reelfeed.families.tiny import save_tiny_model
    from reelfeed.synthetic.datasets import dataset
    from reelfeed.synthetic.latent_samples import latents

__all__ = ["dataset", "latents", "save_tiny_model"]

_HOMES = {
    "dataset": "reelfeed.synthetic.datasets",
    "latents": "reelfeed.synthetic.latent_samples",
    "save_tiny_model": "reelfeed.families.tiny",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return pkgutil.resolve_name(f"{_HOMES[name]}:{name}")
    raise AttributeError(f"module 'reelfeed.synthetic' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
