"""Errors meant for users. Each message names the cause and the remedy."""

import errno
import importlib
import re
import traceback
from types import ModuleType
from typing import Any

TRAIN_EXTRA = ("accelerate", "diffusers", "ftfy", "peft", "transformers")  # the modules that it brings

_FILES_NAMED = 10
# What the system says of one file. Its other errors, such as a lack of descriptors, would hit any file.
_ERRORS_OF_ONE_FILE = (errno.EISDIR, errno.ELOOP, errno.ENAMETOOLONG, errno.EINVAL)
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


def blame(location: str, error: Exception) -> ReelfeedError:
    """What to raise for an error that came up while a file was read, and that was not its decoder's.

    Only a `MediaError` lets a run go on without the file.
    """
    if isinstance(error, ReelfeedError):
        return error
    stopped = f"Stopped while reading {location}, which is not at fault:"
    number = error.errno if isinstance(error, OSError) else None
    if isinstance(error, MemoryError) or number == errno.ENOMEM:
        return ReelfeedError(f"{stopped} the machine is out of memory. Free some, or use fewer workers.")
    if number in (errno.EMFILE, errno.ENFILE):
        return ReelfeedError(f"{stopped} too many files are open. Raise the limit with ulimit -n.")
    if is_failed_import(error):
        return ReelfeedError(
            f"{stopped} the installation is broken, as a package fails to load ({error!r}). Reinstall it."
        )
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        return MediaError(location, "It does not exist. Check the path.")
    if isinstance(error, PermissionError):
        return MediaError(location, "It may not be read. Check its permissions.")
    if isinstance(error, OSError) and number in _ERRORS_OF_ONE_FILE:
        return MediaError(location, f"It cannot be opened ({error.strerror}). Replace or remove it.")
    if number:
        return StorageError(f"Reading {location} failed: {error}. Check its disk or mount, and run again.")
    places = [f" at {frame.filename}:{frame.lineno}" for frame in traceback.extract_tb(error.__traceback__)]
    return ReelfeedError(
        f"Stopped while reading {location}, by a fault in reelfeed or its installation: {error!r}"
        f"{''.join(places[-1:])}. Run pip check. If that finds nothing, please report this."
    )


def is_failed_import(error: Exception) -> bool:
    """A broken package can raise anything while it loads."""
    functions = [frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__)]
    return isinstance(error, ImportError) or "<module>" in functions[1:]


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
