"""The pixel reader, with V-JEPA 2's items and collator in place of stacked tensors."""

import concurrent.futures
import dataclasses
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from reelfeed.compat.vjepa2.batches import BatchMaker, Job, Sample
from reelfeed.errors import MediaError
from reelfeed.loading.pixels.reader import PixelReader
from reelfeed.loading.pixels.settings import PixelSettings
from reelfeed.loading.processes import WorkerProcesses, global_seeds
from reelfeed.loading.reader import Batch, Request
from reelfeed.planning import Plan
from reelfeed.scheduling import Visits, Workload, count_seeds, derive_seeds


class ItemsReader(PixelReader):
    """Gives `collated`, which is what the collator makes of a batch's items."""

    def __init__(self, plans: Sequence[Plan], make_batch: BatchMaker, num_workers: int) -> None:
        super().__init__(plans, "train", True, PixelSettings(), 0.0, None, None)
        self.workloads = list(map(_by_length, self.workloads))
        self.num_threads = 0
        self.replay = 0  # How often this epoch has been run just before.
        # Without workers, the user's code borrows the global generators. So a batch is made only when the
        # loop waits for it, which the loader signals here.
        self.turn, self._is_interrupted = threading.Semaphore(), False
        self._make_batch = make_batch
        self._workers = WorkerProcesses(make_batch, num_workers) if num_workers else None
        self._names = [() if make_batch.gives_images else _label_values(plan) for plan in plans]
        self._has_labels = [plan.catalog.chunks.count("label") > 0 for plan in plans]

    def start(self, num_threads: int) -> None:
        self.turn, self._is_interrupted = threading.Semaphore(), False
        if self._workers:
            self._workers.start()

    def interrupt(self) -> None:
        self._is_interrupted = True
        self.turn.release()
        if self._workers:
            self._workers.interrupt()

    def close(self) -> None:
        if self._workers:
            self._workers.close()

    def read(self, request: Request) -> Batch:
        if not self._workers:
            self.turn.acquire()
            if self._is_interrupted:
                raise concurrent.futures.CancelledError
        job = self._describe(request.visits)
        made = self._workers.map([job], request.stats)[0] if self._workers else self._make_batch(job)
        request.stats.add(bytes_read=made.bytes_read)
        request.failures |= {row: MediaError(*failure) for row, failure in made.failures.items()}
        if made.failures:  # The next read is of this batch again.
            self.turn.release()
        return {"collated": made.batch}

    def _describe(self, visits: Visits) -> Job:
        seeds = count_seeds(derive_seeds(visits.seeds, "replay"), self.replay)
        files = self._files(visits)
        columns = files, self._tasks(files, seeds), visits.dataset_ids.tolist(), global_seeds(seeds)
        samples = [
            Sample(
                task | {"fetched_bytes": 0},
                (self._num_clips or 1, *file["shape"]),
                self._label(file, dataset_id),
                own_seeds,
            )
            for file, task, dataset_id, own_seeds in zip(*columns, strict=True)
        ]
        return Job(samples, global_seeds(derive_seeds(seeds[:1], "collator"))[0])

    def _label(self, file: dict[str, Any], dataset_id: int) -> Any:
        """As the list has it: a number, a name or a caption."""
        names, label = self._names[dataset_id], file["label"]
        if not (self._has_labels[dataset_id] or self._make_batch.gives_images):
            return file["captions"][0]
        if names:
            return type(names[0])() if label is None else names[label]
        return -1 if label is None else label


def _by_length(workload: Workload) -> Workload:
    """The transform brings all files to one size, so only a clip's length tells what it costs the model."""
    lengths, ids = np.unique(workload.shapes[:, 0], return_inverse=True)
    return dataclasses.replace(
        workload,
        bucket_ids=ids.astype(np.int16)[workload.bucket_ids],
        tokens=lengths,
        cost=lengths.astype(np.float64),
        shapes=np.column_stack([lengths, *np.ones((2, len(lengths)), np.int64)]),
    )


def _label_values(plan: Plan) -> Sequence[float | str]:
    """What stood in the list for each label, if that was not a whole number."""
    try:
        return list(map(float, plan.catalog.label_names))
    except ValueError:
        return plan.catalog.label_names
