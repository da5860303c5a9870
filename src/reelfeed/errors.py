"""Errors meant for users. Each message names the cause and the remedy."""

import importlib
import re
from types import ModuleType
from typing import Any

_FILES_NAMED = 10
# Controls but the tab, line separators, the marks that reverse text, and bytes that are not UTF-8.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(line: str) -> str:
    """A file's name or a caption must not be able to steer the terminal, or to begin a line of its own."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], line)


class ReelfeedError(Exception):
    """Base of every error meant for users."""

    def __str__(self) -> str:
        return "\n".join(map(printable, self._lines()))

    def _lines(self) -> list[str]:
        """A message of several lines has an argument for each."""
        return list(map(str, self.args))


class SettingsError(ReelfeedError, ValueError):
    """An argument, flag or recipe key has a value that cannot work."""


class StorageError(ReelfeedError):
    """A disk or remote store failed. Unlike a `MediaError`, this is no fault of one file."""


class DamagedError(ReelfeedError):
    """Something that reelfeed stored has changed since, or is missing."""


class MediaError(ReelfeedError):
    """One file cannot be read as an image or video."""

    def __init__(self, path: str, reason: str) -> None:
        super().__init__(path, reason)
        self.path = path
        self.reason = reason

    def _lines(self) -> list[str]:
        return [f"{self.path}: {self.reason}"]


class NoSamplesError(ReelfeedError):
    """Nothing is left to train on. `skipped` is a table of each file's `path` and `reason`."""

    def __init__(self, summary: str, skipped: Any) -> None:
        super().__init__(summary, skipped)
        self.summary = summary
        self.skipped = skipped

    def _lines(self) -> list[str]:
        if len(self.skipped) == 0:
            return [f"{self.summary}. Check the path."]
        lines = [
            f"  {row['path']}: {row['reason']}" for row in self.skipped.slice(0, _FILES_NAMED).to_pylist()
        ]
        if len(self.skipped) > _FILES_NAMED:
            lines.append(f"  and {len(self.skipped) - _FILES_NAMED} more")
        return [f"{self.summary}:", *lines]


def require_known_version(what: str, found: int, supported: int, is_file: bool = False) -> None:
    """Refuses anything that a newer release stored."""
    if found > supported:
        raise ReelfeedError(
            f"{what} has format version {found}, and this release reads up to version {supported}. "
            "Upgrade reelfeed to open it."
            + " If no later release wrote it, it is damaged: delete it."
            * is_file
        )


def import_extra(module: str, setting: str) -> ModuleType:
    """Imports a package that only one setting needs."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = (error.name or module).partition(".")[0]
        raise ReelfeedError(f"{setting} needs the package {package}. Run `pip install {package}`.") from error
