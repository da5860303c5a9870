"""Setting a run up, new or resumed, with one large model in memory at a time."""

import contextlib
import dataclasses
import json
import logging
import math
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, Unpack

import filelock
import numpy as np
import torch

import reelfeed as rf
from reelfeed import storage
from reelfeed.api.outlook import BaseDataset, Outlook, is_cache
from reelfeed.denoisers.loading import can_offload, lora_path, trained_weights
from reelfeed.denoisers.precision import compute_dtype
from reelfeed.devices import (
    capping_memory,
    choose_device,
    describe_device,
    explaining_faults,
    parse_device_name,
    release_memory,
)
from reelfeed.diffusion.objective import Denoising, Objective
from reelfeed.editing.objective import EditDenoising
from reelfeed.errors import ReelfeedError, SettingsError
from reelfeed.families import Model
from reelfeed.families.registry import is_full_size, load_again, pinned_name
from reelfeed.generation.generator import PromptSampler, Request, read_requests
from reelfeed.progress import showing_messages
from reelfeed.settings import names_in_use, takes_options, warn_on_rank0, warning_only_of
from reelfeed.training import preflight
from reelfeed.training.blocks import attention_kernel
from reelfeed.training.cards import parse_card
from reelfeed.training.checkpoints import (
    RunState,
    list_checkpoints,
    load_checkpoint,
    reading_tensors,
    require_intact,
)
from reelfeed.training.data import DataRef, DataSource
from reelfeed.training.experts import load_experts
from reelfeed.training.forecast.forecaster import Forecast, Forecaster, Target, UntraceableError
from reelfeed.training.loaders import (
    BatchEncoder,
    FixedSamples,
    count_steps,
    made_up_batch,
    next_epoch,
    resume_loader,
    training_loader,
)
from reelfeed.training.loop import Loop, TrainResult
from reelfeed.training.options import SETTINGS_CLASSES, Options, with_trained_experts_file
from reelfeed.training.parallel.dims import ParallelDims, require_divisors
from reelfeed.training.shapes import kind_of_data
from reelfeed.training.steps import TrainStep
from reelfeed.workers import Ranks

if TYPE_CHECKING:
    from reelfeed._options import TrainOptions

PathLike = str | os.PathLike[str]

_FILES_LISTED = 100

_log = logging.getLogger(__name__)


@takes_options(*SETTINGS_CLASSES)
def train(
    data: storage.Data,
    model: PathLike,
    output: PathLike,
    cache: PathLike | None = None,
    *,
    objective: Objective | None = None,
    on_plan: Callable[[rf.Plan], None] | None = None,
    **options: "Unpack[TrainOptions]",
) -> TrainResult:
    """Encodes what the cache lacks and trains, or resumes, as `reelfeed train` does.

    Under torchrun, every rank makes this call. An interrupt ends it after the step, with a checkpoint.

    Args:
        data: Anything that `scan` reads, a cache, or `synthetic:` with shapes such as 81x480x832.
        model: A family's name, a hub id, a diffusers folder, `tiny:<family>` or `random:<family>`.
        output: The run's folder. If it holds a checkpoint, the run resumes.
        cache: The cache's folder or URL. Default: `cache/` in the output.
        objective: Your own loss, in place of the family's. `objective(denoiser, batch)` calls the denoiser
            once, under autocast, and returns one loss for each sample, of shape (B,). Besides the loader's
            keys, the batch has `sigma`, each sample's noise level of shape (B,), and three tensors that are
            shaped like the latents: the `noise`, the denoiser's input `noisy`, and the family's `target`. The
            loss must apply any mask of the batch itself, and is then multiplied by `loss_weighting`. Pass it
            again when you resume.
        on_plan: Is called with the plan before anything is encoded. Without it, the files that are
            skipped are logged as warnings.
    """
    with Ranks.together(distributed=True) as ranks, showing_messages(ranks.rank == 0):
        run = _Run.read(data, model, output, cache, objective, on_plan, options)
        launch = run.source.options.launch
        device = choose_device(run.source.options.encode.device, needs_gpu=is_full_size(run.source.model))
        dims = ParallelDims.join(device, launch)
        ranks.require_same(str(run.checkpoint), "checkpoints in the output folder, which they must share")
        run = run.for_world(dims.data_world_size)
        with (
            capping_memory(device, launch.memory_cap_gb),
            _sole_writer(run.source.output, dims),
            explaining_faults(),
            warning_only_of(run.asked),
        ):
            _log.info("Device: %s.", describe_device(device))
            result = _prepare(run, dims, objective).run()
        release_memory(device)  # In a notebook, the next call needs the room.
        return result


