"""The options of `plan`."""

import dataclasses
import math
import re
from typing import Literal

from reelfeed.datasets.settings import FOOTAGE
from reelfeed.errors import SettingsError
from reelfeed.media.files import MAX_SAMPLE_RATE, MIN_SAMPLE_RATE
from reelfeed.settings import Need, Settings, setting

ClipChoice = Literal["head", "middle", "chunks", "sliding", "even", "whole", "full", "stills", "random"]

MAX_SIDE_PIXELS = 8192
MAX_BUCKET_SIDE = 4 * MAX_SIDE_PIXELS - 1  # `ClipTable` numbers the shapes by this.
MAX_CLIP_FRAMES = 4096
CLEANING = ("split_shots", "crop_borders", "drop_duplicates")  # What `clean` turns on
PACES = ("fps", "frame_step", "duration_seconds")

# A bare `synthetic:` gives whole clips of consecutive frames, in the sizes that the plan's options name.
_OF_SYNTHETIC = ("resolution", "height", "width", "frames", "frame_step", "short")
_FOOTAGE = FOOTAGE._replace(is_met=lambda s: s.is_footage or (s.has_no_shapes and s.option in _OF_SYNTHETIC))
_VIDEOS = Need(lambda s: s.has_videos, "because the data has no videos")
# A length of 1 says that images are expected, so one recipe can serve data with videos and without.
_VIDEOS_OR_1 = _VIDEOS._replace(is_met=lambda s: s.has_videos or s.stills_as_clips or s.expects_images)
_CLIPS = Need(lambda s: s.resolved.clips != "stills", "with `clips='stills'`")
_PACED = (_VIDEOS, _CLIPS, Need(lambda s: s.resolved.clips != "whole", "with `clips='whole'`"))
_BUCKETS = (
    Need(lambda s: not s.resolved.height or s.is_editing, "with a fixed `height` and `width`"),
    Need(lambda s: s.short_side is None, "with `short_side`"),
)


