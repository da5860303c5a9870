"""Model families: geometry and cost, encoders, the denoiser's call, and a tiny model of each.

Experimental: the protocol may change until it has met released weights.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
