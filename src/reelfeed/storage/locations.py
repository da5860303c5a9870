"""Locations as text: joining them and telling their kinds apart."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from reelfeed.errors import SettingsError
from reelfeed.storage.patterns import expand_pattern, is_pattern, is_tar_name, split_patterns

_RANGE = re.compile(r"bytes://(\d+)\+(\d+)::(.*)", re.DOTALL)
_URL = re.compile(r"[a-zA-Z][a-zA-Z0-9+.-]+://")


class Extent(NamedTuple):
    """Some bytes of a whole file."""

    location: str
    offset: int
    size_bytes: int


Fetched = Mapping[Extent, bytes]


def range_location(location: str, offset: int, size_bytes: int) -> str:
    """The location of a member that is stored, uncompressed, inside the file at `location`."""
    return f"bytes://{offset}+{size_bytes}::{location}"


def split_range(location: str) -> tuple[str, int, int | None]:
    """The enclosing file, the offset, and the size; the size is None for a whole file."""
    match = _RANGE.fullmatch(location)
    return (match[3], int(match[1]), int(match[2])) if match else (location, 0, None)


def is_remote(location: str) -> bool:
    return "://" in location and _URL.match(split_range(location)[0]) is not None


def local_path(location: str) -> str | None:
    """The location itself if the operating system can open it by name."""
    return None if _URL.match(location) else location


def absolute(location: str | os.PathLike[str]) -> str:
    """A location as the user gave it, made independent of the working directory."""
    text = os.fspath(location).removeprefix("file://")
    if "::" in text and len(parts := split_patterns(text)) > 1 and is_tar_name(text):
        return "::".join(map(absolute, parts))
    return text.rstrip("/") if is_remote(text) else os.path.abspath(os.path.expanduser(text))


def join(folder: str, *parts: str) -> str:
    return "/".join((folder.rstrip("/"), *parts)) if is_remote(folder) else os.path.join(folder, *parts)


def refuse_inside(output: str, data: str, what: str) -> None:
    """Keeps reelfeed from writing into a data folder, or over one of the tars of a pattern."""
    if is_pattern(data) and not os.path.exists(data):
        for part in split_patterns(data) if is_tar_name(output) else ():
            for tar in expand_pattern(part):
                _refuse_inside(output, tar, what)
    else:
        _refuse_inside(output, data, what)


def _refuse_inside(output: str, data: str, what: str) -> None:
    inner, outer = (
        Path(location if is_remote(location) else os.path.realpath(location))
        for location in (absolute(output), absolute(data))
    )
    if inner.is_relative_to(outer):
        raise SettingsError(
            f"The {what} {output} lies inside the data folder {data}, which reelfeed never writes to. "
            "Choose a place outside it."
        )
