"""What a run will take, worked out before any weight is read: steps, disk, memory and time."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np
import torch

import reelfeed as rf
from reelfeed.api.survey import schedule_of
from reelfeed.denoisers.precision import compute_dtype
from reelfeed.devices import capacity_bytes, host_memory
from reelfeed.errors import ReelfeedError, SettingsError
from reelfeed.families import Model
from reelfeed.planning import BaseDataset
from reelfeed.scheduling import Schedule
from reelfeed.training.forecast.cards import Card, find_card
from reelfeed.training.forecast.fitting import fit, room_bytes
from reelfeed.training.forecast.largest_batch import LargestBatch
from reelfeed.training.forecast.memory import MemoryModel, Savings
from reelfeed.training.meters import training_flops
from reelfeed.training.options import Options
from reelfeed.training.settings import DEFAULT_STEPS

# What the range of the time assumes: its fast end, then its slow end.
_SHARES_OF_PEAK = (0.6, 0.25)
_UPLOAD_BYTES_PER_SECOND = (25e9, 6e9)


class UntraceableError(ReelfeedError):
    """A denoiser that cannot run on hollow weights."""


@dataclasses.dataclass(frozen=True)
class Target:
    """The GPUs that a run is meant for."""

    world_size: int
    dtype: torch.dtype
    card: Card | None
    gpu_gb: float | None

    @classmethod
    def of(
        cls, options: Options, device: torch.device, world_size: int, card: Card | None = None
    ) -> "Target":
        """The named card, else this machine's. Without either, one that has bf16."""
        launch, precision = options.launch, options.denoiser.precision
        own_gb = None
        if card is None and device.type == "cuda":
            card, own_gb = find_card(torch.cuda.get_device_name(device)), capacity_bytes(device) / 2**30
        elif precision == "auto":
            precision = "fp16" if card and not card.has_bf16 else "bf16"
        gpu_gb = launch.gpu_gb or own_gb or (card.memory_gb if card else launch.fit_gb)
        return cls(world_size, compute_dtype(precision, device), card, gpu_gb)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Forecast:
    """docs/memory.md describes the fields, which are those of `train --dry-run --json`."""

    steps: int
    steps_done: int
    steps_per_epoch: int
    cache_bytes: int | None
    output_bytes: int
    largest_batch: str
    gpu_bytes: int
    host_bytes: int
    gpu_gb: float | None
    fits: bool | None
    flags: list[str]
    gpu: str | None
    calculated_seconds: tuple[float, float] | None
    notes: list[str]

    def memory_lines(self) -> list[str]:
        lines = [f"--fit chose: {' '.join(self.flags)}"] if self.flags else []
        gpu = f"GPU memory: {self.gpu_bytes / 1e9:.3g} GB at the peak, for {self.largest_batch}."
        if self.gpu_gb:
            gpu += (
                f" That {'fits' if self.fits else 'does not fit'} a GPU of {self.gpu_gb:.3g} GB, where "
                f"tensors may take {room_bytes(self.gpu_gb) / 1e9:.3g} GB."
            )
        return [*lines, gpu, f"Host memory: about {self.host_bytes / 1e9:.3g} GB.", *self.notes]


