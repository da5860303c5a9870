"""From a plan to a cache, with decoding, encoding and writing overlapped."""

from reelfeed.encoding.plans import encode, encode_with_report
from reelfeed.encoding.session import EncodeReport
from reelfeed.encoding.settings import EncodeSettings

__all__ = ["EncodeReport", "EncodeSettings", "encode", "encode_with_report"]
