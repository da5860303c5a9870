"""Tables that are slow to work out from a large archive, kept until the archive changes."""

from collections.abc import Callable

import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from reelfeed import storage
from reelfeed.datasets.text import unopened
from reelfeed.tables import parquet_bytes

# Part of the key, so that no release reads what another has stored.
_VERSION = 1


def remembered(
    location: str,
    purpose: str,
    build: Callable[[], pa.Table],
    is_current: Callable[[pa.Table], bool] = lambda table: True,
) -> pa.Table:
    try:
        stamp = storage.file_version(location)
    except OSError as error:
        raise unopened(location, error) from error
    key = xxhash.xxh3_128_hexdigest(ascii((_VERSION, purpose, location, stamp)).encode())
    path = storage.user_cache_dir() / "archives" / f"{key}.parquet"
    if path.exists() and is_current(table := pq.ParquetFile(path).read()):
        return table
    table = build()
    storage.write_bytes(str(path), [parquet_bytes(table)])
    return table
