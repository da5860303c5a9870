"""The options of `plan`, and how a model completes them."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal

from reelfeed.errors import SettingsError
from reelfeed.families import ModelSpec
from reelfeed.settings import Settings, setting

ClipChoice = Literal["head", "middle", "chunks", "sliding", "even", "whole", "full", "stills", "random"]

MAX_SIDE_PIXELS = 8192
MAX_CLIP_FRAMES = 4096
_WITHOUT_MODEL = {"resolution": (256,), "frames": (16,), "pixel_multiple": 16}
_SIZES = ("resolution", "max_pixels", "height", "width")
_PACES = ("fps", "frame_step", "duration_seconds")


@dataclasses.dataclass(frozen=True, kw_only=True)
class PlanSettings(Settings):
    """Which clips are cut from each file, and at what size."""

    resolution: tuple[int, ...] = setting(
        (),
        "Side of a square with the wanted area. With several, each gives a sample. Default: the model's.",
        resume="data",
        minimum=1,
        maximum=MAX_SIDE_PIXELS,
    )
    height: int | None = setting(
        None, "With width: one fixed size for all.", resume="data", minimum=1, maximum=MAX_SIDE_PIXELS
    )
    width: int | None = setting(
        None, "With height: one fixed size for all.", resume="data", minimum=1, maximum=MAX_SIDE_PIXELS
    )
    max_pixels: int | None = setting(
        None, "Instead of resolution: the area itself.", resume="data", minimum=1, maximum=MAX_SIDE_PIXELS**2
    )
    reference_resolution: int | None = setting(
        None,
        "Editing: like resolution, for references. Default: the lowest resolution.",
        resume="data",
        minimum=1,
        maximum=MAX_SIDE_PIXELS,
    )
    upscale: bool = setting(
        False, "Enlarge small files, instead of giving them a smaller bucket.", resume="data"
    )
    buckets: Literal["aspect", "nemo"] = setting(
        "aspect", "The table of aspect ratios: ours or NeMo Automodel's.", resume="data"
    )
    pixel_multiple: int | None = setting(
        None, "Bucket sides are multiples of this. Default: the model's.", resume="data", minimum=1
    )
    background: tuple[int, ...] = setting(
        (255, 255, 255), "The RGB colour behind transparent pixels.", resume="data", minimum=0, maximum=255
    )

    frames: tuple[int, ...] = setting(
        (),
        "Clip lengths. A video takes the longest that fits; 1 is for images. Default: the model's.",
        resume="data",
        minimum=1,
        maximum=MAX_CLIP_FRAMES,
    )
    every_length: bool = setting(
        False, "Cut a video at every length that fits, not only the longest.", resume="data"
    )
    fps: float | None = setting(
        None, "Frames per second of clips. Default: the model's.", resume="data", minimum=0.001, maximum=1000
    )
    frame_step: int | None = setting(
        None, "Take every n-th frame of the file, whatever its rate.", resume="data", minimum=1, maximum=10**6
    )
    duration_seconds: float | None = setting(
        None, "Spread the longest clip over this time.", resume="data", minimum=0.001, maximum=10**5
    )
    clips: ClipChoice = setting("head", "Where in a video its clips lie.", resume="data")
    clips_per_video: int = setting(1, "How many clips 'even' and 'stills' take.", resume="data", minimum=1)
    clip_stride: int | None = setting(
        None, "Frames between 'sliding' clips. Default: half a clip.", resume="data", minimum=1
    )
    short: Literal["skip", "pad"] = setting(
        "skip", "Skip a video that is too short, or repeat and mask its last frame.", resume="data"
    )

    num_clips: int | None = setting(
        None,
        "Pixels only: stack this many clips of a video in one sample.",
        resume="data",
        minimum=1,
        maximum=1024,
    )
    clip_overlap: bool = setting(
        False, "Pixels only: stacked clips may overlap in a short video.", resume="data"
    )
    spacing: Literal["even", "vjepa2"] = setting(
        "even", "Pixels only: even spacing, or V-JEPA 2's indices.", resume="data"
    )
    keyframe_starts: bool = setting(
        False, "Pixels only: random clips start on keyframes, which decodes less.", resume="data"
    )
    stills_as_clips: bool = setting(
        False, "Pixels only: repeat each image to the longest clip length.", resume="data"
    )

    repeats: int = setting(
        1,
        "Visits to each sample in an epoch, times its own repeats.",
        resume="data",
        minimum=1,
        maximum=10**6,
    )
    holdout: float = setting(
        0.0, "Share of the files that is kept out of training.", resume="data", minimum=0, maximum=1
    )
    max_file_bytes: int | None = setting(None, "Skip files larger than this.", resume="data", minimum=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.height is None) != (self.width is None):
            raise SettingsError("A fixed size needs both height and width.")
        if sum(map(bool, (self.resolution, self.max_pixels, self.height))) > 1:
            raise SettingsError("Give only one of resolution, max_pixels, or height and width.")
        if len(self.background) != 3:
            raise SettingsError(f"background must be three numbers, such as 0,0,0, not {self.background}.")
        paces = [name for name in _PACES if getattr(self, name) is not None]
        if len(paces) > 1:
            raise SettingsError(f"{' and '.join(paces)} each set the pace of a clip. Give only one.")
        if self.is_drawn_per_visit and self.clips not in ("head", "middle", "random"):
            raise SettingsError(
                f"num_clips and spacing need clips 'head', 'middle' or 'random', not {self.clips!r}."
            )
        if self.keyframe_starts and (self.clips, self.spacing) != ("random", "even"):
            raise SettingsError("keyframe_starts needs clips 'random' and spacing 'even'.")

    @property
    def is_drawn_per_visit(self) -> bool:
        """Whether the loader picks the frames, so that the plan cannot be encoded."""
        return self.clips == "random" or self.num_clips is not None or self.spacing != "even"


def resolve_settings(
    options: Mapping[str, Any], from_layout: Mapping[str, Any], spec: ModelSpec | None
) -> PlanSettings:
    """The user's options, over those that the dataset's layout gives, over the model's defaults."""
    user = PlanSettings.from_options(options)
    if spec is not None:
        _check_against(user, spec)
        from_layout = _rounded_down(from_layout, spec)
    displaced = _SIZES if any(getattr(user, name) for name in _SIZES) else ()
    kept = {name: value for name, value in from_layout.items() if name not in displaced}
    settings = PlanSettings.from_options({**kept, **options})

    defaults: dict[str, Any] = dict(_WITHOUT_MODEL)
    if spec is not None:
        defaults = {
            "resolution": (spec.default_resolution,),
            "frames": spec.default_frames,
            "pixel_multiple": spec.pixel_multiple,
        }
    if settings.height or settings.max_pixels:
        del defaults["resolution"]
    if not any(getattr(user, name) for name in _PACES):
        defaults |= {"fps": spec.fps} if spec and spec.fps else {"frame_step": 1}
    return dataclasses.replace(
        settings, **{name: value for name, value in defaults.items() if not getattr(settings, name)}
    )


