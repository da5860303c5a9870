"""The loader's options for samples with sources. Importing this module does not import torch."""

import dataclasses
from typing import Literal

from reelfeed.errors import SettingsError
from reelfeed.settings import Settings, setting


@dataclasses.dataclass(frozen=True, kw_only=True)
class EditingSettings(Settings):
    """Which sources a visit has, and how they are told apart."""

    image_dropout: float = setting(
        0.0, "Editing: share of visits without their image sources.", resume="data", minimum=0, maximum=1
    )
    video_dropout: float = setting(
        0.0, "Editing: share of visits without their video sources.", resume="data", minimum=0, maximum=1
    )
    max_latent_frames: int | None = setting(
        None, "Editing: cut every medium to this many latent frames.", resume="data", minimum=1
    )
    max_source_id: int = setting(
        5, "Editing: the highest source id that the model is trained with.", resume="free", minimum=1
    )
    interpolate_source_ids: bool = setting(
        True, "Editing: spread more sources than that evenly up to it.", resume="free"
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class StreamSettings(Settings):
    """What a batch holds. These are for a training loop of the user's own."""

    planner_stream: bool = setting(True, "Load the planner stream, if the cache has one.")
    mask_ratio: float = setting(1.0, "Share of the targets' ViT features to mask.", minimum=0, maximum=1)
    keys: Literal["reelfeed", "bernini"] = setting("reelfeed", "bernini: its key names, with noised targets.")
    expert_boundary: float | None = setting(
        None, "With Bernini's keys: noise above this sigma, and add a _low copy below it.", above=0, maximum=1
    )
    head_dim: int = setting(128, "With Bernini's keys: the width of an attention head.", minimum=6)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.expert_boundary is not None and self.keys != "bernini":
            raise SettingsError(
                "expert_boundary needs keys='bernini'. Other batches are clean: noise them twice."
            )