class Forecaster:
    """Making it is quick, and checks the batch size and the LoRA. `forecast` takes some seconds."""

    def __init__(
        self,
        model: Model,
        samples: BaseDataset,
        options: Options,
        target: Target,
        checkpoint: Path | None,
        steps_done: int,
    ) -> None:
        self._model, self._samples, self._target, self._steps_done = model, samples, target, steps_done
        self.options, self.chosen = options, dict[str, Any]()
        self._schedule: Schedule = schedule_of(samples, options.schedule, options.values["max_latent_frames"])
        self._batch = LargestBatch.of(samples, self._schedule, model.spec)
        self._memory = MemoryModel(model, options, target.dtype, target.world_size, self._batch, checkpoint)
        train = options.train
        self._steps = train.steps or DEFAULT_STEPS
        if train.epochs:
            self._steps = self._schedule.count_steps(range(train.epochs))

    @property
    def cache_bytes(self) -> int | None:
        """Of the whole cache, if this run is to encode it."""
        if not isinstance(self._samples, rf.Plan) or self.options.train.from_pixels:
            return None
        settings = self.options.encode
        factor = (1 + (settings.cache_dtype == "float32")) * (1 + (settings.posterior == "sample"))
        return factor * (self._samples.expected_cache_bytes() or 0)

    @property
    def output_bytes(self) -> int:
        """Of checkpoints and final weights at their most. An old checkpoint goes once a new one is whole."""
        settings, memory = self.options.output, self._memory
        if not settings.save:
            return 0
        interval = settings.checkpoint_every or self._steps
        count = min(settings.keep_checkpoints + 1, -(-self._steps // interval))
        final_bytes = memory.weights_bytes * (1 + (self.options.train.method == "lora"))
        finished_bytes = min(count, settings.keep_checkpoints) * memory.checkpoint_bytes + final_bytes
        return max(count * memory.checkpoint_bytes, finished_bytes)

    def forecast(self) -> Forecast:
        """First applies `fit`, if it is set, to `options`."""
        try:
            if self.options.launch.fit:
                self._fit()
            savings = Savings.of(self.options, self._memory.num_blocks)
            gpu_bytes = self._memory.gpu_bytes(savings)
        except (RuntimeError, AssertionError) as error:
            raise UntraceableError(
                f"The memory of {self._model.family} cannot be worked out, because its denoiser does not run "
                f"on tensors that have only shapes ({str(error).partition(chr(10))[0]}). Leave out --dry-run "
                "and --fit: a real run tries its largest batch first."
            ) from error
        host_bytes, gpu_gb, card = self._memory.host_bytes(savings), self._target.gpu_gb, self._target.card
        return Forecast(
            steps=self._steps,
            steps_done=self._steps_done,
            steps_per_epoch=self._schedule.count_steps(range(1)),
            cache_bytes=self.cache_bytes,
            output_bytes=self.output_bytes,
            largest_batch=str(self._batch),
            gpu_bytes=gpu_bytes,
            host_bytes=host_bytes,
            gpu_gb=gpu_gb,
            fits=None if gpu_gb is None else gpu_bytes <= room_bytes(gpu_gb),
            flags=[word for name, value in self.chosen.items() for word in _as_flag(name, value)],
            gpu=card.name if card else None,
            calculated_seconds=self._seconds(savings),
            notes=self._notes(host_bytes),
        )

    def _fit(self) -> None:
        card_gb = self.options.launch.fit_gb or self._target.gpu_gb
        if card_gb is None:
            raise SettingsError("--fit auto finds no CUDA device to measure. Give a size, as in --fit 24.")
        tokens = np.array([self._model.spec.num_tokens(*shape) for shape in self._batch.shapes])
        share = self._attention_flops(tokens).sum() / self._model.spec.flops(tokens).sum()
        self.chosen = fit(self._memory, self.options, card_gb, host_memory().total_bytes, share)
        self.options = Options(self.options.given | self.chosen)

    def _attention_flops(self, tokens: Any) -> Any:
        return self._model.spec.cost.per_token_squared * np.square(tokens, dtype=np.float64)

    def _seconds(self, savings: Savings) -> tuple[float, float] | None:
        """For the steps that are left. Copying offloaded blocks overlaps computing, so the slower counts."""
        card, model = self._target.card, self._model
        peak_tflops = self.options.launch.peak_tflops or (card.peak_tflops if card else None)
        if peak_tflops is None or model.name.startswith("tiny:"):
            return None
        epoch, tokens = self._schedule.epoch(0), self._schedule.mixture.tokens
        is_lora = self.options.train.method == "lora"
        flops = np.array([training_flops(model, each, is_lora) for each in tokens[:, None]])  # by bucket
        redone = model.spec.flops(tokens) - savings.keep_attention * self._attention_flops(tokens)
        flops += redone * savings.num_recomputed / self._memory.num_blocks
        by_batch = epoch.batches.reduce(np.add, flops[epoch.batches.seats])
        by_batch *= len(self.options.sigma_ranges(model)) / self.options.launch.sequence_ranks
        num_groups = self._target.world_size // self.options.launch.sequence_ranks
        num_epochs = max(0, self._steps - self._steps_done) / epoch.num_steps

        def seconds(share_of_peak: float, bytes_per_second: float) -> float:
            copying = 2 * self._memory.offloaded_bytes(savings) / bytes_per_second
            epoch_seconds = np.maximum(by_batch / (share_of_peak * peak_tflops * 1e12), copying).sum()
            return float(epoch_seconds * num_epochs / min(num_groups, epoch.batches_per_step))

        fast, slow = map(seconds, _SHARES_OF_PEAK, _UPLOAD_BYTES_PER_SECOND)
        return fast, slow

    def _notes(self, host_bytes: int) -> list[str]:
        options, total_bytes = self.options, host_memory().total_bytes
        notes = []
        if self.chosen.get("fp8_base"):
            notes.append(
                "--fit chose fp8, which rounds the frozen weights. Without it, the run would be too large "
                f"for the GPU, or for this machine's {total_bytes / 1e9:.0f} GB of host memory."
            )
        if host_bytes > total_bytes:
            notes.append(f"Warning: this machine has only {total_bytes / 1e9:.0f} GB of host memory.")
        if options.launch.compile:
            notes.append("GPU memory is worked out for blocks that are not compiled.")
        if options.train.from_pixels:
            notes.append(
                "GPU memory leaves out the VAE and the text encoder, which --from-pixels keeps there."
            )
        return notes


def _as_flag(name: str, value: float | bool) -> list[str]:
    flag = "--" + name.replace("_", "-")
    if isinstance(value, bool):
        return [flag] * value
    return [flag, f"{value:g}"] if value or name == "recompute" else []
