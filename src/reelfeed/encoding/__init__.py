"""From a plan to a cache, with decoding, encoding and writing overlapped."""

from reelfeed.encoding.settings import EncodeSettings
from reelfeed.encoding.stage import EncodeReport

__all__ = ["EncodeReport", "EncodeSettings"]
