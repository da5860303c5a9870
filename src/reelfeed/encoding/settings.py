"""The options of `encode`."""

import dataclasses
from typing import Literal

from reelfeed.settings import Settings, setting

Precision = Literal["bfloat16", "float16", "float32"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class EncodeSettings(Settings):
    device: str | None = setting(
        None, "Where the models run, such as cpu or cuda:1. Default: this rank's GPU."
    )
    posterior: Literal["mode", "sample"] = setting(
        "mode", "Store the VAE's mode, or its spread too, so that every visit draws a new sample."
    )
    cache_dtype: Precision = setting("bfloat16", "The type in which tensors are stored.")
    vae_dtype: Precision | None = setting(None, "The type in which the VAE runs. Default: the family's best.")
    decode_workers: int | None = setting(
        None, "Processes that decode. Default: one per core, up to 8.", minimum=1
    )
    planner: str | None = setting(
        None, "Editing: a Qwen2.5-VL folder or hub id, to cache the planner stream's inputs too."
    )
    vit_resolution: int = setting(
        224, "Side of a square with the largest area that the planner's ViT sees.", minimum=56, maximum=4096
    )
    vit_fps: float = setting(2.0, "Frames per second that the planner's ViT sees of a video.", above=0)
    vit_frames: int = setting(12, "Most frames that the planner's ViT sees of a video.", minimum=2)
