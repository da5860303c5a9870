"""From a plan to a cache, with decoding, encoding and writing overlapped."""

from reelfeed.encoding.session import EncodeReport
from reelfeed.encoding.settings import EncodeSettings

__all__ = ["EncodeReport", "EncodeSettings"]
