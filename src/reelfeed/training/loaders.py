"""The run's two loaders: one to train on, and one whose samples and noise never change."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator, Mapping
from typing import Any

import reelfeed as rf
from reelfeed.editing.settings import EditingSettings
from reelfeed.errors import ReelfeedError
from reelfeed.families import Batch
from reelfeed.loading.pixels.settings import PixelSettings
from reelfeed.loading.settings import LatentSettings, LoaderSettings
from reelfeed.planning import BaseDataset
from reelfeed.training.options import Options
from reelfeed.training.parallel.dims import ParallelDims
from reelfeed.training.settings import DEFAULT_STEPS
from reelfeed.training.texts import with_host_masks

_log = logging.getLogger(__name__)


def training_loader(
    samples: BaseDataset, options: Options, dims: ParallelDims, epochs: int | None = None
) -> rf.Loader:
    reading = options.of(LoaderSettings, PixelSettings if options.train.from_pixels else LatentSettings)
    reading |= _source_options(samples, options) | {"caption_dropout": options.values["caption_dropout"]}
    return rf.Loader(
        samples,
        epochs=epochs,
        collate=with_host_masks,
        **dataclasses.asdict(options.schedule),
        **reading,
        **_place(dims),
    )


def count_steps(samples: BaseDataset, options: Options, dims: ParallelDims) -> int:
    if options.train.epochs is None:
        return options.train.steps or DEFAULT_STEPS
    return sum(1 for _ in training_loader(samples, options, dims, options.train.epochs).preview())


def resume_loader(loader: rf.Loader, state: Mapping[str, Any], may_restart: bool) -> None:
    """With `may_restart`, other samples or another schedule start the next epoch instead of being refused."""
    fresh = loader.state_dict()
    if all(fresh[name] == state[name] for name in ("batches_per_step", "balance_ranks")):
        try:
            return loader.load_state_dict(state)
        except ReelfeedError:
            if not may_restart:
                raise
    epoch = state["epoch"] + (state["step_in_epoch"] > 0)
    _log.info("The samples or their schedule have changed, so epoch %d starts now.", epoch)
    return loader.set_epoch(epoch)


class FixedSamples:
    """The same few visits every time, on any number of ranks: held-out samples, if there are any."""

    def __init__(self, samples: BaseDataset, options: Options, dims: ParallelDims) -> None:
        num_held_out = int(samples.held_out.sum())
        self.metric = "holdout_loss" if num_held_out else "fixed_noise_loss"
        self._loader = rf.Loader(
            samples,
            batch_size=1,
            pack=options.schedule.pack,
            batches_per_step=min(options.output.eval_samples, num_held_out or len(samples)),
            balance_ranks=1,
            collate=with_host_masks,
            split="holdout" if num_held_out else "train",
            **{
                name: value
                for name, value in _source_options(samples, options).items()
                if "dropout" not in name
            },
            **_place(dims),
        )

    def __iter__(self) -> Iterator[Batch]:
        self._loader.set_epoch(0)
        with contextlib.closing(self._loader):
            for batch in self._loader:
                yield batch
                if batch["is_last_in_step"]:
                    return


def _source_options(samples: BaseDataset, options: Options) -> dict[str, Any]:
    return options.of(EditingSettings) | {"planner_stream": False} if samples.is_editing else {}


def _place(dims: ParallelDims) -> dict[str, Any]:
    return {
        "device": dims.device,
        "rank": dims.ranks.rank,
        "world_size": dims.ranks.world_size,
        "sequence_parallel": dims.sequence_ranks,
    }
