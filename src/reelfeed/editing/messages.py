"""A sample as a list of texts and media, and what dropout takes from it."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from reelfeed.errors import SettingsError
from reelfeed.scheduling import uniform

_LOG_VARIANCE_RANGE = (-30.0, 20.0)  # as in diffusers' posterior
_DROPOUT_STREAMS = ("caption_dropout", "image_dropout", "video_dropout")
NUM_DROPOUTS = 8


@dataclass(frozen=True)
class Text:
    """A prompt or, as a target, words that the planner learns to write.

    Attributes:
        text: The words.
        is_target: Whether they belong to the answer. Dropout never takes those.
    """

    text: str
    _: KW_ONLY
    is_target: bool = False


@dataclass(frozen=True, eq=False)
class Medium:
    """An image or a video, as a source or a target. Each stream reads its own fields."""

    kind: Literal["image", "video"]
    """Which dropout takes it, and which placeholder it has in the planner stream."""
    latents: Tensor | None = None
    """(C, T, H, W): the mode of the VAE's posterior."""
    _: KW_ONLY
    is_target: bool = False
    """Whether the model learns to make it. Otherwise it is a source."""
    latent_std: Tensor | None = None
    """The posterior's spread, in the same shape and units."""
    features: Tensor | None = None
    """(t * h * w / 4, D): what the planner's ViT makes of it."""
    feature_grid: tuple[int, int, int] | None = None
    """That t, h and w: the ViT's patches before they are merged."""

    def __post_init__(self) -> None:
        if self.kind not in ("image", "video"):
            raise SettingsError(f"A media item's kind cannot be {self.kind!r}. Choose from: image, video.")

    @classmethod
    def from_moments(cls, kind: Literal["image", "video"], moments: Tensor, **fields: Any) -> Self:
        """From a VAE's output, (2C, T, H, W) or (1, 2C, T, H, W): the mean, and then the log-variance."""
        moments = moments[0] if moments.ndim == 5 and len(moments) == 1 else moments
        if moments.ndim != 4 or len(moments) % 2:
            raise SettingsError(f"Moments must have the shape (1, 2C, T, H, W), not {tuple(moments.shape)}.")
        mean, log_variance = moments.chunk(2)
        spread = (log_variance.float().clamp(*_LOG_VARIANCE_RANGE) / 2).exp()
        return cls(kind, mean, latent_std=spread, **fields)


Message = Text | Medium


class Dropout(NamedTuple):
    """Which kinds of conditioning one visit goes without. Targets always stay."""

    text: bool = False
    images: bool = False
    videos: bool = False

    @classmethod
    def draw(cls, seed: int, text: float = 0.1, images: float = 0.1, videos: float = 0.1) -> Self:
        """Three independent draws at these rates: those that a `Loader` makes for a visit with this seed."""
        for name, rate in zip(cls._fields, (text, images, videos), strict=True):
            if not 0 <= rate <= 1:
                raise SettingsError(f"The dropout rate of {name} must be from 0 to 1, not {rate!r}.")
        return cls.numbered(int(draw_dropouts(seed, (text, images, videos))))

    @classmethod
    def numbered(cls, number: int) -> Self:
        """The dropout whose bits, from the lowest, are `text`, `images` and `videos`."""
        return cls(*(bool(number >> bit & 1) for bit in range(3)))

    def drops(self, kind: str, is_target: bool) -> bool:
        """Whether a message of this kind ("text", "image" or "video") is left out."""
        return not is_target and {"text": self.text, "image": self.images, "video": self.videos}[kind]

    def apply(self, messages: Sequence[Message]) -> list[Message]:
        """The messages that stay."""
        return [
            message
            for message in messages
            if not self.drops("text" if isinstance(message, Text) else message.kind, message.is_target)
        ]


NO_DROPOUT = Dropout()


def draw_dropouts(seeds: ArrayLike, rates: Sequence[float]) -> NDArray[np.int64]:
    """For each seed, the number that `Dropout.numbered` takes."""
    numbers = np.zeros(np.shape(seeds), np.int64)
    for bit, (stream, rate) in enumerate(zip(_DROPOUT_STREAMS, rates, strict=True)):
        if rate:
            numbers += (uniform(seeds, stream) < rate) << bit
    return numbers
