"""A dataset's files: what their names say, how their bytes become text, and the folders that hold them."""

import collections
import dataclasses
import errno
import functools
import itertools
import json
import os
import re
import stat
import unicodedata
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import pyarrow as pa
import webencodings

from reelfeed import storage
from reelfeed.errors import MediaError, ReelfeedError, blame
from reelfeed.media import IMAGE_EXTENSIONS, VIDEO_EXTENSIONS
from reelfeed.tables import parquet_bytes, parse_parquet

MEDIA_EXTENSIONS = IMAGE_EXTENSIONS | VIDEO_EXTENSIONS
MEDIA_ENDING = r"\.(?i:" + "|".join(sorted(ending[1:] for ending in MEDIA_EXTENSIONS)) + ")"  # a pattern

_SYSTEM_NAMES = frozenset(
    {
        "$recycle.bin",
        "@eadir",
        "__macosx",
        "__pycache__",
        "desktop.ini",
        "ehthumbs.db",
        "icon\r",
        "lost+found",
        "system volume information",
        "thumbs.db",
    }
)
_ENDS_IN_NUMBER = re.compile(r"\d$")

T = TypeVar("T")

MAX_NESTING = 64
MAX_SAMPLE_TEXT_BYTES = 16 << 20  # of a caption file, or of one line of a table
MAX_TEXT_BYTES = 16 << 30
SPECIAL_FILE = "A pipe, device, socket or circle of links, which is never opened. Put a file in its place."

_ORDINARY = (stat.S_IFREG, stat.S_IFDIR)
_REMOTE_READERS = 32
_TABLE_VERSION = 1  # Part of a cached table's key, so that no release reads what another has stored.
_look_up = functools.cache(webencodings.lookup)

PLAN_MARKER = "reelfeed-plan.json"
_CACHE_MARKER = "reelfeed-cache.json"
_SYSTEM_FILE = "A hidden or system file. Nothing needs doing; if it is media, rename it."


def extension(name: str) -> str:
    """The last extension, in lower case and with its dot, or ""."""
    dot = name.rfind(".")
    return name[dot:].lower() if dot > name.rfind("/") else ""


def stem(name: str) -> str:
    """The name without its last extension."""
    dot = name.rfind(".")
    return name[:dot] if dot > name.rfind("/") else name


def is_system_name(name: str) -> bool:
    """Whether a file or folder is hidden, or left behind by an operating system or an office program."""
    return name.startswith((".", "~$")) or name.lower() in _SYSTEM_NAMES


def is_media(name: str) -> bool:
    return extension(name) in MEDIA_EXTENSIONS


def is_numbered_image(name: str) -> bool:
    return extension(name) in IMAGE_EXTENSIONS and _ENDS_IN_NUMBER.search(stem(name)) is not None


class BadFile(ReelfeedError):
    """A caption file, list or table cannot be read. The message names it, the cause and the remedy."""


def is_special(location: str) -> bool:
    """Whether this is neither a file nor a folder, so that opening it may wait for ever."""
    try:
        return not storage.is_remote(location) and stat.S_IFMT(os.stat(location).st_mode) not in _ORDINARY
    except (OSError, ValueError) as error:
        return getattr(error, "errno", None) == errno.ELOOP


def read_text(location: str, name: str, encoding: str, most_bytes: int = MAX_TEXT_BYTES) -> str:
    """The text of a file, with `\\n` line ends. `name` stands for the file in messages."""
    try:
        if not storage.is_remote(location):  # A store would charge a second request for the size.
            require_small(storage.size_bytes(location), most_bytes, name)
        data = storage.read_bytes(location)
    except OSError as error:
        raise unopened(name, error) from error
    require_small(len(data), most_bytes, name)
    return decode(data, name, encoding)


def require_small(size_bytes: int, most_bytes: int, name: str) -> None:
    if size_bytes > most_bytes:
        raise BadFile(f"{name} is over the limit of {most_bytes >> 20:,} MiB. Shorten it, or split it up.")


def unopened(name: str, error: OSError) -> ReelfeedError:
    if error.errno and not isinstance(blamed := blame(name, error), MediaError):
        return blamed
    return BadFile(f"{name} cannot be opened ({error.strerror or error}). Check its path and permissions.")


