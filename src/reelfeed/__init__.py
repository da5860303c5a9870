"""reelfeed turns a folder of footage into balanced, resumable training batches.

The names in `__init__.pyi` are the public interface. Each is imported on first use, so that scanning and
planning never wait for torch.
"""

import lazy_loader

from reelfeed import errors as errors
from reelfeed.progress import hide_import_warnings, keep_messages_printable

_import_name, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__version__ = "0.1.0"


def __getattr__(name: str) -> object:
    try:
        return _import_name(name)
    except ModuleNotFoundError as error:
        if error.name not in errors.TRAIN_EXTRA:
            raise
        message = f"reelfeed.{name} needs {error.name}. Install reelfeed with its extra `train`."
        raise ModuleNotFoundError(message, name=error.name) from None


hide_import_warnings()
keep_messages_printable()
del hide_import_warnings, keep_messages_printable
