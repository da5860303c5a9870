"""reelfeed turns a folder of footage into balanced, resumable training batches.

The names in `__all__` are the public interface. Each is imported on first use, so that scanning and
planning never wait for torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from reelfeed.errors import MediaError, ReelfeedError

if TYPE_CHECKING:
    from reelfeed import context, families, synthetic
    from reelfeed.cache import Cache
    from reelfeed.catalog import Catalog, scan
    from reelfeed.encoding import encode
    from reelfeed.loading import Loader, mix
    from reelfeed.media import probe, read_clip, read_frames, read_image
    from reelfeed.planning import Plan, plan

__version__ = "0.1.0"

__all__ = [
    "Cache",
    "Catalog",
    "Loader",
    "MediaError",
    "Plan",
    "ReelfeedError",
    "context",
    "encode",
    "families",
    "mix",
    "plan",
    "probe",
    "read_clip",
    "read_frames",
    "read_image",
    "scan",
    "synthetic",
]

_PACKAGES = ("context", "families", "synthetic")
_HOMES = {
    "Cache": "cache",
    "Catalog": "catalog",
    "Loader": "loading",
    "Plan": "planning",
    "encode": "encoding",
    "mix": "loading",
    "plan": "planning",
    "probe": "media",
    "read_clip": "media",
    "read_frames": "media",
    "read_image": "media",
    "scan": "catalog",
}


def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return importlib.import_module(f"reelfeed.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"reelfeed.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'reelfeed' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
