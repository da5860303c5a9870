"""Listing folders, once each, on a disk or a remote store."""

import collections
import dataclasses
import functools
import itertools
import os
from collections.abc import Collection, Sequence

from reelfeed import storage
from reelfeed.datasets.names import MEDIA_EXTENSIONS, extension, is_system_name
from reelfeed.datasets.text import map_reads

_CACHE_MARKER = "reelfeed-cache.json"
_SYSTEM_FILE = "A hidden or system file. Nothing needs doing; if it is media, rename it."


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
    except (OSError, ValueError) as error:  # A listed path may hold a character that no path can.
        cause = getattr(error, "strerror", None) or error
        folder.error = f"The folder cannot be listed ({cause}). Check its path and permissions."
        return folder
    if (_CACHE_MARKER, False) in entries:
        folder.error = "A cache that reelfeed wrote. It is not data, so keep it outside the dataset."
        return folder
    for name, is_folder in entries:
        if not name.isascii() and (shown := name.encode(errors="backslashreplace").decode()) != name:
            folder.passed_over[shown] = "Its name is not valid UTF-8. Rename it."
        elif is_system_name(name):
            folder.passed_over[name] = _SYSTEM_FILE
        else:
            (folder.subfolders if is_folder else folder.files).append(name)
    return folder
