"""Setting a run up, new or resumed, with one large model in memory at a time."""

import contextlib
import logging
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import filelock
import numpy as np

import reelfeed as rf
from reelfeed import storage
from reelfeed.devices import capping_memory, choose_device, describe_device
from reelfeed.errors import ReelfeedError, SettingsError
from reelfeed.families import Model
from reelfeed.families.registry import is_full_size
from reelfeed.planning import Samples
from reelfeed.training.checkpoints import load_checkpoint
from reelfeed.training.context_objective import EditDenoising
from reelfeed.training.data import DataSource, has_sources
from reelfeed.training.denoisers import trained_weights
from reelfeed.training.experts import load_experts
from reelfeed.training.faults import explaining_faults
from reelfeed.training.layout import Layout
from reelfeed.training.loaders import FixedSamples, count_steps, resume_loader, training_loader
from reelfeed.training.loop import Loop, TrainResult
from reelfeed.training.objective import Denoising
from reelfeed.training.options import Options
from reelfeed.training.pixels import BatchEncoder
from reelfeed.training.samples import Sampler
from reelfeed.training.state import RunState, list_checkpoints
from reelfeed.training.steps import Stepper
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
    if storage.is_remote(os.fspath(output)):
        raise SettingsError(f"The output {output} is a URL. Name a folder that every rank can reach.")
    folder, loaded = Path(storage.absolute(output)), rf.families.load(model)
    checkpoint = max(list_checkpoints(folder), default=None)
    before = RunState.read(checkpoint) if checkpoint else None
    chosen = Options.resuming(options, before.options) if before else Options(options)
    chosen.check_model(loaded)
    _refuse_wrong_folder(folder, loaded, before)

    layout = Layout.join(choose_device(chosen.encode.device, needs_gpu=is_full_size(loaded)), chosen.launch)
    layout.ranks.require_same(str(checkpoint), "checkpoints in the output folder, which they must share")
    source = DataSource(
        data=os.fspath(data),
        cache=None if cache is None else os.fspath(cache),
        output=folder,
        model=loaded,
        options=chosen.for_world(layout.data_world_size),
        on_plan=on_plan,
    )
    source.protect_data()
    with (
        capping_memory(layout.device, chosen.launch.memory_cap_gb),
        _sole_writer(folder, layout),
        explaining_faults(),
    ):
        _log.info("Device: %s.", describe_device(layout.device))
        return _prepare(source, layout, checkpoint, before).run()


def _prepare(source: DataSource, layout: Layout, checkpoint: Path | None, before: RunState | None) -> Loop:
    model, options = source.model, source.options
    earlier_pin = before.data if before else {}
    samples, pin = (source.reopen if before and not options.launch.new_data else source.open)(earlier_pin)
    options = options.for_sources(has_sources(samples))
    loader, num_steps = training_loader(samples, options, layout), count_steps(samples, options, layout)
    if before:
        if num_steps < before.step:
            raise SettingsError(
                f"The run in {source.output} is at step {before.step}, past the {num_steps} asked for. "
                "Raise steps, or choose another output folder."
            )
        _log.info("Resuming after step %d of %d.", before.step, num_steps)
        resume_loader(loader, before.loader, may_restart=options.launch.new_data)

    sampler = None
    if options.sample.prompt or options.sample.prompt_file:
        sampler = Sampler(model, options.sample, _commonest_size(samples), layout.device)
    experts = load_experts(model, options, layout, checkpoint)
    encoder = BatchEncoder(model, options.encode, layout.device) if options.train.from_pixels else None
    stepper = Stepper(
        model, experts, options, layout, EditDenoising if has_sources(samples) else Denoising, encoder
    )
    state = RunState(
        step=before.step if before else 0,
        model=model.name,
        family=model.family,
        base_digests={expert.name: expert.base_digest for expert in experts},
        options=options.to_remember(),
        data=pin,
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
        stepper.scaler.load_state_dict(before.grad_scaler)
    layout.ranks.wait()  # Loading may outlast the timeout of a collective on the device.
    return Loop(
        output=source.output,
        model=model,
        options=options,
        layout=layout,
        experts=experts,
        stepper=stepper,
        loader=loader,
        fixed_samples=FixedSamples(samples, options, layout) if options.output.eval_samples else None,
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
def _sole_writer(folder: Path, layout: Layout) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(folder / ".lock", blocking=False)
    try:
        held = lock.acquire() if layout.is_first else contextlib.nullcontext()
    except filelock.Timeout:
        raise ReelfeedError(
            f"Another run is writing to {folder}. Stop it, or choose another output folder."
        ) from None
    with held:
        yield


def _commonest_size(samples: Samples) -> tuple[int, int, int]:
    frames, height, width = samples.buckets[np.bincount(samples.bucket_ids).argmax()].tolist()
    return frames, height, width
