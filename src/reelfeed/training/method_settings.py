"""Which weights are trained, and how they are updated. Importing this module does not import torch."""

import ast
import dataclasses
import re
import sys
from typing import Any, Literal

from reelfeed.errors import SettingsError
from reelfeed.settings import Need, Settings, setting, suggest

_OPTIMIZERS = ("adamw", "adamw-8bit", "prodigy", "adafactor", "schedule-free", "muon")
# The others need whole matrices or sums over all weights, or are not known to do without.
_SHARDABLE = ("adamw", "schedule-free")
_LONGEST_ARGUMENT = 1000
_OPTIONS_OF_ARGUMENTS = {
    "betas": ("adam_beta1", "adam_beta2"),
    "eps": ("adam_epsilon",),
    "weight_decay": ("weight_decay",),
}

_NEW_LORA = (
    Need(lambda s: s.method != "full", "with `method='full'`"),
    Need(
        lambda s: not s.init_lora or (s.option == "lora_rank" and s.init_lora_ranks == {s.lora_rank}),
        "because `init_lora` brings its own layers, rank and alpha",
    ),
)
_ADAM = (
    Need(lambda s: s.optimizer != "adafactor", "with Adafactor. Set its own arguments in `optimizer_args`"),
    Need(lambda s: s.optimizer in _OPTIMIZERS, "with an import path. Set its arguments in `optimizer_args`"),
    Need(
        lambda s: s.optimizer != "muon" or s.method in ("full", "dora") or s.lora_targets or s.init_lora,
        "because Muon trains every weight here. Set its own arguments in `optimizer_args`",
    ),
)
_DECAY = Need(lambda s: s.lr_warmup_steps < s.num_steps, "because the run ends within `lr_warmup_steps`")


