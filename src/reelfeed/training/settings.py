"""The trainer's options. Importing this module does not import torch."""

import dataclasses
import numbers
import re
from typing import Literal

from reelfeed.errors import SettingsError
from reelfeed.settings import Settings, setting

DEFAULT_STEPS = 1000
_MOST_GB = 2000  # More than this is a size in MB.


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainSettings(Settings):
    """What is trained, and for how long."""

    steps: int | None = setting(
        None, f"Optimizer steps in all. Default: {DEFAULT_STEPS}.", resume="free", minimum=1
    )
    epochs: int | None = setting(None, "Passes over the data, in place of steps.", resume="free", minimum=1)
    method: Literal["lora", "full"] = setting("lora", "Train a LoRA, or every weight.", resume="fixed")
    lora_rank: int = setting(16, "Rank of a new LoRA.", resume="fixed", minimum=1)
    lora_alpha: float | None = setting(
        None, "Alpha of a new LoRA. Default: its rank.", resume="fixed", above=0
    )
    lora_targets: tuple[str, ...] | None = setting(
        None, "Ends of the names of the layers that a new LoRA adapts. Default: the family's.", resume="fixed"
    )
    init_lora: str | None = setting(
        None, "A LoRA to go on training: its file, or a run's folder.", resume="fixed", is_path=True
    )
    experts: Literal["both", "high", "low"] = setting(
        "both", "Which of a two-expert model's to train.", resume="fixed"
    )
    master_weights: bool = setting(
        True, "In full training, keep weights and optimizer state in fp32.", resume="fixed"
    )
    from_pixels: bool = setting(
        False, "Use no cache: decode, augment and encode at every visit.", resume="data"
    )
    synthetic_samples: int = setting(
        1024, "Number of samples when DATA is synthetic:SHAPES.", resume="data", minimum=1
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.steps and self.epochs:
            raise SettingsError(f"Both steps ({self.steps}) and epochs ({self.epochs}) are set. Give one.")
        if self.lora_targets:  # A flag gives them as one text.
            object.__setattr__(
                self, "lora_targets", tuple(" ".join(self.lora_targets).replace(",", " ").split())
            )


@dataclasses.dataclass(frozen=True, kw_only=True)
class DenoiserSettings(Settings):
    """Where the denoiser's weights come from, and how they are held."""

    denoiser_file: str | None = setting(
        None, "A single-file checkpoint in place of the model's denoiser.", resume="free", is_path=True
    )
    second_denoiser_file: str | None = setting(
        None, "The same for the low-noise expert of a model with two.", resume="free", is_path=True
    )
    precision: Literal["auto", "bf16", "fp16", "fp32"] = setting(
        "auto",
        "Type to compute in. auto: bf16 on a GPU, fp16 on one without bf16, fp32 on the CPU.",
        resume="fixed",
    )
    fp8_base: bool = setting(False, "Store the frozen weights of the blocks in fp8.", resume="fixed")
    offload_blocks: float = setting(
        0.0, "Share of blocks whose frozen weights wait in CPU memory.", resume="launch", minimum=0, maximum=1
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class OptimizerSettings(Settings):
    """AdamW and its learning rate."""

    optimizer: Literal["adamw", "adamw-8bit"] = setting("adamw", "adamw-8bit needs torchao.", resume="fixed")
    learning_rate: float | None = setting(
        None, "Peak learning rate. Default: 1e-4 for a LoRA, 1e-5 in full training.", resume="free", minimum=0
    )
    lr_schedule: Literal["constant", "linear", "cosine"] = setting(
        "constant", "Decay after the warm-up.", resume="free"
    )
    lr_warmup_steps: int = setting(
        0, "Steps over which the learning rate rises to its peak.", resume="free", minimum=0
    )
    lr_final_share: float = setting(
        0.0, "Share of the peak that the decay ends on.", resume="free", minimum=0, maximum=1
    )
    lr_scaling: Literal["none", "linear", "sqrt"] = setting(
        "none",
        "Multiply the learning rate by batches_per_step x batch_size, or by its square root.",
        resume="free",
    )
    adam_beta1: float = setting(
        0.9, "Decay of AdamW's first moment.", resume="free", minimum=0, maximum=0.999999
    )
    adam_beta2: float = setting(
        0.999, "Decay of AdamW's second moment.", resume="free", minimum=0, maximum=0.999999
    )
    adam_epsilon: float = setting(1e-8, "Added to AdamW's denominator.", resume="free", above=0)
    weight_decay: float = setting(0.0, "AdamW's weight decay.", resume="free", minimum=0)
    max_grad_norm: float = setting(1.0, "Clip gradients to this norm. 0: never.", resume="free", minimum=0)


@dataclasses.dataclass(frozen=True, kw_only=True)
class NoiseSettings(Settings):
    """How noise levels are drawn and weighted. Sigma runs from 0 (clean) to 1 (pure noise)."""

    timesteps: Literal["uniform", "logit-normal", "mode", "by-task"] = setting(
        "uniform",
        "Distribution of sigma before the shift. by-task: Bernini's, and its shift, for each editing task.",
        resume="free",
    )
    logit_mean: float = setting(
        0.0, "Mean of the logit-normal distribution.", resume="free", minimum=-10, maximum=10
    )
    logit_std: float = setting(1.0, "Its standard deviation.", resume="free", above=0, maximum=10)
    mode_scale: float = setting(
        1.29, "Peakedness of the mode distribution.", resume="free", minimum=-1, maximum=1.75
    )
    shift: float | None = setting(
        None,
        "Above 1, favours high noise. Default: the family's for each sample's size.",
        resume="free",
        above=0,
    )
    shift_tokens: int | None = setting(
        None,
        "The token count at which shift holds; it grows with the square root of a sample's.",
        resume="free",
        minimum=1,
    )
    min_sigma: float = setting(
        0.0, "Lowest noise level, after the shift.", resume="free", minimum=0, maximum=1
    )
    max_sigma: float = setting(
        1.0, "Highest noise level, after the shift.", resume="free", minimum=0, maximum=1
    )
    loss_weighting: Literal["none", "linear", "bell", "cosmap"] = setting(
        "none", "Weight of a sample's loss, by its noise level.", resume="free"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.min_sigma >= self.max_sigma:
            raise SettingsError(f"min_sigma ({self.min_sigma}) must be below max_sigma ({self.max_sigma}).")
        if self.timesteps == "by-task" and self.shift:
            raise SettingsError(f"by-task timesteps bring their own shifts. Leave shift ({self.shift}) out.")
        if self.shift_tokens and self.shift is None:
            raise SettingsError(f"shift_tokens ({self.shift_tokens}) scales a shift. Set shift too.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class OutputSettings(Settings):
    """What a run writes, and when. An interval of 0 means only at the end."""

    save: bool = setting(
        True, "Write checkpoints and final weights. Benchmarks turn this off.", resume="launch"
    )
    checkpoint_every: int = setting(250, "Steps between checkpoints.", resume="free", minimum=0)
    keep_checkpoints: int = setting(2, "How many of the newest checkpoints stay.", resume="free", minimum=1)
    eval_every: int = setting(
        250, "Steps between measurements of the loss on fixed noise.", resume="free", minimum=0
    )
    eval_samples: int = setting(
        16, "Most samples in such a measurement. 0: measure nothing.", resume="free", minimum=0
    )
    sample_every: int = setting(250, "Steps between samples of the prompts.", resume="free", minimum=0)
    trackers: tuple[Literal["tensorboard", "wandb"], ...] = setting(
        (), "Where else metrics go.", resume="launch"
    )
    log_format: Literal["auto", "plain", "amd"] = setting(
        "auto",
        "auto: a bar in a terminal, else plain: a line per step. amd: AMDiffusionBenchmark's line.",
        resume="launch",
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class SampleSettings(Settings):
    """Images and videos generated from prompts."""

    prompt: str | None = setting(None, "A prompt to sample.", resume="free")
    prompt_file: str | None = setting(
        None, "A UTF-8 file of further prompts, one on each line.", resume="free", is_path=True
    )
    negative_prompt: str = setting("", "What guidance steers away from.", resume="free")
    sample_image: str | None = setting(
        None, "The first frame, for an image-to-video model.", resume="free", is_path=True
    )
    sample_source: tuple[str, ...] = setting(
        (), "An image or video to edit or refer to. Repeat the flag for several.", resume="free", is_path=True
    )
    sample_frames: int | None = setting(
        None, "Frames in a sample; 1 gives an image.", resume="free", minimum=1
    )
    sample_height: int | None = setting(None, "Height of a sample, in pixels.", resume="free", minimum=1)
    sample_width: int | None = setting(None, "Width of a sample, in pixels.", resume="free", minimum=1)
    sample_steps: int | None = setting(
        None, "Denoising steps. Default: the family's.", resume="free", minimum=1
    )
    sample_guidance: float | None = setting(
        None, "Guidance scale. Default: the family's.", resume="free", minimum=0
    )
    sample_seed: int = setting(0, "Seed of the starting noise.", resume="free", minimum=0, maximum=2**63 - 1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.sample_image and self.sample_source:
            raise SettingsError("sample_image continues a frame, and sample_source edits. Give only one.")

    @property
    def has_prompts(self) -> bool:
        return bool(self.prompt or self.prompt_file)


@dataclasses.dataclass(frozen=True, kw_only=True)
class LaunchSettings(Settings):
    """How this launch uses its machines. A checkpoint remembers none of these."""

    sharding: Literal["none", "full", "hybrid"] = setting(
        "none",
        "none: DDP. full: FSDP2 over all ranks. hybrid: FSDP2 within groups of shard_ranks.",
        resume="launch",
    )
    shard_ranks: int | None = setting(
        None,
        "Ranks that share one copy under hybrid sharding. Default: those of one machine.",
        resume="launch",
        minimum=1,
    )
    sequence_ranks: int = setting(
        1, "Ranks that share each batch's tokens (Ulysses).", resume="launch", minimum=1
    )
    compile: bool = setting(False, "Compile each block, once for all shapes.", resume="launch")
    attention: str = setting(
        "auto",
        "A kernel of PyTorch's (auto, cudnn, flash, efficient, math), or diffusers:<backend>.",
        resume="launch",
    )
    recompute: float | None = setting(
        None,
        "Share of blocks with activation checkpointing. Default: 1 on a GPU, 0 on the CPU.",
        resume="launch",
        minimum=0,
        maximum=1,
    )
    keep_attention: bool = setting(
        False, "In those blocks, keep attention's output: faster, but larger.", resume="launch"
    )
    activation_budget: float | None = setting(
        None,
        "In place of recompute: the share of activation memory that compiled blocks may keep.",
        resume="launch",
        minimum=0,
        maximum=1,
    )
    local_copy: str | None = setting(
        None, "A folder that keeps what is read of a remote cache.", resume="launch", is_path=True
    )
    local_copy_bytes: int = setting(
        50_000_000_000, "The most that this folder holds.", resume="launch", minimum=1
    )
    fit: str | None = setting(
        None,
        "A GPU's size in GB, or auto for this one's. Picks the fastest memory settings that fit it.",
        resume="launch",
    )
    gpu_gb: float | None = setting(
        None,
        "The GPU size that the run is checked against. Default: this GPU's.",
        resume="launch",
        above=0,
        maximum=_MOST_GB,
    )
    memory_cap_gb: float | None = setting(
        None, "Fail above this much GPU memory, in 10^9 bytes.", resume="launch", above=0
    )
    peak_tflops: float | None = setting(
        None, "Peak of one device, for MFU. Default: by its name.", resume="launch", above=0
    )
    profile_step: int | None = setting(
        None, "Write a profiler trace of this step.", resume="launch", minimum=1
    )
    new_data: bool = setting(
        False, "On resuming, take up DATA as it is now, in a new epoch.", resume="launch"
    )

    def __post_init__(self) -> None:
        if isinstance(self.fit, numbers.Real):
            object.__setattr__(self, "fit", str(self.fit))
        super().__post_init__()
        if self.fit is not None:
            size = re.fullmatch(r"auto|(\d+(?:\.\d*)?) ?(?:gb?)?", self.fit.strip().lower())
            if not size or not 0 < float(size[1] or 1) <= _MOST_GB:
                raise SettingsError(
                    f"fit cannot be {self.fit!r}. Give a GPU's size in GB, such as 24, or auto."
                )
            object.__setattr__(self, "fit", size[1] or "auto")
        if self.shard_ranks and self.sharding != "hybrid":
            raise SettingsError(f"shard_ranks ({self.shard_ranks}) needs sharding to be hybrid.")
        if self.activation_budget is not None and (not self.compile or self.recompute):
            raise SettingsError("activation_budget needs compile, and takes the place of recompute.")

    @property
    def fit_gb(self) -> float | None:
        return None if self.fit in (None, "auto") else float(str(self.fit))
