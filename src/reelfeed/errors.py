"""Errors meant for users. Each message names the cause and the remedy."""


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


def require_known_version(what: str, found: int, supported: int) -> None:
    """Refuses anything that a newer release stored."""
    if found > supported:
        raise ReelfeedError(
            f"{what} has format version {found}, and this release reads up to version {supported}. "
            "Upgrade reelfeed to open it."
        )
