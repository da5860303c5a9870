"""What planning and loading need to know about a model, as plain data that a manifest can store."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from reelfeed.errors import SettingsError

if TYPE_CHECKING:
    from torch import Tensor

Count = TypeVar("Count", int, NDArray[np.int64])
Config = Mapping[str, Any]
Fields = dict[str, "Tensor"]
# By layer: down (rank, in), and up (out, rank) times alpha / rank.
LoraLayers = dict[str, tuple["Tensor", "Tensor"]]


class Cost(NamedTuple):
    """FLOPs of the denoiser's forward pass over one sample, as a polynomial in its tokens."""

    per_sample: float
    per_token: float
    per_token_squared: float


class TextPadding(NamedTuple):
    """How a batch pads the token axis of one text field with zeros."""

    length: int | None
    """The number of tokens to pad to. None pads to the longest text of the batch."""
    mask: str | None = None
    """The batch key that marks real tokens, if the denoiser takes one."""

    def padded_length(self, lengths: Sequence[int]) -> int:
        """The length of the token axis in a batch whose texts have these numbers of tokens."""
        return max(self.length or 1, *lengths)

    def token_mask(self, lengths: Sequence[int]) -> "Tensor":
        """Bool (B, padded length) on the CPU: True at the real tokens of each text."""
        import torch

        return torch.arange(self.padded_length(lengths)) < torch.tensor(lengths)[:, None]


class AudioSpec(NamedTuple):
    """The sound that a model makes together with its picture."""

    sample_rate: int
    """Of the waveform that it encodes, in Hz."""
    latents_per_second: float
    latent_channels: int

    def count_latents(self, frames: Any, fps: Any) -> Any:
        """The length of a clip's `audio_latents`, for numbers or arrays."""
        return np.maximum(1, np.rint(frames / fps * self.latents_per_second)).astype(np.int64)


