"""From the option `optimizer` to a library's class, its arguments and its usual learning rate."""

import contextlib
import inspect
import io
import pkgutil
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from reelfeed.errors import SettingsError, import_extra
from reelfeed.settings import suggest
from reelfeed.training.method_settings import OptimizerSettings


class _Named(NamedTuple):
    path: str
    arguments: Mapping[str, Any]
    takes_adam_options: bool = True


_NAMED = {
    "adamw": _Named("torch.optim.AdamW", {"fused": True}),
    "adamw-8bit": _Named("torchao.optim.AdamW8bit", {}),
    # What its authors advise for diffusion models.
    "prodigy": _Named("prodigyopt.Prodigy", {"safeguard_warmup": True, "use_bias_correction": True}),
    # torch's own scales a step by the weights' size, and half of a new LoRA is zero.
    "adafactor": _Named(
        "transformers.optimization.Adafactor", {"scale_parameter": False, "relative_step": False}, False
    ),
    # With foreach, a step takes another copy of all the weights.
    "schedule-free": _Named("schedulefree.AdamWScheduleFree", {"foreach": False}),
    # Its steps are then as large as AdamW's, so that both can have one learning rate.
    "muon": _Named("torch.optim.Muon", {"adjust_lr_fn": "match_rms_adamw"}, False),
}


def usual_rate(settings: OptimizerSettings, method: str) -> float:
    if settings.optimizer == "prodigy":
        return 1.0  # It multiplies the rate that Prodigy finds.
    if settings.optimizer in _NAMED:
        return 1e-5 if method == "full" else 1e-4
    declared = _parameters_of(find_class(settings.optimizer)).get("lr")
    if declared and isinstance(declared.default, int | float):
        return float(declared.default)
    raise SettingsError(f"{settings.optimizer} has no default learning rate. Set `learning_rate`.")


def find_class(optimizer: str) -> type[torch.optim.Optimizer]:
    """Imports a module, and calls nothing in it."""
    if named := _NAMED.get(optimizer):
        import_extra(named.path.rpartition(".")[0], optimizer)
    try:
        found = pkgutil.resolve_name(named.path if named else optimizer)
    except (ImportError, AttributeError, ValueError) as error:
        raise SettingsError(
            f"`optimizer` {optimizer} cannot be imported: {error}. Check the path, and install its package."
        ) from error
    if not (isinstance(found, type) and issubclass(found, torch.optim.Optimizer)):
        raise SettingsError(
            f"`optimizer` {optimizer} is no subclass of torch.optim.Optimizer. Name one, such as "
            "torch.optim.RAdam."
        )
    return found


def make(
    settings: OptimizerSettings, weights: Sequence[nn.Parameter], is_fallback: bool = False
) -> torch.optim.Optimizer:
    """The fallback is AdamW, for the weights that Muon does not take."""
    name = "adamw" if is_fallback else settings.optimizer
    cls, named = find_class(name), _NAMED.get(name)
    known, own = _parameters_of(cls), {} if is_fallback else settings.arguments
    if argument := min(own.keys() - known.keys(), default=""):
        raise SettingsError(
            f"`optimizer_args` has {argument}, which {name} does not take. {suggest(argument, known)}"
        )
    arguments = dict(named.arguments) if named else {}
    if named and named.takes_adam_options:
        arguments |= {"betas": (settings.adam_beta1, settings.adam_beta2), "eps": settings.adam_epsilon}
    if "weight_decay" in known:
        arguments["weight_decay"] = settings.weight_decay
    elif settings.weight_decay:
        raise SettingsError(f"{name} takes no `weight_decay`. Leave it out.")
    # Each step sets its own rate. Some classes refuse to start from 0.
    rate = usual_rate(settings, "lora") if settings.learning_rate is None else settings.learning_rate or 1.0
    with contextlib.redirect_stdout(io.StringIO()):  # Prodigy prints, which would spoil `--json`.
        factory: Any = cls
        made: torch.optim.Optimizer = factory(list(weights), lr=rate, **arguments | own)
    return made


def _parameters_of(cls: type) -> dict[str, inspect.Parameter]:
    """What the constructor takes after the weights, with what it hands on to its parents'."""
    found: dict[str, inspect.Parameter] = {}
    for parent in cls.__mro__[: cls.__mro__.index(torch.optim.Optimizer)]:
        if "__init__" in vars(parent):
            declared = list(inspect.signature(vars(parent)["__init__"]).parameters.values())
            kinds = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
            found = {each.name: each for each in declared[2:] if each.kind in kinds} | found
            if declared[-1].kind != inspect.Parameter.VAR_KEYWORD:
                break
    return found
