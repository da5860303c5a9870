"""Tensors that have a shape and no values, so that a model of any size runs in a moment.

They claim to be on the CPU, which unlike the meta device has autocast. torch's own FakeTensor does the same,
and takes several times as long for each operator.
"""

from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._python_dispatch import return_and_correct_aliasing

_CPU = torch.device("cpu")


class Hollow(Tensor):
    """It mixes with real tensors, and whatever depends on it is hollow too."""

    on_meta: Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, on_meta: Tensor) -> Self:
        dims = (on_meta.shape, on_meta.stride(), on_meta.storage_offset())
        hollow: Self = Tensor._make_wrapper_subclass(cls, *dims, dtype=on_meta.dtype, device=_CPU)
        hollow.on_meta = on_meta
        return hollow

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.inplace_view in operator.tags:
            return return_and_correct_aliasing(operator, args, kwargs, _run_on_meta(operator, args, kwargs))
        if operator._schema.is_mutable:
            return kwargs.get("out", args[0]) if operator._schema.returns else None
        if operator.is_view or operator is torch.ops.aten._unsafe_view.default:
            return _run_on_meta(operator, args, kwargs)
        # Many rules for shapes are written in Python, and every block asks for the same ones.
        key = (operator, _map(_describe, args), *((name, _map(_describe, x)) for name, x in kwargs.items()))
        if key not in _results:
            _results[key] = _run_on_meta(operator, args, kwargs)
        return _map(_another, _results[key])


_results: dict[Any, Any] = {}


def storage_of(tensor: Tensor) -> torch.UntypedStorage:
    """The same object for as long as any view of the tensor lives."""
    return (tensor.on_meta if isinstance(tensor, Hollow) else tensor).untyped_storage()


def _run_on_meta(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    result = operator(*_map(_to_meta, args), **{name: _map(_to_meta, x) for name, x in kwargs.items()})
    return _map(lambda x: Hollow(x) if isinstance(x, Tensor) else x, result)


def _map(function: Any, value: Any) -> Any:
    return tuple(_map(function, x) for x in value) if isinstance(value, list | tuple) else function(value)


def _to_meta(value: Any) -> Any:
    if isinstance(value, torch.device):
        return torch.device("meta")
    if isinstance(value, Hollow):
        return value.on_meta
    return value.to("meta") if isinstance(value, Tensor) else value


def _describe(value: Any) -> Any:
    return (value.shape, value.stride(), value.dtype) if isinstance(value, Tensor) else (type(value), value)


def _another(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    return Hollow(torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta"))
