"""The training loop."""

import contextlib
import dataclasses
import json
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

import reelfeed as rf
from reelfeed.denoisers import loading as denoisers
from reelfeed.denoisers.precision import compute_dtype
from reelfeed.denoisers.settings import DenoiserSettings
from reelfeed.devices import release_memory
from reelfeed.families import Batch, Model
from reelfeed.generation.generator import PromptSampler, Sampled
from reelfeed.training.checkpoints import CheckpointWriter, RunState, save_weights
from reelfeed.training.experts import TrainedDenoiser, evaluating
from reelfeed.training.faults import deferring_signals, not_finite, require_finite_weights
from reelfeed.training.history import list_branches
from reelfeed.training.loaders import FixedSamples
from reelfeed.training.loras import kept_loras
from reelfeed.training.meters import StepMeter, known_peak_tflops
from reelfeed.training.metrics import MetricsLog
from reelfeed.training.optimizer import learning_rate
from reelfeed.training.options import Options
from reelfeed.training.parallel.dims import ParallelDims
from reelfeed.training.recording import PAGE_FILE, Recorder
from reelfeed.training.steps import BatchLoss, TrainStep

# Passed round as a signal is, so that all ranks stop in one step. Saving then raises the cause.
_WRITE_FAILED = 255
_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainResult:
    """How a call of `train` ended.

    Attributes:
        step: Optimizer steps done, those of earlier launches included.
        loss_before: The loss on fixed noise before the first step, or as of the last change to the data or
            to the loss. None with `eval_samples=0`.
        loss_after: The same after the last step.
        weights: The folder with the final weights, if they were written.
        stop_signal: The signal that stopped the run early, at a checkpoint.
        best_step: The saved step with the lowest held-out loss, since the last change to the data or to the
            loss. None without `holdout`.
        best_loss: That loss.
        loras: The LoRA for ComfyUI of the best step, or else of the last. Two experts have a file each, high
            noise first.
        page: The page that shows the run.
    """

    step: int
    loss_before: float | None
    loss_after: float | None
    weights: Path | None
    stop_signal: int | None
    best_step: int | None = None
    best_loss: float | None = None
    loras: tuple[Path, ...] = ()
    page: Path | None = None


