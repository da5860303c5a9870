"""Errors meant for users. Each message names the cause and the remedy."""

import importlib
from types import ModuleType
from typing import Any

_FILES_NAMED = 10


class ReelfeedError(Exception):
    """Base of every error meant for users."""


class SettingsError(ReelfeedError, ValueError):
    """An argument, flag or recipe key has a value that cannot work."""


class StorageError(ReelfeedError):
    """A disk or remote store failed. Unlike a `MediaError`, this is no fault of one file."""


class MediaError(ReelfeedError):
    """One file cannot be read as an image or video."""

    def __init__(self, path: str, reason: str) -> None:
        super().__init__(path, reason)
        self.path = path
        self.reason = reason

    def __str__(self) -> str:
        return f"{self.path}: {self.reason}"


class NoSamplesError(ReelfeedError):
    """Nothing is left to train on. `skipped` is a table of each file's `path` and `reason`."""

    def __init__(self, summary: str, skipped: Any) -> None:
        super().__init__(summary, skipped)
        self.summary = summary
        self.skipped = skipped

    def __str__(self) -> str:
        if len(self.skipped) == 0:
            return f"{self.summary}. Check the path."
        lines = [
            f"  {row['path']}: {row['reason']}" for row in self.skipped.slice(0, _FILES_NAMED).to_pylist()
        ]
        if len(self.skipped) > _FILES_NAMED:
            lines.append(f"  and {len(self.skipped) - _FILES_NAMED} more")
        return "\n".join([f"{self.summary}:", *lines])


def require_known_version(what: str, found: int, supported: int) -> None:
    """Refuses anything that a newer release stored."""
    if found > supported:
        raise ReelfeedError(
            f"{what} has format version {found}, and this release reads up to version {supported}. "
            "Upgrade reelfeed to open it."
        )


def import_extra(module: str, setting: str) -> ModuleType:
    """Imports a package that only one setting needs."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = (error.name or module).partition(".")[0]
        raise ReelfeedError(f"{setting} needs the package {package}. Run `pip install {package}`.") from error
