"""The options that decide which samples each step holds, and how much each weighs."""

import dataclasses
from typing import Literal, Self

from reelfeed.errors import SettingsError
from reelfeed.settings import Settings, setting


@dataclasses.dataclass(frozen=True, kw_only=True)
class ScheduleSettings(Settings):
    batch_size: int | None = setting(
        None, "Samples in a batch. Default: 1, without batch_tokens.", resume="data", minimum=1, maximum=2**31
    )
    batch_tokens: int | None = setting(
        None,
        "Most tokens in a batch: a budget that counts frames and area.",
        resume="data",
        minimum=1,
        maximum=2**40,
    )
    base_resolution: tuple[int, ...] | None = setting(
        None,
        "The side, or height and width, at which batch_size holds. Other sizes scale it by area.",
        resume="data",
        minimum=1,
        maximum=2**15,
    )
    pack: bool = setting(False, "Join samples of different shapes in one token sequence.", resume="data")
    batches_per_step: int | None = setting(
        None,
        "Batches in one optimizer step, over all ranks. Default: the number of ranks.",
        resume="data",
        minimum=1,
        maximum=2**20,
    )
    balance_ranks: int | None = setting(
        None,
        "How many batches of like cost are drawn together. Default: the number of ranks. 1 mixes fully.",
        resume="data",
        minimum=1,
    )
    loss_mean: Literal["step", "sample", "token"] = setting(
        "step",
        "Average over each step's samples, or weigh every sample or token of the epoch the same.",
        resume="data",
    )
    seed: int = setting(
        0, "Seed of the order and of every random choice.", resume="data", minimum=0, maximum=2**64 - 1
    )
    shuffle: bool = setting(True, "Draw a new order for every epoch.", resume="data")
    drop_last: bool = setting(
        False, "Leave out the samples that do not fill a batch or a step.", resume="data"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.batch_size is not None and self.batch_tokens is not None:
            raise SettingsError(
                f"batch_size={self.batch_size} and batch_tokens={self.batch_tokens} both size the batch. "
                "Give only one."
            )
        if self.base_resolution is None:
            return
        if len(self.base_resolution) not in (1, 2):
            raise SettingsError(
                f"base_resolution must be one side, or a height and a width, not {self.base_resolution}."
            )
        if self.batch_tokens is not None or self.pack:
            raise SettingsError("base_resolution scales batch_size. Leave it out with batch_tokens or pack.")

    def for_world(self, world_size: int) -> Self:
        """These settings with every default filled in. From here on the number of ranks does not matter."""
        batches_per_step = self.batches_per_step or world_size
        return dataclasses.replace(
            self,
            batch_size=None if self.batch_tokens else self.batch_size or 1,
            batches_per_step=batches_per_step,
            balance_ranks=min(self.balance_ranks or world_size, batches_per_step),
        )
