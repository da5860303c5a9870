"""Arrays with a value for each sample, of which only the values that are asked for are worked out."""

import abc
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from reelfeed import tables


class LazyArray(np.lib.mixins.NDArrayOperatorsMixin, abc.ABC):
    """Stands in for an array (N,). Indexing costs only those rows. Any other use makes all of it."""

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def __getitem__(self, index: Any) -> Any: ...

    def __iter__(self) -> Iterator[Any]:
        return iter(np.asarray(self))

    def __repr__(self) -> str:
        return f"<{len(self):,} values, from {np.array2string(np.asarray(self[:3]), separator=', ')} on>"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self[:], dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        arrays = (np.asarray(each) if isinstance(each, LazyArray) else each for each in inputs)
        return getattr(ufunc, method)(*arrays, **options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(np.asarray(self), name)


class Taken(LazyArray):
    """`values[rows]`."""

    def __init__(self, values: Any, rows: NDArray[np.integer]) -> None:
        self._values, self._rows = values, rows

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: Any) -> Any:
        return self._values[self._rows[index]]


class Computed(LazyArray):
    """int64 values that a function gives for some rows (M,). Without one, each row's own number."""

    def __init__(self, length: int, compute: Callable[[NDArray[np.int64]], Any] = np.asarray) -> None:
        self._length, self._compute = length, compute

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: Any) -> Any:
        rows = np.arange(*index.indices(len(self))) if isinstance(index, slice) else np.asarray(index)
        rows = np.flatnonzero(rows) if rows.dtype == bool else rows.astype(np.int64)
        if rows.size and not -len(self) <= rows.min() <= rows.max() < len(self):
            raise IndexError(f"There are {len(self)} samples.")
        flat = rows.reshape(-1) % len(self)
        for start in range(0, len(flat), tables.CHUNK_ROWS):
            part = flat[start : start + tables.CHUNK_ROWS]
            part[:] = self._compute(part)
            if start:
                tables.release_pages()
        return flat.reshape(rows.shape)[()]
