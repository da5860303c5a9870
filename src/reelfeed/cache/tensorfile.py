"""The safetensors container, written here so that the tensors of one entry lie side by side."""

import json
import math
import struct
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from reelfeed import storage

if TYPE_CHECKING:
    import torch

# torch's name -> safetensors' name, bytes per item
DTYPES = {
    "bfloat16": ("BF16", 2),
    "float16": ("F16", 2),
    "float32": ("F32", 4),
    "float64": ("F64", 8),
    "int64": ("I64", 8),
    "int32": ("I32", 4),
    "uint32": ("U32", 4),
    "uint8": ("U8", 1),
    "bool": ("BOOL", 1),
}
_TORCH_NAMES = {code: name for name, (code, _) in DTYPES.items()}
_LENGTH = struct.Struct("<Q")
_MOST_AXES = 32
_PIECE_BYTES = 1 << 19  # Smaller ones gain little, and each waits twice for Python's lock.
_LARGEST_HEADER_BYTES = 100_000_000  # The limit of the format.


class Stored(NamedTuple):
    """A tensor as bytes."""

    dtype: str
    shape: tuple[int, ...]
    data: memoryview

    @classmethod
    def of_array(cls, array: NDArray[Any]) -> "Stored":
        return cls(array.dtype.name, array.shape, np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)

    @classmethod
    def of(cls, tensor: "torch.Tensor") -> "Stored":
        import torch

        flat = tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8)
        return cls(str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), flat.numpy().data)


class Field(NamedTuple):
    """Where a tensor lies, from the start of its entry or file."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    offset: int
    num_bytes: int

    @classmethod
    def at(cls, offset: int, name: str, dtype: str, shape: list[int] | tuple[int, ...]) -> "Field":
        return cls(name, dtype, tuple(shape), offset, math.prod(shape) * DTYPES[dtype][1])


def serialize(tensors: Mapping[str, Stored], metadata: Mapping[str, str]) -> list[bytes | memoryview]:
    """The header, then each tensor's bytes in the order given."""
    header: dict[str, Any] = {"__metadata__": dict(metadata)}
    end = 0
    for name, (dtype, shape, data) in tensors.items():
        header[name] = {"dtype": DTYPES[dtype][0], "shape": shape, "data_offsets": [end, end + data.nbytes]}
        end += data.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return [_LENGTH.pack(len(text)) + text, *(tensor.data for tensor in tensors.values())]


def parse_header(header: bytes) -> tuple[list[Field], dict[str, str]]:
    """The tensors, which must follow each other, and the metadata. Raises ValueError if it is damaged."""
    fields, end = [], len(header)
    try:
        table = json.loads(header[_LENGTH.size :])
        metadata = dict(table.pop("__metadata__"))
        for name, item in table.items():
            if len(item["shape"]) > _MOST_AXES or not all(type(n) is int and n >= 0 for n in item["shape"]):
                raise ValueError(f"{name} has no shape")
            fields.append(Field.at(end, name, _TORCH_NAMES[item["dtype"]], item["shape"]))
            if item["data_offsets"] != [end - len(header), (end := end + fields[-1].num_bytes) - len(header)]:
                raise ValueError(f"{name} is out of place")
    except (KeyError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError("its header is damaged") from error
    return fields, metadata


def tensor_checksum(data: bytes | memoryview) -> int:
    """32 bits, and never 0, which stands for a checksum that is not known."""
    return xxhash.xxh3_64_intdigest(data) & 0xFFFFFFFF or 1


def copy_with_checksum(source: NDArray[np.uint8], target: NDArray[np.uint8]) -> int:
    """The copy's `tensor_checksum`. Each piece is hashed while the CPU's cache still has it."""
    digest = xxhash.xxh3_64()
    for start in range(0, len(target), _PIECE_BYTES):
        piece = target[start : start + _PIECE_BYTES]
        piece[:] = source[start : start + _PIECE_BYTES]
        digest.update(piece.data)
    return digest.intdigest() & 0xFFFFFFFF or 1


def read_header(location: str) -> bytes:
    length = int.from_bytes(storage.read_range(location, 0, _LENGTH.size), "little")
    if length > _LARGEST_HEADER_BYTES:
        raise ValueError("its header is damaged")
    return storage.read_range(location, 0, _LENGTH.size + length)


def view_arrays(content: NDArray[np.uint8]) -> tuple[dict[str, NDArray[Any]], dict[str, str]]:
    """The tensors of a whole file, sharing its memory, and the metadata. Raises ValueError if damaged."""
    length = min(int.from_bytes(content[: _LENGTH.size].tobytes(), "little"), _LARGEST_HEADER_BYTES)
    fields, metadata = parse_header(content[: _LENGTH.size + length].tobytes())
    try:
        return {
            each.name: np.ndarray(each.shape, each.dtype, content, each.offset) for each in fields
        }, metadata
    except (TypeError, OverflowError) as error:
        raise ValueError("it is cut short") from error