@dataclasses.dataclass(frozen=True, kw_only=True)
class MethodSettings(Settings):
    """Which weights are trained."""

    method: Literal["lora", "lokr", "dora", "full"] = setting(
        "lora",
        "Whether to train a LoRA, one of its variants LoKr and DoRA, or every weight. The options of a LoRA "
        "hold for the variants too.",
        resume="fixed",
    )
    lora_rank: int = setting(
        16, "The rank of a new LoRA.", resume="fixed", minimum=1, maximum=8192, needs=[*_NEW_LORA]
    )
    lora_alpha: float | None = setting(
        None, "The alpha of a new LoRA. Default: its rank.", resume="fixed", above=0, needs=[*_NEW_LORA]
    )
    lora_targets: tuple[str, ...] | None = setting(
        None,
        "The ends of the names of the layers that a new LoRA adapts, such as to_q,to_k. Default: the "
        "family's.",
        resume="fixed",
        needs=[*_NEW_LORA],
    )
    lokr_factor: int | None = setting(
        None,
        "The largest side of a new LoKr's first factor. A lower one gives more weights to train. Default: "
        "about the square root of the layer's side.",
        resume="fixed",
        minimum=1,
        maximum=8192,
        needs=[Need(lambda s: s.method == "lokr", "without `method='lokr'`"), _NEW_LORA[1]],
    )
    init_lora: str | None = setting(
        None,
        "A LoRA to go on training, with its layers, rank and alpha: its file, or a run's folder.",
        resume="fixed",
        is_path=True,
    )
    master_weights: bool = setting(
        True,
        "In full training, keeps weights and optimizer state in fp32. Without it they take half the "
        "memory, but bf16 rounds small updates away.",
        resume="fixed",
        needs=[
            Need(lambda s: s.method == "full", "without `method='full'`"),
            Need(lambda s: not s.is_fp32, "because the run computes in fp32"),
        ],
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.lora_targets:  # A flag gives them as one text.
            targets = " ".join(self.lora_targets).replace(",", " ").split()
            object.__setattr__(self, "lora_targets", tuple(targets))


@dataclasses.dataclass(frozen=True, kw_only=True)
class OptimizerSettings(Settings):
    """The optimizer, its learning rate, and the average of the weights."""

    optimizer: str = setting(
        "adamw",
        f"One of {', '.join(_OPTIMIZERS)}, or the import path of a torch.optim.Optimizer, such as "
        "torch.optim.RAdam. adamw-8bit needs torchao and a C compiler.",
        resume="fixed",
    )
    optimizer_args: tuple[str, ...] = setting(
        (), "Arguments for the optimizer's class, each as name=value, such as d_coef=2.", resume="fixed"
    )
    learning_rate: float | None = setting(
        None,
        "The peak learning rate. Default: 1e-4, or 1e-5 in full training; 1 for Prodigy; and the class's own "
        "for an import path.",
        resume="free",
        minimum=0,
    )
    lr_schedule: Literal["constant", "linear", "cosine"] = setting(
        "constant", "How the learning rate decays after the warm-up.", resume="free", needs=[_DECAY]
    )
    lr_warmup_steps: int = setting(
        0, "Steps over which the learning rate rises to its peak.", resume="free", minimum=0
    )
    lr_final_share: float = setting(
        0.0,
        "The share of the peak that the decay ends on.",
        resume="free",
        minimum=0,
        maximum=1,
        needs=[Need(lambda s: s.lr_schedule != "constant", "with a constant `lr_schedule`"), _DECAY],
    )
    lr_scaling: Literal["none", "linear", "sqrt"] = setting(
        "none",
        "Multiplies the learning rate by `batches_per_step` times `batch_size`, or by its square root.",
        resume="free",
        needs=[
            Need(
                lambda s: not s.batch_tokens or (s.batches_per_step or s.world_size) > 1,
                "under `batch_tokens`, where it counts only `batches_per_step`, which is 1",
            ),
            Need(
                lambda s: (s.batches_per_step or s.world_size) * (s.batch_size or 1) > 1,
                "because a step has one sample",
            ),
        ],
    )
    adam_beta1: float = setting(
        0.9, "The decay of AdamW's first moment.", resume="free", minimum=0, maximum=0.999999, needs=_ADAM
    )
    adam_beta2: float = setting(
        0.999, "The decay of AdamW's second moment.", resume="free", minimum=0, maximum=0.999999, needs=_ADAM
    )
    adam_epsilon: float = setting(
        1e-8, "What is added to AdamW's denominator.", resume="free", above=0, needs=_ADAM
    )
    weight_decay: float = setting(0.0, "The optimizer's weight decay.", resume="free", minimum=0)
    max_grad_norm: float = setting(
        1.0, "Clips gradients to this norm. 0 turns clipping off.", resume="free", minimum=0
    )
    ema_decay: float = setting(
        0.0,
        "Keeps a moving average of the weights with this decay, such as 0.99. The loss on fixed noise, "
        "samples and saved weights then use it. 0 turns it off.",
        resume="fixed",
        minimum=0,
        maximum=0.999999,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        parts = re.split("[.:]", self.optimizer)
        if self.is_imported and len(parts) == 1:
            raise SettingsError(
                f"`optimizer` cannot be {self.optimizer!r}. {suggest(self.optimizer.lower(), _OPTIMIZERS)} "
                "Any other needs its import path, such as torch.optim.RAdam."
            )
        # Recipes are shared, and importing runs code: `__main__` and some standard modules start programs.
        if parts[0] in sys.stdlib_module_names or any(part.startswith("_") for part in parts):
            raise SettingsError(
                f"`optimizer` cannot be {self.optimizer!r}, which is private or in Python's own library. "
                "Give the public path of a subclass of torch.optim.Optimizer."
            )
        # One text may hold several, as other trainers take them.
        items = (item for text in self.optimizer_args for item in re.split(r"[ ,](?=\w+=)", text))
        object.__setattr__(self, "optimizer_args", tuple(filter(None, (item.strip(" ,") for item in items))))
        arguments = self.arguments
        if "lr" in arguments:
            raise SettingsError("`optimizer_args` cannot set lr. Use `learning_rate`.")
        for argument in arguments.keys() & _OPTIONS_OF_ARGUMENTS.keys():
            for option in _OPTIONS_OF_ARGUMENTS[argument]:
                if getattr(self, option) != getattr(OptimizerSettings, option):
                    raise SettingsError(
                        f"Both `{option}` and {argument} in `optimizer_args` are set. Give one."
                    )

    @property
    def is_imported(self) -> bool:
        return self.optimizer not in _OPTIMIZERS

    @property
    def can_shard(self) -> bool:
        return self.optimizer in _SHARDABLE

    @property
    def arguments(self) -> dict[str, Any]:
        """`optimizer_args` by name."""
        found: dict[str, Any] = {}
        for item in self.optimizer_args:
            name, _, text = (part.strip() for part in item.partition("="))
            if name in found:
                raise SettingsError(f"`optimizer_args` sets {name} twice. Keep one.")
            try:
                if not name.isidentifier() or len(item) > _LONGEST_ARGUMENT:
                    raise ValueError(item)
                found[name] = _literal(text)
            except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
                raise SettingsError(
                    f"`optimizer_args` cannot hold {item[:80]!r}. Write name=value, where the value is a "
                    "number, a word, true, false, none, or several numbers, as in betas=0.9,0.99."
                ) from None
        return found


def _literal(text: str) -> Any:
    """Never runs the text."""
    if text.isidentifier():
        return {"true": True, "false": False, "none": None, "inf": float("inf")}.get(text.lower(), text)
    return ast.literal_eval(text)
