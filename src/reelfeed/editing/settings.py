"""The loader's options for samples with sources. Importing this module does not import torch."""

import dataclasses

from reelfeed.settings import Need, Settings, setting

_PLANNER = Need(lambda s: s.has_planner, "because the batches hold no inputs of a planner")


@dataclasses.dataclass(frozen=True, kw_only=True)
class EditingSettings(Settings):
    """Which sources a visit has, and how they are told apart."""

    image_dropout: float = setting(
        0.0,
        "Editing: the share of visits that go without their source images.",
        resume="data",
        minimum=0,
        maximum=1,
    )
    video_dropout: float = setting(
        0.0,
        "Editing: the share of visits that go without their source videos.",
        resume="data",
        minimum=0,
        maximum=1,
    )
    max_latent_frames: int | None = setting(
        None,
        "Editing: cut the latents of every source and target to this many frames.",
        resume="data",
        minimum=1,
        maximum=2**31,
    )
    max_source_id: int = setting(
        5,
        "Editing: the highest source id that the model is trained with. The id tells a sample's sources "
        "apart; targets have 0.",
        resume="free",
        minimum=1,
        maximum=2**31,
    )
    interpolate_source_ids: bool = setting(
        True,
        "Editing: if a sample has more sources than `max_source_id`, spread their ids evenly up to it.",
        resume="free",
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class StreamSettings(Settings):
    """What a batch holds. These are for a training loop of the user's own."""

    planner_stream: bool = setting(
        True, "Editing: put the planner's inputs into batches, if the cache was encoded with `planner`."
    )
    system_prompts: str | None = setting(
        None,
        "Editing: the file that `encode` takes under this name, for a cache from before it stored them.",
        is_path=True,
        needs=[_PLANNER],
    )
    mask_ratio: float = setting(
        1.0,
        "Editing: the share of the targets' features that are masked, for the planner to predict.",
        minimum=0,
        maximum=1,
        needs=[_PLANNER],
    )
