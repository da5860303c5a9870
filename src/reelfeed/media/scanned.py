"""What a scan learns about a file, and the check that the file has not changed since.

Worker processes import this module as they start, so it must not import pyarrow.
"""

import functools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import xxhash

from reelfeed import storage
from reelfeed.errors import MediaError, blame
from reelfeed.media.claims import is_claim
from reelfeed.media.files import as_media_error, is_surely_file
from reelfeed.media.reading import open_media, verify, verify_sound

Files = Sequence[tuple[str, str]]  # each a location and its version

# Honest work on a long file must not pass for a hang, so the time limit grows by these slow rates.
_SLOW_BYTES_PER_SECOND = 5e6
_SLOW_PIXELS_PER_SECOND = 1e7
_REMEMBERED_HASHES = 2**14
_SMALL_BYTES = 2**22  # Hashing so many takes about a millisecond.
READ_WHOLE_BYTES = 2**23  # By range, a probe or a clip takes about ten requests.


def slow_seconds(size_bytes: int, num_pixels: int = 0) -> float:
    """The time to add to the limit for reading so many bytes and decoding so many pixels."""
    return size_bytes / _SLOW_BYTES_PER_SECOND + num_pixels / _SLOW_PIXELS_PER_SECOND


def require_unchanged(location: str, version: str | None, content_hash: str) -> None:
    """Raises if a file no longer holds what was scanned. A new version alone, as on a copy, is no change."""
    if is_claim(version):  # Nothing was scanned. `held_to_claim` checks it.
        return
    try:
        new_version = storage.file_version(location)
        if new_version != version and _hash_once(location, new_version).hex() != content_hash:
            raise changed(location)
    except OSError as error:
        raise blame(location, error) from error


@functools.lru_cache(_REMEMBERED_HASHES)
def _hash_once(location: str, version: str) -> bytes:
    """The hash of a large file is also kept on disk, for other processes and later passes."""
    build = functools.partial(storage.content_hash, location, version)
    if storage.is_remote(location) or storage.version_size(version) <= _SMALL_BYTES:
        return build()
    return storage.disk_cached("hashes", (location, version), build)


def read_unchanged(
    location: str,
    version: str,
    content_hash: str,
    checksum: int | None,
    is_image: bool = False,
    data: bytes | None = None,
    most_bytes: int = READ_WHOLE_BYTES,
) -> bytes | None:
    """A file's bytes, checked, if `data` gives them or they are best read whole. Otherwise None.

    That is a small remote file, which takes ten requests by range, or a small local image, which costs less
    to hash than its version does to ask for.
    """
    size_bytes, is_remote = storage.version_size(version), storage.is_remote(location)
    if data is None and not is_claim(version):
        try:
            if is_remote:
                data = _read_small(location, size_bytes, most_bytes)
            elif is_image and size_bytes <= _SMALL_BYTES:
                with storage.open_file(location) as opened:
                    data = opened.read(size_bytes + 1)
        except OSError as error:
            raise blame(location, error) from error
    if data is None:
        return None
    if not is_remote:
        is_same = xxhash.xxh3_128_hexdigest(data) == content_hash
    elif checksum is None:
        require_unchanged(location, version, content_hash)
        is_same = True
    else:
        is_same = xxhash.xxh3_64_intdigest(data) == checksum
    if not is_same:
        raise changed(location)
    return data


def changed(location: str) -> MediaError:
    return MediaError(location, "It changed after it was scanned. Scan it again.")


def measure_all(name: str, files: Files, data: bytes | None = None) -> list[dict[str, Any]]:
    """Each file's columns of a catalog, or its `reason`. `data` holds all their bytes, one after another."""
    return list(_for_each(_measure, files, data))


def verify_all(name: str, files: Files, data: bytes | None = None) -> list[dict[str, Any]]:
    """As `measure_all`, with what decoding every frame shows."""
    return list(_for_each(_verify, files, data))


def _for_each(
    inspect: Callable[[str, str, bytes | None], dict[str, Any]], files: Files, data: bytes | None
) -> Iterator[dict[str, Any]]:
    end = 0
    for location, version in files:
        size = storage.version_size(version)
        end += size
        try:
            yield inspect(
                location, version, _read_small(location, size) if data is None else data[end - size : end]
            )
        except Exception as error:
            if not isinstance(blamed := blame(location, error), MediaError):
                raise blamed from error
            yield {"reason": blamed.reason, "may_pass": data is None}


def _read_small(location: str, size_bytes: int, most_bytes: int = READ_WHOLE_BYTES) -> bytes | None:
    """One read then serves the decoder and the hash. None for a large file or a folder of frames."""
    if size_bytes > most_bytes:
        return None
    if not storage.is_remote(location):
        return None if os.path.isdir(location) else storage.read_bytes(location)
    whole, offset, _ = storage.split_range(location)
    return storage.read_range(whole, offset, size_bytes) if is_surely_file(location) else None


def _measure(location: str, version: str, data: bytes | None) -> dict[str, Any]:
    with open_media(location, data=data) as media, as_media_error(location):
        media.check_complete()
        info = media.info
    return {
        "kind": info.kind,
        "width": info.width,
        "height": info.height,
        "num_frames": info.num_frames,
        "rate_num": info.rate.numerator,
        "rate_den": info.rate.denominator,
        "duration_num": info.duration.numerator,
        "duration_den": info.duration.denominator,
        "has_audio": info.has_audio,
        "audio_error": media.audio_error,
        "content_hash": storage.content_hash(location, version, data).hex(),
        "checksum": xxhash.xxh3_64_intdigest(data) if data and storage.is_remote(location) else None,
    }


def _verify(location: str, version: str, data: bytes | None) -> dict[str, Any]:
    key = "reason"
    try:
        if verify(location, data):
            key = "audio_error"  # It costs the file only the plans that have sound.
            verify_sound(location, data)
    except MediaError as error:
        if isinstance(error.__cause__, FileNotFoundError | PermissionError):  # No damage, so not remembered.
            raise
        return {key: error.reason, "is_verified": True}
    return {"is_verified": True}
