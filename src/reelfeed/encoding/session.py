"""What the stages of one run share: the cache, the ranks, and the count of what was done."""

import contextlib
import functools
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from importlib import metadata
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from reelfeed.cache import Cache, Stored, leases
from reelfeed.cache.folder import CacheFolder
from reelfeed.cache.index import Index
from reelfeed.cache.keys import Keys, distinct_keys
from reelfeed.cache.manifest import Contents, write_manifest
from reelfeed.cache.writer import ShardWriter
from reelfeed.devices import choose_device
from reelfeed.encoding.settings import EncodeSettings
from reelfeed.families import Model
from reelfeed.families.registry import is_full_size
from reelfeed.workers import Ranks

if TYPE_CHECKING:
    import torch

_LIBRARIES = ("reelfeed", "torch", "diffusers", "transformers", "av", "pillow")


@dataclass
class EncodeReport:
    """Latents are counted by sample and texts by distinct caption, over all ranks."""

    latents_encoded: int = 0
    latents_reused: int = 0
    texts_encoded: int = 0
    texts_reused: int = 0
    failed: list[dict[str, str]] = field(default_factory=list)
    clips_per_second: float | None = None
    stage_seconds: dict[str, float] = field(default_factory=dict)
    """How this rank spent the latent stage: waiting for `decode`, in the `vae`, and waiting to `write`."""

    @property
    def limit(self) -> str | None:
        """The stage that took the most time."""
        return max(self.stage_seconds, key=self.stage_seconds.__getitem__, default=None)


class Session:
    def __init__(self, folder: CacheFolder, model: Model, settings: EncodeSettings, ranks: Ranks) -> None:
        self.folder, self.model, self.settings, self.ranks = folder, model, settings, ranks
        self.report = EncodeReport()
        # Only rank 0 looks, so that all ranks agree on what is missing even while another job writes.
        self._index = None if ranks.rank else Index(folder)
        if self._index:
            self._index.save()

    @classmethod
    @contextlib.contextmanager
    def open(cls, location: str, model: Model, settings: EncodeSettings, ranks: Ranks) -> Iterator["Session"]:
        folder = CacheFolder.create(location)
        with leases.writing(folder):
            yield cls(folder, model, settings, ranks)

    @functools.cached_property
    def device(self) -> "torch.device":
        return choose_device(self.settings.device, needs_gpu=is_full_size(self.model))

    def missing(self, keys: Keys) -> NDArray[np.intp]:
        """The first place of each distinct key that the cache lacks."""
        absent = np.empty(0, np.intp)
        if self._index:
            firsts, _ = distinct_keys(keys)
            absent = firsts[self._index.find(keys[firsts])["offset"].is_null().to_numpy()]
        return np.frombuffer(self.ranks.from_first(absent.tobytes()), np.intp)

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, which must suit JSON."""
        return [json.loads(text) for text in self.ranks.gather(json.dumps(value).encode())]

    def writer(self, encoder_dtype: object) -> ShardWriter:
        versions = {library: metadata.version(library) for library in _LIBRARIES}
        precision = str(encoder_dtype).removeprefix("torch.")
        return ShardWriter(self.folder, {"model": self.model.name, "precision": precision, **versions})

    def to_stored(self, fields: Mapping[str, "torch.Tensor"]) -> dict[str, Stored] | None:
        """An entry in the cache's dtype, or None if it is not finite in that type."""
        import torch

        dtype = getattr(torch, self.settings.cache_dtype)
        cast = {
            name: value.to(dtype) if value.is_floating_point() else value for name, value in fields.items()
        }
        if not all(value.isfinite().all() for value in cast.values()):
            return None
        return {name: Stored.of(value) for name, value in cast.items()}

    def publish(self, contents: Contents) -> Cache:
        """Writes the manifest, once every rank's shards are in."""
        self.ranks.wait()
        name = "" if self.ranks.rank else write_manifest(Index(self.folder), contents)
        return Cache(self.folder.root, self.ranks.from_first(name.encode()).decode())
