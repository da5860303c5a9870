"""The dataset that a format is given to read."""

import dataclasses
import functools
import posixpath
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import pyarrow as pa

from reelfeed import storage
from reelfeed.datasets.files import (
    MAX_SAMPLE_TEXT_BYTES,
    MAX_TEXT_BYTES,
    BadFile,
    Folder,
    Tree,
    extension,
    parse_json,
    read_text,
)
from reelfeed.datasets.records import make_records
from reelfeed.datasets.rows import Rows, column_key
from reelfeed.datasets.settings import ScanSettings
from reelfeed.datasets.usage import COLUMNS, JSON_KEYS, Fields, Keys, Usage
from reelfeed.workers import Ranks

_ABSOLUTE = re.compile(r"/|[A-Za-z]:/|[A-Za-z][A-Za-z0-9+.-]+://")


class ParsedRows(NamedTuple):
    """What a `RowParser` makes of a table. Each array has one value for each row."""

    used_keys: Sequence[str]
    paths: pa.Array
    captions: pa.Array
    reasons: pa.Array
    columns: dict[str, pa.Array]
    """Further columns for the records."""


class RowParser:
    """Reads tables whose rows are more than a path and a caption. This one knows no such table."""

    def knows_column(self, key: str) -> bool:
        """Whether a line with this word in it is a table's header."""
        return False

    def recognise(self, keys: Collection[str]) -> bool:
        """Whether a table with these columns lists samples, whatever else it has."""
        return False

    def parse(self, dataset: "RawDataset", rows: Rows, folder: str) -> ParsedRows | None:
        """None leaves the table to be read in the ordinary way. Its paths start from `folder`."""
        return None


@dataclasses.dataclass(frozen=True)
class Notes:
    """What the user will be told, and what accounts for the files that have no record."""

    warnings: list[str] = dataclasses.field(default_factory=list)
    reasons: dict[str, str] = dataclasses.field(default_factory=dict)  # by location
    used: set[str] = dataclasses.field(default_factory=set)  # locations of files, or of whole folders
    usage: Usage = dataclasses.field(default_factory=Usage)
    honoured_options: set[str] = dataclasses.field(default_factory=set)


@dataclasses.dataclass(frozen=True)
class RawDataset:
    """A dataset's files, on a disk or a remote store. A *location* is the absolute path or URL of one.

    `location` is the dataset, and `root` the same if that is a folder, or else the folder it is in.
    """

    location: str
    root: str
    settings: ScanSettings
    row_parser: RowParser
    is_confined: bool = False  # written by a stranger, so its paths must stay below the root
    companions: tuple[str, ...] = ()  # folders that hold no samples, such as that of the masks
    tars: Sequence[str] = ()  # those of a pattern or a list. The root is then the folder that holds them all.
    ranks: Ranks | None = None  # those that share a scan. None if the files are only listed, and not probed.
    notes: Notes = dataclasses.field(default_factory=Notes)
    # Each folder is listed once, and each table read once.
    tree: Tree = dataclasses.field(default_factory=Tree)
    tables: dict[str, Rows] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def peek(self) -> Self:
        """The same dataset, for looking at files without their counting as used."""
        return dataclasses.replace(self, notes=Notes(self.notes.warnings, self.notes.reasons))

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
        """The root folder, with the names of its `files`, `media` and `subfolders`."""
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

    def locate(self, path: str) -> str:
        """The location of a path that starts from the root."""
        if not self.may_read(location := resolve(self.root, path)):
            raise BadFile(f"{path!r} lies outside the dataset, where a downloaded dataset may not reach.")
        return location

    def read_text(self, location: str, most_bytes: int = MAX_TEXT_BYTES) -> str:
        """The text of a file, which then counts as used."""
        self.mark_used([location])
        self.honour("encoding")
        return read_text(location, self.show(location), self.settings.encoding, most_bytes)

    def read_json(self, location: str) -> Fields:
        """The JSON object that describes one sample."""
        name = self.show(location)
        return self.fields(parse_json(self.read_text(location, MAX_SAMPLE_TEXT_BYTES), name), name)

    def fields(self, value: Any, name: str) -> Fields:
        """A JSON object from the file `name`, by `column_key`. Keys that are never taken get a warning."""
        if not isinstance(value, Mapping):
            raise BadFile(f'{name} holds no JSON object. Write it as {{"caption": "..."}}.')
        keyed = {column_key(key): item for key, item in value.items() if item is not None}
        return Fields(keyed, self.notes.usage.track(JSON_KEYS))

    def track_columns(self, keys: Iterable[str]) -> Keys:
        return self.notes.usage.track(COLUMNS, keys)

    def honour(self, *options: str) -> None:
        """Notes options of `scan` that had something to act on. Others that were given get a warning."""
        self.notes.honoured_options.update(options)

    def records(self, locations: Sequence[str], **columns: Any) -> pa.Table:
        """One record for each location. A column is a list, an Arrow array, or one value for all."""
        return make_records(list(map(self.show, locations)), location=list(locations), **columns)

    def warn(self, message: str) -> None:
        if message not in self.notes.warnings:
            self.notes.warnings.append(message)

    def mark_used(self, locations: Iterable[str]) -> None:
        """Keeps files or whole folders off the list of what was skipped."""
        self.notes.used.update(locations)

    def explain_unused(self, locations: Iterable[str], reason: str) -> None:
        """Gives the reason to show for those of these files that end up unused."""
        self.notes.reasons.update(dict.fromkeys(locations, reason))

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
