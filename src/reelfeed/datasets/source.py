"""One dataset while it is being read: what the layouts share, and what they leave behind."""

import dataclasses
import functools
import posixpath
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import pyarrow as pa

from reelfeed import storage
from reelfeed.datasets.names import extension
from reelfeed.datasets.settings import ScanSettings
from reelfeed.datasets.tables.rows import Rows
from reelfeed.datasets.text import read_text
from reelfeed.datasets.tree import Folder, Tree

_ABSOLUTE = re.compile(r"/|[A-Za-z]:/|[A-Za-z][A-Za-z0-9+.-]+://")


@dataclasses.dataclass
class Source:
    """`location` is the dataset, and `root` the same if that is a folder, or else the folder it is in."""

    location: str
    root: str
    settings: ScanSettings
    is_confined: bool = False  # written by a stranger, so its paths must stay below the root
    tree: Tree = dataclasses.field(default_factory=Tree)
    warnings: list[str] = dataclasses.field(default_factory=list)
    groups: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    label_names: list[str] = dataclasses.field(default_factory=list)
    conversations: pa.Table | None = None
    probes: pa.Table | None = None
    control_folders: dict[int, str] = dataclasses.field(default_factory=dict)  # by group
    companions: list[str] = dataclasses.field(default_factory=list)  # folders of masks or controls
    tables: dict[str, Rows] = dataclasses.field(default_factory=dict)  # read once, to recognise and to use

    # Each file below `searched` that has no record, and is not in `used`, gets one with a reason.
    searched: list[Folder] = dataclasses.field(default_factory=list)
    used: set[str] = dataclasses.field(default_factory=set)  # locations of files, or of whole folders
    unused_reasons: dict[str, str] = dataclasses.field(default_factory=dict)  # by location
    unused_media_reason: str = "Not part of this dataset's layout. To read every file, pass --layout folder."

    @property
    def is_folder(self) -> bool:
        return self.location == self.root

    @functools.cached_property
    def folders(self) -> list[Folder]:
        """The root, then every folder below it that may hold samples."""
        apart = tuple(f"{location}/" for location in self.companions)
        return [folder for folder in self.tree.walk(self.root) if not f"{folder.location}/".startswith(apart)]

    @property
    def top(self) -> Folder:
        return self.tree.folder(self.root)

    def files_of_type(self, extensions: Collection[str]) -> list[str]:
        """The locations of the dataset's files that have one of these extensions."""
        if not self.is_folder:
            return [self.location] if extension(self.location) in extensions else []
        return [folder.locate(name) for folder in self.folders for name in folder.files_of_type(extensions)]

    def show(self, location: str) -> str:
        """The path that users see."""
        return (
            posixpath.basename(location) if location == self.root else location.removeprefix(self.root + "/")
        )

    def read_text(self, location: str) -> str:
        self.used.add(location)
        return read_text(location, self.show(location), self.settings.encoding)

    def warn(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings.append(message)

    def add_group(self, options: dict[str, Any]) -> int:
        self.groups.append(options)
        return len(self.groups) - 1

    def may_read(self, location: str) -> bool:
        return not self.is_confined or f"{location}/".startswith(self.root + "/")


def absolute(location: str) -> str:
    """A location that the user typed, as an absolute one with forward slashes and none at its end."""
    location = storage.absolute(location)
    return location if storage.is_remote(location) else Path(location).as_posix().rstrip("/")


def resolve(folder: str, path: str) -> str:
    """Where `path` leads from `folder`, with `.` and `..` worked out."""
    joined = (path if _ABSOLUTE.match(path) else f"{folder}/{path}").removeprefix("file://")
    start = joined.index("://") + 3 if storage.is_remote(joined) else 0
    return joined[:start] + posixpath.normpath(joined[start:]).rstrip("/")