@dataclasses.dataclass(kw_only=True)
class Loop:
    output: Path
    model: Model
    options: Options
    dims: ParallelDims
    experts: list[TrainedDenoiser]
    train_step: TrainStep
    loader: rf.Loader
    fixed_samples: FixedSamples | None
    sampler: PromptSampler | None
    state: RunState
    """As of the newest checkpoint, or the start."""
    num_steps: int
    branch_step: int

    def run(self) -> TrainResult:
        saves, ranks, step = self.options.output.save, self.dims.ranks, self.state.step
        lacks_baseline = self.state.loss_before is None and step < self.num_steps
        loss_now = self._evaluate() if lacks_baseline or step == self.num_steps else None
        folder = self.output if saves else None
        with Recorder(folder, self.model.name, self.loader, self.dims, step, self.num_steps) as recorder:
            if lacks_baseline and self.fixed_samples:
                self.state = dataclasses.replace(self.state, loss_before=loss_now)
                recorder.note(step, **{self.fixed_samples.metric: loss_now})
            step, loss_now, stop_signal = self._train(recorder, loss_now)
            if not stop_signal:
                self._sample(step, recorder)
        is_finished = step == self.num_steps
        best_step, best_loss = json.loads(ranks.from_first(json.dumps(recorder.best()).encode()))
        kept = kept_loras(self.output).get(best_step or step, []) if saves else []
        return TrainResult(
            step=step,
            loss_before=self.state.loss_before,
            loss_after=loss_now if is_finished else None,
            weights=folder if is_finished else None,
            stop_signal=None if is_finished else stop_signal,
            best_step=best_step,
            best_loss=best_loss,
            loras=tuple(filter(Path.is_file, kept)),
            page=folder / PAGE_FILE if folder else None,
        )

    def _train(self, recorder: Recorder, loss_now: float | None) -> tuple[int, float | None, int]:
        """Returns the step that it reached, the latest loss on fixed noise, and the signal that ended it."""
        settings, step, stop_signal = self.options.output, self.state.step, 0
        name = "-branch".join([self.output.name, *(last.name for last in list_branches(self.output)[-1:])])
        writer = CheckpointWriter(
            self.output, self.model, self.experts, self.dims.ranks, self.options, name, self.branch_step
        )
        with (
            deferring_signals() as signals,
            contextlib.closing(self.loader),
            self._metrics_log() as log,
            writer if settings.save else contextlib.nullcontext(),
        ):
            if step == 0 and settings.sample_every:
                self._sample(step, recorder)
            batches = iter(self.loader)
            while step < self.num_steps and not stop_signal:
                step += 1
                row, stop_signal, batch_losses, sample_losses = self._step(
                    step, batches, lambda: _WRITE_FAILED if writer.has_failed else max(signals, default=0)
                )
                if self.fixed_samples and self._is_evaluated(step, self.fixed_samples):
                    loss_now = row[self.fixed_samples.metric] = self._evaluate()
                if log:
                    log.write(row)
                if settings.save:
                    saves = bool(stop_signal) or self._is_due(step, settings.checkpoint_every)
                    recorder.add_step(row, batch_losses, sample_losses, is_due=saves)
                    if saves:
                        self._save(step, log, writer)
                if step < self.num_steps and not stop_signal and self._is_due(step, settings.sample_every):
                    self._sample(step, recorder)

            writer.wait()
            if step == self.num_steps and settings.save:
                save_weights(self.output, self.model, self.experts, self.dims.ranks, self.options, self.state)
        return step, loss_now, stop_signal

    def _step(
        self, step: int, batches: Iterator[Batch], stop_signal: Callable[[], int]
    ) -> tuple[dict[str, Any], int, list[BatchLoss], list[float]]:
        """The row of metrics, any rank's signal, and this rank's batches with their samples' losses."""
        rate = learning_rate(self.options, step, self.num_steps)
        peak_tflops = self.options.launch.peak_tflops or known_peak_tflops(self.dims.device)
        with self._profiling(step):
            meter = StepMeter(self.dims)
            losses = self.train_step.accumulate(batches, meter)
            with meter.computing():
                total_norm = self.train_step.update(rate)
            total = torch.stack([batch.weighted for batch in losses]).sum()
            figures = [torch.stack([total, total_norm]), *(batch.by_expert.flatten() for batch in losses)]
            loss, norm, *sample_losses = torch.cat(figures).tolist()  # The step's one wait for the device.
            measured, received = meter.finish(loss, stop_signal(), peak_tflops)
        grad_norm = _finite_or_none(norm)
        # In fp16, gradients overflow now and then: the scaler has skipped that update.
        if not math.isfinite(measured["loss"]) or (
            grad_norm is None and not self.train_step.scaler.is_enabled()
        ):
            what = "gradient" if math.isfinite(measured["loss"]) else "loss"
            raise not_finite(what, step, losses, self.loader, self.dims.ranks)
        row = {"step": step, "epoch": losses[0].ids["epoch"], "loss": measured.pop("loss")}
        return (
            row | {"learning_rate": rate, "grad_norm": grad_norm} | measured,
            received,
            losses,
            sample_losses,
        )

    def _is_due(self, step: int, interval: int) -> bool:
        return step == self.num_steps or (interval > 0 and step % interval == 0)

    def _is_evaluated(self, step: int, samples: FixedSamples) -> bool:
        """With held-out samples, each LoRA is measured too, so that any of them can be the best."""
        settings = self.options.output
        intervals = [settings.eval_every]
        if settings.save and settings.eval_every and samples.metric == "holdout_loss":
            intervals.append(settings.checkpoint_every)
        return any(self._is_due(step, interval) for interval in intervals)

    def _evaluate(self) -> float | None:
        return _finite_or_none(self.train_step.evaluate(self.fixed_samples)) if self.fixed_samples else None

    def _save(self, step: int, log: MetricsLog | None, writer: CheckpointWriter) -> None:
        require_finite_weights(step, self.experts, self.dims.ranks)  # The final weights are these too.
        if log:
            log.sync()
        self.state = dataclasses.replace(
            self.state,
            step=step,
            loader=self.loader.state_dict(),
            grad_scaler=self.train_step.scaler.state_dict(),
        )
        writer.save(self.state)

    def _sample(self, step: int, recorder: Recorder) -> None:
        if self.sampler:
            sample_during_run(self.sampler, self.experts, self.options.denoiser, self.dims, self.output, step)
            recorder.note(step, prompts=[request.prompt for request in self.sampler.requests])

    def _metrics_log(self) -> contextlib.AbstractContextManager[MetricsLog | None]:
        if not self.dims.is_first:
            return contextlib.nullcontext()
        world_size, config = self.dims.ranks.world_size, self.state.options
        return contextlib.closing(
            MetricsLog(self.output, self.options.output, self.state.step, self.num_steps, world_size, config)
        )

    @contextlib.contextmanager
    def _profiling(self, step: int) -> Iterator[None]:
        if step != self.options.launch.profile_step:
            yield
            return
        with torch.profiler.profile(record_shapes=True, profile_memory=True, with_stack=True) as profiler:
            yield
        path = self.output / "profiles" / f"step-{step:09}-rank-{self.dims.ranks.rank}.json"
        path.parent.mkdir(exist_ok=True)
        profiler.export_chrome_trace(str(path))
        _log.info("Profiler trace: %s", path)


