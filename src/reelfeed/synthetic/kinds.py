"""The kinds of synthetic item.

For language models: text, with placeholders where images, audio and video go. For denoisers: noised latents
of a fixed size, their text, and the flow-matching target.
"""

import dataclasses
import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from reelfeed.scheduling import count_seeds, derive_seeds

NUM_TEXT_IDS = 1020
IMAGE_ID, VIDEO_ID, AUDIO_ID, OUTPUT_IMAGE_ID = range(NUM_TEXT_IDS, 1024)
IGNORED_LABEL = -100

_MEAN_RUN_LENGTH = 8
_MERGE = 2  # A token stands for a square of this many patches a side.
_NUM_IMAGES = 2
_VIDEO_STEPS = 10  # of two frames each, one a second
_NUM_SOUNDS = 2
_SOUND_FRAMES = 400
_MEL_BINS = 128
_OUTPUT_PIXELS = 256
_OUTPUT_TOKENS = 32  # along each side

_SIGMA = 0.5
_DETAIL = 0.1
_CHANNELS = 16


class Draws:
    """Each tensor is a pure function of seed, index and its name, whatever was drawn before it."""

    def __init__(self, seed: int, index: int) -> None:
        self._item_seed = count_seeds([seed], index)

    def integers(self, name: str, count: int, below: int) -> Tensor:
        return torch.from_numpy(count_seeds(derive_seeds(self._item_seed, name), np.arange(count)) % below)

    def uniform(self, name: str, *shape: int) -> Tensor:
        """float32 in [0, 1)."""
        return self.integers(name, math.prod(shape), 2**24).view(shape) / 2**24

    def normal(self, name: str, *shape: int) -> Tensor:
        """Standard normal float32, by the Box-Muller transform."""
        radius, turn = self.uniform(name, 2, *shape).double()
        return (torch.sqrt(-2 * torch.log1p(-radius)) * torch.cos(math.tau * turn)).float()


class Span(NamedTuple):
    """A run of placeholders."""

    mask: str  # the key of the mask that marks it
    token_id: int
    positions: Tensor  # (3, tokens) of time, row and column, from 0


def _grid(steps: int, side: int, positions_per_step: int = 1) -> Tensor:
    axes = (torch.arange(steps) * positions_per_step, torch.arange(side), torch.arange(side))
    return torch.cartesian_prod(*axes).T


def _line(length: int) -> Tensor:
    return torch.arange(length).expand(3, -1)


def _text(draws: Draws, length: int) -> Tensor:
    """Runs that count upwards from a random id, so that most tokens follow from the one before."""
    places = torch.arange(length)
    starts_run = draws.integers("breaks", length, _MEAN_RUN_LENGTH) == 0
    run_start = (places * starts_run).cummax(0).values
    return (draws.integers("ids", length, NUM_TEXT_IDS)[run_start] + places - run_start) % NUM_TEXT_IDS


class Text:
    """Text alone. Subclasses put spans before and after it."""

    def spans(self) -> tuple[list[Span], list[Span]]:
        return [], []

    def media(self, draws: Draws) -> dict[str, Tensor]:
        return {}

    @property
    def num_placeholders(self) -> int:
        before, after = self.spans()
        return sum(span.positions.shape[1] for span in before + after)

    @property
    def min_length(self) -> int:
        """Room for the media and for one label. The first position has none, as nothing predicts it."""
        before, _ = self.spans()
        return self.num_placeholders + (1 if before else 2)

    def num_tokens(self, seq_length: int) -> int:
        return seq_length

    def item(self, draws: Draws, seq_length: int, media_first: bool) -> dict[str, Tensor]:
        before, after = self.spans()
        if media_first:
            before, after = before + after, []
        text = Span("text", 0, _line(seq_length - self.num_placeholders))
        input_ids = torch.empty(seq_length, dtype=torch.int64)
        position_ids = torch.empty(3, seq_length, dtype=torch.int64)
        masks: dict[str, Tensor] = {}
        start = next_position = 0
        for span in (*before, text, *after):
            here = slice(start, start + span.positions.shape[1])
            input_ids[here] = span.token_id
            masks.setdefault(span.mask, torch.zeros(seq_length, dtype=torch.bool))[here] = True
            # M-RoPE: every span starts just past the highest position before it.
            position_ids[:, here] = span.positions + next_position
            next_position += int(span.positions.max()) + 1 if span.positions.numel() else 0
            start = here.stop

        is_text = masks.pop(text.mask)
        input_ids[is_text] = _text(draws, text.positions.shape[1])
        labels = input_ids.masked_fill(~is_text, IGNORED_LABEL)
        labels[0] = IGNORED_LABEL
        return {
            "input_ids": input_ids,
            "attention_mask": torch.ones_like(input_ids),
            "labels": labels,
            "position_ids": position_ids if masks else position_ids[0],
            **masks,
            **self.media(draws),
        }


