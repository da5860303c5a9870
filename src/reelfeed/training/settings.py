"""The trainer's own options. Importing this module does not import torch."""

import dataclasses
from typing import Literal

from reelfeed.denoisers.settings import MOST_GB
from reelfeed.encoding.settings import CACHE
from reelfeed.errors import SettingsError
from reelfeed.generation.settings import PROMPTS
from reelfeed.settings import Need, Settings, setting
from reelfeed.training.method_settings import MethodSettings

DEFAULT_STEPS = 1000

_SAVING = Need(lambda s: s.save, "with `save=False`")
_RANKS = Need(lambda s: s.world_size > 1, "in a single process. Start several with torchrun")
_REMOTE = Need(lambda s: s.is_cache_remote, "because the run reads no remote cache")


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainSettings(MethodSettings):
    """What is trained, and for how long."""

    steps: int | None = setting(
        None, f"Optimizer steps of the whole run. Default: {DEFAULT_STEPS}.", resume="free", minimum=1
    )
    epochs: int | None = setting(
        None, "Passes over the data, in place of `steps`.", resume="free", minimum=1, maximum=10**6
    )
    experts: Literal["both", "high", "low"] = setting(
        "both",
        "Which denoiser to train, if the model has one for high noise and one for low.",
        resume="fixed",
    )
    from_pixels: bool = setting(
        False,
        "Uses no cache, and decodes, augments and encodes a sample every time it is used.",
        resume="data",
    )
    partial: bool = setting(
        False,
        "If DATA is a cache whose parts are still being encoded, trains on those that are finished. The run "
        "keeps to them until it is resumed with `new_data`.",
        resume="free",
        needs=[Need(lambda s: not (s.is_footage or s.is_synthetic), "because DATA is no cache")],
    )
    synthetic_samples: int = setting(
        1024,
        "The number of samples when the data is synthetic:SHAPES.",
        resume="data",
        minimum=1,
        maximum=10**8,
        needs=[Need(lambda s: s.is_synthetic, "because the data is not synthetic")],
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.steps and self.epochs:
            raise SettingsError(f"Both `steps={self.steps}` and `epochs={self.epochs}` are set. Give one.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class OutputSettings(Settings):
    """What a run writes, and when. An interval of 0 means only at the end."""

    save: bool = setting(
        True,
        "Writes checkpoints, final weights and the run's page. Benchmarks turn this off.",
        resume="launch",
    )
    checkpoint_every: int = setting(
        250,
        "Steps between checkpoints, each with a LoRA that is kept.",
        resume="free",
        minimum=0,
        needs=[_SAVING],
    )
    keep_checkpoints: int = setting(
        2,
        "How many of the newest checkpoints stay, to resume from. Every LoRA stays.",
        resume="free",
        minimum=1,
        needs=[_SAVING],
    )
    save_dtype: Literal["float32", "bfloat16", "float16"] = setting(
        "float32",
        "The type of the weights in a LoRA's files. 16 bits halve their size. Resuming stays exact.",
        resume="free",
        needs=[_SAVING, Need(lambda s: s.method != "full", "with `method='full'`")],
    )
    eval_every: int = setting(
        250,
        "Steps between measurements of the loss on fixed noise.",
        resume="free",
        minimum=0,
        needs=[Need(lambda s: s.eval_samples, "with `eval_samples=0`")],
    )
    eval_samples: int = setting(
        16, "The most samples on which that loss is measured. 0 turns it off.", resume="free", minimum=0
    )
    sample_every: int = setting(
        250, "Steps between samples of the prompts.", resume="free", minimum=0, needs=[PROMPTS]
    )
    trackers: tuple[Literal["tensorboard", "wandb"], ...] = setting(
        (), "Also sends the metrics to these packages, which you install yourself.", resume="launch"
    )
    log_format: Literal["auto", "plain", "amd", "none"] = setting(
        "auto",
        "How steps are shown. plain prints a line for each, and auto shows a bar instead in a terminal. "
        "amd prints AMDiffusionBenchmark's line, and none prints nothing.",
        resume="launch",
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class LaunchSettings(Settings):
    """How this launch uses its machines."""

    sharding: Literal["none", "full", "hybrid"] = setting(
        "none",
        "How GPUs share the model. With none, each holds a copy (DDP). full splits it over all of them "
        "(FSDP2), and hybrid within groups of `shard_ranks`.",
        resume="launch",
        needs=[_RANKS],
    )
    shard_ranks: int | None = setting(
        None,
        "The GPUs that share one copy under hybrid sharding. Default: those of one machine.",
        resume="launch",
        minimum=1,
        maximum=2**20,
        needs=[_RANKS],
    )
    sequence_ranks: int = setting(
        1,
        "The GPUs that share the tokens of each batch (Ulysses).",
        resume="launch",
        minimum=1,
        maximum=2**20,
    )
    compile: bool = setting(
        False, "Compiles each block of the denoiser, once for all shapes.", resume="launch"
    )
    attention: str = setting(
        "auto",
        "An attention kernel of PyTorch's (auto, cudnn, flash, efficient or math), or one of diffusers' as "
        "diffusers:<backend>.",
        resume="launch",
    )
    recompute: float | None = setting(
        None,
        "Gradient checkpointing: the share of blocks, from 0 to 1, that run again in the backward pass. "
        "Default: 1 on a GPU, 0 on the CPU.",
        resume="launch",
        minimum=0,
        maximum=1,
    )
    keep_attention: bool = setting(
        False,
        "Recomputed blocks keep the output of attention, which is faster and takes more memory.",
        resume="launch",
        needs=[Need(lambda s: s.recomputes, "because no block is recomputed. Set `recompute`")],
    )
    activation_budget: float | None = setting(
        None,
        "With `compile`, in place of `recompute`: the compiler chooses what to keep, within this share of "
        "the activations' memory.",
        resume="launch",
        minimum=0,
        maximum=1,
    )
    local_copy: str | None = setting(
        None,
        "A local folder that keeps what is read of a remote cache.",
        resume="launch",
        is_path=True,
        needs=[_REMOTE],
    )
    local_copy_bytes: int = setting(
        50_000_000_000,
        "The most bytes that `local_copy` holds.",
        resume="launch",
        minimum=1,
        needs=[Need(lambda s: s.local_copy, "without `local_copy`"), _REMOTE],
    )
    checksums: bool = setting(
        True,
        "Check every tensor that is read from the cache. Without this, reading is a little faster and damage "
        "can go unnoticed.",
        resume="launch",
        needs=[CACHE, Need(lambda s: not s.is_synthetic, "because synthetic data is not stored")],
    )
    gpu_gb: float | None = setting(
        None,
        "The GPU size that the run is checked against. Default: this GPU's.",
        resume="launch",
        above=0,
        maximum=MOST_GB,
    )
    memory_cap_gb: float | None = setting(
        None,
        "Makes the GPU run out of memory above this many 10^9 bytes, to try out a smaller card.",
        resume="launch",
        above=0,
        maximum=MOST_GB,
    )
    peak_tflops: float | None = setting(
        None,
        "The peak speed of one GPU, for the metric mfu. Default: known by the GPU's name.",
        resume="launch",
        above=0,
        needs=[Need(lambda s: not s.is_tiny, "because the FLOPs of a tiny model are not counted")],
    )
    profile_step: int | None = setting(
        None,
        "Writes a profiler trace of this step for each GPU.",
        resume="launch",
        minimum=1,
        needs=[
            Need(
                lambda s: s.steps_done < s.profile_step <= s.num_steps,
                "because that step is not among those to run",
            )
        ],
    )
    resume_from: int | None = setting(
        None,
        "Goes on from the checkpoint of this step. What the run has done since then moves to branches/.",
        resume="launch",
        minimum=1,
    )
    new_data: bool = setting(
        False,
        "On resuming, takes up the data as it is now. The epoch goes on with the samples that it has not had "
        "yet, the new ones among them.",
        resume="launch",
        needs=[
            Need(lambda s: s.steps_done, "because there is no checkpoint to resume"),
            Need(
                lambda s: s.steps_done < s.num_steps,
                "because no step is left to run. Raise `steps` or `epochs`",
            ),
        ],
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.shard_ranks and self.sharding != "hybrid":
            raise SettingsError(f"`shard_ranks={self.shard_ranks}` needs `sharding='hybrid'`.")
        if self.activation_budget is not None and (not self.compile or self.recompute):
            raise SettingsError("`activation_budget` needs `compile`, and takes the place of `recompute`.")
