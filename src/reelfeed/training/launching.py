"""`train` and `dry_run`."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

import filelock
import torch

import reelfeed as rf
from reelfeed.api.several import Datasets
from reelfeed.devices import (
    capping_memory,
    choose_device,
    describe_device,
    explaining_faults,
    parse_device_name,
    release_memory,
)
from reelfeed.diffusion.objective import Objective
from reelfeed.errors import ReelfeedError, SettingsError
from reelfeed.families.registry import is_full_size
from reelfeed.progress import showing_messages
from reelfeed.settings import takes_options, warning_only_of
from reelfeed.training.blocks import attention_kernel
from reelfeed.training.cards import parse_card
from reelfeed.training.forecast.forecaster import Forecast, Target
from reelfeed.training.loop import TrainResult
from reelfeed.training.options import SETTINGS_CLASSES
from reelfeed.training.parallel.dims import ParallelDims, require_divisors
from reelfeed.training.preparing import prepare
from reelfeed.training.run import PathLike, Run
from reelfeed.workers import Ranks

if TYPE_CHECKING:
    from reelfeed._options import TrainOptions

_log = logging.getLogger(__name__)


@takes_options(*SETTINGS_CLASSES)
def train(
    data: Datasets,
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
        data: Anything that `scan` reads, a cache, or `synthetic:` with shapes such as 81x480x832. Or a
            list of these, of which each may also be a dict with `data`, any options of `scan` and `plan`, a
            `batch_size` and a `weight`. A list of only tars is one dataset.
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
        run = Run.read(data, model, output, cache, objective, on_plan, options)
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
            result = prepare(run, dims, objective).run()
        release_memory(device)  # In a notebook, the next call needs the room.
        return result


@takes_options(*SETTINGS_CLASSES)
def dry_run(
    data: Datasets,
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
    run = Run.read(data, model, output, cache, objective, on_plan, options)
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
