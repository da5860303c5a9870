"""AdamW over one denoiser: its learning rate, clipping, and its state as named tensors."""

import contextlib
import math
from collections.abc import Container, Iterator, Mapping

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from reelfeed.errors import import_extra
from reelfeed.training.method_settings import OptimizerSettings
from reelfeed.training.options import Options


_DEFAULT_RATES = {"lora": 1e-4, "full": 1e-5}


def learning_rate(options: Options, step: int, num_steps: int) -> float:
    """At a step counted from 1. A decay would reach its final share one step after the last."""
    settings, schedule = options.optimizer, options.schedule
    peak = _DEFAULT_RATES[options.train.method] if settings.learning_rate is None else settings.learning_rate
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


def state_bytes(settings: OptimizerSettings, num_values: int, weights_bytes: int) -> int:
    """AdamW keeps two moments for each weight: in its type, or in 8 bits with an fp32 scale for every 256."""
    return 2 * (num_values + 4 * num_values // 256 if settings.optimizer == "adamw-8bit" else weights_bytes)


class Optimizer:
    def __init__(self, parameters: Mapping[str, nn.Parameter], settings: OptimizerSettings) -> None:
        self._parameters, self._settings = parameters, settings
        trained = list(parameters.values())
        betas, eps, decay = (
            (settings.adam_beta1, settings.adam_beta2),
            settings.adam_epsilon,
            settings.weight_decay,
        )
        self._adamw: torch.optim.Optimizer
        if settings.optimizer == "adamw-8bit":
            torchao = import_extra("torchao.optim", "adamw-8bit")
            self._adamw = torchao.AdamW8bit(trained, betas=betas, eps=eps, weight_decay=decay)
        else:
            self._adamw = torch.optim.AdamW(trained, betas=betas, eps=eps, weight_decay=decay, fused=True)

    def step(self, rate: float, scaler: torch.amp.GradScaler) -> Tensor:
        """Updates the weights and clears the gradients. Returns their norm before clipping."""
        group = self._adamw.param_groups[0]
        if isinstance(group["lr"], Tensor):
            group["lr"].fill_(rate)
        else:
            group["lr"] = rate
        scaler.unscale_(self._adamw)
        norm = nn.utils.get_total_norm([p.grad for p in group["params"] if p.grad is not None])
        if self._settings.max_grad_norm:
            nn.utils.clip_grads_with_norm_(group["params"], self._settings.max_grad_norm, norm)
        norm = norm.full_tensor() if isinstance(norm, DTensor) else norm
        if not scaler.is_enabled() or norm.isfinite():  # In fp16, a step that overflowed is skipped.
            self._adamw.step()
        self._adamw.zero_grad()
        return norm

    @contextlib.contextmanager
    def rehearsing(self, with_gradients: bool) -> Iterator[None]:
        """Holds as much memory as state and gradients will later. Gradients made meanwhile are dropped."""
        held = []
        for weight in self._parameters.values():
            own = weight.to_local() if isinstance(weight, DTensor) else weight
            num_bytes = 0 if self._adamw.state else state_bytes(self._settings, own.numel(), own.nbytes)
            held.append(own.new_empty(num_bytes, dtype=torch.uint8))
            weight.grad = torch.zeros_like(weight) if with_gradients else None
        yield
        self._adamw.zero_grad()

    def tensors(self) -> dict[str, Tensor]:
        """The live weights, as `<parameter>`, and their state, as `<parameter>/<part>`."""
        tensors: dict[str, Tensor] = {}
        for name, parameter in self._parameters.items():
            tensors[name] = parameter.detach()
            for part, state in self._adamw.state.get(parameter, {}).items():
                if hasattr(state, "codes"):  # 8 bits for each value, and a scale for each run of them
                    tensors |= {f"{name}/{part}.codes": state.codes, f"{name}/{part}.scale": state.scale}
                else:
                    tensors[f"{name}/{part}"] = state
        return tensors

    def allocate_state(self, stored_names: Container[str]) -> None:
        """Makes room for a checkpoint, by a step on zero gradients. The checkpoint overwrites its effect."""
        for name, parameter in self._parameters.items():
            if f"{name}/step" in stored_names:
                parameter.grad = torch.zeros_like(parameter)
        self._adamw.step()
        self._adamw.zero_grad()
