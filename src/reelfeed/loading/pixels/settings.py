"""The options of a loader over a plan."""

import dataclasses

from reelfeed.errors import SettingsError
from reelfeed.settings import MOST_WORKERS, Need, Settings, setting


@dataclasses.dataclass(frozen=True, kw_only=True)
class PixelSettings(Settings):
    crop_scale: tuple[float, ...] | None = setting(
        None,
        "For loading pixels: crop at random, keeping between these two shares of the frame's area, such as "
        "0.3,1. Default: the centre crop.",
        resume="free",
        above=0,
        maximum=1,
    )
    crop_ratio: tuple[float, ...] = setting(
        (0.75, 1.35),
        "With `crop_scale`: the bounds of a crop's aspect, relative to the sample's. 1,1 never stretches.",
        resume="free",
        above=0,
        maximum=1000,
        needs=[Need(lambda s: s.crop_scale, "without `crop_scale`")],
    )
    flip: float = setting(
        0.0,
        "For loading pixels: the share of clips that are mirrored left to right.",
        resume="free",
        minimum=0,
        maximum=1,
    )
    decode_processes: int | None = setting(
        None,
        "For loading pixels: the processes that the decoding threads run in, which survive a decoder's "
        "crash; 0 is none. Default: none up to 8 threads, and then one for every 8.",
        resume="launch",
        minimum=0,
        maximum=MOST_WORKERS,
        needs=[Need(lambda s: s.from_pixels, "without `from_pixels`")],
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, bounds in (("crop_scale", self.crop_scale), ("crop_ratio", self.crop_ratio)):
            if bounds is not None and (len(bounds) != 2 or bounds[0] > bounds[1]):
                raise SettingsError(f"`{name}` must be two numbers, the lower first, not {bounds}.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ViewSettings(Settings):
    """The trainer takes one view of a clip, so this is no flag."""

    num_views: int | None = setting(
        None,
        "For loading pixels: give this many crops of each clip, which is decoded once. They are spread "
        "evenly from one edge of the picture to the other or, with `crop_scale`, each is drawn at random.",
        minimum=1,
        maximum=1024,
    )
