"""Tensors that may be sharded by rows, stored as one safetensors file for each rank that owns some.

torch.distributed.checkpoint would do this too, but it keeps its index in a pickle.
"""

import collections
import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.distributed.tensor import DTensor


class _Piece(NamedTuple):
    file: Any
    first_row: int
    num_rows: int


class Shard:
    """A copy, on the CPU, of the rows that this rank is the first to hold."""

    def __init__(self, tensors: Mapping[str, Tensor], rank: int) -> None:
        self._rank = rank
        self._pieces: dict[str, Tensor] = {}
        self._places: dict[str, dict[str, Any]] = {}
        for name, tensor in tensors.items():
            rows, first_row = _own_rows(tensor)
            if len(rows) and _is_first_copy(tensor, rank):
                self._pieces[name] = rows.to("cpu", copy=True, memory_format=torch.contiguous_format)
                self._places[name] = {"first_row": first_row, "shape": list(tensor.shape)}

    def write(self, folder: Path) -> Path | None:
        """Writes the copy, and lets go of it. A rank that holds no rows writes no file."""
        if not self._pieces:
            return None
        folder.mkdir(parents=True, exist_ok=True)
        path = folder / f"rank-{self._rank:05}.safetensors"
        save_file(self._pieces, path, {"places": json.dumps(self._places)})
        self._pieces.clear()
        with path.open("rb+") as file:
            os.fsync(file.fileno())
        return path


class ShardReader:
    """Reads what any number of ranks wrote. Raises ValueError where something is missing."""

    def __init__(self, folder: Path) -> None:
        self.shapes: dict[str, list[int]] = {}
        self._pieces: dict[str, list[_Piece]] = collections.defaultdict(list)
        for path in sorted(folder.glob("rank-*.safetensors")):
            file: Any = safetensors.safe_open(path, "pt")
            for name, place in json.loads(file.metadata()["places"]).items():
                self.shapes[name] = place["shape"]
                self._pieces[name].append(
                    _Piece(file, place["first_row"], file.get_slice(name).get_shape()[0])
                )

    def read_into(self, name: str, tensor: Tensor) -> None:
        """Fills this rank's rows of `tensor`."""
        pieces = self._pieces[name]
        if self.shapes.get(name) != list(tensor.shape):
            raise ValueError(f"it holds no {name} of shape {tuple(tensor.shape)}")
        if sum(piece.num_rows for piece in pieces) != math.prod(tensor.shape[:1]):
            raise ValueError(f"part of {name} is missing")
        rows, first_row = _own_rows(tensor)
        for piece in pieces:
            start = max(first_row, piece.first_row)
            end = min(first_row + len(rows), piece.first_row + piece.num_rows)
            if start < end:
                stored = piece.file.get_slice(name)[start - piece.first_row : end - piece.first_row]
                rows[start - first_row : end - first_row] = stored


def _own_rows(tensor: Tensor) -> tuple[Tensor, int]:
    """This rank's rows, sharing the tensor's memory, and the number of the first."""
    if not isinstance(tensor, DTensor):
        return torch.atleast_1d(tensor), 0
    mesh = tensor.device_mesh  # FSDP cuts rows along the last axis of its mesh, as torch.chunk does.
    return tensor.to_local(), mesh.get_local_rank(mesh.ndim - 1) * math.ceil(len(tensor) / mesh.shape[-1])


def _is_first_copy(tensor: Tensor, rank: int) -> bool:
    return rank < (tensor.device_mesh.shape[-1] if isinstance(tensor, DTensor) else 1)
