"""The run's batches: those to train on, and a few whose samples and noise never change."""

import contextlib
import logging
from collections.abc import Iterator, Mapping
from typing import Any

import torch

import reelfeed as rf
from reelfeed.api.outlook import LargestBatch
from reelfeed.api.several import Mix
from reelfeed.diffusion.noise import draw_noise
from reelfeed.encoding.settings import EncodeSettings
from reelfeed.errors import ReelfeedError
from reelfeed.families import Batch, Model, ModelSpec
from reelfeed.training.audio import BatchAudioEncoder
from reelfeed.training.options import Options
from reelfeed.training.parallel.dims import ParallelDims
from reelfeed.training.settings import DEFAULT_STEPS
from reelfeed.training.texts import with_host_masks

_log = logging.getLogger(__name__)


def training_loader(mix: Mix, options: Options, dims: ParallelDims) -> rf.Loader:
    reading = options.loader.given | (options.pixels if options.train.from_pixels else options.latents).given
    reading |= _editing_options(mix, options) | {"caption_dropout": options.latents.caption_dropout}
    return rf.Loader(
        mix, epochs=None, collate=with_host_masks, **options.schedule.given, **reading, **_place(dims)
    )


def count_steps(options: Options, steps_done: int, loader: rf.Loader) -> int:
    """Epochs count from where `loader` stands, since those before it may have had other lengths."""
    if options.train.epochs is None:
        return options.train.steps or DEFAULT_STEPS
    state = loader.state_dict()
    epochs_over = max(0, state["epoch"] - options.train.epochs)  # Any at all put the run past its end.
    return int(steps_done + loader._count_steps_to(options.train.epochs) - state["step"] - epochs_over)


def resume_loader(loader: rf.Loader, state: Mapping[str, Any], may_change: bool) -> bool:
    """Returns whether it kept its place. With `may_change`, it otherwise starts the next epoch."""
    try:
        loader.load_state_dict(state, allow_changes=may_change)
    except ReelfeedError as error:
        if not may_change:
            raise ReelfeedError(
                f"{error} To go on with the data as it is now, add `new_data=True`."
            ) from error
        epoch, cause = next_epoch(state), str(error).partition(". ")[0]
        _log.warning("Warning: %s. So epoch %d starts now, and samples may return early.", cause, epoch)
        loader.set_epoch(epoch)
        return False
    return True


def next_epoch(state: Mapping[str, Any]) -> int:
    """The first epoch that has not begun."""
    return int(state["epoch"] + (state["step_in_epoch"] > 0))


def made_up_batch(largest: LargestBatch, spec: ModelSpec, device: torch.device) -> Batch:
    def collate(batch: dict[str, Any]) -> dict[str, Any]:
        # Real texts differ in length, and attention under a mask may take another kernel and more memory.
        if "text_mask" in batch and largest.text_tokens > 1:
            batch["text_mask"][1:, largest.text_tokens - 1 :] = False
        return with_host_masks(batch)

    dataset = largest.make_up(spec)
    batches: list[Batch] = list(
        rf.Loader(
            dataset,
            len(dataset),
            pack=largest.pack,
            device=device,
            collate=collate,
            rank=0,
            world_size=1,
        )
    )
    return batches[0]


class FixedSamples:
    """The same few visits every time, on any number of ranks: held-out samples, if there are any."""

    def __init__(self, mix: Mix, options: Options, dims: ParallelDims) -> None:
        num_held_out = sum(int(each.held_out.sum()) for each in mix.datasets)
        self.metric = "holdout_loss" if num_held_out else "fixed_noise_loss"
        self._loader = rf.Loader(
            Mix(mix.datasets, names=mix.names),
            batch_size=1,
            pack=options.schedule.pack,
            batches_per_step=min(options.output.eval_samples, num_held_out or sum(map(len, mix.datasets))),
            balance_ranks=1,
            collate=with_host_masks,
            split="holdout" if num_held_out else "train",
            **{
                name: value for name, value in _editing_options(mix, options).items() if "dropout" not in name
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


def _editing_options(mix: Mix, options: Options) -> dict[str, Any]:
    return options.chosen_for_editing | {"planner_stream": False} if mix.is_editing else {}


def _place(dims: ParallelDims) -> dict[str, Any]:
    return {
        "device": dims.device,
        "rank": dims.ranks.rank,
        "world_size": dims.ranks.world_size,
        "sequence_parallel": dims.sequence_ranks,
    }


class BatchEncoder:
    """Gives a plan's batch the keys of a cache's. The VAE and the text encoder stay on the device."""

    def __init__(self, model: Model, mix: Mix, settings: EncodeSettings, device: torch.device) -> None:
        vae_dtype = getattr(torch, settings.vae_dtype) if settings.vae_dtype else None
        self._encode_pixels = model.latent_encoder(device, vae_dtype, settings.posterior)
        self._encode_captions = model.text_encoder(device)
        self._spec, self._device = model.spec, device
        self._encode_audio = BatchAudioEncoder(model, mix, device) if model.spec.audio else None

    def __call__(self, batch: Batch) -> Batch:
        fields = self._encode_pixels(batch["pixels"], batch["source_size"])
        if (spread := fields.pop("latent_std", None)) is not None:
            shapes = [spread.shape[1:]] * len(spread)
            noise = torch.stack(draw_noise(batch["seed"].numpy(), shapes, spread.device, "posterior"))
            fields["latents"] = fields["latents"] + spread * noise
        fields |= self._spec.pad_texts(self._encode_captions(batch["caption"]))
        sound = self._encode_audio(batch) if self._encode_audio else {}
        return {**batch, **{name: value.to(self._device) for name, value in fields.items()}, **sound}