def decode(data: bytes, name: str, encoding: str) -> str:
    try:
        text: str = webencodings.decode(data, _look_up(encoding), errors="strict")[0]
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise BadFile(
            f"{name}, line {line}: byte 0x{error.object[error.start]:02X} is not {error.encoding} text. "
            "Save the file as UTF-8, or name its encoding with `encoding`, such as windows-1252."
        ) from None
    if (position := text.find("\0")) >= 0:
        line = text.count("\n", 0, position) + 1
        raise BadFile(
            f"{name}, line {line}: a zero byte, which text never holds. Save the file as UTF-8, or name "
            "its encoding with `encoding`, such as utf-16le."
        )
    return text.replace("\r\n", "\n").replace("\r", "\n")


def parse_json(text: str, name: str, first_line: int = 1) -> Any:
    try:
        value = json.loads(text, strict=False)
        if text.count("[") + text.count("{") <= MAX_NESTING or is_shallow(value):
            return value
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise BadFile(
            f"{name}, line {line}: not valid JSON ({error.msg}, at column {error.colno}). Mend it."
        ) from None
    except (RecursionError, ValueError):
        pass
    raise too_complex(f"{name}, line {first_line}")


def is_shallow(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        level = [each for each in level if isinstance(each, (list, dict))]
        if not level:
            return True
        level = [item for each in level for item in (each.values() if isinstance(each, dict) else each)]
    return False


def too_complex(place: str) -> BadFile:
    return BadFile(
        f"{place}: values are nested more than {MAX_NESTING} deep, or a number has thousands of digits. "
        "Simplify them."
    )


def numbered_lines(text: str) -> list[tuple[int, str]]:
    """The lines that are not blank, trimmed, each with its number."""
    return [(number, line) for number, raw in enumerate(text.split("\n"), 1) if (line := raw.strip())]


def fold(name: str) -> str:
    """A name as Windows and macOS compare it: whatever its letter case, with accents composed or not."""
    return name.lower() if name.isascii() else unicodedata.normalize("NFC", name).lower()


def cached_table(
    location: str,
    purpose: str,
    build: Callable[[], pa.Table],
    is_current: Callable[[pa.Table], bool] = lambda table: True,
    version: str | None = None,
) -> pa.Table:
    """A table that is slow to work out from a large archive, kept until the archive changes."""
    try:
        key = (_TABLE_VERSION, purpose, location, version or storage.file_version(location))
    except OSError as error:
        raise unopened(location, error) from error
    stored = storage.disk_cached(
        "archives", key, lambda: bytes(parquet_bytes(build())), lambda data: is_current(parse_parquet(data))
    )
    return parse_parquet(stored)


def map_reads(read: Callable[[str], T], locations: Sequence[str]) -> list[T]:
    """Calls `read` on each location, many at a time if each call waits for a network."""
    if len(locations) < 2 or not storage.is_remote(locations[0]):
        return [read(location) for location in locations]
    with ThreadPoolExecutor(_REMOTE_READERS) as pool:
        return list(pool.map(read, locations))


@dataclasses.dataclass
class Folder:
    """The sorted names in one folder. `passed_over` gives the reason for each name that is not read."""

    location: str
    files: list[str] = dataclasses.field(default_factory=list)
    subfolders: list[str] = dataclasses.field(default_factory=list)
    passed_over: dict[str, str] = dataclasses.field(default_factory=dict)
    error: str | None = None

    @property
    def name(self) -> str:
        return self.location.rpartition("/")[2]

    @functools.cached_property
    def media(self) -> list[str]:
        return self.files_of_type(MEDIA_EXTENSIONS)

    def files_of_type(self, extensions: Collection[str]) -> list[str]:
        found = (names for ending, names in self._files_by_extension.items() if ending in extensions)
        return sorted(itertools.chain.from_iterable(found))

    def locate(self, name: str) -> str:
        return f"{self.location}/{name}"

    def find(self, *wanted: str) -> str | None:
        """The location of the first of these lower-case names that is here, in any letter case."""
        for name in wanted:
            same_type = self._files_by_extension.get(extension(name), [])
            if fitting := [each for each in same_type if each.lower() == name]:
                return self.locate(fitting[-1])  # The one in lower case, if there are two.
        return None

    @functools.cached_property
    def _files_by_extension(self) -> dict[str, list[str]]:
        grouped = collections.defaultdict(list)
        for name in self.files:
            grouped[extension(name)].append(name)
        return dict(grouped)


class Tree:
    """Lists folders on demand and remembers them."""

    def __init__(self) -> None:
        self._folders: dict[str, Folder] = {}
        self._walks: dict[str, list[Folder]] = {}

    def folder(self, location: str) -> Folder:
        return self.folders([location])[0]

    def folders(self, locations: Sequence[str]) -> list[Folder]:
        new = [location for location in dict.fromkeys(locations) if location not in self._folders]
        self._folders.update(zip(new, map_reads(_list, new), strict=True))
        return [self._folders[location] for location in locations]

    def listed(self) -> list[Folder]:
        """The folders that have been asked for."""
        return list(self._folders.values())

    def walk(self, root: str) -> list[Folder]:
        """`root` and every folder below it, sorted. Links are followed, but no folder is read twice."""
        if root not in self._walks:
            self._walks[root] = self._walk(root)
        return self._walks[root]

    def _walk(self, root: str) -> list[Folder]:
        found, seen = [], {_identity(root)}
        level = [self.folder(root)]
        links: list[tuple[Folder, str]] = []
        while level or links:
            found += level
            children = [(folder, name) for folder in level for name in folder.subfolders]
            # Links wait for the real folders, so that a file is shown under its real path.
            links += [child for child in children if _is_link(*child)]
            children = [child for child in children if not _is_link(*child)]
            if not children:
                children, links = links, []
            fresh = []
            for parent, name in children:
                identity = _identity(parent.locate(name))
                if identity in seen:
                    parent.passed_over[name] = "A link to a folder that is read already. Nothing needs doing."
                else:
                    seen.add(identity)
                    fresh.append(parent.locate(name))
            level = self.folders(fresh)
        return sorted(found, key=lambda folder: folder.location.split("/"))


def _is_link(parent: Folder, name: str) -> bool:
    return not storage.is_remote(parent.location) and os.path.islink(parent.locate(name))


def _identity(location: str) -> str:
    return location if storage.is_remote(location) else os.path.realpath(location)


def _list(location: str) -> Folder:
    folder = Folder(location)
    try:
        # The slash keeps the root of a disk a root.
        entries = storage.list_folder(location if storage.is_remote(location) else location + "/")
        special = set() if storage.is_remote(location) else _special_names(location + "/")
    except (OSError, ValueError) as error:  # A listed path may hold a character that no path can.
        if getattr(error, "errno", None) and not isinstance(blamed := blame(location, error), MediaError):
            raise blamed from error
        cause = getattr(error, "strerror", None) or error
        folder.error = f"The folder cannot be listed ({cause}). Check its path and permissions."
        return folder
    if (_CACHE_MARKER, False) in entries:
        folder.error = "A cache that reelfeed wrote. It is not data, so keep it outside the dataset."
        return folder
    if (PLAN_MARKER, False) in entries:
        folder.error = (
            "A saved plan, and no data. Give it to the commands plan, encode or train, or to rf.Plan.open."
        )
        return folder
    for name, is_folder in entries:
        if not name.isascii() and (shown := name.encode(errors="backslashreplace").decode()) != name:
            folder.passed_over[shown] = "Its name is not valid UTF-8. Rename it."
        elif "/" in name:
            folder.passed_over[name] = "Its key has two slashes in a row. Rename it."
        elif name in special:
            folder.passed_over[name] = SPECIAL_FILE
        elif is_system_name(name):
            folder.passed_over[name] = _SYSTEM_FILE
        else:
            (folder.subfolders if is_folder else folder.files).append(name)
    return folder


def _special_names(folder: str) -> set[str]:
    """The listing itself tells the ordinary files, which saves asking about each."""
    with os.scandir(folder) as entries:
        others = (entry for entry in entries if not entry.is_file(follow_symlinks=False))
        return {entry.name for entry in others if is_special(entry.path)}
