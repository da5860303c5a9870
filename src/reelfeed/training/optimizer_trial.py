"""Trying an optimizer on a few small weights: whether it steps and resumes, and how large its state is."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor, nn

from reelfeed.errors import ReelfeedError, SettingsError
from reelfeed.settings import warn_on_rank0
from reelfeed.training import optimizer_classes
from reelfeed.training.method_settings import OptimizerSettings
from reelfeed.training.optimizer import Optimizer, learning_rate
from reelfeed.training.options import Options

_LOWEST_PRODIGY_RATE = 0.01
_STEPS = 2  # before the checkpoint, and after it


class Needs(NamedTuple):
    """Of memory, as multiples of the trained weights' own bytes."""

    state: float
    average: float = 0  # of the weights, on the GPU
    host_copy: float = 0  # of the weights that are trained, while others are evaluated
    during_step: float = 0


def check_optimizer(options: Options, dtype: torch.dtype) -> None:
    """Refuses an optimizer that would fail after the data is encoded. `dtype` is the one computed in."""
    learning_rate(options, 1, 2)  # A class may have no default.
    memory_needs(options, dtype)
    rate = options.optimizer.learning_rate
    if options.optimizer.optimizer == "prodigy" and rate and rate < _LOWEST_PRODIGY_RATE:
        warn_on_rank0(
            f"Prodigy finds its own rate and multiplies it by `learning_rate={rate}`, so it may hardly "
            "learn. Leave `learning_rate` out."
        )


def memory_needs(options: Options, dtype: torch.dtype) -> Needs:
    settings, train = options.optimizer, options.train
    dtype = dtype if train.method == "full" and not train.master_weights else torch.float32
    if settings.optimizer == "adamw-8bit":  # Its step would have to be compiled first.
        _try_to_make(settings)
        needs = Needs(2 * (1 + 4 / 256) / dtype.itemsize)  # Two moments, with an fp32 scale for every 256.
    elif settings.optimizer == "adamw" and not settings.optimizer_args:
        needs = Needs(2)
    else:
        needs = _try(settings, train.method, dtype)
    return needs._replace(average=4 / dtype.itemsize, host_copy=1) if settings.ema_decay else needs


def _try_to_make(settings: OptimizerSettings) -> None:
    try:
        optimizer_classes.make(settings, [nn.Parameter(torch.zeros(1))])
    except (ValueError, TypeError) as error:
        if isinstance(error, ReelfeedError):
            raise
        raise _cannot_train(settings, error) from error


@functools.cache
def _try(settings: OptimizerSettings, method: str, dtype: torch.dtype) -> Needs:
    # Some libraries have kernels for a GPU only.
    device = torch.accelerator.current_accelerator(check_available=True) if settings.is_imported else None
    shapes = {"matrix": [128, 128] if method == "full" else [16, 512], "zeros": [64, 64]}
    shapes |= {"vector": [64]} if method in ("full", "dora") else {}

    def draw(name: str, seed: int) -> Tensor:
        return torch.randn(shapes[name], generator=torch.Generator().manual_seed(seed)).to(device, dtype)

    def start() -> tuple[dict[str, nn.Parameter], Optimizer]:
        weights = {name: nn.Parameter(draw(name, 0) * (name != "zeros")) for name in shapes}
        return weights, Optimizer(weights, settings, ("matrix", "zeros"))

    def advance(weights: dict[str, nn.Parameter], optimizer: Optimizer, first_seed: int) -> Tensor:
        rate = settings.learning_rate or optimizer_classes.usual_rate(settings, method)
        for seed in range(first_seed, first_seed + _STEPS):
            for name, weight in weights.items():
                weight.grad = draw(name, seed)
            optimizer.step(rate, torch.amp.GradScaler("cpu", enabled=False))
        with optimizer.evaluating():
            return torch.cat([weight.detach().flatten() for weight in weights.values()]).nan_to_num()

    try:
        advance(*(unbroken := start()), 1)
        checkpoint = _Copy(unbroken[1].tensors())
        (resumed := start())[1].load(checkpoint)
        is_exact = torch.equal(advance(*unbroken, 1 + _STEPS), advance(*resumed, 1 + _STEPS))
    except ReelfeedError:
        raise
    except Exception as error:  # It is another library's code, with the user's arguments.
        raise _cannot_train(settings, error) from error
    if not is_exact:
        raise SettingsError(
            f"`optimizer` {settings.optimizer} would not resume exactly: it draws random numbers, or keeps "
            "state outside its `state` and `param_groups`. Turn that off in `optimizer_args`, or choose "
            "another."
        )
    if unbroken[1].is_schedule_free and settings.ema_decay:
        raise SettingsError(f"{settings.optimizer} averages the weights itself. Leave `ema_decay` out.")
    tensors = checkpoint.tensors
    state = sum(each.nbytes for name, each in tensors.items() if name.startswith("matrix/"))
    # torch's foreach steps, which most classes use on a GPU, make a copy of all the weights.
    return Needs(state / tensors["matrix"].nbytes, 0, unbroken[1].is_schedule_free, settings.is_imported)


def _cannot_train(settings: OptimizerSettings, error: Exception) -> SettingsError:
    cause = " ".join(str(error).split())[:300].rstrip(".")
    return SettingsError(
        f"`optimizer` {settings.optimizer} fails in a trial on small weights: {cause}. Check "
        "`optimizer_args`, or choose another."
    )


class _Copy:
    """A checkpoint in memory."""

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        self.tensors = {name: tensor.clone() for name, tensor in tensors.items()}
        self.shapes = {name: list(tensor.shape) for name, tensor in tensors.items()}

    def read_into(self, name: str, tensor: Tensor) -> None:
        tensor.copy_(self.tensors[name])
