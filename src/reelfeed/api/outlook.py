"""What can be said of a dataset's batches before any is read, and even before it is encoded."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from reelfeed.api.survey import longest_text_tokens, schedule_of
from reelfeed.cache import is_cache
from reelfeed.families import ModelSpec
from reelfeed.planning import BaseDataset
from reelfeed.scheduling import ScheduleSettings
from reelfeed.synthetic.latent_samples import SyntheticLatents

__all__ = ["BaseDataset", "LargestBatch", "Outlook", "is_cache"]


@dataclasses.dataclass(frozen=True)
class LargestBatch:
    """The batch of a run that takes the most memory."""

    shapes: tuple[tuple[int, int, int], ...]  # frames, height, width
    num_tokens: int
    text_tokens: int
    pack: bool

    def __str__(self) -> str:
        if self.pack:
            return f"a pack of {self.num_tokens:,} tokens"
        frames, height, width = self.shapes[0]
        kind = "image" if frames == 1 else "clip"
        size = f"{width}x{height}" if frames == 1 else f"{frames} frames at {width}x{height}"
        return f"{len(self.shapes)} {kind}{'s' * (len(self.shapes) > 1)} of {size}"

    def make_up(self, spec: ModelSpec) -> BaseDataset:
        """Its samples as random latents, with texts as long as the longest."""
        lengths = range(self.text_tokens, self.text_tokens + 1)
        return SyntheticLatents(np.array(self.shapes), spec, seed=0, text_tokens=lengths)


class Outlook:
    def __init__(
        self, dataset: BaseDataset, settings: ScheduleSettings, max_latent_frames: int | None
    ) -> None:
        self._dataset, self._schedule = dataset, schedule_of(dataset, settings, max_latent_frames)

    def count_steps(self, epochs: int) -> int:
        return self._schedule.count_steps(range(epochs))

    def sum_by_batch(self, cost: Callable[[NDArray[np.int64]], NDArray[Any]]) -> NDArray[Any]:
        """For each batch of the first epoch. `cost` takes samples' numbers of tokens."""
        batches = self._schedule.epoch(0).batches
        return batches.reduce(np.add, cost(self._schedule.mixture.tokens)[batches.seats])

    def largest_batch(self, spec: ModelSpec) -> LargestBatch:
        mixture, settings = self._schedule.mixture, self._schedule.settings
        text_weight = spec.cost.per_sample / spec.cost.per_token  # A text weighs as the tokens of equal cost.
        buckets: NDArray[Any]
        if settings.pack and settings.batch_size:  # Any samples may meet in some epoch.
            order = np.argsort(-mixture.tokens)
            counts = np.minimum(mixture.count_samples()[order], settings.batch_size)
            buckets = np.repeat(order, counts)[: settings.batch_size]
        else:
            batches = self._schedule.epoch(0).batches
            largest = self.sum_by_batch(lambda tokens: tokens + text_weight).argmax()
            buckets = batches.seats[batches.bounds[largest] : batches.bounds[largest + 1]]

        shapes, tokens = mixture.shapes[buckets, :3].tolist(), mixture.tokens[buckets].tolist()
        side = spec.pixel_multiple
        made_up = [  # A sample with sources becomes a column of as many tokens.
            tuple(shape)
            if spec.num_tokens(*shape) == count
            else (spec.frames.count_frames(count), side, side)
            for shape, count in zip(shapes, tokens, strict=True)
        ]
        return LargestBatch(tuple(made_up), sum(tokens), longest_text_tokens(self._dataset), settings.pack)
