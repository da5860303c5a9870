"""Calls to an fsspec store, retried while a fault may pass."""

import functools
import os
import time
from collections.abc import Callable
from typing import Any, TypeVar

from reelfeed.errors import StorageError

T = TypeVar("T")

_DEFAULT_RETRY_SECONDS = 60
_LONGEST_PAUSE_SECONDS = 8


def call(url: str, action: Callable[[Any, str], T]) -> T:
    """Runs `action(filesystem, path)`, which must be safe to repeat."""
    filesystem, path = _resolve(url)
    retry_seconds = float(os.environ.get("REELFEED_RETRY_SECONDS", _DEFAULT_RETRY_SECONDS))
    deadline = time.monotonic() + retry_seconds
    pause_seconds = 0.25
    while True:
        try:
            return action(filesystem, path)
        except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
            raise
        except PermissionError as error:
            raise StorageError(f"{url} is refused: {error}. Check your credentials and rights.") from error
        except Exception as error:  # Every backend has its own classes for a broken connection.
            if time.monotonic() + pause_seconds > deadline:
                raise StorageError(
                    f"{url} still fails after {retry_seconds:g} s of retries: {error}. Check the store, the "
                    "network and your credentials, or raise REELFEED_RETRY_SECONDS, and run again."
                ) from error
        time.sleep(pause_seconds)
        pause_seconds = min(2 * pause_seconds, _LONGEST_PAUSE_SECONDS)


def _resolve(url: str) -> tuple[Any, str]:
    filesystem = _filesystem("/".join(url.split("/", 3)[:3]))
    return filesystem, filesystem._strip_protocol(url)


@functools.cache
def _filesystem(origin: str) -> Any:
    import fsspec

    if "::" in origin:
        raise StorageError(f"{origin} is a chained URL, which is not supported. Give the store's own URL.")
    # Listings change under us: other ranks write to the same store.
    options = {"use_listings_cache": False} if origin.startswith(("s3", "gs", "gcs", "az", "abfs")) else {}
    try:
        return fsspec.core.url_to_fs(origin, **options)[0]
    except (ImportError, ValueError) as error:
        raise StorageError(
            f"{origin} cannot be opened: {error}. Install the fsspec backend of that protocol; "
            "for S3 it is reelfeed's extra `s3`."
        ) from error
