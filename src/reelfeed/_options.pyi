# `make generated` writes this file from the settings classes.
# fmt: off
# ruff: noqa

from collections.abc import Sequence
from os import PathLike
from typing import Literal, Optional, TypedDict, Union

class ScanOptions(TypedDict, total=False):
    layout: str | None
    encoding: str
    split: str | None
    trigger: str
    default_caption: str | None
    regularization: bool
    shuffle_tags: bool
    tag_dropout: float
    keep_tags: int
    tag_variants: int
    caption_prefix: str
    edits: str | PathLike[str] | None
    caption_extension: str | None
    caption_lines: Optional[Literal['whole', 'first', 'variants']]
    caption_column: str | None
    path_column: str | None
    where: str | None
    exclude: str | Sequence[str]
    columns: str | Sequence[str]
    media_root: str | PathLike[str] | None
    subset_file: str | PathLike[str] | None
    frame_folders: bool
    masks: str | PathLike[str] | None
    control: str | PathLike[str] | None
    trust_table: bool
    verify: bool
    scan_workers: int | None
    time_limit_seconds: float

class PlanOptions(TypedDict, total=False):
    resolution: int | str | Sequence[int | str]
    height: int | None
    width: int | None
    max_pixels: int | None
    short_side: int | None
    reference_resolution: int | str | None
    upscale: bool
    buckets: Literal['aspect', 'nemo']
    pixel_multiple: int | None
    background: int | Sequence[int]
    frames: int | Sequence[int]
    every_length: bool
    fps: float | None
    frame_step: int | None
    duration_seconds: float | None
    clips: Literal['head', 'middle', 'chunks', 'sliding', 'even', 'whole', 'full', 'stills', 'random']
    clips_per_video: int
    clip_stride: int | None
    short: Literal['skip', 'pad']
    num_clips: int | None
    clip_overlap: bool
    spacing: Literal['even', 'vjepa2']
    keyframe_starts: bool
    stills_as_clips: bool
    audio_rate: int | None
    clean: bool | None
    split_shots: bool | None
    crop_borders: bool | None
    drop_duplicates: bool | None
    repeats: int
    holdout: float
    max_file_bytes: int | None

class EncodeOptions(TypedDict, total=False):
    vae_file: str | PathLike[str] | None
    text_encoder_file: str | PathLike[str] | Sequence[str | PathLike[str]]
    image_encoder_file: str | PathLike[str] | None
    device: str | None
    posterior: Literal['mode', 'sample']
    cache_dtype: Literal['bfloat16', 'float16', 'float32']
    vae_dtype: Optional[Literal['bfloat16', 'float16', 'float32']]
    decode_workers: int | None
    planner: str | PathLike[str] | None
    system_prompts: str | PathLike[str] | None
    vit_resolution: int
    vit_fps: float
    vit_frames: int

class LoaderOptions(TypedDict, total=False):
    base_resolution: int | Sequence[int] | None
    num_threads: int | None
    prefetch: int | None
    shuffle_buffer_bytes: int
    max_failures: int | None
    stats_dir: str | PathLike[str] | None
    num_workers: int
    crop_scale: float | Sequence[float] | None
    crop_ratio: float | Sequence[float]
    flip: float
    decode_processes: int | None
    num_views: int | None
    caption_dropout: float
    pad_multiple: int
    image_dropout: float
    video_dropout: float
    max_latent_frames: int | None
    max_source_id: int
    interpolate_source_ids: bool
    planner_stream: bool
    system_prompts: str | PathLike[str] | None
    mask_ratio: float
    keys: Literal['reelfeed', 'bernini']
    expert_boundary: float | None
    head_dim: int

