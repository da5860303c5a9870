"""The result of a scan."""

from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from reelfeed.datasets import ScanSettings


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Catalog:
    """Every file of a dataset. A row of `table` is usable if its `reason` is null."""

    data: str
    """What was scanned."""
    table: pa.Table
    layout: str
    warnings: tuple[str, ...]
    label_names: tuple[str, ...]
    settings: ScanSettings
    groups: tuple[dict[str, Any], ...]
    """Plan options that the layout gives, by the `group` column."""
    conversations: pa.Table | None = None

    def __len__(self) -> int:
        return len(self.table)

    def __repr__(self) -> str:
        return f"Catalog({self.data!r}: {len(self) - len(self.skipped)} usable, {len(self.skipped)} skipped)"

    @property
    def skipped(self) -> pa.Table:
        """`path` and `reason` of each file that cannot be used."""
        return self.table.select(["path", "reason"]).filter(pc.is_valid(self.table["reason"]))
