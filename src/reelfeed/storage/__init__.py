"""Bytes on a local disk, in an archive or behind an fsspec URL.

A *location* is a string: a local path, a URL, or a byte range of either (see `range_location`).
A file that is missing or forbidden raises the usual `OSError`; a store that fails, `StorageError`.
"""

from reelfeed.storage.files import (
    PARTIAL_SUFFIX,
    FolderEntry,
    exists,
    is_folder,
    list_folder,
    open_file,
    read_bytes,
    read_range,
    remove,
    size_bytes,
    write_bytes,
    write_error,
)
from reelfeed.storage.identity import content_hash, file_version, file_versions, version_size
from reelfeed.storage.locations import (
    absolute,
    is_remote,
    join,
    local_path,
    range_location,
    refuse_inside,
    split_range,
)
from reelfeed.storage.memo import DiskMemo, disk_cached, user_cache_dir

__all__ = [
    "PARTIAL_SUFFIX",
    "DiskMemo",
    "FolderEntry",
    "absolute",
    "content_hash",
    "disk_cached",
    "exists",
    "file_version",
    "file_versions",
    "is_folder",
    "is_remote",
    "join",
    "list_folder",
    "local_path",
    "open_file",
    "range_location",
    "read_bytes",
    "read_range",
    "refuse_inside",
    "remove",
    "size_bytes",
    "split_range",
    "user_cache_dir",
    "version_size",
    "write_bytes",
    "write_error",
]
