"""Media files: which they are, how much they may hold, and how failures become a `MediaError`.

The extension selects candidates, and the first bytes decide the format.
"""

import errno
import io
import mmap
import os
import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from reelfeed import storage
from reelfeed.errors import MediaError, ReelfeedError, SettingsError, blame, is_failed_import

IMAGE_EXTENSIONS = frozenset(
    {".apng", ".avif", ".bmp", ".gif", ".heic", ".heif", ".hif", ".jfif", ".jpe", ".jpeg", ".jpg", ".mpo"}
    | {".png", ".tif", ".tiff", ".webp"}
)
VIDEO_EXTENSIONS = frozenset(
    {".3gp", ".asf", ".avi", ".flv", ".m2ts", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts"}
    | {".mxf", ".ogv", ".ts", ".vob", ".webm", ".wmv"}
)

SIGNATURE_BYTES = 400
_IMAGE_SIGNATURES = {
    "jpeg": rb"\xff\xd8\xff",
    "png": rb"\x89PNG",
    "gif": rb"GIF8[79]a",
    "webp": rb"RIFF....WEBP",
    "tiff": rb"II[*+]\0|MM\0[*+]",
    "bmp": rb"BM.{12}[\x0c-\x7c]\0\0\0",
    "avif": rb"....ftyp(avi[fs]|(mif1|msf1)(....){1,8}avif)",
    "heif": rb"....ftyp(hei[cxms]|hev[cxms]|mif1|msf1)",
}
_VIDEO_SIGNATURES = {
    "mov": rb"....(ftyp|moov|mdat|free|skip|wide)",
    "matroska": rb"\x1a\x45\xdf\xa3",
    "avi": rb"RIFF....AVI ",
    "mpegts": rb"(G.{187}){2}G|(....G.{187}){2}....G",
}
_PATTERNS = {
    name: re.compile(signature, re.DOTALL)
    for name, signature in (_IMAGE_SIGNATURES | _VIDEO_SIGNATURES).items()
}
IMAGE_FORMATS = frozenset(_IMAGE_SIGNATURES)

MAX_FRAME_PIXELS = 250_000_000  # The largest phone sensors have 200 million.
MAX_REQUEST_FRAMES = 100_000
MAX_REQUEST_BYTES = 32 * 2**30
MIN_SAMPLE_RATE, MAX_SAMPLE_RATE = 1000, 384_000

_DECODERS = ("av", "PIL", "pillow_heif", "simplejpeg")
_SPARE_BYTES = 2**28  # Four times this holds the largest frame.


class UnreadableError(Exception):
    """The reason why a file cannot be read. `as_media_error` adds which file."""


class NoPictureError(UnreadableError):
    """It is neither an image nor a video, though it may hold sound."""


def damaged(detail: str) -> UnreadableError:
    return UnreadableError(f"It is damaged ({detail}). Replace it with a good copy, or remove it.")


def truncated(detail: str) -> UnreadableError:
    return UnreadableError(f"It is truncated ({detail}). Copy or download it again.")


def describe(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error) or type(error).__name__


@contextmanager
def as_media_error(location: str) -> Iterator[None]:
    """Turns what a decoder raises over bad bytes into a `MediaError`. Any other fault stops the run."""
    try:
        yield
    except ReelfeedError:
        raise
    except Exception as error:
        cause = error
        while isinstance(cause, UnreadableError) and isinstance(cause.__cause__, Exception):
            cause = cause.__cause__
        if not isinstance(cause, UnreadableError):
            if not _is_decoders_error(cause):
                raise blame(location, cause) from error
            if _is_short_of_memory(cause):
                raise blame(location, MemoryError()) from error
        if type(cause).__name__ == "DecompressionBombError":  # Pillow's own limit, for some formats
            raise MediaError(location, "Its frames exceed the limit on pixels. Scale it down.") from error
        reason = error if isinstance(error, UnreadableError) else damaged(describe(error))
        raise MediaError(location, str(reason)) from error


def _is_decoders_error(error: Exception) -> bool:
    """Over bad bytes, the libraries raise built-in errors of every kind, so what counts is who raised it."""
    if is_failed_import(error) or type(error).__name__ == "UnknownCodecError":
        return False
    if type(error).__module__ == "av.error":
        return True
    if isinstance(error, MemoryError | NameError | AttributeError) or (
        isinstance(error, OSError) and error.errno
    ):
        return False
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(module.partition(".")[0] in _DECODERS for module in modules)


def _is_short_of_memory(error: Exception) -> bool:
    """Decoders report a failed allocation as damage, and an absurd size in a header as a lack of memory."""
    try:
        mmap.mmap(
            -1, _SPARE_BYTES * (4 if isinstance(error, MemoryError) or "out of memory" in str(error) else 1)
        ).close()
    except OSError:
        return True
    return False


class MediaFile:
    """A seekable file that counts the bytes read. It has no name, so FFmpeg cannot interpret one."""

    def __init__(self, location: str, data: bytes | None = None) -> None:
        self.location, self.is_in_memory = location, data is not None
        self.bytes_read = 0
        self._file = storage.open_file(location) if data is None else io.BytesIO(data)
        self.size_bytes = self._file.seek(0, os.SEEK_END)

    def read(self, num_bytes: int = -1) -> bytes:
        try:
            data = self._file.read(max(-1, min(num_bytes, self.size_bytes)))  # A header may claim any size.
        except OSError as error:  # Pillow would take it for damage, or carry on without the bytes.
            raise blame(self.location, error) from error
        self.bytes_read += len(data)
        return data

    def read_at(self, offset: int, num_bytes: int) -> bytes:
        """Reads without moving, so that it is safe while a decoder uses the file."""
        position = self.tell()
        self.seek(offset)
        data = self.read(max(0, min(num_bytes, self.size_bytes - offset)))
        self.seek(position)
        return data

    def read_tail(self, num_bytes: int) -> bytes:
        return self.read_at(max(0, self.size_bytes - num_bytes), num_bytes)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        try:
            return self._file.seek(offset, whence)
        except (OSError, ValueError, OverflowError) as error:
            if getattr(error, "errno", errno.EINVAL) != errno.EINVAL:
                raise
            raise damaged("it points to a place outside itself") from None

    def tell(self) -> int:
        return self._file.tell()

    def version(self) -> str:
        """Of the file that is open, even if another has taken its name since."""
        try:
            status = os.fstat(self._file.fileno())
        except io.UnsupportedOperation:
            return storage.file_version(self.location)
        return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"

    def require_bytes(self, promised_bytes: int) -> None:
        if promised_bytes > self.size_bytes:
            raise truncated(f"{self.size_bytes:,} of at least {promised_bytes:,} bytes are there")

    def close(self) -> None:
        self._file.close()


def is_surely_file(location: str) -> bool:
    """Whether its name rules out a folder of frames. Asking a store costs a round trip."""
    extension = os.path.splitext(location)[1].lower()
    is_member = storage.split_range(location)[2] is not None
    return is_member or extension in IMAGE_EXTENSIONS or extension in VIDEO_EXTENSIONS


def identify(head: bytes) -> str | None:
    """The format that a file's first bytes announce, or None if only FFmpeg could tell."""
    return next((name for name, pattern in _PATTERNS.items() if pattern.match(head)), None)


def check_frame_size(width: int, height: int) -> None:
    if width * height > MAX_FRAME_PIXELS:
        raise UnreadableError(
            f"Its frames of {width}x{height} exceed the limit of {MAX_FRAME_PIXELS:,} pixels. Scale it down."
        )


def check_frame_count(num_frames: int) -> None:
    if num_frames > MAX_REQUEST_FRAMES:
        raise SettingsError(
            f"{num_frames:,} frames exceed the limit of {MAX_REQUEST_FRAMES:,} for a request. Ask for fewer."
        )


def check_sample_count(num_samples: int) -> None:
    if num_samples * 2 * 4 > MAX_REQUEST_BYTES:
        raise SettingsError(
            f"{num_samples:,} samples of sound exceed the limit of {MAX_REQUEST_BYTES // 2**30} GiB for one "
            "request. Ask for a shorter time or a lower rate."
        )


def check_output_size(num_frames: int, height: int, width: int) -> None:
    if height * width > MAX_FRAME_PIXELS:
        raise SettingsError(
            f"A size of {width}x{height} exceeds the limit of {MAX_FRAME_PIXELS:,} pixels. Ask for less."
        )
    if num_frames * 3 * height * width > MAX_REQUEST_BYTES:
        raise SettingsError(
            f"{num_frames:,} frames of {width}x{height} exceed the limit of {MAX_REQUEST_BYTES // 2**30} GiB "
            "for one request. Ask for fewer or smaller frames."
        )
