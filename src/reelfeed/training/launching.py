"""Setting a run up, new or resumed, with one large model in memory at a time."""

import contextlib
import dataclasses
import json
import logging
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Self

import filelock
import numpy as np
import torch

import reelfeed as rf
from reelfeed import storage
from reelfeed.api.survey import schedule_of
from reelfeed.denoisers.blocks import attention_kernel
from reelfeed.denoisers.loading import trained_weights
from reelfeed.denoisers.precision import compute_dtype
from reelfeed.devices import capping_memory, choose_device, describe_device
from reelfeed.diffusion.objective import Denoising
from reelfeed.editing.objective import EditDenoising
from reelfeed.errors import ReelfeedError, SettingsError
from reelfeed.families import Model
from reelfeed.families.registry import is_full_size
from reelfeed.generation.generator import PromptSampler, read_request
from reelfeed.planning import BaseDataset
from reelfeed.training import preflight
from reelfeed.training.checkpoints import load_checkpoint
from reelfeed.training.data import DataRef, DataSource
from reelfeed.training.experts import load_experts
from reelfeed.training.faults import explaining_faults
from reelfeed.training.forecast.cards import Card
from reelfeed.training.forecast.forecaster import Forecast, Forecaster, Target, UntraceableError
from reelfeed.training.forecast.largest_batch import LargestBatch
from reelfeed.training.loaders import FixedSamples, count_steps, resume_loader, training_loader
from reelfeed.training.loop import Loop, TrainResult
from reelfeed.training.options import Options
from reelfeed.training.parallel.dims import ParallelDims, require_divisors
from reelfeed.training.pixels import BatchEncoder
from reelfeed.training.state import RunState, list_checkpoints
from reelfeed.training.steps import TrainStep
from reelfeed.workers import Ranks

_log = logging.getLogger(__name__)


@Ranks.together(distributed=True)
def train(
    data: str | os.PathLike[str],
    model: str | os.PathLike[str],
    output: str | os.PathLike[str],
    cache: str | os.PathLike[str] | None = None,
    *,
    on_plan: Callable[[rf.Plan], None] = lambda plan: None,
    **options: Any,
) -> TrainResult:
    """What `reelfeed train` does, with its flags as keywords. Under torchrun, every rank makes this call.

    `on_plan` sees the plan, and so each file's fate, before anything is encoded.
    """
    run = _Run.read(data, model, output, cache, on_plan, options)
    launch = run.source.options.launch
    device = choose_device(run.source.options.encode.device, needs_gpu=is_full_size(run.source.model))
    dims = ParallelDims.join(device, launch)
    dims.ranks.require_same(str(run.checkpoint), "checkpoints in the output folder, which they must share")
    run = run.for_world(dims.data_world_size)
    with (
        capping_memory(device, launch.memory_cap_gb),
        _sole_writer(run.source.output, dims),
        explaining_faults(),
    ):
        _log.info("Device: %s.", describe_device(device))
        return _prepare(run, dims).run()


