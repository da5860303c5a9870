"""The optimizer of one denoiser: its learning rate, clipping, average of the weights, and stored state."""

import contextlib
import math
from collections.abc import Container, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from reelfeed.training import optimizer_classes
from reelfeed.training.method_settings import OptimizerSettings
from reelfeed.training.optimizer_state import Stored, as_tensor, from_outline, outline_of, read_outline
from reelfeed.training.options import Options

_OUTLINE = "/outline"  # No weight's name begins with a slash.


def learning_rate(options: Options, step: int, num_steps: int) -> float:
    """At a step counted from 1. A decay would reach its final share one step after the last."""
    settings, schedule = options.optimizer, options.schedule
    peak = settings.learning_rate
    peak = optimizer_classes.usual_rate(settings, options.train.method) if peak is None else peak
    samples_per_step = (schedule.batches_per_step or 1) * (schedule.batch_size or 1)
    peak *= {"none": 1, "linear": samples_per_step, "sqrt": math.sqrt(samples_per_step)}[settings.lr_scaling]
    warmup = settings.lr_warmup_steps
    if step <= warmup:
        return peak * step / warmup
    done = (step - 1 - warmup) / (num_steps - warmup)
    decayed = {"constant": 0, "linear": done, "cosine": (1 - math.cos(math.pi * done)) / 2}[
        settings.lr_schedule
    ]
    return peak * (1 - decayed * (1 - settings.lr_final_share))


