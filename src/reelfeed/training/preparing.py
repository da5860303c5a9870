"""Setting a run up, new or resumed, with one large model in memory at a time."""

import dataclasses
import json
import logging
import math

from reelfeed.api.outlook import Outlook
from reelfeed.denoisers.loading import can_offload, lora_path
from reelfeed.denoisers.precision import compute_dtype
from reelfeed.diffusion.objective import Denoising, Objective
from reelfeed.editing.objective import EditDenoising
from reelfeed.errors import ReelfeedError, SettingsError
from reelfeed.families import Model
from reelfeed.families.registry import is_full_size, pinned_name
from reelfeed.generation.generator import PromptSampler
from reelfeed.settings import names_in_use
from reelfeed.training import preflight
from reelfeed.training.audio import warn_of_audio_layers
from reelfeed.training.blocks import attention_kernel
from reelfeed.training.checkpoints import (
    RunState,
    load_checkpoint,
    require_intact,
)
from reelfeed.training.experts import load_experts
from reelfeed.training.forecast.forecaster import Forecaster, Target, UntraceableError
from reelfeed.training.loaders import (
    BatchEncoder,
    FixedSamples,
    count_steps,
    made_up_batch,
    resume_loader,
    training_loader,
)
from reelfeed.training.loop import Loop
from reelfeed.training.options import Options
from reelfeed.training.parallel.dims import ParallelDims
from reelfeed.training.run import Run
from reelfeed.training.steps import TrainStep

_log = logging.getLogger(__name__)


def prepare(run: Run, dims: ParallelDims, objective: Objective | None) -> Loop:
    source, checkpoint, before, model = run.source, run.checkpoint, run.before, run.source.model
    if checkpoint:  # With `init_lora`, the checkpoint's LoRA files say which layers are adapted.
        experts_read = source.options.sigma_ranges(model) if source.options.train.init_lora else {}
        require_intact(checkpoint, [lora_path(checkpoint, model, name) for name in experts_read], dims.ranks)
    # Unlike a dry run, this one stays on the device that it has, even the CPU.
    dtype = compute_dtype(source.options.denoiser.precision, dims.device)
    target = dataclasses.replace(Target.of(source.options, dims.device, dims.ranks.world_size), dtype=dtype)
    mix, ref, forecaster, requests = run.check(target, dims.device, can_offload(dims.device))
    options = _check_memory(forecaster, model, dims)
    attention_kernel(options.launch.attention, dtype, dims.device)
    preflight.check_compiling(options, dims.device)
    if dims.is_first:
        run.check_disk(forecaster, ref)
    del forecaster
    mix, ref = source.encode(mix, ref, is_new=run.takes_data_as_it_is)

    loader = training_loader(mix, options, dims)
    kept_place = not before or resume_loader(loader, before.loader, may_change=options.launch.new_data)
    num_steps = count_steps(options, before.step if before else 0, loader)
    run.check_steps(num_steps)
    if not kept_place:
        run.require_a_step(num_steps)
    if before:
        _log.info("Resuming after step %d of %d.", before.step, num_steps)

    sampler = PromptSampler(model, requests, dims.device, options.plan.given) if requests else None
    experts = load_experts(model, options, dims, checkpoint)
    warn_of_audio_layers(options, model, mix, experts[0].parameters)
    encoder = BatchEncoder(model, mix, options.encode, dims.device) if options.train.from_pixels else None
    train_step = TrainStep(
        model, experts, options, dims, EditDenoising if mix.is_editing else Denoising, objective, encoder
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
        _log.info("The loss on fixed noise has other data or settings from step %d on.", before.step)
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
        largest = Outlook(mix, options.schedule, options.editing).largest_batch(model.spec)
        _log.info("Trying the largest batch first: %s.", largest)
        train_step.rehearse(made_up_batch(largest, model.spec, dims.device))
    if run.branch and run.begins_branch:  # Only now, so that a launch that is refused moves nothing.
        if dims.is_first:
            run.branch.begin(source.output, model)
        dims.ranks.wait()
    return Loop(
        output=source.output,
        model=model,
        options=options,
        dims=dims,
        experts=experts,
        train_step=train_step,
        loader=loader,
        fixed_samples=FixedSamples(mix, options, dims) if options.output.eval_samples else None,
        sampler=sampler,
        state=state,
        num_steps=num_steps,
        branch_step=run.branch.step if run.branch else 0,
    )


def _measures_alike(before: RunState, now: RunState, options: Options) -> bool:
    """Whether the loss on fixed noise still has the same samples, noise and objective."""
    decisive = {"eval_samples", *names_in_use(options.noise, options.editing)}
    is_same = (before.objective, before.loader["data"]) == (now.objective, now.loader["data"])
    return is_same and decisive.isdisjoint(options.changes(before.options, "free", "data"))


def _name_of(objective: Objective | None) -> str | None:
    function = getattr(objective, "func", objective)  # that of a functools.partial
    return None if function is None else getattr(function, "__qualname__", type(function).__qualname__)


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
