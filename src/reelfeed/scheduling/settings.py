"""The options that decide which samples each step holds, and how much each weighs."""

import dataclasses
from typing import Literal, Self

from reelfeed.errors import SettingsError
from reelfeed.settings import Need, Settings, setting

_ORDER = Need(lambda s: s.order_matters, "because this forecast is the same in any order")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ScheduleSettings(Settings):
    batch_size: int | None = setting(
        None,
        "The most samples in a batch. Samples of one shape are cut evenly: 10 of them at 4 give batches of "
        "4, 3 and 3. Default: 1, unless `batch_tokens` is given.",
        resume="data",
        minimum=1,
        maximum=2**31,
    )
    batch_tokens: int | None = setting(
        None,
        "In place of `batch_size`: the most tokens in a batch. Tokens grow with frames and area, so a "
        "batch holds many images or few videos, and memory use stays level.",
        resume="data",
        minimum=1,
        maximum=2**40,
    )
    base_resolution: tuple[int, ...] | None = setting(
        None,
        "The side, or the height and width, at which `batch_size` holds. Other sizes scale it by their area.",
        resume="data",
        minimum=1,
        maximum=2**15,
    )
    pack: bool = setting(
        False,
        "Join samples of different shapes in one token sequence, in place of stacking samples of one shape.",
        resume="data",
    )
    batches_per_step: int | None = setting(
        None,
        "Batches in one optimizer step, over all ranks (GPUs). More than there are ranks accumulates "
        "gradients. Default: the number of ranks.",
        resume="data",
        minimum=1,
        maximum=2**20,
    )
    balance_ranks: int | None = setting(
        None,
        "How many batches of like cost are drawn together, so that the ranks that run them finish "
        "together. With 1, any shapes can share a step, and ranks with cheap batches wait for the slowest. "
        "Default: the number of ranks.",
        resume="data",
        minimum=1,
        maximum=2**20,
        needs=[
            Need(
                lambda s: (s.batches_per_step or s.world_size) > 1 or s.balance_ranks == 1,
                "because a step has one batch",
            )
        ],
    )
    loss_mean: Literal["step", "sample", "token"] = setting(
        "step",
        "How much each sample weighs in the loss. With 'step', every step weighs the same, so a video "
        "alone in its step outweighs an image among twenty. With 'sample', every sample of the epoch "
        "weighs the same, and with 'token' every token does.",
        resume="data",
    )
    seed: int = setting(
        0,
        "Seed of the order and of every random choice.",
        resume="data",
        minimum=0,
        maximum=2**64 - 1,
        needs=[_ORDER],
    )
    shuffle: Literal[True, False, "shards"] = setting(
        True,
        "Draw a new order for every epoch. Without it, samples keep the data's order, as far as their shapes "
        "and the balance of ranks allow. 'shards' mixes less, so that tars and remote caches can be read in "
        "long runs.",
        resume="data",
        needs=[_ORDER],
    )
    drop_last: bool = setting(
        False,
        "Leave out the samples that do not fill a batch or a step. Otherwise those are smaller.",
        resume="data",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.batch_size is not None and self.batch_tokens is not None:
            raise SettingsError(
                f"`batch_size={self.batch_size}` and `batch_tokens={self.batch_tokens}` both size the batch. "
                "Give only one."
            )
        if self.base_resolution is None:
            return
        if len(self.base_resolution) not in (1, 2):
            raise SettingsError(
                f"`base_resolution` must be one side, or a height and a width, not {self.base_resolution}."
            )
        if self.batch_tokens is not None or self.pack:
            raise SettingsError(
                "`base_resolution` scales `batch_size`. Leave it out with `batch_tokens` or `pack`."
            )

    def for_world(self, world_size: int) -> Self:
        """These settings with every default filled in. From here on the number of ranks does not matter."""
        batches_per_step = self.batches_per_step or world_size
        return dataclasses.replace(
            self,
            batch_size=None if self.batch_tokens else self.batch_size or 1,
            batches_per_step=batches_per_step,
            balance_ranks=min(self.balance_ranks or world_size, batches_per_step),
        )
