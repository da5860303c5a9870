"""Views: some of a dataset's samples as a dataset of their own, which reads them from the whole."""

import abc
from collections.abc import Collection, Iterable, Sequence
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from numpy.typing import ArrayLike, NDArray

from reelfeed.catalog.filtering import passing_rows
from reelfeed.datasets.excluding import match_any
from reelfeed.datasets.usage import list_some
from reelfeed.errors import SettingsError
from reelfeed.planning.dataset import BaseDataset
from reelfeed.scheduling.blocks import blocks, count_values, join_ranges, look_up
from reelfeed.settings import warn_on_rank0
from reelfeed.tables import in_pieces, release_pages

Ids = NDArray[np.int32]

OF_BUCKET = ("frames", "bucket_height", "bucket_width")


class Selectable(BaseDataset):
    """A dataset of files, of which views can be made."""

    parent: "Selectable | None" = None
    _filters: tuple[str, ...] = ()  # Those that led to a view. From them, a loader's state makes it again.

    def filter(self, expression: str) -> Self:
        """The samples that pass a test. It opens no footage, unless a plan has yet to measure a score.

        Args:
            expression: A test in the language of `where`, such as "aesthetic > 5 and frames > 1". It may name
                what `columns` gave, and what reelfeed measures. `frames` and `duration` are the sample's.

        Returns:
            A view, which serves wherever the whole does. Its samples keep their keys, and count from 0.
        """
        passing = passing_rows(expression, self.filter_names(), self._facts, len(self))
        return self._keeping(passing, f"the filter {expression!r}", expression)

    def exclude(self, sample_keys: ArrayLike | Iterable[int]) -> Self:
        """All samples but these. A key that no sample has brings a warning.

        Args:
            sample_keys: Values of a batch's `sample_key`, as a list, a set, an array or a tensor. A filler's
                -1 is passed over.

        Returns:
            A view, as `filter` does.
        """
        keys, whole = _as_keys(sample_keys), self if self.parent is None else self.parent
        is_kept, is_found = np.ones(len(whole), bool), np.zeros(len(keys), bool)
        for block in blocks(len(whole) if len(keys) else 0):
            own = whole.sample_keys[block]
            places = np.minimum(keys.searchsorted(own), len(keys) - 1)
            is_kept[block] = keys[places] != own
            is_found[places[~is_kept[block]]] = True
            release_pages()
        if len(unknown := keys[~is_found]):
            warn_on_rank0(
                f"{whole!r} has no sample for {len(unknown):,} of the {len(keys):,} keys to exclude, such as "
                f"{unknown[0]}. A key is a batch's sample_key, and not its sample_id."
            )
        return self._keeping(is_kept if self.parent_ids is None else is_kept[self.parent_ids], "exclude")

    def narrowed(self, where: str | None, patterns: Sequence[str]) -> Self:
        """What the options `where` and `exclude` of `scan` mean for data that has been scanned already.

        One recipe may serve the scan and the training, so what the scan applied is not applied again.
        """
        own_where, own_patterns = self.scanned_with()
        where = None if where == own_where else where
        if not (patterns := [each for each in patterns if each and each not in own_patterns]):
            return self.filter(where) if where else self
        is_kept, unmatched = np.empty(len(self), bool), list(patterns)
        for block in blocks(len(self)):
            paths = self.facts(np.arange(block.start, block.stop), ["path"])["path"]
            is_named, in_vain = match_any(paths, patterns)
            is_kept[block], unmatched = ~is_named, [each for each in unmatched if each in in_vain]
        if unmatched:
            warn_on_rank0(f"These patterns of `exclude` fit no path: {list_some(unmatched)}.")
        return self._keeping(is_kept, "`exclude`").narrowed(where, ())

    @abc.abstractmethod
    def scanned_with(self) -> tuple[str | None, Sequence[str]]:
        """The scan's `where` and `exclude`."""

    @abc.abstractmethod
    def filter_names(self) -> Collection[str]:
        """The columns that a filter may name."""

    @abc.abstractmethod
    def facts(self, sample_ids: NDArray[np.int64], names: Sequence[str]) -> dict[str, pa.Array]:
        """Those columns, for samples in rising order. It is not asked for what the buckets give."""

    @abc.abstractmethod
    def take(self, sample_ids: Ids, cause: str) -> Self:
        """A view of these samples, in rising order, which has the attributes of `shared_by_views`."""

    def shared_by_views(self, sample_ids: Ids) -> dict[str, Any]:
        """`buckets` keeps only the shapes that are still in use."""
        bucket_ids = look_up(self.bucket_ids, sample_ids)
        is_used = count_values(bucket_ids, len(self.buckets)) > 0
        if not is_used.all():
            bucket_ids = look_up((np.cumsum(is_used) - 1).astype(np.int32), bucket_ids)
        return {
            "parent": self if self.parent is None else self.parent,
            "parent_ids": sample_ids if self.parent_ids is None else look_up(self.parent_ids, sample_ids),
            "buckets": self.buckets[is_used],
            "bucket_ids": bucket_ids,
            "repeats": _rows_of(self.repeats, sample_ids),
            "held_out": _rows_of(self.held_out, sample_ids),
        }

    def view_fingerprint(self) -> str:
        """It depends on which samples are left, and not on the steps that led there."""
        assert self.parent is not None and self.parent_ids is not None
        digest = xxhash.xxh3_64(self.parent.fingerprint.encode())
        for piece in in_pieces(self.parent_ids):
            digest.update(piece.astype("<i4").data)
        return digest.hexdigest()

    def _facts(self, sample_ids: NDArray[np.int64], names: Sequence[str]) -> dict[str, pa.Array]:
        of_bucket = [name for name in names if name in OF_BUCKET and name not in self.column_types]
        shapes = self.buckets[self.bucket_ids[sample_ids]] if of_bucket else self.buckets
        others = [name for name in names if name not in of_bucket]
        found = self.facts(sample_ids, others) if others else {}
        return found | {name: pa.array(shapes[:, OF_BUCKET.index(name)]) for name in of_bucket}

    def _keeping(self, is_kept: NDArray[np.bool_], cause: str, *filters: str) -> Self:
        if is_kept.all():
            return self
        if not is_kept.any():
            raise SettingsError(f"No sample of {self!r} is left after {cause}. Keep at least one.")
        ids = [np.flatnonzero(is_kept[block]).astype(np.int32) + block.start for block in blocks(len(self))]
        view = self.take(np.concatenate(ids), cause)
        view._filters = (*self._filters, *filters)
        return view


