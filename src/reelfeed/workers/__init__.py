"""Running work beside the main thread: on threads, in supervised processes, and on other ranks."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
