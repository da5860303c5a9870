"""What a batch says of its samples beside their tensors: their keys."""

from collections.abc import Sequence

import numpy as np
import torch

from reelfeed.loading.reader import Batch
from reelfeed.planning import BaseDataset
from reelfeed.scheduling import Visits


class Columns:
    def __init__(self, datasets: Sequence[BaseDataset]) -> None:
        self._keys = [dataset.sample_keys for dataset in datasets]

    def add(self, batch: Batch, visits: Visits) -> None:
        """`batch` has its `sample_id` already, and may have more rows than there are visits, as padding."""
        is_real = batch["sample_id"].numpy()[: len(visits)] >= 0
        keys = np.full(len(batch["sample_id"]), -1, np.int64)
        for owner in set(visits.dataset_ids.tolist()):
            (rows,) = (is_real & (visits.dataset_ids == owner)).nonzero()
            keys[rows] = self._keys[owner][visits.sample_ids[rows]]
        batch["sample_key"] = torch.from_numpy(keys)
