"""The options of a loader over a plan."""

import dataclasses

from reelfeed.errors import SettingsError
from reelfeed.settings import Settings, setting


@dataclasses.dataclass(frozen=True, kw_only=True)
class PixelSettings(Settings):
    crop_scale: tuple[float, ...] | None = setting(
        None,
        "Crop at random, keeping between these two shares of the area, such as 0.3,1.",
        resume="free",
        above=0,
        maximum=1,
    )
    crop_ratio: tuple[float, ...] = setting(
        (0.75, 1.35),
        "A random crop's aspect, over the sample's, lies between these two. 1,1 never stretches.",
        resume="free",
        above=0,
    )
    flip: float = setting(
        0.0, "Share of clips that are mirrored left to right.", resume="free", minimum=0, maximum=1
    )
    decode_processes: int | None = setting(
        None,
        "Supervised processes that the decoding threads run in; 0 is none. Default: one for every 8 threads, "
        "from 9 threads up.",
        resume="launch",
        minimum=0,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, bounds in (("crop_scale", self.crop_scale), ("crop_ratio", self.crop_ratio)):
            if bounds is not None and (len(bounds) != 2 or bounds[0] > bounds[1]):
                raise SettingsError(f"{name} must be two numbers, the lower first, not {bounds}.")
