"""The dataset formats: every file in one of the packages below. `datasets.formats` says how to write one."""

import functools
import importlib
import pkgutil
from types import ModuleType

from reelfeed.errors import ReelfeedError

_PACKAGES = ("reelfeed.datasets.formats", "reelfeed.compat.formats")
_MEMBERS = ("NAME", "SUMMARY", "ORDER", "OPTIONS", "recognise", "read")


@functools.cache
def find_formats() -> dict[str, ModuleType]:
    """Every format by its name, in the order in which they are asked to recognise a dataset."""
    found: dict[str, ModuleType] = {}
    for package in _PACKAGES:
        for file in pkgutil.iter_modules(importlib.import_module(package).__path__):
            module = importlib.import_module(f"{package}.{file.name}")
            if missing := [member for member in _MEMBERS if not hasattr(module, member)]:
                raise ReelfeedError(
                    f"The dataset format in {module.__file__} lacks {', '.join(missing)}. "
                    "The __init__.py of reelfeed/datasets/formats has an example to follow."
                )
            if found.setdefault(module.NAME, module) is not module:
                raise ReelfeedError(f"{module.__file__}: another format is named {module.NAME!r}. Rename it.")
    return dict(sorted(found.items(), key=lambda entry: entry[1].ORDER))
