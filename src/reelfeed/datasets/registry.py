"""The dataset formats: every file in one of the packages below. `datasets.formats` says how to write one."""

import functools
import importlib
import pkgutil
from collections.abc import Collection
from typing import Any, Protocol, cast

from reelfeed.errors import ReelfeedError

_PACKAGES = ("reelfeed.datasets.formats", "reelfeed.compat.formats")
_MEMBERS = ("NAME", "SUMMARY", "ORDER", "OPTIONS", "recognise", "read")


class Format(Protocol):
    """A format's module. Both functions take a `RawDataset`, and `read` returns its `Contents`."""

    NAME: str
    SUMMARY: str
    ORDER: float
    OPTIONS: Collection[str]

    def recognise(self, dataset: Any) -> bool: ...

    def read(self, dataset: Any) -> Any: ...


@functools.cache
def find_formats() -> dict[str, Format]:
    """Every format by its name, in the order in which they are asked to recognise a dataset."""
    found: dict[str, Format] = {}
    for package in _PACKAGES:
        for file in pkgutil.iter_modules(importlib.import_module(package).__path__):
            module = importlib.import_module(f"{package}.{file.name}")
            if missing := [member for member in _MEMBERS if not hasattr(module, member)]:
                raise ReelfeedError(
                    f"The dataset format in {module.__file__} lacks {', '.join(missing)}. "
                    "The __init__.py of reelfeed/datasets/formats has an example to follow."
                )
            if found.setdefault(module.NAME, cast(Format, module)) is not cast(Format, module):
                raise ReelfeedError(f"{module.__file__}: another format is named {module.NAME!r}. Rename it.")
    return dict(sorted(found.items(), key=lambda entry: entry[1].ORDER))


def format_names() -> list[str]:
    return list(find_formats())
