# `make generated` writes this file from the settings classes.
# fmt: off
# ruff: noqa

from collections.abc import Sequence
from os import PathLike
from typing import Literal, Optional, TypedDict, Union

class ScanOptions(TypedDict, total=False):
    layout: Optional[Literal['folder', 'huggingface', 'table', 'label-list', 'imagenet', 'mini-imagenet', 'kohya', 'musubi', 'diffusion-pipe', 'finetrainers', 'nemo', 'webdataset', 'bernini']]
    encoding: str
    split: str | None
    caption_prefix: str
    caption_extension: str | None
    caption_lines: Optional[Literal['whole', 'first', 'variants']]
    caption_column: str | None
    path_column: str | None
    where: str | None
    media_root: str | PathLike[str] | None
    subset_file: str | PathLike[str] | None
    frame_folders: bool
    masks: str | PathLike[str] | None
    control: str | PathLike[str] | None
    verify: bool
    scan_workers: int | None
    time_limit_seconds: float

class PlanOptions(TypedDict, total=False):
    resolution: int | Sequence[int]
    height: int | None
    width: int | None
    max_pixels: int | None
    reference_resolution: int | None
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
    repeats: int
    holdout: float
    max_file_bytes: int | None

class EncodeOptions(TypedDict, total=False):
    device: str | None
    posterior: Literal['mode', 'sample']
    cache_dtype: Literal['bfloat16', 'float16', 'float32']
    vae_dtype: Optional[Literal['bfloat16', 'float16', 'float32']]
    decode_workers: int | None
    planner: str | PathLike[str] | None
    vit_resolution: int
    vit_fps: float
    vit_frames: int

class LoaderOptions(TypedDict, total=False):
    base_resolution: int | Sequence[int] | None
    num_threads: int | None
    prefetch: int | None
    max_failures: int | None
    stats_dir: str | PathLike[str] | None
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
    planner_stream: bool
    mask_ratio: float
    keys: Literal['reelfeed', 'bernini']
    expert_boundary: float | None
    head_dim: int
