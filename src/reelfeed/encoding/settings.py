"""The options of `encode`."""

import dataclasses
from typing import Literal

from reelfeed.datasets.settings import FOOTAGE
from reelfeed.errors import SettingsError
from reelfeed.families.settings import EncoderFiles
from reelfeed.settings import MOST_WORKERS, Need, setting

Precision = Literal["bfloat16", "float16", "float32"]

CACHE = Need(lambda s: not s.from_pixels, "because `from_pixels` uses no cache")
_OF_PLANNER = (FOOTAGE, CACHE, Need(lambda s: s.planner, "without `planner`"))


@dataclasses.dataclass(frozen=True, kw_only=True)
class EncodeSettings(EncoderFiles):
    device: str | None = setting(
        None,
        "Where the models run, such as cpu or cuda:1. Default: this rank's GPU, or else the CPU.",
        resume="launch",
    )
    posterior: Literal["mode", "sample"] = setting(
        "mode",
        "What is stored of the VAE's output. 'mode' stores its most likely latents. 'sample' stores their "
        "spread too, which doubles their size, and each visit then draws new latents.",
        resume="data",
        needs=[FOOTAGE],
    )
    cache_dtype: Precision = setting(
        "bfloat16",
        "The type in which the cache stores tensors. float32 takes twice the space.",
        resume="data",
        needs=[FOOTAGE, CACHE],
    )
    vae_dtype: Precision | None = setting(
        None,
        "The type in which the VAE runs. Default: the one that suits the model's family.",
        resume="data",
        needs=[FOOTAGE],
    )
    decode_workers: int | None = setting(
        None,
        "Processes that decode files ahead of the VAE. Default: one per core, up to 8.",
        resume="launch",
        minimum=1,
        maximum=MOST_WORKERS,
        needs=[FOOTAGE, CACHE],
    )
    planner: str | None = setting(
        None,
        "Editing: the folder or hub id of a Qwen2.5-VL model that reads the instruction and the sources, "
        "as in Bernini. The cache then holds that planner's inputs too.",
        resume="data",
        is_path=True,
        needs=[FOOTAGE, CACHE],
    )
    system_prompts: str | None = setting(
        None,
        "With `planner`: a JSON file that gives the system prompt of each task, such as "
        '{"v2v": "...", "default": "..."}, where "default" is for all other tasks. To go on training '
        "Bernini's planner, give the prompts that it was trained with. Default: reelfeed's own.",
        resume="data",
        is_path=True,
        needs=[FOOTAGE, CACHE],
    )
    vit_resolution: int = setting(
        224,
        "With `planner`: the largest size at which its vision encoder (ViT) sees a frame, as the side of a "
        "square of the same area.",
        resume="data",
        minimum=56,
        maximum=4096,
        needs=[*_OF_PLANNER],
    )
    vit_fps: float = setting(
        2.0,
        "With `planner`: the frames per second that its ViT sees of a video.",
        resume="data",
        above=0,
        maximum=1000,
        needs=[*_OF_PLANNER],
    )
    vit_frames: int = setting(
        12,
        "With `planner`: the most frames that its ViT sees of a video.",
        resume="data",
        minimum=2,
        maximum=4096,
        needs=[*_OF_PLANNER],
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.system_prompts is not None and self.planner is None:
            raise SettingsError(
                "`system_prompts` are for the planner. Give `planner` too, or leave them out."
            )
