"""LTX-2's text in two halves, cut where it is smallest.

All of Gemma's layers give 188,160 values a token, which a projection brings down to a few thousand. That is
what a cache holds. The connectors' blocks then pad each text with learned tokens, so they run in every step.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from reelfeed.families.runtime.checkpoints import RandomCheckpoint
from reelfeed.families.runtime.components import empty_module, load_components
from reelfeed.families.runtime.streaming import DenoiserStream, HasDenoiser


class TextProjector:
    """Gemma and the projection. It takes the blocks out of `connectors`."""

    def __init__(self, tokenizer: Any, connectors: Any, text_encoder: Any) -> None:
        self.tokenizer, self._connectors = tokenizer, connectors
        self._gemma = text_encoder.base_model  # Its head would score a vocabulary of 262,144 for each token.
        connectors.video_connector = connectors.audio_connector = _Unchanged()

    def __call__(self, texts: list[str], most_tokens: int, device: torch.device) -> list[Tensor]:
        rows = [self._tokenize(text, most_tokens) for text in texts]
        # Attention is causal and positions are relative, so padding on the right gives what the left would.
        ids = nn.utils.rnn.pad_sequence(rows, batch_first=True).to(device)
        states = self._gemma(input_ids=ids, output_hidden_states=True, use_cache=False).hidden_states
        return [
            self._project(torch.stack([layer[number, : len(row)] for layer in states], dim=-1))
            for number, row in enumerate(rows)
        ]

    def _tokenize(self, text: str, most_tokens: int) -> Tensor:
        ids, start = self.tokenizer(text, verbose=False).input_ids, self.tokenizer.bos_token_id
        if start is not None and ids[:1] != [start]:  # Gemma 4's tokenizer may leave it to the caller.
            return torch.tensor([start, *ids][:most_tokens])
        return torch.tensor(self.tokenizer(text, truncation=True, max_length=most_tokens).input_ids)

    def _project(self, states: Tensor) -> Tensor:
        """(tokens, width, layers) -> (tokens, the spec's width)."""
        states = states[None].to(self._connectors.dtype)
        picture, sound, _ = self._connectors(states, states.new_ones(states.shape[:2], dtype=torch.int64))
        has_two = self._connectors.config.per_modality_projections
        projected: Tensor = torch.cat([picture, sound], dim=-1) if has_two else picture
        return projected[0]


class _Unchanged(nn.Module):
    def forward(self, text: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        return text, mask


class ConnectorBlocks(nn.Module):
    """What follows the projection in diffusers' `LTX2TextConnectors`, under the same names."""

    def __init__(self, connectors: Any) -> None:
        super().__init__()
        self.video_connector, self.audio_connector = connectors.video_connector, connectors.audio_connector
        for block in (*self.video_connector.transformer_blocks, *self.audio_connector.transformer_blocks):
            block.register_forward_pre_hook(_without_mask, with_kwargs=True)

    def forward(self, text: Tensor, mask: Tensor, num_tokens: int) -> tuple[Tensor, Tensor]:
        """From (B, tokens, width) and its mask to either stream's (B, `num_tokens`, width)."""
        missing = num_tokens - text.shape[1]
        text, bias = F.pad(text, (0, 0, 0, missing)), 1e4 * (F.pad(mask.float(), (0, missing)) - 1)
        # In LTX-2.0, both take all of it.
        picture, _ = self.video_connector(text[..., : self.video_connector.inner_dim], bias)
        sound, _ = self.audio_connector(text[..., -self.audio_connector.inner_dim :], bias)
        return picture, sound


def _without_mask(block: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Learned tokens have replaced the padding. A mask that hides nothing would rule out flash attention."""
    return args, kwargs | {"attention_mask": None}


def open_connectors(model: HasDenoiser, dtype: torch.dtype, with_weights: bool) -> DenoiserStream:
    checkpoint, weights = model.checkpoint, None
    config = checkpoint.known_configs["connectors"]
    if with_weights and not isinstance(checkpoint, RandomCheckpoint):
        whole = load_components(checkpoint, ["connectors"], "cpu", dtype)["connectors"]
        config, weights = whole.config, ConnectorBlocks(whole).state_dict()
    blocks = ConnectorBlocks(empty_module("LTX2TextConnectors", config)).requires_grad_(False)
    zero = torch.zeros((), dtype=dtype)
    blocks.load_state_dict(
        {name: zero.clone().expand(each.shape) for name, each in blocks.named_parameters()}, assign=True
    )
    return DenoiserStream(model, blocks, weights)