def side_of(size: str) -> int:
    """The side of the smallest square with the area of `632`, `832x480` or `480p`."""
    text = re.sub(r"\s", "", size.lower())
    if not (match := re.fullmatch(r"([+-]?\d{1,30})|(\d{1,9})[x\u00d7*](\d{1,9})|(\d{1,9})p", text)):
        raise ValueError("a whole number, or a size such as 480p or 832x480")
    side, width, height, lines = (int(each or 0) for each in match.groups())
    # Video models take 480p for 832x480: 16:9, with the width cut to a multiple of 32.
    area = width * height or lines * max(lines, lines * 16 // 9 // 32 * 32)
    return math.isqrt(area - 1) + 1 if area else side


@dataclasses.dataclass(frozen=True, kw_only=True)
class PlanSettings(Settings):
    """Which clips are cut from each file, and at what size."""

    needs = (_FOOTAGE,)

    resolution: tuple[int, ...] = setting(
        (),
        "The size of samples, as an area: 832x480, 480p, or the side of a square, such as 632. Each file "
        "keeps its own aspect, as nearly as the buckets allow. With several values, a file gives a sample at "
        "each. Default: the model's, or 256 without one.",
        resume="data",
        from_text=side_of,
        minimum=1,
        maximum=MAX_SIDE_PIXELS,
    )
    height: int | None = setting(
        None,
        "With `width`: one fixed size for all samples, in place of `resolution`. Files are cropped to fit.",
        resume="data",
        minimum=1,
        maximum=MAX_SIDE_PIXELS,
    )
    width: int | None = setting(
        None,
        "With `height`: one fixed size for all samples.",
        resume="data",
        minimum=1,
        maximum=MAX_SIDE_PIXELS,
    )
    max_pixels: int | None = setting(
        None,
        "In place of `resolution`: the area itself, in pixels.",
        resume="data",
        minimum=1,
        maximum=MAX_SIDE_PIXELS**2,
    )
    short_side: int | None = setting(
        None,
        "For loading pixels, in place of `resolution`: crop nothing, and scale whole frames so that their "
        "short side has this many pixels. 0 keeps each file's own size.",
        resume="data",
        minimum=0,
        maximum=MAX_SIDE_PIXELS,
    )
    reference_resolution: int | None = setting(
        None,
        "Editing: like `resolution`, for references, which are sources that keep their own aspect. "
        "Default: the lowest `resolution`.",
        resume="data",
        from_text=side_of,
        minimum=1,
        maximum=MAX_SIDE_PIXELS,
        needs=[Need(lambda s: s.is_editing, "because the samples have no sources")],
    )
    upscale: bool = setting(
        False,
        "Enlarge files that are smaller than `resolution`. Otherwise they get a smaller bucket.",
        resume="data",
        needs=[Need(lambda s: s.short_side != 0, "with `short_side=0`")],
    )
    buckets: Literal["aspect", "nemo"] = setting(
        "aspect",
        "A bucket is a shape that samples are cropped to, so that they can share a batch. 'aspect' has the "
        "ratios 1:1, 5:4, 4:3, 3:2, 16:9, 2:1, 21:9, 3:1 and 4:1, landscape and portrait alike. 'nemo' has "
        "NeMo Automodel's table.",
        resume="data",
        needs=[*_BUCKETS],
    )
    pixel_multiple: int | None = setting(
        None,
        "Both sides of a bucket are multiples of this. Default: the model's, or 16 without one.",
        resume="data",
        minimum=1,
        maximum=MAX_SIDE_PIXELS,
        needs=[*_BUCKETS],
    )
    background: tuple[int, ...] = setting(
        (255, 255, 255), "The RGB colour behind transparent pixels.", resume="data", minimum=0, maximum=255
    )

    frames: tuple[int, ...] = setting(
        (),
        "The lengths of clips, in frames, which must follow the model's rule (4n+1 for Wan). A video takes "
        "the longest that fits, and 1 is for images. Default: the model's, or 16 without one.",
        resume="data",
        minimum=1,
        maximum=MAX_CLIP_FRAMES,
        needs=[
            _VIDEOS_OR_1,
            _CLIPS._replace(
                is_met=lambda s: s.resolved.clips != "stills" or s.stills_as_clips or s.expects_images
            ),
        ],
    )
    every_length: bool = setting(
        False,
        "Cut a video at every length that fits, not only the longest.",
        resume="data",
        needs=[
            _VIDEOS,
            _CLIPS,
            Need(
                lambda s: len(set(s.resolved.frames) - {1}) > 1 or s.resolved.clips == "full",
                "unless `frames` has several lengths above 1",
            ),
        ],
    )
    fps: float | None = setting(
        None,
        "The frame rate of clips. Frames are picked by their timestamps, so files of mixed or variable "
        "rates need no transcoding. Default: the model's.",
        resume="data",
        minimum=0.001,
        maximum=1000,
        needs=[*_PACED],
    )
    frame_step: int | None = setting(
        None,
        "In place of `fps`: take every n-th frame of a file, whatever its rate. Default: 1, if there is no "
        "model.",
        resume="data",
        minimum=1,
        maximum=10**6,
        needs=[*_PACED],
    )
    duration_seconds: float | None = setting(
        None,
        "In place of `fps`: the time that the longest length in `frames` covers.",
        resume="data",
        minimum=0.001,
        maximum=10**5,
        needs=[*_PACED],
    )
    clips: ClipChoice = setting(
        "head",
        "Which clips a video gives. 'head' is its start, and 'middle' its middle. 'chunks' cuts it into "
        "clips end to end, and 'sliding' starts one every `clip_stride` frames. 'even' takes "
        "`clips_per_video` clips, from its very start to its very end. 'whole' spreads one clip over the "
        "whole video, which changes its speed. 'full' takes its start at the longest length that the model "
        "allows, up to the longest in `frames`. 'stills' takes `clips_per_video` single frames. 'random' "
        "draws a new start at every visit, and is only for loading pixels.",
        resume="data",
        needs=[_VIDEOS_OR_1],
    )
    clips_per_video: int = setting(
        1,
        "How many clips a video gives when `clips` is 'even' or 'stills'.",
        resume="data",
        minimum=1,
        maximum=2**31,
        needs=[
            _VIDEOS,
            Need(lambda s: s.resolved.clips in ("even", "stills"), "unless `clips` is 'even' or 'stills'"),
        ],
    )
    clip_stride: int | None = setting(
        None,
        "Frames from one clip's start to the next when `clips` is 'sliding'. Default: half a clip.",
        resume="data",
        minimum=1,
        maximum=2**31,
        needs=[_VIDEOS, Need(lambda s: s.resolved.clips == "sliding", "without `clips='sliding'`")],
    )
    short: Literal["skip", "pad"] = setting(
        "skip",
        "What happens to a video that is too short for any length in `frames`. 'skip' leaves it out and "
        "lists it. 'pad' repeats its last frame, and the batch's frame_mask marks the padding.",
        resume="data",
        needs=[_VIDEOS, _CLIPS],
    )

    num_clips: int | None = setting(
        None,
        "For loading pixels: stack this many clips in one sample, one from each of as many equal parts of "
        "the video.",
        resume="data",
        minimum=1,
        maximum=1024,
    )
    clip_overlap: bool = setting(
        False,
        "With `num_clips`: let clips overlap where a video's parts are shorter than a clip.",
        resume="data",
        needs=[_VIDEOS, Need(lambda s: (s.resolved.num_clips or 1) > 1, "unless `num_clips` is above 1")],
    )
    spacing: Literal["even", "vjepa2"] = setting(
        "even",
        "For loading pixels: how a clip's frames are spaced. 'even' keeps equal gaps. 'vjepa2' gives "
        "V-JEPA 2's own indices, with its whole strides, uneven gaps and padding.",
        resume="data",
        needs=[_VIDEOS],
    )
    keyframe_starts: bool = setting(
        False,
        "Start random clips on keyframes. This decodes less, but a file with few keyframes then has few "
        "distinct clips.",
        resume="data",
        needs=[_VIDEOS],
    )
    stills_as_clips: bool = setting(
        False,
        "For loading pixels: repeat each image to the longest length in `frames`.",
        resume="data",
        needs=[Need(lambda s: s.has_images, "because the data has no images")],
    )

    audio_rate: int | None = setting(
        None,
        "Give each clip its sound, in stereo, at this many samples a second, such as 16000. 0 gives none. "
        "Default: the model's rate if it has sound, and otherwise none.",
        resume="data",
        minimum=0,
        maximum=MAX_SAMPLE_RATE,
        needs=[
            _VIDEOS,
            _CLIPS,
            Need(lambda s: not s.is_editing, "because the samples have sources"),
        ],
    )

    clean: bool | None = setting(
        None,
        "For raw footage: turn on `split_shots`, `crop_borders` and `drop_duplicates`, unless one is set to "
        "false, and leave out what is black or frozen. Each file is measured once, and that is remembered.",
        resume="data",
    )
    split_shots: bool | None = setting(
        None,
        "Find each video's cuts, dissolves and fades, and let every shot between them stand for a video, so "
        "that no clip crosses one. Default: as `clean`.",
        resume="data",
        needs=[_VIDEOS],
    )
    crop_borders: bool | None = setting(
        None,
        "Cut off black bars. A file's bucket then follows the picture that is left. Default: as `clean`.",
        resume="data",
    )
    drop_duplicates: bool | None = setting(
        None,
        "Of files that show the same picture or footage, keep only the one with a caption, or else the best. "
        "Default: as `clean`.",
        resume="data",
    )

    repeats: int = setting(
        1,
        "How often an epoch visits each sample. It multiplies any repeats that the dataset itself gives.",
        resume="data",
        minimum=1,
        maximum=10**6,
    )
    holdout: float = setting(
        0.0,
        "The share of files that is kept out of training, to measure the loss on. It goes by a file's "
        "content, so adding, renaming or copying files moves none across.",
        resume="data",
        minimum=0,
        maximum=1,
        needs=[Need(lambda s: s.num_held_out, "because this share holds out none of so few files. Raise it")],
    )
    max_file_bytes: int | None = setting(
        None, "Skip and list files that have more bytes than this.", resume="data", minimum=1
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.height is None) != (self.width is None):
            raise SettingsError("A fixed size needs both `height` and `width`.")
        if sum(map(bool, (self.resolution, self.max_pixels, self.height))) > 1:
            raise SettingsError("Give only one of `resolution`, `max_pixels`, or `height` and `width`.")
        if self.short_side is not None and (self.resolution or self.max_pixels or self.height):
            raise SettingsError(
                "`short_side` sets the size. Leave out `resolution`, `max_pixels` or `height`."
            )
        if len(self.background) != 3:
            raise SettingsError(f"`background` must be three numbers, such as 0,0,0, not {self.background}.")
        if 0 < (self.audio_rate or 0) < MIN_SAMPLE_RATE:
            raise SettingsError(
                f"`audio_rate` counts samples a second, so it must be at least {MIN_SAMPLE_RATE:,}, or 0 "
                f"for no sound, not {self.audio_rate}."
            )
        paces = [f"`{name}`" for name in PACES if getattr(self, name) is not None]
        if len(paces) > 1:
            raise SettingsError(f"{' and '.join(paces)} each set the pace of a clip. Give only one.")
        if self.is_drawn_per_visit and self.clips not in ("head", "middle", "random"):
            raise SettingsError(
                f"`num_clips` and `spacing` need `clips` 'head', 'middle' or 'random', not {self.clips!r}."
            )
        if self.keyframe_starts and (self.clips, self.spacing) != ("random", "even"):
            raise SettingsError("`keyframe_starts` needs `clips='random'` and `spacing='even'`.")

    @property
    def measures(self) -> bool:
        """Whether planning needs the pass over the files."""
        return bool(self.clean) or any(getattr(self, name) for name in CLEANING)

    @property
    def is_drawn_per_visit(self) -> bool:
        """Whether the loader picks the frames, so that the plan cannot be encoded."""
        return self.clips == "random" or self.num_clips is not None or self.spacing != "even"