def duration_of(described: pa.Table) -> pa.Array:
    """Seconds from each sample's start to its end, or 0 for an image."""
    return pc.round(pc.subtract(described["end_seconds"], described["start_seconds"]).fill_null(0), 6)


def items_of(offsets: NDArray[np.int64], sample_ids: Ids) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """`offsets` says where each sample's items begin. Gives the items of these samples, and their offsets."""
    starts = np.asarray(offsets[sample_ids], np.int64)
    counts = offsets[sample_ids + 1] - starts
    return np.asarray(join_ranges(starts, counts), np.int64), np.append(0, np.cumsum(counts))


def _rows_of(values: NDArray[Any], rows: Ids) -> NDArray[Any]:
    """One value for all, as is usual, takes no memory."""
    if values.min() == values.max():
        return np.broadcast_to(values[0], len(rows))
    return look_up(values, rows)


def _as_keys(given: Any) -> NDArray[np.int64]:
    """Sorted, and without the fillers'."""

    def flatten(item: Any) -> NDArray[Any]:
        array = np.asarray(item.cpu() if hasattr(item, "cpu") else item)
        if array.size and array.dtype.kind not in "iu":
            raise SettingsError(
                f"exclude takes whole numbers from a batch's sample_key, not {repr(given)[:100]}. A float "
                "loses a key's last digits. To leave files out by their names, use a filter on path."
            )
        return array.astype(np.int64).reshape(-1)

    is_many = isinstance(given, Iterable) and not hasattr(given, "__array__") and not isinstance(given, str)
    keys = np.unique(np.concatenate([np.empty(0, np.int64), *map(flatten, given if is_many else [given])]))
    return np.asarray(keys[keys != -1])
