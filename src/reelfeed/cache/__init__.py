"""Encoded tensors in append-only shards, and the manifests that turn them into datasets.

docs/cache.md describes the format.
"""

from reelfeed.cache.dataset import Cache
from reelfeed.cache.folder import is_cache
from reelfeed.cache.manifest import Slot
from reelfeed.cache.tensorfile import Field, Stored

__all__ = ["Cache", "Field", "Slot", "Stored", "is_cache"]