def _check_against(settings: PlanSettings, spec: ModelSpec) -> None:
    for frames in settings.frames:
        if spec.fps is None and frames != 1:
            raise SettingsError(
                f"{spec.family} is an image model, so `frames` cannot be {frames}. "
                "Leave it out; `clips=stills` takes pictures from videos."
            )
        spec.check_size(frames)
    spec.check_size(height=settings.height, width=settings.width)
    if (settings.pixel_multiple or 0) % spec.pixel_multiple:
        raise SettingsError(
            f"`pixel_multiple` must be a multiple of {spec.pixel_multiple} for {spec.family}, "
            f"not {settings.pixel_multiple}."
        )
    if settings.stills_as_clips:
        raise SettingsError(f"{spec.family} trains on images as they are. Leave stills_as_clips out.")


def _rounded_down(from_layout: Mapping[str, Any], spec: ModelSpec) -> dict[str, Any]:
    """A dataset's own sizes and lengths, fitted to the model as the tools that read such files do."""
    options = dict(from_layout)
    for name in {"height", "width"} & options.keys():
        options[name] = max(1, options[name] // spec.pixel_multiple) * spec.pixel_multiple
    if "frames" in options:
        lengths = [spec.frames.round_down(frames) if spec.fps else 1 for frames in options["frames"]]
        options["frames"] = [frames for frames in lengths if frames >= spec.min_frames]
    return options
