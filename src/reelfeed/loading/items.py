"""Reading the items of `rf.synthetic.dataset`."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from reelfeed.errors import SettingsError
from reelfeed.loading.reader import Batch, Reader, Request, Split
from reelfeed.synthetic.datasets import SyntheticDataset, collate


class ItemReader(Reader):
    pack = False

    def __init__(self, datasets: Sequence[SyntheticDataset], split: Split, pack: bool) -> None:
        if pack:
            raise SettingsError(f"`pack` joins latents, and {datasets[0]!r} gives whole items. Leave it out.")
        self._datasets = datasets
        # Items of different kinds have different keys, so the kind becomes part of the bucket.
        kinds = [dataset.kind for dataset in datasets]
        self.workloads = [
            dataclasses.replace(
                dataset.workload(split), shapes=np.c_[dataset.buckets, kinds.index(dataset.kind)]
            )
            for dataset in datasets
        ]

    def read(self, request: Request) -> Batch:
        ids = zip(request.visits.dataset_ids.tolist(), request.visits.sample_ids.tolist(), strict=True)
        return collate(request.map(lambda pair: self._datasets[pair[0]][pair[1]], ids))
