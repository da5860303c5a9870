"""The dataset TOML files of other trainers: finding one, and reading its keys with their types checked."""

import dataclasses
import posixpath
import tomllib
from collections.abc import Mapping
from typing import Any, TypeVar

from reelfeed import storage
from reelfeed.datasets.dataset import RawDataset, resolve
from reelfeed.datasets.files import BadFile, Folder, extension, is_shallow, too_complex
from reelfeed.datasets.listed import starting_points
from reelfeed.datasets.rows import column_key
from reelfeed.datasets.usage import Fields

T = TypeVar("T", bool, str)

_MAX_COUNT = 10**6
_MAX_BYTES = 1 << 20
_MAX_DOTS_IN_LINE = 1000


@dataclasses.dataclass
class Section:
    """The keys that hold for one entry of a TOML file."""

    dataset: RawDataset
    name: str
    values: Fields

    def entries(self, key: str) -> list["Section"]:
        """The keys of each table in a list of them, over this section's own."""
        if not _has_entries(self.values, key):
            raise BadFile(f"{self.name} has no [[{key}]]. Add one, or remove the entry.")
        return [
            Section(
                self.dataset,
                f"{self.name}, [[{key}]] {number}",
                self.values.under(_keyed(entry), f"[[{key}]] {number}"),
            )
            for number, entry in enumerate(self.values[key], 1)
        ]

    def get(self, key: str, default: T) -> T:
        value = self.raw(key, default)
        if not isinstance(value, type(default)):
            raise self.refuse(key, "true or false" if isinstance(default, bool) else "text in quotes")
        return value

    def count(self, key: str, default: int, minimum: int = 1) -> int:
        return self.as_count(key, self.raw(key, default), minimum)

    def counts(self, key: str) -> list[int]:
        value = self.raw(key, [])
        return [self.as_count(key, item) for item in (value if isinstance(value, list) else [value])]

    def as_count(self, key: str, value: Any, minimum: int = 1) -> int:
        if (
            isinstance(value, bool)
            or not isinstance(value, int | float)
            or not minimum <= value <= _MAX_COUNT
            or value % 1
        ):
            raise self.refuse(key, f"made of whole numbers from {minimum} to {_MAX_COUNT}")
        return int(value)

    def size(self, key: str, value: Any) -> tuple[int, int]:
        """Width and height, from a pair or from one side."""
        sides = value if isinstance(value, list) else [value, value]
        if len(sides) != 2:
            raise self.refuse(key, "one side, or [width, height]")
        return self.as_count(key, sides[0]), self.as_count(key, sides[1])

    def location(self, key: str) -> str | None:
        """A path that must exist, from the TOML file's folder or else from the working directory."""
        if not (written := self.get(key, "").strip()):
            return None
        dataset = self.dataset
        options = [
            resolve(start, written.replace("\\", "/")) for start in starting_points(dataset, dataset.root)
        ]
        if not dataset.may_read(options[0]) and dataset.settings.media_root is None:
            raise self.refuse(key, "inside the dataset, as a downloaded dataset may not reach outside it")
        if (found := next(filter(storage.exists, options), None)) is None:
            raise BadFile(f"{self.name}: {key} is {written!r}, and there is no {options[0]}. Mend the path.")
        return found

    def folder(self, key: str) -> Folder | None:
        if (location := self.location(key)) is None:
            return None
        if (folder := self.dataset.tree.folder(location)).error:
            raise BadFile(f"{self.name}: {key} is {location}. {folder.error}")
        return folder

    def raw(self, key: str, default: Any = None) -> Any:
        return self.values.get(key, default)

    def refuse(self, key: str, wanted: str) -> BadFile:
        return BadFile(f"{self.name}: {key} must be {wanted}, not {self.values[key]!r:.100}.")


def find_config(dataset: RawDataset, entries_key: str) -> str | None:
    """The TOML file that DATA is, or that lies at its root, if it has `[[entries_key]]`."""
    if not dataset.is_folder:
        is_toml = extension(dataset.location) == ".toml"
        return (
            dataset.location
            if is_toml and _has_entries(_load(dataset.peek, dataset.location), entries_key)
            else None
        )
    found = []
    for location in map(dataset.top.locate, dataset.top.files_of_type([".toml"])):
        try:
            if _has_entries(_load(dataset.peek, location), entries_key):
                found.append(location)
        except BadFile as error:
            dataset.explain_unused([location], str(error))
            dataset.warn(str(error))
    if len(found) > 1:
        names = ", ".join(map(posixpath.basename, found))
        raise BadFile(f"{dataset.location} holds several dataset files: {names}. Pass the one that you mean.")
    return found[0] if found else None


def read_sections(dataset: RawDataset, location: str, entries_key: str) -> list[Section]:
    """Each entry's keys, over those of `[general]`, over those at the top."""
    document = _load(dataset, location)
    general = document.pop("general") if isinstance(document.get("general"), dict) else {}
    name = dataset.show(location)
    keys = dataset.notes.usage.track(f"{name}: these keys are not honoured")
    return Section(dataset, name, Fields(document | _keyed(general), keys)).entries(entries_key)


def _has_entries(document: Mapping[str, Any], key: str) -> bool:
    entries = document.get(key)
    return isinstance(entries, list) and bool(entries) and all(isinstance(entry, dict) for entry in entries)


def _keyed(values: Mapping[str, Any]) -> dict[str, Any]:
    return {column_key(key): value for key, value in values.items()}


def _load(dataset: RawDataset, location: str) -> dict[str, Any]:
    text = dataset.read_text(location, _MAX_BYTES)
    try:
        # tomllib's time and memory grow with the square of a dotted key's length.
        has_long_keys = max(line.count(".") for line in text.split("\n")) > _MAX_DOTS_IN_LINE
        if not has_long_keys and is_shallow(document := tomllib.loads(text)):
            return _keyed(document)
    except tomllib.TOMLDecodeError as error:
        raise BadFile(
            f"{dataset.show(location)} is not valid TOML: {error}. Mend it there. Text needs straight "
            "quotes, and a path with backslashes needs 'single quotes'."
        ) from None
    except (RecursionError, ValueError):
        pass
    raise too_complex(dataset.show(location))
