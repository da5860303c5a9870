"""Finds the keys under which a cache holds what the same weights encoded in another form."""

import contextlib
import json

from reelfeed.cache.folder import CacheFolder
from reelfeed.cache.manifest import manifest_names, read_manifest
from reelfeed.errors import ReelfeedError
from reelfeed.families import Model
from reelfeed.families.sharing import find_aliases
from reelfeed.workers import Ranks

_NEWEST_MANIFESTS = 8


def take_over_keys(model: Model, folder: CacheFolder, ranks: Ranks) -> None:
    """Only rank 0 looks, so that all ranks agree even while another job writes."""
    aliases = {}
    if ranks.rank == 0:
        origins = []
        for name in manifest_names(folder)[-_NEWEST_MANIFESTS:]:
            with contextlib.suppress(ReelfeedError):  # Encoding may be about to repair it.
                origins.append(read_manifest(folder, name)["provenance"])
        aliases = find_aliases(model, origins)
    model.checkpoint.aliases = json.loads(ranks.from_first(json.dumps(aliases).encode()))
