"""Model families: geometry and cost, encoders, the denoiser's call, and a tiny twin of each.

Experimental: the protocol may change until it has met released weights.
"""

from reelfeed.families.base import Batch, Model
from reelfeed.families.registry import load, names, register
from reelfeed.families.spec import Cost, FrameRule, ModelSpec, TextPadding

__all__ = ["Batch", "Cost", "FrameRule", "Model", "ModelSpec", "TextPadding", "load", "names", "register"]
