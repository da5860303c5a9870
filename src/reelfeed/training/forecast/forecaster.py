"""What a run will take, worked out before any weight is read: steps, disk, memory and time."""

import dataclasses
import functools
from pathlib import Path
from typing import Any

import numpy as np
import torch

import reelfeed as rf
from reelfeed.api.outlook import Outlook
from reelfeed.api.several import Mix
from reelfeed.denoisers.loading import can_stream
from reelfeed.denoisers.precision import compute_dtype
from reelfeed.devices import host_memory, room_bytes
from reelfeed.errors import ReelfeedError
from reelfeed.families import Model
from reelfeed.training.cards import Card, find_card
from reelfeed.training.forecast.fitting import fit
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
    host_bytes: int

    @classmethod
    def of(
        cls,
        options: Options,
        device: torch.device,
        world_size: int,
        card: Card | None = None,
        host_gb: float | None = None,
    ) -> "Target":
        """The named card, else this machine's. Without either, one that has bf16."""
        launch, precision = options.launch, options.denoiser.precision
        card_gb = card.memory_gb if card else None
        if card is None and device.type == "cuda":
            card = find_card(torch.cuda.get_device_name(device))
            card_gb = torch.cuda.get_device_properties(device).total_memory / 2**30
        elif precision == "auto":
            precision = "fp16" if card and not card.has_bf16 else "bf16"
        gpu_gb = launch.gpu_gb or min(filter(None, (card_gb, launch.memory_cap_gb)), default=None)
        if options.denoiser.fit:
            gpu_gb = gpu_gb or options.denoiser.fit_gb(None)
        host_bytes = int(host_gb * 2**30) if host_gb else host_memory().total_bytes
        return cls(world_size, compute_dtype(precision, device), card, gpu_gb, host_bytes)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Forecast:
    """What a run will take. These are also the fields of `train --dry-run --json`.

    Attributes:
        steps: Optimizer steps of the whole run.
        steps_done: Those in the newest checkpoint.
        steps_per_epoch: Those in one pass over the data.
        cache_bytes: The size of the cache, or None if the run encodes nothing.
        output_bytes: The most that checkpoints and final weights take at one time.
        largest_batch: The batch that takes the most memory, in words.
        gpu_bytes: The peak of a step on each GPU.
        host_bytes: An estimate for one machine. Files that are only mapped into memory do not count.
        gpu_gb: The card's size, if one is known.
        fits: Whether `gpu_bytes` is within 90% of that size.
        flags: What `fit` chose, as words for a command line.
        gpu: The card's name, if one is known.
        calculated_seconds: The shortest and the longest time for the steps that are left.
        notes: Warnings, and sentences on what the figures leave out.
    """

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

    def _memory_lines(self) -> list[str]:
        lines = [f"`fit` chose: {' '.join(self.flags)}"] if self.flags else []
        if self.flags == ["--recompute", "0"]:
            lines[0] += ", because no memory needs to be saved."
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
        mix: Mix,
        options: Options,
        target: Target,
        checkpoint: Path | None,
        steps_done: int,
        position: tuple[int, int] = (0, 0),
    ) -> None:
        """`position` is the epoch in which the run goes on, and the steps that it has done of that."""
        self._model, self._mix, self._target, self._steps_done = model, mix, target, steps_done
        self.options, self.chosen = options, dict[str, Any]()
        self._outlook = Outlook(mix, options.schedule, options.editing)
        self._batch = self._outlook.largest_batch(model.spec)
        self._checkpoint = checkpoint
        if can_stream(model):
            _ = self._memory
        train = options.train
        self.steps = train.steps or DEFAULT_STEPS
        if train.epochs:
            # After a change in mid-epoch this is an estimate, since only the loader knows what is left.
            behind = self._outlook.count_steps(position[0]) + position[1]
            behind = min(behind, self._outlook.count_steps(position[0] + 1) - 1)
            self.steps = steps_done + self._outlook.count_steps(train.epochs) - behind

    @functools.cached_property
    def _memory(self) -> MemoryModel:
        target = self._target
        return MemoryModel(
            self._model, self.options, target.dtype, target.world_size, self._batch, self._checkpoint
        )

    @property
    def cache_bytes(self) -> int | None:
        """Of the whole cache, if this run is to encode it."""
        plans = [each for each in self._mix.datasets if isinstance(each, rf.Plan)]
        if not plans or self.options.train.from_pixels:
            return None
        settings = self.options.encode
        factor = (1 + (settings.cache_dtype == "float32")) * (1 + (settings.posterior == "sample"))
        return factor * sum(plan.expected_cache_bytes() or 0 for plan in plans)

    @property
    def output_bytes(self) -> int:
        """Of checkpoints and final weights at their most. An old checkpoint goes once a new one is whole."""
        settings = self.options.output
        if not settings.save or not can_stream(self._model):
            return 0
        memory = self._memory
        interval = settings.checkpoint_every or self.steps
        count = min(settings.keep_checkpoints + 1, -(-self.steps // interval))
        final_bytes = memory.lora_files_bytes or memory.weights_bytes
        finished_bytes = min(count, settings.keep_checkpoints) * memory.checkpoint_bytes + final_bytes
        saves_left = -(-self.steps // interval) - self._steps_done // interval
        kept_bytes = memory.lora_files_bytes * saves_left * (self._steps_done < self.steps)
        if self._checkpoint:  # Earlier launches may have saved at another interval, and in another type.
            folders = (self._checkpoint.parents[1] / name for name in ("loras", "branches"))
            kept_bytes += sum(file.stat().st_size for each in folders for file in each.rglob("*.safetensors"))
        return max(count * memory.checkpoint_bytes, finished_bytes) + kept_bytes

    def forecast(self) -> Forecast:
        """First applies `fit`, if it is set, to `options`."""
        try:
            if self.options.denoiser.fit:
                self._fit()
            savings = Savings.of(self.options, self._memory.num_blocks)
            gpu_bytes = self._memory.gpu_bytes(savings)
        except (RuntimeError, AssertionError, AttributeError) as error:
            raise UntraceableError(
                f"The memory of {self._model.family} cannot be worked out, because its denoiser does not run "
                f"on tensors that have only shapes ({str(error).partition(chr(10))[0]}). Leave out the dry "
                "run and `fit`: a real run tries its largest batch first."
            ) from error
        host_bytes, gpu_gb, card = self._memory.host_bytes(savings), self._target.gpu_gb, self._target.card
        return Forecast(
            steps=self.steps,
            steps_done=self._steps_done,
            steps_per_epoch=self._outlook.count_steps(1),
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
        card_gb = self.options.denoiser.fit_gb(self._target.gpu_gb)
        tokens = np.array([self._model.spec.num_tokens(*shape) for shape in self._batch.shapes])
        share = self._attention_flops(tokens).sum() / self._model.spec.flops(tokens).sum()
        self.chosen = fit(self._memory, self.options, card_gb, self._target.host_bytes, share)
        self.options = self.options.replace(**self.chosen)

    def _attention_flops(self, tokens: Any) -> Any:
        return self._model.spec.cost.per_token_squared * np.square(tokens, dtype=np.float64)

    def _seconds(self, savings: Savings) -> tuple[float, float] | None:
        """For the steps that are left. Copying offloaded blocks overlaps computing, so the slower counts."""
        card, model = self._target.card, self._model
        peak_tflops = self.options.launch.peak_tflops or (card.peak_tflops if card else None)
        if peak_tflops is None or model.name.startswith("tiny:"):
            return None

        def flops(tokens: Any) -> Any:
            useful = [
                training_flops(model, each, self.options.train.method != "full") for each in tokens[:, None]
            ]
            redone = model.spec.flops(tokens) - savings.keep_attention * self._attention_flops(tokens)
            return useful + redone * savings.num_recomputed / self._memory.num_blocks

        by_batch = self._outlook.sum_by_batch(flops)
        by_batch *= len(self.options.sigma_ranges(model)) / self.options.launch.sequence_ranks
        num_groups = self._target.world_size // self.options.launch.sequence_ranks
        num_epochs = max(0, self.steps - self._steps_done) / self._outlook.count_steps(1)

        def seconds(share_of_peak: float, bytes_per_second: float) -> float:
            copying = 2 * self._memory.offloaded_bytes(savings) / bytes_per_second
            epoch_seconds = np.maximum(by_batch / (share_of_peak * peak_tflops * 1e12), copying).sum()
            return float(
                epoch_seconds * num_epochs / min(num_groups, self.options.schedule.batches_per_step or 1)
            )

        fast, slow = map(seconds, _SHARES_OF_PEAK, _UPLOAD_BYTES_PER_SECOND)
        return fast, slow

    def _notes(self, host_bytes: int) -> list[str]:
        options, total_bytes = self.options, self._target.host_bytes
        notes = []
        if self.chosen.get("fp8_base"):
            notes.append(
                "`fit` chose fp8, which rounds the frozen weights. Without it, the run would be too large "
                f"for the GPU, or for the host's {total_bytes / 2**30:.0f} GB of memory."
            )
        if host_bytes > total_bytes:
            notes.append(f"Warning: the host has only {total_bytes / 2**30:.0f} GB of memory.")
        if (
            options.launch.recompute is not None
            and options.denoiser.offload_blocks > options.launch.recompute + 0.01
        ):
            notes.append("Offloaded blocks are recomputed too, whatever `recompute` says.")
        if options.launch.compile:
            notes.append("GPU memory is worked out for blocks that are not compiled.")
        if options.train.from_pixels:
            notes.append(
                "GPU memory leaves out the VAE and the text encoder, which `from_pixels` keeps there."
            )
        return notes


def _as_flag(name: str, value: float | bool) -> list[str]:
    flag = "--" + name.replace("_", "-")
    if isinstance(value, bool):
        return [flag] * value
    return [flag, f"{value:g}"] if value or name == "recompute" else []
