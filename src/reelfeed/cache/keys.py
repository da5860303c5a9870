"""Keys: 16 bytes that cover everything an entry depends on. Changing a recipe here redoes every cache."""

import json
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash
from numpy.typing import NDArray

KEY_BYTES = 16
KEY_TYPE = pa.binary(KEY_BYTES)

Keys = NDArray[np.uint8]  # (N, 16)


def make_keys(shared: dict[str, Any], items: Iterable[bytes | memoryview]) -> Keys:
    """One key for each item, under settings that all of them share."""
    prefix = xxhash.xxh3_128_digest(json.dumps(shared, sort_keys=True).encode())
    keys = bytearray()
    for item in items:
        keys += xxhash.xxh3_128_digest(prefix + item)
    return np.frombuffer(keys, np.uint8).reshape(-1, KEY_BYTES)


def keys_to_arrow(keys: Keys) -> pa.Array:
    return pa.Array.from_buffers(KEY_TYPE, len(keys), [None, pa.py_buffer(np.ascontiguousarray(keys))])


def distinct_keys(keys: Keys) -> tuple[NDArray[np.intp], NDArray[np.int32]]:
    """Where each distinct key first appears, in that order, and each key's place among them."""
    places = keys_to_arrow(keys).dictionary_encode().indices.to_numpy()
    return np.unique(places, return_index=True)[1], places