class TrainOptions(TypedDict, total=False):
    method: Literal['lora', 'lokr', 'dora', 'full']
    lora_rank: int
    lora_alpha: float | None
    lora_targets: str | Sequence[str] | None
    lokr_factor: int | None
    init_lora: str | PathLike[str] | None
    master_weights: bool
    steps: int | None
    epochs: int | None
    experts: Literal['both', 'high', 'low']
    from_pixels: bool
    partial: bool
    synthetic_samples: int
    denoiser_file: str | PathLike[str] | None
    second_denoiser_file: str | PathLike[str] | None
    precision: Literal['auto', 'bf16', 'fp16', 'fp32']
    fit: float | str | None
    fp8_base: bool
    offload_blocks: float
    optimizer: str
    optimizer_args: str | Sequence[str]
    learning_rate: float | None
    lr_schedule: Literal['constant', 'linear', 'cosine']
    lr_warmup_steps: int
    lr_final_share: float
    lr_scaling: Literal['none', 'linear', 'sqrt']
    adam_beta1: float
    adam_beta2: float
    adam_epsilon: float
    weight_decay: float
    max_grad_norm: float
    ema_decay: float
    timesteps: Literal['uniform', 'logit-normal', 'mode', 'by-task']
    logit_mean: float
    logit_std: float
    mode_scale: float
    shift: float | None
    shift_tokens: int | None
    min_sigma: float
    max_sigma: float
    loss_weighting: Literal['none', 'linear', 'bell', 'cosmap']
    batch_size: int | None
    batch_tokens: int | None
    base_resolution: int | Sequence[int] | None
    pack: bool
    batches_per_step: int | None
    balance_ranks: int | None
    loss_mean: Literal['step', 'sample', 'token']
    seed: int
    shuffle: Literal[True, False, 'shards']
    drop_last: bool
    save: bool
    checkpoint_every: int
    keep_checkpoints: int
    save_dtype: Literal['float32', 'bfloat16', 'float16']
    eval_every: int
    eval_samples: int
    sample_every: int
    trackers: Union[Literal['tensorboard', 'wandb'], Sequence[Literal['tensorboard', 'wandb']]]
    log_format: Literal['auto', 'plain', 'amd', 'none']
    prompt: str | Sequence[str] | None
    prompt_file: str | PathLike[str] | None
    negative_prompt: str
    sample_image: str | PathLike[str] | None
    sample_source: str | PathLike[str] | Sequence[str | PathLike[str]]
    sample_frames: int | None
    sample_height: int | None
    sample_width: int | None
    sample_steps: int | None
    sample_guidance: float | None
    sample_seed: int
    sharding: Literal['none', 'full', 'hybrid']
    shard_ranks: int | None
    sequence_ranks: int
    compile: bool
    attention: str
    recompute: float | None
    keep_attention: bool
    activation_budget: float | None
    local_copy: str | PathLike[str] | None
    local_copy_bytes: int
    checksums: bool
    gpu_gb: float | None
    memory_cap_gb: float | None
    peak_tflops: float | None
    profile_step: int | None
    resume_from: int | None
    new_data: bool
    layout: str | None
    encoding: str
    split: str | None
    trigger: str
    default_caption: str | None
    regularization: bool
    shuffle_tags: bool
    tag_dropout: float
    keep_tags: int
    tag_variants: int
    caption_prefix: str
    edits: str | PathLike[str] | None
    caption_extension: str | None
    caption_lines: Optional[Literal['whole', 'first', 'variants']]
    caption_column: str | None
    path_column: str | None
    where: str | None
    exclude: str | Sequence[str]
    columns: str | Sequence[str]
    media_root: str | PathLike[str] | None
    subset_file: str | PathLike[str] | None
    frame_folders: bool
    masks: str | PathLike[str] | None
    control: str | PathLike[str] | None
    trust_table: bool
    verify: bool
    scan_workers: int | None
    time_limit_seconds: float
    resolution: int | str | Sequence[int | str]
    height: int | None
    width: int | None
    max_pixels: int | None
    short_side: int | None
    reference_resolution: int | str | None
    upscale: bool
    buckets: Literal['aspect', 'nemo']
    pixel_multiple: int | None
    background: int | Sequence[int]
    frames: int | Sequence[int]
    every_length: bool
    fps: float | None
    frame_step: int | None
    duration_seconds: float | None
    clips: Literal['head', 'middle', 'chunks', 'sliding', 'even', 'whole', 'full', 'stills', 'random']
    clips_per_video: int
    clip_stride: int | None
    short: Literal['skip', 'pad']
    num_clips: int | None
    clip_overlap: bool
    spacing: Literal['even', 'vjepa2']
    keyframe_starts: bool
    stills_as_clips: bool
    audio_rate: int | None
    clean: bool | None
    split_shots: bool | None
    crop_borders: bool | None
    drop_duplicates: bool | None
    repeats: int
    holdout: float
    max_file_bytes: int | None
    vae_file: str | PathLike[str] | None
    text_encoder_file: str | PathLike[str] | Sequence[str | PathLike[str]]
    image_encoder_file: str | PathLike[str] | None
    device: str | None
    posterior: Literal['mode', 'sample']
    cache_dtype: Literal['bfloat16', 'float16', 'float32']
    vae_dtype: Optional[Literal['bfloat16', 'float16', 'float32']]
    decode_workers: int | None
    planner: str | PathLike[str] | None
    system_prompts: str | PathLike[str] | None
    vit_resolution: int
    vit_fps: float
    vit_frames: int
    caption_dropout: float
    pad_multiple: int
    crop_scale: float | Sequence[float] | None
    crop_ratio: float | Sequence[float]
    flip: float
    decode_processes: int | None
    image_dropout: float
    video_dropout: float
    max_latent_frames: int | None
    max_source_id: int
    interpolate_source_ids: bool
    num_threads: int | None
    prefetch: int | None
    shuffle_buffer_bytes: int
    max_failures: int | None
    stats_dir: str | PathLike[str] | None

class SampleOptions(TypedDict, total=False):
    prompt: str | Sequence[str] | None
    prompt_file: str | PathLike[str] | None
    negative_prompt: str
    sample_image: str | PathLike[str] | None
    sample_source: str | PathLike[str] | Sequence[str | PathLike[str]]
    sample_frames: int | None
    sample_height: int | None
    sample_width: int | None
    sample_steps: int | None
    sample_guidance: float | None
    sample_seed: int
    denoiser_file: str | PathLike[str] | None
    second_denoiser_file: str | PathLike[str] | None
    precision: Literal['auto', 'bf16', 'fp16', 'fp32']
    fit: float | str | None
    fp8_base: bool
    offload_blocks: float
    vae_file: str | PathLike[str] | None
    text_encoder_file: str | PathLike[str] | Sequence[str | PathLike[str]]
    image_encoder_file: str | PathLike[str] | None