def dry_run(
    data: str,
    model: str,
    output: str,
    cache: str | None = None,
    *,
    card: Card | None = None,
    world_size: int = 1,
    on_plan: Callable[[rf.Plan], None] = lambda plan: None,
    on_forecast: Callable[[Forecast], None] = lambda forecast: None,
    **options: Any,
) -> Forecast:
    """Makes the checks that `train` makes before it encodes. It reads no weights, and writes nothing.

    `on_forecast` sees the result before the disk is checked, so that a full one does not hide it.
    """
    run = _Run.read(data, model, output, cache, on_plan, options)
    launch = run.source.options.launch
    require_divisors(launch, world_size)
    run = run.for_world(world_size // launch.sequence_ranks)
    # The run may be meant for a GPU that this machine lacks.
    device = choose_device(run.source.options.encode.device if torch.cuda.is_available() else "cpu")
    if launch.memory_cap_gb and not launch.gpu_gb:
        run = run.with_options(gpu_gb=launch.memory_cap_gb * 1e9 / 2**30)
    target = Target.of(run.source.options, device, world_size, card)
    _, ref, forecaster = run.check(target, device)
    forecast = forecaster.forecast()
    on_forecast(forecast)
    run.check_disk(forecaster, ref)
    return forecast


@dataclasses.dataclass(frozen=True)
class _Run:
    """What was asked for, and what the output folder holds of it."""

    source: DataSource
    checkpoint: Path | None
    before: RunState | None

    @classmethod
    def read(
        cls,
        data: str | os.PathLike[str],
        model: str | os.PathLike[str],
        output: str | os.PathLike[str],
        cache: str | os.PathLike[str] | None,
        on_plan: Callable[[rf.Plan], None],
        options: dict[str, Any],
    ) -> Self:
        if storage.is_remote(os.fspath(output)):
            raise SettingsError(f"The output {output} is a URL. Name a folder that every rank can reach.")
        folder, loaded = Path(storage.absolute(output)), rf.families.load(model)
        checkpoint = max(list_checkpoints(folder), default=None)
        before = RunState.read(checkpoint) if checkpoint else None
        chosen = Options.resuming(options, before.options) if before else Options(options)
        chosen.check_model(loaded)
        _refuse_wrong_folder(folder, loaded, before)
        source = DataSource(
            data=os.fspath(data),
            cache=None if cache is None else os.fspath(cache),
            output=folder,
            model=loaded,
            options=chosen,
            on_plan=on_plan,
        )
        source.protect_data()
        return cls(source, checkpoint, before)

    @property
    def takes_data_as_it_is(self) -> bool:
        return not self.before or self.source.options.launch.new_data

    def with_options(self, **changes: Any) -> Self:
        options = Options(self.source.options.given | changes)
        return dataclasses.replace(self, source=dataclasses.replace(self.source, options=options))

    def for_world(self, data_world_size: int) -> Self:
        return self.with_options(**self.source.options.for_world(data_world_size).given)

    def check(self, target: Target, device: torch.device) -> tuple[BaseDataset, DataRef, Forecaster]:
        """Finds the samples, and refuses all that can be seen to fail without weights."""
        source, before = self.source, self.before
        model, options = source.model, source.options
        preflight.check_tools(options, device, target.dtype)
        preflight.check_denoisers(model, options)
        samples, ref = (source.find if self.takes_data_as_it_is else source.reopen)(
            before.data if before else {}
        )
        if options.sample.has_prompts:
            read_request(model, options.sample, _commonest_size(samples))
        if options.sample.has_prompts or isinstance(samples, rf.Plan):
            preflight.check_encoders(model)
        options = options.for_sources(samples.is_editing)
        forecaster = Forecaster(
            model, samples, options, target, self.checkpoint, before.step if before else 0
        )
        return samples, ref, forecaster

    def check_disk(self, forecaster: Forecaster, ref: DataRef) -> None:
        needs = {self.source.output / "checkpoints": forecaster.output_bytes}
        if forecaster.cache_bytes and not storage.is_remote(ref["cache"]):
            needs[Path(ref["cache"])] = forecaster.cache_bytes
        preflight.check_disk(needs)


def _check_memory(forecaster: Forecaster, model: Model, dims: ParallelDims) -> Options:
    """The run's options with what `fit` chose. Refuses a run whose tensors alone exceed the card."""
    launch = forecaster.options.launch
    is_worth_it = dims.device.type == "cuda" and (is_full_size(model) or launch.memory_cap_gb)
    if not (launch.fit or launch.gpu_gb or is_worth_it):
        return forecaster.options
    try:
        forecast = forecaster.forecast()
    except UntraceableError:
        if launch.fit:
            raise
        return forecaster.options
    for line in forecast.memory_lines():
        _log.info("%s", line)
    if forecast.gpu_gb and forecast.gpu_bytes > forecast.gpu_gb * 2**30 and not launch.compile:
        raise ReelfeedError(
            f"The GPU would run out of memory: {forecast.largest_batch} takes "
            f"{forecast.gpu_bytes / 1e9:.3g} GB, and it has {forecast.gpu_gb * 2**30 / 1e9:.3g} GB. "
            f"{'Lower' if launch.fit else 'Add --fit auto, or lower'} the batch, the resolution or the "
            "frames."
        )
    # Machines that differ might choose differently, and fp8 changes the model.
    chosen = dims.ranks.from_first(json.dumps(forecaster.chosen).encode())
    return Options(forecaster.options.given | json.loads(chosen))


def _prepare(run: _Run, dims: ParallelDims) -> Loop:
    source, checkpoint, before, model = run.source, run.checkpoint, run.before, run.source.model
    # Unlike a dry run, this one stays on the device that it has, even the CPU.
    dtype = compute_dtype(source.options.denoiser.precision, dims.device)
    target = dataclasses.replace(Target.of(source.options, dims.device, dims.ranks.world_size), dtype=dtype)
    samples, ref, forecaster = run.check(target, dims.device)
    options = _check_memory(forecaster, model, dims)
    attention_kernel(options.launch.attention, dtype, dims.device)
    preflight.check_compiling(options, dims.device)
    if dims.is_first:
        run.check_disk(forecaster, ref)
    del forecaster
    if run.takes_data_as_it_is:
        samples, ref = source.encode(samples, ref)

    loader, num_steps = training_loader(samples, options, dims), count_steps(samples, options, dims)
    if before:
        if num_steps < before.step:
            raise SettingsError(
                f"The run in {source.output} is at step {before.step}, past the {num_steps} asked for. "
                "Raise steps, or choose another output folder."
            )
        _log.info("Resuming after step %d of %d.", before.step, num_steps)
        resume_loader(loader, before.loader, may_restart=options.launch.new_data)

    sampler = None
    if options.sample.has_prompts:
        sampler = PromptSampler(model, options.sample, _commonest_size(samples), dims.device)
    experts = load_experts(model, options, dims, checkpoint)
    encoder = BatchEncoder(model, options.encode, dims.device) if options.train.from_pixels else None
    train_step = TrainStep(
        model, experts, options, dims, EditDenoising if samples.is_editing else Denoising, encoder
    )
    state = RunState(
        step=before.step if before else 0,
        model=model.name,
        family=model.family,
        base_digests={expert.name: expert.base_digest for expert in experts},
        options=options.to_remember(),
        data=ref,
        loader=loader.state_dict(),
        grad_scaler={},
        loss_before=before.loss_before if before else None,
    )
    if before and checkpoint:
        if before.base_digests != state.base_digests:
            raise SettingsError(
                f"This run cannot resume: model {model.name}, or its denoiser_file, has other weights than "
                f"{before.model} had. Name the same ones, or choose another output folder."
            )
        load_checkpoint(checkpoint, experts)
        if before.grad_scaler:  # It is empty if the run comes from a card that has bf16.
            train_step.scaler.load_state_dict(before.grad_scaler)
    dims.ranks.wait()  # Loading may outlast the timeout of a collective on the device.
    if dims.device.type != "cpu" and state.step < num_steps:
        largest = LargestBatch.of(
            samples, schedule_of(samples, options.schedule, options.values["max_latent_frames"]), model.spec
        )
        _log.info("Trying the largest batch first: %s.", largest)
        train_step.rehearse(largest.make(model.spec, dims.device))
    return Loop(
        output=source.output,
        model=model,
        options=options,
        dims=dims,
        experts=experts,
        train_step=train_step,
        loader=loader,
        fixed_samples=FixedSamples(samples, options, dims) if options.output.eval_samples else None,
        sampler=sampler,
        state=state,
        num_steps=num_steps,
    )


def _refuse_wrong_folder(folder: Path, model: Model, before: RunState | None) -> None:
    if before and before.family != model.family:
        raise SettingsError(
            f"This run cannot resume: model was {before.model} and is now {model.name}. "
            "Undo that change, or choose another output folder."
        )
    for expert in () if before else model.experts:
        if weights := trained_weights(folder, model, expert):
            raise SettingsError(
                f"{folder} holds no checkpoint to resume, and a new run would replace {weights}. "
                "Choose another output folder; init_lora starts from an existing LoRA."
            )


@contextlib.contextmanager
def _sole_writer(folder: Path, dims: ParallelDims) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(folder / ".lock", blocking=False)
    try:
        held = lock.acquire() if dims.is_first else contextlib.nullcontext()
    except filelock.Timeout:
        raise ReelfeedError(
            f"Another run is writing to {folder}. Stop it, or choose another output folder."
        ) from None
    with held:
        yield


def _commonest_size(samples: BaseDataset) -> tuple[int, int, int]:
    frames, height, width = samples.buckets[np.bincount(samples.bucket_ids).argmax()].tolist()
    return frames, height, width
