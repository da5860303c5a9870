"""The options of sampling. Importing this module does not import torch."""

import dataclasses

from reelfeed.errors import SettingsError
from reelfeed.planning.settings import MAX_CLIP_FRAMES, MAX_SIDE_PIXELS
from reelfeed.settings import Need, Settings, setting

PROMPTS = Need(lambda s: s.prompt or s.prompt_file, "without a `prompt` or a `prompt_file`")
_UNLESS_ON_EVERY_LINE = Need(lambda s: s.option not in s.own_options, "because every prompt sets its own")
_GUIDED = Need(lambda s: s.is_guided, "at a guidance of 1, or in a model that takes guidance as an input")


@dataclasses.dataclass(frozen=True, kw_only=True)
class SampleSettings(Settings):
    """Images and videos generated from prompts."""

    needs = (PROMPTS, _UNLESS_ON_EVERY_LINE)

    prompt: tuple[str, ...] | None = setting(
        None, "A prompt to generate a sample from. There may be several.", resume="free"
    )
    prompt_file: str | None = setting(
        None,
        "A text file of further prompts, one on each line. A line may end in options of its own, as in "
        "kohya's scripts: --w, --h, --f, --d, --s, --l, --n and --i.",
        resume="free",
        is_path=True,
    )
    negative_prompt: str = setting("", "What guidance steers away from.", resume="free", needs=[_GUIDED])
    sample_image: str | None = setting(
        None, "The first frame, for an image-to-video model.", resume="free", is_path=True
    )
    sample_source: tuple[str, ...] = setting(
        (),
        "An image or video to edit or refer to. There may be several, in the order of training.",
        resume="free",
        is_path=True,
    )
    sample_frames: int | None = setting(
        None,
        "Frames in a sample; 1 gives an image. Default: the commonest length of the training data, or else "
        "the model's longest clip.",
        resume="free",
        minimum=1,
        maximum=MAX_CLIP_FRAMES,
    )
    sample_height: int | None = setting(
        None,
        "A sample's height in pixels. Default: the commonest of the training data, or else the model's "
        "resolution.",
        resume="free",
        minimum=1,
        maximum=MAX_SIDE_PIXELS,
    )
    sample_width: int | None = setting(
        None,
        "A sample's width in pixels. Default: as for the height.",
        resume="free",
        minimum=1,
        maximum=MAX_SIDE_PIXELS,
    )
    sample_steps: int | None = setting(
        None,
        "The number of denoising steps. Default: the family's.",
        resume="free",
        minimum=1,
        maximum=10_000,
    )
    sample_guidance: float | None = setting(
        None, "The guidance scale. Default: the family's.", resume="free", minimum=0, maximum=1000
    )
    sample_seed: int = setting(
        0, "The seed of the starting noise.", resume="free", minimum=0, maximum=2**63 - 1
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.prompt:  # An empty one takes back what a checkpoint remembers.
            object.__setattr__(self, "prompt", tuple(filter(None, self.prompt)))
        if self.sample_image and self.sample_source:
            raise SettingsError("`sample_image` continues a frame, and `sample_source` edits. Give only one.")

    @property
    def has_prompts(self) -> bool:
        return bool(self.prompt or self.prompt_file)
