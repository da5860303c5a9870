"""Calls to an fsspec store, retried while a fault may pass."""

import errno
import functools
import os
import time
from collections.abc import Callable
from typing import Any, TypeVar

from reelfeed.errors import StorageError

T = TypeVar("T")

_DEFAULT_RETRY_SECONDS = 60
_LONGEST_PAUSE_SECONDS = 8
# botocore's, by name because it need not be installed.
_CREDENTIAL_ERRORS = (
    *("NoCredentialsError", "PartialCredentialsError", "ProfileNotFound", "ConfigParseError"),
    *("SSOTokenLoadError", "UnauthorizedSSOTokenError", "TokenRetrievalError"),
)


def call(url: str, action: Callable[[Any, str], T]) -> T:
    """Runs `action(filesystem, path)`, which must be safe to repeat."""
    filesystem, path = _resolve(url)
    retry_seconds = float(os.environ.get("REELFEED_RETRY_SECONDS", _DEFAULT_RETRY_SECONDS))
    deadline = time.monotonic() + retry_seconds
    pause_seconds = 0.25
    while True:
        try:
            return action(filesystem, path)
        except MemoryError:
            raise
        except Exception as raised:  # Every backend has its own classes for a broken connection.
            error = _true_cause(raised)
            if isinstance(error, FileNotFoundError | IsADirectoryError | NotADirectoryError):
                raise
            if getattr(error, "status", 0) == 416 or "(InvalidRange)" in str(error.__cause__):
                raise OSError(errno.EINVAL, "it is shorter than it was", url) from error
            if _is_refusal(error):
                raise StorageError(
                    f"{url} is refused: {error}. Check your credentials and rights."
                    + " For a public bucket, set FSSPEC_S3_ANON=true." * url.startswith("s3")
                ) from error
            if time.monotonic() + pause_seconds > deadline:
                raise StorageError(
                    f"{url} still fails after {retry_seconds:g} s of retries: {error}. Check the store, the "
                    "network and your credentials, or raise REELFEED_RETRY_SECONDS, and run again."
                ) from error
        time.sleep(pause_seconds)
        pause_seconds = min(2 * pause_seconds, _LONGEST_PAUSE_SECONDS)


def is_s3(url: str) -> bool:
    return url.startswith(("s3://", "s3a://"))


def _true_cause(error: Exception) -> BaseException:
    """fsspec's HTTP backend calls a file missing whatever went wrong, even if the server is down."""
    cause = error.__cause__
    is_of_connection = isinstance(cause, TimeoutError) or type(cause).__module__.startswith("aiohttp")
    return cause if cause and is_of_connection and getattr(cause, "status", 0) not in (404, 410) else error


def _is_refusal(error: BaseException) -> bool:
    """Whether trying again cannot help."""
    return (
        isinstance(error, PermissionError)
        or getattr(error, "status", 0) in (401, 403)
        or type(error).__name__ in _CREDENTIAL_ERRORS
    )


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
