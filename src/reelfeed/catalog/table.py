"""The result of a scan."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from reelfeed import storage
from reelfeed.catalog.filtering import (
    COLUMN,
    file_facts,
    parse_filter,
    passing_rows,
    sample_rows,
    user_columns,
)
from reelfeed.catalog.scoring import PARTS, Parts
from reelfeed.datasets import ScanSettings
from reelfeed.datasets.filters import MEASURED, SCORES
from reelfeed.datasets.records import EncodedMedia, skip_where
from reelfeed.errors import SettingsError
from reelfeed.tables import Chunks, TableChunks, spill
from reelfeed.workers import Ranks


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


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False, eq=False)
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
    messages: pa.Table | None = dataclasses.field(default_factory=lambda: None)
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

    def filter(self, expression: str) -> "Catalog":
        """The same catalog, in which the files that fail a test are skipped.

        Args:
            expression: A test in the language of `where`, such as "aesthetic > 5 and width >= 512". It may
                name what `columns` gave, and what the scan measures. Files are opened only to find their
                `motion`, `sharpness` or `brightness`.
        """
        is_sample, reason = sample_rows(len(self), self.messages), f"Left out by the filter {expression!r}."
        if scored := self._scores_among(parse_filter(expression, self.filter_names())[1].values()):
            table = self._judge_parts(expression, scored, is_sample, reason)
        else:
            passes = passing_rows(expression, self.filter_names(), self.facts, len(self))
            table = skip_where(self.table, pa.array(is_sample & ~passes), reason)
        if not (is_sample & table["reason"].is_null().to_numpy()).any():
            raise SettingsError(f"No file of {self!r} passes the filter {expression!r}. Keep at least one.")
        return dataclasses.replace(self, table=table)

    def _scores_among(self, names: Iterable[str]) -> dict[str, str]:
        """The score that each name stands for, unless it is the user's own column or no score at all."""
        own = self.chunks.names
        return {
            name: self.settings.column_keys.get(name, name)
            for name in names
            if PARTS + COLUMN + name in own or (name in SCORES and COLUMN + name not in own)
        }

    def _judge_parts(
        self, expression: str, scored: Mapping[str, str], is_sample: NDArray[np.bool_], reason: str
    ) -> pa.Table:
        def judge(owners: NDArray[np.int64], scores: Mapping[str, pa.Array]) -> pa.Array:
            def facts(ids: NDArray[np.int64], names: Sequence[str]) -> dict[str, pa.Array]:
                found = self.facts(owners[ids], [name for name in names if name not in scored])
                return found | {name: scores[key].take(ids) for name, key in scored.items()}

            return pc.if_else(passing_rows(expression, self.filter_names(), facts, len(owners)), None, reason)

        rows = np.flatnonzero(is_sample & self.table["reason"].is_null().to_numpy())
        return Parts(self.table, self.settings, rows, Ranks()).judged(
            self.table, judge, self.messages is None
        )

    def filter_names(self) -> list[str]:
        return [*MEASURED, *user_columns(self.chunks.names)]

    def facts(self, rows: NDArray[np.int64], names: Sequence[str]) -> dict[str, pa.Array]:
        """Some of `filter_names`, for these rows."""
        return file_facts(self.chunks, self.label_names, rows, names)

    def skipped_for(self, reasons: pa.ChunkedArray) -> pa.Table:
        """`path` and `reason` of each row that has one of these reasons."""
        rows = np.flatnonzero(reasons.is_valid().to_numpy())
        texts = spill(TableChunks(pa.table({"reason": reasons})).walk(rows))
        return pa.table({"path": spill(self.chunks.walk(rows, "path"))[0], "reason": texts[0]})
