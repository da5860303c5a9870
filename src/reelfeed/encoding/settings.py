"""The options of `encode`."""

import dataclasses
from typing import Literal

from reelfeed.settings import Settings, setting

Precision = Literal["bfloat16", "float16", "float32"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class EncodeSettings(Settings):
    device: str | None = setting(
        None, "Where the models run, such as cpu or cuda:1. Default: this rank's GPU.", resume="launch"
    )
    posterior: Literal["mode", "sample"] = setting(
        "mode",
        "Store the VAE's mode, or its spread too, so that every visit draws a new sample.",
        resume="data",
    )
    cache_dtype: Precision = setting("bfloat16", "The type in which tensors are stored.", resume="data")
    vae_dtype: Precision | None = setting(
        None, "The type in which the VAE runs. Default: the family's best.", resume="data"
    )
    decode_workers: int | None = setting(
        None, "Processes that decode. Default: one per core, up to 8.", resume="launch", minimum=1
    )
    planner: str | None = setting(
        None,
        "Editing: a Qwen2.5-VL folder or hub id, to cache the planner stream's inputs too.",
        resume="data",
        is_path=True,
    )
    vit_resolution: int = setting(
        224,
        "Side of a square with the largest area that the planner's ViT sees.",
        resume="data",
        minimum=56,
        maximum=4096,
    )
    vit_fps: float = setting(
        2.0, "Frames per second that the planner's ViT sees of a video.", resume="data", above=0
    )
    vit_frames: int = setting(
        12, "Most frames that the planner's ViT sees of a video.", resume="data", minimum=2
    )
