"""Items for denoisers: noised latents, their text, and the flow-matching target. Their size is fixed."""

import dataclasses
import math

import torch
from torch import Tensor

from reelfeed.synthetic.draws import Draws

_SIGMA = 0.5
_DETAIL = 0.1
_CHANNELS = 16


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
