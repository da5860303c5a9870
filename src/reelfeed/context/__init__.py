"""Several sources and targets in one sequence, for editing and reference-conditioned training.

Experimental: these names may change until they have met released weights. docs/context.md is the manual.
"""

from reelfeed.context.bernini import bernini_keys
from reelfeed.context.messages import Dropout, Medium, Text
from reelfeed.context.noise_levels import draw_sigma
from reelfeed.context.planner import build_planner_stream, planner_attention_mask
from reelfeed.context.sequence import build_sequence
from reelfeed.context.template import ChatTemplate
from reelfeed.families.rotary import rotary_phases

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
