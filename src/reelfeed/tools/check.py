"""Compares each parallel layout with one process: the same steps, in fp32, through the trainer's own code."""

import contextlib
import dataclasses
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.multiprocessing.spawn import ProcessException, start_processes

import reelfeed as rf
from reelfeed.devices import choose_device
from reelfeed.errors import ReelfeedError
from reelfeed.families import Model
from reelfeed.training.experts import load_experts, unsharded
from reelfeed.training.loaders import training_loader
from reelfeed.training.meters import StepMeter
from reelfeed.training.options import Options
from reelfeed.training.parallel.dims import ParallelDims
from reelfeed.training.parallel.ulysses import most_sequence_ranks
from reelfeed.training.steps import TrainStep
from reelfeed.workers import Ranks, find_rank

TOLERANCE = 1e-5
_STEPS = 3
_LEARNING_RATE = 1e-3
# Latent frames, and sides in the model's multiples: for most, 15, 16, 18 and 27 tokens.
_GRIDS = ((1, 3, 5), (1, 4, 4), (2, 3, 3), (3, 3, 3))
# AdamW's usual epsilon would blow the rounding of near-zero gradients up to whole steps.
_OPTIONS = {"precision": "fp32", "batch_size": 2, "adam_epsilon": 1e-3}


class Comparison(NamedTuple):
    layout: str
    method: str
    loss_error: float  # the largest over the steps, relative to the loss
    gradient_error: float  # the largest over steps and weights, relative to the largest gradient

    @property
    def is_equal(self) -> bool:
        return self.loss_error <= TOLERANCE and self.gradient_error <= TOLERANCE


@dataclasses.dataclass(frozen=True)
class _Step:
    loss: float
    gradients: Tensor  # of all trained weights, joined


@Ranks.together(distributed=True)
def check_here(model: Model, device: torch.device) -> list[Comparison]:
    """Collective: every rank of a running job makes this call, and gets the worst errors of any."""
    world_size = find_rank()[1]
    comparisons = []
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for method in ("full", "lora"):
            # One batch more than ranks: some accumulate, and the others run fillers.
            given = _OPTIONS | {"method": method, "batches_per_step": world_size + 1, "balance_ranks": 1}
            expected = list(_train(model, Options.of(given), ParallelDims(device)))
            for name, launch in layouts(model, world_size).items():
                options = Options.of(given | launch | {"recompute": 0.5})
                dims = ParallelDims.join(device, options.launch)
                errors = [_errors(*pair) for pair in zip(_train(model, options, dims), expected, strict=True)]
                worst = dims.gather_numbers(torch.tensor(errors).amax(0).tolist()).max(0)
                comparisons.append(Comparison(name, method, *worst.tolist()))
    return comparisons


def layouts(model: Model, world_size: int) -> dict[str, dict[str, Any]]:
    """Those that the model and the number of ranks allow, each with its options."""
    found: dict[str, dict[str, Any]] = {"DDP": {}, "FSDP2": {"sharding": "full"}}
    factor = next(number for number in range(2, world_size + 1) if world_size % number == 0)
    if factor < world_size:
        found["hybrid"] = {"sharding": "hybrid", "shard_ranks": world_size // factor}
    if factor <= most_sequence_ranks(model.load_denoiser(device="meta")):
        found["Ulysses + DDP"] = {"sequence_ranks": factor}
        found["Ulysses + FSDP2"] = {"sequence_ranks": factor, "sharding": "full"}
    return found


def check_in_new_processes(model: Model, device_name: str, num_processes: int) -> list[Comparison]:
    with tempfile.TemporaryDirectory() as folder:
        try:
            start_processes(_run_rank, (num_processes, model.name, device_name, folder), num_processes)
        except ProcessException as error:
            raise ReelfeedError(
                "The check could not run to its end.", *str(error).strip().splitlines()
            ) from error
        return [Comparison(*row) for row in json.loads(Path(folder, "result.json").read_bytes())]


def _run_rank(rank: int, world_size: int, model: str, device_name: str, folder: str) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world_size))
    torch.set_num_threads(1)
    device, meeting_place = choose_device(device_name), Path(folder, "store").as_uri()
    dist.init_process_group(
        dist.get_default_backend_for_device(device), meeting_place, rank=rank, world_size=world_size
    )
    comparisons = check_here(rf.families.load(model), device)
    if rank == 0:
        Path(folder, "result.json").write_text(json.dumps(comparisons))
    dist.destroy_process_group()


def _train(model: Model, options: Options, dims: ParallelDims) -> Iterator[_Step]:
    spec, side = model.spec, max(16, model.spec.pixel_multiple)
    shapes = [(spec.frames.count_frames(t) if spec.fps else 1, h * side, w * side) for t, h, w in _GRIDS]
    experts = load_experts(model, options, dims)
    train_step = TrainStep(model, experts, options, dims)
    with contextlib.closing(
        training_loader(rf.mix([rf.synthetic.latents(shapes * 3, model.name)]), options, dims)
    ) as loader:
        batches = iter(loader)
        for _ in range(_STEPS):
            loss = sum(batch.weighted.item() for batch in train_step.accumulate(batches, StepMeter(dims)))
            weights = [weight for expert in experts for weight in expert.parameters.values()]
            gradients = [
                unsharded(torch.zeros_like(w) if w.grad is None else w.grad).flatten() for w in weights
            ]
            yield _Step(float(dims.gather_numbers([loss]).mean()), torch.cat(gradients))
            train_step.update(_LEARNING_RATE)


def _errors(found: _Step, expected: _Step) -> tuple[float, float]:
    gradient_error = (found.gradients - expected.gradients).abs().max() / expected.gradients.abs().max()
    return abs(found.loss / expected.loss - 1), gradient_error.item()
