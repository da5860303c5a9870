"""The earlier name of `reelfeed.editing`, with `bernini_keys` from `reelfeed.compat.bernini`."""

from reelfeed.compat.bernini import bernini_keys
from reelfeed.editing import (
    ChatTemplate,
    Dropout,
    Medium,
    Text,
    build_planner_stream,
    build_sequence,
    draw_sigma,
    planner_attention_mask,
    rotary_phases,
)

__all__ = [
    "ChatTemplate",
    "Dropout",
    "Medium",
    "Text",
    "bernini_keys",
    "build_planner_stream",
    "build_sequence",
    "draw_sigma",
    "planner_attention_mask",
    "rotary_phases",
]