class FrameRule(NamedTuple):
    """The lengths of video that a VAE takes: `first + n * step` frames. An image always has 1.

    They give `first_latents + n * step_latents` latent frames.
    """

    step: int
    first: int = 1
    step_latents: int = 1
    first_latents: int = 1

    def __str__(self) -> str:
        return f"{self.step}n+{self.first}"

    @property
    def shortest_video(self) -> int:
        """The shortest length above 1."""
        return self.first if self.first > 1 else self.first + self.step

    def round_down(self, frames: Count) -> Count:
        """The longest length within `frames`. That is 1 where only an image fits."""
        video = frames - (frames - self.first) % self.step
        rounded: Count = (video - 1) * (frames >= self.first) + 1 - (frames < 1)
        return rounded

    def count_latents(self, frames: Count) -> Count:
        """The number of latent frames that a clip of this length gives."""
        video = (frames - self.first) // self.step * self.step_latents + self.first_latents
        return (frames > 1) * (video - 1) + 1

    def count_frames(self, latent_frames: int) -> int:
        """The shortest length that gives at least so many latent frames."""
        steps = max(0, -((self.first_latents - latent_frames) // self.step_latents))
        return 1 if latent_frames == 1 else self.first + steps * self.step


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """The geometry, cost and batch fields of a model.

    Attributes:
        family: The name of the model's family.
        latent_channels: The number of channels of a latent.
        space_ratio: Pixels for each latent cell, along each side.
        time_ratio: Frames for each latent frame.
        frame_rule: The lengths of video that the VAE takes. None stands for `time_ratio * n + 1`.
        patch: Latent cells in each token, along time, height and width.
        pixel_multiple: Heights and widths must be multiples of this.
        fps: The frame rate that the model was trained at. None for a model of images only.
        default_resolution: The `resolution` that `plan` uses if it is given none.
        default_frames: The `frames` that `plan` uses if it is given none.
        min_frames: The fewest frames that a sample may have.
        cost: The cost of a forward pass, by which batches are balanced between GPUs.
        text_shapes: The shape of each field that the text encoder gives. -1 stands for the token axis.
        text_padding: How each field that has a token axis is padded.
        condition_shapes: What is encoded from the pixels besides `latents`. None is the latents' shape.
        audio: The model's sound, or None if it makes none.
    """

    family: str
    latent_channels: int
    space_ratio: int
    time_ratio: int
    frame_rule: FrameRule | None = None
    patch: tuple[int, int, int]
    pixel_multiple: int
    fps: int | None
    default_resolution: int
    default_frames: tuple[int, ...] = (1,)
    min_frames: int = 1
    cost: Cost
    text_shapes: Mapping[str, tuple[int, ...]]
    text_padding: Mapping[str, TextPadding]
    condition_shapes: Mapping[str, tuple[int, ...] | None] = dataclasses.field(default_factory=dict)
    audio: AudioSpec | None = None

    @property
    def frames(self) -> FrameRule:
        """The rule for frame counts, whether the family states one or not."""
        return self.frame_rule or FrameRule(self.time_ratio)

    def check_size(
        self, frames: int | None = None, height: int | None = None, width: int | None = None
    ) -> None:
        """Refuses a size in pixels that the model cannot take. Most VAEs would crop it without a word."""
        if self.fps is None and frames not in (None, 1):
            raise SettingsError(f"{self.family} is an image model, so it takes 1 frame, not {frames}.")
        if frames is not None and (frames < self.min_frames or self.frames.round_down(frames) != frames):
            lower = self.frames.round_down(frames)
            higher = max(self.frames.count_frames(self.frames.count_latents(lower) + 1), self.min_frames)
            least = f", at least {self.min_frames}," if self.min_frames > 1 else ","
            nearest = f"{lower} or {higher}" if lower >= self.min_frames else higher
            raise SettingsError(
                f"{self.family} takes {self.frames} frames{least} not {frames}. Use {nearest}."
            )
        for side, pixels in (("height", height), ("width", width)):
            if pixels is not None and (pixels < 1 or pixels % self.pixel_multiple):
                raise SettingsError(
                    f"{self.family} needs a {side} that is a multiple of {self.pixel_multiple}, "
                    f"not {pixels}. Use {(max(pixels, 0) // self.pixel_multiple + 1) * self.pixel_multiple}."
                )

    def latent_shape(self, frames: Count, height: Count, width: Count) -> tuple[int, Count, Count, Count]:
        """(C, T, H, W) of the latents of a clip of this size in pixels."""
        latent_frames = self.frames.count_latents(frames)
        return self.latent_channels, latent_frames, height // self.space_ratio, width // self.space_ratio

    def num_tokens(self, frames: Count, height: Count, width: Count) -> Count:
        """The number of tokens that the denoiser sees for a clip of this size in pixels."""
        _, t, h, w = self.latent_shape(frames, height, width)
        return (t // self.patch[0]) * (h // self.patch[1]) * (w // self.patch[2])

    def flops(self, tokens: Any) -> Any:
        """Forward FLOPs of one sample, for a number or an array of token counts."""
        cost = self.cost
        return cost.per_sample + tokens * (cost.per_token + tokens * float(cost.per_token_squared))

    def latent_fields(self, frames: int, height: int, width: int) -> dict[str, tuple[int, ...]]:
        """The shape of every field that the latent encoder gives for one clip, `latent_std` aside."""
        latents = self.latent_shape(frames, height, width)
        conditions = {name: shape or latents for name, shape in self.condition_shapes.items()}
        return {"latents": latents, **conditions}

    def pad_texts(self, texts: Sequence[Mapping[str, "Tensor"]]) -> dict[str, "Tensor"]:
        """Stacks what a text encoder returned into the text fields of a batch, masks included."""
        import torch

        batch = {}
        for name in self.text_shapes:
            rows = [text[name] for text in texts]
            if padding := self.text_padding.get(name):
                counts = [len(row) for row in rows]
                length = padding.padded_length(counts)
                rows = [torch.cat([row, row.new_zeros(length - len(row), *row.shape[1:])]) for row in rows]
                if padding.mask:
                    batch[padding.mask] = padding.token_mask(counts).to(rows[0].device)
            batch[name] = torch.stack(rows)
        return batch

    def to_dict(self) -> dict[str, Any]:
        """The spec in JSON's types."""
        stored = {field.name: _to_json(getattr(self, field.name)) for field in dataclasses.fields(self)}
        for name in ("frame_rule", "audio"):
            if stored[name] is None:  # A manifest's name is a digest of this.
                del stored[name]
        return stored

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        """The spec that `to_dict` described."""
        typed = {
            "patch": tuple(stored["patch"]),
            "default_frames": tuple(stored["default_frames"]),
            "frame_rule": FrameRule(**stored["frame_rule"]) if "frame_rule" in stored else None,
            "audio": AudioSpec(**stored["audio"]) if "audio" in stored else None,
            "cost": Cost(**stored["cost"]),
            "text_shapes": {name: tuple(shape) for name, shape in stored["text_shapes"].items()},
            "text_padding": {name: TextPadding(**rule) for name, rule in stored["text_padding"].items()},
            "condition_shapes": {
                name: tuple(shape) if shape else None for name, shape in stored["condition_shapes"].items()
            },
        }
        return cls(**{**stored, **typed})


def image_spec(family: str, channels: int, halvings: int, patch_side: int, **fields: Any) -> ModelSpec:
    """The spec of an image model. `halvings` counts how often the VAE halves each side."""
    return ModelSpec(
        family=family,
        latent_channels=channels,
        space_ratio=2**halvings,
        time_ratio=1,
        patch=(1, patch_side, patch_side),
        pixel_multiple=patch_side * 2**halvings,
        fps=None,
        default_resolution=1024,
        **fields,
    )


def _to_json(value: Any) -> Any:
    if isinstance(value, AudioSpec | Cost | FrameRule | TextPadding):
        return value._asdict()
    if isinstance(value, Mapping):
        return {name: _to_json(item) for name, item in value.items()}
    return list(value) if isinstance(value, tuple) else value