@dataclasses.dataclass(frozen=True)
class VisionLanguage(Text):
    """Two images, text, a video."""

    patch_pixels: int
    patches_per_side: int = 4
    frames_as_images: bool = False  # Qwen3-VL has no time axis: it places a video's steps one after another.

    def spans(self) -> tuple[list[Span], list[Span]]:
        side = self.patches_per_side // _MERGE
        grids = [_grid(1, side)] * _VIDEO_STEPS if self.frames_as_images else [_grid(_VIDEO_STEPS, side)]
        images = [Span("image_mask", IMAGE_ID, _grid(1, side))] * _NUM_IMAGES
        return images, [Span("video_mask", VIDEO_ID, grid) for grid in grids]

    def media(self, draws: Draws) -> dict[str, Tensor]:
        side = self.patches_per_side
        patch_width = 2 * 3 * self.patch_pixels**2  # two frames of RGB
        return {
            "pixel_values": draws.uniform("images", _NUM_IMAGES * side**2, patch_width),
            "image_grid_thw": torch.tensor([[1, side, side]] * _NUM_IMAGES),
            "pixel_values_videos": draws.uniform("video", _VIDEO_STEPS * side**2, patch_width),
            "video_grid_thw": torch.tensor([[_VIDEO_STEPS, side, side]]),
        }


@dataclasses.dataclass(frozen=True, kw_only=True)
class Omni(VisionLanguage):
    """Text, two images, two sounds, a video."""

    tokens_per_second: int  # of sound, which has 100 frames a second; video positions run at this rate too

    def spans(self) -> tuple[list[Span], list[Span]]:
        images, _ = super().spans()
        sound = Span("audio_mask", AUDIO_ID, _line(_SOUND_FRAMES // 100 * self.tokens_per_second))
        grid = _grid(_VIDEO_STEPS, self.patches_per_side // _MERGE, self.tokens_per_second)
        return [], [*images, *[sound] * _NUM_SOUNDS, Span("video_mask", VIDEO_ID, grid)]

    def media(self, draws: Draws) -> dict[str, Tensor]:
        return super().media(draws) | {
            "input_features": draws.uniform("sounds", _NUM_SOUNDS * _SOUND_FRAMES, _MEL_BINS),
            "audio_feature_lengths": torch.full((_NUM_SOUNDS,), _SOUND_FRAMES),
            "feature_attention_mask": torch.ones(_NUM_SOUNDS, _SOUND_FRAMES, dtype=torch.int64),
        }


class UnderstandAndGenerate(Text):
    """Text, two images, two sounds, a video, and an image to generate."""

    _inputs = Omni(patch_pixels=14, patches_per_side=18, tokens_per_second=25)

    def spans(self) -> tuple[list[Span], list[Span]]:
        _, spans = self._inputs.spans()
        inputs = [span._replace(mask=span.mask.replace("_", "_input_")) for span in spans]
        return [], [*inputs, Span("image_output_mask", OUTPUT_IMAGE_ID, _grid(1, _OUTPUT_TOKENS))]

    @property
    def min_length(self) -> int:
        """The output image is a target, so no text is needed."""
        return self.num_placeholders

    def media(self, draws: Draws) -> dict[str, Tensor]:
        inputs = self._inputs.media(draws)
        shape = (1, 3, _OUTPUT_PIXELS, _OUTPUT_PIXELS)
        # A copy of part of the first input image, so that it can be predicted.
        output = inputs["pixel_values"].flatten()[: math.prod(shape)].view(shape).clone()
        return {
            "image_input_features": inputs["pixel_values"],
            "image_input_grid_thw": inputs["image_grid_thw"],
            "audio_input_features": inputs["input_features"],
            "audio_input_feature_lengths": inputs["audio_feature_lengths"],
            "video_input_features": inputs["pixel_values_videos"],
            "video_input_grid_thw": inputs["video_grid_thw"],
            "image_output_features": output,
        }


def _flow_matching(draws: Draws, text: Tensor, grid: tuple[int, ...], channel_axis: int) -> dict[str, Tensor]:
    """Latents are a colour that the text (1, L, D) decides, and a little detail.

    Were they plain noise, the target would be independent of the input at this sigma, and unlearnable.
    """
    colour = text[0, :, :_CHANNELS].sum(0) / math.sqrt(text.shape[1])
    shape = (1, *grid, _CHANNELS)
    latents = math.sqrt(1 - _DETAIL**2) * colour + _DETAIL * draws.normal("detail", *shape)
    latents = latents.movedim(-1, channel_axis).contiguous()
    noise = draws.normal("noise", *latents.shape)
    return {
        "hidden_states": (1 - _SIGMA) * latents + _SIGMA * noise,
        "training_target": noise - latents,
        "encoder_hidden_states": text,
        "latents": latents,
    }


class WanVideo:
    min_length = 1
    _grid = (10, 16, 16)

    def num_tokens(self, seq_length: int) -> int:
        return math.prod(self._grid) // 4  # patches of 1 x 2 x 2

    def item(self, draws: Draws, seq_length: int, media_first: bool) -> dict[str, Tensor]:
        fields = _flow_matching(draws, draws.normal("text", 1, 10, 512), self._grid, channel_axis=1)
        return fields | {"timestep": torch.tensor([1000 * _SIGMA])}


@dataclasses.dataclass(frozen=True)
class QwenImage:
    rows: int
    columns: int
    text_length: int
    min_length = 1

    def num_tokens(self, seq_length: int) -> int:
        return self.rows * self.columns

    def item(self, draws: Draws, seq_length: int, media_first: bool) -> dict[str, Tensor]:
        text = draws.normal("text", 1, self.text_length, 32)
        return _flow_matching(draws, text, (self.rows * self.columns,), channel_axis=-1) | {
            "encoder_hidden_states_mask": torch.ones(1, self.text_length, dtype=torch.int64),
            "timestep": torch.tensor([_SIGMA]),
            "img_shapes": torch.tensor([[1, self.rows, self.columns]]),
        }
