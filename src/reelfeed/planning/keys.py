"""Sample keys. Users keep lists of them, so the recipe can never change.

A key rests only on what `describe` says, since that is all that plans and caches of every release share.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from numpy.typing import NDArray

from reelfeed.scheduling import count_seeds

KEY_COLUMNS = ("path", "start_seconds", "end_seconds", "sources")


def keys_of(described: pa.Table | pa.RecordBatch) -> NDArray[np.int64]:
    """A number from 0 up for each row, from its path, its times in milliseconds and any sources' paths."""
    names, paths = described.schema.names, described["path"].cast(pa.string()).fill_null("")
    if "sources" in names:
        sources = pc.binary_join(described["sources"], "\0")
        paths = pc.if_else(pc.equal(sources, ""), paths, pc.binary_join_element_wise(paths, sources, "\0"))
    texts = paths.cast(pa.binary()).to_numpy(zero_copy_only=False)
    keys = np.fromiter(map(xxhash.xxh3_64_intdigest, texts), np.uint64, len(texts)).view(np.int64)
    for name in ("start_seconds", "end_seconds"):
        seconds = described[name].to_numpy(zero_copy_only=False) if name in names else np.nan
        seconds = np.asarray(seconds, np.float64)
        keys = count_seeds(keys, np.where(np.isnan(seconds), -1, np.rint(seconds * 1000)).astype(np.int64))
    return keys
