"""The result of a scan."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pyarrow as pa

from reelfeed import storage
from reelfeed.datasets import ScanSettings
from reelfeed.datasets.records import EncodedMedia
from reelfeed.tables import Chunks, TableChunks, spill


class Deferring:
    """For a dataclass that is opened from storage, and reads some of its fields only if they are used."""

    @classmethod
    def deferring(cls, readers: Mapping[str, Callable[[], Any]], **values: Any) -> Self:
        """A field that has a reader must have no default in the class, which would be found first."""
        self = cls.__new__(cls)
        vars(self).update(values, _readers=readers)
        return self

    if not TYPE_CHECKING:  # Editors would take any name for an attribute.

        def __getattr__(self, name: str) -> Any:
            if name not in vars(self).get("_readers", ()):
                return object.__getattribute__(self, name)
            return vars(self).setdefault(name, self._readers[name]())


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Catalog(Deferring):
    """The result of `scan`: every file of a dataset, each either usable or skipped with a reason."""

    data: str
    """The dataset that was scanned, as it was given. The items of a list are joined by `::`."""
    table: pa.Table
    """A row for each media item or unusable file, with columns such as `path`, `captions`, `label`, `kind`,
    `width`, `height` and `num_frames`. A row is usable if its `reason` is null."""
    layout: str
    """The name of the format in which the dataset was read."""
    warnings: tuple[str, ...]
    """What may be a mistake in the dataset, though it could be read."""
    label_names: tuple[str, ...]
    """The name of each label, where labels came from names and not from numbers."""
    settings: ScanSettings
    """The options of the scan."""
    groups: tuple[dict[str, Any], ...]
    """Options of `plan` that the dataset itself gives, by the `group` column."""
    messages: pa.Table | None = field(default_factory=lambda: None)
    """For an editing dataset, a row for each message of each sample."""
    encoded: EncodedMedia | None = None
    """For a dataset of latents, how to read them. Sizes in `table` are then those that they decode to."""

    @functools.cached_property
    def chunks(self) -> Chunks:
        """The way to a few rows or columns. In a saved plan, the first use of `table` reads all of it."""
        return TableChunks(self.table)

    def __len__(self) -> int:
        return len(self.chunks)

    def __repr__(self) -> str:
        data, num_skipped = storage.abridged(self.data), self.chunks.count("reason")
        return f"Catalog({data!r}: {len(self) - num_skipped} usable, {num_skipped} skipped)"

    @property
    def skipped(self) -> pa.Table:
        """`path` and `reason` of each file that cannot be used."""
        return self.skipped_for(self.chunks.select("reason")[0])

    def skipped_for(self, reasons: pa.ChunkedArray) -> pa.Table:
        """`path` and `reason` of each row that has one of these reasons."""
        rows = np.flatnonzero(reasons.is_valid().to_numpy())
        texts = spill(TableChunks(pa.table({"reason": reasons})).walk(rows))
        return pa.table({"path": spill(self.chunks.walk(rows, "path"))[0], "reason": texts[0]})
