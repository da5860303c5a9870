"""The result of a scan."""

from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from reelfeed.datasets import ScanSettings
from reelfeed.datasets.records import EncodedMedia


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Catalog:
    """The result of `scan`: every file of a dataset, each either usable or skipped with a reason."""

    data: str
    """The dataset that was scanned, as it was given."""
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
    messages: pa.Table | None = None
    """For an editing dataset, a row for each message of each sample."""
    encoded: EncodedMedia | None = None
    """For a dataset of latents, how to read them. Sizes in `table` are then those that they decode to."""

    def __len__(self) -> int:
        return len(self.table)

    def __repr__(self) -> str:
        return f"Catalog({self.data!r}: {len(self) - len(self.skipped)} usable, {len(self.skipped)} skipped)"

    @property
    def skipped(self) -> pa.Table:
        """`path` and `reason` of each file that cannot be used."""
        return self.table.select(["path", "reason"]).filter(pc.is_valid(self.table["reason"]))
