"""Packages that only one setting needs."""

import importlib
from types import ModuleType

from reelfeed.errors import ReelfeedError


def import_extra(module: str, setting: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = (error.name or module).partition(".")[0]
        raise ReelfeedError(f"{setting} needs the package {package}. Run `pip install {package}`.") from error