def sample_during_run(
    sampler: PromptSampler,
    experts: Sequence[TrainedDenoiser],
    settings: DenoiserSettings,
    dims: ParallelDims,
    output: Path,
    step: int,
) -> None:
    """Collective. A sample that fails is a warning, unless it fails while the ranks share a denoiser."""
    model, device = sampler.model, dims.device
    is_shared = bool(dims.shard_mesh or dims.sequence_group)
    loaded: dict[str, nn.Module] = {}
    all_latents: list[Sampled] = []

    def load() -> None:
        loaded.update({expert.name: expert.denoiser for expert in experts})
        # An expert that is not trained passes through the device block by block, or is sharded too.
        guest = settings.replace(offload_blocks=float(not dims.shard_mesh))
        for name in model.experts.keys() - loaded.keys():
            loaded[name] = denoisers.load_frozen(
                model, name, guest, device, sampler.packs, shard_mesh=dims.shard_mesh
            )

    def denoise() -> None:
        with evaluating(experts):
            all_latents.extend(sampler.generate(loaded, compute_dtype(settings.precision, device)))

    def write() -> None:
        for number, (latents, request) in enumerate(zip(all_latents, sampler.requests, strict=True)):
            sampler.write(latents, output / "samples" / f"step-{step:09}-{number}{request.suffix}")

    def attempt(stage: Callable[[], None], is_mine: bool) -> bool:
        cause = ""
        try:
            if is_mine:
                stage()
        except Exception as error:
            if is_shared and stage is denoise:  # The other ranks are in the middle of a collective.
                raise
            cause = f"{type(error).__name__}: {error}"
        if failure := max(dims.ranks.gather(cause.encode(errors="replace"))):
            _log.warning("Warning: step %d has no sample, and training goes on. %s", step, failure.decode())
        return not failure

    takes_part = is_shared or dims.is_first
    is_denoised = attempt(load, takes_part) and attempt(denoise, takes_part)
    loaded.clear()
    release_memory(device)
    if is_denoised and not attempt(write, dims.is_first):
        release_memory(device)


def _finite_or_none(value: float) -> float | None:
    """JSON has no NaN."""
    return value if math.isfinite(value) else None