@takes_options(*SETTINGS_CLASSES)
def dry_run(
    data: storage.Data,
    model: PathLike,
    output: PathLike,
    cache: PathLike | None = None,
    *,
    gpu: str | None = None,
    world_size: int = 1,
    host_gb: float | None = None,
    objective: Objective | None = None,
    on_plan: Callable[[rf.Plan], None] | None = None,
    **options: "Unpack[TrainOptions]",
) -> Forecast:
    """Checks a run and says what it will take, as `reelfeed train --dry-run` does.

    It needs no GPU, reads no weights, and writes nothing.

    Args:
        data: As for `train`.
        model: As for `train`.
        output: As for `train`.
        cache: As for `train`.
        gpu: The name of the card to plan for, such as "RTX 4090". Default: this machine's.
        world_size: The number of GPUs to plan for.
        host_gb: The memory of the machine to plan for, in GB. Default: this machine's.
        objective: As for `train`. It is not called, so the forecast is that of the built-in loss.
        on_plan: As for `train`.
    """
    card = None if gpu is None else parse_card(str(gpu))
    for name, value in (("world_size", world_size), ("host_gb", 1 if host_gb is None else host_gb)):
        if not 1 <= value < 1e6:
            raise SettingsError(f"`{name}` must be from 1 to a million, not {value}.")
    run = _Run.read(data, model, output, cache, objective, on_plan, options)
    launch, device_name = run.source.options.launch, run.source.options.encode.device
    require_divisors(launch, world_size)
    run = run.for_world(world_size // launch.sequence_ranks)
    if device_name:
        parse_device_name(device_name)
    device = choose_device(
        device_name if torch.cuda.is_available() else "cpu"
    )  # It may be for another machine.
    target = Target.of(run.source.options, device, world_size, card, host_gb)
    if device.type != "cpu":
        attention_kernel(launch.attention, target.dtype, device)
    with warning_only_of(run.asked):
        _, ref, forecaster, _ = run.check(target, device, can_offload=True)
    forecast = forecaster.forecast()
    run.check_steps(forecast.steps)
    try:
        run.check_disk(forecaster, ref)
    except ReelfeedError as error:  # A full disk should not hide the rest.
        raise type(error)(str(error), *forecast._memory_lines()) from None
    return forecast


@dataclasses.dataclass(frozen=True)
class _Run:
    """What was asked for, and what the output folder holds of it."""

    source: DataSource
    checkpoint: Path | None
    before: RunState | None
    asked: Mapping[str, Any]
    """The options of this launch, without those that are remembered."""

    @classmethod
    def read(
        cls,
        data: storage.Data,
        model: PathLike,
        output: PathLike,
        cache: PathLike | None,
        objective: Objective | None,
        on_plan: Callable[[rf.Plan], None] | None,
        options: Mapping[str, Any],
    ) -> Self:
        if storage.is_remote(os.fspath(output)):
            raise SettingsError(f"The output {output} is a URL. Name a folder that every rank can reach.")
        if objective is not None and not callable(objective):
            raise SettingsError(
                f"objective must be a function of the denoiser and a batch, not {objective!r}."
            )
        folder = Path(storage.absolute(output))
        checkpoint = max(list_checkpoints(folder), default=None)
        before = RunState.read(checkpoint) if checkpoint else None
        loaded = load_again(model, before.model if before else "")
        if before and before.objective and objective is None:
            raise SettingsError(
                f"This run trains with its own objective, {before.objective}. Resume it from Python with "
                "that objective, or choose another output folder."
            )
        options = with_trained_experts_file(options, before.options if before else {})
        chosen = Options.resuming(options, before.options) if before else Options.of(options)
        chosen.check_model(loaded)
        _refuse_wrong_folder(folder, loaded, before)
        source = DataSource(
            data=storage.as_text(data),
            cache=None if cache is None else os.fspath(cache),
            output=folder,
            model=loaded,
            options=chosen,
            on_plan=on_plan or _warn_of_skipped,
        )
        source.protect_data()
        return cls(source, checkpoint, before, options)

    @property
    def takes_data_as_it_is(self) -> bool:
        return not self.before or self.source.options.launch.new_data

    def for_world(self, data_world_size: int) -> Self:
        options = self.source.options.for_world(data_world_size)
        return dataclasses.replace(self, source=dataclasses.replace(self.source, options=options))

    def check(
        self, target: Target, device: torch.device, can_offload: bool
    ) -> tuple[BaseDataset, DataRef, Forecaster, list[Request]]:
        """Finds the samples, and refuses all that can be seen to fail without weights."""
        source, before = self.source, self.before
        model, options = source.model, source.options
        preflight.check_tools(options, device, target.dtype)
        preflight.check_denoisers(model, options)
        if self.checkpoint:
            for expert in options.sigma_ranges(model):
                with reading_tensors(self.checkpoint, expert):
                    pass
        dataset, ref = (source.find if self.takes_data_as_it_is else source.reopen)(
            before.data if before else {}
        )
        requests = []
        if options.sample.has_prompts:
            requests = read_requests(model, options.sample, _commonest_size(dataset))
        if options.sample.has_prompts or isinstance(dataset, rf.Plan):
            preflight.check_encoders(model)
        options = options.for_data(dataset.is_editing)
        steps_done, position, is_changed = 0, (0, 0), False
        if before:
            steps_done, position = before.step, (before.loader["epoch"], before.loader["step_in_epoch"])
            is_changed = ref["fingerprint"] != before.data["fingerprint"]
            is_changed = is_changed or bool(options.changes(before.options, "data"))
        forecaster = Forecaster(model, dataset, options, target, self.checkpoint, steps_done, position)
        if is_changed and options.launch.new_data:
            self.require_a_step(forecaster.steps)
        self._explain_half_used(dataset)
        preflight.warn_of_unused_options(
            options.replace(balance_ranks=self.asked.get("balance_ranks")),  # The run's own is cut to a step.
            model,
            can_offload,
            **kind_of_data(source.data, is_cache(storage.absolute(source.data))),
            is_cache_remote=storage.is_remote(
                dataset.location if isinstance(dataset, rf.Cache) else ref.get("cache", "")
            ),
            is_fp32=target.dtype == torch.float32,
            world_size=target.world_size,
            steps_done=steps_done,
            num_steps=forecaster.steps,
        )
        return dataset, ref, forecaster, requests

    def _explain_half_used(self, dataset: BaseDataset) -> None:
        options = self.source.options
        count = options.schedule.batches_per_step or 1
        if options.optimizer.lr_scaling != "none" and options.schedule.batch_tokens and count > 1:
            _log.info(
                "Under `batch_tokens`, `lr_scaling` counts only `batches_per_step`, which is %d.", count
            )
        is_asked = self.asked.keys() & {"holdout", "eval_samples"}
        if is_asked and options.plan.holdout and not options.output.eval_samples and dataset.held_out.any():
            warn_on_rank0(
                "`holdout` keeps samples out of training, but with `eval_samples=0` no loss is measured on "
                "them."
            )

    def require_a_step(self, num_steps: int) -> None:
        if (before := self.before) and num_steps == before.step:
            has_epochs = self.source.options.train.epochs
            option, least = ("epochs", next_epoch(before.loader)) if has_epochs else ("steps", before.step)
            raise SettingsError(
                f"`new_data` takes up changes, but no step is left for them. Raise `{option}` above {least}."
            )

    def check_steps(self, num_steps: int) -> None:
        if self.before and num_steps < self.before.step:
            epochs = self.source.options.train.epochs
            asked, option = (f"{epochs} epochs", "epochs") if epochs else (num_steps, "steps")
            raise SettingsError(
                f"The run in {self.source.output} is at step {self.before.step}, past the {asked} asked "
                f"for. Raise `{option}`, or choose another output folder."
            )

    def check_disk(self, forecaster: Forecaster, ref: DataRef) -> None:
        needs = {self.source.output: forecaster.output_bytes}
        if forecaster.cache_bytes and not storage.is_remote(ref["cache"]):
            needs[Path(ref["cache"])] = forecaster.cache_bytes
        preflight.check_disk(needs)


def _check_memory(forecaster: Forecaster, model: Model, dims: ParallelDims) -> Options:
    """The run's options with what `fit` chose. Refuses a run whose tensors alone exceed the card."""
    launch, fit = forecaster.options.launch, forecaster.options.denoiser.fit
    is_worth_it = dims.device.type == "cuda" and (is_full_size(model) or launch.memory_cap_gb)
    if not (fit or launch.gpu_gb or is_worth_it):
        return forecaster.options
    try:
        forecast = forecaster.forecast()
    except UntraceableError:
        if fit:
            raise
        return forecaster.options
    for line in forecast._memory_lines():
        _log.info("%s", line)
    is_capped = forecast.gpu_gb == launch.memory_cap_gb  # A card's size is in GiB, and a cap in GB.
    size_bytes = (forecast.gpu_gb or math.inf) * (1e9 if is_capped else 2**30)
    if forecast.gpu_bytes > size_bytes and not launch.compile:
        remedy = "Lower" if fit else "Add `fit='auto'`, or lower"
        raise ReelfeedError(
            f"The GPU would run out of memory: {forecast.largest_batch} takes "
            f"{forecast.gpu_bytes / 1e9:.3g} GB, and it has {size_bytes / 1e9:.3g} GB. "
            f"{remedy} the batch, the resolution or the frames."
        )
    # Machines that differ might choose differently, and fp8 changes the model.
    chosen = dims.ranks.from_first(json.dumps(forecaster.chosen).encode())
    return forecaster.options.replace(**json.loads(chosen))


def _prepare(run: _Run, dims: ParallelDims, objective: Objective | None) -> Loop:
    source, checkpoint, before, model = run.source, run.checkpoint, run.before, run.source.model
    if checkpoint:  # With `init_lora`, the checkpoint's LoRA files say which layers are adapted.
        experts_read = source.options.sigma_ranges(model) if source.options.train.init_lora else {}
        require_intact(checkpoint, [lora_path(checkpoint, model, name) for name in experts_read], dims.ranks)
    # Unlike a dry run, this one stays on the device that it has, even the CPU.
    dtype = compute_dtype(source.options.denoiser.precision, dims.device)
    target = dataclasses.replace(Target.of(source.options, dims.device, dims.ranks.world_size), dtype=dtype)
    dataset, ref, forecaster, requests = run.check(target, dims.device, can_offload(dims.device))
    options = _check_memory(forecaster, model, dims)
    attention_kernel(options.launch.attention, dtype, dims.device)
    preflight.check_compiling(options, dims.device)
    if dims.is_first:
        run.check_disk(forecaster, ref)
    del forecaster
    if run.takes_data_as_it_is or (isinstance(dataset, rf.Plan) and "manifest" in ref):
        dataset, ref = source.encode(dataset, ref)

    loader = training_loader(dataset, options, dims)
    kept_place = not before or resume_loader(loader, before.loader, may_change=options.launch.new_data)
    num_steps = count_steps(options, before.step if before else 0, loader)
    run.check_steps(num_steps)
    if not kept_place:
        run.require_a_step(num_steps)
    if before:
        _log.info("Resuming after step %d of %d.", before.step, num_steps)

    sampler = PromptSampler(model, requests, dims.device) if requests else None
    experts = load_experts(model, options, dims, checkpoint)
    encoder = BatchEncoder(model, options.encode, dims.device) if options.train.from_pixels else None
    train_step = TrainStep(
        model, experts, options, dims, EditDenoising if dataset.is_editing else Denoising, objective, encoder
    )
    state = RunState(
        step=before.step if before else 0,
        model=pinned_name(model),
        family=model.family,
        base_digests={expert.name: expert.base_digest for expert in experts},
        options=options.to_remember(),
        data=ref,
        loader=loader.state_dict(),
        grad_scaler={},
        loss_before=before.loss_before if before else None,
        objective=_name_of(objective),
    )
    if before and before.objective != state.objective:
        was = before.objective or "the built-in one"
        _log.warning("Warning: the objective was %s, and is now %s.", was, state.objective)
    if before and before.loss_before is not None and not _measures_alike(before, state, options):
        _log.info("The loss on fixed noise is now another, so it starts anew at step %d.", before.step)
        state = dataclasses.replace(state, loss_before=None)
    if before and checkpoint:
        if before.base_digests != state.base_digests:
            raise SettingsError(
                f"This run cannot resume: model {model.name}, or its `denoiser_file`, has other weights than "
                f"{before.model} had. Name the same ones, or choose another output folder."
            )
        load_checkpoint(checkpoint, experts)
        if before.grad_scaler:  # It is empty if the run comes from a card that has bf16.
            train_step.scaler.load_state_dict(before.grad_scaler)
    dims.ranks.wait()  # Loading may outlast the timeout of a collective on the device.
    if dims.device.type != "cpu" and state.step < num_steps:
        largest = Outlook(dataset, options.schedule, options.editing.max_latent_frames).largest_batch(
            model.spec
        )
        _log.info("Trying the largest batch first: %s.", largest)
        train_step.rehearse(made_up_batch(largest, model.spec, dims.device))
    return Loop(
        output=source.output,
        model=model,
        options=options,
        dims=dims,
        experts=experts,
        train_step=train_step,
        loader=loader,
        fixed_samples=FixedSamples(dataset, options, dims) if options.output.eval_samples else None,
        sampler=sampler,
        state=state,
        num_steps=num_steps,
    )


def _measures_alike(before: RunState, now: RunState, options: Options) -> bool:
    """Whether the loss on fixed noise still has the same samples, noise and objective."""
    decisive = {"eval_samples", *names_in_use(options.noise, options.editing)}
    is_same = (before.objective, before.loader["data"]) == (now.objective, now.loader["data"])
    return is_same and decisive.isdisjoint(options.changes(before.options, "free", "data"))


def _name_of(objective: Objective | None) -> str | None:
    function = getattr(objective, "func", objective)  # that of a functools.partial
    return None if function is None else getattr(function, "__qualname__", type(function).__qualname__)


def _warn_of_skipped(plan: rf.Plan) -> None:
    for warning in plan.catalog.warnings:
        _log.warning("Warning: %s", warning)
    skipped = plan.skipped
    for file in skipped.slice(0, _FILES_LISTED).to_pylist():
        _log.warning("%(path)r is skipped: %(reason)s", file)
    if len(skipped) > _FILES_LISTED:
        _log.warning(
            "So are %d more files. The plan's `skipped` lists them all.", len(skipped) - _FILES_LISTED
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
                "Choose another output folder; `init_lora` starts from an existing LoRA."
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


def _commonest_size(dataset: BaseDataset) -> tuple[int, int, int]:
    frames, height, width = dataset.buckets[np.bincount(dataset.bucket_ids).argmax()].tolist()
    return frames, height, width
