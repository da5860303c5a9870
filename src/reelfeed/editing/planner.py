"""The planner stream: one sample as the inputs of a Qwen2.5-VL model."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from reelfeed.editing.messages import NO_DROPOUT, Dropout, Medium, Message
from reelfeed.editing.template import Span, merged_grid
from reelfeed.errors import SettingsError
from reelfeed.patches import grid_positions
from reelfeed.scheduling import derive_seeds
from reelfeed.scheduling.hashing import permutation

Template = Callable[[Sequence[Message], str], Sequence[tuple[Sequence[int], Medium | None, bool]]]

NO_LABEL = -100
_TOKEN_TYPES = {"image": 1, "video": 2}  # transformers' mm_token_type_ids; words are 0


def build_planner_stream(
    messages: Sequence[Message],
    template: Template,
    *,
    task: str,
    seed: int = 0,
    dropout: Dropout = NO_DROPOUT,
    mask_ratio: float = 1.0,
    tokens_per_second: float = 2,
    position_function: Callable[..., Any] | None = None,
) -> dict[str, Tensor]:
    """A sample's L tokens, with a placeholder for each ViT feature. All that is random comes from `seed`.

    - `planner_ids` and `planner_labels` (L,): a label is the next token, or -100 where there is no loss.
    - `planner_features` (placeholders, D), in order. `planner_is_source` and `planner_is_target`, bool (L,),
      say where they go; `planner_is_masked` picks ceil(mask_ratio x targets') at random, to be predicted.
    - `planner_blocks` (L,) and `planner_cu_seqlens` (2,): the input of `planner_attention_mask`.
    - `planner_positions` (3, L): M-RoPE ids. A video's time steps by `tokens_per_second`, from the model's
      vision config. `position_function`, called as transformers' `get_rope_index`, replaces that rule.
    """
    if not 0 <= mask_ratio <= 1:
        raise SettingsError(f"mask_ratio must be from 0 to 1, not {mask_ratio!r}.")
    spans = [Span(*span) for span in template(dropout.apply(messages), task)]
    lengths = torch.tensor([len(span.token_ids) for span in spans], dtype=torch.int64)

    def per_token(values: Sequence[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int64).repeat_interleave(lengths)

    ids = torch.tensor([token for span in spans for token in span.token_ids], dtype=torch.int64)
    token_types = per_token([_TOKEN_TYPES[span.medium.kind] if span.medium else 0 for span in spans])
    are_targets = [bool(span.medium and span.medium.is_target) for span in spans]
    blocks = per_token(
        [number * own for number, own in zip(itertools.accumulate(are_targets), are_targets, strict=True)]
    )
    labels = torch.full_like(ids, NO_LABEL)
    has_loss = per_token([span.has_loss and not span.medium for span in spans]).bool()
    labels[:-1] = torch.where(has_loss, ids, NO_LABEL)[1:]

    if position_function is None:
        positions = _mrope_positions(spans, tokens_per_second)
    else:
        grids = {f"{kind}_grid_thw": _grids_of(spans, kind) for kind in _TOKEN_TYPES}
        positions = position_function(ids[None], mm_token_type_ids=token_types[None], **grids)[0][:, 0]
    features = [_features(span) for span in spans if span.medium]
    return {
        "planner_ids": ids,
        "planner_labels": labels,
        "planner_positions": positions,
        "planner_features": torch.cat(features) if features else torch.empty(0, 0),
        "planner_is_source": (token_types > 0) & (blocks == 0),
        "planner_is_target": blocks > 0,
        "planner_is_masked": _choose_masked(blocks > 0, mask_ratio, seed),
        "planner_blocks": blocks,
        "planner_cu_seqlens": torch.tensor([0, len(ids)], dtype=torch.int32),
    }


def planner_attention_mask(stream: Mapping[str, Any]) -> Tensor:
    """Bool (L, L), on the stream's device: whether the token of a row sees that of a column.

    Every token sees the words and sources up to itself. A target's placeholders are seen only by one another,
    in both directions. In a loader's batch, no token sees another sample.
    """
    blocks: Tensor = stream["planner_blocks"]
    samples = torch.repeat_interleave(stream["planner_cu_seqlens"].diff().long(), output_size=len(blocks))
    places = torch.arange(len(blocks), device=blocks.device)
    sees = torch.where(blocks == 0, places[:, None] >= places, blocks[:, None] == blocks)
    return sees & (samples[:, None] == samples)


def _mrope_positions(spans: Sequence[Span], tokens_per_second: float) -> Tensor:
    parts, start = [torch.empty(3, 0, dtype=torch.int64)], 0
    for span in spans:
        if span.medium:
            part = grid_positions(merged_grid(span.medium)).T.clone()
            if span.medium.kind == "video":
                part[0] = (part[0] * tokens_per_second).long()
        else:
            part = torch.arange(len(span.token_ids)).expand(3, -1)
        if part.numel():
            parts.append(part + start)
            start += int(part.max()) + 1
    return torch.cat(parts, dim=1)


def _grids_of(spans: Sequence[Span], kind: str) -> Tensor | None:
    grids = [span.medium.feature_grid for span in spans if span.medium and span.medium.kind == kind]
    return torch.tensor(grids) if grids else None


def _features(span: Span) -> Tensor:
    features = span.medium.features if span.medium else None
    if features is None or features.ndim != 2 or len(features) != len(span.token_ids):
        found = None if features is None else tuple(features.shape)
        raise SettingsError(
            f"A medium has {len(span.token_ids)} placeholders, and its features have the shape {found}. "
            "Give features of the shape (t * h * w / 4, D) for its feature_grid."
        )
    return features


def _choose_masked(is_target: Tensor, ratio: float, seed: int) -> Tensor:
    places = is_target.nonzero()[:, 0]
    order = permutation(derive_seeds(seed, "planner_mask"), len(places))
    is_masked = torch.zeros_like(is_target)
    is_masked[places[order[: math.ceil(ratio * len(places))]]] = True
    return is_masked
