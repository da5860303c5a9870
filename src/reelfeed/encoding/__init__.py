"""From a plan to a cache, with decoding, encoding and writing overlapped."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
