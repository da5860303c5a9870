"""From the ids in a batch back to files and captions."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from reelfeed.planning import BaseDataset


def describe_rows(datasets: Sequence[BaseDataset], batch: Mapping[str, Any]) -> list[dict[str, Any]]:
    owners, ids = (np.array(batch[key].tolist(), np.int64) for key in ("dataset_id", "sample_id"))
    rows: list[dict[str, Any]] = [
        {"path": None, "start_seconds": None, "end_seconds": None, "captions": []} for _ in ids
    ]
    for owner in set(owners[ids >= 0].tolist()):
        mine = np.flatnonzero((owners == owner) & (ids >= 0))
        for row, description in zip(mine, datasets[owner].describe(ids[mine]), strict=True):
            rows[row] = description
    return rows
