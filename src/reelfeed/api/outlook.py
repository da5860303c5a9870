"""What can be said of a dataset's batches before any is read, and even before it is encoded."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from reelfeed.cache import Cache, is_cache
from reelfeed.cache.dataset import find_twin
from reelfeed.editing.cache import EditingIndex
from reelfeed.editing.plan import EditingPlan
from reelfeed.editing.settings import EditingSettings
from reelfeed.families import ModelSpec
from reelfeed.loading.mixing import Mix
from reelfeed.planning import BaseDataset, Plan
from reelfeed.scheduling import Mixture, Schedule, ScheduleSettings
from reelfeed.scheduling.batching import find_capacities
from reelfeed.synthetic.latent_samples import TEXT_TOKENS, SyntheticLatents

__all__ = ["BaseDataset", "LargestBatch", "Outlook", "find_twin", "is_cache"]

_BYTES_PER_TOKEN = 3  # Few tokenizers do worse, in any language.
_MOST_TEXT_TOKENS = 512


@dataclasses.dataclass(frozen=True)
class LargestBatch:
    """The batch of a run that takes the most memory."""

    shapes: tuple[tuple[int, int, int], ...]  # frames, height, width
    num_tokens: int
    text_tokens: int
    pack: bool
    has_sources: bool = False  # Each shape then stands for as many tokens as a whole sample has.

    def __str__(self) -> str:
        if self.pack:
            return f"a pack of {self.num_tokens:,} tokens"
        if self.has_sources:
            count = len(self.shapes)
            return f"{count} image{'s' * (count > 1)} and sources, of {self.num_tokens:,} tokens in all"
        frames, height, width = self.shapes[0]
        kind = "image" if frames == 1 else "clip"
        size = f"{width}x{height}" if frames == 1 else f"{frames} frames at {width}x{height}"
        return f"{len(self.shapes)} {kind}{'s' * (len(self.shapes) > 1)} of {size}"

    def make_up(self, spec: ModelSpec) -> BaseDataset:
        """Its samples as random latents, with texts as long as the longest."""
        lengths = range(self.text_tokens, self.text_tokens + 1)
        return SyntheticLatents(np.array(self.shapes), spec, seed=0, text_tokens=lengths)


class Outlook:
    def __init__(self, mix: Mix, settings: ScheduleSettings, editing: EditingSettings) -> None:
        """Samples with sources count with all of them, though dropout leaves some out."""
        cap, self._drops_images = editing.max_latent_frames, editing.image_dropout > 0
        workloads = [
            EditingIndex(dataset).workload("train", (0, 0, 0), cap, False, not settings.pack)
            if isinstance(dataset, Cache) and dataset.is_editing
            else dataset.workload()
            for dataset in mix.datasets
        ]
        self._mix, self._schedule = mix, Schedule(mix.scheduled(workloads), settings, 1)

    def count_steps(self, epochs: int) -> int:
        return self._schedule.count_steps(range(epochs))

    def sum_by_batch(self, cost: Callable[[NDArray[np.int64]], NDArray[Any]]) -> NDArray[Any]:
        """For each batch of the first epoch. `cost` takes samples' numbers of tokens."""
        return self._sum_by_kind(cost)[self._schedule.epoch(0).kinds]

    def _sum_by_kind(self, cost: Callable[[NDArray[np.int64]], NDArray[Any]]) -> NDArray[Any]:
        table = self._schedule.epoch(0).table
        return table.reduce(np.add, cost(self._schedule.mixture.tokens)[table.slots])

    def largest_batch(self, spec: ModelSpec) -> LargestBatch:
        mixture, settings = self._schedule.mixture, self._schedule.settings
        text_weight = spec.cost.per_sample / spec.cost.per_token  # A text weighs as the tokens of equal cost.
        buckets: NDArray[Any]
        if settings.pack and settings.batch_size:  # Any samples may meet in some epoch.
            order = np.argsort(-mixture.tokens)
            counts = np.minimum(mixture.count_samples()[order], settings.batch_size)
            buckets = np.repeat(order, counts)[: settings.batch_size]
        elif self._drops_images and not settings.pack:
            # Any batch may fill up in some epoch, and samples that lose their sources share batches.
            targets = self._mix.scheduled([BaseDataset.workload(each) for each in self._mix.datasets])
            candidates = [_fullest_batch(each, settings, text_weight) for each in (mixture, targets)]
            _, mixture, buckets = max(candidates, key=lambda candidate: candidate[0])
        else:
            epoch = self._schedule.epoch(0)
            sums = self._sum_by_kind(lambda tokens: tokens + text_weight)
            by_size = np.unique(sums, return_inverse=True)[1].astype(epoch.kinds.dtype)
            buckets = epoch.table.take(epoch.kinds[[by_size[epoch.kinds].argmax()]]).slots

        shapes, tokens = mixture.shapes[buckets, :3].tolist(), mixture.tokens[buckets].tolist()
        made_up = [
            tuple(shape) if spec.num_tokens(*shape) == count else _shape_of(spec, count)
            for shape, count in zip(shapes, tokens, strict=True)
        ]
        text_tokens = max(map(_longest_text_tokens, self._mix.datasets))
        has_sources = made_up != list(map(tuple, shapes))
        return LargestBatch(tuple(made_up), sum(tokens), text_tokens, settings.pack, has_sources)


def _fullest_batch(
    mixture: Mixture, settings: ScheduleSettings, text_weight: float
) -> tuple[float, Mixture, NDArray[Any]]:
    """The size in tokens, the mixture and the buckets of the largest stack that an epoch has visits for."""
    visits = np.zeros(len(mixture.tokens))
    for workload, ids, due in zip(
        mixture.workloads, mixture.merged_ids, mixture.visits_per_epoch, strict=True
    ):
        cycles = -(-due // max(1, workload.cycle_length))
        visits += cycles * np.bincount(ids[workload.bucket_ids], workload.repeats, len(visits))
    counts = np.minimum(visits, find_capacities(mixture, settings)).astype(np.int64)
    sizes = counts * (mixture.tokens + text_weight)
    return float(sizes.max()), mixture, np.full(counts[sizes.argmax()], sizes.argmax())


def _shape_of(spec: ModelSpec, num_tokens: int) -> tuple[int, int, int]:
    """For a sample with sources: a column of as many tokens, or an image that has less than a row more."""
    side = spec.pixel_multiple
    if spec.fps:
        return spec.frames.count_frames(num_tokens), side, side
    rows = math.isqrt(num_tokens)
    return 1, rows * side, -(-num_tokens // rows) * side


def _longest_text_tokens(dataset: BaseDataset) -> int:
    if isinstance(dataset, Plan):
        is_by_clip = dataset.clip_columns.is_own("captions")
        lists = dataset.column("captions") if is_by_clip else dataset.catalog.chunks.select("captions")[0]
        captions = pc.list_flatten(lists)
        longest_bytes = pc.max(pc.binary_length(captions)).as_py()
        of_sources = int(dataset.count_source_text_tokens().max()) if isinstance(dataset, EditingPlan) else 0
        return min(int(longest_bytes or 0) // _BYTES_PER_TOKEN + 2, _MOST_TEXT_TOKENS) + of_sources
    if isinstance(dataset, Cache) and dataset.spec:
        texts = [field for field in dataset.distinct_fields() if field.name in dataset.spec.text_padding]
        return max([1, *(field.shape[0] for field in texts)])
    return TEXT_TOKENS[-1]
