"""The batch of a run that takes the most memory, made up from shapes alone."""

import dataclasses

import numpy as np
import torch

import reelfeed as rf
from reelfeed.api.survey import longest_text_tokens
from reelfeed.families import Batch, ModelSpec
from reelfeed.planning import BaseDataset
from reelfeed.scheduling import Schedule
from reelfeed.scheduling.workload import Integers
from reelfeed.synthetic.latent_samples import SyntheticLatents
from reelfeed.training.texts import with_host_masks

Shape = tuple[int, int, int]  # frames, height, width


@dataclasses.dataclass(frozen=True)
class LargestBatch:
    shapes: tuple[Shape, ...]
    num_tokens: int
    text_tokens: int
    pack: bool

    @classmethod
    def of(cls, samples: BaseDataset, schedule: Schedule, spec: ModelSpec) -> "LargestBatch":
        mixture, settings = schedule.mixture, schedule.settings
        # A sample's text weighs as much as the tokens that cost the same.
        weights = mixture.tokens + spec.cost.per_sample / spec.cost.per_token
        seats: Integers
        if settings.pack and settings.batch_size:  # Any samples may meet in some epoch.
            order = np.argsort(-weights)
            counts = np.minimum(mixture.count_samples()[order], settings.batch_size)
            seats = np.repeat(order, counts)[: settings.batch_size]
        else:
            batches = schedule.epoch(0).batches
            largest = batches.reduce(np.add, weights[batches.seats]).argmax()
            seats = batches.seats[batches.bounds[largest] : batches.bounds[largest + 1]]

        shapes, tokens = mixture.shapes[seats, :3].tolist(), mixture.tokens[seats].tolist()
        side = spec.pixel_multiple
        made_up = [  # A sample with sources becomes a column of as many tokens.
            tuple(shape)
            if spec.num_tokens(*shape) == count
            else (spec.frames.count_frames(count), side, side)
            for shape, count in zip(shapes, tokens, strict=True)
        ]
        return cls(tuple(made_up), sum(tokens), longest_text_tokens(samples), settings.pack)

    def __str__(self) -> str:
        if self.pack:
            return f"a pack of {self.num_tokens:,} tokens"
        frames, height, width = self.shapes[0]
        kind = "image" if frames == 1 else "clip"
        size = f"{width}x{height}" if frames == 1 else f"{frames} frames at {width}x{height}"
        return f"{len(self.shapes)} {kind}{'s' * (len(self.shapes) > 1)} of {size}"

    def make(self, spec: ModelSpec, device: torch.device) -> Batch:
        """Random latents, and texts as long as the longest."""
        lengths = range(self.text_tokens, self.text_tokens + 1)
        data = SyntheticLatents(np.array(self.shapes), spec, seed=0, text_tokens=lengths)
        [batch] = rf.Loader(
            data, len(data), pack=self.pack, device=device, collate=with_host_masks, rank=0, world_size=1
        )
        made: Batch = batch
        return made