class Optimizer:
    """Muon takes only the weights that are named in `matrices`, and leaves the others to AdamW."""

    def __init__(
        self,
        parameters: Mapping[str, nn.Parameter],
        settings: OptimizerSettings,
        matrices: Container[str] = (),
    ) -> None:
        self._parameters, self._settings = parameters, settings
        shares: dict[bool, list[nn.Parameter]] = {}
        for name, weight in parameters.items():
            shares.setdefault(settings.optimizer == "muon" and name not in matrices, []).append(weight)
        self._parts = [optimizer_classes.make(settings, shares[each], each) for each in sorted(shares)]
        # Schedule-free optimizers take gradients at one set of weights, and have another for use.
        self._with_modes: list[Any] = [each for each in self._parts if hasattr(each, "eval")]
        for part in self._with_modes:
            part.train()
        self._groups = [group for part in self._parts for group in part.param_groups]
        self._first_groups = [dict(group) for group in self._groups]
        self._averages = {
            name: weight.detach().to(torch.float32, copy=True)
            for name, weight in (parameters.items() if settings.ema_decay else ())
        }
        self._num_averaged, self._is_evaluating = 0, False

    @property
    def is_schedule_free(self) -> bool:
        return bool(self._with_modes)

    def step(self, rate: float, scaler: torch.amp.GradScaler) -> Tensor:
        """Updates the weights and clears the gradients. Returns their norm before clipping."""
        for group in self._groups:
            if isinstance(group["lr"], Tensor):
                group["lr"].fill_(rate)
            else:
                group["lr"] = rate
        for part in self._parts:
            scaler.unscale_(part)
        weights = list(self._parameters.values())
        norm = nn.utils.get_total_norm([weight.grad for weight in weights if weight.grad is not None])
        if self._settings.max_grad_norm:
            nn.utils.clip_grads_with_norm_(weights, self._settings.max_grad_norm, norm)
        norm = norm.full_tensor() if isinstance(norm, DTensor) else norm
        if not scaler.is_enabled() or norm.isfinite():  # In fp16, a step that overflowed is skipped.
            for part in self._parts:
                part.step()
            self._update_averages()
        self._clear_gradients()
        return norm

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Meanwhile the weights are those that the run gives its user, such as their average."""
        if self._is_evaluating or not (self._averages or self._with_modes):
            yield
            return
        # A schedule-free optimizer's own way back rounds, so looking at a run would change it.
        own = {name: _local(weight.detach()) for name, weight in self._parameters.items()}
        kept = {name: weight.to("cpu", copy=True) for name, weight in own.items()}
        self._is_evaluating = True
        try:
            for part in self._with_modes:
                part.eval()
            for name, average in self._averages.items():
                own[name].copy_(_local(average))
            yield
        finally:
            for part in self._with_modes:
                part.train()
            for name, weight in kept.items():
                own[name].copy_(weight)
            self._is_evaluating = False

    @contextlib.contextmanager
    def rehearsing(self, with_gradients: bool, state_share: float) -> Iterator[None]:
        """Holds as much memory as state and gradients will later. Gradients made meanwhile are dropped.

        `state_share` is the size of the state, as a multiple of the weights'.
        """
        held, has_state = [], any(state for part in self._parts for state in part.state.values())
        for weight in self._parameters.values():
            own = _local(weight)
            held.append(own.new_empty(0 if has_state else int(state_share * own.nbytes), dtype=torch.uint8))
            weight.grad = torch.zeros_like(weight) if with_gradients else None
        yield
        self._clear_gradients()

    def tensors(self) -> dict[str, Tensor]:
        """The live weights, as `<parameter>`, their state, as `<parameter>/<part>`, and all the rest."""
        tensors = {name: weight.detach() for name, weight in self._parameters.items()}
        tensors |= {f"/average/{name}": average for name, average in self._averages.items()}
        outline = {name: outline_of(value, name, tensors) for name, value in self._state().items()}
        if self._settings.optimizer in ("adamw", "adamw-8bit") and not self._averages:
            return tensors  # These say it all, as in every release.
        return tensors | {_OUTLINE: as_tensor(outline)}

    def load(self, stored: Stored) -> None:
        """Takes over what `tensors` gave. A checkpoint without an outline holds AdamW's tensors alone."""
        outline = read_outline(stored, _OUTLINE) if _OUTLINE in stored.shapes else {}
        # A step on zero gradients makes the state's tensors. The checkpoint overwrites its effect.
        for name, weight in self._parameters.items():
            if name in outline or f"{name}/step" in stored.shapes:
                weight.grad = torch.zeros_like(weight)
        for part in self._parts:
            part.step()
        self._clear_gradients()
        if outline:
            made, device = self._state(), next(iter(self._parameters.values())).device
            self._set_state(
                {name: from_outline(each, made.get(name), device) for name, each in outline.items()}
            )
        for name, tensor in self.tensors().items():
            if name != _OUTLINE:
                stored.read_into(name, tensor)

    def _state(self) -> dict[str, Any]:
        names: dict[Tensor, str] = {weight: name for name, weight in self._parameters.items()}
        state: dict[str, Any] = {"/num_averaged": self._num_averaged}
        for part in self._parts:
            state |= {names[key]: value for key, value in part.state.items() if key in names and value}
        state["/shared"] = [
            {key: value for key, value in part.state.items() if key not in names} for part in self._parts
        ]
        # What the optimizer has not changed is an option, which may be another when the run resumes.
        state["/groups"] = [
            {
                key: value
                for key, value in group.items()
                if key not in ("params", "lr")
                and (key not in first or value is not first[key] or isinstance(value, Tensor | list | dict))
            }
            for group, first in zip(self._groups, self._first_groups, strict=True)
        ]
        return state

    def _set_state(self, state: Mapping[str, Any]) -> None:
        self._num_averaged = state["/num_averaged"]
        names: dict[Tensor, str] = {weight: name for name, weight in self._parameters.items()}
        for part, shared in zip(self._parts, state["/shared"], strict=True):
            weights = [weight for group in part.param_groups for weight in group["params"]]
            part.state.clear()
            part.state.update(shared | {each: state[names[each]] for each in weights if names[each] in state})
        for group, first, changed in zip(self._groups, self._first_groups, state["/groups"], strict=True):
            group.clear()
            group.update(first | changed)

    @torch.no_grad()
    def _update_averages(self) -> None:
        if decay := self._settings.ema_decay:
            self._num_averaged += 1
            # As in Adam's bias correction, the weights from before the first step have no part in it.
            share = (1 - decay) / (1 - decay**self._num_averaged)
            for name, average in self._averages.items():
                _local(average).lerp_(_local(self._parameters[name]).float(), share)

    def _clear_gradients(self) -> None:
        for weight in self._parameters.values():
            weight.grad = None


def _local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor
