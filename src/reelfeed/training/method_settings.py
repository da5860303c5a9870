"""Which weights are trained, and how they are updated. Importing this module does not import torch."""

import dataclasses
from typing import Literal

from reelfeed.settings import Need, Settings, setting

_NEW_LORA = (
    Need(lambda s: s.method == "lora", "with `method='full'`"),
    Need(
        lambda s: not s.init_lora or (s.option == "lora_rank" and s.init_lora_ranks == {s.lora_rank}),
        "because `init_lora` brings its own layers, rank and alpha",
    ),
)
_DECAY = Need(lambda s: s.lr_warmup_steps < s.num_steps, "because the run ends within `lr_warmup_steps`")


@dataclasses.dataclass(frozen=True, kw_only=True)
class MethodSettings(Settings):
    """Which weights are trained."""

    method: Literal["lora", "full"] = setting(
        "lora", "Whether to train a LoRA or every weight.", resume="fixed"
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
    """AdamW and its learning rate."""

    optimizer: Literal["adamw", "adamw-8bit"] = setting(
        "adamw", "adamw-8bit keeps its state in 8 bits, and needs torchao and a C compiler.", resume="fixed"
    )
    learning_rate: float | None = setting(
        None,
        "The peak learning rate. Default: 1e-4 for a LoRA, 1e-5 in full training.",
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
        0.9, "The decay of AdamW's first moment.", resume="free", minimum=0, maximum=0.999999
    )
    adam_beta2: float = setting(
        0.999, "The decay of AdamW's second moment.", resume="free", minimum=0, maximum=0.999999
    )
    adam_epsilon: float = setting(1e-8, "What is added to AdamW's denominator.", resume="free", above=0)
    weight_decay: float = setting(0.0, "AdamW's weight decay.", resume="free", minimum=0)
    max_grad_norm: float = setting(
        1.0, "Clips gradients to this norm. 0 turns clipping off.", resume="free", minimum=0
    )
