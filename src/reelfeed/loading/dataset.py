"""`rf.Dataset`: the user's own items, with what the schedule must know of them."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
import xxhash
from numpy.typing import ArrayLike, NDArray
from torch.utils.data import IterableDataset

from reelfeed.errors import SettingsError
from reelfeed.loading.item_buckets import number_rows
from reelfeed.planning import BaseDataset
from reelfeed.scheduling import count_seeds, uniform
from reelfeed.scheduling.blocks import blocks
from reelfeed.settings import Settings, setting, warn_of_no_effect

_MOST = 2**31 - 1  # of items, and of an item's tokens


class Items(Protocol):
    """A map-style dataset."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Arguments(Settings):
    version: str | None = setting(None, "Names the items.", is_number=True)
    holdout: float = setting(0.0, "The share that is kept out of training.", minimum=0, maximum=1)


class Dataset(BaseDataset):
    """Your own map-style dataset, for a `Loader` or a `mix`.

    A batch holds `items`, the list of `items[i]`, and each `i` as its `sample_id`. A packed batch also has
    `cu_seqlens`, which says where each item would start and end if they were joined.
    """

    def __init__(
        self,
        items: Items,
        *,
        lengths: ArrayLike | None = None,
        shapes: ArrayLike | None = None,
        cost: ArrayLike | Callable[[NDArray[np.int64]], ArrayLike] | None = None,
        version: str | int | None = None,
        holdout: float = 0.0,
    ) -> None:
        """Wraps the items, and reads none of them.

        Args:
            items: Anything with `len(items)` and `items[i]`, such as a list or a torch dataset.
            lengths: (N,): each item's tokens. `batch_tokens` and `pack` need these, or `shapes`.
            shapes: In place of `lengths`, (N, 3): each item's frames, height and width. Without `pack`, a
                batch then holds one shape. A token is a square of 16 pixels in one frame.
            cost: (N,): the work that each item takes, in any unit, by which ranks are balanced. It may also
                be a function that gets all `lengths` or `shapes`. The default is the item's tokens.
            version: Names the items, since the loader cannot look into them. Change it when they change,
                and a state saved with other items is refused.
            holdout: The share of items that only `split="holdout"` loads. It goes by the index, so adding
                items at the end moves none across.
        """
        given = _Arguments.from_options({"version": version, "holdout": holdout})
        count = _count(items)
        if lengths is not None and shapes is not None:
            raise SettingsError("`lengths` and `shapes` both give the items' sizes. Give only one.")
        self.items, self.version, self._holdout, self.spec = items, given.version, given.holdout, None
        self.has_shapes = shapes is not None
        self.buckets, self.bucket_ids = np.ones((1, 3), np.int64), np.broadcast_to(np.int32(0), count)
        self.lengths: NDArray[np.int32] | None = None
        if lengths is not None:
            self.lengths = _numbers("lengths", lengths, (count,)).astype(np.int32)
        elif shapes is not None:
            columns, self.bucket_ids = number_rows(_numbers("shapes", shapes, (count, 3)).astype(np.int32).T)
            self.buckets = np.column_stack(columns).astype(np.int64)
            tokens = np.prod(np.ceil(self.buckets / [1, 16, 16]), axis=1)
            if tokens.max() > _MOST:
                shape = self.buckets[tokens.argmax()].tolist()
                raise SettingsError(f"The shape {shape} has over {_MOST:,} tokens. Check `shapes`.")
            self.lengths = tokens.astype(np.int32)[self.bucket_ids]

        if callable(cost):
            if self.lengths is None:
                raise SettingsError("A `cost` function needs `lengths` or `shapes`. Give one, or an array.")
            cost = cost(self.buckets[self.bucket_ids] if self.has_shapes else self.lengths.astype(np.int64))
        self.cost = None if cost is None else _numbers("cost", cost, (count,)).astype(np.float32)

        self.repeats = np.broadcast_to(np.int32(1), count)
        self.held_out = np.broadcast_to(np.False_, count)
        if given.holdout:
            draws = (uniform(count_seeds(0, np.r_[block]), "holdout") for block in blocks(count))
            self.held_out = np.concatenate([each < given.holdout for each in draws])
            if not self.held_out.any():
                warn_of_no_effect(["holdout"], "because this share holds out none of so few items. Raise it")

    def __repr__(self) -> str:
        version = "" if self.version is None else f", version {self.version!r}"
        return f"Dataset({len(self)} items of a {type(self.items).__name__}{version})"

    @functools.cached_property
    def fingerprint(self) -> str:
        digest = xxhash.xxh3_64(ascii((len(self), self.version, self._holdout)).encode())
        shapes = self.buckets.astype(np.int32)[self.bucket_ids] if self.has_shapes else None
        for name, values in (("lengths", self.lengths), ("shapes", shapes), ("cost", self.cost)):
            if values is not None:
                digest.update(name.encode())
                digest.update(np.ascontiguousarray(values).data)
        return digest.hexdigest()

    def describe(self, sample_ids: ArrayLike) -> list[dict[str, Any]]:
        return [
            {"path": f"items[{index}]", "start_seconds": None, "end_seconds": None, "captions": []}
            for index in self.checked_ids(sample_ids)
        ]


def _count(items: Any) -> int:
    is_indexable = hasattr(items, "__len__") and hasattr(items, "__getitem__")
    if not is_indexable or isinstance(items, str | bytes | IterableDataset):
        raise SettingsError(
            f"rf.Dataset needs len(items) and items[i] to give its items, and got a {type(items).__name__}. "
            "Give it a list or a map-style dataset. For a folder of footage, use rf.scan."
        )
    if not 0 < len(items) <= _MOST:
        raise SettingsError(f"rf.Dataset takes from 1 to {_MOST:,} items, and got {len(items):,}.")
    return len(items)


def _numbers(name: str, given: Any, shape: tuple[int, ...]) -> NDArray[Any]:
    """The array that the user gave, once every value has been checked."""
    try:
        values = np.asarray(given)
    except (ValueError, TypeError, RuntimeError) as error:
        raise SettingsError(f"`{name}` must be an array of shape {shape}: {error}") from error
    if values.shape != shape:
        raise SettingsError(
            f"`{name}` has the shape {values.shape}, and {shape[0]} items need {shape}. Give a row for each."
        )
    if values.dtype.kind not in "iuf":
        raise SettingsError(f"`{name}` must hold a number in every place, and its type is {values.dtype}.")
    with np.errstate(invalid="ignore", over="ignore"):
        if name == "cost":
            wanted, is_valid = "numbers from 0 to 1e37", (values >= 0) & (values <= np.float64(1e37))
        else:
            wanted, is_valid = (
                f"whole numbers from 1 to {_MOST:,}",
                (values >= 1) & (values <= np.int64(_MOST)),
            )
            is_valid &= values.dtype.kind != "f" or values % 1 == 0
    if not is_valid.all():
        index = np.unravel_index(is_valid.argmin(), shape)[0]
        raise SettingsError(f"`{name}` must hold {wanted}, and item {index} has {values[index].tolist()}.")
    return values
