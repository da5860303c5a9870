"""Two names for what a location holds: a version, which is cheap, and a hash of its content."""

import contextlib
import os
import re
import stat
from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import xxhash

from reelfeed.errors import StorageError
from reelfeed.storage import remote
from reelfeed.storage.files import list_folder, list_remote, open_file, remote_info
from reelfeed.storage.locations import is_remote, join, split_range

_DIGEST = re.compile(r"[0-9a-fA-F]{32}")
_CHUNK_BYTES = 1 << 20
_LISTINGS_AT_ONCE = 8


def file_version(location: str) -> str:
    """`<size in bytes>:<version>`, which changes whenever the file does, or any file of a folder."""
    whole, offset, size = split_range(location)
    if size is not None:
        return range_version(file_version(whole), offset, size)
    if is_remote(location):
        return _remote_version(location, remote_info(location))
    status = os.stat(location)
    if stat.S_ISDIR(status.st_mode):
        return _folder_version({name: file_version(join(location, name)) for name in _file_names(location)})
    # Copying tools preserve the time of modification, but cannot preserve the time of change.
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


def file_versions(locations: Sequence[str]) -> list[str | None]:
    """Each location's version, or None where it cannot be had. A store is asked once for each folder."""
    listings: dict[str, dict[str, dict[str, Any]]] = {}

    def listed_version(location: str) -> str:
        whole, offset, size = split_range(location)
        if size is not None:
            return range_version(listed_version(whole), offset, size)
        if not is_remote(whole):
            return file_version(whole)
        folder, _, name = whole.rpartition("/")
        if folder not in listings:
            listings[folder] = {}
            with contextlib.suppress(FileNotFoundError):  # A web server may list nothing.
                listings[folder] = list_remote(folder)
        info = listings[folder].get(name)
        return _remote_version(whole, info) if info and info.get("size") else file_version(whole)

    found: list[str | None] = []
    for location in locations:
        try:
            found.append(listed_version(location))
        except (OSError, ValueError):
            found.append(None)
    return found


def listed_versions(locations: Sequence[str]) -> dict[str, str | None]:
    """The versions that a few listings of S3 give in place of a request for each file. None if it is missing.

    A location that is left out has to be asked for with `file_version`.
    """
    folders = defaultdict(list)
    for location in filter(remote.is_s3, locations):
        folder, _, name = location.rpartition("/")
        folders[folder].append(name)
    shared = {folder: names for folder, names in folders.items() if len(names) > 1}
    with ThreadPoolExecutor(_LISTINGS_AT_ONCE) as threads:
        return {
            key: value for each in threads.map(_versions_in, shared, shared.values()) for key, value in each
        }


def _versions_in(folder: str, names: Sequence[str]) -> list[tuple[str, str | None]]:
    try:
        found = _list_from(folder, os.path.commonprefix(names))  # noqa: RUF071
    except (OSError, StorageError):  # A bucket may let its files be read, but not listed.
        return []
    versions: list[tuple[str, str | None]] = []
    for name in names:
        location, info = f"{folder}/{name}", found.get(name)
        if info and info["type"] == "file" and info["size"]:
            versions.append((location, _remote_version(location, info)))
        elif not info and f"{name}/" not in found:
            versions.append((location, None))
    return versions


def _list_from(folder: str, prefix: str) -> dict[str, dict[str, Any]]:
    """As `list_remote`, but it may leave out the names that do not begin with `prefix`."""

    def listing(filesystem: Any, path: str) -> dict[str, dict[str, Any]]:
        found = filesystem.find(path, prefix=prefix, detail=True).items()
        return {"".join(key[len(path) + 1 :].partition("/")[:2]): info for key, info in found}

    return remote.call(folder, listing) if prefix else list_remote(folder)


def version_size(version: str) -> int:
    return int(version.partition(":")[0])


def content_hash(location: str, version: str, data: bytes | None = None) -> bytes:
    """16 bytes that name the content, wherever it lies. For a remote file the version stands in."""
    if is_remote(location):
        return xxhash.xxh3_128_digest(version.encode())
    if data is not None:
        return xxhash.xxh3_128_digest(data)
    digest = xxhash.xxh3_128()
    if os.path.isdir(location):
        for name in _file_names(location):  # The names give the frames their order.
            digest.update(os.fsencode(name) + content_hash(join(location, name), version))
    else:
        with open_file(location) as file:
            while chunk := file.read(_CHUNK_BYTES):
                digest.update(chunk)
    return digest.digest()


def _file_names(folder: str) -> list[str]:
    return [name for name, is_folder in list_folder(folder) if not is_folder and not name.startswith(".")]


def range_version(whole_version: str, offset: int, size: int) -> str:
    return f"{size}:{offset}:{whole_version}"


def _folder_version(versions_by_name: Mapping[str, str]) -> str:
    size = sum(map(version_size, versions_by_name.values()))
    return f"{size}:{xxhash.xxh3_128_hexdigest(ascii(sorted(versions_by_name.items())).encode())}"


def _remote_version(url: str, info: Mapping[str, Any]) -> str:
    if info["type"] == "directory":
        members = {name: member for name, member in list_remote(url).items() if member["type"] != "directory"}
        return _folder_version(
            {name: _remote_version(join(url, name), member) for name, member in members.items()}
        )
    etag = str(info.get("ETag") or info.get("etag") or "").strip('"')
    if _DIGEST.match(etag):
        return f"{info['size']}:{etag}"
    # Other tags and times tell versions of one file apart, but not two files.
    version = etag or next(
        (info[key] for key in ("mtime", "Last-Modified", "blob_id", "created") if key in info), ""
    )
    return f"{info['size']}:{version}:{url}"
