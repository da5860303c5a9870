"""Bytes on a local disk, in an archive or behind an fsspec URL.

A *location* is a string: a local path, a URL, or a byte range of either (see `range_location`).
"""

from reelfeed.storage.locations import is_remote, local_path, open_file, range_location, user_cache_dir

__all__ = ["is_remote", "local_path", "open_file", "range_location", "user_cache_dir"]
