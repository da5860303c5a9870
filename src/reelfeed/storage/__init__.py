"""Bytes on a local disk, in an archive or behind an fsspec URL.

A *location* is a string: a local path, a URL, or a byte range of either (see `range_location`).
A file that is missing or forbidden raises the usual `OSError`; a store that fails, `StorageError`.
"""

from reelfeed.storage.checksums import CHECKSUMS_FILE as CHECKSUMS_FILE
from reelfeed.storage.checksums import checksum as checksum
from reelfeed.storage.checksums import checksums_of as checksums_of
from reelfeed.storage.checksums import file_checksum as file_checksum
from reelfeed.storage.checksums import find_damage as find_damage
from reelfeed.storage.checksums import write_checksums as write_checksums
from reelfeed.storage.files import PARTIAL_SUFFIX as PARTIAL_SUFFIX
from reelfeed.storage.files import FolderEntry as FolderEntry
from reelfeed.storage.files import exists as exists
from reelfeed.storage.files import is_folder as is_folder
from reelfeed.storage.files import list_folder as list_folder
from reelfeed.storage.files import open_file as open_file
from reelfeed.storage.files import read_bytes as read_bytes
from reelfeed.storage.files import read_range as read_range
from reelfeed.storage.files import remove as remove
from reelfeed.storage.files import size_bytes as size_bytes
from reelfeed.storage.files import write_bytes as write_bytes
from reelfeed.storage.files import write_error as write_error
from reelfeed.storage.identity import content_hash as content_hash
from reelfeed.storage.identity import file_version as file_version
from reelfeed.storage.identity import file_versions as file_versions
from reelfeed.storage.identity import listed_versions as listed_versions
from reelfeed.storage.identity import range_version as range_version
from reelfeed.storage.identity import version_size as version_size
from reelfeed.storage.locations import Extent as Extent
from reelfeed.storage.locations import Fetched as Fetched
from reelfeed.storage.locations import absolute as absolute
from reelfeed.storage.locations import is_remote as is_remote
from reelfeed.storage.locations import join as join
from reelfeed.storage.locations import local_path as local_path
from reelfeed.storage.locations import range_location as range_location
from reelfeed.storage.locations import refuse_inside as refuse_inside
from reelfeed.storage.locations import split_range as split_range
from reelfeed.storage.memo import DiskMemo as DiskMemo
from reelfeed.storage.memo import disk_cached as disk_cached
from reelfeed.storage.memo import try_to_keep as try_to_keep
from reelfeed.storage.memo import user_cache_dir as user_cache_dir
from reelfeed.storage.memo import writable_cache_dir as writable_cache_dir
from reelfeed.storage.patterns import Data as Data
from reelfeed.storage.patterns import abridged as abridged
from reelfeed.storage.patterns import as_text as as_text
from reelfeed.storage.patterns import expand_pattern as expand_pattern
from reelfeed.storage.patterns import is_pattern as is_pattern
from reelfeed.storage.patterns import is_tar_name as is_tar_name
from reelfeed.storage.patterns import split_patterns as split_patterns
from reelfeed.storage.streams import JUMP_BYTES as JUMP_BYTES
from reelfeed.storage.streams import open_in_order as open_in_order
