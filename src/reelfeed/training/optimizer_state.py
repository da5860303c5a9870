"""An optimizer's state as named tensors and an outline in JSON. torch.save would make a pickle of it."""

import json
from collections.abc import Mapping
from typing import Any, Protocol

import torch
from torch import Tensor

_DTYPES = {str(each): each for each in vars(torch).values() if isinstance(each, torch.dtype)}


class Stored(Protocol):
    """Named tensors, as a checkpoint holds them."""

    shapes: dict[str, list[int]]

    def read_into(self, name: str, tensor: Tensor) -> None: ...


def outline_of(value: Any, name: str, tensors: dict[str, Tensor]) -> Any:
    """`value` as JSON can hold it. Its tensors go into `tensors`, under names that begin with `name`."""
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if hasattr(value, "codes"):  # torchao's 8 bits for each value, and a scale for each run of them
        tensors |= {f"{name}.codes": value.codes, f"{name}.scale": value.scale}
        return {"codes": None}
    if isinstance(value, Tensor):
        if value.numel():
            tensors[name] = value.detach()
        return {"tensor": [str(value.dtype), list(value.shape)]}
    if type(value) in (list, tuple):
        items = [outline_of(item, f"{name}/{index}", tensors) for index, item in enumerate(value)]
        return {type(value).__name__: items}
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {"dict": {key: outline_of(item, f"{name}/{key}", tensors) for key, item in value.items()}}
    raise TypeError(f"its state holds a {type(value).__name__}, which a checkpoint cannot store")


def from_outline(outline: Any, like: Any, device: torch.device) -> Any:
    """The value, with tensors that are yet to be filled.

    Those of `like` are used again where they fit, since only the optimizer knows how to shard, quantize and
    place them.
    """
    if not isinstance(outline, dict):
        return outline
    ((kind, content),) = outline.items()
    if kind == "codes":
        return like
    if kind == "tensor":
        dtype, shape = content
        if isinstance(like, Tensor) and list(like.shape) == shape:
            return like
        return torch.empty(shape, dtype=_DTYPES[dtype], device=device)
    parts = (
        dict(enumerate(like)) if isinstance(like, list | tuple) else like if isinstance(like, dict) else {}
    )
    if kind == "dict":
        return {key: from_outline(item, parts.get(key), device) for key, item in content.items()}
    items = (from_outline(item, parts.get(index), device) for index, item in enumerate(content))
    return {"list": list, "tuple": tuple}[kind](items)


def as_tensor(outline: Any) -> Tensor:
    return torch.frombuffer(bytearray(json.dumps(outline).encode()), dtype=torch.uint8)


def read_outline(stored: Stored, name: str) -> Any:
    stored.read_into(name, text := torch.empty(stored.shapes[name], dtype=torch.uint8))
    return json.loads(text.numpy().tobytes())
